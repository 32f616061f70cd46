"""The one comparison of arrays that every check uses, and the offsets of ragged ones."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

_CONTEXT = 4


class Difference(NamedTuple):
    """The first position at which two arrays part, and each one's values from `start` on."""

    position: int
    start: int
    expected: list[Any]
    actual: list[Any]


def offsets_from(lengths: Sequence[int] | NDArray[Any]) -> NDArray[np.int64]:
    return np.concatenate([[0], np.cumsum(lengths)]).astype(np.int64)


def differing(expected: NDArray[Any], actual: NDArray[Any], atol: float = 0.0) -> NDArray[np.bool_]:
    """By value, whatever the types. NaN equals NaN, and `atol` applies only where floats are."""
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
    """Compare flat arrays. If one is a prefix of the other, they part at its end."""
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


def _as_float(value: object) -> float:
    """Infinity is near nothing, which suits whatever is not a float."""
    return value if isinstance(value, float) else np.inf
