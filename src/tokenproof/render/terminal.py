"""A report as plain text. Whatever came from users' files cannot act on the terminal."""

import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, TypeGuard

from tokenproof.core.report import Finding
from tokenproof.core.wording import clip, quoted

# Control characters, those that reorder text, and surrogates, which no stream can encode.
_ACTIVE = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_COLOURS = {"fault": 31, "error": 31, "warning": 33, "note": 36, "ok": 32}


class Summary(NamedTuple):
    """A command's verdict in one line, the figures under it, and any text to show in full."""

    headline: str
    rows: list[tuple[str, str]]
    body: str | None = None
    shows_notes: bool = True


def inert(text: str) -> str:
    return _ACTIVE.sub(lambda found: ascii(found.group())[1:-1], text)


def render_finding(finding: Finding, colour: bool, label: str | None = None) -> str:
    label = label or finding.severity
    place = f"{finding.location}: " if finding.where else ""
    lines = [f"{_painted(label, label, colour)} [{finding.code}] {_line(place + finding.message)}"]
    for name, value in (("expected", finding.expected), ("actual", finding.actual)):
        if value is not None and not (finding.severity == "note" and is_tokenized(value)):
            lines.append(f"  {name + ':':<9} {_line(clip(_value(value), 400))}")
    if finding.hint:
        lines.append(f"  {_line(finding.hint)}")
    return "\n".join(lines)


def render_report(summary: Summary, findings: Iterable[Finding], ok: bool, colour: bool) -> str:
    width = max((len(name) for name, _ in summary.rows), default=0)
    lines = [_painted(_line(summary.headline), "ok" if ok else "fault", colour)]
    lines += [f"  {_line(name):<{width}}  {_line(value)}" for name, value in summary.rows]
    lines += [
        render_finding(finding, colour)
        for finding in findings
        if summary.shows_notes or finding.severity != "note"
    ]
    if summary.body is not None:
        lines += ["", inert(summary.body)]
    return "\n".join(lines)


def table(rows: Sequence[Sequence[str]]) -> str:
    cells = [[_line(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def is_tokenized(value: object) -> TypeGuard[dict[str, Any]]:
    """Whether a finding's value is a text with its ids and tokens."""
    return isinstance(value, dict) and value.keys() >= {"text", "ids", "tokens"}


def _value(value: object) -> str:
    if is_tokenized(value):
        types = f", type ids {value['type_ids']}" if "type_ids" in value else ""
        ids, tokens = (clip(str(value[key]), 120) for key in ("ids", "tokens"))
        return f"{quoted(value['text'] or '', 60)}, ids {ids}, tokens {tokens}{types}"
    return str(value)


def _line(text: str) -> str:
    return inert(text).replace("\n", "\\n")


def _painted(text: str, kind: str, colour: bool) -> str:
    return f"\x1b[1;{_COLOURS[kind]}m{text}\x1b[0m" if colour else text
