"""An output folder on a file system, which has locks and can rename."""

import errno
import fcntl
import os
import shutil
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import msgspec

from tokenproof.core.files import StagedFile, sync_folder
from tokenproof.core.report import Error, Where
from tokenproof.shards import manifest
from tokenproof.shards.folder import CLAIMS, OutputFolder
from tokenproof.shards.manifest import Manifest
from tokenproof.shards.staging import Staged, Workspace

_LOCK = "lock"
# A share may arrive just as the last one clears up.
_SHARE_WAITS_SECONDS = 5


class DiskFolder(OutputFolder[Path]):
    """A whole run locks it alone. Shares lock it together, and each its own share alone."""

    def _enter(self) -> None:
        self._is_new = not self.path.exists()
        self._locks = [self._take_lock()]
        if self._share and not self._lock_file(f"share-{self._share.number}.lock", fcntl.LOCK_NB):
            self._unlock()
            raise self._busy(f"share {self._share} of this folder")

    def __exit__(self, *_: object) -> None:
        try:
            if self._share is None:
                worth_keeping = (self.work / CLAIMS).exists() or any(self.work.glob("pieces-*/*"))
                if self._is_whole or not worth_keeping:
                    self._remove_work()
            # The last to leave clears up, and it need not be the one that wrote the manifest.
            elif _lock(self._locks[0], fcntl.LOCK_EX | fcntl.LOCK_NB) and (
                self._is_whole or self._was_replaced()
            ):
                self._remove_work()
        finally:
            self._unlock()

    def workspace_for(self, job: str, overwrite: bool) -> Workspace:
        workspace = Workspace(self.path.absolute(), job)
        others = [path for path in self.work.glob("pieces-*") if path != workspace.pieces]
        if self._share and not overwrite and any(any(other.iterdir()) for other in others):
            raise self._other_job()
        for other in others:
            shutil.rmtree(other, ignore_errors=True)
        (self.work / workspace.pieces.name).mkdir(exist_ok=True)
        leftovers = [
            path
            for pattern in ("*.partial", "*.share")
            for path in self.work.glob(pattern)
            if not path.name.startswith(job)
        ]
        # Among shares, a temporary file may be another's that is being written.
        for path in leftovers + ([] if self._share else list(self.work.rglob("*.tmp"))):
            path.unlink(missing_ok=True)
        return workspace

    def await_turn_to_finish(self) -> None:
        self._lock_file("finish.lock", 0)

    def publish(self, record: Manifest, workspace: Workspace, outputs: list[Staged]) -> None:
        """Replace what was here. Until this point an earlier output has stayed whole."""
        names = [entry.name for entry in outputs]
        staged = {
            name: Path(str(workspace.place_of(name)))
            for name in (*names, CLAIMS, manifest.FILENAME)
        }
        for entry in outputs:
            if staged[entry.name].stat().st_size != entry.bytes:
                raise OSError(errno.EIO, "This changed during the run", str(staged[entry.name]))
        outdated = self._owned() - {*names, manifest.FILENAME}
        _write(staged[manifest.FILENAME], record.encode())
        # A run killed from here on leaves files without a manifest; this says they are ours.
        _write(staged[CLAIMS], msgspec.json.encode([*names, *outdated]))
        staged[CLAIMS].replace(self.work / CLAIMS)
        (self.path / manifest.FILENAME).unlink(missing_ok=True)
        sync_folder(self.path)
        for name in outdated:
            (self.path / name).unlink(missing_ok=True)
            for above in Path(name).parents[:-1]:
                with suppress(OSError):
                    (self.path / above).rmdir()
        for name in names:
            (self.path / name).parent.mkdir(parents=True, exist_ok=True)
            staged[name].replace(self.path / name)
        for folder in {self.path / above for name in names for above in Path(name).parents}:
            sync_folder(folder)
        staged[manifest.FILENAME].replace(self.path / manifest.FILENAME)
        sync_folder(self.path)
        self.mark_whole()

    def _was_replaced(self) -> bool:
        return self._manifest_stamp() not in (None, self._manifest_at_start)

    def _names(self) -> Iterable[str]:
        return (str(p.relative_to(self.path)) for at in ("*", "*/*/*") for p in self.path.glob(at))

    def _take_lock(self) -> int:
        path = self.work / _LOCK
        mode, seconds = (fcntl.LOCK_SH, _SHARE_WAITS_SECONDS) if self._share else (fcntl.LOCK_EX, 0)
        deadline = time.monotonic() + seconds
        for _ in range(1_000):
            # A run that is just ending removes the file; a lock on that one guards nothing.
            with suppress(FileNotFoundError, FileExistsError):
                self.work.mkdir(parents=True, exist_ok=True)
                descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
                try:
                    if _lock(descriptor, mode | fcntl.LOCK_NB):
                        if os.path.samestat(os.fstat(descriptor), path.stat()):
                            return os.dup(descriptor)
                    elif time.monotonic() >= deadline:
                        break
                    else:
                        time.sleep(0.05)
                finally:
                    os.close(descriptor)
        raise self._busy("this folder")

    def _lock_file(self, name: str, flags: int) -> bool:
        self._locks.append(os.open(self.work / name, os.O_RDWR | os.O_CREAT, 0o666))
        return _lock(self._locks[-1], fcntl.LOCK_EX | flags)

    def _unlock(self) -> None:
        while self._locks:
            os.close(self._locks.pop())

    def _busy(self, what: str) -> Error:
        hint = "Wait for it to end, or choose another folder."
        return Error(
            "output-busy", f"Another run is writing to {what}.", Where(str(self.path)), hint
        )

    def _remove_work(self) -> None:
        for path in list(self.work.glob("*")):
            if path.is_dir():
                shutil.rmtree(path, ignore_errors=True)
            elif path.name != _LOCK:
                path.unlink(missing_ok=True)
        (self.work / _LOCK).unlink(missing_ok=True)
        with suppress(OSError):  # The next run may already have moved in.
            self.work.rmdir()
            if self._is_new:
                self.path.rmdir()


def _write(path: Path, content: bytes) -> None:
    file = StagedFile(path)
    try:
        file.write(content)
        file.finish()
    finally:
        file.abandon()


def _lock(descriptor: int, flags: int) -> bool:
    try:
        fcntl.flock(descriptor, flags)
    except BlockingIOError:
        return False
    except OSError as error:
        # Some cluster file systems are mounted without locks; refusing to run there helps nobody.
        if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP):
            raise
    return True
