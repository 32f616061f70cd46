"""What a command finds, and the errors that carry a finding."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, Literal, Self

import msgspec

Severity = Literal["fault", "warning", "note"]
SEVERITIES: tuple[Severity, ...] = ("fault", "warning", "note")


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
        return {**msgspec.to_builtins(self, enc_hook=str), "location": self.location}


def is_ok(findings: Iterable[Finding]) -> bool:
    return all(finding.severity != "fault" for finding in findings)


class Error(Exception):
    """A command could not run. `finding` has the place, the cause and a hint."""

    def __init__(
        self, code: str, message: str, where: Where | None = None, hint: str | None = None
    ) -> None:
        super().__init__(code, message, where, hint)
        self.finding = Finding(code, "fault", message, where, hint=hint)

    def __str__(self) -> str:
        return str(self.finding)

    @classmethod
    def of(cls, finding: Finding) -> Self:
        return cls(finding.code, finding.message, finding.where, finding.hint)


class Damaged(Error):
    """A dataset is corrupt. `verify` reports this as a fault, not as a failure to run."""


class Mismatch(Exception):
    """A fast path gave other results than its reference, which must now redo the work."""

    def __init__(self, finding: Finding) -> None:
        super().__init__(finding)
        self.finding = finding
