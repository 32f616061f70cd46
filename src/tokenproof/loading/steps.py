"""One rank's view of the stream: the batch, the next step and the state at any position."""

import warnings
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import msgspec

from tokenproof.core.arguments import bad_argument, require_integer
from tokenproof.core.report import Error
from tokenproof.core.wording import count
from tokenproof.layouts.stored import Positions
from tokenproof.loading.batch import Batch, batch_of
from tokenproof.loading.order import Order, Shuffle
from tokenproof.loading.reading import RowReader, Turns
from tokenproof.loading.samples import Samples, Stretch
from tokenproof.loading.state import State, parsed_state, require_continuable

_LAST_POSITION = 2**62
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

    sources: list[Samples]
    slots: tuple[int, ...]
    seed: int
    shuffle: Shuffle
    split: str
    epochs: int | None
    seq_len: int
    batch_size: int
    rank: int
    world_size: int
    boundaries: bool

    def __post_init__(self) -> None:
        is_validation = self.epochs == 1 and (self.split != "train" or not self.shuffle)
        sizes = tuple(map(len, self.sources))
        self.order = Order(sizes, self.slots, self.seed, self.shuffle, self.seq_len, is_validation)
        self.reader = RowReader(self.sources, self.order, self.boundaries)
        self.size = self.batch_size * self.world_size
        # An endless loader's loops never end, but through torch each begins an epoch later.
        self.pass_length = self.order.length(self.epochs or 1)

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

    def end_of_pass(self, place: Place) -> int:
        return place.pass_start + self.pass_length if self.epochs else _LAST_POSITION

    def place_of(self, step: int, start: Place) -> Place:
        """That many steps after `start`. Raises if the pass has no such step."""
        steps = -((start.position - self.end_of_pass(start)) // self.size)
        if (step := require_integer("The step", step, 0)) >= steps:
            cause = f"There is no step {step:,}: the stream has {count(max(0, steps), 'step')}."
            raise bad_argument(cause, "Steps count from 0. More epochs give more steps.")
        return self.after(start, step)

    def positions(self, place: Place, rank: int) -> Positions:
        return self._turns(place, rank, 1).positions()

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
        if not (is_same := _is_same_data(saved, self.sources)):
            with suppress(Error):
                old = [source.as_in_0_2() for source in self.sources]
                if is_same := _is_same_data(saved, old):
                    steps = replace(self, sources=old)
        place = Place(saved.position, min(saved.pass_start, saved.position) if self.epochs else 0)
        require_continuable(saved, steps._state(place), is_same)
        if steps is not self:
            warnings.warn(_OLD_LISTING, stacklevel=3)
        return replace(steps, seed=saved.seed, shuffle=saved.shuffle), place

    def batch_at(self, place: Place, every: int = 1) -> Batch | None:
        """`every` says how many steps later the caller will want its next batch."""
        if self.samples_left(place, self.rank) <= 0:
            return None
        return batch_of(self.reader.read(self._turns(place, self.rank, every)))

    def stretches(self, positions: Positions) -> list[tuple[int, Stretch]]:
        """The documents in the samples at these positions, each with the number of its row."""
        pairs = zip(*(each.tolist() for each in self.order.at(positions)), strict=True)
        return [
            (row, stretch)
            for row, (owner, sample) in enumerate(pairs)
            for stretch in self.sources[owner].stretches(sample)
        ]

    def entries(self, stretches: list[tuple[int, Stretch]]) -> list[dict[str, Any]]:
        """Their lines in a document list, with where they stand."""
        parts, known = [part for source in self.sources for part in source.parts], {}
        for part in parts:
            own = sorted({stretch.document for _, stretch in stretches if stretch.part is part})
            entries = part.entries(own, names_dataset=len(parts) > 1) if own else []
            known[part] = dict(zip(own, entries, strict=True))
        return [
            known[each.part][each.document] | {"row": row, "start": each.start, "end": each.end}
            for row, each in stretches
        ]

    def _turns(self, place: Place, rank: int, every: int) -> Turns:
        start = place.position + rank * self.batch_size
        return Turns(start, self.batch_size, every * self.size, self.end_of_pass(place))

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


def _is_same_data(saved: State, sources: list[Samples]) -> bool:
    pairs = zip(sources, saved.data, strict=False)
    return len(sources) == len(saved.data) and all(ours.is_same(theirs) for ours, theirs in pairs)
