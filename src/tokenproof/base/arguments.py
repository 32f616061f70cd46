"""Checks on the arguments of public functions, worded for flags and keywords alike."""

import math
import re
from collections.abc import Iterable, Sequence
from numbers import Integral, Real

from tokenproof.base.findings import Error, Finding
from tokenproof.base.hints import Hint, subject


def bad_argument(message: str, hint: str | None = None) -> Error:
    return Error("bad-argument", message, hint=hint)


def idle_flag(flag: str, reason: str) -> Finding:
    return Finding("flag-unused", "warning", Hint("{} did nothing: {}.", subject(flag), reason))


def require_choice(name: str, value: object, choices: Sequence[str]) -> None:
    if value not in choices:
        raise _refusal(name, f"one of {', '.join(choices)}", value)


def named_checks(only: str | Iterable[str], choices: Sequence[str]) -> list[str]:
    """The value of --only, as a list of names or as one text with commas."""
    given = only.split(",") if isinstance(only, str) else only
    names = [str(name).strip() for name in given]
    for name in names or [""]:
        require_choice("--only", name, choices)
    return names


def require_integer(name: str, value: object, minimum: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise _refusal(name, f"a whole number of at least {minimum}", value)
    return int(value)


def require_number(name: str, value: object, least: float, most: float = math.inf) -> None:
    if isinstance(value, bool) or not isinstance(value, Real) or not least <= float(value) <= most:
        span = f"of at least {least}" if most == math.inf else f"from {least} to {most}"
        raise _refusal(name, f"a number {span}", value)


def require_size(name: str, value: object) -> int:
    """A number of bytes, or text such as 500MB."""
    found = re.fullmatch(r"(\d{1,15}(?:\.\d+)?) ?(?:([kmgt])(i?))?b?", str(value).lower(), re.ASCII)
    if found:
        unit = (1024 if found[3] else 1000) ** " kmgt".index(found[2] or " ")
        if size := round(float(found[1]) * unit):
            return int(size)
    raise _refusal(name, "a size such as 1GB", value)


def require_text_settings(special_tokens: str, val: float | None) -> None:
    require_choice("--special-tokens", special_tokens, ("text", "parse"))
    if val is not None and not (isinstance(val, int | float) and 0 < val < 1):
        raise bad_argument(
            Hint("{--val} must be a fraction between 0 and 1; got {!r}.", val),
            "For a tenth of the documents, pass 0.1.",
        )


def require_text(name: str, value: object) -> None:
    if value is not None and not (isinstance(value, str) and value):
        raise _refusal(name, "some text", value)


def _refusal(name: str, wanted: str, value: object) -> Error:
    return bad_argument(Hint("{} must be {}; got {!r}.", subject(name), wanted, value))
