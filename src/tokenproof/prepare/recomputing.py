"""Encoding a sample of a folder's records again with the plain reference, and comparing."""

import random
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Protocol

from tokenproof.base.arrays import offsets_from
from tokenproof.base.findings import Error, Finding, Where
from tokenproof.base.hints import Hint
from tokenproof.base.progress import Progress
from tokenproof.base.wording import count
from tokenproof.inputs.batch import Fragment, Unreadable
from tokenproof.inputs.chunks import FileSegment, ParsedChunk
from tokenproof.inputs.corpus import Corpus
from tokenproof.inputs.ledger import without_skipped_documents
from tokenproof.inputs.reader import Reader
from tokenproof.jobs.tasks import (
    PlanEntry,
    Task,
    answers,
    one_task_per_chunk,
    start_workers,
    with_progress,
)
from tokenproof.prepare.comparer import Comparer, Comparison, Expected, Sample
from tokenproof.prepare.verification import REBUILD, FolderFigures, Verification
from tokenproof.tokenizer.json_tokenizer import IS_COMPILED

# About how much text a sample covers: a second or two of the reference's time.
SAMPLE_CHARACTERS = 20_000_000 if IS_COMPILED else 2_000_000
# A character can change the ids of its whole word, which rarely has more ids than this.
IDS_OF_A_WORD = 16
_CHUNKS_IN_A_SEGMENT = 8


class PlainReference(Protocol):
    @property
    def name(self) -> str:
        """Its library and version."""

    def __call__(self, texts: list[str], fragment: Fragment, finds_recent: bool) -> Expected: ...


class _Encoded(NamedTuple):
    # The indexes of the sampled texts in their chunk.
    places: list[int]
    expected: Expected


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
    if any(entry.in_val for entry in run.manifest.inputs):
        corpus.hold_out_validation_documents()
    compare = Comparer(splits, "The reference", Hint("{} and {--prove all}.", REBUILD))
    # Under --limit the inputs are read in one run, so every shard does all of this.
    if run.executor.is_spread and reader.options.limit is None:
        outcome = _compare_in_workers(run, corpus, sampler, compare)
    else:
        outcome = _compare_here(run, corpus, sampler, compare)

    assert isinstance(run.figures, FolderFigures)
    run.figures.reference = reference.name
    run.figures.documents_recomputed = outcome.records
    run.figures.tokens_recomputed = outcome.tokens
    if outcome.fault:
        return [outcome.fault]
    findings = _version_warning(outcome, made_by, reference.name)
    if share < 1 or run.executor.shard is not None:
        return findings
    for name, split in splits.items():
        if (matched := outcome.matched[name]) != len(split):
            message = f"The {name} split holds documents that no record gives."
            where = Where(str(split.ids.file_at(0)))
            findings.append(Finding("count-mismatch", "fault", message, where, matched, len(split)))
    return findings


def _compare_here(
    run: Verification, corpus: Corpus, sampler: "_Sampler", compare: Comparer
) -> Comparison:
    most = 1 if corpus.is_small() else None
    with start_workers(sampler, corpus.reader, run.executor, most, large_answers=True) as do:
        corpus.start_hashing()
        chunks = do(one_task_per_chunk(corpus.segments()))
        chunks = with_progress(chunks, corpus.total_bytes, run.progress)
        return compare(_samples(corpus.ledger().accepted(chunks)))


def _compare_in_workers(
    run: Verification, corpus: Corpus, sampler: "_Sampler", compare: Comparer
) -> Comparison:
    """On a cluster or in a job array, workers also compare, so that no ids are sent back."""
    segments = corpus.file_segments("--shard", _CHUNKS_IN_A_SEGMENT * corpus.reader.block_bytes)
    own = run.executor.own([segment.size for segment in segments])
    first_records = _first_records(run, corpus, segments, own)
    outcome = Comparison()
    with run.executor.pool(partial(_compare_segment, sampler, compare)) as pool:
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
    """Each segment's first record. Inside an input, the earlier segments must be counted."""
    inputs = [segment.spans[0].number for segment in segments]
    wanted = {inputs[number] for number in own}
    counted = [n for n in range(own.stop - 1) if inputs[n] == inputs[n + 1] and inputs[n] in wanted]
    firsts = offsets_from([entry.records for entry in run.manifest.inputs])[inputs].tolist()
    with run.executor.pool(partial(_count_records, corpus.reader), len(counted) or 1) as pool:
        for number, records in zip(counted, pool.map(segments[n] for n in counted), strict=True):
            firsts[number + 1] = firsts[number] + records
    return list(firsts)


def _count_records(reader: Reader, segment: FileSegment) -> int:
    return sum(chunk.parse(reader).ended_records for chunk in segment.chunks(reader))


def _compare_segment(
    sampler: "_Sampler", compare: Comparer, task: tuple[int, FileSegment, int]
) -> Comparison:
    number, segment, first_record = task
    on_error = sampler.reader.options.on_error

    def chunks() -> Iterator[ParsedChunk[_Encoded]]:
        record = first_record
        for chunk in answers(sampler, sampler.reader, PlanEntry(number, segment)):
            if chunk.is_fatal(on_error):
                hint = Hint("Verify without {--executor} and {--shard} to see the line.")
                where = Where(segment.spans[0].input.name)
                raise Error("damaged-input", "This input no longer reads as it did.", where, hint)
            chunk.first_record = record
            record += chunk.ended_records
            yield chunk

    return compare(_samples(without_skipped_documents(chunks(), on_error)))


@dataclass(frozen=True)
class _Sampler:
    """Has the reference encode a random `share` of a task's records."""

    reference: PlainReference
    reader: Reader
    share: float
    is_other_version: bool

    def __call__(self, task: Task) -> ParsedChunk[_Encoded]:
        [chunk] = (each.parse(self.reader) for each in task.chunks(self.reader))
        draw = random.Random(task.name).random
        places = [place for place in range(len(chunk.records)) if draw() < self.share]
        if self.share < 1 and chunk.fragment in ("middle", "last"):
            places = []  # Its offset is known only if all earlier fragments were encoded.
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
        return chunk.with_records(_Encoded(places, expected))


def _samples(chunks: Iterable[ParsedChunk[_Encoded]]) -> Iterator[Sample]:
    for chunk in chunks:
        places, expected = chunk.records
        if places:
            yield Sample(chunk.own_records()[places], expected, chunk.split, chunk.fragment)


def _version_warning(outcome: Comparison, made_by: str | None, running: str) -> list[Finding]:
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
