"""Finding the characters of texts on which tokenizers may differ."""

import unicodedata

import numpy as np
from numpy.typing import NDArray

# The two versions of tokenizers agree on every character before Arabic.
_FIRST_RECENT = "\u0600"


def codes_beyond_ascii(texts: list[str]) -> NDArray[np.unsignedinteger]:
    # UTF-16 is the form that Python's strings convert to fastest.
    encoded = b"".join([text.encode("utf-16-le") for text in texts if not text.isascii()])
    units = np.frombuffer(encoded, "<u2")
    codes = units[units > 127]
    if (codes >> 11 == 0xD800 >> 11).any():
        return np.frombuffer(codes.tobytes().decode("utf-16-le").encode("utf-32-le"), "<u4")
    return codes


def first_recent(text: str) -> int | None:
    """The index of the first character that older Unicode tables lack or classify differently."""
    places = [text.find(c) for c in set(text) if c >= _FIRST_RECENT and _is_recent(c)]
    return min(places, default=None)


def _is_recent(character: str) -> bool:
    """Whether it is new or reclassified since Unicode 3.2. New symbols do not change splitting."""
    now, before = unicodedata.category(character), unicodedata.ucd_3_2_0.category(character)
    return now == "Cn" or (now != before and not (before == "Cn" and now.startswith("S")))
