"""Encoding a folder's inputs again with the plain reference, and comparing with what is stored."""

import random
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import chain, islice, repeat
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenproof.core.arrays import first_difference
from tokenproof.core.progress import OnProgress
from tokenproof.core.report import Finding, Where
from tokenproof.encoders import reference
from tokenproof.layouts.stored import StoredTokens
from tokenproof.recipes.tokens.reference import PlainEncoder, is_held_out
from tokenproof.recipes.tokens.scheme import Scheme
from tokenproof.recipes.tokens.stretches import STRETCH_CHARACTERS, stretches_of
from tokenproof.records.batch import Tally
from tokenproof.records.corpus import Corpus
from tokenproof.records.ledger import Ledger
from tokenproof.records.parts import Part
from tokenproof.shards.executor import Executor
from tokenproof.shards.scan import Handled, scan

# About how much text a sample covers: a second or two of the reference's time.
SAMPLE_CHARACTERS = 20_000_000 if reference.IS_COMPILED else 2_000_000
# Long documents are cut elsewhere than `prepare` cut them, so that a wrong cut cannot hide.
OTHER_CUTS = 0.9


class Expected(NamedTuple):
    held_out: list[bool]
    # By the document's place in its part; only those that were sampled.
    ids: dict[int, NDArray[np.int64]]


@dataclass(frozen=True)
class Recomputer:
    scheme: Scheme
    share: float

    def __call__(self, name: str, part: Part) -> tuple[list[Tally], Expected]:
        texts, tallies = part.parse(self.scheme.settings)
        fraction = self.scheme.settings.val
        held_out = [is_held_out(t, fraction) if fraction else part.split == "val" for t in texts]
        draw = random.Random(name)
        chosen = [n for n in range(len(texts)) if draw.random() < self.share]
        if self.share < 1 and part.fragment in ("middle", "last"):
            chosen = []  # Its place is known only if all of the document before it was encoded.
        elif texts and name == "0-0" and self.share:
            chosen = sorted({0, *chosen})
        ids = {n: np.array(self._ids(texts[n], part), np.int64) for n in chosen}
        return tallies, Expected(held_out, ids)

    def _ids(self, text: str, part: Part) -> NDArray[np.int64] | list[int]:
        plain = PlainEncoder(self.scheme.file, self.scheme.settings)
        if part.fragment is None and len(text) <= STRETCH_CHARACTERS:
            return plain.document_ids(text)
        before, after = self.scheme.frame()
        stretches = stretches_of(text, self.scheme.find_cut, int(STRETCH_CHARACTERS * OTHER_CUTS))
        lists = chain(
            [before if part.fragment in (None, "first") else []],
            (plain.text_ids(stretch, template=False) for stretch in stretches),
            [after if part.fragment in (None, "last") else []],
        )
        return np.concatenate([np.array(ids, np.int64) for ids in lists])


class Recomputed(NamedTuple):
    findings: list[Finding]
    documents: int
    tokens: int


def recompute(
    scheme: Scheme,
    corpus: Corpus,
    stored: dict[str, StoredTokens],
    share: float,
    executor: Executor,
    progress: OnProgress | None,
) -> Recomputed:
    """Stops at the first document that differs, as everything after it may be shifted."""
    comparer = Comparer(stored, dict.fromkeys(stored, 0), [s.name for s in corpus.sources])
    ledger = Ledger(corpus.sources, corpus.options.on_error)
    work = Recomputer(scheme, share)
    with closing(scan(corpus, work, ledger, executor, progress, small_results=False)) as results:
        found = comparer.run(results)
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


@dataclass
class Comparer:
    stored: dict[str, StoredTokens]
    next_document: dict[str, int]
    source_names: Sequence[str] | Mapping[int, str]
    documents_compared: int = 0
    tokens_compared: int = 0
    # Of the long document that is under way: its split, and how many of its ids were compared.
    _split: str = "train"
    _offset: int = 0

    def run(self, results: Iterable[Handled[Expected]]) -> Recomputed:
        differences = (finding for handled in results for finding in self._differences(handled))
        first = list(islice(differences, 1))
        return Recomputed(first, self.documents_compared, self.tokens_compared)

    def _differences(self, handled: Handled[Expected]) -> Iterator[Finding]:
        sources = chain(*map(repeat, handled.sources, (t.documents for t in handled.tallies)))
        is_end = handled.fragment in (None, "last")
        for place, (held_out, source) in enumerate(
            zip(handled.value.held_out, sources, strict=True)
        ):
            if handled.fragment in (None, "first"):
                self._split, self._offset = "val" if held_out else "train", 0
            if (expected := handled.value.ids.get(place)) is not None:
                yield from self._compare(expected, is_end, self.source_names[source])
            self.next_document[self._split] += is_end

    def _compare(self, expected: NDArray[np.int64], is_end: bool, source: str) -> Iterator[Finding]:
        stored, document = self.stored[self._split], self.next_document[self._split]
        bounds = stored.bounds(document, document + 1).tolist()
        start, stop = max(0, bounds[0]) + self._offset, bounds[-1]
        # One more than expected, to see a stored document that goes on.
        actual = stored.read(start, min(stop, start + len(expected) + is_end))
        self.documents_compared += self._offset == 0
        self.tokens_compared += len(expected)
        if difference := first_difference(expected, actual):
            position = self._offset + difference.position
            yield Finding(
                "ids-differ",
                "fault",
                f"Document {document} of {self._split}, from {source}, is not what the reference "
                f"gives: they part at its token {position}.",
                Where(
                    str(stored.file_at(start + difference.position)), None, document, None, position
                ),
                difference.expected,
                difference.actual,
                "Run the same prepare command to rebuild it.",
            )
        self._offset += len(expected)
