"""What the loader yields."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray


@dataclass(slots=True)
class Batch:
    """`x` and `y` are int64, (batch_size, seq_len), and `y` is `x` moved on by one token.

    With `boundaries=True`, `position_ids` restart at each document and each row. `cu_seqlens`
    (int32) holds those starts in the flattened `x`, and then its length; `max_seqlen` is the
    longest stretch between two of them. `x, y = batch` works too.
    """

    x: Any
    y: Any
    position_ids: Any = None
    cu_seqlens: Any = None
    max_seqlen: int | None = None

    def __iter__(self) -> Iterator[Any]:
        return iter((self.x, self.y))


def batch_of(rows: NDArray[Any], is_start: NDArray[np.bool_] | None) -> Batch:
    # Two contiguous copies: callers flatten them, and mask y in place.
    batch = Batch(rows[:, :-1].astype(np.int64), rows[:, 1:].astype(np.int64))
    if is_start is not None:
        edges = np.append(np.flatnonzero(is_start), is_start.size)
        lengths = np.diff(edges)
        positions = np.arange(is_start.size) - np.repeat(edges[:-1], lengths)
        batch.position_ids = positions.reshape(is_start.shape)
        batch.cu_seqlens = edges.astype(np.int32)
        batch.max_seqlen = int(lengths.max())
    return batch
