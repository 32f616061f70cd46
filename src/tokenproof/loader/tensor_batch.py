"""Batches of tensors, and the forms in which accelerate can share them out among processes."""

from collections.abc import Callable, Mapping
from dataclasses import fields
from typing import Any

import numpy as np

from tokenproof.base.extras import require
from tokenproof.dataset.rows import IGNORED
from tokenproof.loader.batch import Batch

torch = require("torch", "torch", "The DataLoader adapter")


class TensorBatch(Batch):
    """A batch of tensors, with the two methods that training loops and DataLoader look for."""

    @staticmethod
    def of(batch: Batch) -> "TensorBatch":
        return _converted(batch, np.ndarray, torch.from_numpy)

    def to(self, *arguments: Any, **options: Any) -> "TensorBatch":
        return _converted(self, torch.Tensor, lambda tensor: tensor.to(*arguments, **options))

    def pin_memory(self) -> "TensorBatch":
        return _converted(self, torch.Tensor, torch.Tensor.pin_memory)


def _converted(batch: Batch, kind: type, convert: Callable[[Any], Any]) -> TensorBatch:
    values = (getattr(batch, field.name) for field in fields(batch))
    return TensorBatch(*(convert(value) if isinstance(value, kind) else value for value in values))


class RowsToDispatch(dict[str, Any]):
    """The fields that have a row for each sample, as a dict that accelerate can join with others.

    accelerate then calls `to` on the joined rows, which turns them back into a batch.
    """

    @classmethod
    def of(cls, batch: TensorBatch, spare_rows: int) -> "RowsToDispatch":
        """Append `spare_rows` untrained rows, so that the rows divide evenly among processes."""
        rows = cls()
        for name in ("x", "y", "position_ids", "dataset"):
            if (values := getattr(batch, name)) is not None:
                rows[name] = torch.cat([values, values[:1].repeat_interleave(spare_rows, 0)])
        rows["y"][len(batch.y) :] = IGNORED
        return rows

    def to(self, *arguments: Any, **options: Any) -> "DispatchedBatch":
        return DispatchedBatch({k: rows.to(*arguments, **options) for k, rows in self.items()})


@Mapping.register
class DispatchedBatch(TensorBatch):
    """accelerate slices this by rows like a dict, so `cu_seqlens` is computed on demand."""

    def __init__(self, rows: dict[str, Any]) -> None:
        self._rows = rows
        self.x, self.y, self.position_ids = rows["x"], rows["y"], rows.get("position_ids")
        self.dataset = rows["dataset"]

    def __getitem__(self, name: str) -> Any:
        return self._rows[name]

    def __len__(self) -> int:
        return len(self._rows)

    def keys(self) -> Any:
        return self._rows.keys()

    def items(self) -> Any:
        return self._rows.items()

    @property
    def cu_seqlens(self) -> Any:
        if self.position_ids is None:
            return None
        positions = self.position_ids.flatten()
        starts = (positions == 0).nonzero().flatten()
        return torch.cat([starts, starts.new_tensor([len(positions)])]).to(torch.int32)

    @property
    def max_seqlen(self) -> int | None:  # type: ignore[override]
        return None if self.position_ids is None else int(self.position_ids.max()) + 1
