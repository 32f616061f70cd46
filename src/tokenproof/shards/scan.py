"""One pass over a corpus on all workers, with the results back in input order."""

from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeAlias, TypeVar

from tokenproof.core.progress import OnProgress, Progress
from tokenproof.records.batch import Fragment, Tally, Unreadable
from tokenproof.records.corpus import Corpus, Unit
from tokenproof.records.ledger import Ledger
from tokenproof.records.parts import FileUnit, Part
from tokenproof.records.reader import Reader
from tokenproof.shards.executor import Executor

Value = TypeVar("Value")
Other = TypeVar("Other")

# Runs in a worker. Takes a name that is the same in every run of the job, and the part.
Handle: TypeAlias = Callable[[str, Part], tuple[list[Tally], Value]]
# A unit's number, the number of the first part to do, and that part or the whole unit.
Task: TypeAlias = tuple[int, int, Part | FileUnit]


class Handled(NamedTuple, Generic[Value]):
    """What became of one part, and where its documents came from."""

    split: str
    fragment: Fragment
    sources: list[int]
    tallies: list[Tally]
    value: Value
    input_bytes: int
    failure: tuple[int, Unreadable] | None

    def with_value(self, value: Other) -> "Handled[Other]":
        return self._replace(value=value)  # type: ignore[arg-type, return-value]


def scan(
    corpus: Corpus,
    handle: Handle[Value],
    ledger: Ledger,
    executor: Executor,
    progress: OnProgress | None = None,
    small_results: bool = True,
) -> Generator[Handled[Value], None, None]:
    """Raises at the first bad record in input order. Close the iterator to stop the workers."""
    units = list(enumerate(corpus.units()))
    with closing(handled_parts(corpus, units, handle, executor, small_results)) as results:
        counted = accounted(results, ledger, corpus.total_bytes, progress)
        yield from kept(counted, corpus.options.on_error)


def handled_parts(
    corpus: Corpus,
    units: list[tuple[int, Unit]],
    handle: Handle[Value],
    executor: Executor,
    small_results: bool = True,
    gpu: bool = False,
) -> Generator[Handled[Value], None, None]:
    """A worker that reads a whole stream returns all its results at once: hence `small_results`."""
    most = 1 if gpu or corpus.is_small() else executor.workers
    with executor.pool(UnitHandler(corpus.reader, handle), most, gpu) as pool:
        corpus.start_hashing()
        # A stream is read here and its parts shared out, unless enough are left for every worker.
        streams_read_here = 0 if executor.cluster else most if small_results and most > 1 else None
        for results in pool.map(_tasks(corpus.reader, units, streams_read_here)):
            yield from results


def accounted(
    results: Iterable[Handled[Value]],
    ledger: Ledger,
    total_bytes: int | None,
    progress: OnProgress | None,
) -> Iterator[Handled[Value]]:
    done = 0
    for handled in results:
        for source, tally in zip(handled.sources, handled.tallies, strict=True):
            ledger.enter(source, tally)
        if handled.failure:
            raise ledger.error(*handled.failure)
        yield handled
        done += handled.input_bytes
        if progress:
            progress(Progress(done / total_bytes if total_bytes else None, ledger.total.documents))


def kept(results: Iterable[Handled[Value]], on_error: str) -> Iterator[Handled[Value]]:
    """A late fragment may turn out bad, and under `skip` it takes the whole document with it."""
    held: list[Handled[Value]] = []
    for handled in results:
        if on_error != "skip" or handled.fragment is None:
            yield handled
            continue
        held.append(handled)
        if handled.fragment == "last":
            if not any(tally.rejections for each in held for tally in each.tallies):
                yield from held
            held = []


def _tasks(reader: Reader, units: list[tuple[int, Unit]], read_here: int | None) -> Iterator[Task]:
    """`read_here` is how many of the last streams this process reads, or None for all."""
    streams_left = sum(isinstance(unit, FileUnit) and unit.is_stream for _, unit in units)
    for number, unit in units:
        if not isinstance(unit, FileUnit):
            parts = iter(unit)
        elif unit.is_stream and (read_here is None or streams_left <= read_here):
            parts = unit.parts(reader)
        else:
            streams_left -= unit.is_stream
            yield number, 0, unit
            continue
        for position, part in enumerate(parts):
            yield number, position, part
            if part.failure:
                return


@dataclass(frozen=True)
class UnitHandler(Generic[Value]):
    reader: Reader
    handle: Handle[Value]

    def __call__(self, task: Task) -> list[Handled[Value]]:
        return list(self.each(task))

    def each(self, task: Task) -> Iterator[Handled[Value]]:
        unit, first, work = task
        parts = [work] if isinstance(work, Part) else work.parts(self.reader)
        for position, part in enumerate(parts, first):
            try:
                tallies, value = self.handle(f"{unit}-{position}", part)
            except Unreadable as failure:
                # A recipe refuses only a document so large that its block closed the part.
                part = Part(part.split, failure=(part.sources[-1], failure))
                tallies, value = self.handle(f"{unit}-{position}", part)
            yield Handled(
                part.split,
                part.fragment,
                part.sources,
                tallies,
                value,
                part.input_bytes,
                part.failure,
            )
            if part.stops_run(tallies, self.reader.options):
                return
