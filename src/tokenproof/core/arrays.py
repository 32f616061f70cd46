"""The one comparison of arrays that every check uses."""

from typing import Any, NamedTuple

from numpy.typing import NDArray

_CONTEXT = 4


class Difference(NamedTuple):
    """The first position at which two arrays part, and each one's values around it."""

    position: int
    expected: list[Any]
    actual: list[Any]


def first_difference(expected: NDArray[Any], actual: NDArray[Any]) -> Difference | None:
    """Compare flat arrays by value. If one is a prefix of the other, they part at its end."""
    shared = min(len(expected), len(actual))
    differs = expected[:shared] != actual[:shared]
    if differs.any():
        position = int(differs.argmax())
    elif len(expected) == len(actual):
        return None
    else:
        position = shared
    around = slice(max(0, position - _CONTEXT), position + _CONTEXT + 1)
    return Difference(position, expected[around].tolist(), actual[around].tolist())
