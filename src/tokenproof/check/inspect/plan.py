"""`inspect` of a plan: the tokens, the share and the epochs of each dataset in each phase."""

from bisect import bisect_right
from itertools import accumulate

import msgspec

from tokenproof.base.findings import Finding
from tokenproof.base.report.report import Figures
from tokenproof.base.report.summary import Bar, Chart, Summary, Table
from tokenproof.base.wording import count, percent
from tokenproof.loader.stream import LaidPhase, Stream

_COLUMNS, _HEIGHTS = 60, " ▁▂▃▄▅▆▇█"


class Draw(msgspec.Struct):
    """What is taken from one dataset. A row of chat data or of packed data counts in full."""

    dataset: str
    tokens: int
    share: float
    epochs: float


class PhaseFigures(msgspec.Struct):
    tokens: int
    seq_len: int
    batch_size: int | None
    datasets: list[Draw]


class PlanFigures(Figures, kw_only=True):
    path: str
    tokens: int
    max_seq_len: int
    phases: list[PhaseFigures]
    # Over the whole run.
    datasets: list[Draw]

    def summary(self, findings: list[Finding]) -> Summary:
        headline = (
            f"{self.path}: {count(self.tokens, 'token')} in {count(len(self.phases), 'phase')}"
        )
        cells = [
            [str(number), f"{phase.seq_len:,}", *_cells(draw)]
            for number, phase in enumerate(self.phases, 1)
            for draw in phase.datasets
        ]
        cells += [["all", "", *_cells(draw)] for draw in self.datasets]
        table = Table("Phases", ["phase", "seq_len", "dataset", "tokens", "share", "epochs"], cells)
        most = max(1, *(draw.epochs for draw in self.datasets))
        bars = [
            Bar(draw.dataset, f"{draw.epochs:.2f}", draw.epochs / most) for draw in self.datasets
        ]
        chart = Chart("Epochs of each dataset", bars, (1 / most, "one epoch"))
        rows = [("max_seq_len", f"{self.max_seq_len:,}")]
        return Summary(headline, rows, self._picture(), tables=[table], charts=[chart])

    def _picture(self) -> str:
        """The run goes from left to right, and a dataset's height is its share."""
        ends = list(accumulate(phase.tokens for phase in self.phases))
        shown = [bisect_right(ends, (n + 0.5) * self.tokens / _COLUMNS) for n in range(_COLUMNS)]
        shares = [{each.dataset: each.share for each in phase.datasets} for phase in self.phases]
        lines = ["The mixture over the run:"]
        for name in (draw.dataset for draw in self.datasets):
            heights = (shares[phase].get(name, 0) * (len(_HEIGHTS) - 1) for phase in shown)
            marks = (_HEIGHTS[max(1, round(height)) if height else 0] for height in heights)
            lines.append(f"  {''.join(marks)}  {name}")
        return "\n".join(lines)


def plan_figures(stream: Stream) -> PlanFigures:
    phases = list(map(_phase_figures, stream.phases))
    tokens = sum(phase.tokens for phase in phases)
    names = [each.split.dataset for each in stream.datasets]
    totals = {name: Draw(name, tokens=0, share=0, epochs=0) for name in names}
    for draw in (draw for phase in phases for draw in phase.datasets):
        total = totals[draw.dataset]
        total.tokens += draw.tokens
        total.epochs += draw.epochs
        total.share = total.tokens / tokens
    return PlanFigures(
        path=stream.plan.file or "The plan",
        tokens=tokens,
        max_seq_len=stream.plan.max_seq_len,
        phases=phases,
        datasets=list(totals.values()),
    )


def _phase_figures(laid: LaidPhase) -> PhaseFigures:
    samples, seq_len = laid.end - laid.start, laid.phase.seq_len
    members = zip(laid.datasets, laid.order.members, laid.drawn.tolist(), strict=True)
    draws = [
        Draw(each.split.dataset, drawn * seq_len, drawn / samples, drawn / member.size)
        for each, member, drawn in members
    ]
    return PhaseFigures(samples * seq_len, seq_len, laid.phase.batch_size, draws)


def _cells(draw: Draw) -> list[str]:
    return [draw.dataset, f"{draw.tokens:,}", percent(draw.share), f"{draw.epochs:.2f}"]
