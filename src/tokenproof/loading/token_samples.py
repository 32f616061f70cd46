"""Token files as samples: sample i is tokens i * seq_len to (i + 1) * seq_len, inclusive."""

from bisect import bisect_right
from collections.abc import Iterator
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from tokenproof.core.arrays import grouped, runs_of
from tokenproof.core.report import Damaged, Error, Where
from tokenproof.core.wording import count
from tokenproof.datasets.delimiters import Delimiter
from tokenproof.datasets.documents import Documents, delimiter_of
from tokenproof.datasets.tokens import TokenDataset
from tokenproof.layouts.stored import Positions, joined
from tokenproof.loading.batch import Drawn
from tokenproof.loading.samples import Samples, Stretch
from tokenproof.loading.state import DataIdentity
from tokenproof.storage.paths import overlapped

_WINDOWS, _WINDOW_TOKENS = 256, 16_384


def rows_at(ids: NDArray[Any], starts: Positions, length: int) -> NDArray[Any]:
    """One gather from a view of every window, which `sliding_window_view` is slow to make."""
    shape, strides = (len(ids) - length + 1, length), (ids.itemsize, ids.itemsize)
    windows: NDArray[Any] = np.ndarray(shape, ids.dtype, ids, 0, strides)
    return windows[starts]


class TokenSamples(Samples):
    def __init__(self, parts: list[Documents], split: str, seq_len: int) -> None:
        super().__init__(parts, seq_len)
        self._wanted_split = split
        self._stored = stored = joined([part.tokens for part in parts])
        self._part_starts = list(accumulate((len(part.tokens) for part in parts), initial=0))
        self._delimiter: Delimiter | None = None
        # The first token of each excluded document, and the one after its last.
        self._excluded: tuple[Positions, Positions] | None = None
        if len(stored) <= seq_len:
            raise Error(
                "dataset-too-small",
                f"The {parts[0].split} split has {count(len(stored), 'token')}, but one sample "
                f"needs {seq_len + 1:,}.",
                Where(self.name),
                "Pass a smaller seq_len, or prepare more text.",
            )
        digest = self._digest_from_manifests()
        self.identity = DataIdentity(len(stored), None if digest else self._fingerprint, digest)

    def __len__(self) -> int:
        return (len(self._stored) - 1) // self.seq_len

    def is_same(self, saved: DataIdentity) -> bool:
        if saved.sha256 and self.identity.sha256:
            return super().is_same(saved)
        return saved.tokens == len(self._stored) and saved.fingerprint == self._fingerprint

    def as_in_0_2(self) -> Samples:
        dataset, split = self.parts[0].dataset, self._wanted_split
        if len(self.parts) > 1 or not isinstance(dataset, TokenDataset) or self._excluded:
            return self
        eot = self._delimiter.id if self._delimiter else None
        old = TokenSamples([Documents(dataset.as_in_0_2(split), split, eot)], split, self.seq_len)
        if self._delimiter:
            old.require_boundaries()
        return old

    def require_boundaries(self) -> None:
        """An index is believed before a delimiter, which text can sometimes produce."""
        if all(part.tokens.ends is None for part in self.parts):
            self._delimiter = delimiter_of(self._stored, self.parts[0].eot, self.name)
        else:
            self._stored = joined([part.indexed for part in self.parts])

    def exclude(self, documents: list[Positions]) -> None:
        starts, stops = [], []
        for part, first, own in zip(self.parts, self._part_starts, documents, strict=False):
            if len(own) and (ends := part.indexed.ends) is not None:
                starts.append(first + np.where(own, ends.at(np.maximum(own - 1, 0)), 0))
                stops.append(first + ends.at(own))
        self._excluded = (np.concatenate(starts), np.concatenate(stops)) if starts else None

    def draw(self, samples: Positions, boundaries: bool) -> Drawn:
        starts = samples * self.seq_len
        rows = self._fetched(samples) if self.is_remote else self._gathered(starts)
        is_start = self._document_starts(starts, rows) if boundaries else None
        return Drawn(rows, is_start, self._trained(starts))

    def stretches(self, sample: int) -> Iterator[Stretch]:
        start, stop = sample * self.seq_len, (sample + 1) * self.seq_len + 1
        for number in range(bisect_right(self._part_starts, start) - 1, len(self.parts)):
            part, before = self.parts[number], self._part_starts[number]
            own_start, own_stop = max(0, start - before), min(len(part.tokens), stop - before)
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
            rows[first:stop, :-1], rows[first:stop, -1] = (
                ids[:-1].reshape(-1, length),
                ids[length::length],
            )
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
            # A damaged entry misleads the search only into stopping right beside it.
            ends = stored.ends.at(np.concatenate([documents, last, np.maximum(first - 1, 0)]))
            places = ends[: len(row)] - starts[row]
            is_outside = ends.min() < 0 or ends.max() > len(stored)
            if is_outside or (len(places) and not 0 < places.min() <= places.max() <= length):
                raise self._damaged_index()
            is_start[row, places] = True
        return is_start

    def _damaged_index(self) -> Damaged:
        cause, hint = "The index of documents is damaged.", "Copy or make the dataset again."
        return Damaged("index-mismatch", cause, Where(self.name), hint)

    @cached_property
    def _fingerprint(self) -> str:
        """All ids of a small dataset, and evenly spread windows of a large one."""
        stored, digest = self._stored, xxhash.xxh3_128()
        stride = max(_WINDOW_TOKENS, len(stored) // _WINDOWS)
        for ids in overlapped(
            lambda start: stored.read(start, start + _WINDOW_TOKENS, exact=True),
            (*range(0, len(stored), stride), max(0, len(stored) - _WINDOW_TOKENS)),
            (file.path for file in stored.files),
        ):
            digest.update(ids.astype("<u4").data)
        return digest.hexdigest()
