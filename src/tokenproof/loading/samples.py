"""One dataset as samples: sample i is tokens i * seq_len to (i + 1) * seq_len, inclusive."""

from bisect import bisect_right
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from tokenproof.core.report import Damaged, Error, Where
from tokenproof.core.wording import count
from tokenproof.datasets.delimiters import Delimiter, evident_delimiter
from tokenproof.datasets.tokens import TokenDataset
from tokenproof.layouts.stored import Positions
from tokenproof.loading.batch import Drawn
from tokenproof.loading.state import DataIdentity
from tokenproof.storage.paths import local_path

_WINDOWS, _WINDOW_TOKENS = 256, 16_384


def rows_at(ids: NDArray[Any], starts: Positions, length: int) -> NDArray[Any]:
    """One gather from a view of every window, which `sliding_window_view` is slow to make."""
    shape, strides = (len(ids) - length + 1, length), (ids.itemsize, ids.itemsize)
    windows: NDArray[Any] = np.ndarray(shape, ids.dtype, ids, 0, strides)
    return windows[starts]


class Samples:
    """Several files count as one run of tokens. Pickling this copies none of them."""

    def __init__(self, dataset: TokenDataset, split: str, seq_len: int) -> None:
        self._dataset, self._wanted_split = dataset, split
        split = dataset.split_name(split)
        self.name = str(dataset.path)
        self._stored = stored = dataset.open(split)
        self._seq_len = seq_len
        self._delimiter: Delimiter | None = None
        if len(stored) <= seq_len:
            raise Error(
                "dataset-too-small",
                f"The {split} split has {count(len(stored), 'token')}, but one sample "
                f"needs {seq_len + 1:,}.",
                Where(self.name),
                "Pass a smaller seq_len, or prepare more text.",
            )
        folder = dataset.folder
        self.identity = DataIdentity(
            len(stored), self._fingerprint(), folder.split_digest(split) if folder else None
        )

    def as_in_0_2(self) -> "Samples":
        """The same dataset as release 0.2 read it, for going on from a state that it saved."""
        old = Samples(
            self._dataset.as_in_0_2(self._wanted_split), self._wanted_split, self._seq_len
        )
        if self._delimiter:
            old.require_boundaries(self._delimiter.id)
        return old

    def __len__(self) -> int:
        return (len(self._stored) - 1) // self._seq_len

    def draw(self, samples: Positions, boundaries: bool) -> Drawn:
        rows = self._rows(samples)
        return Drawn(rows, self._document_starts(samples, rows) if boundaries else None)

    def _rows(self, samples: Positions) -> NDArray[Any]:
        stored, length = self._stored, self._seq_len
        if len(stored.files) == 1 and local_path(stored.files[0].path):
            return rows_at(stored.files[0].values, samples * length, length + 1)
        rows = np.empty((len(samples), length + 1), stored.dtype)
        mapped: dict[int, NDArray[Any]] = {}
        for row, start in enumerate((samples * length).tolist()):
            owner = bisect_right(stored.starts, start) - 1
            if owner not in mapped:
                mapped[owner] = stored.files[owner].values
            first = start - stored.starts[owner]
            ids = mapped[owner][first : first + length + 1]
            rows[row] = ids if len(ids) > length else stored.read(start, start + length + 1)
        return rows

    def require_boundaries(self, eot: int | None) -> None:
        """An index is believed before a delimiter, which text can sometimes produce."""
        if self._stored.ends is not None:
            return
        token = evident_delimiter(self._stored) if eot is None else eot
        if token is None:
            message = "No index or evident delimiter says where documents begin."
            raise Error("delimiter-unknown", message, Where(self.name), "Pass eot= with its id.")
        self._delimiter = Delimiter.placed(token, self._stored)

    def _document_starts(self, samples: Positions, rows: NDArray[Any]) -> NDArray[np.bool_]:
        stored, length = self._stored, self._seq_len
        is_start = np.zeros((len(samples), length), bool)
        is_start[:, 0] = True
        if self._delimiter:
            marks = rows[:, 1:-1] if self._delimiter.comes_first else rows[:, :-2]
            is_start[:, 1:] = marks == self._delimiter.id
        elif stored.ends is not None:
            starts = samples * length
            edges = stored.documents_at(np.concatenate([starts, starts + length - 1]))
            first, last = edges.reshape(2, -1)
            counts = last - first
            if counts.min() < 0 or not self._is_index_sound_at(edges):
                raise self._damaged_index()
            row = np.arange(len(samples)).repeat(counts)
            documents = np.arange(len(row)) + (last - counts.cumsum())[row]
            places = stored.ends.at(documents) - starts[row]
            if len(places) and not 0 < places.min() <= places.max() < length:
                raise self._damaged_index()
            is_start[row, places] = True
        return is_start

    def _is_index_sound_at(self, documents: Positions) -> bool:
        """A damaged entry misleads the search only into stopping right beside it."""
        ends = self._stored.ends
        if ends is None or documents.max() >= len(ends):
            return False
        around = ends.at(np.concatenate([documents, np.maximum(documents - 1, 0)]))
        return bool(around.min() >= 0 and around.max() <= len(self._stored))

    def _damaged_index(self) -> Damaged:
        cause, hint = "The index of documents is damaged.", "Copy or make the dataset again."
        return Damaged("index-mismatch", cause, Where(self.name), hint)

    def _fingerprint(self) -> str:
        """All ids of a small dataset, and evenly spread windows of a large one."""
        stored, digest = self._stored, xxhash.xxh3_128()
        stride = max(_WINDOW_TOKENS, len(stored) // _WINDOWS)
        for start in (*range(0, len(stored), stride), max(0, len(stored) - _WINDOW_TOKENS)):
            digest.update(stored.read(start, start + _WINDOW_TOKENS).astype("<u4").data)
        return digest.hexdigest()
