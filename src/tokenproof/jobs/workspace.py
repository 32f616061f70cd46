"""Where an unfinished job keeps its work, and how any process writes outputs there."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import msgspec

from tokenproof.base.files import StagedFile
from tokenproof.base.storage.paths import AnyPath, temporary_beside, write_whole
from tokenproof.jobs.manifest import OutputName

WORK = ".tokenproof"
# On a disk, the folder beside the results in which outputs are written.
OUTPUTS = "outputs"


def short_digest(value: object) -> str:
    return hashlib.sha256(msgspec.json.encode(value)).hexdigest()[:24]


def partial_name(name: str) -> str:
    return f"{short_digest(name)}.partial"


class StagedOutput(msgspec.Struct):
    """A finished output file that no manifest lists yet. `version` is from a bucket's ETag."""

    name: OutputName
    bytes: int
    sha256: str
    version: int | None = None
    # In a bucket: whether it waits under a temporary name, because its own is still in use.
    is_waiting: bool = False
    # On a disk: whether it keeps the name that it was written under, which results point to.
    is_in_place: bool = False


@dataclass(frozen=True)
class Workspace(ABC):
    """The part of an output folder that workers need. Unlike the folder, it can be pickled."""

    output: AnyPath
    # A digest of the release, the recipe, its settings and its tokenizer or model.
    job: str
    # A digest of the inputs' names, sizes and times. It tells job arrays apart, but proves nothing.
    corpus: str

    @property
    def root(self) -> AnyPath:
        return self.output / WORK / self.job

    @property
    def results(self) -> AnyPath:
        return self.root / "results"

    @property
    def shards(self) -> AnyPath:
        return self.root / "shards"

    def result_keys(self) -> set[str]:
        return {path.name for path in self.results.iterdir()}

    def probe(self) -> AnyPath:
        """Write a file, so that other machines can be asked whether they see it."""
        write_whole(self.root / "probe", [b"probe"])
        return self.root / "probe"

    @abstractmethod
    def scratch(self) -> AbstractContextManager[Path]:
        """A local folder for outputs that are being written."""

    @abstractmethod
    def keep(self, name: str, path: Path, sha256: str, in_place: bool = False) -> StagedOutput:
        """Take a finished file out of the scratch folder, to be published under `name`."""

    @abstractmethod
    def holds(self, outputs: list[StagedOutput], rehash: bool = False) -> bool:
        """Whether these files are still as `keep` left them."""


class Staging(ExitStack):
    """Writes outputs into a workspace. Use it in a `with` block, and end with `finish`."""

    def __init__(self, workspace: Workspace) -> None:
        super().__init__()
        self._workspace = workspace
        self._open: dict[str, StagedFile] = {}
        self._finished: list[StagedOutput] = []

    def file(self, name: str) -> StagedFile:
        """The file that will be published under this name."""
        if name not in self._open:
            self._open[name] = self._new_file(
                name, lambda file: self._keep(name, file.path, file.sha256)
            )
            self.callback(self._open[name].abandon)
        return self._open[name]

    def write_with(self, name: str, write: Callable[[Path], str]) -> None:
        """For a writer that needs a path. It syncs the file, and returns its SHA-256."""
        path = self._path(name)
        self._keep(name, path, write(path))

    def finish(self) -> list[StagedOutput]:
        for file in self._open.values():
            file.finish()
        return self._finished

    @cached_property
    def _scratch(self) -> Path:
        return self.enter_context(self._workspace.scratch())

    def _new_file(self, name: str, on_finish: Callable[[StagedFile], None]) -> StagedFile:
        return StagedFile(self._path(name), on_finish)

    def _path(self, name: str) -> Path:
        path = temporary_beside(self._scratch / partial_name(name))
        self.callback(path.unlink, missing_ok=True)
        return path

    def _keep(self, name: str, path: Path, sha256: str) -> None:
        self._finished.append(self._workspace.keep(name, path, sha256))
