"""One pass over a corpus on all workers, with the results back in input order."""

from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeAlias, TypeVar

from tokenproof.core.progress import OnProgress, Progress
from tokenproof.records.batch import Fragment, Tally, Unreadable
from tokenproof.records.corpus import Corpus
from tokenproof.records.ledger import Ledger
from tokenproof.records.parts import FileUnit, Part
from tokenproof.records.reader import Reader
from tokenproof.shards.pool import Pool

Value = TypeVar("Value")

# Runs in a worker. Takes a name that is the same in every run of the job, and the part.
Handle: TypeAlias = Callable[[str, Part], tuple[list[Tally], Value]]
# A unit's number, the number of the first part to do, and that part or the whole unit.
_Task: TypeAlias = tuple[int, int, Part | FileUnit]


class Handled(NamedTuple, Generic[Value]):
    """What became of one part, and where its documents came from."""

    split: str
    fragment: Fragment
    sources: list[int]
    tallies: list[Tally]
    value: Value
    input_bytes: int
    failure: tuple[int, Unreadable] | None


def scan(
    corpus: Corpus,
    handle: Handle[Value],
    ledger: Ledger,
    workers: int,
    progress: OnProgress | None = None,
    small_results: bool = True,
) -> Generator[Handled[Value], None, None]:
    """Raises at the first bad record in input order. Close the iterator to stop the workers.

    A worker that reads a whole stream returns all its results at once, which needs `small_results`.
    """
    workers = 1 if corpus.is_small() else workers
    total, done = corpus.total_bytes, 0
    held: list[Handled[Value]] = []
    with Pool(_Handler(corpus.reader, handle), workers) as pool:
        corpus.start_hashing()
        for results in pool.map(_tasks(corpus, workers, small_results)):
            for handled in results:
                for source, tally in zip(handled.sources, handled.tallies, strict=True):
                    ledger.enter(source, tally)
                if handled.failure:
                    raise ledger.error(*handled.failure)
                held.append(handled)
                # A later fragment may yet turn out bad, and take the whole document with it.
                if corpus.options.on_error != "skip" or handled.fragment in (None, "last"):
                    yield from () if ledger.dropping else held
                    held = []
                done += handled.input_bytes
                if progress:
                    progress(Progress(done / total if total else None, ledger.total.documents))


def _tasks(corpus: Corpus, workers: int, small_results: bool) -> Iterator[_Task]:
    """A stream is read here and its parts shared out, unless enough are left for every worker."""
    units = corpus.units()
    streams_left = sum(isinstance(unit, FileUnit) and unit.is_stream for unit in units)
    for number, unit in enumerate(units):
        if not isinstance(unit, FileUnit):
            parts = iter(unit)
        elif unit.is_stream and not (small_results and 1 < workers < streams_left):
            parts = unit.parts(corpus.reader)
        else:
            streams_left -= unit.is_stream
            yield number, 0, unit
            continue
        for position, part in enumerate(parts):
            yield number, position, part
            if part.failure:
                return


@dataclass(frozen=True)
class _Handler(Generic[Value]):
    reader: Reader
    handle: Handle[Value]

    def __call__(self, task: _Task) -> list[Handled[Value]]:
        unit, first, work = task
        parts = [work] if isinstance(work, Part) else work.parts(self.reader)
        results = []
        for position, part in enumerate(parts, first):
            try:
                tallies, value = self.handle(f"{unit}-{position}", part)
            except Unreadable as failure:
                # A recipe refuses only a document so large that its block closed the part.
                part = Part(part.split, failure=(part.sources[-1], failure))
                tallies, value = self.handle(f"{unit}-{position}", part)
            results.append(
                Handled(
                    part.split,
                    part.fragment,
                    part.sources,
                    tallies,
                    value,
                    part.input_bytes,
                    part.failure,
                )
            )
            if part.stops_run(tallies, self.reader.options):
                break
        return results
