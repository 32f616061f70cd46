"""Jobs whose every step writes finished output files, so that nothing is left to join."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TypeAlias

import msgspec
import xxhash

from tokenproof.core.files import sha256_file, system_errors
from tokenproof.records.batch import Tally, Unreadable
from tokenproof.records.corpus import Corpus, Unit
from tokenproof.records.parts import FileUnit, Part
from tokenproof.records.reader import Reader
from tokenproof.records.sources import Source, require_unchanged
from tokenproof.shards.executor import Executor
from tokenproof.shards.pieces import add_input, input_digest
from tokenproof.shards.scan import Handled, UnitHandler, kept
from tokenproof.shards.staging import Staged, Staging, Workspace
from tokenproof.shards.way import Content, Facts, Join, Made, Transform, short_digest
from tokenproof.storage.paths import AnyPath, read_if_there, write_whole


class _Receipt(msgspec.Struct):
    input_digest: str
    sources: list[int]
    tallies: list[Tally]
    facts: Facts = {}
    outputs: list[Staged] = []


class _Outcome(NamedTuple):
    receipt: _Receipt
    is_whole: bool
    failure: tuple[int, Unreadable] | None = None


class _Maker(Protocol):
    def input_digest(self, step: Any) -> str: ...

    def make(self, number: int, step: Any, staging: Staging) -> _Outcome: ...


class _Direct(ABC):
    def __init__(self, corpus: Corpus, method: str, maker: _Maker) -> None:
        self.corpus, self.method, self._maker = corpus, method, maker

    @cached_property
    @abstractmethod
    def _steps(self) -> Sequence[tuple[Any, int]]:
        """Each in the maker's own terms, with its size."""

    @property
    def sizes(self) -> list[int]:
        return [size for _, size in self._steps]

    def results(
        self, steps: range, executor: Executor, workspace: Workspace
    ) -> Generator[Handled[Made], None, None]:
        runner = _Runner(self._maker, workspace, short_digest(self.method))
        with executor.pool(runner, len(steps)) as pool:
            self.corpus.start_hashing()
            yield from pool.map((n, *self._steps[n]) for n in steps)

    def finish(
        self, results: Iterable[Handled[Made]], executor: Executor, workspace: Workspace
    ) -> tuple[list[Facts], list[Staged]]:
        made = [handled.value for handled in results]
        return [each.facts for each in made], [file for each in made for file in each.outputs]


@dataclass(frozen=True)
class _Runner:
    maker: _Maker
    workspace: Workspace
    prefix: str

    def __call__(self, task: tuple[int, Any, int]) -> Handled[Made]:
        number, step, size = task
        path = self.workspace.pieces / f"{self.prefix}-{number}.receipt"
        with system_errors(self.workspace.output):
            receipt, failure = self._reusable(path, step), None
            is_reused = receipt is not None
            if receipt is None:
                with Staging(self.workspace) as staging:
                    receipt, is_whole, failure = self.maker.make(number, step, staging)
                    if is_whole:
                        receipt.outputs = staging.finish()
                        write_whole(path, [msgspec.json.encode(receipt)])
        made = Made(path.name, is_reused, receipt.facts, receipt.outputs)
        return Handled("train", None, receipt.sources, receipt.tallies, made, size, failure)

    def _reusable(self, path: AnyPath, step: object) -> _Receipt | None:
        try:
            receipt = msgspec.json.decode(read_if_there(path) or b"", type=_Receipt)
        except ValueError:
            return None
        is_there = all(map(self.workspace.holds, receipt.outputs))
        return (
            receipt if is_there and receipt.input_digest == self.maker.input_digest(step) else None
        )


class Converted(NamedTuple):
    """`sha256` is the output's, or None if a bad record stopped it from being written."""

    tally: Tally
    sha256: str | None
    facts: Facts


# A recipe's work: read the first path, and put the second on disk.
Convert: TypeAlias = Callable[[AnyPath, Path], Converted]


class FileByFile(_Direct):
    """Each input becomes the output of that name."""

    def __init__(self, corpus: Corpus, convert: Convert, names: list[str]) -> None:
        super().__init__(corpus, "file by file", _FileMaker(convert))
        self._names = names

    @cached_property
    def _steps(self) -> Sequence[tuple[tuple[Source, str], int]]:
        named = zip(self.corpus.sources, self._names, strict=True)
        return [((source, name), source.size or 0) for source, name in named]

    def units_of(self, steps: range) -> Sequence[Unit]:
        return []


@dataclass(frozen=True)
class _FileMaker:
    convert: Convert

    def input_digest(self, step: tuple[Source, str]) -> str:
        return f"{sha256_file(step[0].file)} {step[1]}"

    def make(self, number: int, step: tuple[Source, str], staging: Staging) -> _Outcome:
        (source, name), digest = step, self.input_digest(step)
        target = staging.temporary_path(name)
        try:
            tally, sha256, facts = self.convert(source.file, target)
        except Unreadable as failure:
            return _Outcome(_Receipt(digest, [], []), False, (number, failure))
        if sha256:
            require_unchanged([source])
            staging.adopt(name, target, sha256)
        return _Outcome(_Receipt(digest, [number], [tally], facts), sha256 is not None)


class InSets(_Direct):
    """Each stretch of about `input_bytes` becomes a numbered set of files."""

    def __init__(
        self, corpus: Corpus, method: str, transform: Transform, join: Join, input_bytes: int
    ) -> None:
        super().__init__(corpus, method, _SetMaker(corpus.reader, transform, join))
        self._input_bytes = input_bytes

    @cached_property
    def _steps(self) -> Sequence[tuple[list[FileUnit], int]]:
        sets: list[list[FileUnit]] = []
        room = 0
        for unit in self.corpus.file_units("--part-size", self._input_bytes):
            if not sets or unit.size // 2 > room or unit.split != sets[-1][0].split:
                sets.append([])
                room = self._input_bytes
            sets[-1].append(unit)
            room -= unit.size
        return [(units, sum(unit.size for unit in units)) for units in sets]

    def units_of(self, steps: range) -> Sequence[Unit]:
        return [unit for number in steps for unit in self._steps[number][0]]


class _Stopped(Exception):
    """A bad record ends the run. Its line is known only to whoever counts all inputs."""


@dataclass(frozen=True)
class _SetMaker:
    reader: Reader
    transform: Transform
    join: Join

    def input_digest(self, step: list[FileUnit]) -> str:
        parts = (part for unit in step for part in unit.parts(self.reader))
        return f"{input_digest(parts)} {_sources_of(step)}"

    def make(self, number: int, step: list[FileUnit], staging: Staging) -> _Outcome:
        receipt, options, digest = _Receipt("", [], []), self.reader.options, xxhash.xxh3_128()

        def handle(_: str, part: Part) -> tuple[list[Tally], Content | None]:
            add_input(digest, part)
            texts, tallies = part.parse(options)
            is_bad = part.stops_run(tallies, options)
            return tallies, None if is_bad else Content(*self.transform(part, texts))

        def contents() -> Iterator[Handled[Content]]:
            handler = UnitHandler(self.reader, handle)
            for handled in (each for unit in step for each in handler.each((0, 0, unit))):
                for source, tally in zip(handled.sources, handled.tallies, strict=True):
                    _append(receipt, source, tally)
                if handled.value is None:
                    raise _Stopped(handled.failure)
                yield handled.with_value(handled.value)

        try:
            receipt.facts = self.join(kept(contents(), options.on_error), staging, number)
        except _Stopped as stop:
            return _Outcome(receipt, False, stop.args[0])
        receipt.input_digest = f"{digest.hexdigest()} {_sources_of(step)}"
        return _Outcome(receipt, True)


def _sources_of(units: list[FileUnit]) -> str:
    """A receipt counts records by the number of their source, which a new input would shift."""
    return short_digest([span.source for unit in units for _, span in unit.spans])


def _append(receipt: _Receipt, source: int, tally: Tally) -> None:
    """Plain tallies of one source are added up, or a large job's receipts would fill the driver."""
    is_plain = not (tally.fragment or tally.rejections or tally.findings or tally.ids)
    if is_plain and receipt.sources[-1:] == [source] and not (last := receipt.tallies[-1]).fragment:
        last.documents += tally.documents
        last.records += tally.records
        last.lines += tally.lines
    else:
        receipt.sources.append(source)
        receipt.tallies.append(msgspec.structs.replace(tally))
