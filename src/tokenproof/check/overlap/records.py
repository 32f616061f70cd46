"""`check overlap --against` by its default rule: which records were found, and where."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from tokenproof.base.findings import Finding
from tokenproof.base.progress import OnProgress
from tokenproof.base.report.summary import Excerpt
from tokenproof.base.wording import clip, percent
from tokenproof.check.overlap.benchmark import Benchmark
from tokenproof.check.overlap.decoding import Decoder, Window
from tokenproof.check.overlap.figures import (
    MatchExample,
    MatchFigures,
    Overlap,
    found_fault,
    too_short,
    unsearched_records,
)
from tokenproof.check.overlap.kernels import Array, Words
from tokenproof.check.overlap.record_index import HIT, RecordIndex
from tokenproof.check.overlap.search import Scan, excerpt, windows_of_words
from tokenproof.dataset.split import Split
from tokenproof.dataset.stored import StoredTokens
from tokenproof.jobs.workers.executor import Executor

_EXAMPLES, _EXCERPT_CHARACTERS = 5, 400
_WHY_UNSEARCHED = "they have too few words of their own"


@dataclass(frozen=True)
class _Searcher:
    stored: StoredTokens
    decoder: Decoder
    index: RecordIndex

    def __call__(self, documents: range) -> tuple[Array, Array]:
        """The best hit of each document, and that of each record."""
        hits = np.concatenate([found for _, _, found in self.windows(documents)])
        return _best(hits, hits["document"]), _best(hits, self.index.record_of[hits["text"]])

    def windows(self, documents: range) -> Iterator[tuple[Window, Words, Array]]:
        for window, words, start, stop in windows_of_words(self.decoder, self.stored, documents):
            hits = self.index.hits(words, start, stop)
            hits["document"] += window.first
            yield window, words, hits


class FoundRecords:
    def __init__(
        self, split: Split, decoder: Decoder, benchmark: Benchmark, findings: list[Finding]
    ) -> None:
        self._split, self._benchmark, self._findings = split, benchmark, findings
        if not any(benchmark.texts) or not (index := RecordIndex(benchmark)).can_find_any:
            raise too_short(benchmark.files, "No record here has enough words of its own.")
        self._index, self._searcher = index, _Searcher(split.indexed, decoder, index)

    def check(self, executor: Executor, progress: OnProgress | None) -> Overlap:
        scan = Scan(self._split.indexed, executor, progress)
        by_document, by_record = [np.zeros(0, HIT)], np.zeros(0, HIT)
        for documents, records in scan.map(self._searcher):
            if len(documents):
                by_document.append(documents)
                by_record = np.concatenate([by_record, records])
                by_record = _best(by_record, self._index.record_of[by_record["text"]])
        documents = _sorted(np.concatenate(by_document))
        records = self._index.record_of[by_record["text"]]
        files = self._benchmark.by_file(np.union1d(self._index.searched, records), records)
        self._findings += self._benchmark.findings

        firsts = _best(by_record, self._benchmark.file_of[records])
        entries = list(self._split.entries(firsts["document"], self._findings))
        for text, entry in zip(firsts["text"].tolist(), entries, strict=True):
            record = self._index.record_of[text]
            where = self._benchmark.where(record)
            file = files[self._benchmark.file_of[record]]
            self._findings.append(found_fault(file, entry, where))
        self._findings += unsearched_records(files, _WHY_UNSEARCHED)
        figures = MatchFigures(
            documents=scan.documents,
            tokens=scan.tokens,
            benchmarks=files,
            documents_found=len(documents),
            examples=list(map(self._example, self._shown(by_record))),
        )
        return Overlap(figures, self._listed(documents))

    def _shown(self, by_record: Array) -> Array:
        hits = _sorted(by_record)
        records = self._index.record_of[hits["text"]]
        return _sorted(hits[self._benchmark.taking_turns(records, _EXAMPLES)])

    def _example(self, wanted: Any) -> MatchExample:
        document, text = int(wanted["document"]), int(wanted["text"])
        window, words, hit = max(
            (
                (window, words, hit)
                for window, words, hits in self._searcher.windows(range(document, document + 1))
                for hit in hits[hits["text"] == text]
            ),
            key=lambda found: float(found[2]["share"]),
        )
        first, last = int(hit["first"]), int(hit["last"])
        [entry] = self._split.entries([document], self._findings)
        ours = entry | {"text": excerpt(window.texts, words, first, last)}
        theirs = self._benchmark.source(self._index.record_of[text])
        theirs["text"] = Excerpt("", self._excerpt(text), "")
        return MatchExample(last - first + 1, 1, ours, theirs, round(float(wanted["share"]), 3))

    def _listed(self, hits: Array) -> Iterator[dict[str, Any]]:
        entries = self._split.entries(hits["document"], self._findings)
        for entry, text, share in zip(
            entries, hits["text"].tolist(), hits["share"].tolist(), strict=True
        ):
            where = self._benchmark.where(self._index.record_of[text])
            reason = f"holds {percent(share)} of {where}"
            yield entry | {
                "reason": reason,
                "share": round(share, 3),
                "excerpt": self._excerpt(text),
            }

    def _excerpt(self, text: int) -> str:
        return clip(self._benchmark.texts[text].strip(), _EXCERPT_CHARACTERS)


def _sorted(hits: Array) -> Array:
    """The largest share first."""
    ordered: Array = hits[np.lexsort((hits["text"], hits["document"], -hits["share"]))]
    return ordered


def _best(hits: Array, groups: Array) -> Array:
    """The first hit of each group, in the order of `_sorted`."""
    order = np.lexsort((hits["text"], hits["document"], -hits["share"], groups))
    _, firsts = np.unique(groups[order], return_index=True)
    best: Array = hits[order[firsts]]
    return best
