"""What every reader produces: blocks of an input, and the batches of documents they hold.

A block is cheap to cut from its input and costly to parse, so parsing can happen on another core.
Lines and records count from the start of the block; `ledger` makes them absolute.
"""

import re
from bisect import bisect_left
from collections.abc import Callable
from typing import Any, Literal, Protocol

import msgspec

from tokenproof.base.findings import Finding
from tokenproof.base.hints import Hint, options_in
from tokenproof.base.wording import clip, size
from tokenproof.inputs.options import MAX_RECORD_BYTES, ReadOptions

# A document too long for one block is cut into fragments. None means whole documents.
Fragment = Literal["first", "middle", "last"] | None

_SURROGATE = re.compile("[\ud800-\udfff]")
_EXCERPT_LENGTH = 200
# The bytes that a left-out record adds to the size of a block.
_LEFT_OUT_BYTES = 8


class BadRecord(Exception):
    """One record cannot be used as it is.

    `repaired` is its text with U+FFFD, if that helps, and `offset` its first bad byte. `remedy` is
    a phrase that says how to fix it. With `is_allowed`, it is skipped whatever --on-error says.
    """

    def __init__(
        self,
        code: str,
        cause: str,
        repaired: str | None = None,
        offset: int = 0,
        remedy: str | None = None,
        is_allowed: bool = False,
    ) -> None:
        super().__init__(code, cause)
        self.code, self.cause, self.repaired, self.offset = code, cause, repaired, offset
        self.remedy, self.is_allowed = remedy, is_allowed


class LeftOut(BadRecord):
    """A valid record that fails a condition of --where."""

    def __init__(self) -> None:
        super().__init__("left-out", "")


class Unreadable(Exception):
    """An input cannot be read past this point, whatever --on-error says.

    `line` and `record` count from the end of the last block that the reader gave.
    """

    def __init__(
        self, code: str, cause: str, hint: str, line: int | None = 1, record: int | None = None
    ) -> None:
        super().__init__(code, cause, hint, line, record)
        self.code, self.cause, self.hint, self.line, self.record = code, cause, hint, line, record


class Rejection(msgspec.Struct):
    code: str
    cause: str
    line: int | None
    record: int
    documents_before: int
    repaired: bool
    excerpt: str
    remedy: str | None = None
    is_allowed: bool = False

    @classmethod
    def of(
        cls, bad: BadRecord, raw: object, line: int | None, record: int, documents_before: int
    ) -> "Rejection":
        place = line, record, documents_before
        cause = bad.cause if options_in(bad.cause) else _printable(bad.cause)
        excerpt = _excerpt(raw)
        return cls(bad.code, cause, *place, False, excerpt, bad.remedy, bad.is_allowed)


class Tally(msgspec.Struct):
    """The counts, bad records and findings of one block: everything but its text."""

    documents: int = 0
    records: int = 0
    lines: int = 0
    fragment: Fragment = None
    rejections: list[Rejection] = []
    # The numbers of the valid records left out, and how many of them are validation data.
    left_out: list[int] = []
    in_val: int = 0
    findings: list[Finding] = []
    # How the block was read, which shows the options that had no effect: as JSON or CSV, as plain
    # text without or with the separator in it, or as a binary table.
    form: Literal["fields", "plain", "separated", "table"] = "fields"
    # With `id_fields`: the ids of the documents that have one, by their index in the block.
    ids: dict[int, str] = {}
    # With `wants_lines`: the line of each document. `reject_documents` clears it.
    document_lines: list[int] = []
    # The documents' total length and a digest of the first, for detecting a duplicate file.
    size: int = 0
    first_digest: int = 0

    def skipped(self) -> list[int]:
        """The records that gave no document."""
        return self.left_out + [each.record for each in self.rejections if not each.repaired]

    def document_records(self) -> list[int]:
        """The number of each document among the block's records."""
        skipped = set(self.skipped())
        return [record for record in range(self.records) if record not in skipped]

    def leave_out_as_val(self, places: list[int]) -> None:
        """Remove documents that are also validation data. `places` are their indices, ascending."""
        records, gone = self.document_records(), set(places)
        self.left_out += [records[place] for place in places]
        self.in_val += len(places)
        self.document_lines = [line for n, line in enumerate(self.document_lines) if n not in gone]
        self._forget(places)

    def reject_documents(self, bad: dict[int, tuple[BadRecord, object]]) -> None:
        """Turn documents that the recipe refused into skipped records. `bad` is keyed by index."""
        lines, self.document_lines = self.document_lines, []
        if not bad:
            return
        records, places = self.document_records(), sorted(bad)
        new = [Rejection.of(*bad[n], lines[n] if lines else None, records[n], n) for n in places]
        # A record that was repaired and then turned down counts only as skipped.
        by_record = {each.record: each for each in (*self.rejections, *new)}
        self.rejections = [by_record[record] for record in sorted(by_record)]
        self._forget(places)

    def _forget(self, places: list[int]) -> None:
        gone = set(places)
        for each in self.rejections:
            each.documents_before -= bisect_left(places, each.documents_before)
        self.ids = {n - bisect_left(places, n): id_ for n, id_ in self.ids.items() if n not in gone}
        self.documents -= len(places)


class Parsed(Protocol):
    """A block's good records, of whatever type its reader gives, and its counts."""

    @property
    def records(self) -> list[Any]: ...

    @property
    def tally(self) -> Tally: ...


class Block(Protocol):
    @property
    def fragment(self) -> Fragment: ...

    @property
    def size(self) -> int:
        """About how many bytes it holds."""

    def content(self) -> bytes:
        """Bytes that differ whenever the parsed result would."""

    def parse(self, options: ReadOptions) -> Parsed: ...


class ParsedBlock:
    """A block's documents. It is a `Block` too, for formats that must be parsed to be cut."""

    def __init__(self, texts: list[str] | None = None, fragment: Fragment = None) -> None:
        self.records = texts or []
        self.size = sum(map(len, self.records)) + len(self.records)
        self.tally = Tally(len(self.records), len(self.records), fragment=fragment)
        self._kept_last = False

    @property
    def fragment(self) -> Fragment:
        return self.tally.fragment

    def content(self) -> bytes:
        return msgspec.msgpack.encode((self.records, self.tally), enc_hook=str)

    def parse(self, options: ReadOptions) -> "ParsedBlock":
        return self

    def add(self, text: str, line: int | None = None) -> None:
        self._kept_last = True
        if line is not None:
            self.tally.document_lines.append(line)
        self.records.append(text)
        self.size += len(text) + 1
        self.tally.documents += 1
        self.tally.records += 1

    def reject(self, bad: BadRecord, line: int | None, raw: object, options: ReadOptions) -> None:
        """Account for a bad record, and keep its repaired text if that was asked for."""
        text = bad.repaired if options.on_error == "repair" else None
        tally, self._kept_last = self.tally, False
        if isinstance(bad, LeftOut):
            tally.left_out.append(tally.records)
            self.size += _LEFT_OUT_BYTES
        # Only the first one is shown when it stops the run.
        elif options.on_error != "fail" or not tally.rejections:
            rejection = Rejection.of(bad, raw, line, tally.records, tally.documents)
            rejection.repaired = text is not None
            tally.rejections.append(rejection)
            self.size += len(rejection.cause) + len(rejection.excerpt)
        if text is None:
            tally.records += 1
        else:
            self.add(text, line if options.wants_lines else None)

    def name_last(self, find_id: Callable[..., str | None], *arguments: object) -> None:
        """Give the last record its id, unless it was left out."""
        if self._kept_last and (record_id := find_id(*arguments)) is not None:
            self.tally.ids[self.tally.documents - 1] = without_surrogates(record_id)

    def keep_first(self, documents: int) -> None:
        """Forget everything after that many documents, bad records included."""
        tally = self.tally
        records = tally.document_records()[documents - 1] + 1
        del self.records[documents:], tally.document_lines[documents:]
        tally.left_out = [record for record in tally.left_out if record < records]
        tally.rejections = [bad for bad in tally.rejections if bad.documents_before < documents]
        tally.ids = {place: name for place, name in tally.ids.items() if place < documents}
        tally.documents = documents
        tally.records = documents + len(tally.skipped())


def record_too_large(line: int | None = 1, record: int | None = None) -> Unreadable:
    return Unreadable(
        "record-too-large",
        f"The record is larger than the limit of {size(MAX_RECORD_BYTES)}.",
        Hint(
            "Split it, or save its text as a plain text file, which may have any size. If the "
            "file is plain text already, pass {--input-format text}."
        ),
        line,
        record,
    )


def damaged(cause: str, hint: str = "Copy or download the file again.") -> Unreadable:
    return Unreadable("damaged-input", cause, hint, None)


def decoded(data: bytes) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError as error:
        raise bad_utf8(data, error, data.decode(errors="replace")) from None


def bad_utf8(data: bytes, error: UnicodeDecodeError, repaired: str) -> BadRecord:
    before = data[max(0, error.start - 20) : error.start].decode(errors="ignore")
    place = f"after {before!r}" if before else "at the start"
    cause = f"Byte 0x{data[error.start]:02X} {place} is not valid UTF-8."
    return BadRecord("bad-utf8", cause, repaired, error.start)


def checked_text(value: object) -> str:
    """Return a field's value if it is text that UTF-8 can hold."""
    if value is None:
        raise BadRecord("text-not-string", "The text is null.")
    if not isinstance(value, str):
        raise BadRecord(
            "text-not-string", f"The text is not a string but a value of type {type_name(value)}."
        )
    if not value.isascii():
        try:
            value.encode()
        except UnicodeEncodeError as error:
            raise BadRecord(
                "lone-surrogate",
                f"The text holds the lone surrogate U+{ord(value[error.start]):04X} "
                f"at character {error.start}, which UTF-8 cannot store.",
                without_surrogates(value),
            ) from None
    return str(value)


def without_surrogates(text: str) -> str:
    return _SURROGATE.sub("\ufffd", text)


def type_name(value: object) -> str:
    return "null" if value is None else type(value).__name__


def _excerpt(raw: object) -> str:
    if isinstance(raw, bytes):
        raw = raw[: 4 * _EXCERPT_LENGTH].decode(errors="backslashreplace").rstrip("\r\n")
    return _printable(clip(str(raw), _EXCERPT_LENGTH))


def _printable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()
