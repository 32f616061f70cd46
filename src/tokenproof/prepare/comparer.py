"""Compares stored documents with those that a reference gives.

A stored document is looked up by the number of its record, so the stored order does not matter.
Token, chat and converted data all use this comparison.
"""

import sys
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenproof.base.arrays import first_difference, spread_ranges
from tokenproof.base.findings import Finding
from tokenproof.base.source import document_name
from tokenproof.base.wording import quoted
from tokenproof.dataset.split import Split
from tokenproof.dataset.stored import DocumentIndex, MemoryIndex, Positions, documents_at
from tokenproof.inputs.batch import Fragment

# Longer documents are compared more quickly one by one.
_SHORT_DOCUMENT_IDS = 500
_IDS_SHOWN_BEFORE = 8


class Expected(NamedTuple):
    """The documents that the reference gives for some records. A record may give several."""

    ids: NDArray[Any]
    offsets: Positions
    mask: NDArray[np.bool_] | None
    # For each document: the index of its record in the sample, and whether --val holds it out.
    owners: Positions
    held_out: NDArray[np.bool_]
    # For each document with a character that is new in Unicode: that character, and the position of
    # the first id that it may have changed.
    recent: dict[int, tuple[str, int]]


class Sample(NamedTuple):
    """Ascending record numbers, and the documents that `split` must hold for them."""

    records: Positions
    expected: Expected
    split: str
    # Set if this is one stretch of a long document.
    fragment: Fragment = None


@dataclass
class Comparison:
    fault: Finding | None = None
    records: int = 0
    tokens: int = 0
    # By split, how many stored documents were found.
    matched: Counter[str] = field(default_factory=Counter)
    # Documents that differ only after a character that is new in Unicode, with that character.
    by_version: list[tuple[Finding, str]] = field(default_factory=list)

    def add(self, other: "Comparison") -> None:
        self.fault = self.fault or other.fault
        self.records += other.records
        self.tokens += other.tokens
        self.matched += other.matched
        self.by_version += other.by_version


class DocumentsByRecord:
    """Looks documents up by record. `records` is in ascending order, unless `is_reordered`."""

    def __init__(self, records: DocumentIndex, is_reordered: bool) -> None:
        self._records = records
        self._is_reordered = is_reordered
        self._order: Positions | None = None

    def __call__(self, records: Positions) -> Positions:
        """The documents of these records, in the order of the records."""
        if self._is_reordered and self._order is None:
            stored = self._records.at(np.arange(len(self._records)))
            self._order = np.argsort(stored, kind="stable")
            self._records = MemoryIndex(stored[self._order])
        firsts = documents_at(self._records, records - 1)
        counts = np.maximum(documents_at(self._records, records) - firsts, 0)
        places = spread_ranges(firsts, counts)
        return places if self._order is None else self._order[places]


class Comparer:
    """`reference` is the reference's name in findings, and `hint` says how to rebuild the data."""

    def __init__(self, splits: dict[str, Split], reference: str, hint: str) -> None:
        self._splits, self._reference, self._hint = splits, reference, hint
        self._documents_of: dict[str, DocumentsByRecord] = {}
        self._comparison = Comparison()
        # The split of the current long document, and how many of its ids were compared so far.
        # `_offset` is None once a character that is new in Unicode has made the document differ.
        self._in_split = np.zeros(0, str)
        self._offset: int | None = 0

    def __call__(self, samples: Iterable[Sample]) -> Comparison:
        """Stops at the first fault."""
        self._comparison = Comparison()
        for sample in samples:
            self._comparison.fault = self._fault_in(sample)
            if self._comparison.fault:
                break
        return self._comparison

    def _fault_in(self, sample: Sample) -> Finding | None:
        records, expected = sample.records, sample.expected
        begins_here = sample.fragment in (None, "first")
        if begins_here:
            self._in_split = np.where(expected.held_out, "val", sample.split)
            self._offset = 0
        for name, split in self._splits.items():
            own = np.flatnonzero(self._in_split == name)
            documents = self._stored_documents(split, records)
            if begins_here:
                self._comparison.matched[name] += len(documents)
            if fault := self._miscount(split, documents, records[expected.owners[own]]):
                return fault
            if split.is_reordered and len(own) > len(np.unique(expected.owners[own])):
                own, documents = _paired_by_content(split, documents, expected, own)
            if fault := self._first_difference(sample, own, split, documents):
                return fault
        if begins_here:
            self._comparison.records += len(np.unique(expected.owners))
        self._comparison.tokens += len(expected.ids)
        return None

    def _stored_documents(self, split: Split, records: Positions) -> Positions:
        if split.name not in self._documents_of:
            assert split.records is not None
            self._documents_of[split.name] = DocumentsByRecord(split.records, split.is_reordered)
        return self._documents_of[split.name](records)

    def _miscount(self, split: Split, documents: Positions, wanted: Positions) -> Finding | None:
        assert split.records is not None and split.history
        stored_records = split.records.at(documents)
        if np.array_equal(stored_records, wanted):
            return None
        expected, stored = Counter(wanted.tolist()), Counter(stored_records.tolist())
        record = min((expected - stored) + (stored - expected), default=int(stored_records.sum()))
        [source] = split.history.sources_of(np.array([record]), [], lines=True)
        message = (
            f"The {split.name} split holds another number of documents than this record gives."
        )
        counts = expected[record], stored[record]
        return Finding("count-mismatch", "fault", message, source.where, *counts, self._hint)

    def _first_difference(
        self, sample: Sample, own: Positions, split: Split, documents: Positions
    ) -> Finding | None:
        expected = sample.expected
        if sample.fragment is None and _are_short_and_equal(expected, own, split, documents):
            return None
        for number, document in zip(own.tolist(), documents.tolist(), strict=True):
            if sample.fragment is None:
                self._offset = 0
            if self._offset is None:
                continue
            tokens = slice(*expected.offsets[number : number + 2])
            ids = expected.ids[tokens]
            mask = None if expected.mask is None else expected.mask[tokens]
            ends_here = sample.fragment in (None, "last")
            fault = self._document_fault(split, document, ids, mask, ends_here)
            character, doubtful_from = expected.recent.get(number, ("", sys.maxsize))
            if fault is None:
                self._offset += len(ids)
            elif fault.where and (fault.where.position or 0) - self._offset >= doubtful_from:
                self._comparison.by_version.append((fault, character))
                self._offset = None
            else:
                return fault
        return None

    def _document_fault(
        self,
        split: Split,
        document: int,
        ids: NDArray[Any],
        mask: NDArray[Any] | None,
        ends_here: bool,
    ) -> Finding | None:
        offset = self._offset or 0
        start, stop = split.span(document)
        start = max(0, start) + offset
        # Read one id more than expected, to notice a stored document that is too long.
        stop = min(stop, start + len(ids) + ends_here)
        code, what = "ids-differ", "ids"
        found = first_difference(ids, split.ids.read(start, stop))
        if not found and mask is not None and split.mask is not None:
            code, what = "mask-differs", "trained tokens"
            found = first_difference(mask.astype(int), split.mask.read(start, stop).astype(int))
        if not found:
            return None
        position = offset + found.position
        name = document_name(document, split.name)
        message = f"{self._reference} gives other {what} for {name}"
        message += f": they first differ at token {position}"
        before = ids[max(0, found.position - _IDS_SHOWN_BEFORE) : found.position]
        decoder = split.decoder([])
        if len(before) and decoder and decoder.can_decode(before):
            message += f", after {quoted(decoder.decode(before.tolist()))}"
        where = split.ids.where(document, position)
        return Finding(
            code, "fault", f"{message}.", where, found.expected, found.actual, self._hint
        )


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


def _paired_by_content(
    split: Split, documents: Positions, expected: Expected, own: Positions
) -> tuple[Positions, Positions]:
    """The order of one record's documents has changed too, so both sides are sorted."""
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
