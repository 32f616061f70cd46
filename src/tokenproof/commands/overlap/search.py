"""Searching a dataset for a benchmark's runs, in memory that follows the benchmark."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tokenproof.commands.overlap.decoding import WINDOW_TOKENS, Decoder, Window
from tokenproof.commands.overlap.kernels import Array, Index, Words
from tokenproof.commands.overlap.words import find_runs, split_words
from tokenproof.core.progress import OnProgress, Progress
from tokenproof.dataset.stored import Positions, StoredTokens
from tokenproof.workers.executor import Executor


class Matches(NamedTuple):
    """Document `documents[i]` holds run `runs[i]`. They are sorted, and no pair comes twice."""

    documents: Positions
    runs: Positions


class Found(NamedTuple):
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
        for window in self.decoder.windows(self.stored, documents):
            words = split_words(window.texts)
            start, stop = int(window.is_cut_at_start), len(words.hashes) - window.is_cut_at_end
            yield window, words, find_runs(self.index, words, start, stop)


def search(
    searcher: Searcher, boilerplate: int, executor: Executor, progress: OnProgress | None
) -> Found:
    """A run is boilerplate if more than that many documents hold it."""
    stored, size = searcher.stored, len(searcher.index.same)
    groups = stored.document_groups(4 * WINDOW_TOKENS)
    sizes = np.diff([stored.start_of(n) for n in (0, *(g.stop for g in groups))]).tolist()
    own = executor.own(sizes)
    holders, first_holder = np.zeros(size, np.int64), np.full(size, np.iinfo(np.int64).max)
    kept, with_any, searched = [np.zeros((2, 0), np.int64)], 0, 0
    with executor.pool(searcher, len(own)) as pool:
        for number, found in zip(own, pool.map(groups[n] for n in own), strict=True):
            np.add.at(holders, found.runs, 1)
            np.minimum.at(first_holder, found.runs, found.documents)
            kept += (
                [np.array(found)[:, holders[found.runs] <= boilerplate]] if len(found.runs) else []
            )
            with_any += len(np.unique(found.documents))
            searched += len(groups[number])
            if progress:
                progress(Progress((number - own.start + 1) / len(own), searched))
    pairs = np.concatenate(kept, axis=1)
    matches = Matches(*pairs[:, holders[pairs[1]] <= boilerplate])
    return Found(
        matches, holders, first_holder, with_any, searched, sum(sizes[own.start : own.stop])
    )
