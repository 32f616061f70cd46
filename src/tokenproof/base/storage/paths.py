"""Functions that work alike on local paths and on URLs."""

import glob
import os
import re
import stat
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple, TypeAlias, TypeVar

from tokenproof.base.arguments import bad_argument
from tokenproof.base.files import StrPath, sha256_file
from tokenproof.base.findings import Error
from tokenproof.base.storage.remote import WEB, RemotePath
from tokenproof.base.storage.store import Status, redacted

AnyPath: TypeAlias = Path | RemotePath
Item = TypeVar("Item")
Result = TypeVar("Result")

_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+://")
# The first request is retried only briefly, since its address may simply be wrong.
FIRST_CONTACT_SECONDS = 8.0
_REQUESTS_AT_ONCE, _HASHED_AT_ONCE = 16, 4
_LARGE_FILE_BYTES = 1 << 20
_WORTH_A_LISTING = 50
# File times can be this coarse, so a file that was just written may change again unseen.
SETTLING_SECONDS = 2.0


class FileInfo(NamedTuple):
    path: AnyPath
    # None for anything but a regular file.
    size: int | None
    stamp: tuple[int, ...]
    # Equal stamps and identities in two processes prove that both see the same file. None if no
    # such proof is possible.
    identity: int | str | None
    # Whether its server ignores range requests, so that it must be read from the start.
    is_sequential: bool = False


def as_path(name: StrPath | RemotePath) -> AnyPath:
    """Make a local or remote path. A URL is requested once, so that a wrong one fails early."""
    if isinstance(name, RemotePath):
        return name
    text = os.fspath(name)
    if text.startswith("file://"):
        return Path(text.removeprefix("file://"))
    if not is_url(text):
        return Path(os.path.expanduser(text))
    path = RemotePath(text if "?" in text else text.rstrip("/"))
    if path.scheme not in WEB and redacted(text) != text:
        hint = "Give keys in the environment, such as AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
        raise bad_argument(f"The URL of {path} holds a login.", hint)
    try:
        path = path.pinned(FIRST_CONTACT_SECONDS)
        path.status(FIRST_CONTACT_SECONDS)
    except FileNotFoundError:
        pass
    except Error as error:
        # A web server may refuse the URL of a folder, and yet serve the files in it.
        if not (path.scheme in WEB and error.finding.code == "storage-denied" and path.is_dir()):
            raise
    return path


def is_url(name: str) -> bool:
    return bool(_URL.match(name))


def members(path: AnyPath) -> list[AnyPath]:
    """The visible entries of a folder, or else what the path matches as a glob."""
    if isinstance(path, RemotePath):
        found = path.iterdir() if path.is_dir() else path.matches()
        return [each for each in found if not each.name.startswith(".")]
    return list(map(Path, glob.glob(glob.escape(str(path)) + "/*" if path.is_dir() else str(path))))


def name_within(folder: AnyPath, path: AnyPath) -> str:
    return str(path).removeprefix(f"{str(folder).rstrip('/')}/")


def stamp_of(status: os.stat_result | Status) -> tuple[int, ...]:
    """A file's stamp: its size, time and inode. It changes when the file is written or replaced."""
    return status.st_size, status.st_mtime_ns, status.st_ino


def file_info(path: AnyPath) -> FileInfo:
    if isinstance(path, RemotePath):
        path = path.looked_up()
        known = path.stat()
        size = known.st_size if known.st_size >= 0 else None
        url = str(path) if known.st_mtime_ns else None
        return FileInfo(path, size, stamp_of(known), url, known.is_sequential)
    status = path.stat()
    size = status.st_size if stat.S_ISREG(status.st_mode) else None
    # Programs can set a file's modification time, but not its change time.
    is_settled = time.time() - status.st_ctime >= SETTLING_SECONDS
    identity = status.st_ctime_ns if is_settled else None
    return FileInfo(path.absolute(), size, stamp_of(status), identity)


def path_from(folder: AnyPath, given: str) -> str | None:
    """The relative path from an output folder to a local file, which holds if both move together.

    None if it would lead through the root, and so reveal an absolute path that the user did not
    give.
    """
    if not isinstance(folder, Path):
        return None
    # After a link, `..` does not lead back to where the link lies.
    target = os.path.realpath(given) if ".." in Path(given).parts else os.path.abspath(given)
    start = folder.resolve()
    if not os.path.isabs(given) and os.path.commonpath([target, start]) == os.sep:
        return None
    return os.fsencode(os.path.relpath(target, start)).decode(errors="replace")


def recorded_places(folder: AnyPath, given: str, relative: str | None) -> list[str]:
    """The absolute paths at which a file that a manifest names may be now, most likely first."""
    places = [os.path.abspath(given)]
    if relative and isinstance(folder, Path):
        places.insert(0, os.path.normpath(folder.resolve() / relative))
    return places


def local_path(path: AnyPath) -> Path | None:
    """The path if it is local, and None for a URL."""
    return path if isinstance(path, Path) else None


def file_stamps(paths: Sequence[AnyPath]) -> list[tuple[int, ...] | None]:
    """The current stamps, or None for what is no file. One listing replaces many requests."""
    by_folder = defaultdict(list)
    for path in paths:
        if isinstance(path, RemotePath) and path.scheme not in WEB:
            by_folder[path.parent].append(path)
    crowded = (folder for folder, inner in by_folder.items() if len(inner) >= _WORTH_A_LISTING)
    listed = {path.url: path.known for folder in crowded for path in folder.iterdir()}

    def stamp(path: AnyPath) -> tuple[int, ...] | None:
        with suppress(FileNotFoundError, NotADirectoryError):
            if isinstance(path, Path):
                found = path.stat()
                return stamp_of(found) if stat.S_ISREG(found.st_mode) else None
            status = listed.get(path.url) or path.status()
            return status and stamp_of(status)
        return None

    return list(overlapped(stamp, paths, paths))


def overlapped(
    request: Callable[[Item], Result], items: Iterable[Item], places: Iterable[AnyPath]
) -> Iterator[Result]:
    """`map`, with several requests under way at once if any of the `places` they use is remote."""
    is_remote = any(isinstance(path, RemotePath) for path in places)
    yield from _in_threads(request, items, _REQUESTS_AT_ONCE) if is_remote else map(request, items)


def _in_threads(
    request: Callable[[Item], Result], items: Iterable[Item], at_once: int
) -> Iterator[Result]:
    with ThreadPoolExecutor(at_once) as threads:
        pending = []
        try:
            for item in items:
                pending.append(threads.submit(request, item))
                if len(pending) >= at_once:
                    yield pending.pop(0).result()
            while pending:
                yield pending.pop(0).result()
        finally:
            threads.shutdown(cancel_futures=True)


def write_whole(path: AnyPath, buffers: Iterable[bytes | bytearray | memoryview]) -> None:
    """Write a file atomically. It is not synced, so readers must check what they get."""
    if isinstance(path, RemotePath):
        path.write_bytes(b"".join(buffers))
        return
    temporary = temporary_beside(path)
    try:
        with temporary.open("wb") as file:
            file.writelines(buffers)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def remove(path: AnyPath) -> None:
    if isinstance(path, RemotePath):
        path.remove([path])
    else:
        path.unlink(missing_ok=True)


def temporary_beside(path: Path) -> Path:
    """A temporary name beside `path`. It is random, since process ids repeat across machines."""
    return path.with_name(f"{path.name}.{os.urandom(6).hex()}.tmp")


def head_of(path: AnyPath, length: int = 1024) -> bytes:
    if isinstance(path, RemotePath) and (size := path.stat().st_size) >= 0:
        return path.read_range(0, min(length, size)) if size else b""
    with path.open("rb") as file:
        return file.read(length)


def read_range(path: AnyPath, start: int, size: int) -> bytes:
    """Less if the file ends before."""
    if isinstance(path, RemotePath):
        return path.read_range(start, start + size) if size else b""
    with path.open("rb", buffering=0) as file:
        size = min(size, os.fstat(file.fileno()).st_size)
        return os.pread(file.fileno(), size, start)


def read_if_there(path: AnyPath) -> bytes | None:
    try:
        return path.read_bytes()
    except FileNotFoundError:
        return None


def hash_files(paths: Sequence[AnyPath], cancelled: threading.Event | None = None) -> list[str]:
    """The SHA-256 of each file.

    After `cancelled` is set, the result is wrong and must not be used.
    """
    wanted = takewhile(lambda _: not (cancelled and cancelled.is_set()), paths)
    digest = partial(sha256_file, cancelled=cancelled)
    if len(paths) > 1 and _is_large(paths[len(paths) // 2]):
        return list(_in_threads(digest, wanted, _HASHED_AT_ONCE))
    return list(overlapped(digest, wanted, paths))


def _is_large(path: AnyPath) -> bool:
    """Threads would slow down the hashing of small files."""
    return isinstance(path, Path) and path.is_file() and path.stat().st_size > _LARGE_FILE_BYTES
