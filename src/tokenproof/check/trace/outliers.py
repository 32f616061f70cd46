"""Detects odd training data, such as repeats or base64, which often causes spikes in the loss."""

import re
from collections.abc import Iterator
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenproof.base.progress import OnProgress, Progress
from tokenproof.base.wording import clip, percent
from tokenproof.dataset.split import Split
from tokenproof.dataset.stored import StoredTokens
from tokenproof.jobs.workers.executor import Executor
from tokenproof.tokenizer.tokenizer import Tokenizer

_GRAM, _SHORTEST_REPEAT, _LEAST_TIMES = 8, 128, 4
_SHORTEST_TEXT, _LEAST_SHARE_OF_LETTERS = 400, 0.2
_STRETCH, _OVERLAP, _TOKENS_IN_A_TASK = 2048, 256, 1 << 20
_EXCERPT_CHARACTERS = 160
_SHORTEST_ENCODED_LINE = 60
_ENCODED = re.compile(r"[A-Za-z0-9+/=_-]{400}|(?:[A-Za-z0-9+/]{60,76}\r?\n){6}")


def longest_repeat(ids: NDArray[Any]) -> tuple[int, int] | None:
    """The start and end of the longest stretch that says something short over and over."""
    if len(ids) < _SHORTEST_REPEAT:
        return None
    grams = np.zeros(len(ids) - _GRAM + 1, np.uint64)
    for offset in range(_GRAM):
        grams = grams * np.uint64(1_000_003) + ids[offset : offset + len(grams)].astype(np.uint64)
    is_seen = np.ones(len(grams), bool)
    is_seen[np.unique(grams, return_index=True)[1]] = False
    runs = np.flatnonzero(np.diff(is_seen, prepend=False, append=False)).reshape(-1, 2)
    repeats = [
        (start, end + _GRAM - 1)
        for start, end in runs[np.diff(runs)[:, 0] + _GRAM > _SHORTEST_REPEAT].tolist()
        if _LEAST_TIMES * len(np.unique(grams[start:end])) <= end - start
    ]
    return max(repeats, key=lambda run: run[1] - run[0], default=None)


def oddity(ids: NDArray[Any], text: str | None) -> tuple[str, int] | None:
    """A phrase that says what is odd about these ids, and the token where it starts, or None."""
    if repeat := longest_repeat(ids):
        return f"repeats itself for {repeat[1] - repeat[0]:,} tokens", repeat[0]
    words = (text or "").split()
    visible = "".join(words)
    if text is None or len(visible) < _SHORTEST_TEXT:
        return None
    # The search is slow, and most texts have no word that is long enough for it.
    has_long_word = max(map(len, words)) >= _SHORTEST_ENCODED_LINE
    if has_long_word and (found := _ENCODED.search(text)):
        return "holds encoded data, such as base64", len(ids) * found.start() // len(text)
    if (share := visible.count("\ufffd") / len(visible)) > 0.05:
        return f"is {percent(share)} broken characters", 0
    if (share := sum(map(str.isalpha, visible)) / len(visible)) < _LEAST_SHARE_OF_LETTERS:
        return f"is only {percent(share)} letters", 0
    return None


def odd_documents(
    split: Split, tokenizer: Tokenizer | None, executor: Executor, progress: OnProgress | None
) -> Iterator[tuple[int, str, str]]:
    """Each odd document with a reason and an excerpt. Long ones are judged in windows."""
    groups = split.indexed.document_groups(_TOKENS_IN_A_TASK)
    with executor.pool(partial(_odd_among, split.indexed, tokenizer), len(groups)) as pool:
        for group, found in zip(groups, pool.map(groups), strict=True):
            yield from found
            if progress:
                progress(Progress(group.stop / len(split), group.stop))


def excerpt_of(ids: NDArray[Any], tokenizer: Tokenizer | None) -> str:
    if tokenizer is None:
        return " ".join(map(str, ids[:40].tolist()))
    text = tokenizer.decode(ids[: 4 * _EXCERPT_CHARACTERS].tolist())
    return clip(text.strip("\ufffd") or text, _EXCERPT_CHARACTERS)


def _odd_among(
    stored: StoredTokens, tokenizer: Tokenizer | None, documents: range
) -> list[tuple[int, str, str]]:
    found, edges = [], stored.bounds(documents.start, documents.stop).tolist()
    for document, (start, stop) in zip(documents, pairwise(edges), strict=True):
        # Stretches overlap, so that a cut hides nothing.
        for first in range(start, max(start + 1, stop - _OVERLAP), _STRETCH - _OVERLAP):
            ids = stored.read(first, min(stop, first + _STRETCH))
            decoder = tokenizer if tokenizer and tokenizer.can_decode(ids) else None
            if odd := oddity(ids, decoder.decode(ids.tolist()) if decoder else None):
                found.append((document, odd[0], excerpt_of(ids[odd[1] :], decoder)))
                break
    return found
