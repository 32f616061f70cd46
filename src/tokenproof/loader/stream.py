"""The phases of a plan, end to end. In each phase, a dataset continues where it stopped."""

from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from tokenproof.base.arrays import grouped
from tokenproof.dataset.stored import Positions
from tokenproof.loader.batch import Drawn
from tokenproof.loader.order import Member, Order, Shuffle
from tokenproof.loader.plan import Phase, Plan
from tokenproof.loader.reading import RowReader, Turns
from tokenproof.loader.samples import Samples, Stretch

LAST_POSITION = 2**62
MOST_INTERLEAVED = 1024
# A change of length skips the units that were begun, so they are at most this part of a dataset.
_LEAST_WINDOWS = 8


@dataclass(frozen=True)
class LaidPhase:
    """A phase that fills the positions from `start` up to `end`."""

    phase: Phase
    start: int
    end: int
    datasets: list[Samples]
    order: Order
    reader: RowReader

    @property
    def drawn(self) -> Positions:
        """How many samples it takes from each of its datasets."""
        taken: Positions = self.order.drawn_by(self.end) - self.order.drawn_by(self.start)
        return taken


@dataclass
class Stream:
    """The samples of a whole run in order, the same for any batch size and number of ranks."""

    plan: Plan
    # One for each of the plan's datasets.
    datasets: list[Samples]
    seed: int
    shuffle: Shuffle
    lanes: int
    boundaries: bool = False
    covers_all: bool = False
    # How many units a phase of short samples reads side by side. Up to release 0.4 it was 1.
    most_interleaved: int = MOST_INTERLEAVED

    def __post_init__(self) -> None:
        self.phases = list(self._laid_out())
        self._starts = [each.start for each in self.phases]
        self._last_read = self.phases[0]

    @cached_property
    def units(self) -> list[int]:
        return [len(dataset.with_seq_len(self.plan.max_seq_len)) for dataset in self.datasets]

    def read(self, laid: LaidPhase, turns: Turns) -> Drawn:
        """Reads ahead, and frees what another phase has read ahead."""
        if self._last_read is not laid:
            self._last_read.reader.forget()
            self._last_read = laid
        return laid.reader.read(turns)

    def number_at(self, position: int) -> int:
        """The index of the phase that holds this position. Past the end, it is the last phase."""
        return bisect_right(self._starts, position) - 1

    def by_phase(self, positions: Positions) -> Iterator[tuple[LaidPhase, Positions]]:
        """Each phase that holds any of these positions, with their indexes in `positions`."""
        for number, places in grouped(np.searchsorted(self._starts, positions, "right") - 1):
            yield self.phases[number], places

    def stretches(self, positions: Positions) -> list[tuple[int, Stretch]]:
        """The documents in the samples at these positions, each with the number of its row."""
        found = []
        for laid, rows in self.by_phase(positions):
            owners, samples = laid.order.at(positions[rows])
            for owner in set(owners.tolist()):
                for part in laid.datasets[owner].split.parts:
                    part.require_sound_index()
            triples = zip(rows.tolist(), owners.tolist(), samples.tolist(), strict=True)
            for row, owner, sample in triples:
                found += [(row, stretch) for stretch in laid.datasets[owner].stretches(sample)]
        return sorted(found, key=lambda pair: pair[0])

    def epochs_at(self, position: int) -> list[float]:
        """How many epochs of each dataset lie before this position."""
        epochs = [0.0] * len(self.datasets)
        for laid in self.phases[: self.number_at(position) + 1]:
            drawn = laid.order.drawn_by(min(position, laid.end)).tolist()
            for member, own in zip(laid.order.members, drawn, strict=True):
                epochs[member.number] = (member.drawn_before + own) / member.size
        return epochs

    def _laid_out(self) -> Iterator[LaidPhase]:
        longest, start = self.plan.max_seq_len, 0
        # Each dataset as the latest phase that read it has left it.
        left: dict[int, Member] = {}
        previous: LaidPhase | None = None
        for number, phase in enumerate(self.plan.phases):
            with self.plan.about_data(number):
                datasets = [self.datasets[n].with_seq_len(phase.seq_len) for n in phase.datasets]
            if previous and previous.phase.has_mixture_of(phase):
                order = previous.order
            else:
                members = tuple(self._member(n, phase, left.get(n)) for n in phase.datasets)
                order = Order(members, phase.slots, self.seed, self.shuffle, longest, self.lanes)
                order = replace(order, start=start, covers_all=self.covers_all)
            end = LAST_POSITION if phase.samples is None else start + phase.samples
            reader = RowReader(datasets, order, self.boundaries)
            previous = LaidPhase(phase, start, end, datasets, order, reader)
            yield previous
            if phase.samples is not None:
                for member, own in zip(order.members, order.drawn_by(end).tolist(), strict=True):
                    if own:
                        left[member.number] = member._replace(
                            drawn_before=member.drawn_before + own
                        )
            start = end

    def _member(self, number: int, phase: Phase, before: Member | None) -> Member:
        """A dataset in this phase, which goes on from where it was left."""
        units, count = self.units[number], self.plan.max_seq_len // phase.seq_len
        if self.datasets[number].split.mask is not None:  # Chat or packed rows are never cut.
            count = 1
        window = min(self.most_interleaved, max(1, units // _LEAST_WINDOWS))
        if self.shuffle == "block":
            window = min(window, self.lanes or 1)
        member = Member(number, units, count, window=window if self.shuffle and count > 1 else 1)
        if before is None or before.samples_in_unit == count:
            return before or member
        if before.window == 1:
            # Round up: longer samples skip the rest of a partly read one.
            drawn = -(-before.drawn_before * count // before.samples_in_unit)
        else:
            drawn = before.first_whole_unit() * count
        return member._replace(drawn_before=drawn, first_unit=drawn // count)
