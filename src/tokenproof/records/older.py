"""How releases up to 0.3 chose an encoding. Their folders are verified by that rule."""

import re

_UNMARKED = {
    "utf-16-le": re.compile(rb"(?:[\t\n\r -~]\x00){4}"),
    "utf-16-be": re.compile(rb"(?:\x00[\t\n\r -~]){4}"),
}


def guessed_encoding(head: bytes) -> str | None:
    """UTF-16 without a byte order mark, if the text begins with four ASCII characters."""
    return next((name for name, start in _UNMARKED.items() if start.match(head)), None)
