"""A document with its entropies and patch boundaries, for a terminal and as a page."""

import html
import unicodedata
from collections.abc import Iterator
from itertools import accumulate
from typing import Any, NamedTuple

from tokenproof.render.terminal import inert

_BARS = "▁▂▃▄▅▆▇█"
_LARGEST_NATS = 5.56
_COLUMNS = 100
_STYLE = """
body { font: 16px system-ui, sans-serif; margin: 2rem auto; max-width: 70rem; padding: 0 1rem }
main { font: 18px ui-monospace, monospace; display: flex; flex-wrap: wrap; row-gap: .8rem }
span { white-space: pre; padding-top: 44px; min-width: 1ch; unicode-bidi: isolate;
  background: linear-gradient(#d9730d, #d9730d)
    0 calc(44px - var(--bar)) / 100% var(--bar) no-repeat }
span.start { border-left: 2px solid #1f5fbf; margin-left: 3px; padding-left: 1px }
hr { flex-basis: 100%; border: 0; margin: -.4rem 0 }
"""


class _Character(NamedTuple):
    text: str
    # The uncertainty about its first byte, which is stored with the token before that.
    entropy: float
    starts_patch: bool
    is_split: bool


def as_text(stats: dict[str, Any]) -> str:
    lines: list[str] = []
    top = bottom = ""
    for character in _characters(stats):
        shown = ("|" if character.starts_patch else "") + _visible(character.text)
        bar = _BARS[
            min(len(_BARS) - 1, int(max(0, character.entropy) / _LARGEST_NATS * len(_BARS)))
        ]
        top += shown
        bottom += " " * character.starts_patch + bar * _width(_visible(character.text))
        if len(bottom) >= _COLUMNS or character.text == "\n":
            lines, top, bottom = [*lines, top, bottom], "", ""
    return "\n".join([*lines, top, bottom]).rstrip()


def as_page(headline: str, stats: dict[str, Any]) -> str:
    """One file that opens offline, and runs no script."""
    cells = []
    for character in _characters(stats):
        height = 40 * min(1, max(0, character.entropy) / _LARGEST_NATS)
        title = f"{character.entropy:.2f} nats" + ", split by a boundary" * character.is_split
        cells.append(
            f'<span class="{"start" * character.starts_patch}" style="--bar:{height:.0f}px" '
            f'title="{title}">{html.escape(_visible(character.text))}</span>'
            + "<hr>"
            * (character.text == "\n")
        )
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8">'
        '<meta http-equiv="Content-Security-Policy" '
        """content="default-src 'none'; style-src 'unsafe-inline'">"""
        f"<title>Patches</title><style>{_STYLE}</style><h1>{html.escape(inert(headline))}</h1>"
        "<p>A bar is the model's uncertainty about the character below it. A line starts a patch."
        f"<main>{''.join(cells)}</main></html>\n"
    )


def _characters(stats: dict[str, Any]) -> Iterator[_Character]:
    starts, position = set(accumulate(stats["patch_lengths"])), 1
    for text in stats["text"]:
        size = len(text.encode())
        is_split = any(position + n in starts for n in range(1, size))
        yield _Character(text, stats["entropies"][position - 1], position in starts, is_split)
        position += size


def _visible(text: str) -> str:
    return {"\n": "↵", "\t": "→", "|": "¦"}.get(text) or inert(text)


def _width(text: str) -> int:
    wide = sum(unicodedata.east_asian_width(character) in "WF" for character in text)
    return wide + sum(
        unicodedata.category(character) not in ("Mn", "Me", "Cf") for character in text
    )
