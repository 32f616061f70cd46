"""Decompression that never ends quietly on a cut or corrupt file.

The standard library's bzip2 and xz readers ignore a damaged later member as trailing garbage, so
all four formats go through one loop over their decompressor objects.
"""

import re
import sys
from collections.abc import Iterator
from typing import Protocol

from tokenproof.base.files import raise_if_out_of_memory
from tokenproof.inputs.batch import damaged

SUFFIXES = (".gz", ".gzip", ".bgz", ".zst", ".zstd", ".bz2", ".bzip2", ".xz")
_MAGIC = {
    "gzip": re.compile(rb"\x1f\x8b"),
    "zstd": re.compile(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18"),
    "bzip2": re.compile(rb"BZh[1-9](1AY&SY|\x17rE8P\x90)"),
    "xz": re.compile(rb"\xfd7zXZ\x00"),
}
_OUTPUT_BYTES = _LONGEST_GZIP_HEADER = 1 << 20
_LARGEST_ZSTD_WINDOW_LOG = 31


class _Decompressor(Protocol):
    @property
    def eof(self) -> bool: ...
    @property
    def needs_input(self) -> bool: ...
    @property
    def unused_data(self) -> bytes: ...
    def decompress(self, data: bytes, max_length: int, /) -> bytes: ...


def compression_of(head: bytes) -> str | None:
    return next((name for name, magic in _MAGIC.items() if magic.match(head)), None)


def without_compression(name: str) -> str:
    """a.jsonl for a.jsonl.gz."""
    return name.rpartition(".")[0] if name.lower().endswith(SUFFIXES) else name


def decompressed(buffers: Iterator[bytes], compression: str) -> Iterator[bytes]:
    """Every member or frame of the stream, in buffers of bounded size."""
    member: _Decompressor | None = None
    for data in buffers:
        while data or (member and not member.needs_input):
            if member is None:
                if compression in ("gzip", "xz"):
                    data = data.lstrip(b"\0")  # Both allow padding after a member.
                if not data:
                    break
                # isal fails on a header that it is given in two pieces.
                while (
                    compression == "gzip"
                    and _ends_in_gzip_header(data)
                    and (more := next(buffers, b""))
                ):
                    data += more
                member = _decompressor(compression)
            try:
                output = member.decompress(data, _OUTPUT_BYTES)
            except Exception as error:  # Each library has an error type of its own.
                raise_if_out_of_memory(error)
                raise damaged(f"The {compression} data is corrupt ({error}).") from None
            data = b""
            if output:
                yield output
            if member.eof:
                data, member = member.unused_data, None
    if member is not None:
        raise damaged(f"The {compression} data is cut: the file ends in the middle of it.")


def _ends_in_gzip_header(data: bytes) -> bool:
    """After ten bytes, a header may have an extra field, a name, a comment and a checksum."""
    flags, end = data[3] if len(data) > 3 else 0, 10
    if flags & 4:
        end += 2 + int.from_bytes(data[10:12], "little")
    for flag in (8, 16):
        if flags & flag:
            end = data.find(b"\0", end) + 1 or len(data)
    return len(data) <= end + 2 and len(data) < _LONGEST_GZIP_HEADER


def _decompressor(compression: str) -> _Decompressor:
    if compression == "gzip":
        from isal import igzip_lib

        return igzip_lib.IgzipDecompressor(flag=igzip_lib.DECOMP_GZIP)
    if compression == "bzip2":
        import bz2

        return bz2.BZ2Decompressor()
    if compression == "xz":
        import lzma

        return lzma.LZMADecompressor(lzma.FORMAT_XZ)
    if sys.version_info >= (3, 14):
        from compression import zstd
    else:
        from backports import zstd

    window = {int(zstd.DecompressionParameter.window_log_max): _LARGEST_ZSTD_WINDOW_LOG}
    decompressor: _Decompressor = zstd.ZstdDecompressor(options=window)
    return decompressor
