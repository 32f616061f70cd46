"""The one report type, and the errors that carry its findings."""

from __future__ import annotations

from typing import Any, Literal

import msgspec

Severity = Literal["fault", "warning", "note"]
SEVERITIES: tuple[Severity, ...] = ("fault", "warning", "note")
REPORT_VERSION = 1


class Where(msgspec.Struct, frozen=True, omit_defaults=True):
    """A place in users' data. Lines count from 1; records and positions from 0."""

    file: str | None = None
    line: int | None = None
    record: int | None = None
    field: str | None = None
    position: int | None = None
    # The path of a PyTorch module.
    module: str | None = None

    def __str__(self) -> str:
        numbered = [
            f"{name} {value}"
            for name in ("line", "record", "field", "position")
            if (value := getattr(self, name)) is not None
        ]
        return ", ".join(filter(None, [self.file, *numbered, self.module]))


class Finding(msgspec.Struct, frozen=True):
    """One thing that a command found. `code` is stable; the wording of `message` is not."""

    code: str
    severity: Severity
    message: str
    where: Where | None = None
    expected: Any = None
    actual: Any = None
    hint: str | None = None

    @property
    def location(self) -> str | None:
        return str(self.where) if self.where else None

    def __str__(self) -> str:
        text = f"{self.location}: {self.message}" if self.where else self.message
        return f"{text} {self.hint}" if self.hint else text

    def to_dict(self) -> dict[str, Any]:
        return {**msgspec.to_builtins(self), "location": self.location}


class Report(msgspec.Struct, dict=True):
    """What a command found, and figures on what it covered."""

    findings: list[Finding] = []
    stats: dict[str, Any] = {}

    @property
    def ok(self) -> bool:
        return all(finding.severity != "fault" for finding in self.findings)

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

    def _repr_html_(self) -> str:
        """Notebooks call this. The function that made a report leaves its name in `_command`."""
        from tokenproof.render.page import render_for_notebook

        return render_for_notebook(getattr(self, "_command", None), self)


class Error(Exception):
    """A command could not run. `finding` has the place, the cause and the way out."""

    def __init__(
        self, code: str, message: str, where: Where | None = None, hint: str | None = None
    ) -> None:
        super().__init__(code, message, where, hint)
        self.finding = Finding(code, "fault", message, where, hint=hint)

    def __str__(self) -> str:
        return str(self.finding)


class Damaged(Error):
    """A dataset cannot be read as it is. For `verify` that is a verdict, not a failure to run."""


class Mismatch(Exception):
    """A fast path is not exact, so its reference must do the work. `finding` shows why."""

    def __init__(self, finding: Finding) -> None:
        super().__init__(finding)
        self.finding = finding


class CheckFailed(Error):
    """Raised by `Report.raise_if_failed`."""

    def __init__(self, report: Report) -> None:
        Exception.__init__(self, report)
        self.report = report
        self._faults = [finding for finding in report.findings if finding.severity == "fault"]
        self.finding = self._faults[0]

    def __str__(self) -> str:
        return "\n".join(map(str, self._faults))
