"""Document lengths: their spread, and the spike that truncation leaves in it."""

from collections import Counter
from typing import Any

import numpy as np

from tokenproof.core.report import Finding, Where
from tokenproof.layouts.stored import StoredTokens

_SHORTEST_LIMIT = 30
_FEWEST_CUT = 5
_NEIGHBOURS = 16


def length_counts(stored: StoredTokens) -> Counter[int]:
    counts: Counter[int] = Counter()
    for _, bounds in stored.bound_slices():
        lengths, times = np.unique(np.diff(bounds), return_counts=True)
        counts.update(dict(zip(lengths.tolist(), times.tolist(), strict=True)))
    return counts


def describe_lengths(counts: Counter[int]) -> dict[str, Any] | None:
    if not counts:
        return None
    lengths, times = np.array(sorted(counts.items())).T
    running = np.cumsum(times)
    median, p95 = lengths[
        np.searchsorted(running, [0.5 * running[-1], 0.95 * running[-1]])
    ].tolist()
    doublings: Counter[int] = Counter()
    for length, number in counts.items():
        doublings[max(0, length - 1).bit_length()] += number
    return {
        "min": int(lengths[0]),
        "median": median,
        "mean": float(lengths @ times / running[-1]),
        "p95": p95,
        "max": int(lengths[-1]),
        "histogram": [
            {"up_to": 1 << power, "documents": doublings[power]}
            for power in range(min(doublings), max(doublings) + 1)
        ],
    }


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
            Where(str(stored.file_at(int(stored.bounds(first, first)[0]))), record=first),
            hint="Unless they were packed to that length on purpose, they were cut: look for "
            "max_length in the script, or truncation stored in tokenizer.json.",
        )
    ]
