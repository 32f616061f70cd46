"""Writing a job's output files, from whichever process or machine."""

import shutil
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path
from typing import Self

import msgspec

from tokenproof.core.files import StagedFile, sha256_file
from tokenproof.core.report import Error, Where
from tokenproof.shards.manifest import OutputName
from tokenproof.storage.paths import AnyPath, read_if_there, temporary_beside
from tokenproof.storage.remote import RemotePath

WORK = ".tokenproof"
OWNER = "owner"


class Staged(msgspec.Struct):
    """A whole output that awaits the manifest. `version` is a bucket's mark for this upload."""

    name: OutputName
    bytes: int
    sha256: str
    version: int | None = None


@dataclass(frozen=True)
class Workspace:
    """Where one job keeps its work. On a disk, outputs wait there under other names. A bucket
    cannot rename, so they go straight to their own, each in one step.
    """

    output: AnyPath
    job: str

    @property
    def pieces(self) -> AnyPath:
        return self.output / WORK / f"pieces-{self.job}"

    def place_of(self, name: str) -> AnyPath:
        if isinstance(self.output, RemotePath):
            return self.output / name
        return self.output / WORK / f"{self.job}-{sha256(name.encode()).hexdigest()[:32]}.partial"

    def holds(self, staged: Staged) -> bool:
        place = self.place_of(staged.name)
        with suppress(FileNotFoundError):
            if (status := place.stat()).st_size == staged.bytes:
                is_uploaded = isinstance(place, RemotePath)
                return (
                    status.st_mtime_ns == staged.version
                    if is_uploaded
                    else sha256_file(place) == staged.sha256
                )
        return False

    def require_ours(self) -> None:
        """A bucket has no locks, so its folder belongs to the job that named itself there last."""
        if read_if_there(self.output / WORK / OWNER) != self.job.encode():
            hint = "Wait for it to end, or choose another folder."
            raise Error(
                "output-busy",
                "Another run has taken over this folder.",
                Where(str(self.output)),
                hint,
            )


class Staging:
    """Call it with an output's name for the file to write. `finish` settles them all."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._open: dict[str, StagedFile] = {}
        self._done: dict[str, Staged] = {}
        self._is_remote = isinstance(workspace.output, RemotePath)

    def __enter__(self) -> Self:
        self._scratch = Path(tempfile.mkdtemp(prefix="tokenproof-")) if self._is_remote else None
        self._temporary: list[Path] = []
        return self

    def __exit__(self, *_: object) -> None:
        for file in self._open.values():
            file.abandon()
        for path in self._temporary:
            path.unlink(missing_ok=True)
        if self._scratch:
            shutil.rmtree(self._scratch, ignore_errors=True)

    def __call__(self, name: str) -> StagedFile:
        if name not in self._open:
            place = self._workspace.place_of(name)
            path = place if isinstance(place, Path) else self.temporary_path(name)
            self._open[name] = StagedFile(
                path, lambda file: self.adopt(name, file.path, file.sha256)
            )
        return self._open[name]

    def temporary_path(self, name: str) -> Path:
        """For a writer that needs a path. Give the file to `adopt` once it is on disk."""
        place = self._workspace.place_of(name)
        beside = place if isinstance(place, Path) else Path(self._scratch or "", "output")
        self._temporary.append(temporary_beside(beside))
        return self._temporary[-1]

    def adopt(self, name: str, path: Path, digest: str) -> None:
        place, staged = self._workspace.place_of(name), Staged(name, path.stat().st_size, digest)
        if isinstance(place, RemotePath):
            self._workspace.require_ours()
            place.write_bytes(path)
            staged.version = place.stat().st_mtime_ns
            path.unlink()
        elif path != place:
            path.replace(place)
        self._done[name] = staged

    def finish(self) -> list[Staged]:
        for file in self._open.values():
            file.finish()
        return list(self._done.values())
