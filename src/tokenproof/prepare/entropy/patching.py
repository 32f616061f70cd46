"""BLT's patching rules, over many rows at once.

Each rule marks the tokens after which a patch ends. Rows lie end to end, between `offsets`.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenproof.base.arguments import bad_argument, require_choice, require_integer
from tokenproof.base.arrays import offsets_from
from tokenproof.prepare.entropy.tokens import BPE_DELIMITER, FIRST_BYTE

Offsets = NDArray[np.int64]
MODES = ("entropy", "space", "bpe", "static", "byte")
RELEASED_THRESHOLD = 1.335442066192627

_IS_SPACE_LIKE = np.array(
    [True] * FIRST_BYTE + [not (bytes([b]).isalnum() or 0x80 <= b < 0xC0) for b in range(256)]
)


@dataclass(frozen=True)
class PatchRule:
    """If `threshold` is None, patches end at the highest entropies, to average `patch_size`."""

    mode: str = "entropy"
    threshold: float | None = RELEASED_THRESHOLD
    threshold_add: float | None = None
    monotonicity: bool = False
    max_patch_length: int | None = None
    patch_size: float = 4.5

    def __post_init__(self) -> None:
        require_choice("--mode", self.mode, MODES)
        if self.max_patch_length is not None:
            require_integer("--max-patch-length", self.max_patch_length, 1)
        numbers = self.threshold, self.threshold_add, self.patch_size
        if not all(math.isfinite(number or 0) for number in numbers):
            raise bad_argument("The thresholds and the patch size must be finite.")
        if self.patch_size < 1 or (self.mode == "static" and self.patch_size % 1):
            raise bad_argument(
                f"The patch size must be 1 or more, and whole for static; got {self.patch_size}."
            )

    def lengths(
        self,
        tokens: NDArray[Any],
        entropies: NDArray[Any],
        offsets: Offsets,
        include_next_token: bool = False,
    ) -> tuple[Offsets, Offsets]:
        """All patches' lengths, and where each row's begin. Every row has a token at least.

        Only the entropy mode reads `entropies`, and only space and bpe read `tokens`.
        """
        if self.mode in ("static", "byte"):
            whole = np.diff(offsets) + include_next_token, np.arange(len(offsets))
            lengths, rows = _limited(*whole, int(self.patch_size) if self.mode == "static" else 1)
        else:
            ends, lasts = self._ends(tokens, entropies, offsets), offsets[1:] - 1
            ends[offsets[:-1]] = True
            next_stands_alone, ends[lasts] = ends[lasts], True
            places = np.flatnonzero(ends)
            lengths = np.empty_like(places)
            lengths[:1] = places[:1] + 1
            np.subtract(places[1:], places[:-1], out=lengths[1:])
            rows = np.searchsorted(places, offsets)
            if include_next_token:
                lengths[rows[1:][~next_stands_alone] - 1] += 1
                lengths = np.insert(lengths, rows[1:][next_stands_alone], 1)
                rows[1:] += np.cumsum(next_stands_alone)
        if self.max_patch_length:
            return _limited(lengths, rows, self.max_patch_length)
        return lengths, rows

    def _ends(
        self, tokens: NDArray[Any], entropies: NDArray[Any], offsets: Offsets
    ) -> NDArray[np.bool_]:
        ends: NDArray[np.bool_]
        if self.mode == "space":
            is_space = _IS_SPACE_LIKE[tokens.clip(0)]
            ends = (is_space & ~np.roll(is_space, 1)) | (tokens < FIRST_BYTE)
        elif self.mode == "bpe":
            ends = tokens == BPE_DELIMITER
            ends[offsets[1:] - 1] = False
        elif self.threshold is None:
            ends = _highest(entropies, offsets, self.patch_size)
        elif self.monotonicity or self.threshold_add is not None:
            rises = np.diff(entropies.astype(np.float32), prepend=np.float32(0))
            ends = _above(rises, self.threshold if self.monotonicity else self.threshold_add or 0)
            sizes = np.diff(offsets)
            if not self.monotonicity:
                ends &= _above(entropies, self.threshold)
                ends[offsets[:-1][sizes > 2] + 2] = False
            ends[offsets[:-1][sizes > 1] + 1] = True
        else:
            ends = _above(entropies, self.threshold)
        return ends


def _above(values: NDArray[Any], threshold: float) -> NDArray[np.bool_]:
    """Which values are strictly above the threshold, compared as float32."""
    limit = np.float32(threshold)
    if values.dtype == np.float16 and 0 <= limit < 60_000:
        # Positive float16s sort like their bits, and comparing the bits is many times faster.
        nearest = np.abs(np.float16(limit))
        return values.view(np.int16) > int(nearest.view(np.int16)) - int(nearest > limit)
    return values.astype(np.float32, copy=False) > limit


def _highest(entropies: NDArray[Any], offsets: Offsets, patch_size: float) -> NDArray[np.bool_]:
    sizes, scores = np.diff(offsets), entropies.astype(np.float32)
    scores[offsets[:-1]] = -np.inf
    by_rank = np.lexsort((-scores, np.repeat(np.arange(len(sizes)), sizes)))
    ranks = np.arange(len(scores)) - np.repeat(offsets[:-1], sizes)
    ends = np.zeros(len(scores), bool)
    ends[by_rank] = ranks < np.repeat(sizes // patch_size - 2, sizes)
    return ends


def _limited(lengths: Offsets, rows: Offsets, most: int) -> tuple[Offsets, Offsets]:
    """Split each patch into runs of `most`, and then the remainder."""
    counts = offsets_from(-(-lengths // most))
    runs = np.full(counts[-1], most)
    runs[counts[1:] - 1] = (lengths - 1) % most + 1
    return runs, counts[rows]
