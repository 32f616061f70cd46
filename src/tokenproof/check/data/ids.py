"""Checks that need only the ids: their range, padding, repeated files and document lengths."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator

import numpy as np
import xxhash

from tokenproof.base.findings import Finding, Severity, Where
from tokenproof.base.hints import Hint
from tokenproof.dataset.split import Split
from tokenproof.dataset.stored import SLICE_ITEMS, FileArray, Positions, StoredTokens

_UINT16 = 1 << 16
_LARGER_THAN_ANY_VOCABULARY = 1 << 24
# This many ids just below 65,536, with none above it, show that larger ids have wrapped.
_HIGH_IDS_AS_EVIDENCE = 100
# Text has long runs of spaces or dashes, but hardly at a file's very end, or of the id 0.
_RUN_AT_END, _RUN_OF_ZEROS = 128, 1024
# Blocks of this length are tested, so a run of twice as many special tokens is always found.
_RUN_OF_SPECIAL = 8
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
        hint: str = Hint("Pass {--tokenizer} to tell.")
        return [Finding("ids-wrapped", "warning", message, where, hint=hint)]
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


def padding(stored: StoredTokens, split: Split, special: set[int]) -> list[Finding]:
    """Find padding: a run of a special token, a long run of zeros, or a run that ends a file."""
    runs = []
    for stop, file in zip(stored.starts[1:], stored.files, strict=True):
        tail = stored.read(max(0, stop - _RUN_AT_END - 1), stop)
        if file.length and len(tail) > _RUN_AT_END and (tail[:-1] == tail[0]).all():
            runs.append(stop - 2)
    for start, ids in stored.slices():
        for tokens, length in ((list(special), _RUN_OF_SPECIAL), ([0], _RUN_OF_ZEROS)):
            blocks = ids[: len(ids) // length * length].reshape(-1, length)
            alike = np.flatnonzero(blocks[:, 0] == blocks[:, -1])
            alike = alike[np.isin(blocks[alike, 0], tokens)]
            starts = start + length * alike[(blocks[alike] == blocks[alike, :1]).all(axis=1)]
            if split.mask is not None:
                starts = starts[split.mask.take(starts + length - 1) != 0]
            runs += starts[:1].tolist()
    if split.mask is not None:
        runs = [inside for inside in runs if split.mask.read(inside + 1, inside + 2).all()]
    if not runs:
        return []
    # Text may end in a long run of an ordinary token, so that is only a warning.
    faulty = [] if split.layout.pads_last_file else [0, *special]
    code = "ids-padded" if split.mask is None else "padding-trained"
    return [_run_at(stored, runs[0], faulty, code)]


def repeated_files(files: list[FileArray]) -> list[Finding]:
    """Find files with identical ids. Only those of equal length and start are read in full."""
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
    message = f"This file holds the same ids as {first.known_as.name}."
    if others:
        message += f" {others:,} more are copies too."
    hint = "Remove the copy, and look for the file whose place it took."
    return [Finding("file-repeated", "fault", message, Where(str(file.known_as)), hint=hint)]


def _digest(file: FileArray) -> bytes:
    digest = xxhash.xxh3_128()
    for start in range(0, file.length, SLICE_ITEMS):
        digest.update(file.values[start : start + SLICE_ITEMS].tobytes())
    return digest.digest()


def _run_at(stored: StoredTokens, inside: int, faulty: list[int], code: str) -> Finding:
    first = max(0, inside - SLICE_ITEMS)
    ids, token = stored.read(first, inside + SLICE_ITEMS), int(stored.read(inside, inside + 1)[0])
    others = first + np.flatnonzero(ids != token)
    start = int(others[others < inside].max(initial=first - 1)) + 1
    stop = int(others[others > inside].min(initial=first + len(ids)))
    message = f"The id {token} comes {stop - start:,} times in a row or more, as padding would."
    hint = "A model would be trained on these. Cut them off, or make the file again."
    severity: Severity = "fault" if token in faulty else "warning"
    return Finding(code, severity, message, stored.where_at(start), hint=hint)


def truncation(
    stored: StoredTokens, spans: Callable[[], Iterator[tuple[Positions, Positions]]]
) -> list[Finding]:
    """Detect a length limit: many documents then have exactly the greatest length."""
    counts: Counter[int] = Counter()
    for starts, stops in spans():
        lengths, numbers = np.unique(stops - starts, return_counts=True)
        counts.update(dict(zip(lengths.tolist(), numbers.tolist(), strict=True)))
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
    places = (starts[stops - starts == longest] for starts, stops in spans())
    first = int(stored.documents_at(next(each for each in places if len(each))[:1])[0])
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
