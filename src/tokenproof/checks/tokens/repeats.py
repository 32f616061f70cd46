"""Filler and copies: long runs of one id, and files that hold the same ids as another."""

from collections import defaultdict

import numpy as np
import xxhash

from tokenproof.checks.tokens.ids import place_of
from tokenproof.core.report import Finding, Severity, Where
from tokenproof.layouts.stored import SLICE_ITEMS, FileArray, StoredTokens

# Text has long runs of spaces or dashes, but hardly at a file's very end, or of these ids.
_RUN_AT_END, _RUN_INSIDE = 128, 1024
_SHORTEST_COPY = 64


def padding(stored: StoredTokens, delimiter: int | None) -> list[Finding]:
    """A run of any id that ends a file, or a run of zeros or delimiters anywhere."""
    ends = (stop for stop, file in zip(stored.starts[1:], stored.files, strict=True) if file.length)
    for stop in ends:
        tail = stored.read(max(0, stop - _RUN_AT_END - 1), stop)
        if len(tail) > _RUN_AT_END and (tail[:-1] == tail[0]).all():
            return [_run_at(stored, stop - 2, delimiter)]
    for start, ids in stored.slices():
        rows = ids[: len(ids) // _RUN_INSIDE * _RUN_INSIDE].reshape(-1, _RUN_INSIDE)
        for row in np.flatnonzero(np.isin(rows[:, 0], [0, delimiter or 0])).tolist():
            if (rows[row] == rows[row, 0]).all():
                return [_run_at(stored, start + row * _RUN_INSIDE, delimiter)]
    return []


def copies(files: list[FileArray]) -> list[Finding]:
    """Only files of equal length that begin alike are read to their end."""
    alike, first_with = defaultdict(list), dict[bytes, FileArray]()
    for file in files:
        if file.length >= _SHORTEST_COPY:
            alike[file.length, file.values[:_SHORTEST_COPY].tobytes()].append(file)
    suspects = (file for group in alike.values() if len(group) > 1 for file in group)
    pairs = [(file, first_with.setdefault(_digest(file), file)) for file in suspects]
    repeated = [(file, first) for file, first in pairs if file is not first]
    if not repeated:
        return []
    (file, first), others = repeated[0], len(repeated) - 1
    message = f"This file holds the same ids as {first.path.name}."
    message += f" {others:,} more are copies too." if others else ""
    hint = "Remove the copy, and look for the file whose place it took."
    return [Finding("file-repeated", "fault", message, Where(str(file.path)), hint=hint)]


def _digest(file: FileArray) -> bytes:
    digest = xxhash.xxh3_128()
    for start in range(0, file.length, SLICE_ITEMS):
        digest.update(file.values[start : start + SLICE_ITEMS].tobytes())
    return digest.digest()


def _run_at(stored: StoredTokens, inside: int, delimiter: int | None) -> Finding:
    first = max(0, inside - SLICE_ITEMS)
    ids, token = stored.read(first, inside + SLICE_ITEMS), int(stored.read(inside, inside + 1)[0])
    others = first + np.flatnonzero(ids != token)
    start = int(others[others < inside].max(initial=first - 1)) + 1
    stop = int(others[others > inside].min(initial=first + len(ids)))
    message = f"The id {token} comes {stop - start:,} times in a row or more, as padding would."
    hint = "A model would be trained on these. Cut them off, or make the file again."
    # Text may end in a long run of another id, and lit-gpt fills up its last file on purpose.
    is_filler = token in (0, delimiter) and stored.layout != "litgpt"
    severity: Severity = "fault" if is_filler else "warning"
    return Finding("ids-padded", severity, message, place_of(stored, start), hint=hint)
