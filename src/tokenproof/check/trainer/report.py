"""The figures of `check trainer`, and how they are shown."""

import msgspec

from tokenproof.base.findings import Finding, is_ok
from tokenproof.base.report.report import Figures
from tokenproof.base.report.summary import Summary, Table, error_chart, verdict
from tokenproof.base.wording import count, listing, quoted


class ShownToken(msgspec.Struct, kw_only=True):
    """A token of the smallest batch that shows a fault. Rows count through the whole step."""

    row: int
    position: int
    token: str
    trained: bool
    # Positions in the same row.
    may_see: list[int]
    sees: list[int] | None = None
    # Its weight in the trainer's loss. In the reference, each trained token has 1.
    weight: float | None = None

    def cells(self) -> list[str]:
        cells = [str(self.row), str(self.position), quoted(self.token)]
        cells += ["yes" if self.trained else "no", _spans(self.may_see)]
        if self.sees is not None:
            return [*cells, _spans(self.sees)]
        return [*cells, "-" if self.weight is None else f"{self.weight:.3g}"]


class TrainerFigures(Figures, kw_only=True):
    trainer: str
    model: str
    device: str
    precision: str
    ranks: int
    # These count all ranks.
    batches: int = 0
    sequences: int = 0
    trained_tokens: int = 0
    # The sequences of a chat by what they train, such as "every reply".
    trained: dict[str, int] = msgspec.field(default_factory=dict)
    compared: list[str] = msgspec.field(default_factory=list)
    not_compared: list[str] = msgspec.field(default_factory=list)
    tolerance: float
    # The gradient's relative L2 error, in all and by layer. None stands for no number.
    error: float | None = None
    layers: dict[str, float | None] = msgspec.field(default_factory=dict)
    example: list[ShownToken] = msgspec.field(default_factory=list)

    def summary(self, findings: list[Finding]) -> Summary:
        headline = verdict(findings)
        if self.not_compared and is_ok(findings):
            headline = f"OK in part. Not compared: the {listing(self.not_compared)}."
        ranks = f", on {self.ranks} ranks" if self.ranks > 1 else ""
        step = f"{count(self.batches, 'batch', 'batches')}{ranks}"
        if self.sequences:
            tokens = count(self.trained_tokens, "trained token")
            step += f": {count(self.sequences, 'sequence')}, {tokens}"
        rows = [
            ("trainer", f"{self.trainer} of {self.model}, in {self.precision} on {self.device}"),
            ("step", step),
            ("compared", listing(self.compared) or "nothing"),
        ]
        if self.trained:
            rows.append(("trained", listing(f"{how} in {n:,}" for how, n in self.trained.items())))
        if self.error is not None:
            off = (
                f"off by {self.error:.2g} from each sequence alone; the limit is {self.tolerance:g}"
            )
            rows.append(("gradient", off))
        tables = []
        if self.example:
            last = "weight" if self.example[0].sees is None else "sees"
            header = ("row", "position", "token", "trained", "may see", last)
            lines = [token.cells() for token in self.example]
            tables.append(Table("The smallest batch that shows it", header, lines))
        chart = error_chart("Error of the gradient by layer", self.layers, self.tolerance)
        return Summary(headline, rows, tables=tables, charts=[chart] if self.layers else [])


def _spans(positions: list[int]) -> str:
    """Such as "0-2, 57"."""
    known = set(positions)
    firsts = [position for position in positions if position - 1 not in known]
    lasts = [position for position in positions if position + 1 not in known]
    spans = [str(a) if a == b else f"{a}-{b}" for a, b in zip(firsts, lasts, strict=True)]
    return ", ".join(spans) or "-"
