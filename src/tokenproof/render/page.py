"""A report as one HTML file that opens offline and runs no script."""

import re
from importlib import resources

import jinja2
import msgspec
from markupsafe import Markup, escape

from tokenproof.core.report import SEVERITIES, Finding, Report
from tokenproof.core.version import __version__
from tokenproof.core.wording import clip, from_here, quoted
from tokenproof.render import patches, pictures
from tokenproof.render.summaries import summary_of
from tokenproof.render.summary import Bars, Summary, inert, is_tokenized, verdict

_SIGNATURE = re.compile(rb'<!doctype html>.*<p class="quiet">tokenproof [a-z ]+ \S+ version ', re.S)


def is_our_page(head: bytes) -> bool:
    return bool(_SIGNATURE.match(head))


def render_page(command: str, report: Report, lengths: Bars | None = None) -> str:
    summary, stats = summary_of(command, report), report.stats
    charts = [pictures.count_chart(bars) for bars in (summary.bars, lengths) if bars]
    charts += pictures.error_charts(stats.get("engines", ()))
    grid = None
    if "models" in stats and "name" not in stats:
        grid, summary = (
            pictures.catalogue_grid(stats["models"]),
            summary._replace(tables=summary.tables[:-1]),
        )
    return _filled(command, summary, report, charts=charts, grid=grid)


def render_for_notebook(command: str | None, report: Report) -> str:
    """The page in a frame, which keeps its styles and the notebook's apart."""
    page = (
        render_page(command, report)
        if command
        else _filled("report", Summary(verdict(report), []), report, charts=[], grid=None)
    )
    style = "width: 100%; height: 30rem; border: 0; resize: vertical"
    return f'<iframe sandbox style="{style}" srcdoc="{escape(page)}"></iframe>'


def render_failure(command: str, report: Report) -> str:
    return _filled(command, Summary("Could not run.", []), report, charts=[], grid=None)


def _filled(command: str, summary: Summary, report: Report, **shown: object) -> str:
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
    findings = list(map(_from_here, report.findings))
    source = resources.files(__package__).joinpath("page.html").read_text("utf-8")
    return environment.from_string(source).render(
        command=command.replace("_", " "),
        version=__version__,
        summary=summary,
        ok=report.ok,
        findings={level: [f for f in findings if f.severity == level] for level in SEVERITIES},
        side_by_side=pictures.side_by_side,
        characters=summary.entropies and patches.characters(summary.entropies),
        largest_nats=patches.LARGEST_NATS,
        **shown,
    )


def _from_here(finding: Finding) -> Finding:
    where = finding.where
    if where and where.file:
        where = msgspec.structs.replace(where, file=from_here(where.file))
    return msgspec.structs.replace(finding, where=where)
