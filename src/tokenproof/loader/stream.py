"""The phases of a plan, end to end. In each phase, a dataset continues where it stopped."""

from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from tokenproof.base.arrays import grouped
from tokenproof.dataset.stored import Positions
from tokenproof.loader.order import Member, Order, Shuffle
from tokenproof.loader.plan import Phase, Plan
from tokenproof.loader.reading import RowReader
from tokenproof.loader.samples import Samples, Stretch

LAST_POSITION = 2**62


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

    def __post_init__(self) -> None:
        self.phases = list(self._laid_out())
        self._starts = [each.start for each in self.phases]

    @cached_property
    def units(self) -> list[int]:
        return [len(dataset.with_seq_len(self.plan.max_seq_len)) for dataset in self.datasets]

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
        longest = self.plan.max_seq_len
        # How far each dataset has been read, in tokens. A masked row counts as `max_seq_len`.
        read, start = [0] * len(self.datasets), 0
        previous: LaidPhase | None = None
        for number, phase in enumerate(self.plan.phases):
            with self.plan.about_data(number):
                datasets = [self.datasets[n].with_seq_len(phase.seq_len) for n in phase.datasets]
            lengths = [phase.seq_len if each.split.mask is None else longest for each in datasets]
            if previous and previous.phase.has_mixture_of(phase):
                order = previous.order
            else:
                # Round up: a phase with longer samples skips the rest of a partly read one.
                members = tuple(
                    Member(n, self.units[n], longest // length, -(-read[n] // length))
                    for n, length in zip(phase.datasets, lengths, strict=True)
                )
                order = Order(members, phase.slots, self.seed, self.shuffle, longest, self.lanes)
                order = replace(order, start=start, covers_all=self.covers_all)
            end = LAST_POSITION if phase.samples is None else start + phase.samples
            reader = RowReader(datasets, order, self.boundaries)
            previous = LaidPhase(phase, start, end, datasets, order, reader)
            yield previous
            if phase.samples is not None:
                drawn = order.drawn_by(end).tolist()
                for member, own, length in zip(order.members, drawn, lengths, strict=True):
                    if own:
                        read[member.number] = (member.drawn_before + own) * length
            start = end
