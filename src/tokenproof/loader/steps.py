"""One rank's view of the stream: the batch, the next step and the state at any position."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from tokenproof.base.arguments import bad_argument, require_integer
from tokenproof.base.findings import Finding
from tokenproof.base.wording import count
from tokenproof.dataset.stored import Positions
from tokenproof.loader import blocks
from tokenproof.loader.batch import Batch, batch_of
from tokenproof.loader.order import Shuffle
from tokenproof.loader.plan import Phase, Plan
from tokenproof.loader.reading import Turns
from tokenproof.loader.resuming import resumed_stream, state_of
from tokenproof.loader.samples import Samples, Stretch
from tokenproof.loader.state import parsed_state
from tokenproof.loader.stream import LaidPhase, Stream

# `cu_seqlens` counts a batch's tokens in int32.
_MOST_BATCH_TOKENS = 2**31 - 1
_MOST_RANKS = 1 << 24


class Place(NamedTuple):
    """A position in the stream, and where the pass that holds it began."""

    position: int
    pass_start: int


class _Run(NamedTuple):
    """Consecutive steps of one phase, of `size` samples each. A pass's last step may be short."""

    laid: LaidPhase
    start: int
    end: int
    size: int

    @property
    def steps(self) -> int:
        return len(range(self.start, self.end, self.size))


def stream_of(
    plan: Plan,
    datasets: list[Samples],
    seed: int,
    shuffle: Shuffle,
    split: str,
    epochs: int | None,
    boundaries: bool = False,
) -> Stream:
    if epochs is not None and not plan.is_endless:
        raise bad_argument("A plan says itself how long the run is.", "Leave out epochs.")
    is_validation = epochs == 1 and (split != "train" or not shuffle)
    return Stream(plan, datasets, seed, shuffle, blocks.LANES, boundaries, is_validation)


@dataclass
class Steps:
    """A step takes the next samples of the stream, and each rank gets a share of them.

    At the end of a phase, samples that do not fill a step are skipped. At the end of a pass they
    are spread evenly, so that all ranks have the same number of steps. If there are fewer of them
    than ranks, the previous step gives up some of its samples.
    """

    stream: Stream
    split: str
    epochs: int | None
    batch_size: int
    rank: int
    world_size: int

    def __post_init__(self) -> None:
        self.is_plan = not self.stream.plan.is_endless
        for number, laid in enumerate(self.stream.phases):
            self._require_sizes(number, laid)
        # An endless loader has passes too: each new DataLoader loop starts one epoch later.
        self.pass_length = self.stream.phases[-1].end
        if not self.is_plan:
            self.pass_length = self.stream.phases[0].order.length(self.epochs or 1)

    def count(self) -> int:
        if self.epochs is None and not self.is_plan:
            raise TypeError("an endless loader has no length; pass epochs= to load()")
        return self.steps_left(Place(0, 0))

    def start_of_pass(self, number: int) -> Place:
        start = number * self.pass_length
        return Place(start, start if self.epochs else 0)

    def next_pass(self, place: Place) -> Place:
        """The start of the next pass. A plan has only one pass, so the place stays."""
        if self.is_plan:
            return place
        if self.epochs is None:
            return self.start_of_pass(place.position // self.pass_length + 1)
        start = max(place.position, place.pass_start + self.pass_length)
        return Place(start, start)

    def after(self, place: Place, steps: int) -> Place:
        """The place `steps` steps later, but not past the end of the pass."""
        position = place.position
        for run in self._runs(place):
            if steps <= 0:
                break
            position = min(run.start + steps * run.size, run.end)
            if run.size > self.world_size and run.end - self.world_size < position < run.end:
                position = run.end - self.world_size  # That leaves a sample for each rank.
            steps -= run.steps
        return Place(position, place.pass_start)

    def steps_left(self, place: Place) -> int:
        return sum(run.steps for run in self._runs(place))

    def steps_before(self, place: Place) -> int:
        passes = place.pass_start // self.pass_length
        runs = self._runs_before(place, Place(place.pass_start, place.pass_start))
        return passes * self.steps_left(Place(0, 0)) + sum(run.steps for run in runs)

    def tokens_before(self, place: Place) -> int:
        runs = self._runs_before(place, Place(0, place.pass_start))
        return sum((run.end - run.start) * run.laid.phase.seq_len for run in runs)

    def phase_at(self, place: Place) -> int:
        run = self._next_run(place.position, place)
        return self.stream.number_at(run.start) if run else len(self.stream.phases) - 1

    def rows_in_step(self, phase: Phase) -> int:
        """Of all ranks together."""
        if phase.tokens_per_step:
            return phase.tokens_per_step // phase.seq_len
        return (phase.batch_size or self.batch_size) * self.world_size

    def end_of_pass(self, place: Place) -> int:
        return place.pass_start + self.pass_length if self.epochs else self.stream.phases[-1].end

    def place_of(self, step: int, start: Place) -> Place:
        """That many steps after `start`. Raises if the pass has no such step."""
        steps = self.steps_left(start)
        if (step := require_integer("The step", step, 0)) >= steps:
            cause = f"There is no step {step:,}: the stream has {count(steps, 'step')}."
            raise bad_argument(cause, "Steps count from 0. More epochs give more steps.")
        return self.after(start, step)

    def step_of(self, position: int, start: Place) -> int | None:
        """The step that holds this position, counted from `start`. None if it is skipped."""
        before = 0
        for run in self._runs(start):
            if run.start <= position < run.end:
                step = before + (position - run.start) // run.size
                return step + (position >= self.after(start, step + 1).position)
            before += run.steps
        return None

    def positions(self, place: Place, rank: int) -> Positions:
        """The positions of that rank's samples in the next step from `place`."""
        run = next(self._runs(place))
        size = self.after(place, 1).position - run.start
        share, spare = divmod(size, self.world_size)
        if size == run.size:
            return run.laid.order.dealt(np.array([run.start]), share, rank, self.world_size)
        first = run.start + rank * share + min(rank, spare)
        return np.arange(first, first + share + (rank < spare))

    def state_at(self, place: Place) -> dict[str, Any]:
        return state_of(self.stream, *place).as_saved()

    def resumed(self, state: dict[str, Any]) -> tuple["Steps", Place]:
        """A copy of these steps with the saved order, and the saved place."""
        saved = parsed_state(state)
        place = Place(saved.position, min(saved.pass_start, saved.position) if self.epochs else 0)
        return replace(self, stream=resumed_stream(self.stream, saved, self.split)), place

    def step_at(self, place: Place, every: int = 1) -> tuple[Batch | None, Place]:
        """The next batch and the place after it. The caller takes one step in `every`."""
        if (run := self._next_run(place.position, place)) is None:
            return None, place
        laid, start, end, size = run
        # `after` is slow, so it is called only near the end of a run, where a step can be short.
        is_near_end = end - start < size + self.world_size
        after = self.after(place, 1) if is_near_end else Place(start + size, place.pass_start)
        if after.position == start + size:
            rows = size // self.world_size
            turns = Turns(start, rows, every * size, end, self.rank, self.world_size)
            return batch_of(self.stream.read(laid, turns)), after
        if len(positions := self.positions(place, self.rank)):
            return batch_of(laid.reader.take(positions)), after
        # No sample is left for this rank. It gets an untrained one, or the others would hang.
        return batch_of(laid.reader.take(np.array([start])).untrained()), after

    def entries(
        self, stretches: list[tuple[int, Stretch]], findings: list[Finding] | None = None
    ) -> list[dict[str, Any]]:
        """The document list entries for these stretches, each with its row, start and end."""
        parts = [part for dataset in self.stream.datasets for part in dataset.split.parts]
        known = {}
        for part in parts:
            own = sorted({stretch.document for _, stretch in stretches if stretch.part is part})
            entries = part.entries(own, findings, names_dataset=len(parts) > 1)
            known[part] = dict(zip(own, entries, strict=True))
        return [
            known[each.part][each.document] | {"row": row, "start": each.start, "end": each.end}
            for row, each in stretches
        ]

    def _runs(self, place: Place) -> Iterator[_Run]:
        """The steps from this place to the end of its pass, phase by phase."""
        position = place.position
        while run := self._next_run(position, place):
            yield run
            position = run.end

    def _runs_before(self, place: Place, start: Place) -> list[_Run]:
        begun = (run for run in self._runs(start) if run.start < place.position)
        return [run._replace(end=min(run.end, place.position)) for run in begun]

    def _next_run(self, position: int, in_pass: Place) -> _Run | None:
        for laid in self.stream.phases[self.stream.number_at(position) :]:
            size = self.rows_in_step(laid.phase)
            start = max(position, laid.start)
            if self.is_plan:
                end = laid.end - (laid.end - start) % size
            else:
                end = self.end_of_pass(in_pass)
            if start < end:
                return _Run(laid, start, end, size)
        return None

    def _require_sizes(self, number: int, laid: LaidPhase) -> None:
        rows, spare = divmod(self.rows_in_step(laid.phase), self.world_size)
        if spare:
            cause = f"its {self.rows_in_step(laid.phase):,} rows do not divide among the ranks."
            hint = f"Make it a multiple of seq_len times the {self.world_size:,} ranks."
            raise self.stream.plan.mistake(number, "tokens_per_step", cause, hint)
        if rows * laid.phase.seq_len > _MOST_BATCH_TOKENS or self.world_size > _MOST_RANKS:
            raise bad_argument(
                f"A batch may have up to {_MOST_BATCH_TOKENS:,} tokens, and there may be "
                f"{_MOST_RANKS:,} ranks.",
                "Check seq_len, batch_size and world_size.",
            )
        if self.is_plan and laid.end - laid.start < rows * self.world_size:
            tokens = rows * self.world_size * laid.phase.seq_len
            cause = f"they do not fill one step, which takes {tokens:,}."
            hint = "Give it more tokens, or a smaller batch_size."
            raise self.stream.plan.mistake(number, "tokens", cause, hint)
