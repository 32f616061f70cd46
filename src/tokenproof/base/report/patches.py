"""A document with its entropies and patch boundaries."""

import unicodedata
from collections.abc import Iterator
from itertools import accumulate
from typing import NamedTuple

from tokenproof.base.report.summary import PatchedText, inert

_BARS = "▁▂▃▄▅▆▇█"
LARGEST_NATS = 5.56
_COLUMNS = 100


class Character(NamedTuple):
    text: str
    # The uncertainty about its first byte, which is stored with the token before that.
    entropy: float
    starts_patch: bool
    is_split: bool


def as_text(patched: PatchedText) -> str:
    lines = ["| starts a patch; a bar is the uncertainty about the character above it."]
    top = bottom = ""
    for character in characters(patched):
        shown = ("|" if character.starts_patch else "") + visible(character.text)
        bar = _BARS[min(len(_BARS) - 1, int(max(0, character.entropy) / LARGEST_NATS * len(_BARS)))]
        top += shown
        bottom += " " * character.starts_patch + bar * _width(visible(character.text))
        if len(bottom) >= _COLUMNS or character.text == "\n":
            lines, top, bottom = [*lines, top, bottom], "", ""
    return "\n".join([*lines, top, bottom]).rstrip()


def characters(patched: PatchedText) -> Iterator[Character]:
    starts, position = set(accumulate(patched.patch_lengths)), 1
    for text in patched.text:
        size = len(text.encode())
        is_split = any(position + n in starts for n in range(1, size))
        yield Character(text, patched.entropies[position - 1], position in starts, is_split)
        position += size


def visible(text: str) -> str:
    return {"\n": "↵", "\t": "→", "|": "¦"}.get(text) or inert(text)


def _width(text: str) -> int:
    wide = sum(unicodedata.east_asian_width(character) in "WF" for character in text)
    return wide + sum(
        unicodedata.category(character) not in ("Mn", "Me", "Cf") for character in text
    )
