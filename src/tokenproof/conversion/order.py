"""The order of a shuffle or a mixture. It reads only indexes, in bounded memory.

In each epoch, every document gets a random *key*. A *feed* is one or more datasets, in the order of
those keys, epoch after epoch. The output takes from each feed at the rate of its weight. It is cut
into *piles* that fit in memory, and each pile takes from each feed all that lies between two cuts.
"""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenproof.base.arrays import grouped, offsets_from
from tokenproof.conversion.parts import Part
from tokenproof.dataset.stored import Positions, unmap_files
from tokenproof.loader.permutation import scrambled

KEY_BITS = 62
_MOST_BIN_BITS, _DOCUMENTS_AT_ONCE = 20, 1 << 18


def keys_of(documents: Positions, seed: int, part: int, epoch: int) -> Positions:
    """Random sort keys. They must never change, since `verify` recomputes them."""
    salt = np.frombuffer(hashlib.sha256(f"{seed}/{part}/{epoch}".encode()).digest()[:8], "<u8")
    words = scrambled(scrambled(documents.astype(np.uint64)) + salt)
    return (words >> (64 - KEY_BITS)).astype(np.int64)


class Cut(NamedTuple):
    """A place in a feed: before that key of that epoch, and after so many tokens."""

    epoch: int
    key: int
    tokens: int


@dataclass
class Feed:
    # By their numbers among all parts of the conversion.
    parts: dict[int, Part]
    seed: int

    @cached_property
    def tokens(self) -> int:
        """Of one epoch."""
        return sum(len(part.kept.ids) for part in self.parts.values())

    def cuts(self, targets: NDArray[np.float64]) -> list[Cut]:
        """The cuts that are nearest to these numbers of tokens, without cutting a document."""
        epochs, rests = np.divmod(targets, self.tokens)
        cuts = [Cut(int(epoch), 0, int(epoch) * self.tokens) for epoch in epochs]
        inside = np.flatnonzero(rests)
        for epoch, places in grouped(epochs[inside].astype(np.int64)):
            found = self._cuts_within(epoch, rests[inside[places]])
            for place, cut in zip(inside[places], found, strict=True):
                cuts[place] = cut
        return cuts

    def _cuts_within(self, epoch: int, targets: NDArray[np.float64]) -> Iterator[Cut]:
        """One pass counts the tokens in bins of keys, and a second sorts the bins with a cut."""
        documents = sum(len(part.kept) for part in self.parts.values())
        bits = min(_MOST_BIN_BITS, documents.bit_length())
        shift, in_bins = KEY_BITS - bits, np.zeros(1 << bits)
        for keys, lengths in self._keys_and_lengths(epoch):
            in_bins += np.bincount(keys >> shift, lengths, len(in_bins))
        before = offsets_from(in_bins)
        bins = before.searchsorted(targets, "right") - 1
        is_wanted = np.zeros(len(in_bins), bool)
        is_wanted[bins] = True
        near = [each[:, is_wanted[each[0] >> shift]] for each in self._keys_and_lengths(epoch)]
        keys, lengths = np.hstack(near)[:, np.argsort(np.hstack(near)[0])]

        for number, target in zip(bins.tolist(), targets, strict=True):
            own = slice(*keys.searchsorted([number << shift, (number + 1) << shift]))
            edges = before[number] + offsets_from(lengths[own])
            # A document falls on the side of its middle.
            taken = int(((edges[:-1] + edges[1:]) / 2 < target).sum())
            key = int(keys[own][taken - 1]) + 1 if taken else number << shift
            yield Cut(epoch, key, epoch * self.tokens + int(edges[taken]))

    def _keys_and_lengths(self, epoch: int) -> Iterator[Positions]:
        for number, part in self.parts.items():
            for first in range(0, len(part.kept), _DOCUMENTS_AT_ONCE):
                lengths = np.diff(part.kept.indexed.bounds(first, first + _DOCUMENTS_AT_ONCE))
                documents = part.in_source(first + np.arange(len(lengths)))
                yield np.stack([keys_of(documents, self.seed, number, epoch), lengths])
                unmap_files()


class Mixture:
    """`phases` has a row for each phase, with the tokens that it takes from each feed."""

    def __init__(self, feeds: list[Feed], phases: NDArray[np.float64]) -> None:
        self.feeds = feeds
        self._drawn = np.vstack([np.zeros(len(feeds)), phases.cumsum(axis=0)])
        self._phase_edges = self._drawn.sum(axis=1).round()
        self.tokens = int(self._phase_edges[-1])

    def cut_into_piles(self, part_edges: Sequence[int], most_tokens: int) -> Positions:
        """Gives the piles' edges, in tokens of the output. No pile spans two parts or phases."""
        edges = [0]
        for start, stop in pairwise(np.union1d(part_edges, self._phase_edges).astype(int).tolist()):
            piles = -(-(stop - start) // most_tokens)
            edges += [start + (stop - start) * n // piles for n in range(1, piles + 1)]
        self._targets = [np.interp(edges, self._phase_edges, own) for own in self._drawn.T]
        pairs = zip(self.feeds, self._targets, strict=True)
        # For each feed, the fields of a cut at each edge.
        self.cuts = [np.array(feed.cuts(targets)) for feed, targets in pairs]
        return np.array(edges)

    def keys_at_edges(self, feed: int, epoch: int) -> Positions:
        """The first key of that epoch in each pile, and in what follows the last."""
        epochs, keys, _ = self.cuts[feed].T
        return np.select([epochs < epoch, epochs > epoch], [0, 1 << KEY_BITS], keys)

    def order_within(
        self, pile: int, feeds: Positions, epochs: Positions, keys: Positions, lengths: Positions
    ) -> Positions:
        """Interleave a pile's documents, so that the shares hold in every stretch of it."""
        in_turn: Positions = np.lexsort((keys, epochs))
        times = np.empty(len(keys))
        if len(self.feeds) == 1:
            return in_turn
        for feed, places in grouped(feeds[in_turn]):
            own = in_turn[places]
            middles = self.cuts[feed][pile, 2] + lengths[own].cumsum() - lengths[own] / 2
            start, stop = self._targets[feed][pile : pile + 2]
            times[own] = (middles - start) / (stop - start)
        return in_turn[np.argsort(times[in_turn], kind="stable")]
