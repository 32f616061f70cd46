"""Recomputing on a cluster or in a job array, where no process sees the documents in order.

One pass counts each segment's documents. A second then compares each segment from its own first
document on, in the worker, so that no ids travel.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain

from tokenproof.checks.tokens.comparing import Comparer, Expected, Recomputed, count_faults
from tokenproof.checks.tokens.recompute import Recomputer
from tokenproof.core.progress import OnProgress, Progress
from tokenproof.core.report import Error, Finding, Where
from tokenproof.jobs.manifest import InputEntry
from tokenproof.jobs.tasks import PlanEntry, answers
from tokenproof.layouts.stored import StoredTokens
from tokenproof.recipes.tokens.document_format import DocumentFormat
from tokenproof.records.chunks import FileSegment, ParsedChunk
from tokenproof.records.corpus import Corpus
from tokenproof.records.ledger import without_skipped_documents
from tokenproof.workers.executor import Executor

_CHUNKS_IN_A_SEGMENT = 8


def recompute_spread(
    recomputer: Recomputer,
    corpus: Corpus,
    entries: Sequence[InputEntry],
    stored: dict[str, StoredTokens],
    executor: Executor,
    progress: OnProgress | None,
) -> Recomputed:
    segments = corpus.file_segments("--shard", _CHUNKS_IN_A_SEGMENT * corpus.reader.block_bytes)
    own = executor.own([segment.size for segment in segments])
    if not own:
        return Recomputed([], 0, 0)
    counted_from, so_far = _known_start(segments, own.start, entries, recomputer.document_format)
    starts = {}
    with executor.pool(partial(_count, replace(recomputer, fraction=0))) as counting:
        corpus.start_hashing(executor.own([entry.bytes or 0 for entry in entries]))
        numbers = range(counted_from, own.stop)
        counted = counting.map((n, segments[n]) for n in numbers)
        for number, counts in zip(numbers, counted, strict=True):
            starts[number], so_far = so_far, so_far + counts
    documents = tokens = 0
    by_version: list[tuple[Finding, str]] = []
    with executor.pool(partial(_compare, recomputer, stored)) as comparing:
        for done, found in enumerate(comparing.map((n, segments[n], starts[n]) for n in own), 1):
            documents, tokens = documents + found.documents, tokens + found.tokens
            by_version += found.by_version
            if found.findings:
                return Recomputed(found.findings, documents, tokens, by_version)
            if progress:
                progress(Progress(done / len(own), documents))
    findings = count_faults(stored, so_far) if own.stop == len(segments) else []
    return Recomputed(findings, documents, tokens, by_version)


def _known_start(
    segments: list[FileSegment],
    first: int,
    entries: Sequence[InputEntry],
    document_format: DocumentFormat,
) -> tuple[int, Counter[str]]:
    """A segment up to `first` whose place the manifest gives, and the documents before it."""
    before: Counter[str] = Counter()
    if document_format.settings.val:  # The manifest does not say how --val split each input.
        return 0, before
    number = segments[first].spans[0].number
    for entry in entries[:number]:
        before[entry.split] += entry.documents
    return next(n for n, each in enumerate(segments) if each.spans[0].number == number), before


def _count(recomputer: Recomputer, task: tuple[int, FileSegment]) -> Counter[str]:
    starts = (each for each in _expected(recomputer, *task) if each.fragment in (None, "first"))
    held_out = chain.from_iterable(each.records.held_out for each in starts)
    return Counter("val" if is_held_out else "train" for is_held_out in held_out)


def _compare(
    recomputer: Recomputer,
    stored: dict[str, StoredTokens],
    task: tuple[int, FileSegment, Counter[str]],
) -> Recomputed:
    number, segment, start = task
    names = {span.number: span.input.name for span in segment.spans}
    comparer = Comparer(stored, {split: start[split] for split in stored}, names)
    return comparer.run(_expected(recomputer, number, segment))


def _expected(
    recomputer: Recomputer, number: int, segment: FileSegment
) -> Iterator[ParsedChunk[Expected]]:
    on_error = recomputer.reader.options.on_error
    chunks = answers(recomputer, recomputer.reader, PlanEntry(number, segment))
    for chunk in without_skipped_documents(chunks, on_error):
        if chunk.is_fatal(on_error):
            hint = "Verify without --executor and --shard to see the line."
            where = Where(segment.spans[0].input.name)
            raise Error("damaged-input", "This input no longer reads as it did.", where, hint)
        yield chunk
