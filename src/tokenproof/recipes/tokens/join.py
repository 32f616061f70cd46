"""Joining pieces, in order, into the files of a layout."""

from collections.abc import Iterator

import numpy as np

from tokenproof.layouts.layout import Stage, Target
from tokenproof.recipes.tokens.losses import Losses
from tokenproof.recipes.tokens.scheme import Scheme
from tokenproof.recipes.tokens.settings import SPLITS, SplitCounts
from tokenproof.shards.pieces import Piece
from tokenproof.shards.scan import Handled


class Joiner:
    def __init__(self, scheme: Scheme, splits: tuple[str, ...], stage: Stage) -> None:
        self.counts = {split: SplitCounts() for split in splits}
        self.text_bytes = self.compared_bytes = 0
        self.engines: set[str] = set()
        self.losses = Losses()
        self._scheme = scheme
        self._stage = stage

    def __call__(self, pieces: Iterator[Handled[Piece]]) -> None:
        scheme = self._scheme
        name = scheme.file.name if scheme.file else "bytes"
        writers = {
            split: scheme.layout.writer(Target(split, scheme.dtype, name, self._stage))
            for split in self.counts
        }
        last_split = "train"
        for handled in pieces:
            sections = handled.value.sections()
            for split, ids, lengths in zip(SPLITS, sections[::2], sections[1::2], strict=True):
                if not lengths:
                    continue
                last_split = last_split if handled.fragment in ("middle", "last") else split
                counts = self.counts[last_split]
                ends = counts.tokens + np.cumsum(np.frombuffer(lengths, "<i8"))
                counts.tokens = int(ends[-1])
                ends = ends[:0] if handled.fragment in ("first", "middle") else ends
                counts.documents += len(ends)
                writers[last_split].write(ids, ends)
            facts = handled.value.facts
            self.text_bytes += int(facts["text_bytes"])
            self.compared_bytes += int(facts["compared"])
            self.engines.add(str(facts["engine"]))
            self.losses.add(facts)
        for writer in writers.values():
            writer.finish()
