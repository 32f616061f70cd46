"""From a file's bytes to buffers of UTF-8, whatever it was compressed and encoded with."""

import codecs
import io
import re
from collections.abc import Iterator
from itertools import chain
from typing import IO, Any

from tokenproof.base.hints import Hint
from tokenproof.inputs.batch import damaged

BUFFER_BYTES = 1 << 16

# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    codecs.BOM_UTF8: "utf-8",
}


def buffers_of(file: IO[bytes], size: int = BUFFER_BYTES) -> Iterator[bytes]:
    return iter(lambda: file.read(size), b"")


def peek(buffers: Iterator[bytes], size: int = BUFFER_BYTES) -> tuple[bytes, Iterator[bytes]]:
    """The first `size` bytes, and the whole stream again."""
    taken, length = [], 0
    while length < size and (buffer := next(buffers, None)) is not None:
        taken.append(buffer)
        length += len(buffer)
    return b"".join(taken)[:size], chain(taken, buffers)


def regrouped(buffers: Iterator[bytes], size: int) -> Iterator[bytes]:
    """The same bytes in buffers of exactly `size`, so that cuts never depend on how they came."""
    return buffers_of(as_file(buffers), size)


def as_file(buffers: Iterator[bytes]) -> io.BufferedReader:
    return io.BufferedReader(_BufferReader(buffers))


def encoding_of(head: bytes, declared: str | None) -> tuple[str, int]:
    """The text's encoding, and the length of its byte order mark. A mark overrules `declared`."""
    for mark, encoding in _MARKS.items():
        if head.startswith(mark):
            return encoding, len(mark)
    return codecs.lookup(declared or "utf-8").name, 0


def as_utf8(buffers: Iterator[bytes], encoding: str, mark: int) -> Iterator[bytes]:
    """Convert to UTF-8. Undecodable bytes stay invalid, so that the error names their record."""
    head = next(buffers, b"")
    while len(head) < mark:
        head += next(buffers)
    buffers = chain([head[mark:]], buffers)
    return buffers if encoding == "utf-8" else _recoded(buffers, encoding)


def _recoded(buffers: Iterator[bytes], encoding: str) -> Iterator[bytes]:
    errors = "surrogatepass" if encoding.startswith("utf") else "surrogateescape"
    try:
        for text in codecs.iterdecode(buffers, encoding, errors):
            try:
                yield text.encode()
            except UnicodeEncodeError:
                # One invalid byte for each, so that a repair gives one U+FFFD for each.
                yield re.sub("[\ud800-\udfff]", "\udcff", text).encode(errors="surrogateescape")
    except UnicodeError as error:
        raise damaged(
            f"The file is not valid {encoding}: {getattr(error, 'reason', error)}.",
            Hint("Copy the file again, or name its encoding with {--encoding}."),
        ) from None


class _BufferReader(io.RawIOBase):
    def __init__(self, buffers: Iterator[bytes]) -> None:
        self._buffers = filter(None, buffers)
        self._rest = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        rest = self._rest or memoryview(next(self._buffers, b""))
        length = min(len(buffer), len(rest))
        buffer[:length], self._rest = rest[:length], rest[length:]
        return length
