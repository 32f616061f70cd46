"""The loader as a dataset for torch's `DataLoader` and torchdata's `StatefulDataLoader`."""

import warnings
from dataclasses import fields
from typing import Any

import numpy as np

from tokenproof.core.arguments import require_integer
from tokenproof.core.extras import require
from tokenproof.core.report import Error
from tokenproof.loading.batch import Batch
from tokenproof.loading.steps import Place, Steps

torch = require("torch", "torch", "The DataLoader adapter")
_MOST_WORKERS = 1024


class TensorBatch(Batch):
    """A batch of tensors, with the two methods that training loops and DataLoader look for."""

    def to(self, *arguments: Any, **options: Any) -> "TensorBatch":
        return _converted(self, torch.Tensor, lambda tensor: tensor.to(*arguments, **options))

    def pin_memory(self) -> "TensorBatch":
        return _converted(self, torch.Tensor, torch.Tensor.pin_memory)


class TorchDataset(torch.utils.data.IterableDataset):  # type: ignore[misc,name-defined]
    """Worker w of n takes every nth step, so the batches arrive just as the loader gives them.

    Workers fetch ahead, so where a loop was left is not known here. Each loop begins the next pass.
    """

    def __init__(self, steps: Steps, place: Place) -> None:
        self._steps = steps
        self._is_resuming = place.position > place.pass_start
        # Workers are new processes in each loop, so the loops are counted in shared memory. A row
        # holds the place of the next loop and of the latest, and whether there has been one.
        self._loops = torch.tensor([[*place, *place, 0]] * _MOST_WORKERS).share_memory_()

    def __iter__(self) -> "_WorkerSteps":
        return _WorkerSteps(self._steps, self._loops)

    def __len__(self) -> int:
        return self._steps.count()

    def __bool__(self) -> bool:
        return True

    @property
    def has_begun(self) -> bool:
        return bool(self._loops[0, 4])

    def set_epoch(self, epoch: int) -> None:
        """Make the next loop that pass, from 0. A restored pass is always finished first."""
        place = self._steps.start_of_pass(require_integer("epoch", epoch, 0))
        if self.has_begun or not self._is_resuming:
            self._loops[:, :4] = torch.tensor([*place, *place])

    def state_after(self, batches: int) -> dict[str, Any]:
        """The loader's state after that many batches of the latest loop, for any settings."""
        batches = require_integer("batches", batches, 0)
        start = Place(*self._loops[0, 2:4].tolist())
        if self._steps.epochs and batches > -(-self._steps.pass_length // self._steps.size):
            message = "state_after() counts the batches of the latest loop, and got more than that."
            warnings.warn(message, stacklevel=2)
        return self._steps.state_at(self._steps.after(start, batches))


class _WorkerSteps:
    """One worker's steps in one loop. StatefulDataLoader saves and restores each of these."""

    def __init__(self, steps: Steps, loops: Any) -> None:
        worker = torch.utils.data.get_worker_info()
        number = worker.id if worker else 0
        self._workers: int = worker.num_workers if worker else 1
        # Each row is written by one worker only, so no lock is needed.
        self._steps, self._own_rows = steps, loops[number :: self._workers]
        start = Place(*self._own_rows[0, :2].tolist())
        self._begin_loop(start)
        self._place = steps.after(start, number)

    def __iter__(self) -> "_WorkerSteps":
        return self

    def __next__(self) -> TensorBatch:
        batch = self._steps.batch_at(self._place, every=self._workers)
        self._place = self._steps.after(self._place, self._workers)
        if batch is None:
            raise StopIteration
        return _converted(batch, np.ndarray, torch.from_numpy)

    def state_dict(self) -> dict[str, Any]:
        state = self._steps.state_at(self._place)
        # Of several workers, none has a position from which the whole stream could go on.
        return state if self._workers == 1 else {"share": state, "of": self._interleaving()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state.get("of") != self._interleaving():
            raise Error(
                "state-mismatch",
                "With several workers, a StatefulDataLoader's state needs the same number of "
                "workers and the same batch_size * world_size.",
                hint="To change them, give the loader dataset.state_after(batches) instead.",
            )
        self._steps, self._place = self._steps.resumed(state.get("share", state))
        # The workers' own positions differ, but they agree on where their pass began.
        self._begin_loop(Place(self._place.pass_start, self._place.pass_start))

    def _begin_loop(self, start: Place) -> None:
        self._own_rows[:] = torch.tensor([*self._steps.next_pass(start), *start, 1])

    def _interleaving(self) -> list[int] | None:
        return [self._workers, self._steps.size] if self._workers > 1 else None


def _converted(batch: Batch, kind: type, convert: Any) -> TensorBatch:
    values = (getattr(batch, field.name) for field in fields(batch))
    return TensorBatch(*(convert(value) if isinstance(value, kind) else value for value in values))
