"""A report as plain text."""

import math
import re
from collections.abc import Sequence
from itertools import groupby, takewhile

import msgspec

from tokenproof.base.findings import Finding, is_ok
from tokenproof.base.report import patches
from tokenproof.base.report.summary import (
    Bars,
    Marked,
    Piece,
    SideBySide,
    Summary,
    Table,
    inert,
    is_tokenized,
)
from tokenproof.base.wording import clip, from_here, one_line, quoted

_COLOURS = {"fault": 31, "error": 31, "warning": 33, "note": 36, "ok": 32}
_BOLD = "1"
_BAR_WIDTH, _TOKENS_SHOWN = 40, 24
_FEW_TOKENS = 8


def render_text(summary: Summary, findings: list[Finding], colour: bool) -> str:
    width = max((len(name) for name, _ in summary.rows), default=0)
    lines = [_painted(_line(summary.headline), "ok" if is_ok(findings) else "fault", colour)]
    lines += [f"  {_line(name):<{width}}  {_line(value)}" for name, value in summary.rows]
    shown = (f for f in findings if summary.shows_notes or f.severity != "note")
    lines += [render_finding(finding, colour) for finding in shown]
    blocks = [_bars(summary.bars)] if summary.bars else []
    blocks += map(_table, summary.tables)
    blocks += (_side_by_side(pair, colour) for pair in summary.pairs)
    blocks += [inert(summary.text)] if summary.text is not None else []
    blocks += [_first_tokens(summary.tokens)] if summary.tokens else []
    blocks += [patches.as_text(summary.entropies)] if summary.entropies else []
    blocks += [_marked(summary.marked, colour)] if summary.marked else []
    return "\n\n".join(["\n".join(lines), *blocks])


def render_finding(finding: Finding, colour: bool, label: str | None = None) -> str:
    label = label or finding.severity
    place = f"{from_here(finding.location)}: " if finding.location else ""
    lines = [f"{_painted(label, label, colour)} [{finding.code}] {_line(place + finding.message)}"]
    place_of_difference = _first_difference(finding.expected, finding.actual)
    for name, value in (("expected", finding.expected), ("actual", finding.actual)):
        if value is not None and not (finding.severity == "note" and is_tokenized(value)):
            lines.append(
                f"  {name + ':':<9} {_line(clip(_value(value, place_of_difference), 400))}"
            )
    if finding.hint:
        # What is to be pasted stands on lines of its own. Indented, they cannot pass for a verdict.
        first, *pasted = finding.hint.split("\n")
        lines += [f"  {_line(first)}", *(f"    {_line(line)}" for line in pasted)]
    return "\n".join(lines)


def _bars(bars: Bars) -> str:
    most, width = max(bars.counts.values()), max(map(len, bars.counts))
    lines = (
        f"  {name:>{width}}  "
        + f"{'#' * math.ceil(_BAR_WIDTH * number / most)} {number:,}".lstrip()
        for name, number in bars.counts.items()
    )
    return "\n".join([f"{_line(bars.title)}:", *lines])


def _first_tokens(tokens: Sequence[Piece]) -> str:
    shown = "│".join(_line(token.text) for token in tokens[:_TOKENS_SHOWN])
    return f"Its tokens:\n{shown}{'│...' * (len(tokens) > _TOKENS_SHOWN)}"


def _marked(marked: Marked, colour: bool) -> str:
    """Brackets show the exact edges, with or without colour."""
    parts = []
    for is_trained, run in groupby(marked.pieces, lambda piece: piece.trained):
        text = "".join(_piece(piece, colour) for piece in run)
        parts.append(
            f"{_painted('⟦', 'ok', colour)}{text}{_painted('⟧', 'ok', colour)}"
            if is_trained
            else text
        )
    return f"{_line(marked.title)}. What is trained stands in ⟦ ⟧.\n{''.join(parts)}"


def _piece(piece: Piece, colour: bool) -> str:
    styles = [str(_COLOURS["ok"])] * bool(piece.trained) + [_BOLD] * bool(piece.added)
    text = inert(piece.text)
    return f"\x1b[{';'.join(styles)}m{text}\x1b[0m" if colour and styles else text


def _side_by_side(pair: SideBySide, colour: bool) -> str:
    lines = [f"{_line(pair.title)}:"]
    for label, text in pair.sides:
        before, shared, after = (
            inert(re.sub(r"\s+", " ", part)) for part in msgspec.structs.astuple(text)
        )
        marked = _painted(f"⟦{shared}⟧", "warning", colour)
        lines += [f"  {_line(label)}", f"    {before}{marked}{after}".rstrip()]
    return "\n".join(lines)


def _table(table: Table) -> str:
    cells = [[_line(cell) for cell in row] for row in (table.header, *table.rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = ("  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
    return "\n".join([f"{_line(table.title)}:", *lines])


def _first_difference(expected: object, actual: object) -> int:
    if not (is_tokenized(expected) and is_tokenized(actual)):
        return 0
    pairs = zip(expected["ids"], actual["ids"], strict=False)
    return sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], pairs))


def _value(value: object, place: int) -> str:
    """Of many tokens, only those around `place` are shown."""
    if not is_tokenized(value):
        return str(value)
    ids, tokens = value["ids"], value["tokens"]
    types = f", type ids {value['type_ids']}" if "type_ids" in value else ""
    if len(ids) <= _FEW_TOKENS or types:
        return f"{quoted(value['text'] or '', 60)}, ids {ids}, tokens {tokens}{types}"
    start, stop = max(0, place - _FEW_TOKENS // 2), place + _FEW_TOKENS
    before = "│".join(map(str, tokens[start:place]))
    after = "│".join(map(str, tokens[place:stop]))
    first = f", from id {ids[place]} on" if place < len(ids) else ", and no more"
    return f"{'...' if start else ''}{before}⟦{after}⟧{first}"


def _line(text: str) -> str:
    return one_line(inert(text))


def _painted(text: str, kind: str, colour: bool) -> str:
    return f"\x1b[1;{_COLOURS[kind]}m{text}\x1b[0m" if colour else text
