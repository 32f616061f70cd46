"""Small pieces that messages are made of."""

import os
import unicodedata
from collections.abc import Iterable
from itertools import islice


def count(number: int, noun: str, plural: str | None = None) -> str:
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def clip(text: str, length: int = 80) -> str:
    return text if len(text) <= length else text[:length] + "..."


def listing(names: Iterable[object], most: int = 12) -> str:
    shown = [_without_middle(str(name)) for name in islice(names, most + 1)]
    return ", ".join(shown[:most]) + (", ..." if len(shown) > most else "")


def _without_middle(name: str) -> str:
    """The end of a long name stays, since that of a path says the most."""
    return name if len(name) <= 83 else f"{name[:30]}...{name[-50:]}"


def one_line(name: str) -> str:
    """A line break in a name could start a line that passes for a verdict."""
    return name.replace("\n", "\\n")


def percent(share: float) -> str:
    """Format a share. It is never rounded up to 100% or down to 0%."""
    return "100%" if share >= 1 else f"{min(99.9, 100 * share):.3g}%"


def quoted(text: str, length: int = 80) -> str:
    """Quote text for a message. Combining marks are escaped, so that they stay visible."""
    shown = repr(clip(text, length))
    return "".join(ascii(c)[1:-1] if unicodedata.category(c)[0] == "M" else c for c in shown)


def size(byte_count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if byte_count < 1000:
            return f"{byte_count:.0f} B" if unit == "B" else f"{byte_count:.1f} {unit}"
        byte_count /= 1000
    return f"{byte_count:.1f} TB"


def cause_of(error: BaseException, length: int = 300) -> str:
    """Another library's error, as a phrase."""
    return clip(" ".join(str(error).split()), length).rstrip(".") or type(error).__name__


def from_here(path: str) -> str:
    """Make a path relative if it lies inside the working folder."""
    return path.removeprefix(os.path.abspath("") + os.sep) if os.path.isabs(path) else path
