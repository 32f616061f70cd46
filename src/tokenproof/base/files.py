"""Hashing files, writing them safely, and turning OS errors into our own."""

import errno
import hashlib
import os
import re
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Literal, Protocol, TypeAlias

from tokenproof.base.findings import Error, Where
from tokenproof.base.hints import Hint

StrPath: TypeAlias = str | os.PathLike[str]
Bytes: TypeAlias = bytes | bytearray | memoryview

_BUFFER_BYTES = 1 << 20
_WRITEBACK_BYTES = 8 << 20
_NO_ROOM = "Free some space and run the same command again: finished work is kept."
_NO_MEMORY = re.compile(
    "bad_alloc|can.?t allocate memory|(cannot|failed to|unable to) allocate|not enough memory"
    "|out of memory|memory allocation failed|can't start new thread",
    re.IGNORECASE,
)
_HINTS = {
    errno.EMFILE: Hint("Raise the limit on open files (ulimit -n), or pass fewer {--workers}."),
    errno.ENOSPC: _NO_ROOM,
    errno.EDQUOT: _NO_ROOM,
    errno.EFBIG: "Lift the limit on file size and run the same command again.",
    errno.EACCES: "Check its permissions.",
    errno.EROFS: "Choose a folder that can be written to.",
}


def raise_if_out_of_memory(error: BaseException) -> None:
    """Raise MemoryError if a library's error means that, so that no file is blamed for it."""
    is_memory = isinstance(error, MemoryError) or getattr(error, "errno", None) == errno.ENOMEM
    if is_memory or _NO_MEMORY.search(str(error)):
        raise MemoryError from error


@contextmanager
def system_errors(path: object = None) -> Iterator[None]:
    """Turn an OSError into an Error that names its file, or `path` if it has none."""
    try:
        yield
    except OSError as error:
        raise_if_out_of_memory(error)
        name = error.filename if isinstance(error.filename, str | os.PathLike) else path
        raise Error(
            "system-error",
            f"{error.strerror or error}.",
            Where(str(name)) if name else None,
            _HINTS.get(error.errno or 0, "Check the path, then run the same command again."),
        ) from error


class Readable(Protocol):
    def open(self, mode: Literal["rb"], buffering: int = ...) -> IO[bytes]: ...


def sha256_file(path: Readable, cancelled: threading.Event | None = None) -> str:
    digest = hashlib.sha256()
    with system_errors(path), path.open("rb", buffering=0) as file:
        while (buffer := file.read(_BUFFER_BYTES)) and not (cancelled and cancelled.is_set()):
            digest.update(buffer)
    return digest.hexdigest()


def sync_file(path: Path) -> None:
    with path.open("rb") as file:
        os.fsync(file.fileno())


def sync_folder(folder: Path) -> None:
    """Make the renames in a folder survive a power cut, where its file system can."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):
            raise
    finally:
        os.close(descriptor)


class StagedFile:
    """An output under a temporary path, hashed as it is written.

    If an interrupted run left a file there, the bytes that already match are not written again.
    """

    def __init__(self, path: Path, on_finish: "Callable[[StagedFile], None] | None" = None) -> None:
        self._on_finish = on_finish
        self.path = path
        self.size = 0
        self.sha256 = ""
        path.touch()
        self._file = path.open("r+b")
        self._follows_old_content = True
        self._digest: hashlib._Hash | None = hashlib.sha256()
        self._written_back = 0

    def write(self, data: Bytes) -> None:
        self._store(data, self.size)
        self._hash(data)
        self.size += len(data)

    def _hash(self, data: Bytes) -> None:
        if self._digest:
            self._digest.update(data)

    def _store(self, data: Bytes, start: int) -> None:
        if self._follows_old_content and self._file.read(len(data)) != bytes(data):
            self._follows_old_content = False
            self._file.seek(start)
        if not self._follows_old_content:
            self._file.write(data)
        if start - self._written_back >= _WRITEBACK_BYTES and hasattr(os, "posix_fadvise"):
            # This starts the disk's work now, so that the closing fsync has little to wait for,
            # and frees the pages that are on disk, which are cheaper to reuse than fresh ones.
            behind = max(0, self._written_back - 16 * _WRITEBACK_BYTES)
            os.posix_fadvise(self._file.fileno(), behind, 0, os.POSIX_FADV_DONTNEED)
            self._written_back = start

    def replace_start(self, data: bytes) -> None:
        """Overwrite a header that is known only at the end. `finish` then hashes the file anew."""
        self._file.seek(0)
        self._file.write(data)
        self._file.seek(self.size)
        self._digest = None

    def finish(self) -> None:
        """Sync the file to disk and set `sha256`."""
        if self._file.closed:
            return
        with self._file:
            self._file.truncate(self.size)
            self._file.flush()
            os.fsync(self._file.fileno())
        self.sha256 = self._digest.hexdigest() if self._digest else sha256_file(self.path)
        if self._on_finish:
            self._on_finish(self)

    def abandon(self) -> None:
        # On a full disk, closing fails too. That must not hide the first error.
        with suppress(OSError):
            self._file.close()


# Gives the file that will be published under a name.
Stage: TypeAlias = Callable[[str], StagedFile]
