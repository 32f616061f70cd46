"""The order of samples: which dataset and which sample is at each position of the stream.

It depends on the datasets' sizes, the plan and the seed. Saved states rely on it.
"""

from dataclasses import dataclass, fields
from functools import cached_property, lru_cache
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from tokenproof.base.arrays import grouped
from tokenproof.dataset.stored import Positions
from tokenproof.loader import blocks
from tokenproof.loader.permutation import permuted

# A mixture repeats its pattern of datasets after this many samples.
PERIOD = 1 << 18
SMALLEST_SHARE = 1e-5

Shuffle: TypeAlias = bool | Literal["block"]


class Member(NamedTuple):
    """A dataset in one phase. It is shuffled in units, each of `samples_in_unit` samples."""

    # Its index among the plan's datasets, which seeds its permutations.
    number: int
    units: int
    samples_in_unit: int = 1
    # How many of its samples were drawn before this phase, in all epochs.
    drawn_before: int = 0
    # It takes a sample from each unit of a window in turn, or a batch would come from one unit.
    window: int = 1
    # No window begins before this unit, which counts through all epochs.
    first_unit: int = 0

    @property
    def size(self) -> int:
        return self.units * self.samples_in_unit

    def window_at(self, units: Positions) -> tuple[Positions, Positions]:
        """The first unit and the width of the windows around these. None spans two epochs."""
        places = units % self.units
        firsts = units - places % self.window
        stops = np.minimum(firsts + self.window, units - places + self.units)
        firsts = np.maximum(firsts, self.first_unit)
        return firsts, stops - firsts

    def first_whole_unit(self) -> int:
        """The unit after the window from which the last sample was drawn."""
        firsts, widths = self.window_at(np.array([(self.drawn_before - 1) // self.samples_in_unit]))
        return int(firsts[0] + widths[0])


@dataclass(frozen=True)
class Order:
    """The order within one phase, whose first sample stands at the position `start`."""

    members: tuple[Member, ...]
    # How many of the `PERIOD` positions in each period go to each member.
    slots: tuple[int, ...]
    seed: int
    shuffle: Shuffle
    unit_tokens: int
    # The lanes of the block shuffle. 0 selects the order of release 0.3, which had none.
    lanes: int = 0
    start: int = 0
    # For validation: each pass then holds every sample of every dataset exactly once.
    covers_all: bool = False

    @cached_property
    def sizes(self) -> tuple[int, ...]:
        return tuple(member.size for member in self.members)

    def at(self, positions: Positions) -> tuple[Positions, Positions]:
        """For each position, the index of its member and the number of the sample in it."""
        owners, draws = self.draws(positions)
        if len(self.members) == 1:
            return owners, self.samples(0, draws).samples
        samples = np.empty(len(positions), np.int64)
        for owner, ours in grouped(owners):
            samples[ours] = self.samples(owner, draws[ours]).samples
        return owners, samples

    def draws(self, positions: Positions) -> tuple[Positions, Positions]:
        """For each position, its member and how many samples that member has given before."""
        positions = positions - self.start
        if len(self.members) == 1:
            return np.zeros(len(positions), np.int64), positions + self.members[0].drawn_before
        owners, draws = self._covering(positions) if self.covers_all else self._mixed(positions)
        return owners, draws + self._columns.drawn_before[owners]

    def drawn_by(self, position: int) -> Positions:
        """How many samples this phase has taken from each member before that position."""
        if len(self.members) == 1:
            return np.array([position - self.start])
        periods, rest = divmod(position - self.start, PERIOD)
        last = np.bincount(self._pattern[0][:rest], minlength=len(self.members))
        drawn: Positions = periods * self._columns.slots + last
        return drawn

    def samples(self, owner: int, draws: Positions) -> blocks.InBlocks:
        """The sample for each of a member's draws, with the range that is fetched with it."""
        member = self.members[owner]
        count, key = member.samples_in_unit, f"{self.seed}/{member.number}"
        units, pieces = self._units_and_pieces(member, draws)
        epochs, places = np.divmod(units, member.units)
        block = blocks.units_in_block(self.unit_tokens)
        if self.shuffle is True:
            chosen = permuted(places, member.units, epochs, key)
            found = blocks.InBlocks(chosen, chosen, chosen + 1)
        elif not self.shuffle:
            found = blocks.in_whole_blocks(places, member.units, block)
        elif self.lanes:
            found = blocks.by_lanes(places, member.units, epochs, key, block, self.lanes)
        else:
            found = blocks.by_windows(places, member.units, epochs, key, block)
        if count == 1:
            return found
        return blocks.InBlocks(
            found.samples * count + pieces, found.firsts * count, found.stops * count
        )

    def readers(self, owners: Positions, draws: Positions, ranks: int) -> Positions:
        """For each draw, the rank that fetches its lane."""
        places = np.empty_like(draws)
        for owner, ours in grouped(owners):
            member = self.members[owner]
            places[ours] = self._units_and_pieces(member, draws[ours])[0] % member.units
        return (places % self.lanes if ranks <= self.lanes else places) % ranks

    def dealt(self, steps: Positions, rows: int, rank: int, ranks: int) -> Positions:
        """The positions of one rank's rows. `steps` has the first position of each step."""
        if ranks == 1 or not self.has_lanes:
            own: Positions = (steps[:, None] + rank * rows + np.arange(rows)).ravel()
            return own
        positions = steps[:, None] + np.arange(rows * ranks)
        readers = self.readers(*self.draws(positions.ravel()), ranks).reshape(positions.shape)
        return positions[blocks.takers(readers, rows, ranks) == rank]  # type: ignore[no-any-return]

    @property
    def has_lanes(self) -> bool:
        return self.shuffle == "block" and self.lanes > 0

    def length(self, epochs: int) -> int:
        """The samples in a pass of that many epochs."""
        return epochs * sum(self.sizes) if self.covers_all else min(self._ends(epochs))

    def covering_length(self) -> int:
        """How many samples the stream needs until every dataset has been read once."""
        return sum(self.sizes) if self.covers_all else max(self._ends(1))

    def _units_and_pieces(
        self, member: Member, draws: Positions
    ) -> tuple[Positions, Positions | int]:
        """Each draw's unit, counted through all epochs, and which of that unit's samples it is."""
        count = member.samples_in_unit
        if count == 1:
            return draws, 0
        units, pieces = np.divmod(draws, count)
        if member.window == 1:
            return units, pieces
        firsts, widths = member.window_at(units)
        turns, inner = np.divmod(draws - firsts * count, widths)
        if self.shuffle is True:  # In the block shuffle, a rank must keep its lanes.
            key = f"{self.seed}/{member.number}/turn"
            inner = blocks.each_permuted(inner, widths, firsts * count + turns, key)
        return firsts + inner, (turns + inner) % count

    def _mixed(self, positions: Positions) -> tuple[Positions, Positions]:
        periods, places = np.divmod(positions, PERIOD)
        owners, turns = (table[places] for table in self._pattern)
        return owners, periods * self._columns.slots[owners] + turns

    def _covering(self, positions: Positions) -> tuple[Positions, Positions]:
        """Mix by weight until a dataset runs out, then take the rest of each in turn."""
        passes, places = np.divmod(positions, sum(self.sizes))
        owners, draws = self._mixed(places)
        sizes, mixed = np.array(self.sizes), min(self._ends(1))
        drawn = self.drawn_by(mixed)
        stops, is_late = mixed + np.cumsum(sizes - drawn), places >= mixed
        owners[is_late] = late = np.searchsorted(stops, places[is_late], "right")
        draws[is_late] = sizes[late] - (stops[late] - places[is_late])
        return owners, passes * sizes[owners] + draws

    def _ends(self, epochs: int) -> list[int]:
        """For each dataset, the position of its first sample after `epochs` full epochs."""
        if len(self.sizes) == 1:
            return [epochs * self.sizes[0]]
        ends = []
        for owner, (size, slots) in enumerate(zip(self.sizes, self.slots, strict=True)):
            periods, turn = divmod(epochs * size, slots)
            ends.append(periods * PERIOD + int(np.flatnonzero(self._pattern[0] == owner)[turn]))
        return ends

    @cached_property
    def _columns(self) -> "_SlotColumns":
        drawn_before = [member.drawn_before for member in self.members]
        return _SlotColumns(np.array(self.slots), np.array(drawn_before))

    @property
    def _pattern(self) -> tuple[Positions, Positions]:
        return _pattern_of(self.slots)

    def __reduce__(self) -> tuple[type["Order"], tuple[object, ...]]:
        return Order, tuple(getattr(self, field.name) for field in fields(self))


class _SlotColumns(NamedTuple):
    """For all members, as arrays."""

    slots: Positions
    drawn_before: Positions


@lru_cache(maxsize=4)  # Each takes 4 MB.
def _pattern_of(shares: tuple[int, ...]) -> tuple[Positions, Positions]:
    """Each slot's member and turn. Turns are evenly spaced, to keep the shares everywhere."""
    turns = [np.arange(slots) for slots in shares]
    times = np.concatenate([(2 * turn + 1) / len(turn) for turn in turns])
    by_time = np.argsort(times, kind="stable")
    owners = np.repeat(np.arange(len(turns)), shares)
    return owners[by_time], np.concatenate(turns)[by_time]


def slots_for(weights: list[float]) -> tuple[int, ...]:
    edges = np.round(np.cumsum([0, *weights]) / sum(weights) * PERIOD).astype(np.int64)
    return tuple(np.diff(edges).tolist())
