"""The output folder: one run at a time, nothing partial under a final name, the manifest last.

Everything temporary lives in `.tokenproof/` inside it, which goes when the output is whole.
"""

import errno
import fcntl
import os
import shutil
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from hashlib import sha256
from pathlib import Path
from typing import Self

import msgspec

from tokenproof.core.files import StagedFile, sync_folder
from tokenproof.core.report import Error, Where
from tokenproof.core.wording import listing
from tokenproof.shards import manifest
from tokenproof.shards.manifest import Manifest, OutputEntry, OutputName

WORK = ".tokenproof"


def is_unfinished(folder: Path) -> bool:
    return (folder / WORK).exists() and not (folder / manifest.FILENAME).exists()


class OutputFolder:
    """`will_write` says which file names this run may publish."""

    def __init__(self, path: Path, will_write: Callable[[str], bool]) -> None:
        self.path = path
        self.work = path.absolute() / WORK
        self._will_write = will_write
        self._claims = self.work / "claims.json"
        self._staged: dict[str, StagedFile] = {}
        self._adopted: dict[str, tuple[Path, str]] = {}
        self._is_whole = False

    def __enter__(self) -> Self:
        if self.path.exists() and not self.path.is_dir():
            hint = "Give -o the name of a folder."
            raise Error("output-not-folder", "This is a file.", Where(str(self.path)), hint)
        self._is_new = not self.path.exists()
        self._lock = self._take_lock()
        return self

    def __exit__(self, *_: object) -> None:
        try:
            self.close_staged()
            worth_keeping = self._claims.exists() or any(self.work.glob("pieces-*/*"))
            if self._is_whole or not worth_keeping:
                self._remove_work()
        finally:
            os.close(self._lock)

    def is_output(self, path: Path) -> bool:
        """Whether a path among the inputs is something that this run or an earlier one writes."""
        if path.is_dir():
            return manifest.is_manifest(path / manifest.FILENAME)
        is_ours = self._writes(path.name) or path.name in self._owned_at_start
        return is_ours and path.parent.resolve() == self.path.resolve()

    def manifest(self) -> Manifest | None:
        path = self.path / manifest.FILENAME
        return manifest.read_manifest(self.path) if path.exists() else None

    def require_no_foreign_files(self) -> None:
        owned = self._owned()
        names = sorted(
            str(p.relative_to(self.path)) for at in ("*", "*/*/*") for p in self.path.glob(at)
        )
        if foreign := [name for name in names if self._writes(name) and name not in owned]:
            raise Error(
                "output-exists",
                f"The folder already holds {listing(foreign)}, which no manifest accounts for.",
                Where(str(self.path)),
                "Pass --overwrite to replace them, or choose another folder.",
            )

    def pieces_for(self, job: str) -> Path:
        """The folder for a job's pieces. Those of any other job can never be used, and go."""
        wanted = self.work / f"pieces-{job}"
        for folder in self.work.glob("pieces-*"):
            if folder != wanted:
                shutil.rmtree(folder, ignore_errors=True)
        wanted.mkdir(exist_ok=True)
        for leftover in wanted.glob("*.tmp"):
            leftover.unlink(missing_ok=True)
        return wanted

    def stage(self, name: str) -> StagedFile:
        """The file that `publish` will give this name."""
        if name not in self._staged:
            self._staged[name] = StagedFile(
                self.work / f"{sha256(name.encode()).hexdigest()[:32]}.partial"
            )
        return self._staged[name]

    def adopt(self, name: str, path: Path, digest: str) -> None:
        """Have `publish` give this name to a file that is already whole and on disk."""
        self._adopted[name] = path, digest

    def close_staged(self) -> None:
        while self._staged:
            self._staged.popitem()[1].abandon()

    def outputs(self) -> list[OutputEntry]:
        for name, file in self._staged.items():
            file.finish()
            self.adopt(name, file.path, file.sha256)
        files = sorted(self._adopted.items())
        return [OutputEntry(name, path.stat().st_size, digest) for name, (path, digest) in files]

    def publish(self, record: Manifest) -> None:
        """Replace what was here. Until this point an earlier output has stayed whole."""
        staged_manifest = self.stage(manifest.FILENAME)
        staged_manifest.write(record.encode())
        staged_manifest.finish()
        names = [entry.name for entry in record.outputs]
        outdated = self._owned() - {*names, manifest.FILENAME}
        # A run killed from here on leaves files without a manifest; this says they are ours.
        claims = self.stage(self._claims.name)
        claims.write(msgspec.json.encode([*names, *outdated]))
        claims.finish()
        claims.path.replace(self._claims)
        (self.path / manifest.FILENAME).unlink(missing_ok=True)
        sync_folder(self.path)
        for name in outdated:
            (self.path / name).unlink(missing_ok=True)
            for above in Path(name).parents[:-1]:
                with suppress(OSError):
                    (self.path / above).rmdir()
        for name in names:
            (self.path / name).parent.mkdir(parents=True, exist_ok=True)
            self._adopted[name][0].replace(self.path / name)
        for folder in {self.path / above for name in names for above in Path(name).parents}:
            sync_folder(folder)
        staged_manifest.path.replace(self.path / manifest.FILENAME)
        sync_folder(self.path)
        self.mark_whole()

    def mark_whole(self) -> None:
        self._is_whole = True

    def _writes(self, name: str) -> bool:
        return name == manifest.FILENAME or self._will_write(name)

    @cached_property
    def _owned_at_start(self) -> set[str]:
        return self._owned()

    def _owned(self) -> set[str]:
        names: set[str] = set()
        with suppress(OSError, ValueError):
            names.update(msgspec.json.decode(self._claims.read_bytes(), type=list[OutputName]))
        with suppress(Error):
            if record := self.manifest():
                names.update([manifest.FILENAME, *(entry.name for entry in record.outputs)])
        return names

    def _take_lock(self) -> int:
        path = self.work / "lock"
        for _ in range(100):
            self.work.mkdir(parents=True, exist_ok=True)
            # A run that is just ending removes the file; a lock on that one guards nothing.
            with suppress(FileNotFoundError):
                descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
                try:
                    if not _lock(descriptor):
                        break
                    if os.path.samestat(os.fstat(descriptor), path.stat()):
                        return os.dup(descriptor)
                finally:
                    os.close(descriptor)
        raise Error(
            "output-busy",
            "Another run is writing to this folder.",
            Where(str(self.path)),
            "Wait for it to end, or choose another folder.",
        )

    def _remove_work(self) -> None:
        for path in list(self.work.iterdir()):
            if path.is_dir():
                shutil.rmtree(path, ignore_errors=True)
            elif path.name != "lock":
                path.unlink()
        (self.work / "lock").unlink(missing_ok=True)
        with suppress(OSError):  # The next run may already have moved in.
            self.work.rmdir()
            if self._is_new:
                self.path.rmdir()


def _lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError as error:
        # Some cluster file systems are mounted without locks; refusing to run there helps nobody.
        if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP):
            raise
    return True
