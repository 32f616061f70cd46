"""Arrays of token ids on disk and their document indexes, independent of the layout."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from tokenproof.base.arrays import grouped, offsets_from
from tokenproof.base.files import system_errors
from tokenproof.base.findings import Damaged, Error, Where
from tokenproof.base.storage.arrays import (
    RemoteArray,
    cut_after_opening,
    has_shrunk,
    open_array,
    release_pages,
    replaced_after_opening,
)
from tokenproof.base.storage.paths import AnyPath, file_info, local_path

Positions = NDArray[np.int64]
SLICE_ITEMS = 1 << 20
# Linux allows a process 65,530 mappings by default.
_MOST_MAPPED_FILES = 8192


def damaged(
    path: AnyPath,
    code: str,
    cause: str,
    hint: str = "Copy or make the file again.",
    record: int | None = None,
) -> Damaged:
    return Damaged(code, cause, Where(str(path), record=record), hint)


@dataclass(frozen=True)
class FileArray:
    """An array inside a file. It is mapped on first use, so pickling it copies no data."""

    path: AnyPath
    dtype: np.dtype[Any]
    offset: int
    length: int
    # Identifies this version of the file, so that a replacement is noticed.
    stamp: tuple[int, ...]
    # If `path` is temporary, the table that it was unpacked from.
    unpacked_from: AnyPath | None = None

    def __hash__(self) -> int:
        return hash((self.stamp, self.offset))  # Hashing the path would slow every read.

    @classmethod
    def of(
        cls, path: AnyPath, dtype: np.dtype[Any], offset: int = 0, length: int | None = None
    ) -> "FileArray":
        """Without `length`, the array is the rest of the file."""
        with system_errors(path):
            file = file_info(path)
        if length is None:
            length, spare = divmod(file.stamp[0] - offset, dtype.itemsize)
            if spare:
                cause = f"The file's {file.stamp[0]:,} bytes are no whole number of {dtype} values."
                raise damaged(path, "file-cut", cause, "It is cut, or has another width.")
        return cls(file.path, dtype, offset, length, file.stamp)

    @property
    def known_as(self) -> AnyPath:
        return self.unpacked_from or self.path

    def require_length(self, expected: int, source: str, code: str = "index-mismatch") -> None:
        if self.length != expected:
            cause = (
                f"It holds {self.length:,} {self.dtype.name} ids, but {source} says {expected:,}."
            )
            if expected and self.length in (2 * expected, expected / 2):
                raise damaged(self.path, "wrong-width", f"{cause} They have another width.")
            raise damaged(self.path, "file-cut" if self.length < expected else code, cause)

    @property
    def values(self) -> NDArray[Any]:
        """The array. If the file is remote, it supports only indexing."""
        if has_shrunk(self.path, self.stamp):
            raise cut_after_opening(self.path)
        return _mapped(self)

    def read(self, start: int, stop: int, exact: bool = True) -> NDArray[Any]:
        """Read a slice. Unless `exact`, a remote file is read ahead, to speed up later reads."""
        values: Any = self.values
        is_own_request = exact and isinstance(values, RemoteArray)
        return np.asarray(values.read(start, stop) if is_own_request else values[start:stop])

    def last(self) -> int:
        """The last value, or 0 if there is none."""
        return int(self.read(max(0, self.length - 1), self.length).sum())


@lru_cache(maxsize=_MOST_MAPPED_FILES)
def _mapped(array: FileArray) -> NDArray[Any]:
    if array.length == 0:
        return np.empty(0, array.dtype)
    with system_errors(array.path):
        values = open_array(array.path, array.dtype, array.offset, array.length, array.stamp)
    if values is None:
        raise replaced_after_opening(array.path)
    return values


def unmap_files() -> None:
    """Pages that were read count as memory, so a long pass over indexes calls this now and then."""
    _mapped.cache_clear()


class DocumentIndex(Protocol):
    """A number for each document or row, such as where it ends. It is read on demand."""

    def __len__(self) -> int: ...

    def at(self, documents: Positions) -> Positions: ...

    def check(self) -> None:
        """Read all of it, and raise Damaged where it contradicts itself."""


@dataclass(frozen=True)
class StoredIndex:
    """A file of uint64."""

    array: FileArray

    @classmethod
    def of(cls, path: AnyPath) -> "StoredIndex":
        return cls(FileArray.of(path, np.dtype("<i8")))

    def __len__(self) -> int:
        return self.array.length

    def at(self, documents: Positions) -> Positions:
        return self.array.values[documents]

    def check(self) -> None:
        before = 0
        for first in range(0, len(self), SLICE_ITEMS):
            ends = self.array.values[first : first + SLICE_ITEMS]
            if (wrong := np.diff(ends, prepend=before) < 0).any():
                cause, record = "This document ends before it begins.", first + int(wrong.argmax())
                raise damaged(self.array.path, "index-mismatch", cause, record=record)
            before = int(ends[-1])


@dataclass(frozen=True)
class MemoryIndex:
    values: Positions

    def __len__(self) -> int:
        return len(self.values)

    def at(self, documents: Positions) -> Positions:
        return self.values[documents]

    def check(self) -> None:
        """An index in memory cannot be damaged."""


@dataclass(frozen=True)
class CountingIndex:
    """The numbers from `first` on."""

    length: int
    first: int

    def __len__(self) -> int:
        return self.length

    def at(self, documents: Positions) -> Positions:
        return documents + self.first

    def check(self) -> None:
        """Nothing is stored, so nothing can be damaged."""


class ChainedIndex:
    """The indexes of several files as one. `starts` has the offset to add to each one's values."""

    def __init__(self, parts: list[DocumentIndex], starts: list[int]) -> None:
        self._parts, self._starts = parts, starts
        self._firsts = offsets_from(list(map(len, parts)))

    def __len__(self) -> int:
        return int(self._firsts[-1])

    def at(self, documents: Positions) -> Positions:
        owners = np.searchsorted(self._firsts, documents, "right") - 1
        ends = np.empty(len(documents), np.int64)
        for owner, ours in grouped(owners):
            inner = documents[ours] - self._firsts[owner]
            ends[ours] = self._parts[owner].at(inner) + self._starts[owner]
        return ends

    def documents_at(self, positions: Positions) -> Positions:
        owners = np.searchsorted(self._starts[:-1], positions, "right") - 1
        documents = self._firsts[owners]
        for owner, ours in grouped(owners):
            inner = positions[ours] - self._starts[owner]
            documents[ours] += documents_at(self._parts[owner], inner)
        return documents

    def check(self) -> None:
        for part in self._parts:
            part.check()


def bounds_in(ends: DocumentIndex, first: int, stop: int) -> Positions:
    """The start of item `first`, and then the end of each item up to `stop`."""
    stop = min(stop, len(ends))
    first = min(first, stop)
    found = ends.at(np.arange(max(0, first - 1), stop))
    return found if first else np.concatenate([[0], found]).astype(np.int64)


def documents_at(ends: DocumentIndex, positions: Positions) -> Positions:
    """For each position, the first item that ends after it, by binary search."""
    if isinstance(ends, MemoryIndex):
        return ends.values.searchsorted(positions, "right")
    if isinstance(ends, ChainedIndex):
        return ends.documents_at(positions)
    if isinstance(ends, StoredIndex) and local_path(ends.array.path):
        return ends.array.values.searchsorted(positions, "right")
    low, high = np.zeros(len(positions), np.int64), np.full(len(positions), len(ends))
    for _ in range(len(ends).bit_length()):
        middle = np.minimum((low + high) // 2, len(ends) - 1)
        is_past = ends.at(middle) <= positions
        low, high = np.where(is_past, middle + 1, low), np.where(is_past, high, middle)
    return low


class StoredTokens:
    """The ids of several files as one array. `ends` is the index of documents, if there is one."""

    def __init__(self, files: list[FileArray], ends: DocumentIndex | None) -> None:
        self.files = files
        self.ends = ends
        dtypes = {file.dtype for file in files}
        self.dtype = dtypes.pop() if len(dtypes) == 1 else np.result_type(*dtypes)
        self.starts = list(accumulate((file.length for file in files), initial=0))

    def __len__(self) -> int:
        return self.starts[-1]

    def read(self, start: int, stop: int, exact: bool = False) -> NDArray[Any]:
        """Like a slice: a range past the end gives what there is."""
        stop, found = min(stop, len(self)), []
        while start < stop:
            number = bisect_right(self.starts, start) - 1
            first = self.starts[number]
            found.append(self.files[number].read(start - first, stop - first, exact))
            start += len(found[-1])
        return found[0] if len(found) == 1 else np.concatenate([np.empty(0, self.dtype), *found])

    def slices(self, first: int = 0, stop: int | None = None) -> Iterator[tuple[int, NDArray[Any]]]:
        stop = len(self) if stop is None else stop
        for start in range(first, stop, SLICE_ITEMS):
            yield start, self.read(start, end := min(stop, start + SLICE_ITEMS))
            if end - start == SLICE_ITEMS:
                self.release(start, end)

    def release(self, start: int, stop: int) -> None:
        """Unmap the pages that hold these ids, which would count as this process's memory."""
        first = bisect_right(self.starts, start) - 1
        for file in self.files[first : bisect_left(self.starts, stop)]:
            if file.length and local_path(file.path):
                release_pages(_mapped(file), file.offset)

    def file_at(self, position: int) -> AnyPath:
        return self.files[min(bisect_right(self.starts, position), len(self.files)) - 1].known_as

    def bounds(self, first: int, stop: int) -> Positions:
        """The start of document `first`, then the end of each document up to `stop`."""
        assert self.ends is not None
        return bounds_in(self.ends, first, stop)

    def starts_of(self, documents: Positions) -> Positions:
        assert self.ends is not None
        return np.where(documents > 0, self.ends.at(np.maximum(documents - 1, 0)), 0)

    def spans(self, documents: Positions) -> tuple[Positions, Positions]:
        """The start and the length of each of these documents."""
        starts = self.starts_of(documents)
        return starts, self.starts_of(documents + 1) - starts

    def where(self, document: int, position: int | None = None) -> Where:
        """The place of a document, or of a position inside it."""
        file = self.file_at(max(0, self.start_of(document) + (position or 0)))
        return Where(str(file), record=document, position=position)

    def where_at(self, position: int) -> Where:
        """The place of a position in the whole split. With an index, it names the document."""
        if not self.ends:
            return Where(str(self.file_at(position)), position=position)
        document = int(self.documents_at(np.array([position]))[0])
        return self.where(document, position - self.start_of(document))

    def start_of(self, document: int) -> int:
        """Where a document starts. One past the last document gives the total number of ids."""
        return int(self.bounds(document, document)[0])

    def documents_at(self, positions: Positions) -> Positions:
        """The document that holds each position."""
        assert self.ends is not None
        return documents_at(self.ends, positions)

    def document_groups(self, tokens: int) -> list[range]:
        """Ranges of documents with about `tokens` tokens each. A document is never cut."""
        holders = self.documents_at(np.arange(tokens, len(self), tokens))
        edges = sorted({0, *holders.tolist(), len(self.ends or ())})
        return [range(*pair) for pair in pairwise(edges)]

    def bound_slices(self) -> Iterator[tuple[int, Positions]]:
        for first in range(0, len(self.ends or ()), SLICE_ITEMS):
            yield first, self.bounds(first, first + SLICE_ITEMS)

    def take(self, positions: Positions) -> NDArray[Any]:
        owners = np.searchsorted(self.starts, positions, "right") - 1
        ids = np.empty(len(positions), self.dtype)
        for owner, ours in grouped(owners):
            ids[ours] = self.files[owner].values[positions[ours] - self.starts[owner]]
        return ids


def joined(parts: list[StoredTokens]) -> StoredTokens:
    if len(parts) == 1:
        return parts[0]
    stored = StoredTokens([file for part in parts for file in part.files], None)
    indexes = [part.ends for part in parts if part.ends is not None]
    if len(indexes) == len(parts):
        stored.ends = ChainedIndex(indexes, list(accumulate(map(len, parts), initial=0)))
    return stored


def id_out_of_range(stored: StoredTokens, start: int, vocabulary_size: int) -> Error:
    """The error for the first id at or after `start` that is outside the vocabulary."""
    for first, ids in stored.slices(start):
        is_outside = (ids < 0) | (ids >= np.int64(vocabulary_size))
        if is_outside.any():
            place = int(is_outside.argmax())
            cause = f"This document holds the id {ids[place]}, which is not in the vocabulary."
            hint = "Check the tokenizer and the id width."
            return Error("id-out-of-range", cause, stored.where_at(first + place), hint)
    raise AssertionError("Every id is in the vocabulary.")
