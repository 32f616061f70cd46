"""The stream of samples: which dataset and which sample stands at each position.

It depends on the datasets' sizes, the weights, the seed and `seq_len`. Saved states rely on it.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal, TypeAlias

import numpy as np

from tokenproof.core.arrays import grouped
from tokenproof.dataset.stored import Positions
from tokenproof.loader.permutation import permuted

# A mixture repeats its pattern of datasets after this many samples.
PERIOD = 1 << 18
SMALLEST_SHARE = 1e-5
# Under the block shuffle: the tokens that stay together, and the blocks that are mixed at a time.
BLOCK_TOKENS, WINDOW_BLOCKS = 1 << 18, 32

Shuffle: TypeAlias = bool | Literal["block"]


@dataclass(frozen=True)
class Order:
    sizes: tuple[int, ...]
    # How many places of each period each dataset has.
    slots: tuple[int, ...]
    seed: int
    shuffle: Shuffle
    seq_len: int
    # If so, the stream is made of passes that each hold every sample of every dataset once.
    covers_all: bool = False

    @property
    def block(self) -> int:
        """The samples in a block."""
        return max(1, BLOCK_TOKENS // self.seq_len)

    def at(self, positions: Positions) -> tuple[Positions, Positions]:
        """The dataset and the sample in it, for each position."""
        if len(self.sizes) == 1:
            return np.zeros(len(positions), np.int64), self._samples(0, positions)
        owners, draws = self._covering(positions) if self.covers_all else self._mixed(positions)
        samples = np.empty(len(positions), np.int64)
        for owner, ours in grouped(owners):
            samples[ours] = self._samples(owner, draws[ours])
        return owners, samples

    def length(self, epochs: int) -> int:
        """The samples in a pass of that many epochs."""
        return epochs * sum(self.sizes) if self.covers_all else min(self._ends(epochs))

    def covering_length(self) -> int:
        """The samples from the start that it takes for every dataset to be read once."""
        return sum(self.sizes) if self.covers_all else max(self._ends(1))

    def _mixed(self, positions: Positions) -> tuple[Positions, Positions]:
        """Each position's dataset, and how many samples were drawn from that one before."""
        periods, places = np.divmod(positions, PERIOD)
        owners, turns = (table[places] for table in self._pattern)
        return owners, periods * np.array(self.slots)[owners] + turns

    def _covering(self, positions: Positions) -> tuple[Positions, Positions]:
        """Mix by weight until a dataset runs out, then take the rest of each in turn."""
        passes, places = np.divmod(positions, sum(self.sizes))
        owners, draws = self._mixed(places)
        sizes, mixed = np.array(self.sizes), min(self._ends(1))
        periods, rest = divmod(mixed, PERIOD)
        drawn = periods * np.array(self.slots)
        drawn += np.bincount(self._pattern[0][:rest], minlength=len(sizes))
        stops, is_late = mixed + np.cumsum(sizes - drawn), places >= mixed
        owners[is_late] = late = np.searchsorted(stops, places[is_late], "right")
        draws[is_late] = sizes[late] - (stops[late] - places[is_late])
        return owners, passes * sizes[owners] + draws

    def _ends(self, epochs: int) -> list[int]:
        """The position at which each dataset, read `epochs` times, is due for another sample."""
        if len(self.sizes) == 1:
            return [epochs * self.sizes[0]]
        ends = []
        for owner, (size, slots) in enumerate(zip(self.sizes, self.slots, strict=True)):
            periods, turn = divmod(epochs * size, slots)
            ends.append(periods * PERIOD + int(np.flatnonzero(self._pattern[0] == owner)[turn]))
        return ends

    def _samples(self, owner: int, draws: Positions) -> Positions:
        epochs, places = np.divmod(draws, self.sizes[owner])
        if not self.shuffle:
            return places
        if self.shuffle == "block":
            return self._by_blocks(places, self.sizes[owner], epochs, f"{self.seed}/{owner}")
        return permuted(places, self.sizes[owner], epochs, f"{self.seed}/{owner}")

    def _by_blocks(self, places: Positions, size: int, epochs: Positions, key: str) -> Positions:
        """Shuffles the whole blocks, with the rest after them, and then each window's samples."""
        width = self.block * WINDOW_BLOCKS
        (windows, inner), last = np.divmod(places, width), size // width
        rounds = epochs * (last + 1) + windows
        for ours, length in ((windows < last, width), (windows == last, size % width)):
            if ours.any():
                inner[ours] = permuted(inner[ours], length, rounds[ours], f"{key}/window")
        blocks, rest = np.divmod(windows * width + inner, self.block)
        if (whole := blocks < size // self.block).any():
            blocks[whole] = permuted(blocks[whole], size // self.block, epochs[whole], key)
        samples: Positions = blocks * self.block + rest
        return samples

    @cached_property
    def _pattern(self) -> tuple[Positions, Positions]:
        """Each dataset's turns are evenly spaced, so any stretch has about the right shares."""
        turns = [np.arange(slots) for slots in self.slots]
        times = np.concatenate([(2 * turn + 1) / len(turn) for turn in turns])
        by_time = np.argsort(times, kind="stable")
        owners = np.repeat(np.arange(len(turns)), self.slots)
        return owners[by_time], np.concatenate(turns)[by_time]

    def __reduce__(self) -> tuple[type["Order"], tuple[object, ...]]:
        return Order, (
            self.sizes,
            self.slots,
            self.seed,
            self.shuffle,
            self.seq_len,
            self.covers_all,
        )


def slots_for(weights: list[float]) -> tuple[int, ...]:
    edges = np.round(np.cumsum([0, *weights]) / sum(weights) * PERIOD).astype(np.int64)
    return tuple(np.diff(edges).tolist())
