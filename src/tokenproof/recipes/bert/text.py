"""Reading BERT's input: a sentence on each line, and a blank line between documents."""

from tokenproof.core.files import system_errors
from tokenproof.core.report import Finding
from tokenproof.core.wording import size
from tokenproof.records.batch import BadRecord, Batch, Tally, Unreadable, decoded
from tokenproof.records.compression import compression_of, decompressed
from tokenproof.records.formats import columnar_format, has_only_cr, text_format
from tokenproof.records.ledger import Ledger
from tokenproof.records.options import ReadOptions
from tokenproof.records.sources import Source
from tokenproof.records.streams import as_utf8, buffers_of, encoding_of, peek
from tokenproof.storage.paths import AnyPath

# The final shuffle needs every sample of a file, so memory grows with it.
MAX_FILE_BYTES = 500_000_000
_LINE_WITHOUT_TOKENS = b"\0"


def read_lines(path: AnyPath, on_error: str) -> tuple[bytes, Tally]:
    """Valid UTF-8 with no CR, in which every line ends in LF. Each line is a record."""
    with system_errors(path), path.open("rb") as file:
        head, buffers = peek(buffers_of(file, 1 << 20))
        if compression := compression_of(head):
            head, buffers = peek(decompressed(buffers, compression))
        if kind := columnar_format(head, path.name, compressed=compression is not None):
            raise Unreadable("unsupported-input", f"This is {kind}, not text.", _SHAPE_HINT, None)
        encoding, mark = encoding_of(head, "utf-8")
        # In UTF-8 the reference takes the mark as an ordinary character, and so do we.
        buffers = buffers if encoding == "utf-8" else as_utf8(buffers, encoding, mark)
        data = bytearray()
        for buffer in buffers:
            data += buffer.replace(b"\r", b"")
            if len(data) > MAX_FILE_BYTES:
                cause = f"One run takes at most {size(MAX_FILE_BYTES)} of text."
                raise Unreadable("input-too-large", cause, "Split the file at blank lines.", None)
    data += b"\n" if data and not data.endswith(b"\n") else b""
    text, tally = _without_bad_lines(bytes(data), ReadOptions(on_error=on_error))
    if text_format(head, path.name, ReadOptions()) != "text":
        message = "This looks like JSON or a table, but was read as plain text."
        tally.findings.append(Finding("looks-like-records", "warning", message, hint=_SHAPE_HINT))
    if encoding == "utf-8" and has_only_cr(head):
        message = "Lines end in a lone CR here. As in the reference, it is deleted and they join."
        hint = "Save it with LF or CRLF."
        tally.findings.append(Finding("cr-line-ends", "warning", message, hint=hint))
    return text, tally


def read_text(path: AnyPath) -> bytes:
    """`read_lines` outside a job: the first fault is raised with its place."""
    ledger = Ledger([Source(str(path), "train")], "fail")
    try:
        text, tally = read_lines(path, "fail")
    except Unreadable as failure:
        raise ledger.error(0, failure) from None
    ledger.enter(0, tally)
    return text


_SHAPE_HINT = "Give plain text with a sentence on each line and a blank line between documents."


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
