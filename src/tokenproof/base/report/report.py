"""The one report type: what a command found, and figures on what it covered."""

from functools import cached_property
from typing import Any

import msgspec

from tokenproof.base.findings import Error, Finding, is_ok
from tokenproof.base.report.summary import Summary, verdict
from tokenproof.base.report.terminal import render_text

REPORT_VERSION = 1


class Figures(msgspec.Struct, kw_only=True):
    """Each command has a subclass, whose fields are the keys of `Report.stats`.

    A field that is UNSET is left out.
    """

    def summary(self, findings: list[Finding]) -> Summary:
        """The figures in words, for a terminal or a page."""
        return Summary(verdict(findings), [])


class Report(msgspec.Struct, dict=True):
    """What a command found, and figures on what it covered."""

    findings: list[Finding] = []
    figures: Figures = msgspec.field(default_factory=Figures)
    # The name of the function that made it.
    command: str = "report"

    @property
    def ok(self) -> bool:
        return is_ok(self.findings)

    @cached_property
    def stats(self) -> dict[str, Any]:
        """The figures as plain values."""
        return dict(msgspec.to_builtins(self.figures, enc_hook=str))

    def raise_if_failed(self) -> None:
        if not self.ok:
            raise CheckFailed(self)

    def to_dict(self) -> dict[str, Any]:
        """The object that `--json` prints."""
        return {
            "version": REPORT_VERSION,
            "ok": self.ok,
            "findings": [finding.to_dict() for finding in self.findings],
            "stats": self.stats,
        }

    def __str__(self) -> str:
        return self.as_text()

    def summary(self) -> Summary:
        return self.figures.summary(self.findings)

    def as_text(self, colour: bool = False) -> str:
        return render_text(self.summary(), self.findings, colour)

    def _repr_html_(self) -> str:
        """Notebooks call this. A frame keeps the page's styles and the notebook's apart."""
        from html import escape

        from tokenproof.base.report.page import render_page  # Jinja is slow to import.

        page = render_page(self.command, self.summary(), self.findings)
        style = "width: 100%; height: 30rem; border: 0; resize: vertical"
        return f'<iframe sandbox style="{style}" srcdoc="{escape(page)}"></iframe>'


class CheckFailed(Error):
    """Raised by `Report.raise_if_failed`."""

    def __init__(self, report: Report) -> None:
        Exception.__init__(self, report)
        self.report = report
        self._faults = [finding for finding in report.findings if finding.severity == "fault"]
        self.finding = self._faults[0]

    def __str__(self) -> str:
        return "\n".join(map(str, self._faults))
