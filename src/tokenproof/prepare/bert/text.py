"""Reading BERT's input: a sentence on each line, and a blank line between documents."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO, NamedTuple

import msgspec

from tokenproof.base.findings import Finding
from tokenproof.base.storage.paths import AnyPath
from tokenproof.base.wording import size
from tokenproof.inputs import ambiguities
from tokenproof.inputs.batch import BadRecord, Block, ParsedBlock, Tally, Unreadable, decoded
from tokenproof.inputs.chunks import FileSegment
from tokenproof.inputs.compression import compression_of, decompressed
from tokenproof.inputs.formats import (
    binary_doubt,
    columnar_format,
    first_line_of,
    has_only_cr,
    json_doubt,
    text_format,
    token_file_doubt,
)
from tokenproof.inputs.input import Input, printable
from tokenproof.inputs.ledger import Ledger
from tokenproof.inputs.options import ReadOptions
from tokenproof.inputs.reader import Reader, Span
from tokenproof.inputs.streams import as_utf8, buffers_of, encoding_of, peek

# The final shuffle needs every sample of a file, so memory grows with it.
MAX_FILE_BYTES = 500_000_000
_LINE_WITHOUT_TOKENS = b"\0"
_UTF8_HINT = "If it is text, save it as UTF-8."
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
    missing_flags: tuple[str, ...] = ("--encoding",)

    def span_blocks(self, file: IO[bytes], span: Span) -> Iterator[Block]:
        name = span.input.base_name
        head, buffers = peek(buffers_of(file, 1 << 20))
        if compression := compression_of(head):
            head, buffers = peek(decompressed(buffers, compression))
        if kind := columnar_format(head, name, compressed=compression is not None):
            raise Unreadable("unsupported-input", f"This is {kind}, not text.", _SHAPE_HINT, None)
        encoding, mark = encoding_of(head, "utf-8")
        # The reference reads a UTF-8 byte order mark as an ordinary character, and so do we.
        buffers = buffers if encoding == "utf-8" else as_utf8(buffers, encoding, mark)
        start, buffers = peek(buffers)
        # The reference drops control characters, so only the first line can show binary data.
        first_line = first_line_of(start)
        found = [token_file_doubt(head, name, _UTF8_HINT), binary_doubt(first_line, _UTF8_HINT)]
        findings = [*filter(None, found), *_shape_doubts(start, name)]
        yield _FileBlock(name, _whole_lines(buffers), findings)


def _shape_doubts(head: bytes, name: str) -> Iterator[Finding]:
    if json_doubt(head) or text_format(head, name, ReadOptions()) != "text":
        cause = "This is JSON or a table, whose syntax would be stored as text."
        yield ambiguities.doubt(ambiguities.RECORDS_AS_SENTENCES, cause, _SHAPE_HINT)
    if has_only_cr(head):
        cause = "Lines end in a lone CR. The reference deletes it, so they would all join."
        yield ambiguities.doubt(ambiguities.LONE_CR, cause, "Save the file with LF or CRLF.")


def whole_file(file: Input, number: int = 0) -> FileSegment:
    return FileSegment([Span(file, number, 0, file.size or 0)])


def read_text(path: AnyPath, on_error: str = "fail") -> bytes:
    """One file as valid UTF-8, whatever its shape. A bad line is raised with its number."""
    file = Input(printable(path), "train", path)
    reader = WholeFileReader(ReadOptions(on_error=on_error), settled=ambiguities.ALL)
    reader.missing_flags = ("--encoding", "--on-error")
    [chunk] = whole_file(file).chunks(reader)
    ledger = Ledger([file], reader)
    text: bytes = ledger.add(chunk.parse(reader)).records[0][1]
    return text


def _whole_lines(buffers: Iterator[bytes]) -> bytes:
    data = bytearray()
    for buffer in buffers:
        data += buffer.replace(b"\r", b"")
        if len(data) > MAX_FILE_BYTES:
            cause = f"One run takes at most {size(MAX_FILE_BYTES)} of text."
            raise Unreadable("input-too-large", cause, "Split the file at blank lines.", None)
    if data and not data.endswith(b"\n"):
        data += b"\n"
    return bytes(data)


def _without_bad_lines(text: bytes, options: ReadOptions) -> tuple[bytes, Tally]:
    try:
        if not text.isascii():
            text.decode()
    except UnicodeDecodeError:
        batch, lines = ParsedBlock(), text.split(b"\n")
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
