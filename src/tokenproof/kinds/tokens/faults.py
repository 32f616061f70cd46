"""The faults that token files show by themselves: in their ids, delimiters, padding and lengths."""

from collections import defaultdict

import numpy as np
import xxhash

from tokenproof.core.findings import Finding, Severity, Where
from tokenproof.core.hints import Hint
from tokenproof.dataset.delimiters import Delimiter, evident_delimiter
from tokenproof.dataset.lengths import length_counts
from tokenproof.dataset.stored import SLICE_ITEMS, FileArray, StoredTokens

_UINT16 = 1 << 16
_LARGER_THAN_ANY_VOCABULARY = 1 << 24
# So many ids in the last quarter below 65,536, and none above, do not happen by chance.
_HIGH_IDS_AS_EVIDENCE = 100
# Text has long runs of spaces or dashes, but hardly at a file's very end, or of these ids.
_RUN_AT_END, _RUN_INSIDE = 128, 1024
_SHORTEST_COPY = 64
_SHORTEST_LIMIT = 30
_FEWEST_CUT = 5
_NEIGHBOURS = 16


def id_faults(stored: StoredTokens, vocabulary_size: int | None) -> list[Finding]:
    limit = vocabulary_size or _LARGER_THAN_ANY_VOCABULARY
    outside, first_outside, largest, high = 0, 0, 0, 0
    for start, ids in stored.slices():
        largest = max(largest, top := int(ids.max()))
        if top >= limit or ids.min() < 0:
            wrong = (ids >= limit) | (ids < 0)
            first_outside = first_outside if outside else start + int(wrong.argmax())
            outside += int(wrong.sum())
        if high < _HIGH_IDS_AS_EVIDENCE:
            high += int(np.count_nonzero(ids >= _UINT16 * 3 // 4))
    findings = [_outside(stored, first_outside, outside, vocabulary_size)] if outside else []
    return findings + _wrapped(stored, vocabulary_size, largest, high)


def _outside(stored: StoredTokens, position: int, count: int, size: int | None) -> Finding:
    return Finding(
        "id-out-of-range",
        "fault",
        f"{count:,} of the ids {'is' if count == 1 else 'are'} outside "
        f"{'the' if size else 'any'} vocabulary. The first is here.",
        stored.where_at(position),
        f"0 to {size - 1}" if size else None,
        int(stored.read(position, position + 1)[0]),
        "The file was made with another tokenizer, is read at the wrong width, or is corrupt.",
    )


def _wrapped(stored: StoredTokens, size: int | None, largest: int, high: int) -> list[Finding]:
    where = Where(str(stored.file_at(0)))
    if size is None:
        if not _UINT16 - 256 <= largest < _UINT16:
            return []
        message = f"The ids reach {largest:,} and stop, as they do when larger ones have wrapped."
        return [
            Finding(
                "ids-wrapped", "warning", message, where, hint=Hint("Pass {--tokenizer} to tell.")
            )
        ]
    if size <= _UINT16 or largest >= _UINT16:
        return []
    if stored.dtype.itemsize <= 2:
        cause = f"{stored.dtype.name} cannot hold them"
    elif size > _UINT16 * 5 // 4 and high >= _HIGH_IDS_AS_EVIDENCE:
        cause = "none here is above 65,535"
    else:
        return []
    message = f"The tokenizer has {size:,} ids, but {cause}: the larger ones have wrapped."
    hint = "Make the files again, with 32-bit ids at every step."
    return [Finding("ids-wrapped", "fault", message, where, hint=hint)]


def delimiter_faults(
    stored: StoredTokens, delimiter: Delimiter, may_end_inside: bool
) -> list[Finding]:
    """`stored` has ends only if its files have an index. A piece of a stream may end anywhere."""
    found = sum(int(np.count_nonzero(ids == delimiter.id)) for _, ids in stored.slices())
    if not found:
        other = evident_delimiter(stored, delimiter.comes_first)
        instead = "" if other in (None, delimiter.id) else f" The id {other} stands in its place."
        return [
            Finding(
                "no-delimiters",
                "fault",
                f"The delimiter {delimiter.id} never occurs, so documents run into each other."
                + instead,
                Where(str(stored.file_at(0))),
                hint=Hint(
                    "Name another delimiter with {--eot}, or pass {--eot none} if that is intended."
                ),
            )
        ]
    if stored.ends is not None:
        return _against_index(stored, delimiter, found)
    last = len(stored) - 1
    if may_end_inside or delimiter.comes_first or delimiter.id in stored.read(last, last + 1):
        return []
    return [
        Finding(
            "file-cut",
            "fault",
            "The file ends inside a document: its last id is not the delimiter.",
            stored.where_at(last),
            delimiter.id,
            int(stored.read(last, last + 1)[0]),
            "Copy or make it again. If it is one shard of several, check them together.",
        )
    ]


def _against_index(stored: StoredTokens, delimiter: Delimiter, found: int) -> list[Finding]:
    marked, unmarked, first_unmarked = 0, 0, 0
    for _, bounds in stored.bound_slices():
        edges = (bounds[:-1] if delimiter.comes_first else bounds[1:] - 1)[np.diff(bounds) > 0]
        is_marked = stored.take(edges) == delimiter.id
        if not unmarked and not is_marked.all():
            first_unmarked = int(edges[is_marked.argmin()])
        marked, unmarked = marked + int(is_marked.sum()), unmarked + int((~is_marked).sum())
    if not unmarked:
        return []
    # Truncated documents also lack their delimiter. Only a shifted index leaves delimiters inside
    # documents.
    is_shifted = found > marked
    message = f"{unmarked:,} of the index's documents lack the delimiter; this is the first."
    return [
        Finding(
            "index-mismatch" if is_shifted else "delimiters-missing",
            "fault",
            message + (" Delimiters stand inside documents instead." if is_shifted else ""),
            stored.where_at(first_unmarked),
            delimiter.id,
            int(stored.read(first_unmarked, first_unmarked + 1)[0]),
            Hint("Make the files again, or pass {--eot none} if documents were cut on purpose."),
        )
    ]


def padding(stored: StoredTokens, delimiter: Delimiter | None, is_meant: bool) -> list[Finding]:
    """A run of any id that ends a file, or a run of zeros or delimiters anywhere."""
    fillers = [0, delimiter.id] if delimiter else [0]
    # Text may end in a long run of another id, so only these are a fault.
    faulty = [] if is_meant else fillers
    ends = (stop for stop, file in zip(stored.starts[1:], stored.files, strict=True) if file.length)
    for stop in ends:
        tail = stored.read(max(0, stop - _RUN_AT_END - 1), stop)
        if len(tail) > _RUN_AT_END and (tail[:-1] == tail[0]).all():
            return [_run_at(stored, stop - 2, faulty)]
    for start, ids in stored.slices():
        rows = ids[: len(ids) // _RUN_INSIDE * _RUN_INSIDE].reshape(-1, _RUN_INSIDE)
        for row in np.flatnonzero(np.isin(rows[:, 0], fillers)).tolist():
            if (rows[row] == rows[row, 0]).all():
                return [_run_at(stored, start + row * _RUN_INSIDE, faulty)]
    return []


def repeated_files(files: list[FileArray]) -> list[Finding]:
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


def _run_at(stored: StoredTokens, inside: int, faulty: list[int]) -> Finding:
    first = max(0, inside - SLICE_ITEMS)
    ids, token = stored.read(first, inside + SLICE_ITEMS), int(stored.read(inside, inside + 1)[0])
    others = first + np.flatnonzero(ids != token)
    start = int(others[others < inside].max(initial=first - 1)) + 1
    stop = int(others[others > inside].min(initial=first + len(ids)))
    message = f"The id {token} comes {stop - start:,} times in a row or more, as padding would."
    hint = "A model would be trained on these. Cut them off, or make the file again."
    severity: Severity = "fault" if token in faulty else "warning"
    return Finding("ids-padded", severity, message, stored.where_at(start), hint=hint)


def truncation(stored: StoredTokens) -> list[Finding]:
    """Find truncation.

    Long documents are normally rare, but a limit leaves many of the greatest length.
    """
    counts = length_counts(stored)
    longest = max(counts, default=0)
    cut, total = counts[longest], counts.total()
    nearby = sum(counts[longest - step] for step in range(1, _NEIGHBOURS + 1)) / _NEIGHBOURS
    if longest < _SHORTEST_LIMIT or cut < max(_FEWEST_CUT, 8 * nearby):
        return []
    # A delimiter or a template may have been added after the cut.
    is_round = any((longest - added) % unit == 0 for added in (0, 1, 2) for unit in (32, 100))
    others = max((n for length, n in counts.items() if length != longest), default=0)
    stands_out = cut >= 3 * others and cut >= total / 100
    if not (is_round or stands_out):
        return []
    first = next(
        start + int(np.diff(bounds).argmax())
        for start, bounds in stored.bound_slices()
        if np.diff(bounds).max() == longest
    )
    return [
        Finding(
            "documents-truncated",
            "fault" if is_round or others else "warning",
            f"{cut:,} of {total:,} documents have exactly {longest:,} tokens, and none has more.",
            stored.where(first),
            hint="Unless they were packed to that length on purpose, they were cut: look for "
            "max_length in the script, or truncation stored in tokenizer.json.",
        )
    ]
