"""`load`: batches from token files, in an order that any number of ranks can share and resume."""

import math
import os
from collections.abc import Iterable, Iterator, Mapping
from numbers import Real
from typing import TYPE_CHECKING, Any, TypeAlias

from numpy.typing import DTypeLike

from tokenproof.core.arguments import bad_argument, require_integer
from tokenproof.core.files import StrPath
from tokenproof.core.report import Error
from tokenproof.datasets.tokens import TokenDataset
from tokenproof.loading.batch import Batch
from tokenproof.loading.order import SMALLEST_SHARE, Order, slots_for
from tokenproof.loading.samples import Samples
from tokenproof.loading.steps import Steps

if TYPE_CHECKING:
    from tokenproof.loading.torch_dataset import TorchDataset

Mixture: TypeAlias = Mapping[Any, float] | Iterable[tuple[StrPath, float]]


def load(
    path: StrPath | Mixture,
    seq_len: int = 1024,
    batch_size: int = 8,
    *,
    seed: int = 0,
    rank: int = 0,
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
    each batch.
    """
    seq_len = require_integer("seq_len", seq_len, 1)
    batch_size = require_integer("batch_size", batch_size, 1)
    world_size = require_integer("world_size", world_size, 1)
    if (rank := require_integer("rank", rank, 0)) >= world_size:
        hint = "Ranks count from 0; pass world_size too."
        raise bad_argument(f"Rank {rank} is outside a world of size {world_size}.", hint)
    epochs = None if epochs is None else require_integer("epochs", epochs, 1)
    paths, weights = _mixture(path)
    datasets = [TokenDataset.find(each, dtype) for each in paths]
    _require_one_tokenizer(datasets)
    sources = [Samples(dataset, split, seq_len) for dataset in datasets]
    for source in sources if boundaries else ():
        source.require_boundaries(None if eot is None else require_integer("eot", eot, 0))
    sizes = tuple(map(len, sources))
    order = Order(sizes, slots_for(weights), require_integer("seed", seed, 0), bool(shuffle))
    end = None if epochs is None else order.end(epochs)
    return Loader(Steps(sources, order, seq_len, batch_size, rank, world_size, end, boundaries))


class Loader:
    """Made by `load`. Iterating goes on from where the last batch was taken.

    Only a finite loader that was iterated to its end starts over, at the next `for`.
    """

    def __init__(self, steps: Steps) -> None:
        self._steps = steps
        self._position = 0
        self._ran_out = False

    def __iter__(self) -> Iterator[Batch]:
        if self._ran_out:
            self._position, self._ran_out = 0, False
        return self._batches()

    def __next__(self) -> Batch:
        batch = self._steps.batch_at(self._position)
        self._position = self._steps.after(self._position, 1)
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
        return self._steps.state_at(self._position)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on with the next sample, in the saved order, under any batch size or world size."""
        self._steps, self._position = self._steps.resumed(state)
        self._ran_out = False

    def torch_dataset(self) -> "TorchDataset":
        """The batches from here on as tensors, for `DataLoader(dataset, batch_size=None)`."""
        from tokenproof.loading.torch_dataset import TorchDataset

        return TorchDataset(self._steps, 0 if self._ran_out else self._position)

    def _batches(self) -> Iterator[Batch]:
        while (batch := next(self, None)) is not None:
            yield batch
        self._ran_out = True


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


def _require_one_tokenizer(datasets: list[TokenDataset]) -> None:
    artifacts = [dataset.folder.manifest.tokenizer for dataset in datasets if dataset.folder]
    names = {each.sha256 if each else "": each.name if each else "bytes" for each in artifacts}
    if len(names) > 1:
        raise Error(
            "tokenizer-differs",
            f"The datasets were made with different tokenizers: {' and '.join(names.values())}.",
            hint="Prepare them all with one.",
        )
