"""The conditions of --where: a field, a comparison and a value."""

import math
import operator
import re
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

from tokenproof.base.arguments import bad_argument
from tokenproof.base.hints import Hint

_COMPARISONS: dict[str, Callable[[Any, Any], bool]] = {
    "=": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
_CONDITION = re.compile(r"\s*([^=!<>]*[^=!<>\s])\s*(!=|<=|>=|=|<|>)\s*([^=<>].*|)", re.DOTALL)
_TRUTHS = dict.fromkeys(["true", "yes", "1", "1.0"], True)
_TRUTHS |= dict.fromkeys(["false", "no", "0", "0.0"], False)


class Condition(NamedTuple):
    field: str
    comparison: str
    value: str

    def __str__(self) -> str:
        return "".join(self)

    def holds_for(self, value: object) -> bool | None:
        """None if the value cannot be compared. Text that spells a number counts as a number."""
        compare, is_order = _COMPARISONS[self.comparison], self.comparison not in ("=", "!=")
        if isinstance(value, list | dict):
            return None
        if self.value.lower() in ("true", "false") and not is_order:
            return compare(truth_of(value), truth_of(self.value))
        ours, theirs = _number(value), _number(self.value)
        if ours is not None and theirs is not None:
            return compare(ours, theirs)
        if is_order and (ours is not None or theirs is not None):
            return None
        return compare(str(value), self.value)


@lru_cache(maxsize=64)
def parsed_condition(text: str) -> Condition:
    if not (found := _CONDITION.fullmatch(str(text))):
        cause = Hint(
            "{--where} must be a field, one of = != < <= > >=, and a value; got {!r}.", text
        )
        raise bad_argument(cause, "In a shell, put it in quotes, as in 'score>=3'.")
    return Condition(*found.groups())


def truth_of(value: object) -> bool | None:
    """For true and false, yes and no, or 1 and 0, also as text. Otherwise None."""
    return None if isinstance(value, list | dict) else _TRUTHS.get(str(value).lower())


def _number(value: Any) -> float | int | None:
    """The value as a number, or None. Integers stay integers: a float would round a long id."""
    if not isinstance(value, str):
        return value if hasattr(value, "__float__") else None
    for kind in (int, float):
        try:
            number = kind(value)
        except ValueError:
            continue
        return number if kind is int or math.isfinite(number) else None
    return None
