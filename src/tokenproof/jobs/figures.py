"""What the report of every job says about its run and its output."""

from collections.abc import Mapping
from typing import ClassVar

from msgspec import UNSET, UnsetType

from tokenproof.base.findings import Finding
from tokenproof.base.report.report import Figures
from tokenproof.base.report.summary import Summary
from tokenproof.base.wording import count, listing
from tokenproof.jobs.manifest import FILENAME


class JobFigures(Figures, kw_only=True):
    """Figures of a run. They are used alone for a shard whose job is not yet finished."""

    output: str
    up_to_date: bool = False
    pieces: int = 0
    reused_pieces: int = 0
    shard: str | UnsetType = UNSET
    waiting_for: list[int] | UnsetType = UNSET
    seconds: float = 0.0

    def summary(self, findings: list[Finding]) -> Summary:
        waiting = self.waiting_for or []
        rows = [
            ("tasks", f"{self.pieces:,}, of which {self.reused_pieces:,} were reused"),
            ("not yet done", f"{count(len(waiting), 'shard')}: {listing(waiting)}"),
        ]
        return Summary(f"Shard {self.shard} of {self.output} is done.", rows)


class OutputFigures(JobFigures, kw_only=True):
    """For a finished folder. Each recipe adds its own figures and rows."""

    done: ClassVar[str] = "Prepared"

    files: list[str]
    commit: str | None
    records: int
    documents: int
    rejected: int
    repaired: int
    left_out: int

    def own_rows(self) -> list[tuple[str, str]]:
        return []

    def summary(self, findings: list[Finding]) -> Summary:
        rows = self.own_rows()
        fates = [f"{self.left_out:,} left out"] if self.left_out else []
        if self.rejected or self.repaired:
            fates.append(f"{self.rejected:,} skipped, {self.repaired:,} repaired")
        if fates:
            rows.insert(0, ("records", f"{self.records:,} read, {', '.join(fates)}"))
        if self.reused_pieces:
            rows.append(("resumed", f"{self.reused_pieces:,} of {self.pieces:,} tasks reused"))
        rows.append(("files", listing([FILENAME, *self.files])))
        if self.up_to_date:
            return Summary(f"{self.output} is already up to date.", rows)
        return Summary(f"{self.done} {self.output}.", rows)


def by_split(splits: Mapping[str, Mapping[str, int]], figure: str) -> str:
    """The sum of a figure, and then each split's share if there are several."""
    total = f"{sum(counts[figure] for counts in splits.values()):,}"
    shares = [f"{name} {counts[figure]:,}" for name, counts in splits.items()]
    return f"{total} ({', '.join(shares)})" if len(shares) > 1 else total
