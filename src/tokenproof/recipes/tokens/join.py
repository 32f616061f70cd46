"""Joining the parts' ids, in order, into the files of a layout."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np

from tokenproof.core.files import Stage
from tokenproof.layouts.layout import Target, Writer
from tokenproof.recipes.tokens.losses import Losses
from tokenproof.recipes.tokens.scheme import Scheme
from tokenproof.recipes.tokens.settings import SPLITS, SplitCounts
from tokenproof.shards.scan import Handled
from tokenproof.shards.way import Content, Facts

_SUMMED = ("text_bytes", "compared", *(f"{s}_{n}" for s in SPLITS for n in ("documents", "tokens")))
_AND = " and "


@dataclass
class Totals:
    """The facts of parts or of sets, added up."""

    sums: Counter[str] = field(default_factory=Counter)
    engines: set[str] = field(default_factory=set)
    losses: Losses = field(default_factory=Losses)

    @classmethod
    def of(cls, each: Iterable[Facts]) -> "Totals":
        totals = cls()
        for facts in each:
            totals.add(facts)
        return totals

    def add(self, facts: Facts) -> None:
        self.sums.update({name: int(facts.get(name, 0)) for name in _SUMMED})
        self.engines.update(filter(None, str(facts["engine"]).split(_AND)))
        self.losses.add(facts)

    def counts(self, split: str) -> SplitCounts:
        return SplitCounts(self.sums[f"{split}_documents"], self.sums[f"{split}_tokens"])

    def facts(self) -> Facts:
        return {**self.sums, "engine": _AND.join(sorted(self.engines)), **vars(self.losses)}


@dataclass(frozen=True)
class Joiner:
    scheme: Scheme
    splits: tuple[str, ...]

    def __call__(
        self, parts: Iterator[Handled[Content]], stage: Stage, number: int | None
    ) -> Facts:
        """A numbered set has files only for the splits that it has documents of."""
        always = self.splits if number is None else ()
        writers = {split: self.writer(split, stage, number) for split in always}
        totals, last_split = Totals(), "train"
        for handled in parts:
            sections, facts = handled.value
            for split, ids, lengths in zip(SPLITS, sections[::2], sections[1::2], strict=True):
                if not lengths:
                    continue
                split = last_split = last_split if handled.fragment in ("middle", "last") else split
                ends = totals.sums[f"{split}_tokens"] + np.cumsum(np.frombuffer(lengths, "<i8"))
                totals.sums[f"{split}_tokens"] = int(ends[-1])
                ends = ends[:0] if handled.fragment in ("first", "middle") else ends
                totals.sums[f"{split}_documents"] += len(ends)
                if split not in writers:
                    writers[split] = self.writer(split, stage, number)
                writers[split].write(ids, ends)
            totals.add(facts)
        for writer in writers.values():
            writer.finish()
        return totals.facts()

    def writer(self, split: str, stage: Stage, number: int | None) -> Writer:
        scheme = self.scheme
        name = scheme.file.name if scheme.file else "bytes"
        return scheme.layout.writer(Target(split, scheme.dtype, name, stage, number))
