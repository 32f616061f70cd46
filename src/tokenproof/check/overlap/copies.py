"""`check overlap` alone: documents whose ids are those of an earlier one.

It needs at most 24 bytes per document. Documents with equal hashes are then compared id by id.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from tokenproof.base.arrays import offsets_from, spread_ranges
from tokenproof.base.findings import Finding, Severity
from tokenproof.base.progress import OnProgress, Progress
from tokenproof.base.source import Source, document_name
from tokenproof.base.wording import count, percent
from tokenproof.check.overlap.figures import DROP_THEM, CopyExample, CopyFigures, Overlap
from tokenproof.dataset.leaks import SHORTEST_TOKENS
from tokenproof.dataset.split import Split
from tokenproof.dataset.stored import Positions, StoredTokens
from tokenproof.dataset.views import concat
from tokenproof.jobs.workers.executor import Executor, Shard

_TASK_TOKENS = 1 << 22
_AT_ONCE, _SHORT_TOKENS = 1 << 12, 128
_EXAMPLES = 5
# The hash of a document that belongs to another shard.
_NOT_OURS = 0


class Copies(NamedTuple):
    """Documents are numbered through all splits."""

    documents: Positions
    originals: Positions


def check_copies(
    splits: list[Split], executor: Executor, progress: OnProgress | None, findings: list[Finding]
) -> Overlap:
    stored = concat(splits).indexed
    copies = _copies(stored, _all_hashes(stored, executor, progress))
    firsts = offsets_from(list(map(len, splits)))

    parts = [part for split in splits for part in split.parts]
    part_firsts = offsets_from(list(map(len, parts)))
    are_several = len({part.dataset for part in parts}) > 1

    def located(number: int) -> tuple[Split, int]:
        owner = int(np.searchsorted(firsts, number, "right")) - 1
        return splits[owner], int(number - firsts[owner])

    def entry_of(number: int) -> dict[str, Any]:
        split, document = located(number)
        return next(split.entries([document], findings, are_several))

    def name_of(number: int) -> str:
        owner = int(part_firsts.searchsorted(number, "right")) - 1
        place = parts[owner].name + (f" of {parts[owner].dataset}" if are_several else "")
        return document_name(int(number - part_firsts[owner]), place)

    def listed() -> Iterator[dict[str, Any]]:
        originals = map(name_of, copies.originals)
        groups = np.split(copies.documents, copies.documents.searchsorted(firsts[1:-1]))
        for split, first, own in zip(splits, firsts, groups, strict=False):
            for entry in split.entries(own - first, findings, are_several):
                yield entry | {"reason": f"is a copy of {next(originals)}"}

    pairs = zip(copies.documents[:_EXAMPLES], copies.originals, strict=False)
    examples = [CopyExample(entry_of(copy), entry_of(original)) for copy, original in pairs]
    slices = (copies.documents[n : n + _AT_ONCE] for n in range(0, len(copies.documents), _AT_ONCE))
    tokens = sum(int(stored.spans(some)[1].sum()) for some in slices)

    def finding(place: int, code: str, severity: Severity, summary: str) -> Finding:
        split, document = located(copies.documents[place])
        message = f"{summary} This one is the same as {name_of(copies.originals[place])}."
        source = Source.of(entry_of(copies.documents[place]))
        where = source.where if source.file else split.indexed.where(document)
        return Finding(code, severity, message, where, hint=DROP_THEM)

    held_out = copies.documents.searchsorted(firsts[1])
    own_splits, their_splits = (firsts.searchsorted(each[held_out:], "right") for each in copies)
    is_long = stored.spans(copies.documents[held_out:])[1] >= SHORTEST_TOKENS
    leaks = held_out + np.flatnonzero((own_splits != their_splits) & is_long)
    if len(leaks):
        summary = f"Another split has a copy of {count(len(leaks), 'held-out document')}."
        findings.append(finding(leaks[0], "val-in-train", "fault", summary))
    if len(copies.documents) > len(leaks):
        summary = (
            f"The data has {count(len(copies.documents), 'copy', 'copies')} of earlier documents, "
            f"with {percent(tokens / max(1, len(stored)))} of its tokens."
        )
        findings.append(finding(0, "documents-repeated", "warning", summary))
    figures = CopyFigures(
        documents=int(firsts[-1]),
        tokens=len(stored),
        documents_found=len(copies.documents),
        tokens_found=tokens,
        examples=examples,
    )
    return Overlap(figures, listed())


def _all_hashes(
    stored: StoredTokens, executor: Executor, progress: OnProgress | None
) -> NDArray[np.uint64]:
    hashes = np.empty(len(stored.ends or ()), np.uint64)
    groups = stored.document_groups(_TASK_TOKENS)
    hash_group = partial(_hashes, stored, executor.shard or Shard(0, 1))
    with executor.pool(hash_group, len(groups)) as pool:
        for group, own in zip(groups, pool.map(groups), strict=True):
            hashes[group.start : group.stop] = own
            if progress:
                progress(Progress(group.stop / len(hashes), group.stop))
    return hashes


def _hashes(stored: StoredTokens, shard: Shard, documents: range) -> NDArray[np.uint64]:
    """Hash this shard's documents. Shards are chosen by length, so copies share a shard."""
    bounds = stored.bounds(documents.start, documents.stop)
    own = np.flatnonzero(np.diff(bounds) % shard.total == shard.number)
    hashes = np.full(len(documents), _NOT_OURS, np.uint64)
    # Only a group's first document can be long. Just its start and its length are hashed.
    is_long = bounds[1] - bounds[0] > _TASK_TOKENS
    reads = [own[own == 0], own[own > 0]] if is_long else [own]
    for some in reads:
        if len(some):
            starts, lengths = bounds[some], np.diff(bounds)[some]
            stops = starts + np.minimum(lengths, _TASK_TOKENS)
            first = int(starts[0])
            ids = stored.read(first, int(stops[-1])).astype(stored.dtype, copy=False).data
            spans = map(slice, (starts - first).tolist(), (stops - first).tolist())
            digests = map(xxhash.xxh3_64_intdigest, map(ids.__getitem__, spans), lengths.tolist())
            hashes[some] = np.fromiter(digests, np.uint64, len(some)) | np.uint64(1)
    stored.release(int(bounds[0]), int(bounds[-1]))
    return hashes


def _copies(stored: StoredTokens, hashes: NDArray[np.uint64]) -> Copies:
    originals = _first_with_same_hash(hashes)
    # For the first document with each hash: the later ones with that hash but different ids.
    others: dict[int, list[int]] = {}
    for first in range(0, len(originals), _AT_ONCE):
        documents = first + np.flatnonzero(originals[first : first + _AT_ONCE] >= 0)
        for document in documents[~_are_equal(stored, documents, originals[documents])].tolist():
            distinct = others.setdefault(int(originals[document]), [])
            is_same = _are_equal(stored, np.array(distinct, int), np.full(len(distinct), document))
            if is_same.any():
                originals[document] = distinct[is_same.argmax()]
            else:
                originals[document] = -1
                distinct.append(document)
        stored.release(0, len(stored) if len(documents) else 0)
    documents = np.flatnonzero(originals >= 0)
    return Copies(documents, originals[documents])


def _first_with_same_hash(hashes: NDArray[np.uint64]) -> Positions:
    """For each document, the first earlier one with its hash, or -1. It overwrites `hashes`."""
    order = np.argsort(hashes, kind="stable")
    hashes.sort()
    repeats = np.append(False, hashes[1:] == hashes[:-1])[: len(hashes)] & (hashes != _NOT_OURS)
    originals, leaders = hashes.view(np.int64), np.zeros(1, np.int64)
    for first in range(0, len(order), _AT_ONCE):
        places = np.arange(first, min(first + _AT_ONCE, len(order)))
        leaders = np.maximum.accumulate(np.where(repeats[places], leaders[-1], places))
        originals[order[places]] = np.where(repeats[places], order[leaders], -1)
    return originals


def _are_equal(stored: StoredTokens, ones: Positions, others: Positions) -> NDArray[np.bool_]:
    starts, lengths = stored.spans(ones)
    their_starts, their_lengths = stored.spans(others)
    are_equal: NDArray[np.bool_] = lengths == their_lengths
    # Short documents are compared all at once, with a position for each of their tokens.
    short = np.flatnonzero(are_equal & (lengths <= _SHORT_TOKENS))
    ids = [stored.take(spread_ranges(s[short], lengths[short])) for s in (starts, their_starts)]
    are_equal[short.repeat(lengths[short])[ids[0] != ids[1]]] = False
    for n in np.flatnonzero(are_equal & (lengths > _SHORT_TOKENS)).tolist():
        ours, theirs = (
            stored.slices(int(s[n]), int(s[n] + lengths[n])) for s in (starts, their_starts)
        )
        are_equal[n] = all(np.array_equal(a[1], b[1]) for a, b in zip(ours, theirs, strict=True))
    return are_equal
