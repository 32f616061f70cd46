"""What a batch means: where its sequences lie, and which next token each position must predict."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenproof.dataset.id_columns import MASK_NAME, read_rows
from tokenproof.dataset.memory import rows_in
from tokenproof.dataset.rows import IGNORED
from tokenproof.dataset.tables.columns import records_of_rows

_BOUNDARIES = ("attention_mask", "position_ids", "seq_idx", "seq_lengths")
_READ = ("input_ids", "labels", "shift_labels", *_BOUNDARIES)


class SpecialIds(NamedTuple):
    pad: int | None
    start: int | None
    ends: frozenset[int]


class BatchRow(NamedTuple):
    """One row of a batch. Each array has an entry for each position."""

    ids: NDArray[np.int64]
    # The number of the token's sequence in this row, from 1. Padding has 0.
    numbers: NDArray[np.int64]
    # As transformers has them: the id itself where it is trained, or else IGNORED.
    labels: NDArray[np.int64]

    def sequences(self) -> Iterator[NDArray[np.intp]]:
        """The positions of each sequence."""
        real = np.flatnonzero(self.numbers)
        edges = np.flatnonzero(np.diff(self.numbers[real])) + 1
        return (places for places in np.split(real, edges) if len(places))

    def cut(self, length: int) -> "BatchRow":
        return BatchRow(self.ids[:length], self.numbers[:length], self.labels[:length])

    def targets(self, special: SpecialIds, shift: int = 1) -> NDArray[np.int64]:
        """The id that each position must predict, or IGNORED. Any `shift` but 1 is a fault."""
        beyond = np.full(shift, IGNORED)
        targets = np.concatenate([self.labels, beyond])[shift:]
        numbers = np.concatenate([self.numbers, beyond])[shift:]
        # Pretraining may keep documents apart, and still predict each one's first token.
        is_delimiter = np.isin(self.ids, list(special.ends)) | (targets == special.start)
        is_linked = (numbers == self.numbers) | (is_delimiter & (numbers > 0))
        return np.where(is_linked & (self.numbers > 0), targets, IGNORED)


def read_batch(batch: Mapping[str, Any], special: SpecialIds) -> list[BatchRow]:
    """`batch` may also be one row of a dataset."""
    fields = {name: value for name, value in batch.items() if _is_read(name)}
    if has_shifted_labels(fields):
        fields["shift_labels"] = fields.pop("labels")
    if getattr(fields.get("position_ids"), "ndim", 0) == 3:  # Of a model for pictures and text.
        fields["position_ids"] = fields["position_ids"][0]
    return [_row_of(each, special) for each in rows_in(fields)]


def unread_fields(batch: Mapping[str, Any]) -> list[str]:
    """The tensors that may change the objective, but that the reference does not know."""
    tensors = {name: value for name, value in batch.items() if getattr(value, "ndim", 0)}
    return [name for name, value in tensors.items() if not _is_read(name) and value.any()]


def has_shifted_labels(batch: Mapping[str, Any]) -> bool:
    """Whether `labels` hold the next ids, for a loss that does not shift them itself."""
    ids, labels = batch["input_ids"], batch.get("labels")
    if "shift_labels" in batch or getattr(labels, "shape", None) != getattr(ids, "shape", 0):
        return False
    assert labels is not None
    is_trained = labels != IGNORED
    is_next = (labels[..., :-1] == ids[..., 1:])[is_trained[..., :-1]]
    return bool(is_next.sum() > max((labels == ids).sum(), is_trained.sum() / 2))


def _is_read(name: str) -> bool:
    return name in _READ or name.startswith("cu_seq") or bool(MASK_NAME.fullmatch(name))


def _row_of(fields: dict[str, Any], special: SpecialIds) -> BatchRow:
    ids = np.asarray(fields["input_ids"], np.int64)
    labels = np.array(fields.get("labels", ids), np.int64)
    if labels.shape != ids.shape:  # A classifier's label.
        labels = np.full_like(ids, IGNORED)
    for name in filter(MASK_NAME.fullmatch, fields):
        if np.shape(fields[name]) == ids.shape:
            labels[np.asarray(fields[name]) == 0] = IGNORED

    # With positions in place of the ids, the reader of tables says where each sequence lies.
    boundaries = {name: fields[name] for name in _BOUNDARIES if name in fields}
    [records] = records_of_rows([boundaries | {"input_ids": np.arange(len(ids))}])
    read = read_rows(Path("<batch>"), records, 0).rows
    lengths = np.diff(read.offsets)
    numbers = np.zeros_like(ids)
    numbers[read.ids] = np.arange(1, len(lengths) + 1).repeat(lengths)
    numbers[: _left_padding(ids, labels, special)] = 0
    return BatchRow(ids, numbers, labels)


def _left_padding(ids: NDArray[np.int64], labels: NDArray[np.int64], special: SpecialIds) -> int:
    """Untrained pad tokens that open a row are padding, even if no attention mask says so."""
    length = int(((ids != special.pad) | (labels != IGNORED)).argmax())
    if special.pad == special.start:
        length -= 1
    return length if length > 1 else 0
