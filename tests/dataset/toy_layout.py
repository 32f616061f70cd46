"""A whole layout: b"TOY1", the number of documents, their ends as uint64, and uint16 ids."""

import numpy as np

from tokenproof.base.storage.paths import head_of
from tokenproof.dataset.layouts.layout import Layout
from tokenproof.dataset.split import Split
from tokenproof.dataset.stored import FileArray, StoredIndex, StoredTokens


class Toy(Layout):
    name = "toy"
    suffixes = (".toy",)

    def recognises(self, path, head):
        return head.startswith(b"TOY1")

    def read_file(self, path, widths):
        documents = int.from_bytes(head_of(path)[4:8], "little")
        ends = StoredIndex(FileArray.of(path, np.dtype("<i8"), 8, documents))
        ids = FileArray.of(path, np.dtype("<u2"), 8 + 8 * documents)
        ids.require_length(ends.array.last(), "its header")
        return Split(self, StoredTokens([ids], ends))
