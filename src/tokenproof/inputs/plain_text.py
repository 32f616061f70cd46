"""Plain text: a document is the file, a line, a paragraph, or what lies between separators."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from tokenproof.base.findings import Finding
from tokenproof.base.hints import Hint, Option
from tokenproof.base.wording import size
from tokenproof.inputs import ambiguities
from tokenproof.inputs.batch import BadRecord, Fragment, ParsedBlock, Unreadable, decoded
from tokenproof.inputs.formats import binary_doubt
from tokenproof.inputs.options import MAX_UNCUT_BYTES, FindCut, ReadOptions

_BLANK_LINE = re.compile(rb"\n[ \t]*(?=\n)")
_BLANK_START = re.compile(rb"[ \t]*(?=\n|\Z)")
# The tokens that corpora put between documents, at the end of a line.
_MARKER = re.compile(
    rb"(<(?:\|(?:end_?of_?(?:text|doc|document)|eo[sd])\||/s|eo[sd]|EO[SD])>)[ \t]*$", re.MULTILINE
)
_NEAR_END_BYTES = 16_384


@dataclass
class TextBlock:
    """Whole documents with the boundaries between them, or one fragment of a long document."""

    data: bytes
    fragment: Fragment = None
    had_lone_cr: bool = False

    @property
    def size(self) -> int:
        return len(self.data)

    def content(self) -> bytes:
        return self.data

    def parse(self, options: ReadOptions) -> ParsedBlock:
        boundaries = _Boundaries(options)
        documents = boundaries.documents(self.data, self.fragment)
        try:
            if options.wants_lines:
                batch = self._parse_one_by_one(documents, options)
            else:
                batch = ParsedBlock([document.decode() for document in documents], self.fragment)
        except UnicodeDecodeError:
            batch = self._parse_one_by_one(documents, options)
        batch.tally.form = "separated" if boundaries.is_in(self.data) else "plain"
        batch.tally.lines = self.data.count(b"\n")
        batch.tally.findings += filter(None, [binary_doubt(self.data)])
        if self.had_lone_cr:
            message = "Some lines end in a lone CR, which was read as a line break."
            batch.tally.findings.append(Finding(ambiguities.LONE_CR, "note", message))
        if options.separator is None:
            batch.tally.findings += _marker_doubts(self.data)
        return batch

    def _parse_one_by_one(self, documents: list[bytes], options: ReadOptions) -> ParsedBlock:
        batch = ParsedBlock(fragment=self.fragment)
        line, counted, searched = 1, 0, 0
        for document in documents:
            start = self.data.index(document, searched)
            searched = start + len(document)
            line, counted = line + self.data.count(b"\n", counted, start), start
            try:
                batch.add(decoded(document), line if options.wants_lines else None)
            except BadRecord as bad:
                batch.reject(bad, line + document.count(b"\n", 0, bad.offset), document, options)
        return batch


def blocks(
    buffers: Iterator[bytes], options: ReadOptions, block_bytes: int, find_cut: FindCut
) -> Iterator[TextBlock]:
    """Cut at document boundaries, and inside a document only when it outgrows a block."""
    line_ends = _LineEnds(lone_cr=options.documents != "file")
    for block in _blocks(line_ends.as_lf(buffers), _Boundaries(options), block_bytes, find_cut):
        block.had_lone_cr = line_ends.has_met_lone_cr
        yield block


def _blocks(
    buffers: Iterator[bytes], boundaries: "_Boundaries", block_bytes: int, find_cut: FindCut
) -> Iterator[TextBlock]:
    held, inside_document = b"", False
    arrived = bytearray()
    for buffer, is_last in _marking_last(buffers):
        arrived += buffer
        # Search again only once the held text has grown by an eighth, to keep the time linear.
        if len(arrived) < len(held) // 8 and not is_last:
            continue
        held, fresh, arrived = held + arrived, len(arrived), bytearray()
        if inside_document and (end := boundaries.first(held)) is not None:
            yield TextBlock(held[:end], "last")
            held, inside_document = held[end:], False
        if is_last:
            break
        if not inside_document and (start := boundaries.after_last(held)):
            yield TextBlock(held[:start])
            held = held[start:]
        if len(held) < block_bytes:
            continue
        if cut := _cut_inside(held, fresh, boundaries.margin, find_cut):
            yield TextBlock(held[:cut], "middle" if inside_document else "first")
            held, inside_document = held[cut:], True
        elif len(held) > MAX_UNCUT_BYTES:
            raise Unreadable(
                "document-too-large",
                f"The document runs for more than {size(MAX_UNCUT_BYTES)} with no place where "
                "this tokenizer allows a cut.",
                Hint(
                    "Make smaller documents with {--documents line}, {--documents blank-line} or "
                    "{--separator}."
                ),
            )
    yield TextBlock(held, "last" if inside_document else None)


class _Boundaries:
    """Where documents end under one setting."""

    def __init__(self, options: ReadOptions) -> None:
        self._paragraphs = options.documents == "blank-line"
        self._separator = b"\n" if options.documents == "line" else b""
        if options.separator is not None:
            self._separator = options.separator.replace("\r\n", "\n").encode(errors="replace")
        # A separator that has only begun to arrive must not be cut.
        self.margin = len(self._separator)

    def documents(self, data: bytes, fragment: Fragment) -> list[bytes]:
        if not (self._paragraphs or self._separator):
            return [data]
        if fragment in (None, "first") and self._paragraphs and (blank := _BLANK_START.match(data)):
            data = data[blank.end() :]
        if fragment in (None, "last") and self._paragraphs:
            trimmed = data.rstrip(b" \t")
            data = trimmed if trimmed.endswith(b"\n") else data
        if fragment is not None:
            data = data.lstrip(b"\n") if fragment == "first" else data
            return [data.rstrip(b"\n") if fragment == "last" else data]
        pieces = _BLANK_LINE.split(data) if self._paragraphs else data.split(self._separator)
        return [document for piece in pieces if (document := piece.strip(b"\n"))]

    def is_in(self, data: bytes) -> bool:
        return bool(self._separator) and self._separator in data

    def first(self, data: bytes) -> int | None:
        if self._paragraphs:
            return match.start() if (match := _BLANK_LINE.search(data)) else None
        start = data.find(self._separator) if self._separator else -1
        return start if start >= 0 else None

    def after_last(self, data: bytes) -> int:
        """Where the unfinished document begins."""
        if self._paragraphs:
            for start in (max(0, len(data) - _NEAR_END_BYTES), 0):
                if ends := [match.end() for match in _BLANK_LINE.finditer(data, start)]:
                    return ends[-1]
            return 0
        if len(self._separator) <= 1:
            return data.rfind(self._separator) + 1 if self._separator else 0
        # Searching from the end could disagree with `split` on a separator such as "--".
        return len(data) - len(data.split(self._separator)[-1])


def _cut_inside(data: bytes, fresh: int, margin: int, find_cut: FindCut) -> int | None:
    """A cut in the last `fresh` bytes and the second half, so that fragments are long."""
    earliest, stop = max(len(data) // 2, len(data) - fresh - margin), len(data) - margin
    for start in dict.fromkeys((max(earliest, stop - _NEAR_END_BYTES), earliest)):
        text = data[start : max(start, stop)].decode(errors="surrogateescape")
        if cut := find_cut(text):
            return start + len(text[:cut].encode(errors="surrogateescape"))
    return None


@dataclass
class _LineEnds:
    """CRLF always becomes LF. With `lone_cr`, so does a CR by itself."""

    lone_cr: bool
    has_met_lone_cr: bool = False

    def as_lf(self, buffers: Iterator[bytes]) -> Iterator[bytes]:
        carried = b""
        for buffer, is_last in _marking_last(buffers):
            data, carried = carried + buffer, b""
            if b"\r" in data:
                if data.endswith(b"\r") and not is_last:  # Its LF may be in the next buffer.
                    data, carried = data[:-1], b"\r"
                data = data.replace(b"\r\n", b"\n")
                if self.lone_cr and b"\r" in data:
                    data = data.replace(b"\r", b"\n")
                    self.has_met_lone_cr = True
            yield data


def _marking_last(buffers: Iterator[bytes]) -> Iterator[tuple[bytes, bool]]:
    current = next(buffers, b"")
    for following in buffers:
        yield current, False
        current = following
    yield current, True


def _marker_doubts(data: bytes) -> list[Finding]:
    """Detect an unused separator: one marker alone on a line, or two that end lines of text."""
    closing = 0
    for found in _MARKER.finditer(data):
        before = data[data.rfind(b"\n", 0, found.start()) + 1 : found.start()]
        marker = found[1].decode()
        closing += marker.startswith("<|")  # The others may be tags of HTML or XML.
        if closing > 1 or not before.strip():
            cause = f"{marker} seems to stand between documents, but would be stored as text."
            hint = Hint(
                "Pass {}. If it is part of the text, pass {--documents file}.",
                Option("--separator", f"'{marker}'"),
            )
            line = data.count(b"\n", 0, found.start()) + 1
            return [ambiguities.doubt(ambiguities.SEPARATOR_UNUSED, cause, hint, line)]
    return []
