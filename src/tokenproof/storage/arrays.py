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

from tokenproof.storage.paths import AnyPath, stamp_of
from tokenproof.storage.remote import RemotePath

_BLOCK_BYTES = 256 << 10


def open_array(
    path: AnyPath, dtype: np.dtype[Any], offset: int, length: int, stamp: tuple[int, ...]
) -> NDArray[Any] | None:
    """None if a local file no longer has that stamp. A remote array can only be indexed."""
    if isinstance(path, RemotePath):
        return cast(NDArray[Any], RemoteArray(path, dtype, offset, length))
    with path.open("rb") as file:
        if stamp_of(os.fstat(file.fileno())) != stamp:
            return None
        mapping = _map(file.fileno(), offset + length * dtype.itemsize)
    return np.frombuffer(mapping, dtype, length, offset)


def has_shrunk(path: AnyPath, stamp: tuple[int, ...]) -> bool:
    """Whether a mapped file was cut in place. Reading it would then give zeros, or a crash."""
    try:
        return (
            isinstance(path, Path)
            and (now := os.stat(path)).st_ino == stamp[2]
            and now.st_size < stamp[0]
        )
    except FileNotFoundError:  # A mapping outlives its file's name.
        return False


def _map(descriptor: int, size: int) -> memoryview:
    """Before Python 3.13, `mmap.mmap` keeps each file open, and datasets have thousands."""
    library = _c_library()
    address = library.mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, descriptor, 0)
    if address == ctypes.c_void_p(-1).value:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    memory = (ctypes.c_char * size).from_address(address)
    weakref.finalize(memory, library.munmap, address, size).atexit = False
    return memoryview(memory).toreadonly()


@cache
def _c_library() -> ctypes.CDLL:
    library, number = ctypes.CDLL(None, use_errno=True), ctypes.c_int
    library.mmap.restype = ctypes.c_void_p
    library.mmap.argtypes = [
        ctypes.c_void_p,
        ctypes.c_size_t,
        number,
        number,
        number,
        ctypes.c_int64,
    ]
    library.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
    return library


class RemoteArray:
    """Takes a number, a slice without a step, or a list of positions."""

    def __init__(self, path: RemotePath, dtype: np.dtype[Any], offset: int, length: int) -> None:
        self._path, self._dtype, self._offset, self._length = path, dtype, offset, length
        self._block_items = _BLOCK_BYTES // dtype.itemsize

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            start, stop, _ = index.indices(self._length)
            first = start - start % self._block_items
            if stop - first > self._block_items:
                return self._read(start, stop)
            return _block(self, first)[start - first : max(start, stop) - first]
        positions = np.atleast_1d(index)
        blocks, places = np.divmod(positions + self._length * (positions < 0), self._block_items)
        values = np.empty(len(positions), self._dtype)
        for block in np.unique(blocks).tolist():
            values[blocks == block] = _block(self, block * self._block_items)[
                places[blocks == block]
            ]
        return values if np.ndim(index) else values[0]

    def block_at(self, first: int) -> NDArray[Any]:
        return self._read(first, min(first + self._block_items, self._length))

    def _read(self, start: int, stop: int) -> NDArray[Any]:
        with self._path.open() as file:
            file.seek(self._offset + start * self._dtype.itemsize)
            return np.frombuffer(file.read((stop - start) * self._dtype.itemsize), self._dtype)


_block = lru_cache(maxsize=64)(RemoteArray.block_at)
