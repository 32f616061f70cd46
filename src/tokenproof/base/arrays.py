"""Array comparison for all checks, and helpers for ragged arrays and .npy headers."""

import math
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.lib import format as npy_format
from numpy.typing import NDArray

_CONTEXT = 4
_MOST_EMPTY_ROWS = 10_000_000
_TINY = 1e-20
# Shorter ranges are copied more quickly by a position for each value than by a slice.
_SHORT_RANGE, _RANGES_AT_ONCE = 48, 1 << 14


class Difference(NamedTuple):
    """The first position at which two arrays differ, and the values of each from `start` on."""

    position: int
    start: int
    expected: list[Any]
    actual: list[Any]


def offsets_from(lengths: Sequence[int] | NDArray[Any]) -> NDArray[np.int64]:
    return np.concatenate([[0], np.cumsum(lengths)]).astype(np.int64)


def spread_ranges(starts: NDArray[Any], lengths: NDArray[Any]) -> NDArray[np.int64]:
    """Every position of these ranges, one range after another."""
    offsets = offsets_from(lengths)
    positions: NDArray[np.int64] = np.arange(offsets[-1]) + (starts - offsets[:-1]).repeat(lengths)
    return positions


def gathered(values: NDArray[Any], starts: NDArray[Any], lengths: NDArray[Any]) -> NDArray[Any]:
    """These ranges of `values`, one after another."""
    offsets = offsets_from(lengths)
    found = np.empty(offsets[-1], values.dtype)
    for first in range(0, len(starts), _RANGES_AT_ONCE):
        some = slice(first, first + _RANGES_AT_ONCE)
        target = found[offsets[first] : offsets[first] + lengths[some].sum()]
        if len(target) < _SHORT_RANGE * len(starts[some]):
            target[:] = values[spread_ranges(starts[some], lengths[some])]
        else:
            ranges = map(slice, starts[some].tolist(), (starts[some] + lengths[some]).tolist())
            np.concatenate([values[each] for each in ranges], out=target)
    return found


def differing(expected: NDArray[Any], actual: NDArray[Any], atol: float = 0.0) -> NDArray[np.bool_]:
    """A mask of the values that differ. NaN equals NaN, and `atol` applies only to floats."""
    differs: NDArray[np.bool_] = expected != actual
    kinds = {expected.dtype.kind, actual.dtype.kind}
    if not (kinds & {"f", "O"} and differs.any()):
        return differs
    ours, theirs = expected[differs], actual[differs]
    if "O" in kinds:
        ours, theirs = (np.array([_as_float(value) for value in side]) for side in (ours, theirs))
    with np.errstate(invalid="ignore"):
        is_near = np.abs(ours.astype(np.float64) - theirs) <= atol if atol else False
    differs[differs] = ~(is_near | (np.isnan(ours) & np.isnan(theirs)))
    return differs


def first_difference(
    expected: NDArray[Any], actual: NDArray[Any], atol: float = 0.0
) -> Difference | None:
    """Compare flat arrays. If one is a prefix of the other, they first differ at its end."""
    shared = min(len(expected), len(actual))
    differs = differing(expected[:shared], actual[:shared], atol)
    if differs.any():
        position = int(differs.argmax())
    elif len(expected) == len(actual):
        return None
    else:
        position = shared
    around = slice(max(0, position - _CONTEXT), position + _CONTEXT + 1)
    return Difference(position, around.start, expected[around].tolist(), actual[around].tolist())


def relative_error(expected: NDArray[Any], actual: NDArray[Any], least_size: float = 0.0) -> float:
    """The L2 norm of the difference, divided by the norm of `expected`.

    The divisor is at least the norm of an array filled with `least_size`. An infinity or NaN counts
    as equal if both arrays have it, and otherwise makes the error infinite.
    """
    expected, actual = (
        np.ravel(side).astype(np.float32, copy=False) for side in (expected, actual)
    )
    finite = np.isfinite(expected) & np.isfinite(actual)
    if not finite.all():
        if differing(expected[~finite], actual[~finite]).any():
            return math.inf
        expected, actual = expected[finite], actual[finite]
    if not (distance := _norm(expected - actual)):
        return 0.0
    return distance / max(_norm(expected), least_size * math.sqrt(expected.size), _TINY)


def _norm(values: NDArray[np.float32]) -> float:
    with np.errstate(over="ignore"):
        squares = float(values @ values)
    return math.sqrt(squares if math.isfinite(squares) else np.square(values, dtype=float).sum())


def _as_float(value: object) -> float:
    """Anything but a float becomes infinity, so that no tolerance applies to it."""
    return value if isinstance(value, float) else np.inf


def npy_header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    """The shape, whether it is in Fortran order, and the type. The file is left at the data."""
    npy: Any = npy_format  # Only some versions of NumPy have types for it.
    is_first = npy.read_magic(file) == (1, 0)
    read = npy.read_array_header_1_0 if is_first else npy.read_array_header_2_0
    shape, is_fortran, dtype = read(file)
    require_possible_shape(shape, dtype)
    return shape, is_fortran, dtype


def require_possible_shape(shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
    """Refuse a negative shape, or a huge one without data: looping over its rows would hang."""
    is_empty = 0 in shape or not dtype.itemsize
    if min(shape, default=0) < 0 or (is_empty and max(shape, default=0) > _MOST_EMPTY_ROWS):
        raise ValueError(f"its shape is {shape}")


def smallest_tolerance(error: float) -> float | None:
    """An error rounded up to two digits, so that it passes when it is given as the limit."""
    if not math.isfinite(error):
        return None
    if not error:
        return 0.0
    unit = 10 ** (math.floor(math.log10(error)) - 1)
    return float(f"{(math.floor(error / unit) + 1) * unit:.2g}")


def grouped(keys: NDArray[np.int64]) -> Iterator[tuple[int, NDArray[np.int64]]]:
    """Each distinct key, with the indices at which it occurs."""
    if not len(keys):
        return
    # NumPy sorts 16-bit numbers in linear time.
    is_narrow = len(keys) > 1000 and -(2**15) <= keys.min() <= keys.max() < 2**15
    order = np.argsort(keys.astype(np.int16) if is_narrow else keys, kind="stable")
    starts = [0, *(np.flatnonzero(np.diff(keys[order])) + 1).tolist()]
    for key, edges in zip(keys[order[starts]].tolist(), pairwise([*starts, None]), strict=True):
        yield key, order[slice(*edges)]


def runs_of(numbers: NDArray[np.int64]) -> Iterator[tuple[int, int]]:
    """The start and stop of each stretch in which the numbers count up by one."""
    edges = [0, *(np.flatnonzero(np.diff(numbers) != 1) + 1).tolist(), len(numbers)]
    return pairwise(edges if len(numbers) else ())
