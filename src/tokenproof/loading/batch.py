"""What the loader yields."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenproof.layouts.chat_rows import IGNORED


@dataclass(slots=True)
class Batch:
    """`x` and `y` are int64, (batch_size, seq_len), and `y` is `x` moved on by one token.

    For chat data, `y` is -100 where nothing is trained.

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


class Drawn(NamedTuple):
    """Samples of `seq_len + 1` ids. Without `is_trained`, every token is."""

    ids: NDArray[Any]
    # For each token of x, whether a document or the row begins there.
    is_start: NDArray[np.bool_] | None
    is_trained: NDArray[np.bool_] | None = None


def batch_of(drawn: Drawn) -> Batch:
    rows, is_start, is_trained = drawn
    # Two contiguous copies: callers flatten them, and mask y in place.
    batch = Batch(rows[:, :-1].astype(np.int64), rows[:, 1:].astype(np.int64))
    if is_trained is not None:
        batch.y[~is_trained[:, 1:]] = IGNORED
    if is_start is not None:
        edges = np.append(np.flatnonzero(is_start), is_start.size)
        lengths = np.diff(edges)
        positions = np.arange(is_start.size) - np.repeat(edges[:-1], lengths)
        batch.position_ids = positions.reshape(is_start.shape)
        batch.cu_seqlens = edges.astype(np.int32)
        batch.max_seqlen = int(lengths.max())
    return batch
