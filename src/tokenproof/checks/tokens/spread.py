"""Recomputing on a cluster or in shares, where no process sees the documents in order.

One pass counts each unit's documents. A second then compares each unit from its own first
document on, in the worker, so that no ids travel.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain

from tokenproof.checks.tokens.recompute import (
    Comparer,
    Expected,
    Recomputed,
    Recomputer,
    count_faults,
)
from tokenproof.core.progress import OnProgress, Progress
from tokenproof.core.report import Error, Where
from tokenproof.layouts.stored import StoredTokens
from tokenproof.recipes.tokens.scheme import Scheme
from tokenproof.records.corpus import Corpus
from tokenproof.records.parts import FileUnit
from tokenproof.shards.executor import Executor
from tokenproof.shards.manifest import InputEntry
from tokenproof.shards.scan import Handled, UnitHandler, kept

_SPAN_BLOCKS = 8


def recompute_spread(
    scheme: Scheme,
    corpus: Corpus,
    entries: Sequence[InputEntry],
    stored: dict[str, StoredTokens],
    share: float,
    executor: Executor,
    progress: OnProgress | None,
) -> Recomputed:
    units = corpus.file_units("--shard", _SPAN_BLOCKS * corpus.reader.block_bytes)
    own = executor.own([unit.size for unit in units])
    if not own:
        return Recomputed([], 0, 0)
    counted_from, so_far = _known_start(units, own.start, entries, scheme)
    starts = {}
    counter = _UnitReader(UnitHandler(corpus.reader, Recomputer(scheme, 0)))
    with executor.pool(counter.count) as counting:
        corpus.start_hashing()
        numbers = range(counted_from, own.stop)
        for number, counts in zip(
            numbers, counting.map((n, units[n]) for n in numbers), strict=True
        ):
            starts[number], so_far = so_far, so_far + counts
    documents = tokens = 0
    comparer = _UnitComparer(
        _UnitReader(UnitHandler(corpus.reader, Recomputer(scheme, share))), stored
    )
    with executor.pool(comparer) as comparing:
        for done, found in enumerate(comparing.map((n, units[n], starts[n]) for n in own), 1):
            documents, tokens = documents + found.documents, tokens + found.tokens
            if found.findings:
                return Recomputed(found.findings, documents, tokens)
            if progress:
                progress(Progress(done / len(own), documents))
    return Recomputed(
        count_faults(stored, so_far) if own.stop == len(units) else [], documents, tokens
    )


def _known_start(
    units: list[FileUnit], first: int, entries: Sequence[InputEntry], scheme: Scheme
) -> tuple[int, Counter[str]]:
    """The manifest counts each input's documents, but not how --val parted them."""
    before: Counter[str] = Counter()
    if scheme.settings.val:
        return 0, before
    source = units[first].spans[0][1].source
    for entry in entries[:source]:
        before[entry.split] += entry.documents
    return next(n for n, unit in enumerate(units) if unit.spans[0][1].source == source), before


@dataclass(frozen=True)
class _UnitReader:
    handler: UnitHandler[Expected]

    def count(self, task: tuple[int, FileUnit]) -> Counter[str]:
        starts = (each for each in self.results(*task) if each.fragment in (None, "first"))
        held_out = chain.from_iterable(each.value.held_out for each in starts)
        return Counter("val" if is_held_out else "train" for is_held_out in held_out)

    def results(self, number: int, unit: FileUnit) -> Iterator[Handled[Expected]]:
        on_error = self.handler.reader.options.on_error
        for handled in kept(self.handler.each((number, 0, unit)), on_error):
            if handled.failure or (
                on_error == "fail" and any(t.rejections for t in handled.tallies)
            ):
                hint = "Verify without --executor and --shard to see the line."
                where = Where(unit.spans[0][0].name)
                raise Error("damaged-input", "This input no longer reads as it did.", where, hint)
            yield handled


@dataclass(frozen=True)
class _UnitComparer:
    reader: _UnitReader
    stored: dict[str, StoredTokens]

    def __call__(self, task: tuple[int, FileUnit, Counter[str]]) -> Recomputed:
        number, unit, start = task
        names = {span.source: source.name for source, span in unit.spans}
        comparer = Comparer(self.stored, {split: start[split] for split in self.stored}, names)
        return comparer.run(self.reader.results(number, unit))
