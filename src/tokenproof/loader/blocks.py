"""Shuffles that keep neighbouring samples together, so that a bucket is read in large requests.

A dataset's whole blocks are shuffled, and the remainder stays at the end. That sequence is cut into
windows, and each window into one contiguous stretch per lane. The stream takes a sample from each
lane in turn. A rank reads whole lanes, so it fetches only what it uses. Saved states rely on these
exact functions.
"""

from typing import NamedTuple

import numpy as np

from tokenproof.dataset.stored import Positions
from tokenproof.loader.permutation import permuted

BLOCK_TOKENS, LANES = 1 << 18, 64
# The blocks in a window of `by_windows`, the order of release 0.3.
WINDOW_BLOCKS = 32


class InBlocks(NamedTuple):
    """`samples[i]` is fetched together with the samples from `firsts[i]` up to `stops[i]`."""

    samples: Positions
    firsts: Positions
    stops: Positions


def units_in_block(unit_tokens: int) -> int:
    return max(1, BLOCK_TOKENS // unit_tokens)


def in_whole_blocks(samples: Positions, size: int, block: int) -> InBlocks:
    firsts = samples - samples % block
    return InBlocks(samples, firsts, np.minimum(firsts + block, size))


def by_lanes(
    places: Positions, size: int, epochs: Positions, key: str, block: int, lanes: int
) -> InBlocks:
    width = block * lanes
    windows, inner = np.divmod(places, width)
    turns, own_lanes = np.divmod(inner, lanes)
    rounds = epochs * (size // width + 1) + windows

    # The last window is narrower, and there the first few stretches are longer by one.
    shortest, longer = np.divmod(np.minimum(width, size - windows * width), lanes)
    is_long = own_lanes < longer
    first_alike = np.where(is_long, 0, longer)
    alike = np.where(is_long, longer, lanes - longer)
    stretches = first_alike + each_permuted(own_lanes - first_alike, alike, rounds, f"{key}/lane")
    firsts = windows * width + stretches * shortest + np.minimum(stretches, longer)
    lengths = shortest + is_long
    chosen = firsts + each_permuted(turns, lengths, rounds * lanes + stretches, f"{key}/stretch")

    moved = _with_blocks_shuffled(chosen, size, epochs, key, block)
    shift = moved.samples - chosen
    own_firsts = np.maximum(moved.firsts, firsts + shift)
    own_stops = np.minimum(moved.stops, firsts + lengths + shift)
    return InBlocks(moved.samples, own_firsts, own_stops)


def by_windows(places: Positions, size: int, epochs: Positions, key: str, block: int) -> InBlocks:
    """The order of release 0.3, which mixes all samples of a window."""
    width = block * WINDOW_BLOCKS
    windows, inner = np.divmod(places, width)
    rounds = epochs * (size // width + 1) + windows
    lengths = np.minimum(width, size - windows * width)
    chosen = windows * width + each_permuted(inner, lengths, rounds, f"{key}/window")
    return _with_blocks_shuffled(chosen, size, epochs, key, block)


def takers(readers: Positions, rows: int, ranks: int) -> Positions:
    """Assign each sample to a rank. `readers[step, i]` is the rank that fetches sample i's lane.

    A rank takes up to `rows` samples of its own lanes. The rest go to ranks that have too few.
    """
    keys = (readers + ranks * np.arange(len(readers))[:, None]).ravel()
    counts = np.bincount(keys, minlength=len(readers) * ranks)
    by_key = np.argsort(keys, kind="stable")
    turns = np.empty(len(keys), np.int64)
    turns[by_key] = np.arange(len(keys)) - np.repeat(counts.cumsum() - counts, counts)
    keys[turns >= rows] = np.repeat(np.arange(len(counts)), np.maximum(rows - counts, 0))
    taken: Positions = keys.reshape(readers.shape) % ranks
    return taken


def _with_blocks_shuffled(
    places: Positions, size: int, epochs: Positions, key: str, block: int
) -> InBlocks:
    numbers, rest = np.divmod(places, block)
    if (whole := numbers < size // block).any():
        numbers[whole] = permuted(numbers[whole], size // block, epochs[whole], key)
    return in_whole_blocks(numbers * block + rest, size, block)


def each_permuted(places: Positions, sizes: Positions, rounds: Positions, key: str) -> Positions:
    """Permute each place within its own size. The loop is short, since few sizes occur."""
    found = np.empty_like(places)
    for size in np.unique(sizes).tolist():
        ours = sizes == size
        found[ours] = permuted(places[ours], size, rounds[ours], key)
    return found
