"""Token files as samples: sample i is tokens i * seq_len to (i + 1) * seq_len, inclusive."""

from bisect import bisect_right
from collections.abc import Iterator
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenproof.base.arrays import grouped, runs_of
from tokenproof.base.findings import Damaged, Error, Where
from tokenproof.base.wording import count
from tokenproof.dataset.delimiters import Delimiter
from tokenproof.dataset.split import Split
from tokenproof.dataset.stored import Positions
from tokenproof.loader.batch import Drawn
from tokenproof.loader.samples import Samples, Stretch


def rows_at(ids: NDArray[Any], starts: Positions, length: int) -> NDArray[Any]:
    """The `length` ids from each start. `sliding_window_view` would be slow to create."""
    shape, strides = (len(ids) - length + 1, length), (ids.itemsize, ids.itemsize)
    windows: NDArray[Any] = np.ndarray(shape, ids.dtype, ids, 0, strides)
    return windows[starts]


class TokenSamples(Samples):
    def __init__(self, split: Split, seq_len: int, untrained: Positions) -> None:
        super().__init__(split, seq_len, untrained)
        self._stored = split.ids
        self._part_starts = list(accumulate((len(part.ids) for part in split.parts), initial=0))
        self._delimiter: Delimiter | None = None
        self.require_fit()
        # The first token of each excluded document, and the one after its last.
        self._excluded: tuple[Positions, Positions] | None = None
        if len(untrained):
            starts, lengths = split.indexed.spans(untrained)
            self._excluded = starts, starts + lengths

    def __len__(self) -> int:
        return (len(self._stored) - 1) // self.seq_len

    def require_fit(self) -> None:
        split = self.split
        if len(split.ids) <= self.seq_len:
            raise Error(
                "dataset-too-small",
                f"The {split.name} split has {count(len(split.ids), 'token')}, but one sample "
                f"needs {self.seq_len + 1:,}.",
                Where(split.dataset),
                "Pass a smaller seq_len, or prepare more text.",
            )

    def require_boundaries(self) -> None:
        """Prefer an index to the delimiter, since ordinary text can sometimes encode to that id."""
        if all(part.ids.ends is None for part in self.split.parts):
            self._delimiter = self.split.require_delimiter()
        else:
            self._stored = self.split.indexed

    def draw(self, samples: Positions, boundaries: bool) -> Drawn:
        starts = samples * self.seq_len
        rows = self._fetched(samples) if self.is_remote else self._gathered(starts)
        is_start = self._document_starts(starts, rows) if boundaries else None
        return Drawn(rows, is_start, self._trained(starts))

    def stretches(self, sample: int) -> Iterator[Stretch]:
        start, stop = sample * self.seq_len, (sample + 1) * self.seq_len + 1
        for number in range(bisect_right(self._part_starts, start) - 1, len(self.split.parts)):
            part, before = self.split.parts[number], self._part_starts[number]
            own_start, own_stop = max(0, start - before), min(len(part.ids), stop - before)
            if own_start >= own_stop:
                continue
            first, last = part.indexed.documents_at(np.array([own_start, own_stop - 1])).tolist()
            edges = part.indexed.bounds(first, last + 1).clip(own_start, own_stop).tolist()
            for document, (begin, end) in enumerate(pairwise(edges), first):
                if begin < end:
                    shift = before - start
                    yield Stretch(part, document, begin + shift, end + shift, begin)

    def _gathered(self, starts: Positions) -> NDArray[Any]:
        stored, width = self._stored, self.seq_len + 1
        if len(stored.files) == 1:
            return rows_at(stored.files[0].values, starts, width)
        rows, firsts = np.empty((len(starts), width), stored.dtype), np.array(stored.starts)
        owners = firsts.searchsorted(starts, "right") - 1
        inner = starts - firsts[owners]
        owners[starts + width > firsts[owners + 1]] = -1  # These run on into the next file.
        for owner, ours in grouped(owners):
            if owner < 0:
                rows[ours] = [stored.read(start, start + width) for start in starts[ours].tolist()]
            else:
                rows[ours] = rows_at(stored.files[owner].values, inner[ours], width)
        return rows

    def _fetched(self, samples: Positions) -> NDArray[Any]:
        length = self.seq_len
        rows = np.empty((len(samples), length + 1), self._stored.dtype)
        for first, stop in runs_of(samples):
            start, tokens = int(samples[first]) * length, (stop - first) * length
            ids = self._stored.read(start, start + tokens + 1, exact=True)
            rows[first:stop, :-1] = ids[:-1].reshape(-1, length)
            rows[first:stop, -1] = ids[length::length]
        return rows

    def _trained(self, starts: Positions) -> NDArray[np.bool_] | None:
        if self._excluded is None:
            return None
        (begins, ends), width = self._excluded, self.seq_len + 1
        firsts, stops = ends.searchsorted(starts, "right"), begins.searchsorted(starts + width)
        is_trained = np.ones((len(starts), width), bool)
        for row in np.flatnonzero(firsts < stops).tolist():
            for n in range(firsts[row], stops[row]):
                is_trained[row, max(0, begins[n] - starts[row]) : ends[n] - starts[row]] = False
        return is_trained

    def _document_starts(self, starts: Positions, rows: NDArray[Any]) -> NDArray[np.bool_]:
        stored, length = self._stored, self.seq_len
        is_start = np.zeros(rows.shape, bool)
        is_start[:, 0] = True
        if self._delimiter:
            marks = rows[:, 1:] if self._delimiter.comes_first else rows[:, :-1]
            is_start[:, 1:] = marks == self._delimiter.id
        elif stored.ends is not None:
            edges = stored.documents_at(np.concatenate([starts, starts + length]))
            first, last = edges.reshape(2, -1)
            counts = last - first
            if counts.min() < 0 or edges.max() >= len(stored.ends):
                raise self._damaged_index()
            row = np.arange(len(starts)).repeat(counts)
            documents = np.arange(len(row)) + (last - counts.cumsum())[row]
            # A damaged entry makes the search stop next to it, so the neighbours are checked too.
            ends = stored.ends.at(np.concatenate([documents, last, np.maximum(first - 1, 0)]))
            places = ends[: len(row)] - starts[row]
            is_outside = ends.min() < 0 or ends.max() > len(stored)
            if is_outside or (len(places) and not 0 < places.min() <= places.max() <= length):
                raise self._damaged_index()
            is_start[row, places] = True
        return is_start

    def _damaged_index(self) -> Damaged:
        cause, hint = "The index of documents is damaged.", "Copy or make the dataset again."
        return Damaged("index-mismatch", cause, Where(self.split.dataset), hint)
