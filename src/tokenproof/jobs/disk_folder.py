"""An output folder on a file system, which has locks and can rename."""

import errno
import fcntl
import os
import shutil
import time
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path

import msgspec

from tokenproof.base.files import StagedFile, sha256_file, sync_folder
from tokenproof.base.findings import Error, Where
from tokenproof.jobs.folder import CLAIMS, OutputFolder
from tokenproof.jobs.manifest import FILENAME, Manifest, OutputName
from tokenproof.jobs.workspace import (
    OUTPUTS,
    WORK,
    StagedOutput,
    Workspace,
    partial_name,
    short_digest,
)

_LOCK = "lock"
# For each output, the name under which it waits.
_MOVES = "moves.json"
# How long a shard waits for the lock, which another may hold while it cleans up.
_SHARD_WAITS_SECONDS = 5


class DiskWorkspace(Workspace):
    """A task's outputs wait under names made from their content, so no other job replaces them."""

    output: Path

    @property
    def outputs(self) -> Path:
        return self.output / WORK / self.job / OUTPUTS

    def path_of(self, staged: StagedOutput) -> Path:
        if staged.is_in_place:
            return self.outputs / partial_name(staged.name)
        return self.outputs / short_digest([staged.name, staged.sha256])

    def scratch(self) -> AbstractContextManager[Path]:
        return nullcontext(self.outputs)

    def keep(self, name: str, path: Path, sha256: str, in_place: bool = False) -> StagedOutput:
        staged = StagedOutput(name, path.stat().st_size, sha256, is_in_place=in_place)
        path.replace(self.path_of(staged))
        return staged

    def holds(self, outputs: list[StagedOutput], rehash: bool = False) -> bool:
        return all(
            (path := self.path_of(each)).exists()
            and path.stat().st_size == each.bytes
            and (not rehash or sha256_file(path) == each.sha256)
            for each in outputs
        )


class DiskFolder(OutputFolder[Path]):
    """A plain run locks the folder exclusively. Shards share that lock, and each has its own."""

    _has_turn = False

    def _enter(self) -> None:
        self._is_new = not self.path.exists()
        self._locks = [self._take_lock()]
        if self._shard and not self._lock_file(f"shard-{self._shard.number}.lock", fcntl.LOCK_NB):
            self._unlock()
            raise self._busy(f"shard {self._shard} of this folder")
        if (self.work / CLAIMS).exists():
            self._finish_publishing()

    def __exit__(self, *_: object) -> None:
        try:
            if self._shard is None:
                worth_keeping = (self.work / CLAIMS).exists() or any(self.work.glob("*/results/*"))
                if self._is_whole or not worth_keeping:
                    self._remove_work()
            # The last shard to leave clears up, whether or not it wrote the manifest.
            elif _lock(self._locks[0], fcntl.LOCK_EX | fcntl.LOCK_NB) and (
                self._is_whole or self._has_new_manifest()
            ):
                self._remove_work()
        finally:
            self._unlock()

    def workspace_for(self, job: str, corpus: str, overwrite: bool) -> Workspace:
        workspace = DiskWorkspace(self.path.absolute(), job, corpus)
        others = [path for path in self.work.iterdir() if path.is_dir() and path.name != job]
        if self._shard and not overwrite and any(any(other.glob("*/*")) for other in others):
            raise self._other_job()
        for other in others:
            shutil.rmtree(other, ignore_errors=True)
        for name in (workspace.results.name, workspace.shards.name, OUTPUTS):
            (self.work / job / name).mkdir(parents=True, exist_ok=True)
        if not self._shard:  # In a job array, another shard may be writing a temporary file.
            for path in list(self.work.rglob("*.tmp")):
                path.unlink(missing_ok=True)
        return workspace

    def await_turn_to_finish(self) -> None:
        # Lock only once: a shard calls this again if it falls back on its next method.
        self._has_turn = self._has_turn or self._lock_file("finish.lock", 0)

    def publish(
        self, manifest: Manifest, workspace: Workspace, outputs: list[StagedOutput]
    ) -> None:
        assert isinstance(workspace, DiskWorkspace)
        for entry in outputs:
            if not workspace.holds([entry]):
                raise OSError(
                    errno.EIO, "This changed during the run", str(workspace.path_of(entry))
                )
        staged = workspace.outputs
        moves = {entry.name: workspace.path_of(entry).name for entry in outputs}
        _write(staged / FILENAME, manifest.encode())
        _write(staged / _MOVES, msgspec.json.encode(moves))
        # The new output is whole from here on. If this run is killed, the next puts it in place.
        _write(staged / CLAIMS, msgspec.json.encode(sorted({*moves, *self._owned()})))
        sync_folder(staged)
        (staged / CLAIMS).replace(self.work / CLAIMS)
        self._put_in_place(staged, moves)
        self.mark_whole()

    def _finish_publishing(self) -> None:
        if self._shard:  # Another shard may be publishing right now.
            self.await_turn_to_finish()
        for path in self.work.glob(f"*/{OUTPUTS}/{_MOVES}"):
            if path.with_name(FILENAME).exists() and not path.with_name(CLAIMS).exists():
                with suppress(ValueError, msgspec.DecodeError):
                    moves = msgspec.json.decode(
                        path.read_bytes(), type=dict[OutputName, OutputName]
                    )
                    self._put_in_place(path.parent, moves)

    def _put_in_place(self, staged: Path, moves: dict[str, str]) -> None:
        """Each step can be repeated, and the manifest comes last."""
        outdated = self._owned() - {*moves, FILENAME}
        (self.path / FILENAME).unlink(missing_ok=True)
        sync_folder(self.path)
        for name in outdated:
            (self.path / name).unlink(missing_ok=True)
            for above in Path(name).parents[:-1]:
                with suppress(OSError):
                    (self.path / above).rmdir()
        for name, staged_name in moves.items():
            (self.path / name).parent.mkdir(parents=True, exist_ok=True)
            if (staged / staged_name).exists():
                (staged / staged_name).replace(self.path / name)
        for folder in {self.path / above for name in moves for above in Path(name).parents}:
            sync_folder(folder)
        (staged / FILENAME).replace(self.path / FILENAME)
        sync_folder(self.path)

    def _names(self) -> Iterable[str]:
        paths = (path for depth in ("*", "*/*", "*/*/*") for path in self.path.glob(depth))
        return (str(path.relative_to(self.path)) for path in paths)

    def _take_lock(self) -> int:
        path = self.work / _LOCK
        mode, seconds = (fcntl.LOCK_SH, _SHARD_WAITS_SECONDS) if self._shard else (fcntl.LOCK_EX, 0)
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
