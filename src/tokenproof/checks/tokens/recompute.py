"""Encoding a folder's inputs again with the plain reference, and comparing with what is stored."""

import random
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain, islice, repeat
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from tokenproof.checks.inputs import REBUILD
from tokenproof.core.arrays import first_difference, spread_ranges
from tokenproof.core.progress import OnProgress
from tokenproof.core.report import Finding, Where
from tokenproof.core.wording import count
from tokenproof.encoders import reference
from tokenproof.encoders.characters import first_recent
from tokenproof.encoders.engine import Encoded
from tokenproof.jobs.tasks import (
    Task,
    one_task_per_chunk,
    start_workers,
    with_progress,
)
from tokenproof.layouts.stored import StoredTokens
from tokenproof.recipes.tokens.document_format import DocumentFormat
from tokenproof.recipes.tokens.reference import PlainEncoder, is_held_out
from tokenproof.recipes.tokens.stretches import STRETCH_CHARACTERS, stretches_of
from tokenproof.records.batch import Fragment, Unreadable
from tokenproof.records.chunks import ParsedChunk
from tokenproof.records.corpus import Corpus
from tokenproof.records.reader import Reader
from tokenproof.workers.executor import Executor

# About how much text a sample covers: a second or two of the reference's time.
SAMPLE_CHARACTERS = 20_000_000 if reference.IS_COMPILED else 2_000_000
# Long documents are cut elsewhere than `prepare` cut them, so that a wrong cut cannot hide.
OTHER_CUTS = 0.9
# How many ids before a character may change with it.
_IDS_OF_A_WORD = 16
# Longer documents are compared more quickly one by one.
_SHORT_DOCUMENT_IDS = 500


class Expected(NamedTuple):
    held_out: list[bool]
    # The places in the chunk of the documents that were sampled, and their ids.
    places: list[int]
    encoded: Encoded
    # Where another version of the reference made the folder: for a document with a recent
    # character, that character and the first of its ids that the character may have changed.
    recent: dict[int, tuple[str, int]]


@dataclass(frozen=True)
class Recomputer:
    """Gives the ids that the reference expects for a random `fraction` of a task's documents."""

    document_format: DocumentFormat
    reader: Reader
    fraction: float
    # The version of the reference that made the folder, if it is not the one that runs now.
    other_version: str | None = None

    def __call__(self, task: Task) -> ParsedChunk[Expected]:
        [chunk] = (each.parse(self.reader.options) for each in task.chunks(self.reader))
        texts, val = chunk.records, self.document_format.settings.val
        held_out = [is_held_out(text, val) if val else chunk.split == "val" for text in texts]
        draw = random.Random(task.name)
        chosen = [n for n in range(len(texts)) if draw.random() < self.fraction]
        if self.fraction < 1 and chunk.fragment in ("middle", "last"):
            chosen = []  # Its place is known only if all of the document before it was encoded.
        elif texts and task.number == task.position == 0 and self.fraction:
            chosen = sorted({0, *chosen})
        try:
            encoded = self._encoded([texts[n] for n in chosen], chunk.fragment)
        except Unreadable as failure:
            chosen, encoded = [], Encoded.from_lists([])
            chunk.failure = chunk.tallies[-1][0], failure
        recent = {}
        for n in chosen if self.other_version else ():
            if (place := first_recent(texts[n])) is not None:
                before = self._encoded([texts[n][:place]], chunk.fragment).ids
                recent[n] = texts[n][place], len(before) - _IDS_OF_A_WORD
        return chunk.with_records(Expected(held_out, chosen, encoded, recent))

    def _encoded(self, texts: list[str], fragment: Fragment) -> Encoded:
        stored = self.document_format
        plain = PlainEncoder(stored.file, stored.settings, stored.dropped_prefix)
        if fragment is None and max(map(len, texts), default=0) <= STRETCH_CHARACTERS:
            return Encoded.from_lists(list(map(plain.document_ids, texts)))
        arrays = [self._long_ids(plain, text, fragment) for text in texts]
        return Encoded.from_arrays(arrays) if arrays else Encoded.from_lists([])

    def _long_ids(self, plain: PlainEncoder, text: str, fragment: Fragment) -> NDArray[np.int64]:
        if fragment is None and len(text) <= STRETCH_CHARACTERS:
            return np.array(plain.document_ids(text), np.int64)
        before, after = self.document_format.frame()
        length = int(STRETCH_CHARACTERS * OTHER_CUTS)
        stretches = stretches_of(text, self.document_format.find_cut, length)
        lists = chain(
            [before if fragment in (None, "first") else []],
            (plain.text_ids(stretch, template=False) for stretch in stretches),
            [after if fragment in (None, "last") else []],
        )
        return np.concatenate([np.array(ids, np.int64) for ids in lists])


class Recomputed(NamedTuple):
    findings: list[Finding]
    documents: int
    tokens: int
    # The documents that differ from a recent character on, each with that character.
    by_version: Sequence[tuple[Finding, str]] = ()


def recompute(
    recomputer: Recomputer,
    corpus: Corpus,
    stored: dict[str, StoredTokens],
    executor: Executor,
    progress: OnProgress | None,
) -> Recomputed:
    """Stops at the first document that differs, as everything after it may be shifted."""
    comparer = Comparer(stored, dict.fromkeys(stored, 0), [each.name for each in corpus.inputs])
    most = 1 if corpus.is_small() else None
    with start_workers(recomputer, corpus.reader, executor, most, large_answers=True) as do:
        corpus.start_hashing()
        chunks = with_progress(
            do(one_task_per_chunk(corpus.segments())), corpus.total_bytes, progress
        )
        found = comparer.run(corpus.ledger().accepted(chunks))
    return found._replace(findings=found.findings or count_faults(stored, comparer.next_document))


def count_faults(stored: dict[str, StoredTokens], counted: Mapping[str, int]) -> list[Finding]:
    return [
        Finding(
            "count-mismatch",
            "fault",
            f"The inputs give another number of {split} documents than is stored.",
            Where(str(tokens.file_at(0))),
            counted[split],
            len(tokens.ends or ()),
        )
        for split, tokens in stored.items()
        if counted[split] != len(tokens.ends or ())
    ]


def version_warning(recomputer: Recomputer, found: Recomputed) -> list[Finding]:
    if not found.by_version:
        return []
    (first, character), made_by = found.by_version[0], recomputer.other_version
    message = (
        f"These ids come from {made_by}, and {recomputer.document_format.reference_name} gives "
        f"others for {count(len(found.by_version), 'document')}. Each holds a character that is "
        f"new in Unicode, such as U+{ord(character):04X}, and was compared only up to there."
    )
    hint = f"Verify with {made_by} to compare all. Serve the model with that version too."
    changed = {"code": "reference-differs", "severity": "warning", "message": message, "hint": hint}
    return [msgspec.structs.replace(first, **changed)]


@dataclass
class Comparer:
    stored: dict[str, StoredTokens]
    next_document: dict[str, int]
    input_names: Sequence[str] | Mapping[int, str]
    documents_compared: int = 0
    tokens_compared: int = 0
    # Of the long document that is under way: its split, and how many of its ids were compared.
    _split: str = "train"
    _offset: int = 0
    _by_version: list[tuple[Finding, str]] = field(default_factory=list)
    _has_parted: bool = False

    def run(self, chunks: Iterable[ParsedChunk[Expected]]) -> Recomputed:
        doubtful = (chunk for chunk in chunks if not self._is_all_equal(chunk))
        differences = (finding for chunk in doubtful for finding in self._differences(chunk))
        first = list(islice(differences, 1))
        return Recomputed(first, self.documents_compared, self.tokens_compared, self._by_version)

    def _is_all_equal(self, chunk: ParsedChunk[Expected]) -> bool:
        """Compares a chunk of whole documents at once, and counts them if none differs."""
        held_out, places, (ids, offsets), _ = chunk.records
        if chunk.fragment is not None or len(ids) > _SHORT_DOCUMENT_IDS * len(places):
            return False
        is_val, lengths, counts = np.array(held_out, bool), np.diff(offsets), {}
        for split, is_own in (("train", ~is_val), ("val", is_val)):
            if not (number := int(is_own.sum())):
                continue
            stored, first = self.stored[split], self.next_document[split]
            bounds, sampled = stored.bounds(first, first + number), is_own[places]
            if len(bounds) <= number or bounds.min() < 0 or bounds.max() > len(stored):
                return False
            own = (is_own.cumsum() - 1)[places][sampled]
            if not np.array_equal(np.diff(bounds)[own], lengths[sampled]):
                return False
            actual = stored.take(spread_ranges(bounds[own], lengths[sampled]))
            if not np.array_equal(actual, ids[sampled.repeat(lengths)]):
                return False
            counts[split] = first + number
        self.next_document |= counts
        self.documents_compared += len(places)
        self.tokens_compared += len(ids)
        return True

    def _differences(self, chunk: ParsedChunk[Expected]) -> Iterator[Finding]:
        encoded = chunk.records.encoded
        sampled = {place: encoded.of(n) for n, place in enumerate(chunk.records.places)}
        numbers = chain(*(repeat(number, tally.documents) for number, tally in chunk.tallies))
        is_end = chunk.fragment in (None, "last")
        for place, (held_out, number) in enumerate(
            zip(chunk.records.held_out, numbers, strict=True)
        ):
            if chunk.fragment in (None, "first"):
                self._split, self._offset = "val" if held_out else "train", 0
                self._has_parted = False
            if (expected := sampled.get(place)) is not None and not self._has_parted:
                recent = chunk.records.recent.get(place)
                yield from self._compare(expected, is_end, self.input_names[number], recent)
            self.next_document[self._split] += is_end

    def _compare(
        self, expected: NDArray[Any], is_end: bool, name: str, recent: tuple[str, int] | None
    ) -> Iterator[Finding]:
        stored, document = self.stored[self._split], self.next_document[self._split]
        bounds = stored.bounds(document, document + 1).tolist()
        start, stop = max(0, bounds[0]) + self._offset, bounds[-1]
        # One more than expected, to see a stored document that goes on.
        actual = stored.read(start, min(stop, start + len(expected) + is_end))
        self.documents_compared += self._offset == 0
        self.tokens_compared += len(expected)
        if difference := first_difference(expected, actual):
            position = self._offset + difference.position
            finding = Finding(
                "ids-differ",
                "fault",
                f"Document {document} of {self._split}, from {name}, is not what the reference "
                f"gives: they part at its token {position}.",
                Where(
                    str(stored.file_at(start + difference.position)), None, document, None, position
                ),
                difference.expected,
                difference.actual,
                f"{REBUILD} and --prove all.",
            )
            if recent and difference.position >= recent[1]:
                self._by_version.append((finding, recent[0]))
                self._has_parted = True
            else:
                yield finding
        self._offset += len(expected)
