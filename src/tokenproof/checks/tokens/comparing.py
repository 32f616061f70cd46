"""Comparing the ids that the reference expects with those that are stored."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain, islice, repeat
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenproof.checks.inputs import REBUILD
from tokenproof.core.arrays import first_difference, spread_ranges
from tokenproof.core.report import Finding, Where
from tokenproof.encoders.engine import Encoded
from tokenproof.layouts.stored import StoredTokens
from tokenproof.records.chunks import ParsedChunk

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


class Recomputed(NamedTuple):
    findings: list[Finding]
    documents: int
    tokens: int
    # The documents that differ from a recent character on, each with that character.
    by_version: Sequence[tuple[Finding, str]] = ()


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
                f"gives: they first differ at token {position}.",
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
