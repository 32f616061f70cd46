"""`load`: batches from token files, in an order that any number of ranks can share and resume."""

import math
import os
import sys
import warnings
from collections.abc import Iterable, Iterator, Mapping
from itertools import pairwise
from numbers import Real
from typing import TYPE_CHECKING, Any, TypeAlias

from numpy.typing import DTypeLike

from tokenproof.core.arguments import bad_argument, require_integer
from tokenproof.core.files import StrPath, system_errors
from tokenproof.core.keywords import hints_name_keywords
from tokenproof.core.report import Error
from tokenproof.datasets.chat import ChatFolder
from tokenproof.datasets.prepared import PreparedFolder
from tokenproof.datasets.tokens import TokenDataset
from tokenproof.jobs.manifest import FILENAME, is_manifest, read_manifest
from tokenproof.layouts.listing import doubtful_splits
from tokenproof.loading.batch import Batch
from tokenproof.loading.chat_samples import ChatSamples
from tokenproof.loading.order import SMALLEST_SHARE, slots_for
from tokenproof.loading.samples import Samples
from tokenproof.loading.steps import Place, Steps
from tokenproof.recipes.chat.settings import RECIPE as CHAT
from tokenproof.storage.paths import as_path

if TYPE_CHECKING:
    from tokenproof.loading.torch_dataset import TorchDataset

Mixture: TypeAlias = Mapping[Any, float] | Iterable[tuple[StrPath, float]]

_STATE_IS_BEHIND = (
    "This state leaves out the batches that were taken through torch_dataset(). Save "
    "dataset.state_after(batches), or use torchdata's StatefulDataLoader."
)
_DATASET_IS_BEHIND = "An earlier torch_dataset() does not see this state. Call it again."


class _DefaultRank(int):
    """Zero, but not a zero that the caller passed."""


_NO_RANK = _DefaultRank(0)


@hints_name_keywords
def load(
    path: StrPath | Mixture,
    seq_len: int = 1024,
    batch_size: int = 8,
    *,
    seed: int = 0,
    rank: int = _NO_RANK,
    world_size: int = 1,
    split: str = "train",
    shuffle: bool = True,
    epochs: int | None = None,
    dtype: DTypeLike | None = None,
    boundaries: bool = False,
    eot: int | None = None,
) -> "Loader":
    """Batches from a prepared folder, another tool's token files, or a mixture `{path: weight}`.

    `batch_size` is for each rank. With `epochs=None` the stream is endless. `dtype` and `eot`
    are for bare files that record no width and no index. `boundaries` adds document positions to
    each batch; packed chat data always has them. A row of chat data is never cut, and is padded.
    """
    seq_len = require_integer("seq_len", seq_len, 1)
    batch_size = require_integer("batch_size", batch_size, 1)
    world_size = require_integer("world_size", world_size, 1)
    if rank is _NO_RANK:
        _warn_if_one_of_several(world_size)
    if (rank := require_integer("rank", rank, 0)) >= world_size:
        hint = "Ranks count from 0; pass world_size too."
        raise bad_argument(f"Rank {rank} is outside a world of size {world_size}.", hint)
    epochs = None if epochs is None else require_integer("epochs", epochs, 1)
    paths, weights = _mixture(path)
    datasets = [_opened(each, dtype) for each in paths]
    _require_one_tokenizer(datasets)
    for dataset in datasets if split == "train" else ():
        for finding in doubtful_splits(dataset.files) if isinstance(dataset, TokenDataset) else ():
            warnings.warn(f"{dataset.path}: {finding}", stacklevel=3)
    sources = [
        ChatSamples(each, split, seq_len)
        if isinstance(each, ChatFolder)
        else Samples(each, split, seq_len)
        for each in datasets
    ]
    boundaries = boundaries or any(isinstance(d, ChatFolder) and d.settings.pack for d in datasets)
    if eot is not None and not boundaries:
        warnings.warn("eot= did nothing: it is for boundaries=True.", stacklevel=3)
    for source in sources if boundaries else ():
        if isinstance(source, Samples):
            source.require_boundaries(None if eot is None else require_integer("eot", eot, 0))
    seed = require_integer("seed", seed, 0)
    order = slots_for(weights), seed, bool(shuffle), split, epochs
    return Loader(Steps(sources, *order, seq_len, batch_size, rank, world_size, boundaries))


class Loader:
    """Made by `load`. It reads one stream, in which every epoch has a new order.

    A pass is the next `epochs` epochs of that stream. A `for` loop goes on from the last batch
    that was taken to the end of its pass, and once a pass is over, the next loop has the next one.
    """

    def __init__(self, steps: Steps) -> None:
        self._steps = steps
        self._place = Place(0, 0)
        self._was_just_restored = False
        self._torch_dataset: TorchDataset | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_torch_dataset": None}

    def __iter__(self) -> Iterator[Batch]:
        self._place, self._was_just_restored = self._start_of_loop(), False
        return self._batches()

    def __next__(self) -> Batch:
        batch = self._steps.batch_at(self._place)
        self._place, self._was_just_restored = self._steps.after(self._place, 1), False
        if batch is None:
            raise StopIteration
        return batch

    def __len__(self) -> int:
        """This rank's batches in a whole pass. An endless loader has no length."""
        return self._steps.count()

    def __bool__(self) -> bool:
        return True

    def state_dict(self) -> dict[str, Any]:
        """Plain JSON, and the same on every rank after the same number of steps."""
        if self._torch_dataset is not None and self._torch_dataset.has_begun:
            warnings.warn(_STATE_IS_BEHIND, stacklevel=2)
        return self._steps.state_at(self._place)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on with the next sample, in the saved order, under any batch size or world size."""
        self._steps, self._place = self._steps.resumed(state)
        self._was_just_restored = True
        if self._torch_dataset is not None:
            warnings.warn(_DATASET_IS_BEHIND, stacklevel=2)
            self._torch_dataset = None

    def torch_dataset(self) -> "TorchDataset":
        """The batches from here on as tensors, for `DataLoader(dataset, batch_size=None)`."""
        from tokenproof.loading.torch_dataset import TorchDataset

        self._torch_dataset = TorchDataset(self._steps, self._start_of_loop())
        return self._torch_dataset

    def _start_of_loop(self) -> Place:
        # A state that was saved at a pass's last batch goes on as its own loop would have: it ends.
        place = self._place
        if self._was_just_restored or place.position == place.pass_start:
            return place
        # Every rank asks about the last one, so that all begin the next pass together.
        has_batches = self._steps.samples_left(place, self._steps.world_size - 1) > 0
        return place if has_batches else self._steps.next_pass(place)

    def _batches(self) -> Iterator[Batch]:
        while (batch := next(self, None)) is not None:
            yield batch
        self._place = self._steps.next_pass(self._place)


def _mixture(path: StrPath | Mixture) -> tuple[list[StrPath], list[float]]:
    if isinstance(path, str | os.PathLike):
        return [path], [1.0]
    hint = "Pass one path, or a mixture such as {'web': 0.8, 'code': 0.2}."
    try:
        pairs = [
            (each, weight) for each, weight in (path.items() if isinstance(path, Mapping) else path)
        ]
    except (TypeError, ValueError):
        pairs = []
    if not pairs or not all(isinstance(weight, Real) for _, weight in pairs):
        raise bad_argument("This is neither a path nor paths with weights.", hint)
    weights = [float(weight) for _, weight in pairs]
    if not all(
        0 < weight < math.inf and weight >= SMALLEST_SHARE * sum(weights) for weight in weights
    ):
        cause = f"Weights must be positive and at least {SMALLEST_SHARE} of their sum: {weights}."
        raise bad_argument(cause, "Leave out a dataset that is not wanted.")
    return [each for each, _ in pairs], weights


def _opened(name: StrPath, dtype: DTypeLike | None) -> TokenDataset | ChatFolder:
    path = as_path(name)
    with system_errors(path):
        manifest = read_manifest(path) if path.is_dir() and is_manifest(path / FILENAME) else None
    if manifest and manifest.recipe == CHAT:
        return ChatFolder.open(path, manifest)
    return TokenDataset.find(path, dtype)


def _require_one_tokenizer(datasets: list[TokenDataset | ChatFolder]) -> None:
    folders: list[PreparedFolder] = []
    for dataset in datasets:
        folders += [dataset] if isinstance(dataset, ChatFolder) else dataset.prepared_folders()
    by_hash = {f.manifest.tokenizer and f.manifest.tokenizer.sha256: f for f in folders}
    for first, other in pairwise(by_hash.values()):
        if not _have_same_tokenizer(first, other):
            names = (
                f.manifest.tokenizer.name if f.manifest.tokenizer else "bytes"
                for f in (first, other)
            )
            raise Error(
                "tokenizer-differs",
                f"{first.path} and {other.path} were made with different tokenizers: "
                f"{' and '.join(names)}.",
                hint="Prepare them all with one.",
            )


def _have_same_tokenizer(first: PreparedFolder, other: PreparedFolder) -> bool:
    """Files with different hashes may be one tokenizer, saved twice. That needs both at hand."""
    from tokenproof.encoders.sameness import is_same_tokenizer

    try:
        ours, theirs = first.tokenizer(), other.tokenizer()
    except Error:
        return False
    return ours is not None and theirs is not None and is_same_tokenizer(ours, theirs)


def _warn_if_one_of_several(world_size: int) -> None:
    distributed = sys.modules.get("torch.distributed")
    counts = [os.environ.get(name, "") for name in ("WORLD_SIZE", "SLURM_STEP_NUM_TASKS")]
    sizes = [world_size, *map(int, filter(str.isdecimal, counts))]
    if distributed and distributed.is_available() and distributed.is_initialized():
        sizes.append(distributed.get_world_size())
    if max(sizes) > 1:
        message = (
            f"This is one of {max(sizes)} processes, but load() was given no rank, so all get the "
            "same batches. Pass rank= and world_size=, or rank=0 if that is what you want."
        )
        warnings.warn(message, stacklevel=4)
