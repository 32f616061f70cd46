"""Packs sequences into rows, a window of tokens at a time, whatever the chunks and workers."""

from bisect import bisect_left, insort
from collections.abc import Iterator
from itertools import chain

import numpy as np

from tokenproof.base.arrays import offsets_from
from tokenproof.dataset.rows import Rows

# These decide the rows and Parquet's row groups, so they must never change.
_WINDOW_TOKENS, _PACKED_WINDOW_TOKENS, _LEAST_ROWS_IN_WINDOW = 1 << 20, 1 << 22, 256


class Packer:
    """Without `row_length`, each sequence is a row. Memory is bounded by one window."""

    def __init__(self, row_length: int | None) -> None:
        self._row_length = row_length
        self._window = _WINDOW_TOKENS
        if row_length:
            self._window = max(_PACKED_WINDOW_TOKENS, _LEAST_ROWS_IN_WINDOW * row_length)
        self._waiting: list[Rows] = []
        self._tokens = 0

    def add(self, sequences: Rows) -> Iterator[Rows]:
        self._waiting.append(sequences)
        self._tokens += len(sequences.ids)
        while self._tokens >= self._window:
            waiting = Rows.joined(self._waiting)
            taken = int(np.searchsorted(waiting.offsets, self._window))
            self._waiting = [waiting.part(taken, len(waiting.sources))]
            self._tokens = len(self._waiting[0].ids)
            yield self._packed(waiting.part(0, taken))

    def finish(self) -> Iterator[Rows]:
        if self._tokens:
            yield self._packed(Rows.joined(self._waiting))

    def _packed(self, sequences: Rows) -> Rows:
        if self._row_length is None:
            return sequences
        rows = best_fit_decreasing(np.diff(sequences.offsets).tolist(), self._row_length)
        ordered = sequences.take(np.fromiter(chain.from_iterable(rows), np.int64))
        return ordered._replace(row_offsets=offsets_from(list(map(len, rows))))


def best_fit_decreasing(lengths: list[int], capacity: int) -> list[list[int]]:
    """The longest goes first, each into the fullest row that has room for it.

    Rows are then sorted back into input order, or unshuffled training would go from long to short.
    """
    rows: list[list[int]] = []
    rooms: list[tuple[int, int]] = []
    for number in sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True):
        if (place := bisect_left(rooms, (lengths[number], 0))) < len(rooms):
            room, row = rooms.pop(place)
        else:
            room, row = capacity, len(rows)
            rows.append([])
        rows[row].append(number)
        if room > lengths[number]:
            insort(rooms, (room - lengths[number], row))
    return sorted(map(sorted, rows))
