"""Which id parts the documents of a dataset, and where they are if no index says."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tokenproof.encoders.vocabulary import BYTE_DELIMITER
from tokenproof.layouts.stored import SLICE_ITEMS, Positions, StoredTokens

_GPT2_END = 50_256
_DOCUMENTS_SAMPLED = 2_000
_FEWEST_DOCUMENTS = 5


@dataclass(frozen=True)
class Delimiter:
    id: int
    # Whether it opens each document, as in llm.c, instead of closing it.
    comes_first: bool

    @classmethod
    def placed(cls, token: int, stored: StoredTokens) -> "Delimiter":
        starts_file = token in stored.read(0, 1)
        ends_file = token in stored.read(max(0, len(stored) - 1), len(stored))
        return cls(token, stored.layout == "llmc" or (starts_file and not ends_file))

    def found_at(self, stored: StoredTokens, bounds: Positions) -> NDArray[np.bool_]:
        """For each document between these bounds, whether it has the delimiter in its place."""
        found = np.diff(bounds) > 0
        edges = bounds[:-1] if self.comes_first else bounds[1:] - 1
        found[found] = stored.take(edges[found]) == self.id
        return found


def evident_delimiter(stored: StoredTokens) -> int | None:
    """The id that the data itself shows to be the delimiter, if it does."""
    if stored.ends is not None:
        bounds = stored.bounds(0, _DOCUMENTS_SAMPLED).clip(0, len(stored))
        filled = np.diff(bounds) > 0
        for edges in (bounds[1:][filled] - 1, bounds[:-1][filled]):
            ids, counts = np.unique(stored.take(edges), return_counts=True)
            # A full stop ends most documents too, but it also stands inside them.
            if len(edges) >= _FEWEST_DOCUMENTS and counts.max() > 0.5 * len(edges):
                token = int(ids[counts.argmax()])
                stop = min(int(bounds[-1]), SLICE_ITEMS)
                if (stored.read(0, stop) == token).sum() <= 1.5 * (edges < stop).sum():
                    return token
    if stored.dtype.itemsize == 1:
        return BYTE_DELIMITER
    sample = stored.read(0, SLICE_ITEMS)
    largest = int(sample.max(initial=0))
    edge = (
        sample[:1] if stored.layout == "llmc" else stored.read(max(0, len(stored) - 1), len(stored))
    )
    is_evident = largest == _GPT2_END or (largest in edge and (sample == largest).sum() > 2)
    return largest if is_evident else None


class ScannedEnds:
    """Ends found by reading every id. They take eight bytes of memory for each document."""

    def __init__(self, stored: StoredTokens, delimiter: Delimiter) -> None:
        after = 0 if delimiter.comes_first else 1
        found = [
            start + after + np.flatnonzero(ids == delimiter.id) for start, ids in stored.slices()
        ]
        ends = np.concatenate([np.empty(0, np.int64), *found])
        inner = ends[(ends > 0) & (ends < len(stored))]
        self._ends: Positions = np.append(inner, len(stored)) if len(stored) else inner

    def __len__(self) -> int:
        return len(self._ends)

    def at(self, documents: Positions) -> Positions:
        return self._ends[documents]

    def check(self) -> None:
        """They are in order by construction."""


def with_documents(stored: StoredTokens, delimiter: Delimiter | None) -> StoredTokens:
    if stored.ends is not None or delimiter is None:
        return stored
    return StoredTokens(stored.layout, stored.files, ScannedEnds(stored, delimiter))
