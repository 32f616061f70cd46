"""Checks on the arguments of public functions, worded for flags and keywords alike."""

import math
import re
from collections.abc import Sequence
from numbers import Integral, Real

from tokenproof.core.report import Error, Finding


def bad_argument(message: str, hint: str | None = None) -> Error:
    return Error("bad-argument", message, hint=hint)


def idle_flag(flag: str, reason: str) -> Finding:
    return Finding("flag-unused", "warning", f"{flag} did nothing: {reason}.")


def require_choice(name: str, value: object, choices: Sequence[str]) -> None:
    if value not in choices:
        raise bad_argument(f"{name} must be one of {', '.join(choices)}; got {value!r}.")


def require_integer(name: str, value: object, minimum: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise bad_argument(f"{name} must be a whole number of at least {minimum}; got {value!r}.")
    return int(value)


def require_number(name: str, value: object, least: float, most: float = math.inf) -> None:
    if isinstance(value, bool) or not isinstance(value, Real) or not least <= float(value) <= most:
        span = f"of at least {least}" if most == math.inf else f"from {least} to {most}"
        raise bad_argument(f"{name} must be a number {span}; got {value!r}.")


def require_size(name: str, value: object) -> int:
    """A number of bytes, or text such as 500MB."""
    found = re.fullmatch(r"(\d{1,15}(?:\.\d+)?) ?(?:([kmgt])(i?))?b?", str(value).lower(), re.ASCII)
    if found:
        unit = (1024 if found[3] else 1000) ** " kmgt".index(found[2] or " ")
        if size := round(float(found[1]) * unit):
            return int(size)
    raise bad_argument(f"{name} must be a size such as 1GB; got {value!r}.")
