"""Data with a mask as samples: sample i is row i, whole, and padded at its end."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from tokenproof.base.arrays import offsets_from, runs_of
from tokenproof.base.findings import Error, Where
from tokenproof.base.wording import count
from tokenproof.dataset.split import Split
from tokenproof.dataset.stored import Positions, damaged
from tokenproof.loader.batch import Drawn
from tokenproof.loader.samples import Samples, Stretch


class RowSamples(Samples):
    def __init__(self, split: Split, seq_len: int, untrained: Positions, pad_id: int) -> None:
        super().__init__(split, seq_len, untrained)
        self._pad_id = pad_id
        self._rows = len(split.row_index)
        self._first_rows = offsets_from([len(part.row_index) for part in split.parts])
        self.require_fit()

    def require_fit(self) -> None:
        split, seq_len = self.split, self.seq_len
        if not self._rows:
            cause, hint = f"The {split.name} split has no rows.", "Hold out more of the data."
            raise Error("dataset-too-small", cause, Where(split.dataset), hint)
        # A row's last token is only a target, so a row may have `seq_len + 1` tokens.
        if split.longest_row > seq_len + 1:
            raise Error(
                "too-long",
                f"The longest row has {count(split.longest_row, 'token')}, which does not fit "
                f"seq_len={seq_len}. A row is never cut.",
                Where(split.dataset),
                f"Pass seq_len={split.longest_row}, or prepare the data with a max_length.",
            )

    def __len__(self) -> int:
        return self._rows

    def draw(self, samples: Positions, boundaries: bool) -> Drawn:
        shape = len(samples), self.seq_len + 1
        ids = np.full(shape, self._pad_id, np.int32)
        is_start, is_trained = np.zeros(shape, bool), np.zeros(shape, bool)
        for first, stop in runs_of(samples):
            rows = self._read(int(samples[first]), int(samples[stop - 1]) + 1)
            for place, (own, mask, starts) in enumerate(rows, first):
                ids[place, : len(own)] = own
                is_trained[place, : len(own)] = mask
                # The padding counts as one more sequence.
                is_start[place, starts[starts < shape[1]]] = True
        return Drawn(ids, is_start if boundaries else None, is_trained)

    def stretches(self, sample: int) -> Iterator[Stretch]:
        owner = int(self._first_rows.searchsorted(sample, "right")) - 1
        part, row = self.split.parts[owner], sample - int(self._first_rows[owner])
        first, stop = part.row_bounds(row, row + 1).tolist()
        edges = part.ids.bounds(first, stop).tolist()
        for document, (start, end) in enumerate(pairwise(edges), first):
            yield Stretch(part, document, start - edges[0], end - edges[0], start)

    def _read(self, first: int, stop: int) -> Iterator[tuple[np.ndarray, ...]]:
        """The ids, the mask and the edges of the sequences of each row."""
        rows = self.split.rows(first, stop)
        if len(self.untrained):
            low, high = self.untrained.searchsorted([rows.sources[0], rows.sources[-1] + 1])
            is_kept = ~np.isin(rows.sources, self.untrained[low:high])
            rows.mask[:] &= is_kept.repeat(np.diff(rows.offsets))
        for begin, end in pairwise(rows.row_offsets.tolist()):
            edges = rows.offsets[begin : end + 1]
            if edges[-1] - edges[0] > self.seq_len + 1:
                path = self.split.ids.file_at(0)
                raise damaged(path, "index-mismatch", "A row is longer than the manifest says.")
            tokens = slice(edges[0], edges[-1])
            yield rows.ids[tokens], rows.mask[tokens], edges - edges[0]
