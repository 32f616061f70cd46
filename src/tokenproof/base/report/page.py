"""A report as one HTML file that opens offline and runs no script."""

import re
from difflib import SequenceMatcher
from importlib import resources
from typing import NamedTuple

import jinja2
import msgspec
from markupsafe import Markup

from tokenproof.base.findings import SEVERITIES, Finding, is_ok
from tokenproof.base.report import patches
from tokenproof.base.report.summary import Bar, Bars, Chart, Summary, inert, is_tokenized
from tokenproof.base.version import __version__
from tokenproof.base.wording import clip, from_here, quoted

_SIGNATURE = re.compile(rb'<!doctype html>.*<p class="quiet">tokenproof [a-z ]+ \S+ version ', re.S)
_MOST_CHIPS = 200


class Chip(NamedTuple):
    text: str
    number: int | None
    differs: bool


def is_our_page(head: bytes) -> bool:
    return bool(_SIGNATURE.match(head))


def render_page(command: str, summary: Summary, findings: list[Finding]) -> str:
    charts = [_count_chart(summary.bars)] if summary.bars else []
    if summary.grid:
        summary = summary._replace(tables=summary.tables[:-1])
    environment = jinja2.Environment(
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: value if isinstance(value, Markup) else inert(str(value)),
    )
    environment.filters.update(clip=clip, quoted=quoted, visible=patches.visible)
    environment.tests.update(tokenized=is_tokenized)
    # Pages get published, and must not show the folders above the working one.
    findings = list(map(_from_here, findings))
    source = resources.files(__package__).joinpath("page.html").read_text("utf-8")
    return environment.from_string(source).render(
        command=command.replace("_", " "),
        version=__version__,
        summary=summary,
        ok=is_ok(findings),
        findings={level: [f for f in findings if f.severity == level] for level in SEVERITIES},
        side_by_side=_side_by_side,
        characters=summary.entropies and patches.characters(summary.entropies),
        largest_nats=patches.LARGEST_NATS,
        charts=[*charts, *summary.charts],
        grid=summary.grid,
    )


def _from_here(finding: Finding) -> Finding:
    where = finding.where
    if where and where.file:
        where = msgspec.structs.replace(where, file=from_here(where.file))
    return msgspec.structs.replace(finding, where=where)


def _count_chart(bars: Bars) -> Chart:
    most = max(bars.counts.values())
    return Chart(bars.title, [Bar(name, f"{n:,}", n / most) for name, n in bars.counts.items()])


def _side_by_side(finding: Finding) -> tuple[list[Chip], list[Chip]] | None:
    """Both sides' tokens or values, with those that the other side lacks marked."""
    expected, actual = _items(finding.expected), _items(finding.actual)
    if expected is None or actual is None:
        return None
    blocks = SequenceMatcher(None, expected, actual, autojunk=False).get_matching_blocks()
    kept = [{block[side] + n for block in blocks for n in range(block.size)} for side in (0, 1)]
    if is_tokenized(finding.expected) and len(expected) == len(actual) and len(blocks) > 1:
        # Both are excerpts of one length. Where one ends, the other's rest was never compared.
        last = blocks[-2]
        ends = [last[side] + last.size for side in (0, 1)]
        if max(ends) == len(expected):
            kept = [
                same | set(range(end, len(actual))) for same, end in zip(kept, ends, strict=True)
            ]
    ours, theirs = (
        [Chip(*item, place not in same) for place, item in enumerate(items)]
        for items, same in zip((expected, actual), kept, strict=True)
    )
    return ours, theirs


def _items(value: object) -> list[tuple[str, int | None]] | None:
    if is_tokenized(value):
        return list(zip(map(str, value["tokens"]), value["ids"], strict=True))
    if isinstance(value, list) and len(value) <= _MOST_CHIPS:
        return [(f"{item:.6g}" if isinstance(item, float) else str(item), None) for item in value]
    return None
