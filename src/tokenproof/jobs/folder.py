"""The output folder: nothing partial under a final name, and the manifest last.

Everything temporary lives in `.tokenproof/` inside it, which goes when the output is whole.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Generic, Self, TypeVar

import msgspec

from tokenproof.base.findings import Error, Where
from tokenproof.base.hints import Hint
from tokenproof.base.storage.paths import AnyPath, file_stamps, read_if_there
from tokenproof.base.storage.remote import RemotePath
from tokenproof.base.wording import listing
from tokenproof.jobs.manifest import (
    FILENAME,
    Manifest,
    OutputEntry,
    OutputName,
    is_manifest,
    read_manifest,
)
from tokenproof.jobs.workers.executor import Shard
from tokenproof.jobs.workspace import WORK, StagedOutput, Workspace

Place = TypeVar("Place", Path, RemotePath)
# Lists the files that are ours to replace while the folder has no manifest.
CLAIMS = "claims.json"


def is_unfinished(folder: AnyPath) -> bool:
    return (folder / WORK).is_dir() and not (folder / FILENAME).exists()


def replaces_input(path: AnyPath) -> Error:
    cause = "The output would take the place of this input."
    return Error("input-is-output", cause, Where(str(path)), Hint("Give {-o} another folder."))


class OutputFolder(ABC, Generic[Place]):
    """`owns` says which file names this run may publish."""

    def __init__(self, path: Place, owns: Callable[[str], bool], shard: Shard | None) -> None:
        self.path: Place = path
        self.work: Place = path.absolute() / WORK
        self._owns = owns
        self._shard = shard
        self._is_whole = False

    def __enter__(self) -> Self:
        if self.path.is_file():
            hint = Hint("Give {-o} the name of a folder.")
            raise Error("output-not-folder", "This is a file.", Where(str(self.path)), hint)
        self._enter()
        self._manifest_at_start = self._manifest_stamp()
        return self

    @abstractmethod
    def __exit__(self, _kind: object, failure: object, _traceback: object) -> None: ...

    @abstractmethod
    def workspace_for(self, job: str, corpus: str, overwrite: bool) -> Workspace:
        """Make room for a job, and delete the unfinished work of jobs with other settings."""

    @abstractmethod
    def await_turn_to_finish(self) -> None:
        """Two shards may each find that all are done. Let only one assemble at a time."""

    @abstractmethod
    def publish(
        self, manifest: Manifest, workspace: Workspace, outputs: list[StagedOutput]
    ) -> None:
        """Replace what was here by these outputs, and write the manifest last."""

    def is_output(self, path: AnyPath) -> bool:
        """Whether a path among the inputs is something that this run or an earlier one writes."""
        if path.is_dir():
            return is_manifest(path / FILENAME)
        was_written = path.name in self._owned_at_start
        if not (was_written or self._writes(path.name)):
            return False
        if path.parent.resolve() != self.path.resolve():
            return False
        if not (was_written or path.name == FILENAME or is_unfinished(self.path)):
            raise replaces_input(path)
        return True

    def require_kept(self, paths: Iterable[AnyPath]) -> None:
        """Raise if the run would replace or delete one of these files, which it reads."""
        for path in paths:
            if path.is_file() and self.is_output(path.resolve()):
                raise replaces_input(path)

    def manifest(self) -> Manifest | None:
        path = self.path / FILENAME
        return read_manifest(self.path) if path.exists() else None

    def new_manifest(self) -> Manifest | None:
        """One that another run has written since this one began."""
        return self.manifest() if self._has_new_manifest() else None

    def require_no_foreign_files(self) -> None:
        names = sorted(self._names())
        owned = self._owned()
        if foreign := [name for name in names if self._writes(name) and name not in owned]:
            raise Error(
                "output-exists",
                f"The folder already holds {listing(foreign)}, which no manifest accounts for.",
                Where(str(self.path)),
                Hint("Pass {--overwrite} to replace them, or choose another folder."),
            )

    def mark_whole(self) -> None:
        """The output is complete, so the temporary files can go when the folder is closed."""
        self._is_whole = True

    @abstractmethod
    def _enter(self) -> None: ...

    @abstractmethod
    def _names(self) -> Iterable[str]:
        """The files that are here, named as a manifest would name them."""

    def _writes(self, name: str) -> bool:
        return name == FILENAME or self._owns(name)

    def _has_new_manifest(self) -> bool:
        return self._manifest_stamp() not in (None, self._manifest_at_start)

    def _manifest_stamp(self) -> object:
        return file_stamps([self.path / FILENAME])[0]

    @cached_property
    def _owned_at_start(self) -> set[str]:
        return self._owned()

    def _owned(self) -> set[str]:
        """The files that tokenproof wrote here."""
        # The claims are read first, since another shard may be replacing them by the manifest.
        names: set[str] = set()
        with suppress(OSError, ValueError):
            claims = read_if_there(self.work / CLAIMS) or b"[]"
            names.update(msgspec.json.decode(claims, type=list[OutputName]))
        with suppress(Error):
            if (self.path / FILENAME).exists():
                outputs: list[OutputEntry] = read_manifest(self.path).outputs
                names.update([FILENAME, *(entry.name for entry in outputs)])
        return names

    def _other_job(self) -> Error:
        return Error(
            "output-busy",
            "The folder holds unfinished work with other settings, which may still be running.",
            Where(str(self.path)),
            Hint("Give every shard the same flags, or pass {--overwrite} to drop that work."),
        )
