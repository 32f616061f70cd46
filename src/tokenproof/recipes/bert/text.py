"""Reading BERT's input: a sentence on each line, and a blank line between documents."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO, NamedTuple

import msgspec

from tokenproof.core.report import Finding
from tokenproof.core.wording import size
from tokenproof.records.batch import BadRecord, Batch, Block, Tally, Unreadable, decoded
from tokenproof.records.chunks import FileSegment
from tokenproof.records.compression import compression_of, decompressed
from tokenproof.records.formats import columnar_format, has_only_cr, require_text, text_format
from tokenproof.records.input import Input, printable
from tokenproof.records.ledger import Ledger
from tokenproof.records.options import ReadOptions
from tokenproof.records.reader import Reader, Span
from tokenproof.records.streams import as_utf8, buffers_of, encoding_of, peek
from tokenproof.storage.paths import AnyPath

# The final shuffle needs every sample of a file, so memory grows with it.
MAX_FILE_BYTES = 500_000_000
_LINE_WITHOUT_TOKENS = b"\0"
_SHAPE_HINT = "Give plain text with a sentence on each line and a blank line between documents."


class _ParsedFile(NamedTuple):
    """One record, the file's name and text. The tally counts its lines."""

    records: list[tuple[str, bytes]]
    tally: Tally


@dataclass
class _FileBlock:
    """A whole file's text, with no CR and with LF at the end of every line."""

    name: str
    text: bytes
    findings: list[Finding]
    fragment = None

    @property
    def size(self) -> int:
        return len(self.text)

    def content(self) -> bytes:
        return msgspec.msgpack.encode(self)

    def parse(self, options: ReadOptions) -> _ParsedFile:
        text, tally = _without_bad_lines(self.text, options)
        tally.findings += self.findings
        return _ParsedFile([(self.name, text)], tally)


class WholeFileReader(Reader):
    missing_flags = ("--encoding",)

    def span_blocks(self, file: IO[bytes], span: Span) -> Iterator[Block]:
        name = span.input.base_name
        head, buffers = peek(buffers_of(file, 1 << 20))
        if compression := compression_of(head):
            head, buffers = peek(decompressed(buffers, compression))
        if kind := columnar_format(head, name, compressed=compression is not None):
            raise Unreadable("unsupported-input", f"This is {kind}, not text.", _SHAPE_HINT, None)
        encoding, mark = encoding_of(head, "utf-8")
        # In UTF-8 the reference takes the mark as an ordinary character, and so do we.
        buffers = buffers if encoding == "utf-8" else as_utf8(buffers, encoding, mark)
        if encoding == "utf-8":
            require_text(head, head, name, _SHAPE_HINT)
        findings = []
        if text_format(head, name, ReadOptions()) != "text":
            message = "This looks like JSON or a table, but was read as plain text."
            findings.append(Finding("looks-like-records", "warning", message, hint=_SHAPE_HINT))
        if encoding == "utf-8" and has_only_cr(head):
            message = "Lines end in a lone CR. As in the reference, it is deleted and they join."
            hint = "Save it with LF or CRLF."
            findings.append(Finding("cr-line-ends", "warning", message, hint=hint))
        yield _FileBlock(name, _whole_lines(buffers), findings)


def whole_file(file: Input, number: int = 0) -> FileSegment:
    return FileSegment([Span(file, number, 0, file.size or 0)])


def read_text(path: AnyPath, on_error: str = "fail") -> bytes:
    """One file outside a job, as valid UTF-8. A fault is raised with its line."""
    file, reader = (
        Input(printable(path), "train", path),
        WholeFileReader(ReadOptions(on_error=on_error)),
    )
    [chunk] = whole_file(file).chunks(reader)
    ledger = Ledger([file], reader.options, ("--encoding", "--on-error"))
    text: bytes = ledger.add(chunk.parse(reader.options)).records[0][1]
    return text


def _whole_lines(buffers: Iterator[bytes]) -> bytes:
    data = bytearray()
    for buffer in buffers:
        data += buffer.replace(b"\r", b"")
        if len(data) > MAX_FILE_BYTES:
            cause = f"One run takes at most {size(MAX_FILE_BYTES)} of text."
            raise Unreadable("input-too-large", cause, "Split the file at blank lines.", None)
    data += b"\n" if data and not data.endswith(b"\n") else b""
    return bytes(data)


def _without_bad_lines(text: bytes, options: ReadOptions) -> tuple[bytes, Tally]:
    try:
        text.isascii() or text.decode()
    except UnicodeDecodeError:
        batch, lines = Batch(), text.split(b"\n")
        for number, line in enumerate(lines[:-1]):
            try:
                batch.add(decoded(line))
            except BadRecord as bad:
                batch.reject(bad, number + 1, line, options)
                # An empty line in its place would end the document.
                repaired = bad.repaired if options.on_error == "repair" else None
                lines[number] = repaired.encode() if repaired else _LINE_WITHOUT_TOKENS
        return b"\n".join(lines), batch.tally
    count = text.count(b"\n")
    return text, Tally(documents=count, records=count)
