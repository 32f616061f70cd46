"""Chat data as samples: sample i is row i, whole, and padded at its end."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from tokenproof.core.arrays import grouped, offsets_from, runs_of
from tokenproof.core.report import Error, Where
from tokenproof.core.wording import count
from tokenproof.datasets.chat import ChatFolder
from tokenproof.datasets.documents import Documents
from tokenproof.layouts.stored import Positions, damaged
from tokenproof.loading.batch import Drawn
from tokenproof.loading.samples import Samples, Stretch
from tokenproof.loading.state import DataIdentity


class ChatSamples(Samples):
    def __init__(self, parts: list[Documents], split: str, seq_len: int) -> None:
        super().__init__(parts, seq_len)
        folders = [part.folder for part in parts if isinstance(part.folder, ChatFolder)]
        counts = [folder.contents.splits[split] for folder in folders]
        self._stored = [part.chats for part in parts if part.chats]
        self._first_rows = offsets_from([stored.row_count for stored in self._stored])
        self._excluded = [frozenset[int]() for _ in parts]
        self._pad_id = folders[0].contents.pad_id
        if not len(self):
            cause = f"The {split} split has no rows."
            raise Error("dataset-too-small", cause, Where(self.name), "Hold out more of the data.")
        # The last token of a row is only ever a target, so it needs no place in x.
        if (longest := max(each.longest_row for each in counts)) > seq_len + 1:
            raise Error(
                "too-long",
                f"The longest row has {count(longest, 'token')}, which does not fit "
                f"seq_len={seq_len}. A row is never cut.",
                Where(self.name),
                f"Pass seq_len={longest}, or prepare the data with a max_length.",
            )
        tokens = sum(each.tokens for each in counts)
        self.identity = DataIdentity(tokens, None, self._digest_from_manifests())

    def __len__(self) -> int:
        return int(self._first_rows[-1])

    def exclude(self, documents: list[Positions]) -> None:
        self._excluded = [frozenset(own.tolist()) for own in documents]

    def draw(self, samples: Positions, boundaries: bool) -> Drawn:
        shape = len(samples), self.seq_len + 1
        ids = np.full(shape, self._pad_id, np.int32)
        is_start, is_trained = np.zeros(shape, bool), np.zeros(shape, bool)
        for owner, places in grouped(self._first_rows.searchsorted(samples, "right") - 1):
            numbers = samples[places] - self._first_rows[owner]
            for first, stop in runs_of(numbers):
                rows = self._rows(owner, int(numbers[first]), int(numbers[stop - 1]) + 1)
                for place, (own, mask, starts) in zip(places[first:stop], rows, strict=True):
                    ids[place, : len(own)], is_trained[place, : len(own)] = own, mask
                    # The padding counts as one more sequence.
                    is_start[place, starts[starts < shape[1]]] = True
        return Drawn(ids, is_start if boundaries else None, is_trained)

    def stretches(self, sample: int) -> Iterator[Stretch]:
        owner = int(self._first_rows.searchsorted(sample, "right")) - 1
        stored, row = self._stored[owner], sample - int(self._first_rows[owner])
        first, stop = stored.row_bounds(row, row + 1).tolist()
        edges = stored.tokens.bounds(first, stop).tolist()
        for document, (start, end) in enumerate(pairwise(edges), first):
            yield Stretch(self.parts[owner], document, start - edges[0], end - edges[0], start)

    def _rows(self, owner: int, first: int, stop: int) -> Iterator[tuple[np.ndarray, ...]]:
        """The ids, the mask and the edges of the sequences of each."""
        stored, excluded = self._stored[owner], self._excluded[owner]
        rows = stored.rows(first, stop)
        if excluded:
            before = int(stored.row_bounds(first, first + 1)[0])
            for sequence, (start, end) in enumerate(pairwise(rows.offsets.tolist()), before):
                rows.mask[start:end] &= sequence not in excluded
        for begin, end in pairwise(rows.row_offsets.tolist()):
            edges = rows.offsets[begin : end + 1]
            if edges[-1] - edges[0] > self.seq_len + 1:
                path = stored.tokens.file_at(0)
                raise damaged(path, "index-mismatch", "A row is longer than the manifest says.")
            tokens = slice(edges[0], edges[-1])
            yield rows.ids[tokens], rows.mask[tokens], edges - edges[0]
