"""Validation documents that are also in the training set."""

from collections import Counter
from collections.abc import Iterator

import numpy as np
import xxhash

from tokenproof.base.findings import Finding
from tokenproof.base.hints import Hint
from tokenproof.base.source import document_name
from tokenproof.dataset.stored import SLICE_ITEMS, Positions, StoredTokens

# Shorter documents, such as an empty one or "Yes.", recur by chance.
SHORTEST_TOKENS = 8


def leak_into_train(train: StoredTokens, held_out: StoredTokens, name: str) -> list[Finding]:
    """Report held-out documents that are also in `train`. Memory grows only with `held_out`."""
    first_with: dict[bytes, int] = {}
    copies: Counter[bytes] = Counter()
    lengths = set()
    for document, length, digest in _digests(held_out, None):
        first_with.setdefault(digest, document)
        copies[digest] += 1
        lengths.add(length)
    leaked: dict[bytes, int] = {}
    for document, _, digest in _digests(train, np.array(sorted(lengths), np.int64)):
        if digest in first_with:
            leaked.setdefault(digest, document)
    if not leaked:
        return []
    digest = min(leaked, key=first_with.__getitem__)
    document = first_with[digest]
    message = (
        f"{sum(copies[d] for d in leaked):,} of {len(held_out.ends or ()):,} {name} documents "
        f"are also in train. This one is the same as {document_name(leaked[digest], 'train')}."
    )
    hint = Hint("Remove them from one side, or split by a hash of the text, as {--val} does.")
    return [Finding("val-in-train", "fault", message, held_out.where(document), hint=hint)]


def _digests(stored: StoredTokens, lengths: Positions | None) -> Iterator[tuple[int, int, bytes]]:
    for first, bounds in stored.bound_slices():
        sizes = np.diff(bounds)
        wanted = sizes >= SHORTEST_TOKENS if lengths is None else np.isin(sizes, lengths)
        for place in np.flatnonzero(wanted).tolist():
            start, stop = bounds[place : place + 2].tolist()
            digest = xxhash.xxh3_128()
            for at in range(start, stop, SLICE_ITEMS):
                digest.update(stored.read(at, min(stop, at + SLICE_ITEMS)).astype("<u4").data)
            yield first + place, stop - start, digest.digest()
