"""The loader's rows as a dataset for transformers' `Trainer`, which shifts labels itself."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from tokenproof.core.extras import require
from tokenproof.layouts.chat_rows import IGNORED
from tokenproof.loading.batch import positions_of
from tokenproof.loading.reading import Turns
from tokenproof.loading.steps import Steps

torch = require("torch", "torch", "The dataset for a trainer")


class TrainerDataset(torch.utils.data.Dataset):  # type: ignore[misc,name-defined]
    """Row i is sample i of the stream, with all its `seq_len + 1` tokens."""

    def __init__(self, steps: Steps) -> None:
        self._steps = steps
        self._last_start = self._last_stride = 0

    def __len__(self) -> int:
        return self._steps.pass_length

    def __getitem__(self, index: int) -> dict[str, Any]:
        return self.__getitems__([index])[0]

    def __getitems__(self, indexes: Sequence[int]) -> list[dict[str, Any]]:
        """A DataLoader asks for a batch at once. Batches that come in turn are read ahead."""
        rows, reader = list(map(self._checked, indexes)), self._steps.reader
        stride, start = rows[0] - self._last_start, rows[0]
        is_in_turn = rows == list(range(start, start + len(rows))) and stride >= len(rows)
        is_in_turn &= stride == self._last_stride
        self._last_start, self._last_stride = start, stride
        turns = Turns(start, len(rows), stride, len(self))
        ids, is_start, is_trained = (
            reader.read(turns) if is_in_turn else reader.take(np.array(rows))
        )
        columns = {"input_ids": ids.astype(np.int64), "labels": ids.astype(np.int64)}
        if is_trained is not None:
            columns["labels"][~is_trained] = IGNORED
        if is_start is not None:
            columns["position_ids"] = positions_of(is_start)[0]
        return [
            {name: torch.from_numpy(values[row]) for name, values in columns.items()}
            for row in range(len(rows))
        ]

    def sources(self, index: int) -> list[dict[str, Any]]:
        """The documents in that row, as `Loader.sources` gives them."""
        row = self._checked(index)
        stretches = self._steps.stretches(np.array([row]))
        return self._steps.entries([(row, stretch) for _, stretch in stretches])

    def _checked(self, index: int) -> int:
        if not -len(self) <= (index := operator.index(index)) < len(self):
            raise IndexError(f"There is no row {index}: the dataset has {len(self)}.")
        return index % len(self)
