"""The plain reference of `convert --pack`: each piece of a document is stored under its record."""

from collections import Counter
from functools import cached_property

import numpy as np

from tokenproof.dataset.split import Split
from tokenproof.dataset.stored import Positions


def pieces_expected(
    sources: dict[int, Split], excluded: dict[int, list[int]], length: int
) -> Counter[str]:
    """How many sequences each split should have."""
    counted = Counter[str]()
    for number, source in sources.items():
        lengths = np.diff(source.indexed.bounds(0, len(source)))
        lengths[excluded.get(number, [])] = 0
        counted[source.name] += int(((lengths + length - 1) // length).sum())
    return counted


class PackedSplit:
    def __init__(self, split: Split, length: int) -> None:
        self.split, self._length = split, length

    def first_missing(self, source: Split, document: int, record: int) -> int | None:
        """The token at which the first piece begins that is not stored."""
        order, records = self._by_record
        own = order[records.searchsorted(record) : records.searchsorted(record, "right")].tolist()
        stored = Counter(_content(self.split, *self.split.span(number), False) for number in own)
        start, stop = source.span(document)
        for first in range(start, stop, self._length):
            piece = _content(source, first, min(stop, first + self._length), True)
            if not stored[piece]:
                return first - start
            stored[piece] -= 1
        return None

    @cached_property
    def _by_record(self) -> tuple[Positions, Positions]:
        assert self.split.records is not None
        records = self.split.records.at(np.arange(len(self.split)))
        order = np.argsort(records, kind="stable")
        return order, records[order]


def _content(split: Split, start: int, stop: int, is_source: bool) -> int:
    """A hash of these ids and their mask. The first token of a stored piece is never trained."""
    mask = np.ones(stop - start, bool) if split.mask is None else split.mask.read(start, stop) != 0
    if is_source:
        mask[0] = False
    return hash((split.ids.read(start, stop).astype("<u4").tobytes(), mask.tobytes()))
