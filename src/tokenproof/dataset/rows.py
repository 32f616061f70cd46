"""Chat data in memory: rows of one or more sequences, with a mask of what is trained."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenproof.base.arrays import offsets_from
from tokenproof.dataset.stored import Positions

# The label of a token that is not trained: the default `ignore_index` of torch's cross entropy.
IGNORED = -100


class Rows(NamedTuple):
    """Sequence i is `ids[offsets[i]:offsets[i + 1]]`, and `row_offsets` counts in sequences."""

    ids: NDArray[Any]
    mask: NDArray[np.bool_]
    offsets: Positions
    row_offsets: Positions
    # For each sequence, the number of its record among those of all inputs.
    sources: Positions

    @classmethod
    def unpacked(
        cls, ids: NDArray[Any], mask: NDArray[np.bool_], offsets: Positions, sources: Positions
    ) -> "Rows":
        return cls(ids, mask, offsets, np.arange(len(offsets), dtype=np.int64), sources)

    @classmethod
    def joined(cls, parts: list["Rows"]) -> "Rows":
        """The sequences of all parts, each as its own row."""
        columns = ((part.ids, part.mask, np.diff(part.offsets), part.sources) for part in parts)
        ids, mask, lengths, sources = map(np.concatenate, zip(*columns, strict=True))
        return cls.unpacked(ids, mask, offsets_from(lengths), sources)

    def part(self, first: int, stop: int) -> "Rows":
        """The sequences from `first` up to `stop`, each as its own row."""
        offsets = self.offsets[first : stop + 1]
        tokens = slice(offsets[0], offsets[-1])
        ids, mask = self.ids[tokens], self.mask[tokens]
        return self.unpacked(ids, mask, offsets - offsets[0], self.sources[first:stop])

    def take(self, sequences: NDArray[np.integer]) -> "Rows":
        """The chosen sequences in the given order, each as its own row."""
        if np.array_equal(sequences, np.arange(len(self.sources))):
            return self.part(0, len(sequences))
        starts, stops = self.offsets[sequences], self.offsets[sequences + 1]
        slices = [slice(0), *map(slice, starts.tolist(), stops.tolist())]
        ids, mask = (np.concatenate([array[each] for each in slices]) for array in self[:2])
        return self.unpacked(ids, mask, offsets_from(stops - starts), self.sources[sequences])

    def columns(self, is_packed: bool) -> dict[str, tuple[NDArray[Any], Positions]]:
        """The columns that trainers take. Each is its flat values and the rows' offsets."""
        ids, offsets = self.ids.astype(np.int32), self.offsets[self.row_offsets]
        columns: dict[str, tuple[NDArray[Any], Positions]] = {
            "input_ids": (ids, offsets),
            "attention_mask": (np.ones(len(ids), np.int8), offsets),
            "labels": (np.where(self.mask, ids, np.int32(IGNORED)), offsets),
        }
        if is_packed:
            columns["seq_lengths"] = np.diff(self.offsets).astype(np.int32), self.row_offsets
        return columns
