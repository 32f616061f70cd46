"""One rank's view of the stream: the batch, the next step and the state at any position."""

from dataclasses import dataclass, field, replace
from typing import Any

import msgspec
import numpy as np

from tokenproof.layouts.stored import Positions
from tokenproof.loading.batch import Batch, batch_of
from tokenproof.loading.order import Order
from tokenproof.loading.samples import Samples
from tokenproof.loading.state import State, continuing

# The order is worked out for about this many samples at once, to spread NumPy's overhead.
_SAMPLES_PLANNED = 4096


@dataclass
class Steps:
    """A step takes the next `size` samples, and rank r gets the rth slice of them."""

    sources: list[Samples]
    order: Order
    seq_len: int
    batch_size: int
    rank: int
    world_size: int
    end: int | None
    boundaries: bool
    _plan: dict[int, tuple[Positions, Positions]] = field(default_factory=dict, init=False)

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_plan": {}}

    @property
    def size(self) -> int:
        return self.batch_size * self.world_size

    def count(self) -> int:
        if self.end is None:
            raise TypeError("an endless loader has no length; pass epochs= to load()")
        return len(range(self.rank * self.batch_size, self.end, self.size))

    def after(self, position: int, steps: int) -> int:
        later = position + steps * self.size
        return later if self.end is None else max(position, min(later, self.end))

    def state_at(self, position: int) -> dict[str, Any]:
        return dict(msgspec.to_builtins(self._state(position)))

    def resumed(self, state: dict[str, Any]) -> tuple["Steps", int]:
        """These steps in the saved order, and the saved position."""
        saved = continuing(state, self._state(0))
        order = replace(self.order, seed=saved.seed, shuffle=saved.shuffle)
        return replace(self, order=order), saved.position

    def batch_at(self, position: int) -> Batch | None:
        left = (
            self.batch_size
            if self.end is None
            else self.end - position - self.rank * self.batch_size
        )
        if left <= 0:
            return None
        owners, samples = (planned[:left] for planned in self._planned(position))
        if len(self.sources) == 1:
            rows = (source := self.sources[0]).rows(samples)
            return batch_of(
                rows, source.document_starts(samples, rows) if self.boundaries else None
            )
        rows = np.empty((len(samples), self.seq_len + 1), np.int64)
        is_start = np.empty((len(samples), self.seq_len), bool) if self.boundaries else None
        for owner in set(owners.tolist()):
            ours, source = owners == owner, self.sources[owner]
            rows[ours] = found = source.rows(samples[ours])
            if is_start is not None:
                is_start[ours] = source.document_starts(samples[ours], found)
        return batch_of(rows, is_start)

    def _state(self, position: int) -> State:
        return State(
            position=position,
            seed=self.order.seed,
            shuffle=self.order.shuffle,
            seq_len=self.seq_len,
            data=[source.identity for source in self.sources],
            slots=list(self.order.slots),
        )

    def _planned(self, position: int) -> tuple[Positions, Positions]:
        if position not in self._plan:
            steps = position + self.size * np.arange(1 + _SAMPLES_PLANNED // self.batch_size)
            positions = steps[:, None] + self.rank * self.batch_size + np.arange(self.batch_size)
            owners, samples = (a.reshape(positions.shape) for a in self.order.at(positions.ravel()))
            self._plan = dict(zip(steps.tolist(), zip(owners, samples, strict=True), strict=True))
        return self._plan[position]
