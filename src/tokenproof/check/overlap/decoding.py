"""Decodes ids to text, exactly enough to find its words. A special token becomes a space.

The tokenizer decodes a few million tokens a second, and a table of each token's bytes a hundred
times as many. So the table is used wherever both give the same words for a sample.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby, pairwise
from typing import NamedTuple

import numpy as np

from tokenproof.base.arrays import offsets_from
from tokenproof.base.findings import Error
from tokenproof.check.overlap import kernels, reference
from tokenproof.check.overlap.kernels import Array
from tokenproof.check.overlap.words import END, as_strings, joined, split_words
from tokenproof.dataset.fit import unfit_tokenizer
from tokenproof.dataset.split import Split
from tokenproof.dataset.stored import Positions, StoredTokens, id_out_of_range
from tokenproof.tokenizer.spelling import token_bytes
from tokenproof.tokenizer.tokenizer import Tokenizer

WINDOW_TOKENS = 1 << 18
# The windows of a long document share this many tokens, so each run lies inside one of them.
SHARED_TOKENS = 1 << 14
_SAMPLE_TOKENS = 512


class Window(NamedTuple):
    """The texts of the documents from `first` on. A cut at either edge may split a word."""

    texts: str
    first: int
    is_cut_at_start: bool
    is_cut_at_end: bool


class _ByteTable(NamedTuple):
    offsets: Array
    spellings: Array
    lengths: Array

    def texts(self, ids: Array, ends: Positions) -> str:
        ids = ids.astype(np.uint32)
        out = np.empty(int(self.lengths[ids].sum()) + len(ends), np.uint8)
        kernels.spell(ids, ends, self.offsets, self.spellings, out)
        return str(out.data, "utf-8", "replace")


@dataclass(frozen=True)
class Decoder:
    tokenizer: Tokenizer
    table: _ByteTable | None

    @classmethod
    def of(cls, split: Split) -> "Decoder":
        """With the wrong tokenizer nothing would be found, so a doubt about it is an error."""
        tokenizer = split.tokenizer.require(split.dataset)
        if not split.tokenizer.is_recorded and (unfit := unfit_tokenizer(split.ids, tokenizer)):
            raise Error("tokenizer-differs", unfit[0].message, unfit[0].where, unfit[0].hint)
        if (spelt := token_bytes(tokenizer)) is None:
            return cls(tokenizer, None)
        for number in tokenizer.special_ids:
            spelt[number] = b" "
        lengths = np.array(list(map(len, spelt)), np.int32)
        spellings = np.frombuffer(b"".join(spelt).replace(END.encode(), b" "), np.uint8).copy()
        return cls(tokenizer, _ByteTable(offsets_from(lengths), spellings, lengths))

    def windows(self, stored: StoredTokens, documents: range) -> Iterator[Window]:
        bounds = stored.bounds(documents.start, documents.stop)
        start, end = int(bounds[0]), int(bounds[-1])
        while True:
            stop = end if end - start <= 2 * WINDOW_TOKENS else start + WINDOW_TOKENS
            first, last = np.searchsorted(bounds[1:-1], [start, stop], "right").tolist()
            ends = np.append(bounds[first + 1 : last + 1], stop) - start
            texts = self._texts(self._read(stored, start, stop), ends)
            stored.release(start, stop)
            yield Window(texts, documents.start + first, bool(start > bounds[0]), stop < end)
            if stop == end:
                return
            start = stop - SHARED_TOKENS

    def whole(self, stored: StoredTokens, documents: range) -> str:
        bounds = stored.bounds(documents.start, documents.stop)
        return self._texts(self._read(stored, *bounds[[0, -1]].tolist()), bounds[1:] - bounds[0])

    def _texts(self, ids: Array, ends: Positions) -> str:
        # Sample the longest document, since a short one could agree by chance.
        starts = np.append(0, ends[:-1])
        longest = int((ends - starts).argmax())
        sample = ids[starts[longest] : ends[longest]][:_SAMPLE_TOKENS]
        if self.table and self._agrees(self.table, sample):
            return self.table.texts(ids, ends)
        return joined([self._plain(ids[slice(*pair)].tolist()) for pair in pairwise([0, *ends])])

    def _plain(self, ids: list[int]) -> str:
        runs = groupby(ids, self.tokenizer.special_ids.__contains__)
        return " ".join(self.tokenizer.decode(list(run)) for special, run in runs if not special)

    def _agrees(self, table: _ByteTable, ids: Array) -> bool:
        fast = as_strings(split_words(table.texts(ids, np.array([len(ids)]))))
        return fast == reference.words_of(self._plain(ids.tolist()))

    def _read(self, stored: StoredTokens, start: int, stop: int) -> Array:
        ids = stored.read(start, stop)
        if not self.tokenizer.can_decode(ids):
            raise id_out_of_range(stored, start, self.tokenizer.size)
        return ids
