"""A seeded permutation of range(n), any element of which takes constant time and memory.

A Feistel network permutes the next power of two; a result of n or more is fed in again. Saved
loader states rely on this exact function, so it must never change.
"""

import hashlib
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tokenproof.dataset.stored import Positions

_ROUNDS = 8
# Very narrow halves mix badly, so tiny ranges walk through a larger one.
_FEWEST_BITS = 6
_Words: TypeAlias = NDArray[Any]  # Always uint64, whose arithmetic wraps.


def permuted(places: Positions, size: int, epochs: Positions, key: str) -> Positions:
    """The element at each place, in the permutation of that place's epoch."""
    bits = max(_FEWEST_BITS, (size - 1).bit_length())
    seed = np.frombuffer(hashlib.sha256(key.encode()).digest()[:8], "<u8")
    keys = scrambled(epochs.astype(np.uint64) + seed)
    values = _feistel(places.astype(np.uint64), keys, bits)
    outside = np.flatnonzero(values >= size)
    while len(outside):
        values[outside] = _feistel(values[outside], keys[outside], bits)
        outside = outside[values[outside] >= size]
    return values.astype(np.int64)


def _feistel(values: _Words, keys: _Words, bits: int) -> _Words:
    low_bits = bits // 2
    for step in range(1, _ROUNDS + 1):
        high_bits = bits - low_bits
        high, low = values >> low_bits, values & ((1 << low_bits) - 1)
        noise = scrambled(low + keys + (step * 0x9E3779B97F4A7C15 % 2**64))
        values = (low << high_bits) | (high ^ (noise & ((1 << high_bits) - 1)))
        low_bits = high_bits
    return values


def scrambled(words: _Words) -> _Words:
    """SplitMix64's finalizer, which gives each word another that looks random."""
    words = (words ^ (words >> 30)) * 0xBF58476D1CE4E5B9
    words = (words ^ (words >> 27)) * 0x94D049BB133111EB
    mixed: _Words = words ^ (words >> 31)
    return mixed
