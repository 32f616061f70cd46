"""`check overlap --against` with --words or --boilerplate: any shared run of words is a match."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from tokenproof.base.arrays import offsets_from
from tokenproof.base.findings import Finding
from tokenproof.base.hints import Hint, Option
from tokenproof.base.progress import OnProgress
from tokenproof.base.source import Source
from tokenproof.base.wording import count, quoted
from tokenproof.check.overlap.benchmark import Benchmark
from tokenproof.check.overlap.decoding import Decoder
from tokenproof.check.overlap.figures import (
    BenchmarkFile,
    MatchExample,
    MatchFigures,
    Overlap,
    found_fault,
    too_short,
    unsearched_records,
)
from tokenproof.check.overlap.search import (
    FoundRuns,
    Matches,
    Searcher,
    example_of,
    excerpt,
    search,
)
from tokenproof.check.overlap.words import index_of, joined
from tokenproof.dataset.split import Split
from tokenproof.dataset.stored import Positions
from tokenproof.jobs.workers.executor import Executor

_EXAMPLES, _BOILERPLATE_EXAMPLES = 5, 2


class SharedWords:
    """One benchmark, indexed for searching one split.

    A run is named by the position of its last word in the benchmark, and `Index.same` maps runs of
    equal words to the first of them.
    """

    def __init__(
        self,
        split: Split,
        decoder: Decoder,
        benchmark: Benchmark,
        length: int,
        findings: list[Finding],
    ) -> None:
        self._split, self._benchmark, self._findings = split, benchmark, findings
        self._texts = joined(benchmark.texts)
        self._index = index = index_of(self._texts, length)
        self._searcher, self._length = Searcher(split.indexed, decoder, index), length
        self._runs = np.flatnonzero(index.same >= 0)
        if not len(self._runs):
            cause = f"No text here has the {index.fewest} words that a match needs."
            raise too_short(benchmark.files, cause)
        self._record_of = np.array(benchmark.owners, np.int64)[index.words.texts]

    def check(self, boilerplate: int, executor: Executor, progress: OnProgress | None) -> Overlap:
        found = search(self._searcher, boilerplate, executor, progress)
        rare, common = self._rare_and_common(found, boilerplate)
        is_rare = np.isin(found.matches.runs, self._index.same[rare])
        matches = Matches(found.matches.documents[is_rare], found.matches.runs[is_rare])
        files = self._by_file(rare, common)
        self._findings += self._benchmark.findings
        documents = np.unique(matches.documents)
        examples = self._examples(self._shown(rare), found)
        most_held = common[np.argsort(-found.holders[self._index.same[common]], kind="stable")]
        shown = self._first_of_each_record(most_held)[:_BOILERPLATE_EXAMPLES]
        common_examples = self._examples(shown, found)
        self._findings += self._faults(files, rare, found)
        self._findings += _warnings(files, common_examples, boilerplate, self._index.fewest)
        figures = MatchFigures(
            documents=found.documents_searched,
            tokens=found.tokens_searched,
            words=self._length,
            benchmarks=files,
            documents_found=len(documents),
            documents_with_only_boilerplate=found.documents_with_any - len(documents),
            examples=examples,
            boilerplate_examples=common_examples,
        )
        return Overlap(figures, self._listed(matches))

    def _rare_and_common(self, found: FoundRuns, boilerplate: int) -> tuple[Positions, Positions]:
        """The runs that count as found, and those that are boilerplate.

        A few words next to boilerplate can match by chance, so a run needs enough words outside it.
        """
        index, runs = self._index, self._runs
        holders = found.holders[index.same[runs]]
        rare, common = runs[(holders > 0) & (holders <= boilerplate)], runs[holders > boilerplate]
        size = len(index.same) + 1
        depth = np.bincount(index.firsts[common], None, size) - np.bincount(common + 1, None, size)
        own = offsets_from(index.words.weights * (depth.cumsum()[:-1] == 0))
        return rare[own[rare + 1] - own[index.firsts[rare]] >= index.least_weight], common

    def _by_file(self, rare: Positions, common: Positions) -> list[BenchmarkFile]:
        searched, found = np.unique(self._record_of[self._runs]), np.unique(self._record_of[rare])
        only_common = np.setdiff1d(self._record_of[common], found)
        return self._benchmark.by_file(searched, found, only_common)

    def _first_of_each_record(self, runs: Positions) -> Positions:
        return runs[np.sort(np.unique(self._record_of[runs], return_index=True)[1])]

    def _shown(self, rare: Positions) -> Positions:
        runs = self._first_of_each_record(rare)
        return np.sort(runs[self._benchmark.taking_turns(self._record_of[runs], _EXAMPLES)])

    def _examples(self, runs: Positions, found: FoundRuns) -> list[MatchExample]:
        same, examples = self._index.same[runs], []
        documents = found.first_holder[same].tolist()
        entries = self._split.entries(documents, self._findings)
        for run, holders, document, entry in zip(
            runs.tolist(), found.holders[same].tolist(), documents, entries, strict=True
        ):
            example = example_of(self._searcher, self._texts, document, run)
            theirs = self._benchmark.source(self._record_of[run])
            ours = entry | {"text": example.in_document}
            examples.append(
                MatchExample(example.words, holders, ours, theirs | {"text": example.in_benchmark})
            )
        return examples

    def _faults(
        self, files: list[BenchmarkFile], rare: Positions, found: FoundRuns
    ) -> list[Finding]:
        file_numbers = self._benchmark.file_of[self._record_of[rare]]
        numbers, firsts = np.unique(file_numbers, return_index=True)
        holders = found.first_holder[self._index.same[rare[firsts]]].tolist()
        entries, faults = list(self._split.entries(holders, self._findings)), []
        for number, run, entry in zip(
            numbers.tolist(), rare[firsts].tolist(), entries, strict=True
        ):
            where = self._benchmark.where(self._record_of[run])
            faults.append(found_fault(files[number], entry, where))
        return faults

    def _listed(self, matches: Matches) -> Iterator[dict[str, Any]]:
        documents, firsts = np.unique(matches.documents, return_index=True)
        entries = self._split.entries(documents.tolist(), self._findings)
        for entry, run in zip(entries, matches.runs[firsts].tolist(), strict=True):
            words = excerpt(self._texts, self._index.words, self._index.firsts[run], run).shared
            reason = f"shares words with {self._benchmark.where(self._record_of[run])}"
            yield entry | {"reason": reason, "excerpt": words}


def _warnings(
    files: list[BenchmarkFile], common: list[MatchExample], boilerplate: int, fewest: int
) -> Iterator[Finding]:
    for example in common[:1]:
        theirs, records = example.benchmark, sum(each.boilerplate for each in files)
        message = (
            f"Words that more than {count(boilerplate, 'document')} share were taken for "
            f"boilerplate, and are no fault. {count(records, 'record')} matched only in this way. "
            f"These are in {count(example.documents, 'document')}: "
            f"{quoted(theirs['text'].shared)}."
        )
        hint = Hint("If that is a leak, pass {}.", Option("--boilerplate", str(example.documents)))
        yield Finding("boilerplate", "warning", message, Source.of(theirs).where, hint=hint)
    yield from unsearched_records(files, f"they have no text of {fewest} words")
