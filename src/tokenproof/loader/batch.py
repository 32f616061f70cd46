"""What the loader yields."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenproof.base.extras import require
from tokenproof.dataset.rows import IGNORED


@dataclass(slots=True)
class Batch:
    """`x` and `y` are int64, (batch_size, seq_len), and `y` is `x` moved on by one token.

    `y` is -100 where nothing is trained: on a chat's prompts and padding, and on what is excluded.

    With `boundaries=True`, `position_ids` restart at each document and each row. `cu_seqlens`
    (int32) holds those starts in the flattened `x`, and then its length; `max_seqlen` is the
    longest stretch between two of them. `x, y = batch` works too.
    """

    x: Any
    y: Any
    position_ids: Any = None
    cu_seqlens: Any = None
    max_seqlen: int | None = None
    # The dataset of each row, as an index into `Loader.datasets`.
    dataset: Any = None

    def __iter__(self) -> Iterator[Any]:
        return iter((self.x, self.y))

    def model_inputs(self, device: Any = None) -> dict[str, Any]:
        """Tensors for a model of transformers: `model(**batch.model_inputs()).loss` is right."""
        torch = require("torch", "torch", "model_inputs()")
        on_device = partial(torch.as_tensor, device=device)
        x, y = on_device(self.x), on_device(self.y)
        # A model shifts `labels` itself, which loses the last target. `shift_labels` has them all.
        labels = torch.cat([torch.full_like(y[:, :1], IGNORED), y[:, :-1]], dim=1)
        inputs = {"input_ids": x, "labels": labels, "shift_labels": y, "use_cache": False}
        if self.position_ids is None:
            return inputs
        positions, edges = on_device(self.position_ids), on_device(self.cu_seqlens)
        # Most attention kernels use the positions. FlashAttention needs the edges if there are
        # several rows, and recurrent layers need the number of each token's document.
        return inputs | {
            "position_ids": positions,
            "cu_seq_lens_q": edges,
            "cu_seq_lens_k": edges,
            "max_length_q": self.max_seqlen,
            "max_length_k": self.max_seqlen,
            "seq_idx": ((positions == 0).cumsum(dim=1) - 1).to(torch.int32),
        }


class Drawn(NamedTuple):
    """Samples of `seq_len + 1` ids. If `is_trained` is None, every token is trained."""

    ids: NDArray[Any]
    # For each token, whether a document or the row begins there.
    is_start: NDArray[np.bool_] | None
    is_trained: NDArray[np.bool_] | None = None
    datasets: NDArray[np.int64] | None = None

    def untrained(self) -> "Drawn":
        return self._replace(is_trained=np.zeros(self.ids.shape, bool))

    def part(self, rows: slice | NDArray[np.int64]) -> "Drawn":
        ids, is_start, is_trained, datasets = self
        return Drawn(
            ids[rows],
            None if is_start is None else is_start[rows],
            None if is_trained is None else is_trained[rows],
            None if datasets is None else datasets[rows],
        )


def merged(parts: list[tuple[NDArray[np.int64], Drawn]]) -> Drawn:
    """Interleave parts into one. Each part comes with its rows' ascending indexes in the result."""
    if len(parts) == 1:
        return parts[0][1]
    shape = sum(len(rows) for rows, _ in parts), parts[0][1].ids.shape[1]
    whole = Drawn(
        np.empty(shape, np.result_type(*{part.ids.dtype for _, part in parts})),
        None if parts[0][1].is_start is None else np.empty(shape, bool),
        None if all(part.is_trained is None for _, part in parts) else np.ones(shape, bool),
        None if parts[0][1].datasets is None else np.empty(shape[0], np.int64),
    )
    for rows, part in parts:
        for target, values in zip(whole, part, strict=True):
            if target is not None and values is not None:
                target[rows] = values
    return whole


def batch_of(drawn: Drawn) -> Batch:
    rows, is_start, is_trained, datasets = drawn
    # Two contiguous copies: callers flatten them, and mask y in place.
    batch = Batch(rows[:, :-1].astype(np.int64), rows[:, 1:].astype(np.int64), dataset=datasets)
    if is_trained is not None:
        batch.y[~is_trained[:, 1:]] = IGNORED
    if is_start is not None:
        batch.position_ids, edges, lengths = positions_of(is_start[:, :-1])
        batch.cu_seqlens, batch.max_seqlen = edges.astype(np.int32), int(lengths.max())
    return batch


def positions_of(is_start: NDArray[np.bool_]) -> tuple[NDArray[np.int64], ...]:
    """Each token's position in its document, and the documents' flattened edges and lengths."""
    edges = np.concatenate([is_start.ravel().nonzero()[0], [is_start.size]])
    lengths = edges[1:] - edges[:-1]
    positions = edges[:-1].repeat(lengths)
    np.subtract(_counting_to(is_start.size), positions, out=positions)
    return positions.reshape(is_start.shape), edges, lengths


_counting_to = lru_cache(maxsize=2)(np.arange)
