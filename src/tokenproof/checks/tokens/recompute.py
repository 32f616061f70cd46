"""Encoding a folder's inputs again with the plain reference, and comparing with what is stored."""

import random
from dataclasses import dataclass
from itertools import chain

import msgspec
import numpy as np
from numpy.typing import NDArray

from tokenproof.checks.tokens.comparing import Comparer, Expected, Recomputed, count_faults
from tokenproof.core.progress import OnProgress
from tokenproof.core.report import Finding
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
# A character can change the ids of its whole word, which has at most about this many.
_IDS_OF_A_WORD = 16


@dataclass(frozen=True)
class Recomputer:
    """Encodes a random `fraction` of a task's documents with the reference."""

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
