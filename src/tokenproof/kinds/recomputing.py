"""Encoding a sample of a folder's records again with the plain reference, and comparing.

A stored document is found by the number of its record, so every kind of ids is compared alike.
"""

import random
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from tokenproof.core.arrays import first_difference, offsets_from, spread_ranges
from tokenproof.core.findings import Error, Finding, Where
from tokenproof.core.hints import Hint
from tokenproof.core.progress import Progress
from tokenproof.core.source import document_name
from tokenproof.core.wording import count, quoted
from tokenproof.dataset.split import Split
from tokenproof.dataset.stored import MemoryIndex, Positions, documents_at
from tokenproof.jobs.tasks import (
    PlanEntry,
    Task,
    answers,
    one_task_per_chunk,
    start_workers,
    with_progress,
)
from tokenproof.kinds.verification import REBUILD, FolderFigures, Verification
from tokenproof.records.batch import Fragment, Unreadable
from tokenproof.records.chunks import FileSegment, ParsedChunk
from tokenproof.records.corpus import Corpus
from tokenproof.records.ledger import without_skipped_documents
from tokenproof.records.reader import Reader
from tokenproof.tokenizer.reference import IS_COMPILED

# About how much text a sample covers: a second or two of the reference's time.
SAMPLE_CHARACTERS = 20_000_000 if IS_COMPILED else 2_000_000
# A character can change the ids of its whole word, which has at most about this many.
IDS_OF_A_WORD = 16
# Longer documents are compared more quickly one by one.
_SHORT_DOCUMENT_IDS = 500
_CHUNKS_IN_A_SEGMENT = 8
_IDS_SHOWN_BEFORE = 8


class Expected(NamedTuple):
    """The documents that the reference gives for some texts. A chat record may give several."""

    ids: NDArray[Any]
    offsets: Positions
    mask: NDArray[np.bool_] | None
    # For each document: the place of its text, and whether --val holds it out.
    owners: Positions
    held_out: NDArray[np.bool_]
    # For a document with a character that Unicode added lately: that character, and the first of
    # the ids that it may have changed.
    recent: dict[int, tuple[str, int]]


class PlainReference(Protocol):
    @property
    def name(self) -> str:
        """Its library and version."""

    def __call__(self, texts: list[str], fragment: Fragment, finds_recent: bool) -> Expected: ...


class _Sample(NamedTuple):
    # The places in the chunk of the texts that were chosen.
    places: list[int]
    expected: Expected


@dataclass
class _Outcome:
    fault: Finding | None = None
    records: int = 0
    tokens: int = 0
    matched: Counter[str] = field(default_factory=Counter)
    # The documents that differ only from a recent character on, each with that character.
    by_version: list[tuple[Finding, str]] = field(default_factory=list)

    def add(self, other: "_Outcome") -> None:
        self.fault = self.fault or other.fault
        self.records += other.records
        self.tokens += other.tokens
        self.matched += other.matched
        self.by_version += other.by_version


def recompute(
    run: Verification,
    reference: PlainReference,
    reader: Reader,
    characters: int,
    made_by: str | None,
) -> list[Finding]:
    """`characters` is how much text the reference would have to encode for all records."""
    splits = run.splits
    if any(split.records is None for split in splits.values()):
        message = "The inputs give another number of documents than is stored."
        return [Finding("count-mismatch", "fault", message, Where(str(run.folder.path)))]
    share = 1 if run.recomputes_all else SAMPLE_CHARACTERS / max(1, characters)
    sampler = _Sampler(reference, reader, share, made_by not in (None, reference.name))
    corpus = run.corpus(reader)
    # Under --limit the inputs are read in one run, so every shard does all of this.
    if run.executor.is_spread and reader.options.limit is None:
        outcome = _compare_in_workers(run, corpus, sampler, splits)
    else:
        outcome = _compare_here(run, corpus, sampler, splits)

    assert isinstance(run.figures, FolderFigures)
    run.figures.reference = reference.name
    run.figures.documents_recomputed = outcome.records
    run.figures.tokens_recomputed = outcome.tokens
    if outcome.fault:
        return [outcome.fault]
    findings = _version_warning(outcome, made_by, reference.name)
    for name, split in splits.items() if share >= 1 and run.executor.shard is None else ():
        if (matched := outcome.matched[name]) != len(split):
            message = f"The {name} split holds documents that no record gives."
            where = Where(str(split.ids.file_at(0)))
            findings.append(Finding("count-mismatch", "fault", message, where, matched, len(split)))
    return findings


def _compare_here(
    run: Verification, corpus: Corpus, sampler: "_Sampler", splits: dict[str, Split]
) -> _Outcome:
    most = 1 if corpus.is_small() else None
    with start_workers(sampler, corpus.reader, run.executor, most, large_answers=True) as do:
        corpus.start_hashing()
        chunks = do(one_task_per_chunk(corpus.segments()))
        chunks = with_progress(chunks, corpus.total_bytes, run.progress)
        return _Comparer(splits).run(corpus.ledger().accepted(chunks))


def _compare_in_workers(
    run: Verification, corpus: Corpus, sampler: "_Sampler", splits: dict[str, Split]
) -> _Outcome:
    """On a cluster or in a job array, each worker compares a segment itself, so no ids travel."""
    segments = corpus.file_segments("--shard", _CHUNKS_IN_A_SEGMENT * corpus.reader.block_bytes)
    own = run.executor.own([segment.size for segment in segments])
    first_records = _first_records(run, corpus, segments, own)
    outcome = _Outcome()
    with run.executor.pool(partial(_compare_segment, sampler, _Comparer(splits))) as pool:
        corpus.start_hashing(run.own_inputs())
        tasks = ((number, segments[number], first_records[number]) for number in own)
        for done, found in enumerate(pool.map(tasks), 1):
            outcome.add(found)
            if outcome.fault:
                break
            if run.progress:
                run.progress(Progress(done / len(own), outcome.records))
    return outcome


def _first_records(
    run: Verification, corpus: Corpus, segments: list[FileSegment], own: range
) -> list[int]:
    """The manifest says where each input begins. Inside one, earlier segments are counted."""
    inputs = [segment.spans[0].number for segment in segments]
    wanted = {inputs[number] for number in own}
    counted = [n for n in range(own.stop - 1) if inputs[n] == inputs[n + 1] and inputs[n] in wanted]
    firsts = offsets_from([entry.records for entry in run.manifest.inputs])[inputs].tolist()
    with run.executor.pool(partial(_count_records, corpus.reader), len(counted) or 1) as pool:
        for number, records in zip(counted, pool.map(segments[n] for n in counted), strict=True):
            firsts[number + 1] = firsts[number] + records
    return list(firsts)


def _count_records(reader: Reader, segment: FileSegment) -> int:
    return sum(chunk.parse(reader.options).ended_records for chunk in segment.chunks(reader))


def _compare_segment(
    sampler: "_Sampler", comparer: "_Comparer", task: tuple[int, FileSegment, int]
) -> _Outcome:
    number, segment, first_record = task
    on_error = sampler.reader.options.on_error

    def chunks() -> Iterator[ParsedChunk[_Sample]]:
        record = first_record
        for chunk in answers(sampler, sampler.reader, PlanEntry(number, segment)):
            if chunk.is_fatal(on_error):
                hint = Hint("Verify without {--executor} and {--shard} to see the line.")
                where = Where(segment.spans[0].input.name)
                raise Error("damaged-input", "This input no longer reads as it did.", where, hint)
            chunk.first_record = record
            record += chunk.ended_records
            yield chunk

    return comparer.run(without_skipped_documents(chunks(), on_error))


@dataclass(frozen=True)
class _Sampler:
    """Has the reference encode a random `share` of a task's records."""

    reference: PlainReference
    reader: Reader
    share: float
    is_other_version: bool

    def __call__(self, task: Task) -> ParsedChunk[_Sample]:
        [chunk] = (each.parse(self.reader.options) for each in task.chunks(self.reader))
        draw = random.Random(task.name).random
        places = [place for place in range(len(chunk.records)) if draw() < self.share]
        if self.share < 1 and chunk.fragment in ("middle", "last"):
            places = []  # Its place is known only if all of the document before it was encoded.
        elif chunk.records and task.number == task.position == 0:
            places = sorted({0, *places})
        texts = [chunk.records[place] for place in places]
        try:
            expected = self.reference(texts, chunk.fragment, self.is_other_version)
        except Unreadable as failure:
            places, expected = [], self.reference([], None, False)
            chunk.failure = chunk.tallies[-1][0], failure
        for _, tally in chunk.tallies:
            tally.document_lines = []
        return chunk.with_records(_Sample(places, expected))


class _Comparer:
    def __init__(self, splits: dict[str, Split]) -> None:
        self._splits = splits
        self._orders: dict[str, tuple[Positions, MemoryIndex]] = {}
        self._outcome = _Outcome()
        # Of the long document that is under way: whether it is held out, and how many of its ids
        # were compared. That is None once a recent character has made it differ.
        self._held_out = np.zeros(0, bool)
        self._offset: int | None = 0

    def run(self, chunks: Iterable[ParsedChunk[_Sample]]) -> _Outcome:
        """Stops at the first fault."""
        self._outcome = _Outcome()
        for chunk in chunks:
            if chunk.records.places and (fault := self._fault_in(chunk)):
                self._outcome.fault = fault
                break
        return self._outcome

    def _fault_in(self, chunk: ParsedChunk[_Sample]) -> Finding | None:
        places, expected = chunk.records
        records = chunk.own_records()[places]
        begins_here = chunk.fragment in (None, "first")
        if begins_here:
            self._held_out, self._offset = expected.held_out | (chunk.split == "val"), 0
        for name, split in self._splits.items():
            own = np.flatnonzero(self._held_out == (name == "val"))
            documents = self._documents_from(split, records)
            self._outcome.matched[name] += len(documents) * begins_here
            fault = _miscount(split, documents, records[expected.owners[own]])
            if split.row_ends is not None and not fault:
                own, documents = _paired_by_content(split, documents, expected, own)
            if fault := fault or self._first_difference(chunk, own, split, documents):
                return fault
        self._outcome.records += len(np.unique(expected.owners)) * begins_here
        self._outcome.tokens += len(expected.ids)
        return None

    def _documents_from(self, split: Split, records: Positions) -> Positions:
        """The stored documents of these records, in the order of the records."""
        index, order = split.records, None
        assert index is not None
        if split.row_ends is not None:  # Packing changes the order.
            if split.name not in self._orders:
                stored = index.at(np.arange(len(index)))
                order = np.argsort(stored, kind="stable")
                self._orders[split.name] = order, MemoryIndex(stored[order])
            order, index = self._orders[split.name]
        firsts = documents_at(index, records - 1)
        counts = np.maximum(documents_at(index, records) - firsts, 0)
        places = spread_ranges(firsts, counts)
        return places if order is None else order[places]

    def _first_difference(
        self, chunk: ParsedChunk[_Sample], own: Positions, split: Split, documents: Positions
    ) -> Finding | None:
        expected = chunk.records.expected
        if chunk.fragment is None and _are_short_and_equal(expected, own, split, documents):
            return None
        for number, document in zip(own.tolist(), documents.tolist(), strict=True):
            if chunk.fragment is None:
                self._offset = 0
            if self._offset is None:
                continue
            tokens = slice(*expected.offsets[number : number + 2])
            ids, mask = (
                expected.ids[tokens],
                None if expected.mask is None else expected.mask[tokens],
            )
            ends_here = chunk.fragment in (None, "last")
            fault = _document_fault(split, document, ids, mask, self._offset, ends_here)
            character, doubtful_from = expected.recent.get(number, ("", sys.maxsize))
            if fault is None:
                self._offset += len(ids)
            elif fault.where and (fault.where.position or 0) - self._offset >= doubtful_from:
                self._outcome.by_version.append((fault, character))
                self._offset = None
            else:
                return fault
        return None


def _document_fault(
    split: Split,
    document: int,
    ids: NDArray[Any],
    mask: NDArray[Any] | None,
    offset: int,
    ends_here: bool,
) -> Finding | None:
    """Compares a stored document, from its token `offset` on, with what the reference gives."""
    start, stop = split.span(document)
    start = max(0, start) + offset
    # One more than expected is read, to see a stored document that goes on.
    stop = min(stop, start + len(ids) + ends_here)
    code, what, hint = "ids-differ", "ids", Hint("{} and {--prove all}.", REBUILD)
    found = first_difference(ids, split.ids.read(start, stop))
    if not found and mask is not None and split.mask is not None:
        code, what = "mask-differs", "trained tokens"
        found = first_difference(mask.astype(int), split.mask.read(start, stop).astype(int))
    if not found:
        return None
    position = offset + found.position
    message = (
        f"The reference gives other {what} for {document_name(document, split.name)}: they first "
        f"differ at token {position}"
    )
    before = ids[max(0, found.position - _IDS_SHOWN_BEFORE) : found.position].tolist()
    message += f", after {quoted(split.tokenizer.require().decode(before))}." if before else "."
    where = split.ids.where(document, position)
    return Finding(code, "fault", message, where, found.expected, found.actual, hint)


def _are_short_and_equal(
    expected: Expected, own: Positions, split: Split, documents: Positions
) -> bool:
    """Compares many short documents at once."""
    lengths = np.diff(expected.offsets)[own]
    if not len(own) or lengths.sum() > _SHORT_DOCUMENT_IDS * len(own):
        return False
    starts, stored_lengths = split.ids.spans(documents)
    is_inside = starts.min() >= 0 and (starts + lengths).max() <= len(split.ids)
    if not (is_inside and np.array_equal(lengths, stored_lengths)):
        return False
    ours, theirs = spread_ranges(expected.offsets[own], lengths), spread_ranges(starts, lengths)
    if not np.array_equal(expected.ids[ours], split.ids.take(theirs)):
        return False
    if expected.mask is None or split.mask is None:
        return True
    return np.array_equal(expected.mask[ours], split.mask.take(theirs))


def _miscount(split: Split, documents: Positions, expected_records: Positions) -> Finding | None:
    assert split.records is not None and split.history
    stored_records = split.records.at(documents)
    if np.array_equal(stored_records, expected_records):
        return None
    expected, stored = Counter(expected_records.tolist()), Counter(stored_records.tolist())
    record = min((expected - stored) + (stored - expected), default=int(stored_records.sum()))
    [source] = split.history.sources_of(np.array([record]), [], lines=True)
    message = f"The {split.name} split holds another number of documents than this record gives."
    counts = expected[record], stored[record]
    return Finding("count-mismatch", "fault", message, source.where, *counts, REBUILD + ".")


def _paired_by_content(
    split: Split, documents: Positions, expected: Expected, own: Positions
) -> tuple[Positions, Positions]:
    """Packing also changes the order of one record's documents, so both sides are sorted."""
    owners = expected.owners[own].tolist()

    def order(ids: Iterable[NDArray[Any]]) -> list[int]:
        keys = [
            (n, len(each), each.astype("<u4").tobytes())
            for n, each in zip(owners, ids, strict=True)
        ]
        return sorted(range(len(keys)), key=keys.__getitem__)

    ours = order(expected.ids[expected.offsets[n] : expected.offsets[n + 1]] for n in own)
    theirs = order(split.ids.read(*split.span(document)) for document in documents.tolist())
    return own[ours], documents[theirs]


def _version_warning(outcome: _Outcome, made_by: str | None, running: str) -> list[Finding]:
    if not outcome.by_version:
        return []
    first, character = outcome.by_version[0]
    message = (
        f"These ids come from {made_by}, and {running} gives others for "
        f"{count(len(outcome.by_version), 'document')}. Each holds a character that is new in "
        f"Unicode, such as U+{ord(character):04X}, and was compared only up to there."
    )
    hint = f"Verify with {made_by} to compare all. Serve the model with that version too."
    pair = first.expected, first.actual
    return [Finding("reference-differs", "warning", message, first.where, *pair, hint)]
