"""Pieces: the finished work on one part, kept on disk so that a broken run can go on.

A piece is one file: the length of its receipt (uint32), the receipt as JSON, the sections, and an
XXH3-128 of all that. The receipt holds a digest of the input that was read, so a piece is reused
only for the very same bytes, wherever they came from.
"""

import os
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from pathlib import Path
from typing import NamedTuple, TypeAlias

import msgspec
import xxhash

from tokenproof.core.files import Bytes, system_errors
from tokenproof.core.report import Error, Where
from tokenproof.records.batch import Tally
from tokenproof.records.options import ReadOptions
from tokenproof.records.parts import Part

Facts: TypeAlias = dict[str, int | str]
# A recipe's work: from a part and its texts to sections of bytes, and figures about them.
Transform: TypeAlias = Callable[[Part, list[str]], tuple[Sequence[Bytes], Facts]]

_LENGTH = struct.Struct("<I")
_CHECKSUM_BYTES = 16


class _Receipt(msgspec.Struct):
    input_digest: str
    tallies: list[Tally]
    section_bytes: list[int]
    facts: Facts


class Piece(NamedTuple):
    path: Path
    facts: Facts
    reused: bool

    def sections(self) -> list[memoryview]:
        if found := _read(self.path):
            return found[1]
        raise Error(
            "piece-damaged",
            "A temporary file was changed or removed during the run.",
            Where(str(self.path)),
            "Run the same command again.",
        )


@dataclass(frozen=True)
class PieceMaker:
    """`prefix` is the start of each piece's path, and must differ whenever `transform` does."""

    prefix: str
    options: ReadOptions
    transform: Transform

    def __call__(self, name: str, part: Part) -> tuple[list[Tally], Piece]:
        path, digest = Path(self.prefix + name), _input_digest(part)
        if (found := _read(path)) and found[0].input_digest == digest:
            return found[0].tallies, Piece(path, found[0].facts, reused=True)
        texts, tallies = part.parse(self.options)
        if part.stops_run(tallies, self.options):
            return tallies, Piece(path, {}, reused=False)
        sections, facts = self.transform(part, texts)
        _write(path, _Receipt(digest, tallies, list(map(len, sections)), facts), sections)
        return tallies, Piece(path, facts, reused=False)


def _input_digest(part: Part) -> str:
    digest = xxhash.xxh3_128(part.split.encode())
    for block in part.blocks:
        content = block.content()
        digest.update(f"|{type(block).__name__} {block.fragment} {len(content)}|".encode())
        digest.update(content)
    return digest.hexdigest()


def _write(path: Path, receipt: _Receipt, sections: Sequence[Bytes]) -> None:
    header = msgspec.json.encode(receipt)
    temporary = path.with_name(f"{path.name}.{os.getpid()}.tmp")
    checksum = xxhash.xxh3_128()
    with system_errors(temporary):
        try:
            with temporary.open("wb") as file:
                for data in (_LENGTH.pack(len(header)), header, *sections):
                    checksum.update(data)
                    file.write(data)
                file.write(checksum.digest())
            # No fsync: after a power cut, the checksum tells whether the piece survived.
            temporary.replace(path)
        finally:
            temporary.unlink(missing_ok=True)


def _read(path: Path) -> tuple[_Receipt, list[memoryview]] | None:
    with system_errors(path):
        try:
            data = memoryview(path.read_bytes())
        except FileNotFoundError:
            return None
    if xxhash.xxh3_128_digest(data[:-_CHECKSUM_BYTES]) != data[-_CHECKSUM_BYTES:]:
        return None
    start = _LENGTH.size + _LENGTH.unpack_from(data)[0]
    try:
        receipt = msgspec.json.decode(data[_LENGTH.size : start], type=_Receipt)
    except msgspec.DecodeError:
        return None
    edges = accumulate(receipt.section_bytes, initial=start)
    return receipt, [data[begin:end] for begin, end in pairwise(edges)]
