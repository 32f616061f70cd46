"""Measures one tensor: its error, what its number format explains, and its share of the update.

The *update* is the reference minus the base. The share that a result has kept is the projection of
the result minus the base on that update. Rounding errors are nearly independent of the update, so
the share can be read even when they are a hundred times larger.
"""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np
import torch
from numpy.typing import NDArray

Rows = NDArray[np.float64]

_WEIGHTS_IN_A_BLOCK, _WEIGHTS_SAMPLED = 1 << 17, 1 << 14
# A result may have been rounded a few times on its way.
_ROUNDINGS = 3
# The error of computing in float32, and the smallest step of float16.
_LEAST_RELATIVE, _LEAST_ABSOLUTE = 1e-6, 2.0**-24
# PEFT may round the update itself to bfloat16 before it adds it.
_OF_THE_UPDATE = 2.0**-8
# With b bits, no format can err by less than 2^-b on normal values. llama.cpp's err by 1.6 to 2.5
# times that, and by 4.5 times on a block with one large value.
_TIMES_THE_IDEAL, _MOST_QUANTIZED_ERROR = 4, 0.8
_STANDARD_ERRORS, _SHARE_SLACK = 5, 0.05


class KeptShare(msgspec.Struct):
    """Of the update: 1 is all, and 0 is none."""

    kept: float
    # Noise alone can move `kept` by this much.
    noise: float
    # What the reference itself keeps when it is rounded to the format that the result went through.
    if_rounded: float

    def is_near(self, share: float) -> bool:
        return abs(self.kept - share) <= self.noise + _SHARE_SLACK

    @property
    def is_hidden(self) -> bool:
        """Whether it may as well be all or none."""
        return self.is_near(1) and self.is_near(0)


@dataclass
class Projection:
    """Dot products with the update, which can be summed over tensors."""

    update: float = 0
    kept: float = 0
    if_rounded: float = 0
    variance: float = 0
    # The most that a quantizer's shrinking of all weights can add to `kept`.
    bias: float = 0
    # For a quantized tensor: the pattern that rounding to 16 bits would leave beside the update,
    # as its product with itself and with the error.
    pattern: float = 0
    pattern_found: float = 0


@dataclass
class TensorComparison:
    name: str
    format: str
    # The 16-bit format that it went through, or for a quantized one, that it may have.
    rounding: torch.dtype
    size: float
    # Relative to the reference's size, in the whole tensor, or in `row` if only rows stand out.
    error: float
    limit: float
    row: int | None
    # Whether it is beyond the limit, also if any multiple of the update is allowed.
    differs_otherwise: bool
    projection: Projection

    @property
    def differs(self) -> bool:
        return not self.error <= self.limit


def share_of(comparisons: Iterable[TensorComparison]) -> KeptShare | None:
    """None if these tensors have no update."""
    parts = [each.projection for each in comparisons]
    update = sum(part.update for part in parts)
    if not update:
        return None
    noise = _STANDARD_ERRORS * math.sqrt(sum(part.variance for part in parts))
    noise += sum(part.bias for part in parts)
    kept, if_rounded = sum(part.kept for part in parts), sum(part.if_rounded for part in parts)
    return KeptShare(kept / update, noise / update, if_rounded / update)


def rule_out_rounding(comparisons: Iterable[TensorComparison]) -> None:
    """Stop blaming 16-bit rounding if the errors of quantized tensors lack its pattern."""
    parts = [each.projection for each in comparisons if each.projection.pattern]
    if sum(part.pattern_found for part in parts) < sum(part.pattern for part in parts) / 2:
        for part in parts:
            part.if_rounded = part.update


@np.errstate(all="ignore")
def compare(
    name: str,
    kind: str,
    bits: float | None,
    result: torch.Tensor,
    reference: torch.Tensor,
    base: torch.Tensor | None,
) -> TensorComparison:
    """The three have one shape, but the base may lack the last rows. `bits` is None for floats."""
    result, reference = _as_rows(result), _as_rows(reference)
    base = None if base is None else _as_rows(base)
    # An update is lost only when it is rounded back onto the base's own values.
    rounding = _coarsest_format(base if bits and base is not None else result)
    sums = _row_sums(result, reference, base, rounding, bool(bits))
    sizes, width = sums["reference"], reference.shape[1]
    projection = _projection(sums, width, bool(bits))

    if bits:
        relative = min(_TIMES_THE_IDEAL * 2.0**-bits, _MOST_QUANTIZED_ERROR)
        allowed = relative**2 * sizes
        # One row may have more outliers than most, or be too small for a 16-bit scale.
        in_a_row = min(2 * relative, 0.95) ** 2 * np.maximum(sizes, sizes.mean() / 100)
        if_scaled = 0 * sizes
    else:
        allowed = _ROUNDINGS**2 * sums["rounding"] + _LEAST_RELATIVE**2 * sizes
        in_a_row = allowed
        # A scaled update has other rounding errors, so only their upper bound is known.
        if_scaled = (torch.finfo(rounding).eps / 2) ** 2 * sizes
    slack = _OF_THE_UPDATE**2 * sums["update"] + _LEAST_ABSOLUTE**2 * 4 * width
    allowed, in_a_row = allowed + slack, in_a_row + slack

    rest = _without_the_update(sums)
    is_explained = rest.sum() <= (allowed + if_scaled).sum()
    is_explained &= (rest <= in_a_row + if_scaled).all()
    errors, row = sums["error"], None
    error, limit, size = errors.sum(), allowed.sum(), sizes.sum()
    if error <= limit and (errors > in_a_row).any():
        row = int((errors / in_a_row).argmax())
        error, limit, size = errors[row], in_a_row[row], sizes[row]
    size = size or 1
    error, limit = math.sqrt(error / size), math.sqrt(limit / size)
    return TensorComparison(
        name, kind, rounding, sizes.sum(), error, limit, row, not is_explained, projection
    )


def _as_rows(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.flatten(0, -2) if tensor.ndim > 1 else tensor.reshape(1, -1)


def _coarsest_format(rows: torch.Tensor) -> torch.dtype:
    """The values decide, since a file may hold numbers of bfloat16 in a finer format."""
    step = max(1, rows.numel() // _WEIGHTS_SAMPLED)
    sample = rows[::step].float()
    for dtype in (torch.bfloat16, torch.float16):
        if torch.allclose(sample.to(dtype).float(), sample, 0, 2 * _LEAST_ABSOLUTE):
            return dtype
    return torch.float32


def _row_sums(
    result: torch.Tensor,
    reference: torch.Tensor,
    base: torch.Tensor | None,
    rounding: torch.dtype,
    is_quantized: bool,
) -> dict[str, Rows]:
    """For each row, dot products by name. One name stands for a product with itself."""
    sums: dict[str, Any] = defaultdict(lambda: np.zeros(len(reference)))
    step = max(1, _WEIGHTS_IN_A_BLOCK // max(1, reference.shape[1]))
    for start in range(0, len(reference), step):
        rows = slice(start, start + step)
        expected = reference[rows].float()
        vectors = {"reference": expected, "error": result[rows].float() - expected}
        if rounding not in (torch.float32, reference.dtype):
            vectors["rounding"] = expected.to(rounding).float() - expected
        products = [(name, name) for name in vectors]
        if base is not None:
            shared = len(base[rows])
            update = torch.zeros_like(expected)
            torch.sub(expected[:shared], base[rows], out=update[:shared])
            vectors["update"] = update
            products += [(name, "update") for name in vectors]
        if base is not None and is_quantized:
            products += [("error", name) for name in ("reference", "rounding") if name in vectors]
        for a, b in products:
            name = a if a == b else f"{a} by {b}"
            sums[name][rows] = np.vecdot(vectors[a].numpy(), vectors[b].numpy())
    return sums


def _without_the_update(sums: dict[str, Rows]) -> Rows:
    """Each row's squared error, if the reference had the multiple of the update that fits best."""
    factor = float(sums["error by update"].sum() / (sums["update"].sum() or 1))
    return sums["error"] - 2 * factor * sums["error by update"] + factor**2 * sums["update"]


def _projection(sums: dict[str, Rows], width: int, is_quantized: bool) -> Projection:
    total = defaultdict(float, {name: float(rows.sum()) for name, rows in sums.items()})
    update, along = total["update"], total["error by update"]
    if not update or not math.isfinite(update + total["error"]):
        return Projection()
    # Two estimates of the variance: for noise that is alike in all rows, and row by row.
    if_even = _without_the_update(sums).mean() / width * update
    by_rows = np.square(sums["error by update"] - along / update * sums["update"]).sum()
    rounded = total["rounding by update"]
    found = Projection(update, update + along, update + rounded, float(max(if_even, by_rows)))
    if is_quantized and (size := total["reference"]):
        along_the_weights = abs(total["error by reference"] * total["reference by update"])
        found.bias = (along_the_weights + min(total["error"], size / 8) * update) / size
        found.pattern = total["rounding"] - rounded**2 / update
        found.pattern_found = total["error by rounding"] - rounded * along / update
    return found
