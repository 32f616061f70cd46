"""An array inside a file: mapped from a disk, or fetched in blocks from a server."""

import ctypes
import mmap
import os
import weakref
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from tokenproof.base.arrays import grouped
from tokenproof.base.files import system_errors
from tokenproof.base.findings import Damaged, Where
from tokenproof.base.storage.paths import AnyPath, stamp_of
from tokenproof.base.storage.remote import RemotePath

# A short slice fetches a whole block. A single position, as in a search, fetches a page.
_BLOCK_BYTES, _PAGE_BYTES = 256 << 10, 16 << 10


def open_array(
    path: AnyPath, dtype: np.dtype[Any], offset: int, length: int, stamp: tuple[int, ...]
) -> NDArray[Any] | None:
    """None if a local file has changed since `stamp`. A remote array supports only indexing."""
    if isinstance(path, RemotePath):
        return cast(NDArray[Any], RemoteArray(path, dtype, offset, length, stamp[1]))
    with path.open("rb") as file:
        if stamp_of(os.fstat(file.fileno())) != stamp:
            return None
        mapping = _map(file.fileno(), offset + length * dtype.itemsize)
    return np.frombuffer(mapping, dtype, length, offset)


def release_pages(mapped: NDArray[Any], offset: int) -> None:
    """Drop a whole mapped array's pages from this process. They stay in the system's cache."""
    _c_library().madvise(mapped.ctypes.data - offset, offset + mapped.nbytes, mmap.MADV_DONTNEED)


def has_shrunk(path: AnyPath, stamp: tuple[int, ...]) -> bool:
    """Whether a mapped file was cut in place. Reading it would then give zeros, or a crash."""
    if not isinstance(path, Path):
        return False
    try:
        now = os.stat(path)
    except FileNotFoundError:  # A mapping stays valid after its file is deleted.
        return False
    return now.st_ino == stamp[2] and now.st_size < stamp[0]


def cut_after_opening(path: AnyPath) -> Damaged:
    cause, hint = "The file was cut after the dataset was opened.", "Restore it, and open it again."
    return Damaged("file-cut", cause, Where(str(path)), hint)


def replaced_after_opening(path: AnyPath) -> Damaged:
    cause = "The file was replaced after the dataset was opened."
    return Damaged("file-replaced", cause, Where(str(path)), "Open the dataset again.")


def _map(descriptor: int, size: int) -> memoryview:
    """Map a file through libc: before Python 3.13, `mmap.mmap` would keep each file open."""
    library = _c_library()
    address = library.mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, descriptor, 0)
    if address == ctypes.c_void_p(-1).value:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    memory = (ctypes.c_char * size).from_address(address)
    weakref.finalize(memory, library.munmap, address, size).atexit = False
    return memoryview(memory).toreadonly()


@cache
def _c_library() -> ctypes.CDLL:
    library = ctypes.CDLL(None, use_errno=True)
    pointer, size, number = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    library.mmap.restype = pointer
    library.mmap.argtypes = [pointer, size, number, number, number, ctypes.c_int64]
    library.munmap.argtypes = [pointer, size]
    library.madvise.argtypes = [pointer, size, number]
    return library


class RemoteArray:
    """An array in a remote file. Index it with a number, a slice without a step, or a list."""

    def __init__(
        self, path: RemotePath, dtype: np.dtype[Any], offset: int, length: int, version: int
    ) -> None:
        self._path, self._dtype, self._offset, self._length = path, dtype, offset, length
        self._version = version

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            start, stop, _ = index.indices(self._length)
            items = _BLOCK_BYTES // self._dtype.itemsize
            first = start - start % items
            if stop - first > items:
                return self.read(start, stop)
            return _block(self, first, first + items)[start - first : max(start, stop) - first]
        positions = np.atleast_1d(index)
        positions = positions + self._length * (positions < 0)
        items, values = _PAGE_BYTES // self._dtype.itemsize, np.empty(len(positions), self._dtype)
        if len(positions) > items and np.ptp(positions) < 2 * len(positions):
            return self.read(positions.min(), positions.max() + 1)[positions - positions.min()]
        for page, ours in grouped(positions // items):
            values[ours] = _page(self, page * items, (page + 1) * items)[positions[ours] % items]
        return values if np.ndim(index) else values[0]

    def read(self, start: int, stop: int) -> NDArray[Any]:
        """Fetch exactly these values in one request, without the cache."""
        start, stop = (
            self._offset + int(min(n, self._length)) * self._dtype.itemsize for n in (start, stop)
        )
        if start >= stop:
            return np.empty(0, self._dtype)
        with system_errors(self._path):
            data, version = self._path.read_with_version(start, stop)
        if len(data) < stop - start:
            raise cut_after_opening(self._path)
        if version != self._version:
            raise replaced_after_opening(self._path)
        return np.frombuffer(data, self._dtype)


_block = lru_cache(maxsize=64)(RemoteArray.read)
_page = lru_cache(maxsize=1024)(RemoteArray.read)
