"""Statistics and a histogram of a split's document lengths."""

from collections import Counter

import msgspec
import numpy as np

from tokenproof.base.report.summary import Bars
from tokenproof.dataset.stored import StoredTokens


class LengthBand(msgspec.Struct):
    up_to: int
    documents: int


class Lengths(msgspec.Struct):
    min: int
    median: int
    mean: float
    p95: int
    max: int
    histogram: list[LengthBand]

    def __str__(self) -> str:
        names = ("min", "median", "mean", "p95", "max")
        return ", ".join(f"{name} {getattr(self, name):,.0f}" for name in names)

    def bars(self, split: str) -> Bars:
        bands = {f"<= {band.up_to:,}": band.documents for band in self.histogram}
        return Bars(f"Documents of {split} by their tokens", bands)


def length_counts(stored: StoredTokens) -> Counter[int]:
    counts: Counter[int] = Counter()
    for _, bounds in stored.bound_slices():
        lengths, times = np.unique(np.diff(bounds), return_counts=True)
        counts.update(dict(zip(lengths.tolist(), times.tolist(), strict=True)))
    return counts


def describe_lengths(stored: StoredTokens) -> Lengths | None:
    if not (counts := length_counts(stored)):
        return None
    lengths, times = np.array(sorted(counts.items())).T
    running = np.cumsum(times)
    quantiles = np.searchsorted(running, [0.5 * running[-1], 0.95 * running[-1]])
    median, p95 = lengths[quantiles].tolist()
    doublings: Counter[int] = Counter()
    for length, number in counts.items():
        doublings[max(0, length - 1).bit_length()] += number
    powers = range(min(doublings), max(doublings) + 1)
    histogram = [LengthBand(1 << power, doublings[power]) for power in powers]
    mean = float(lengths @ times / running[-1])
    return Lengths(int(lengths[0]), median, mean, p95, int(lengths[-1]), histogram)
