"""The loader as a dataset for torch's `DataLoader` and torchdata's `StatefulDataLoader`."""

from dataclasses import fields
from typing import Any

import numpy as np

from tokenproof.core.arguments import require_integer
from tokenproof.core.extras import require
from tokenproof.core.report import Error
from tokenproof.loading.batch import Batch
from tokenproof.loading.steps import Steps

torch = require("torch", "torch", "The DataLoader adapter")


class TensorBatch(Batch):
    """A batch of tensors, with the two methods that training loops and DataLoader look for."""

    def to(self, *arguments: Any, **options: Any) -> "TensorBatch":
        return _converted(self, torch.Tensor, lambda tensor: tensor.to(*arguments, **options))

    def pin_memory(self) -> "TensorBatch":
        return _converted(self, torch.Tensor, torch.Tensor.pin_memory)


class TorchDataset(torch.utils.data.IterableDataset):  # type: ignore[misc,name-defined]
    """Worker w of n takes every nth step, so the batches arrive just as the loader gives them."""

    def __init__(self, steps: Steps, position: int) -> None:
        self._steps, self._position = steps, position

    def __iter__(self) -> "_Share":
        return _Share(self._steps, self._position)

    def state_after(self, batches: int) -> dict[str, Any]:
        """The loader's state once that many batches are used. It resumes under any settings."""
        batches = require_integer("batches", batches, 0)
        return self._steps.state_at(self._steps.after(self._position, batches))


class _Share:
    """One worker's steps. StatefulDataLoader saves and restores each of these."""

    def __init__(self, steps: Steps, position: int) -> None:
        worker = torch.utils.data.get_worker_info()
        self._steps = steps
        self._workers = worker.num_workers if worker else 1
        self._position = steps.after(position, worker.id if worker else 0)

    def __iter__(self) -> "_Share":
        return self

    def __next__(self) -> TensorBatch:
        batch = self._steps.batch_at(self._position)
        self._position = self._steps.after(self._position, self._workers)
        if batch is None:
            raise StopIteration
        return _converted(batch, np.ndarray, torch.from_numpy)

    def state_dict(self) -> dict[str, Any]:
        state = self._steps.state_at(self._position)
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
        self._steps, self._position = self._steps.resumed(state.get("share", state))

    def _interleaving(self) -> list[int] | None:
        return [self._workers, self._steps.size] if self._workers > 1 else None


def _converted(batch: Batch, kind: type, convert: Any) -> TensorBatch:
    values = (getattr(batch, field.name) for field in fields(batch))
    return TensorBatch(*(convert(value) if isinstance(value, kind) else value for value in values))
