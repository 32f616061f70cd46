"""One rank's view of the stream: the batch, the next step and the state at any position."""

from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import msgspec
import numpy as np

from tokenproof.core.arguments import bad_argument, require_integer
from tokenproof.core.findings import Error, Finding
from tokenproof.core.wording import count, listing
from tokenproof.dataset.stored import Positions
from tokenproof.loader.batch import Batch, batch_of
from tokenproof.loader.opening import as_read_by_0_2
from tokenproof.loader.order import Order, Shuffle
from tokenproof.loader.reading import RowReader, Turns
from tokenproof.loader.samples import Samples, Stretch
from tokenproof.loader.state import State, parsed_state, require_continuable

_LAST_POSITION = 2**62
# `cu_seqlens` counts a batch's tokens in int32.
_MOST_BATCH_TOKENS = 2**31 - 1
_MOST_RANKS = 1 << 24


class Place(NamedTuple):
    """A position in the stream, and where the pass that holds it began."""

    position: int
    pass_start: int


@dataclass
class Steps:
    """A step takes the next `size` samples, and rank r gets the rth slice of them.

    At the end of a pass, the samples that are left are spread evenly, so that every rank has as
    many steps. If they are fewer than the ranks, the step before leaves some of its own.
    """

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
        if self.batch_size * self.seq_len > _MOST_BATCH_TOKENS or self.world_size > _MOST_RANKS:
            raise bad_argument(
                f"A batch may have up to {_MOST_BATCH_TOKENS:,} tokens, and there may be "
                f"{_MOST_RANKS:,} ranks.",
                "Check seq_len, batch_size and world_size.",
            )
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
        return len(range(0, self.pass_length, self.size))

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
        end = self.end_of_pass(place)
        if steps and self.batch_size > 1 and end - self.world_size < later < end:
            later = end - self.world_size  # That leaves a sample for each rank.
        return Place(max(place.position, min(later, end)), place.pass_start)

    def steps_left(self, place: Place) -> int:
        return len(range(place.position, self.end_of_pass(place), self.size))

    def end_of_pass(self, place: Place) -> int:
        return place.pass_start + self.pass_length if self.epochs else _LAST_POSITION

    def place_of(self, step: int, start: Place) -> Place:
        """That many steps after `start`. Raises if the pass has no such step."""
        steps = self.steps_left(start)
        if (step := require_integer("The step", step, 0)) >= steps:
            cause = f"There is no step {step:,}: the stream has {count(steps, 'step')}."
            raise bad_argument(cause, "Steps count from 0. More epochs give more steps.")
        return self.after(start, step)

    def positions(self, place: Place, rank: int) -> Positions:
        """Of that rank's samples in the step that begins at `place`."""
        share, spare = divmod(self.after(place, 1).position - place.position, self.world_size)
        first = place.position + rank * share + min(rank, spare)
        return np.arange(first, first + share + (rank < spare))

    def state_at(self, place: Place) -> dict[str, Any]:
        return dict(msgspec.to_builtins(self._state(place)))

    def resumed(self, state: dict[str, Any]) -> tuple["Steps", Place]:
        """These steps in the saved order, and the saved place."""
        saved, steps = parsed_state(state), self
        if not (is_same := _is_same_data(saved, self.sources)):
            with suppress(Error):
                old = [as_read_by_0_2(each, self.split, self.boundaries) for each in self.sources]
                if is_same := _is_same_data(saved, old):
                    steps = replace(self, sources=old)
        place = Place(saved.position, min(saved.pass_start, saved.position) if self.epochs else 0)
        require_continuable(saved, steps._state(place), is_same)
        for then, now in zip(steps.sources, self.sources, strict=True):
            _require_no_held_out_files(then, now)
        return replace(steps, seed=saved.seed, shuffle=saved.shuffle), place

    def batch_at(self, place: Place, every: int = 1) -> Batch | None:
        """`every` says how many steps later the caller will want its next batch."""
        end = self.end_of_pass(place)
        if place.position >= end:
            return None
        if self.after(place, 1).position - place.position == self.size:
            start = place.position + self.rank * self.batch_size
            return batch_of(self.reader.read(Turns(start, self.batch_size, every * self.size, end)))
        if len(positions := self.positions(place, self.rank)):
            return batch_of(self.reader.take(positions))
        # No sample is left for this rank, but the others would wait for it.
        return batch_of(self.reader.take(np.array([place.position])).untrained())

    def stretches(self, positions: Positions) -> list[tuple[int, Stretch]]:
        """The documents in the samples at these positions, each with the number of its row."""
        owners, samples = self.order.at(positions)
        for owner in set(owners.tolist()):
            for part in self.sources[owner].split.parts:
                part.require_sound_index()
        pairs = zip(owners.tolist(), samples.tolist(), strict=True)
        return [
            (row, stretch)
            for row, (owner, sample) in enumerate(pairs)
            for stretch in self.sources[owner].stretches(sample)
        ]

    def entries(
        self, stretches: list[tuple[int, Stretch]], findings: list[Finding] | None = None
    ) -> list[dict[str, Any]]:
        """Their lines in a document list, with where they stand."""
        parts, known = [part for source in self.sources for part in source.split.parts], {}
        for part in parts:
            own = sorted({stretch.document for _, stretch in stretches if stretch.part is part})
            entries = part.entries(own, findings, names_dataset=len(parts) > 1)
            known[part] = dict(zip(own, entries, strict=True))
        return [
            known[each.part][each.document] | {"row": row, "start": each.start, "end": each.end}
            for row, each in stretches
        ]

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


def _require_no_held_out_files(old: Samples, now: Samples) -> None:
    """Release 0.2 trained on files such as eval.bin, and a state from then still counts them."""
    held_out = set(old.files) - set(now.files)
    if held_out:
        names = listing(sorted(path.name for path in held_out))
        raise Error(
            "state-mismatch",
            f"The state was saved on files that include {names}, which is held-out data.",
            hint="Begin a new stream without it. To go on with those files all the same, give "
            "load() the list of them, sorted by name.",
        )
