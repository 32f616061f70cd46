"""A report as plain text. Whatever came from users' files cannot act on the terminal."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from tokenproof.core.report import Finding
from tokenproof.core.wording import clip

# Control characters, those that reorder text, and surrogates, which no stream can encode.
_ACTIVE = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_COLOURS = {"fault": 31, "error": 31, "warning": 33, "note": 36, "ok": 32}


class Summary(NamedTuple):
    """A command's verdict in one line, the figures under it, and any text to show in full."""

    headline: str
    rows: list[tuple[str, str]]
    body: str | None = None


def inert(text: str) -> str:
    return _ACTIVE.sub(lambda found: ascii(found.group())[1:-1], text)


def render_finding(finding: Finding, colour: bool, label: str | None = None) -> str:
    label = label or finding.severity
    place = f"{finding.location}: " if finding.where else ""
    lines = [f"{_painted(label, label, colour)} [{finding.code}] {_line(place + finding.message)}"]
    for name, value in (("expected", finding.expected), ("actual", finding.actual)):
        if value is not None:
            lines.append(f"  {name + ':':<9} {_line(clip(str(value), 400))}")
    if finding.hint:
        lines.append(f"  {_line(finding.hint)}")
    return "\n".join(lines)


def render_report(summary: Summary, findings: Iterable[Finding], ok: bool, colour: bool) -> str:
    width = max((len(name) for name, _ in summary.rows), default=0)
    lines = [_painted(_line(summary.headline), "ok" if ok else "fault", colour)]
    lines += [f"  {_line(name):<{width}}  {_line(value)}" for name, value in summary.rows]
    lines += [render_finding(finding, colour) for finding in findings]
    if summary.body is not None:
        lines += ["", inert(summary.body)]
    return "\n".join(lines)


def _line(text: str) -> str:
    return inert(text).replace("\n", "\\n")


def _painted(text: str, kind: str, colour: bool) -> str:
    return f"\x1b[1;{_COLOURS[kind]}m{text}\x1b[0m" if colour else text
