"""Chat data as samples: sample i is row i, whole, and padded at its end."""

import numpy as np

from tokenproof.core.report import Error, Where
from tokenproof.core.wording import count
from tokenproof.datasets.chat import ChatFolder
from tokenproof.layouts.stored import Positions, damaged
from tokenproof.loading.batch import Drawn
from tokenproof.loading.state import DataIdentity


class ChatSamples:
    def __init__(self, folder: ChatFolder, split: str, seq_len: int) -> None:
        self.name = str(folder.path)
        self._stored, self._seq_len = folder.split(split), seq_len
        self._pad_id = folder.contents.pad_id
        counts, digest = folder.contents.splits[split], folder.split_digest(split)
        if not counts.rows:
            cause = f"The {split} split has no rows."
            raise Error("dataset-too-small", cause, Where(self.name), "Hold out more of the data.")
        # The last token of a row is only ever a target, so it needs no place in x.
        if counts.longest_row > seq_len + 1:
            raise Error(
                "too-long",
                f"The longest row has {count(counts.longest_row, 'token')}, which does not fit "
                f"seq_len={seq_len}. A row is never cut.",
                Where(self.name),
                f"Pass seq_len={counts.longest_row}, or prepare the data with a max_length.",
            )
        self.identity = DataIdentity(counts.tokens, digest[:32], digest)

    def __len__(self) -> int:
        return self._stored.row_count

    def as_in_0_2(self) -> "ChatSamples":
        return self

    def draw(self, samples: Positions, boundaries: bool) -> Drawn:
        shape = len(samples), self._seq_len + 1
        ids = np.full(shape, self._pad_id, np.int64)
        is_start, is_trained = np.zeros(shape, bool), np.zeros(shape, bool)
        for place, number in enumerate(samples.tolist()):
            row = self._stored.rows(number, number + 1)
            if (length := len(row.ids)) > shape[1]:
                path = self._stored.tokens.file_at(0)
                raise damaged(path, "index-mismatch", "A row is longer than the manifest says.")
            ids[place, :length], is_trained[place, :length] = row.ids, row.mask
            # The padding counts as one more sequence.
            is_start[place, row.offsets[row.offsets < shape[1]]] = True
        return Drawn(ids, is_start[:, :-1] if boundaries else None, is_trained)
