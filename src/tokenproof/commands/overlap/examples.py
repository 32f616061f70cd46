"""A match as people read it: both texts around the words that they share."""

from typing import NamedTuple

import numpy as np

from tokenproof.commands.overlap.kernels import Words
from tokenproof.commands.overlap.search import Searcher
from tokenproof.commands.overlap.words import END
from tokenproof.report.summary import Excerpt

_CONTEXT_CHARACTERS, _MOST_SHARED_CHARACTERS = 60, 400


class Example(NamedTuple):
    words: int
    in_document: Excerpt
    in_benchmark: Excerpt


def example_of(searcher: Searcher, texts: str, document: int, run: int) -> Example:
    """`run` is a place in the benchmark, whose `texts` made the index. The match is widened."""
    index, theirs = searcher.index, searcher.index.words
    window, ours, last = next(
        (window, words, int(found[found[:, 1] == index.same[run]][0, 0]))
        for window, words, found in searcher.windows(range(document, document + 1))
        if index.same[run] in found[:, 1]
    )

    def is_shared(step: int) -> bool:
        words = _word(ours, last, step), _word(theirs, run, step)
        return len(words[0]) > 0 and np.array_equal(*words)

    back, ahead = int(index.firsts[run]) - run, 0
    while is_shared(back - 1):
        back -= 1
    while is_shared(ahead + 1):
        ahead += 1
    return Example(
        ahead - back + 1,
        excerpt(window.texts, ours, last + back, last + ahead),
        excerpt(texts, theirs, run + back, run + ahead),
    )


def excerpt(texts: str, words: Words, first: int, last: int) -> Excerpt:
    start, stop = int(words.starts[first]), int(words.stops[last])
    before = texts[max(0, start - _CONTEXT_CHARACTERS - 1) : start].rpartition(END)[2]
    after, shared = (
        texts[stop : stop + _CONTEXT_CHARACTERS + 1].partition(END)[0],
        texts[start:stop],
    )
    half = _MOST_SHARED_CHARACTERS // 2
    return Excerpt(
        f"...{before[1:]}" if len(before) > _CONTEXT_CHARACTERS else before,
        f"{shared[:half]} ... {shared[-half:]}" if len(shared) > 2 * half else shared,
        f"{after[:-1]}..." if len(after) > _CONTEXT_CHARACTERS else after,
    )


def _word(words: Words, origin: int, step: int) -> np.ndarray:
    """The letters of the word that many steps on, or none if that is outside the text."""
    word = origin + step
    if not 0 <= word < len(words.texts) or words.texts[word] != words.texts[origin]:
        return words.letters[:0]
    return words.letters[words.bounds[word] : words.bounds[word + 1]]
