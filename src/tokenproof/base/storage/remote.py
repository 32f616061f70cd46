"""A URL with as much of `pathlib.Path`'s interface as the readers use."""

import io
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path, PurePosixPath
from typing import IO, Any

from tokenproof.base.findings import Error, Where
from tokenproof.base.storage.store import Result, Status, Store, redacted, with_retries

WEB = ("http", "https")
_FIRST_WINDOW_BYTES, _LARGEST_WINDOW_BYTES = 128 << 10, 8 << 20
_WHOLE_OUTPUT_SIGN = "manifest.json"


@dataclass(frozen=True, order=True, repr=False)
class RemotePath:
    """`url` may hold a secret, so only `str` of it is ever shown or stored."""

    url: str
    # From a listing or an earlier request, to save asking again.
    known: Status | None = field(default=None, compare=False)

    def __str__(self) -> str:
        return redacted(self.url)

    __repr__ = __str__

    def __truediv__(self, name: str) -> "RemotePath":
        return RemotePath(f"{self.url.rstrip('/')}/{name}")

    @property
    def scheme(self) -> str:
        return self.url.partition(":")[0].lower()

    @property
    def name(self) -> str:
        return str(self).rpartition("/")[2]

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.name).suffix

    @property
    def parent(self) -> "RemotePath":
        address = self.url.partition("?")[0] if self.scheme in WEB else self.url
        return RemotePath(address.rpartition("/")[0]) if address.count("/") > 2 else self

    def with_name(self, name: str) -> "RemotePath":
        return self if name == self.name else self.parent / name

    def with_suffix(self, suffix: str) -> "RemotePath":
        return self.with_name(self.name.removesuffix(self.suffix) + suffix)

    def absolute(self) -> "RemotePath":
        return self

    resolve = absolute

    def status(self, patience: float | None = None) -> Status | None:
        """The file's size and version, from a new request. None for a folder."""
        return self._ask(lambda store: store.status(self.url), patience)

    def stat(self) -> Status:
        return self.known or self.status() or Status(0, 0)

    def pinned(self, patience: float) -> "RemotePath":
        """A hub repository's branch can move during a job, so it is replaced by its commit."""
        if self.scheme != "hf":
            return self
        return RemotePath(self._ask(lambda store: store.pinned(self.url), patience))

    def looked_up(self) -> "RemotePath":
        return RemotePath(self.url, self.stat())

    def exists(self) -> bool:
        return self.is_file() or self.is_dir()

    def is_file(self) -> bool:
        return self._kind() == "file"

    def is_dir(self) -> bool:
        return self._kind() == "folder"

    def iterdir(self) -> Iterator["RemotePath"]:
        return self._listed(pattern=False, deep=False)

    def files_below(self) -> Iterator["RemotePath"]:
        return self._listed(pattern=False, deep=True)

    def matches(self) -> Iterator["RemotePath"]:
        """What this URL matches as a glob."""
        return self._listed(pattern=True, deep=False)

    def glob(self, pattern: str) -> Iterator["RemotePath"]:
        return (self / pattern).matches()

    def open(self, mode: str = "rb", buffering: int = -1) -> IO[bytes]:
        raw = _RemoteFile(self, self.stat().st_size)
        return io.BufferedReader(raw, max(buffering, io.DEFAULT_BUFFER_SIZE))

    def read_bytes(self) -> bytes:
        return self._ask(lambda store: store.read(self.url, 0, None))

    def read_range(self, start: int, stop: int) -> bytes:
        return self._ask(lambda store: store.read(self.url, start, stop))

    def read_with_version(self, start: int, stop: int) -> tuple[bytes, int]:
        return self._ask(lambda store: store.read_with_version(self.url, start, stop))

    def write_bytes(self, content: bytes | Path) -> None:
        """Upload bytes or a local file. The object appears whole or not at all."""
        write = partial(store_for(self.scheme).write, self.url, content)
        with_retries(self.url, write, is_upload=True)

    def copy_to(self, target: "RemotePath") -> None:
        """Copy within one store, without a download."""
        copy = partial(store_for(self.scheme).copy, self.url, target.url)
        with_retries(target.url, copy, is_upload=True)

    def remove(self, paths: list["RemotePath"]) -> None:
        """Delete files from this path's store. A missing file is no error."""
        if paths:
            self._ask(lambda store: store.remove([path.url for path in paths]))

    def _kind(self) -> str | None:
        if self.known:
            return "file"
        # Web servers answer for a folder with a page, or not at all; ours have a manifest.
        may_be_ours = self.scheme in WEB and self.name != _WHOLE_OUTPUT_SIGN and "?" not in self.url
        has_extension = self.suffix[1:].isalpha()
        try:
            if may_be_ours and not has_extension and (self / _WHOLE_OUTPUT_SIGN).is_file():
                return "folder"
            return "folder" if self.status() is None else "file"
        except FileNotFoundError:
            return None
        except Error as error:
            # S3 and others answer 403 for a missing file. `as_path` reports a real refusal.
            if self.scheme in WEB and error.finding.code == "storage-denied":
                return None
            raise

    def _listed(self, pattern: bool, deep: bool) -> Iterator["RemotePath"]:
        try:
            found = self._ask(lambda store: store.listing(self.url, pattern, deep))
        except FileNotFoundError:
            found = {}
        return (RemotePath(url, status) for url, status in found.items())

    def _ask(self, request: Callable[[Store], Result], patience: float | None = None) -> Result:
        return with_retries(self.url, partial(request, store_for(self.scheme)), patience)


@cache
def store_for(scheme: str) -> Store:
    if scheme in WEB:
        from tokenproof.base.storage.web_store import WebStore

        return WebStore()
    from tokenproof.base.storage.fsspec_store import FsspecStore

    return FsspecStore(scheme)


# A client's connections and threads do not survive a fork, such as that of a DataLoader's worker.
os.register_at_fork(after_in_child=store_for.cache_clear)


class _RemoteFile(io.RawIOBase):
    """Doubles its read-ahead while reads are sequential. A negative size means unknown."""

    def __init__(self, path: RemotePath, size: int) -> None:
        self._path, self._size = path, size
        self._position = self._start = 0
        self._held, self._ahead = b"", _FIRST_WINDOW_BYTES
        self._has_ended = False

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        end = self._start + len(self._held)
        is_past_size = self._size >= 0 and self._position >= self._size
        if is_past_size or (self._has_ended and self._position >= end):
            return 0
        if not self._start <= self._position < end:
            self._fetch(len(buffer), in_order=end > 0 and self._position == end)
        data = memoryview(self._held)[self._position - self._start :][: len(buffer)]
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)

    def _fetch(self, least: int, in_order: bool) -> None:
        self._ahead = (
            min(2 * self._ahead, _LARGEST_WINDOW_BYTES) if in_order else _FIRST_WINDOW_BYTES
        )
        stop = self._position + least + self._ahead
        stop = stop if self._size < 0 else min(stop, self._size)
        self._start, self._held = self._position, self._path.read_range(self._position, stop)
        self._has_ended = len(self._held) != stop - self._start
        if self._has_ended and self._size >= 0:
            raise Error(
                "input-changed",
                "The file changed its size while it was being read.",
                Where(str(self._path)),
                "Wait until it is written, then run the same command again.",
            )
