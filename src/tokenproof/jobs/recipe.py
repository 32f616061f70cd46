"""What a recipe provides, so that `jobs.run` can turn inputs into a folder with it."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Protocol

import msgspec

from tokenproof.base.files import Bytes
from tokenproof.base.findings import Finding
from tokenproof.inputs.chunks import ParsedChunk
from tokenproof.inputs.corpus import Corpus
from tokenproof.inputs.options import ReadOptions
from tokenproof.inputs.reader import Reader
from tokenproof.jobs.figures import OutputFigures
from tokenproof.jobs.manifest import Artifact, InputEntry, Manifest
from tokenproof.jobs.results import Counts, Result
from tokenproof.jobs.tasks import Plan, one_task_per_chunk
from tokenproof.jobs.workers.executor import Executor
from tokenproof.jobs.workspace import Staging, Workspace


class Output(NamedTuple):
    """What a method hands to `Recipe.assemble`, which finds it in the task's `Result`."""

    counts: Counts
    data: Sequence[Bytes] = ()


class Assembled(NamedTuple):
    """The manifest's `contents`, and findings and figures that are about this run only."""

    contents: dict[str, Any]
    findings: Sequence[Finding] = ()
    figures: Mapping[str, Any] = {}


class Method(Protocol):
    """One way to do a recipe's tasks. It runs in workers, so it must be picklable."""

    @property
    def name(self) -> str:
        """A result is reused only by a method of the same name."""

    def __call__(self, chunks: Iterator[ParsedChunk[Any]], out: Staging, number: int) -> Output:
        """Do task `number` on all its chunks. Files written to `out` become outputs as they are.

        A fast method raises `Mismatch` if it sees that it differs from its reference.
        """


class _NoTasks:
    name = "no tasks"

    def __call__(self, chunks: Iterator[ParsedChunk[Any]], out: Staging, number: int) -> Output:
        raise NotImplementedError("A recipe that reads records must have a method.")


class Recipe(ABC):
    """Resuming, job arrays, Ray and buckets come from `jobs.run`. A recipe must be picklable."""

    name: ClassVar[str]

    # With the tokenizer or the model, the settings decide every byte of the output.
    settings: msgspec.Struct
    tokenizer: Artifact | None = None
    model: Artifact | None = None
    figures_type: ClassVar[type[OutputFigures]] = OutputFigures
    needs_gpu = False
    # False for a recipe that reads its inputs by itself, and reports its own progress.
    reads_records = True
    # Set it if a rerun must reuse a default, such as today's date. See `run.earlier_settings`.
    keeps_settings = False

    @abstractmethod
    def owns(self, name: str) -> bool:
        """Whether this job may write a file of that name."""

    def reader(self) -> Reader:
        """How the inputs become records."""
        return Reader(ReadOptions())

    def get_ready(self, corpus: Corpus, workspace: Workspace, executor: Executor) -> None:  # noqa: B027
        """Do any work that the tasks rely on. It is not called if the output is up to date."""

    def plan(self, corpus: Corpus) -> Plan:
        """Split the job into tasks. The split must be the same for any number of workers."""
        return one_task_per_chunk(corpus.segments()) if self.reads_records else []

    def most_workers(self, corpus: Corpus) -> int | None:
        """How many workers are worth starting, if there is a limit. It is asked before `plan`."""
        return None if self.reads_records and not corpus.is_small() else 1

    def methods(self) -> list[Method]:
        """The fastest first. If one raises `Mismatch`, the next does all tasks again."""
        return [_NoTasks()]

    @abstractmethod
    def assemble(self, results: Iterator[Result], out: Staging) -> Assembled:
        """Take all results in input order, and write the remaining outputs."""

    def finish_inputs(self, entries: list[InputEntry]) -> None:  # noqa: B027
        """Complete the inputs' entries, or raise if their hashes rule out publishing."""

    def describe(self, manifest: Manifest) -> dict[str, Any]:
        """The fields of `figures_type` that are about a finished folder."""
        return manifest.contents

    def is_satisfied_by(self, manifest: Manifest) -> bool:
        """Whether a whole output of the same inputs and settings can stay as it is."""
        return True
