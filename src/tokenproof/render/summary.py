"""A report in words, before it is laid out for a terminal or a page."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeGuard

from tokenproof.core.report import Report
from tokenproof.core.wording import count

# Control characters, those that reorder text, and surrogates, which no stream can encode.
_ACTIVE = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


class Bars(NamedTuple):
    title: str
    counts: Mapping[str, int]


class Table(NamedTuple):
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]


class Marked(NamedTuple):
    """A sequence, as the `pieces` that `inspect` gives for chat data."""

    title: str
    pieces: list[dict[str, Any]]


class SideBySide(NamedTuple):
    """Two texts by their labels, each as what comes `before`, is `shared` and comes `after`."""

    title: str
    sides: Sequence[tuple[str, Mapping[str, str]]]


class Summary(NamedTuple):
    """A command's verdict in one line, the figures under it, and what else there is to show."""

    headline: str
    rows: list[tuple[str, str]]
    text: str | None = None
    bars: Bars | None = None
    tables: Sequence[Table] = ()
    # The stats of `patch view`.
    entropies: dict[str, Any] | None = None
    shows_notes: bool = True
    marked: Marked | None = None
    # The tokens of `text`, each with its `text` and `ids`.
    tokens: Sequence[dict[str, Any]] = ()
    pairs: Sequence[SideBySide] = ()


def inert(text: str) -> str:
    """Spell out the characters that could act on a terminal, or reorder a page."""
    return _ACTIVE.sub(lambda found: ascii(found.group())[1:-1], text)


def is_tokenized(value: object) -> TypeGuard[dict[str, Any]]:
    """Whether a finding's value is a text with its ids and tokens."""
    return isinstance(value, dict) and value.keys() >= {"text", "ids", "tokens"}


def verdict(report: Report) -> str:
    faults = sum(finding.severity == "fault" for finding in report.findings)
    return f"FAILED: {count(faults, 'fault')}." if faults else "OK: no fault found."


def amount(figures: dict[str, Any]) -> str:
    tokens, documents = count(figures["tokens"], "token"), figures["documents"]
    return tokens if documents is None else f"{tokens} in {count(documents, 'document')}"


def pinned(name: str | None, commit: str | None) -> str:
    return (name or "") + (f" at {commit[:12]}" if commit else "")
