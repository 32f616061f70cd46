"""Checks on the arguments of public functions, worded for flags and keywords alike."""

from collections.abc import Sequence
from numbers import Integral

from tokenproof.core.report import Error


def bad_argument(message: str, hint: str | None = None) -> Error:
    return Error("bad-argument", message, hint=hint)


def require_choice(name: str, value: object, choices: Sequence[str]) -> None:
    if value not in choices:
        raise bad_argument(f"{name} must be one of {', '.join(choices)}; got {value!r}.")


def require_integer(name: str, value: object, minimum: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise bad_argument(f"{name} must be a whole number of at least {minimum}; got {value!r}.")
    return int(value)
