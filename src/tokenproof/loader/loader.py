"""`load`: batches from token files, in an order that any number of ranks can share and resume."""

import warnings
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Literal

from numpy.typing import DTypeLike

from tokenproof.base.arguments import bad_argument, require_integer
from tokenproof.base.findings import Error
from tokenproof.base.report.keywords import hints_name_keywords
from tokenproof.dataset.lists import DocumentList
from tokenproof.loader.batch import Batch
from tokenproof.loader.opening import Paths, checked_shuffle, open_datasets, plan_of, unlisted
from tokenproof.loader.order import Shuffle
from tokenproof.loader.plan import is_plan
from tokenproof.loader.ranks import rank_from_environment, require_alone
from tokenproof.loader.steps import Place, Steps, stream_of

if TYPE_CHECKING:
    from tokenproof.loader.torch_dataset import TorchDataset
    from tokenproof.loader.trainer_dataset import TrainerDataset

_SEQ_LEN = 1024
_SHUFFLE_IS_SLOW = (
    'With the plain shuffle, each sample from a URL is a request of its own. Pass shuffle="block".'
)


@hints_name_keywords
def load(
    path: Paths,
    seq_len: int | None = None,
    batch_size: int = 8,
    *,
    seed: int = 0,
    rank: int | Literal["env"] | None = None,
    world_size: int = 1,
    split: str | None = None,
    shuffle: Shuffle = True,
    epochs: int | None = None,
    dtype: DTypeLike | None = None,
    boundaries: bool = False,
    eot: int | None = None,
    exclude: DocumentList | None = None,
) -> "Loader":
    """Batches from a prepared folder or another tool's token files.

    A list of paths is read as one dataset, and `{path: weight}` as a mixture. A `.toml` file, or a
    dict with "phase", is a plan of phases, each with its own length and mixture.

    `seq_len` is 1,024 unless it is given, and `batch_size` is for each rank. With `epochs=None` the
    stream is endless. `dtype` and `eot` are for bare files that record no width and no index.
    `boundaries` adds document positions to each batch; packed data always has them. `exclude` is a
    document list, whose documents are not trained.
    """
    batch_size = require_integer("batch_size", batch_size, 1)
    is_alone_by_default = rank is None or (rank == "env" and rank_from_environment()[1] == 1)
    rank, world_size = _place_among_ranks(rank, require_integer("world_size", world_size, 1))
    epochs = None if epochs is None else require_integer("epochs", epochs, 1)
    seed, shuffle = require_integer("seed", seed, 0), checked_shuffle(shuffle)
    if seq_len is None and not is_plan(unlisted(path)):
        seq_len = _SEQ_LEN
    plan = plan_of(path, seq_len)
    datasets = open_datasets(plan, split, dtype, eot, exclude)
    if shuffle is True and any(dataset.is_remote for dataset in datasets):
        warnings.warn(_SHUFFLE_IS_SLOW, stacklevel=3)
    boundaries = boundaries or any(dataset.split.row_ends is not None for dataset in datasets)
    if eot is not None and not boundaries and exclude is None:
        message = "eot= did nothing to the batches: it is for boundaries, exclude and sources()."
        warnings.warn(message, stacklevel=3)
    if boundaries:
        for dataset in datasets:
            dataset.require_boundaries()
    stream = stream_of(plan, datasets, seed, shuffle, split or "train", epochs, boundaries)
    steps = Steps(stream, split or "train", epochs, batch_size, rank, world_size)
    return Loader(steps, is_alone_by_default)


def _place_among_ranks(rank: int | str | None, world_size: int) -> tuple[int, int]:
    if rank is None:
        if world_size > 1:
            cause = f"world_size is {world_size}, but there is no rank, so all would read rank 0's."
            raise Error("rank-missing", cause, hint='Pass rank= too, or rank="env" alone.')
        return 0, 1
    if rank == "env":
        given, (rank, world_size) = world_size, rank_from_environment()
        if given not in (1, world_size):
            cause = f"world_size is {given}, but the environment says {world_size}."
            raise bad_argument(cause, "Leave it out.")
    if (rank := require_integer("rank", rank, 0)) >= world_size:
        hint = "Ranks count from 0; pass world_size too."
        raise bad_argument(f"Rank {rank} is outside a world of size {world_size}.", hint)
    return rank, world_size


class Loader:
    """Made by `load`. It reads one stream, in which every epoch has a new order.

    A pass is the next `epochs` epochs of that stream. A `for` loop continues after the last batch
    taken, and stops at the end of that pass. The next loop then reads the next pass.
    """

    def __init__(self, steps: Steps, is_alone_by_default: bool = False) -> None:
        self._steps = steps
        # A missing rank matters only for batches, so it is reported when the first is taken.
        self._is_alone_by_default = self._must_check_rank = is_alone_by_default
        self._place = self._restored_place = Place(0, 0)
        self._was_just_restored = False
        self._datasets: list[TorchDataset | TrainerDataset] = []

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_datasets": []}

    def __iter__(self) -> Iterator[Batch]:
        self._place, self._was_just_restored = self._start_of_loop(), False
        return self._batches()

    def __next__(self) -> Batch:
        if self._must_check_rank:
            require_alone()
            self._must_check_rank = False
        batch, self._place = self._steps.step_at(self._place)
        self._was_just_restored = False
        if batch is None:
            raise StopIteration
        return batch

    def __len__(self) -> int:
        """The batches in a whole pass, the same on every rank. An endless loader has none."""
        return self._steps.count()

    def __bool__(self) -> bool:
        return True

    @property
    def datasets(self) -> list[str]:
        """The paths, in order of first mention. `batch.dataset` indexes this list."""
        return [each.split.dataset for each in self._steps.stream.datasets]

    @property
    def step(self) -> int:
        """The steps so far, at this loader's batch size. That is the number of the next one."""
        return self._steps.steps_before(self._own_place())

    @property
    def tokens(self) -> int:
        """The tokens of `x` so far, on all ranks together."""
        return self._steps.tokens_before(self._own_place())

    @property
    def phase(self) -> int:
        """The phase of the next batch, from 0. After the last batch, it is the last phase."""
        return self._steps.phase_at(self._own_place())

    def state_dict(self) -> dict[str, Any]:
        """Plain JSON, and the same on every rank after the same number of steps."""
        return self._steps.state_at(self._own_place())

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on with the next sample, in the saved order, under any batch size or world size."""
        self._go_to(*self._steps.resumed(state))

    def seek(self, step: int) -> None:
        """Make the next batch that step's. Steps count from 0, at the start of the stream."""
        self._go_to(self._steps, self._steps.place_of(step, Place(0, 0)))

    def sources(self, step: int) -> list[dict[str, Any]]:
        """The documents in this rank's batch of that step, as entries of a document list.

        Each also has `row`, `start` and `end`: which of a row's `seq_len + 1` tokens it fills.
        """
        steps = self._steps
        positions = steps.positions(steps.place_of(step, Place(0, 0)), steps.rank)
        return steps.entries(steps.stream.stretches(positions))

    def trainer_dataset(self) -> "TrainerDataset":
        """The rows of all ranks for transformers' `Trainer`, from the start or a loaded state."""
        from tokenproof.loader.trainer_dataset import TrainerDataset

        self._datasets.append(dataset := TrainerDataset(self._steps, self._restored_place))
        return dataset

    def torch_dataset(self) -> "TorchDataset":
        """The batches from here on as tensors, for `DataLoader(dataset, batch_size=None)`."""
        from tokenproof.loader.torch_dataset import TorchDataset

        dataset = TorchDataset(self._steps, self._start_of_loop(), self._is_alone_by_default)
        self._datasets.append(dataset)
        return dataset

    def _own_place(self) -> Place:
        for dataset in self._datasets:
            if dataset.has_begun:
                cause = (
                    f"The loader's place leaves out all that was read through {dataset.MADE_BY}."
                )
                raise Error("state-mismatch", cause, hint=dataset.HOW_TO_SAVE)
        return self._place

    def _go_to(self, steps: Steps, place: Place) -> None:
        for dataset in self._datasets:
            if dataset.has_begun:
                cause = f"{dataset.MADE_BY} is in use, and its workers cannot follow this change."
                hint = f"Call load() again, and make the change before {dataset.MADE_BY}."
                raise Error("state-mismatch", cause, hint=hint)
        for dataset in self._datasets:
            dataset.begin_at(steps, place)
        self._steps, self._place, self._restored_place = steps, place, place
        self._was_just_restored = True

    def _start_of_loop(self) -> Place:
        # If a state was saved after a pass's last batch, the resumed loop must end at once too.
        place = self._place
        if self._was_just_restored or place.position == place.pass_start:
            return place
        return place if self._steps.steps_left(place) else self._steps.next_pass(place)

    def _batches(self) -> Iterator[Batch]:
        while (batch := next(self, None)) is not None:
            yield batch
        self._place = self._steps.next_pass(self._place)
