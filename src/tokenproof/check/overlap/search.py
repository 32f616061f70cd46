"""Searches a dataset for a benchmark's runs. Memory grows with the benchmark, not the dataset."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np

from tokenproof.base.arguments import bad_argument
from tokenproof.base.hints import Hint
from tokenproof.base.progress import OnProgress, Progress
from tokenproof.base.report.summary import Excerpt
from tokenproof.check.overlap.decoding import WINDOW_TOKENS, Decoder, Window
from tokenproof.check.overlap.kernels import Array, Index, Words
from tokenproof.check.overlap.reference import RUN_WORDS, WORD
from tokenproof.check.overlap.words import END, find_runs, index_of, joined, split_words
from tokenproof.dataset.split import Split
from tokenproof.dataset.stored import Positions, StoredTokens
from tokenproof.jobs.workers.executor import Executor

Result = TypeVar("Result")

_CONTEXT_CHARACTERS, _MOST_SHARED_CHARACTERS = 60, 400


class Matches(NamedTuple):
    """Document `documents[i]` holds run `runs[i]`. They are sorted, and no pair comes twice."""

    documents: Positions
    runs: Positions


class FoundRuns(NamedTuple):
    # Without the runs that are boilerplate.
    matches: Matches
    # For each run of the index, how many documents hold it, and the first that does.
    holders: Positions
    first_holder: Positions
    documents_with_any: int
    documents_searched: int
    tokens_searched: int


@dataclass(frozen=True)
class Searcher:
    stored: StoredTokens
    decoder: Decoder
    index: Index

    def __call__(self, documents: range) -> Matches:
        size, keys = len(self.index.same), [np.zeros(0, np.int64)]
        for window, words, found in self.windows(documents):
            holders = words.texts[found[:, 0]].astype(np.int64) + (window.first - documents.start)
            keys.append(np.unique(holders * size + found[:, 1]))
        holders, runs = np.divmod(np.unique(np.concatenate(keys)), size)
        return Matches(holders + documents.start, runs)

    def windows(self, documents: range) -> Iterator[tuple[Window, Words, Array]]:
        for window, words, start, stop in windows_of_words(self.decoder, self.stored, documents):
            yield window, words, find_runs(self.index, words, start, stop)


def windows_of_words(
    decoder: Decoder, stored: StoredTokens, documents: range
) -> Iterator[tuple[Window, Words, int, int]]:
    """Each window with its words, and the range of those words that its edges did not cut."""
    for window in decoder.windows(stored, documents):
        words = split_words(window.texts)
        yield window, words, int(window.is_cut_at_start), len(words.hashes) - window.is_cut_at_end


class Scan:
    """A pass over this shard's documents, in groups."""

    def __init__(
        self, stored: StoredTokens, executor: Executor, progress: OnProgress | None
    ) -> None:
        groups = stored.document_groups(4 * WINDOW_TOKENS)
        sizes = np.diff([stored.start_of(n) for n in (0, *(g.stop for g in groups))]).tolist()
        own = executor.own(sizes)
        self._executor, self._progress = executor, progress
        self._groups = groups[own.start : own.stop]
        self.documents = sum(map(len, self._groups))
        self.tokens = sum(sizes[own.start : own.stop])

    def map(self, search_group: Callable[[range], Result]) -> Iterator[Result]:
        done = 0
        with self._executor.pool(search_group, len(self._groups)) as pool:
            for group, found in zip(self._groups, pool.map(self._groups), strict=True):
                yield found
                done += len(group)
                if self._progress:
                    self._progress(Progress(done / self.documents, done))


def search(
    searcher: Searcher, boilerplate: int, executor: Executor, progress: OnProgress | None
) -> FoundRuns:
    """A run is boilerplate if more than that many documents hold it."""
    scan, size = Scan(searcher.stored, executor, progress), len(searcher.index.same)
    holders, first_holder = np.zeros(size, np.int64), np.full(size, np.iinfo(np.int64).max)
    kept, with_any = [np.zeros((2, 0), np.int64)], 0
    for found in scan.map(searcher):
        np.add.at(holders, found.runs, 1)
        np.minimum.at(first_holder, found.runs, found.documents)
        if len(found.runs):
            kept.append(np.array(found)[:, holders[found.runs] <= boilerplate])
        with_any += len(np.unique(found.documents))
    pairs = np.concatenate(kept, axis=1)
    matches = Matches(*pairs[:, holders[pairs[1]] <= boilerplate])
    return FoundRuns(matches, holders, first_holder, with_any, scan.documents, scan.tokens)


class Example(NamedTuple):
    words: int
    in_document: Excerpt
    in_benchmark: Excerpt


def example_of(searcher: Searcher, texts: str, document: int, run: int) -> Example:
    """Show a match, widened to all adjacent shared words. `texts` are the benchmark's."""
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
    after = texts[stop : stop + _CONTEXT_CHARACTERS + 1].partition(END)[0]
    shared = texts[start:stop]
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


def documents_with(split: Split, text: str, progress: OnProgress | None) -> Positions:
    """The documents that hold all words of a short text, or a run of words of a longer one."""
    weight = int(split_words(joined([text])).weights.sum())
    if not weight:
        raise bad_argument(Hint("{--find} needs a text with a letter or a digit."))
    split.require_documents()
    index = index_of(joined([text]), min(weight / WORD, RUN_WORDS))
    searcher = Searcher(split.indexed, Decoder.of(split), index)
    with Executor("local", None, None) as executor:
        return np.unique(search(searcher, len(split), executor, progress).matches.documents)
