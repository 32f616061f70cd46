"""Megatron's indexed dataset: bare ids in `.bin`, described by `.idx`.

`.idx`: the header below; S int32 lengths; S int64 byte offsets; and D + 1 int64 numbers of each
document's first sequence. We write one sequence for each document.
"""

import struct
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from tokenproof.base.files import Bytes
from tokenproof.base.findings import Error
from tokenproof.base.hints import Hint
from tokenproof.base.storage.paths import AnyPath, head_of
from tokenproof.dataset.layouts.layout import Layout, Target, Widths, Writer
from tokenproof.dataset.split import Split
from tokenproof.dataset.stored import SLICE_ITEMS, FileArray, Positions, StoredTokens, damaged

MAGIC = b"MMIDIDX\0\0"
# Magic, version, type code, S, and D + 1.
_HEADER = struct.Struct("<9sQBQQ")
INTEGER_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_CODES = {np.dtype(name): code for code, name in INTEGER_TYPES.items()}
_UINT16_BELOW = 65_500
LONGEST_SEQUENCE = 2**31 - 1


class Megatron(Layout):
    name = "megatron"
    dtypes = ("uint8", "uint16", "int32")
    file_pattern = r"{stem}\.(bin|idx)"

    def recognises(self, path: AnyPath, head: bytes) -> bool:
        return path.suffix == ".bin" and path.with_suffix(".idx").exists()

    def read_file(self, path: AnyPath, widths: Widths) -> Split:
        return Split(self, _open_pair(path, path.with_suffix(".idx")))

    def files_beside(self, path: AnyPath) -> list[AnyPath]:
        return [path.with_suffix(".idx")]

    def dtype_for(self, vocabulary_size: int, is_bytes: bool) -> np.dtype[Any]:
        return np.dtype("<u2" if vocabulary_size < _UINT16_BELOW else "<i4")

    def writer(self, target: Target) -> Writer:
        return MegatronWriter(target)


class MegatronWriter:
    def __init__(self, target: Target) -> None:
        self._dtype = target.dtype
        self._ids = target.stage(f"{target.stem}.bin")
        self._index = target.stage(f"{target.stem}.idx")
        # The header needs the number of documents, so their ends go to a temporary file first.
        self._ends = tempfile.TemporaryFile(dir=self._index.path.parent)  # noqa: SIM115
        self._documents = 0

    def write(self, ids: Bytes, ends: Positions) -> None:
        self._ids.write(ids)
        self._ends.write(ends.astype("<i8").tobytes())
        self._documents += len(ends)

    def finish(self) -> None:
        write, count = self._index.write, self._documents
        write(_HEADER.pack(MAGIC, 1, _CODES[self._dtype], count, count + 1))
        with self._ends:
            for bounds in self._bounds():
                if (lengths := np.diff(bounds)).max() > LONGEST_SEQUENCE:
                    cause = f"Megatron's index cannot hold a document of {lengths.max():,} tokens."
                    hint = Hint("Make smaller documents with {--documents} or {--separator}.")
                    raise Error("document-too-large", cause, hint=hint)
                write(lengths.astype("<i4").tobytes())
            for bounds in self._bounds():
                write((bounds[:-1] * self._dtype.itemsize).astype("<i8").tobytes())
        for first in range(0, count + 1, SLICE_ITEMS):
            write(np.arange(first, min(first + SLICE_ITEMS, count + 1), dtype="<i8").tobytes())

    def _bounds(self) -> Iterator[Positions]:
        self._ends.seek(0)
        bounds = np.zeros(1, np.int64)
        while data := self._ends.read(8 * SLICE_ITEMS):
            bounds = np.concatenate([bounds[-1:], np.frombuffer(data, "<i8")])
            yield bounds


@dataclass(frozen=True)
class MegatronEnds:
    lengths: FileArray
    offsets: FileArray
    first_sequences: FileArray
    ids: FileArray

    def __len__(self) -> int:
        return self.first_sequences.length - 1

    def at(self, documents: Positions) -> Positions:
        following = self.first_sequences.values[documents + 1]
        ends = np.full(len(documents), self.ids.length)
        inside = (following >= 0) & (following < self.offsets.length)
        ends[inside] = self.offsets.values[following[inside]] // self.ids.dtype.itemsize
        return ends

    def check(self) -> None:
        expected = 0
        for first in range(0, self.lengths.length, SLICE_ITEMS):
            some = slice(first, first + SLICE_ITEMS)
            sizes = self.lengths.values[some].astype(np.int64) * self.ids.dtype.itemsize
            ends = expected + np.cumsum(sizes)
            if (wrong := (self.offsets.values[some] != ends - sizes) | (sizes < 0)).any():
                cause = "This sequence's offset or length does not follow from those before it."
                record = first + int(wrong.argmax())
                raise damaged(self.lengths.path, "index-mismatch", cause, record=record)
            expected = int(ends[-1])
        for first in range(0, len(self), SLICE_ITEMS):
            wrong = np.diff(self.first_sequences.values[first : first + SLICE_ITEMS + 1]) < 0
            if wrong.any():
                cause = "This document ends before it begins."
                record = first + int(wrong.argmax())
                raise damaged(self.lengths.path, "index-mismatch", cause, record=record)


def _open_pair(data: AnyPath, index: AnyPath) -> StoredTokens:
    """Checks in constant time that the header and both sizes agree."""
    header = head_of(index, _HEADER.size)
    if len(header) < _HEADER.size or not header.startswith(MAGIC):
        raise damaged(index, "header-mismatch", "The file does not begin as a Megatron index does.")
    _, version, code, sequences, entries = _HEADER.unpack(header)
    if version != 1 or code not in INTEGER_TYPES or entries == 0:
        cause = f"Version {version}, type {code} and {entries} entries describe no token index."
        raise damaged(index, "header-mismatch", cause)
    needed, size = _HEADER.size + 12 * sequences + 8 * entries, index.stat().st_size
    if size not in (needed, needed + sequences):  # A multimodal index adds a byte per sequence.
        cause = f"The header calls for {needed:,} bytes, but the file has {size:,}."
        raise damaged(index, "file-cut" if size < needed else "header-mismatch", cause)
    ids = FileArray.of(data, np.dtype(INTEGER_TYPES[code]))
    ends = MegatronEnds(
        FileArray.of(index, np.dtype("<i4"), _HEADER.size, sequences),
        FileArray.of(index, np.dtype("<i8"), _HEADER.size + 4 * sequences, sequences),
        FileArray.of(index, np.dtype("<i8"), _HEADER.size + 12 * sequences, entries),
        ids,
    )
    if (ends.first_sequences.read(0, 1).sum(), ends.first_sequences.last()) != (0, sequences):
        raise damaged(index, "index-mismatch", "Its documents do not cover its sequences.")
    last_start = ends.offsets.last() // ids.dtype.itemsize
    ids.require_length(last_start + ends.lengths.last(), index.name)
    return StoredTokens([ids], ends)
