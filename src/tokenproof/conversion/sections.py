"""Cuts the output into *sections*: one for each split, or with --part-size, for each part."""

import math
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from tokenproof.base.arguments import bad_argument
from tokenproof.base.hints import Hint
from tokenproof.conversion.parts import Part

_MOST_PARTS = 100_000


class Section(NamedTuple):
    split: str
    # Its place among the split's tokens. A document goes to the section in which it ends.
    tokens: range
    is_last: bool

    def groups(self, parts: list[Part], group_tokens: int) -> Iterator[tuple[Part, range]]:
        """Its documents in their stored order, as ranges in each part's `kept`."""
        before = 0
        for part in parts:
            if part.split.name != self.split:
                continue
            stored = part.kept.indexed
            start, stop = self.tokens.start - before, self.tokens.stop - before + self.is_last
            before += len(stored)
            if stop > 0 and start <= len(stored):
                inner = np.arange(max(0, start), min(stop, len(stored)), group_tokens)
                positions = np.array([start, *inner[1:], stop])
                edges = np.where(positions > 0, stored.documents_at(positions.clip(0)), 0)
                for first, end in pairwise(np.unique(edges.clip(0, len(part.kept))).tolist()):
                    yield part, range(first, end)


def sections_of(tokens: dict[str, int], most_tokens: float) -> list[Section]:
    """A split's parts are of one size, since llm.c's readers fail on a short last shard."""
    sections = []
    for split, total in tokens.items():
        count = max(1, math.ceil(total / most_tokens))
        if count > _MOST_PARTS:
            cause = f"That would give more than {_MOST_PARTS:,} parts."
            raise bad_argument(cause, Hint("Pass a larger {--part-size}."))
        edges = [total * number // count for number in range(count + 1)]
        for number, (start, stop) in enumerate(pairwise(edges), 1):
            sections.append(Section(split, range(start, stop), is_last=number == count))
    return sections
