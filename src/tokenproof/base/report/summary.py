"""A report in words, before it is laid out for a terminal or a page."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeGuard

import msgspec
from msgspec import UNSET, UnsetType

from tokenproof.base.findings import Finding
from tokenproof.base.wording import count

# Control characters, those that reorder text, and surrogates, which no stream can encode.
_ACTIVE = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
# Errors are drawn on a scale of powers of ten, from float32's noise up.
_LEAST_POWER, _MOST_POWER = -8, 1


class Bars(NamedTuple):
    title: str
    counts: Mapping[str, int]


class Table(NamedTuple):
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]


class Piece(msgspec.Struct):
    """A token, or the few that share a character. Only chat data has the two flags."""

    text: str
    ids: list[int]
    trained: bool | UnsetType = UNSET
    added: bool | UnsetType = UNSET


class Marked(NamedTuple):
    """A sequence of chat data."""

    title: str
    pieces: list[Piece]


class Excerpt(msgspec.Struct):
    before: str
    shared: str
    after: str


class PatchedText(NamedTuple):
    text: str
    entropies: list[float]
    patch_lengths: list[int]


class Bar(NamedTuple):
    label: str
    value: str
    share: float
    is_bad: bool = False


class Chart(NamedTuple):
    title: str
    bars: list[Bar]
    # Where a line is drawn across the bars, and what it is called.
    mark: tuple[float, str] | None = None


class Grid(NamedTuple):
    """A row is a tokenizer's name, its verdict, and for each code a severity, "waived" or None."""

    codes: list[str]
    rows: list[tuple[str, str, list[str | None]]]


class Cell(NamedTuple):
    text: str
    # What pointing at it shows.
    about: str
    # "ok", "fault", "note" or "quiet", and how strongly it is coloured, from 0 to 1.
    tone: str
    strength: float


class Heatmap(NamedTuple):
    title: str
    # By row, and then by column.
    cells: Mapping[str, Mapping[str, Cell]]
    key: str | None

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(name for row in self.cells.values() for name in row))


class SideBySide(NamedTuple):
    """Two texts by their labels."""

    title: str
    sides: Sequence[tuple[str, Excerpt]]


class Summary(NamedTuple):
    """A command's verdict in one line, the figures under it, and what else there is to show."""

    headline: str
    rows: list[tuple[str, str]]
    text: str | None = None
    bars: Bars | None = None
    tables: Sequence[Table] = ()
    entropies: PatchedText | None = None
    shows_notes: bool = True
    marked: Marked | None = None
    # The tokens of `text`.
    tokens: Sequence[Piece] = ()
    pairs: Sequence[SideBySide] = ()
    # Only a page has these. The grid stands for the last table there.
    charts: Sequence[Chart] = ()
    grid: Grid | None = None
    heatmaps: Sequence[Heatmap] = ()


def inert(text: str) -> str:
    """Spell out the characters that could act on a terminal, or reorder a page."""
    return _ACTIVE.sub(lambda found: ascii(found.group())[1:-1], text)


def is_tokenized(value: object) -> TypeGuard[dict[str, Any]]:
    """Whether a finding's value is a text with its ids and tokens."""
    return isinstance(value, dict) and value.keys() >= {"text", "ids", "tokens"}


def verdict(findings: list[Finding]) -> str:
    faults = sum(finding.severity == "fault" for finding in findings)
    return f"FAILED: {count(faults, 'fault')}." if faults else "OK: no fault found."


def amount(tokens: int, documents: int | None) -> str:
    if documents is None:
        return count(tokens, "token")
    return f"{count(tokens, 'token')} in {count(documents, 'document')}"


def pinned(name: str | None, commit: str | None) -> str:
    return (name or "") + (f" at {commit[:12]}" if commit else "")


def error_chart(title: str, errors: Mapping[str, float | None], limit: float | None) -> Chart:
    bars = []
    for name, error in errors.items():
        if error is None:
            bars.append(Bar(name, "no number", 1, is_bad=True))
        else:
            is_bad = limit is not None and error > limit
            bars.append(Bar(name, f"{error:.2g}", _on_scale(error), is_bad))
    mark = None if limit is None else (_on_scale(limit), f"the limit, {limit:g}")
    return Chart(f"{title} (log scale)", bars, mark)


def _on_scale(error: float) -> float:
    power = math.log10(error) if error > 0 else _LEAST_POWER
    return min(1, max(0, (power - _LEAST_POWER) / (_MOST_POWER - _LEAST_POWER)))
