"""Token ids on disk, seen the same way in every layout."""

import mmap
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from tokenproof.core.files import system_errors
from tokenproof.core.report import Error, Where

Positions = NDArray[np.int64]
CHUNK_ITEMS = 1 << 20
_MOST_OPEN_FILES = 256


def damaged(path: Path, code: str, cause: str, hint: str = "Copy or make the file again.") -> Error:
    return Error(code, cause, Where(str(path)), hint)


@dataclass(frozen=True)
class FileArray:
    """An array inside a file. It is mapped on first use, so pickling it copies no data."""

    path: Path
    dtype: np.dtype[Any]
    offset: int
    length: int
    # Tells this file from one that later takes its name.
    stamp: tuple[int, int]

    @classmethod
    def of(
        cls, path: Path, dtype: np.dtype[Any], offset: int = 0, length: int | None = None
    ) -> "FileArray":
        """Without `length`, the array is the rest of the file."""
        with system_errors(path):
            status = path.stat()
        if length is None:
            length, spare = divmod(status.st_size - offset, dtype.itemsize)
            if spare:
                cause = (
                    f"The file's {status.st_size:,} bytes are no whole number of {dtype} values."
                )
                raise damaged(path, "file-cut", cause, "It is cut, or has another width.")
        return cls(path.absolute(), dtype, offset, length, (status.st_ino, status.st_mtime_ns))

    @property
    def values(self) -> NDArray[Any]:
        return _mapped(self)


@lru_cache(maxsize=_MOST_OPEN_FILES)
def _mapped(array: FileArray) -> NDArray[Any]:
    if array.length == 0:
        return np.empty(0, array.dtype)
    with system_errors(array.path), array.path.open("rb") as file:
        if FileArray.of(array.path, array.dtype, array.offset, array.length) != array:
            cause = "The file was replaced after the dataset was opened."
            raise damaged(array.path, "file-replaced", cause, "Open the dataset again.")
        mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    return np.frombuffer(mapping, array.dtype, array.length, array.offset)


class DocumentEnds(Protocol):
    """Where each document ends, in tokens, exclusive."""

    def __len__(self) -> int: ...

    def at(self, documents: Positions) -> Positions: ...


@dataclass(frozen=True)
class StoredEnds:
    """An index file of uint64 ends."""

    array: FileArray

    @classmethod
    def of(cls, path: Path) -> "StoredEnds":
        return cls(FileArray.of(path, np.dtype("<i8")))

    def __len__(self) -> int:
        return self.array.length

    def at(self, documents: Positions) -> Positions:
        return self.array.values[documents]


class StoredTokens:
    """One split: its files end to end, and its documents if an index says where they are."""

    def __init__(self, layout: str, files: list[FileArray], ends: DocumentEnds | None) -> None:
        self.layout = layout
        self.files = files
        self.ends = ends
        self.dtype = files[0].dtype
        self.starts = list(accumulate((file.length for file in files), initial=0))

    def __len__(self) -> int:
        return self.starts[-1]

    def read(self, start: int, stop: int) -> NDArray[Any]:
        """Like a slice: a range past the end gives what there is."""
        stop, found = min(stop, len(self)), []
        while start < stop:
            number = bisect_right(self.starts, start) - 1
            first = self.starts[number]
            found.append(self.files[number].values[start - first : stop - first])
            start += len(found[-1])
        return found[0] if len(found) == 1 else np.concatenate([np.empty(0, self.dtype), *found])

    def chunks(self) -> Iterator[tuple[int, NDArray[Any]]]:
        for start in range(0, len(self), CHUNK_ITEMS):
            yield start, self.read(start, start + CHUNK_ITEMS)

    def file_at(self, position: int) -> Path:
        return self.files[min(bisect_right(self.starts, position), len(self.files)) - 1].path

    def bounds(self, first: int, stop: int) -> Positions:
        """The start of document `first`, then the end of each document up to `stop`."""
        assert self.ends is not None
        stop = min(stop, len(self.ends))
        ends = self.ends.at(np.arange(max(0, min(first, stop) - 1), stop))
        return ends if min(first, stop) else np.concatenate([[0], ends]).astype(np.int64)
