"""Finds the id that separates documents, and their boundaries if there is no index."""

import re
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tokenproof.base.findings import Error
from tokenproof.base.hints import Hint
from tokenproof.dataset.lazy_tokenizer import LazyTokenizer
from tokenproof.dataset.stored import SLICE_ITEMS, MemoryIndex, Positions, StoredTokens
from tokenproof.tokenizer.tokenizer import BYTE_DELIMITER
from tokenproof.tokenizer.vocabulary import Vocabulary, literal_id, vocabulary_of

_GPT2_END = 50_256
_DOCUMENTS_SAMPLED = 2_000
_FEWEST_DOCUMENTS = 5
# These are never taken as delimiters. A script that looks up a missing token gets <unk>.
_NO_DELIMITER = re.compile(r"(?i)\W*(unk|unknown|pad|padding|mask)(_token)?\W*")


@dataclass(frozen=True)
class Delimiter:
    id: int
    # Whether it opens each document, as in llm.c, instead of closing it.
    comes_first: bool

    def found_at(self, stored: StoredTokens, bounds: Positions) -> NDArray[np.bool_]:
        """For each document in `bounds`, whether it starts or ends with the delimiter, as due."""
        found = np.diff(bounds) > 0
        edges = bounds[:-1] if self.comes_first else bounds[1:] - 1
        found[found] = stored.take(edges[found]) == self.id
        return found

    def share_in(self, stored: StoredTokens) -> float:
        """The share of the first 2,000 documents that have the delimiter where it belongs."""
        bounds = stored.bounds(0, _DOCUMENTS_SAMPLED)
        return float(self.found_at(stored, bounds).sum() / max(1, len(bounds) - 1))


def find_delimiter(
    stored: StoredTokens, layout_puts_first: bool, tokenizer: LazyTokenizer, eot: str | int | None
) -> Delimiter | None:
    """From --eot, else from the tokenizer's special tokens, else from the ids alone."""
    if eot == "none":
        return None
    first = stored.read(0, 1).tolist()
    last = stored.read(max(0, len(stored) - 1), len(stored)).tolist()
    candidates = delimiter_candidates(tokenizer, eot)
    token: int | None
    if eot is not None or (
        candidates and stored.ends and Delimiter(candidates[0], False).share_in(stored) > 0.5
    ):
        token = candidates[0]
    elif candidates:
        seen = [evident_delimiter(stored, layout_puts_first), *last]
        if not any(candidates[0] in ids for _, ids in stored.slices()):
            seen += first
        token = next((each for each in seen if each in candidates), candidates[0])
    else:
        token = evident_delimiter(stored, layout_puts_first)
    if token is None:
        return None
    return Delimiter(token, layout_puts_first or (token in first and token not in last))


def delimiter_candidates(lazy: LazyTokenizer, eot: str | int | None) -> list[int]:
    """Candidate delimiter ids, most likely first."""
    if eot is not None and lazy.named is None:
        if (token := literal_id(eot)) is None or token < 0:
            hint = Hint("Pass {--tokenizer} too, or give {--eot} as an id.")
            raise Error("bad-end-token", f"{eot!r} is not an id.", hint=hint)
        return [token]
    if (tokenizer := lazy.get()) is None:
        return []
    try:
        end = vocabulary_of(tokenizer, eot).end_id
    except Error as error:
        if error.finding.code != "no-end-token":
            raise
        end = None
    # Tools differ on which special token they use, so most of them may be the delimiter.
    special = [
        n for n, token in tokenizer.special_ids.items() if not _NO_DELIMITER.fullmatch(token)
    ]
    return special if end is None else [end, *special]


def evident_delimiter(stored: StoredTokens, comes_first: bool) -> int | None:
    """Guess the delimiter from the ids alone. None if no id clearly is one."""
    if stored.ends is not None and (token := _at_most_edges(stored)) is not None:
        return token
    if stored.dtype.itemsize == 1:
        return BYTE_DELIMITER
    sample = stored.read(0, SLICE_ITEMS)
    largest = int(sample.max(initial=0))
    edge = 0 if comes_first else max(0, len(stored) - 1)
    is_at_edge = largest in stored.read(edge, edge + 1) and (sample == largest).sum() > 2
    return largest if largest == _GPT2_END or is_at_edge else None


def _at_most_edges(stored: StoredTokens) -> int | None:
    """The id that ends, or else begins, most of the indexed documents."""
    bounds = stored.bounds(0, _DOCUMENTS_SAMPLED).clip(0, len(stored))
    filled = np.diff(bounds) > 0
    for edges in (bounds[1:][filled] - 1, bounds[:-1][filled]):
        ids, counts = np.unique(stored.take(edges), return_counts=True)
        # A full stop ends most documents too, but unlike a delimiter it also occurs inside them.
        if len(edges) >= _FEWEST_DOCUMENTS and counts.max() > 0.5 * len(edges):
            token = int(ids[counts.argmax()])
            stop = min(int(bounds[-1]), SLICE_ITEMS)
            if (stored.read(0, stop) == token).sum() <= 1.5 * (edges < stop).sum():
                return token
    return None


def with_documents(stored: StoredTokens, delimiter: Delimiter | None) -> StoredTokens:
    """Index the documents by their delimiters. This reads every id, unless there is an index."""
    if stored.ends is not None or delimiter is None:
        return stored
    after = 0 if delimiter.comes_first else 1
    found = [start + after + np.flatnonzero(ids == delimiter.id) for start, ids in stored.slices()]
    ends = np.concatenate([np.empty(0, np.int64), *found])
    ends = ends[(ends > 0) & (ends < len(stored))]
    if len(stored):
        ends = np.append(ends, len(stored))
    return StoredTokens(stored.files, MemoryIndex(ends))


def without_frame(ids: list[int], delimiter: Delimiter | None, frame: Vocabulary) -> list[int]:
    """A document's ids without its delimiter, and without added tokens such as BOS."""
    if delimiter and delimiter.comes_first and ids[:1] == [delimiter.id]:
        ids = ids[1:]
    elif delimiter and ids[-1:] == [delimiter.id]:
        ids = ids[:-1]
    if tuple(ids[: len(frame.prefix)]) == frame.prefix:
        ids = ids[len(frame.prefix) :]
    if frame.suffix and tuple(ids[-len(frame.suffix) :]) == frame.suffix:
        ids = ids[: -len(frame.suffix)]
    return ids
