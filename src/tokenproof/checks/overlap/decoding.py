"""From ids to text that has the right words. A special token counts as a space.

The reference decodes a few million tokens a second, and a table of each token's bytes a hundred
times as many. So the table is used wherever it gives the reference's words for a sample.
"""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby, pairwise
from typing import NamedTuple

import numpy as np

from tokenproof.checks.overlap import kernels, reference
from tokenproof.checks.overlap.kernels import Array
from tokenproof.checks.overlap.words import END, as_strings, joined, split_words
from tokenproof.core.arrays import offsets_from
from tokenproof.datasets.fit import document_at, id_out_of_range
from tokenproof.encoders.byte_level import bytes_of
from tokenproof.encoders.reference import load_reference
from tokenproof.encoders.tokenizer_file import TokenizerFile
from tokenproof.encoders.vocabulary import BYTE_DELIMITER
from tokenproof.layouts.stored import Positions, StoredTokens

WINDOW_TOKENS = 1 << 18
# The windows of a long document share this many tokens, so each run lies inside one of them.
SHARED_TOKENS = 1 << 14
_SAMPLE_TOKENS = 512
_PROBE = "Unbelievably, Zoë's 2 ferrymen left 東京 on Tuesday."
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")


class Window(NamedTuple):
    """The texts of the documents from `first` on. A cut at either edge may split a word."""

    texts: str
    first: int
    is_cut_at_start: bool
    is_cut_at_end: bool


class _Table(NamedTuple):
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
    """Bytes have no `file`."""

    file: TokenizerFile | None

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

    def load(self) -> "Decoder":
        """Call it before workers start, so that the table is made only once."""
        _ = self._table, self._size
        return self

    def _texts(self, ids: Array, ends: Positions) -> str:
        # The sample is the start of the longest document, which a short one could not vouch for.
        starts = np.append(0, ends[:-1])
        longest = int((ends - starts).argmax())
        sample = ids[starts[longest] : ends[longest]][:_SAMPLE_TOKENS]
        if self._table and self._agrees(self._table, sample):
            return self._table.texts(ids, ends)
        return joined([self._plain(ids[slice(*pair)].tolist()) for pair in pairwise([0, *ends])])

    def _plain(self, ids: list[int]) -> str:
        runs = [
            list(run)
            for is_special, run in groupby(ids, self._special.__contains__)
            if not is_special
        ]
        if self.file is None:
            return " ".join(bytes(run).decode(errors="replace") for run in runs)
        return " ".join(map(load_reference(self.file, False).decode, runs))

    def _agrees(self, table: _Table, ids: Array) -> bool:
        fast = as_strings(split_words(table.texts(ids, np.array([len(ids)]))))
        return fast == reference.words_of(self._plain(ids.tolist()))

    def _read(self, stored: StoredTokens, start: int, stop: int) -> Array:
        ids = stored.read(start, stop)
        if len(ids) and not 0 <= ids.min() <= ids.max() < self._size:
            place = int(((ids < 0) | (ids > np.int64(self._size - 1))).argmax())
            raise id_out_of_range(int(ids[place]), document_at(stored, start + place))
        return ids

    @cached_property
    def _size(self) -> int:
        return load_reference(self.file, False).largest_id() + 1 if self.file else 256

    @cached_property
    def _added(self) -> dict[int, bytes | None]:
        """The text of each added token, or None for a special one."""
        if self.file is None:
            return {BYTE_DELIMITER: None}
        id_of = load_reference(self.file, False).token_to_id
        return {
            number: None if entry.get("special") else entry["content"].encode()
            for entry in self.file.section("added_tokens") or []
            if (number := id_of(entry["content"])) is not None
        }

    @cached_property
    def _special(self) -> set[int]:
        return {number for number, text in self._added.items() if text is None}

    @cached_property
    def _table(self) -> _Table | None:
        """With the first of the usual ways to spell tokens that fits this tokenizer."""
        if self.file is None:
            return self._table_of({number: bytes([number]) for number in range(256)})
        tokenizer = load_reference(self.file, False)
        vocabulary, probe = tokenizer.vocabulary(), np.array(tokenizer.ids(_PROBE))
        # Byte-level comes last, since it also reads SentencePiece's tokens right if they are ASCII.
        spellings: tuple[Callable[[str], bytes], ...] = (_sentencepiece, _wordpiece, bytes_of)
        for spell in spellings:
            tokens = {n: spell(tokenizer.id_to_token(n) or "") for n in probe.tolist()}
            if self._agrees(self._table_of(tokens), probe):
                return self._table_of({n: spell(token) for token, n in vocabulary.items()})
        return None

    def _table_of(self, tokens: dict[int, bytes]) -> _Table:
        tokens = tokens | {number: text or b" " for number, text in self._added.items()}
        spelt = [tokens.get(number, b"") for number in range(self._size)]
        lengths = np.array(list(map(len, spelt)), np.int32)
        spellings = b"".join(spelt).replace(END.encode(), b" ")
        return _Table(offsets_from(lengths), np.frombuffer(spellings, np.uint8).copy(), lengths)


def _sentencepiece(token: str) -> bytes:
    found = _BYTE_TOKEN.fullmatch(token)
    return bytes.fromhex(found[1]) if found else token.replace("▁", " ").encode()


def _wordpiece(token: str) -> bytes:
    return (token[2:] if token.startswith("##") else f" {token}").encode()
