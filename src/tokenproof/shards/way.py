"""What a recipe gives a job, and what a job asks of a way to carry that out."""

import hashlib
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import NamedTuple, Protocol, TypeAlias

import msgspec

from tokenproof.core.files import Bytes, Stage
from tokenproof.records.corpus import Unit
from tokenproof.records.parts import Part
from tokenproof.shards.executor import Executor
from tokenproof.shards.scan import Handled
from tokenproof.shards.staging import Staged, Workspace

Facts: TypeAlias = dict[str, int | str]


class Content(NamedTuple):
    sections: Sequence[Bytes]
    facts: Facts


# From a part and its texts to sections of bytes, and figures about them.
Transform: TypeAlias = Callable[[Part, list[str]], tuple[Sequence[Bytes], Facts]]
# From those, in order, to files. The number is that of the set of files, if there are several.
Join: TypeAlias = Callable[[Iterator[Handled[Content]], Stage, int | None], Facts]


class Made(msgspec.Struct):
    """What a task left in storage: a piece of that name, or finished outputs."""

    name: str
    reused: bool
    facts: Facts = {}
    outputs: list[Staged] = []


class Way(Protocol):
    """A job as numbered steps, which depend on nothing but the inputs and the settings."""

    # Work that was done by another method is not reused.
    method: str

    @property
    def sizes(self) -> list[int]:
        """Each step's bytes of input."""

    def units_of(self, steps: range) -> Sequence[Unit]:
        """What those steps read, if that may be less than whole files."""

    def results(
        self, steps: range, executor: Executor, workspace: Workspace
    ) -> Generator[Handled[Made], None, None]: ...

    def finish(
        self, results: Iterable[Handled[Made]], executor: Executor, workspace: Workspace
    ) -> tuple[list[Facts], list[Staged]]:
        """From the results of all steps to the output's files, and the figures about them."""


def short_digest(value: object) -> str:
    return hashlib.sha256(msgspec.json.encode(value)).hexdigest()[:24]
