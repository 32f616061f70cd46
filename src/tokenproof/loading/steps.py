"""One rank's view of the stream: the batch, the next step and the state at any position."""

import warnings
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import msgspec
import numpy as np

from tokenproof.core.report import Error
from tokenproof.layouts.stored import Positions
from tokenproof.loading.batch import Batch, Drawn, batch_of
from tokenproof.loading.chat_samples import ChatSamples
from tokenproof.loading.order import Order
from tokenproof.loading.samples import Samples
from tokenproof.loading.state import State, is_same_data, parsed_state, require_continuable

# The order is worked out for about this many samples at once, to spread NumPy's overhead.
_SAMPLES_PLANNED = 4096
_OLD_LISTING = (
    "This state was saved when tokenproof chose or sorted these token files differently. The "
    "loader goes on with the files of that time, which may include held-out ones such as eval.bin."
)


class Place(NamedTuple):
    """A position in the stream, and where the pass that holds it began."""

    position: int
    pass_start: int


@dataclass
class Steps:
    """A step takes the next `size` samples, and rank r gets the rth slice of them."""

    sources: list[Samples | ChatSamples]
    slots: tuple[int, ...]
    seed: int
    shuffle: bool
    split: str
    epochs: int | None
    seq_len: int
    batch_size: int
    rank: int
    world_size: int
    boundaries: bool
    _plan: dict[int, tuple[Positions, Positions]] = field(default_factory=dict, init=False)

    def __post_init__(self) -> None:
        is_validation = self.epochs == 1 and (self.split != "train" or not self.shuffle)
        sizes = tuple(map(len, self.sources))
        self.order = Order(sizes, self.slots, self.seed, self.shuffle, is_validation)
        self.size = self.batch_size * self.world_size
        # An endless loader's loops never end, but through torch each begins an epoch later.
        self.pass_length = self.order.length(self.epochs or 1)

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_plan": {}}

    def count(self) -> int:
        if self.epochs is None:
            raise TypeError("an endless loader has no length; pass epochs= to load()")
        return len(range(self.rank * self.batch_size, self.pass_length, self.size))

    def start_of_pass(self, number: int) -> Place:
        start = number * self.pass_length
        return Place(start, start if self.epochs else 0)

    def next_pass(self, place: Place) -> Place:
        if self.epochs is None:
            return self.start_of_pass(place.position // self.pass_length + 1)
        start = max(place.position, place.pass_start + self.pass_length)
        return Place(start, start)

    def after(self, place: Place, steps: int) -> Place:
        """That many steps on, but not past the end of the pass."""
        later = place.position + steps * self.size
        if self.epochs is not None:
            later = max(place.position, min(later, place.pass_start + self.pass_length))
        return Place(later, place.pass_start)

    def samples_left(self, place: Place, rank: int) -> int:
        """The samples of the pass from that rank's next batch on. Past its end, none or fewer."""
        if self.epochs is None:
            return self.batch_size
        return place.pass_start + self.pass_length - place.position - rank * self.batch_size

    def state_at(self, place: Place) -> dict[str, Any]:
        return dict(msgspec.to_builtins(self._state(place)))

    def resumed(self, state: dict[str, Any]) -> tuple["Steps", Place]:
        """These steps in the saved order, and the saved place."""
        saved, steps = parsed_state(state), self
        if not is_same_data(saved.data, [source.identity for source in self.sources]):
            with suppress(Error):
                old = [source.as_in_0_2() for source in self.sources]
                if is_same_data(saved.data, [source.identity for source in old]):
                    steps = replace(self, sources=old)
        place = Place(saved.position, min(saved.pass_start, saved.position) if self.epochs else 0)
        require_continuable(saved, steps._state(place))
        if steps is not self:
            warnings.warn(_OLD_LISTING, stacklevel=3)
        return replace(steps, seed=saved.seed, shuffle=saved.shuffle), place

    def batch_at(self, place: Place) -> Batch | None:
        if (left := self.samples_left(place, self.rank)) <= 0:
            return None
        owners, samples = (planned[:left] for planned in self._planned(place.position))
        if len(self.sources) == 1:
            return batch_of(self.sources[0].draw(samples, self.boundaries))
        rows, is_trained = np.empty((len(samples), self.seq_len + 1), np.int64), None
        is_start = np.empty((len(samples), self.seq_len), bool) if self.boundaries else None
        for owner in set(owners.tolist()):
            ours = owners == owner
            drawn = self.sources[owner].draw(samples[ours], self.boundaries)
            rows[ours] = drawn.ids
            if is_start is not None:
                is_start[ours] = drawn.is_start
            if drawn.is_trained is not None:
                is_trained = np.ones(rows.shape, bool) if is_trained is None else is_trained
                is_trained[ours] = drawn.is_trained
        return batch_of(Drawn(rows, is_start, is_trained))

    def _state(self, place: Place) -> State:
        return State(
            position=place.position,
            pass_start=place.pass_start,
            seed=self.seed,
            shuffle=self.shuffle,
            seq_len=self.seq_len,
            data=[source.identity for source in self.sources],
            slots=list(self.slots),
        )

    def _planned(self, position: int) -> tuple[Positions, Positions]:
        if position not in self._plan:
            steps = position + self.size * np.arange(1 + _SAMPLES_PLANNED // self.batch_size)
            positions = steps[:, None] + self.rank * self.batch_size + np.arange(self.batch_size)
            owners, samples = (a.reshape(positions.shape) for a in self.order.at(positions.ravel()))
            self._plan = dict(zip(steps.tolist(), zip(owners, samples, strict=True), strict=True))
        return self._plan[position]
