"""`inspect` of a plan or of several datasets: the tokens, the share and the epochs of each."""

from bisect import bisect_right
from itertools import accumulate

import msgspec

from tokenproof.base.findings import Finding, Where
from tokenproof.base.report.report import Figures
from tokenproof.base.report.summary import Bar, Chart, Summary, Table
from tokenproof.base.wording import count, one_line, percent
from tokenproof.dataset.split import Split
from tokenproof.loader.stream import LaidPhase, Stream

# Up to about this many, a repeated token is worth nearly a new one (Muennighoff and others, 2023).
_MOST_EPOCHS = 4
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
    tokens_per_step: int | None
    datasets: list[Draw]


class SourceFigures(msgspec.Struct):
    """What a dataset holds. `share` is of the tokens of all, in the split that is shown."""

    dataset: str
    documents: int | None
    tokens: int
    share: float


class SourcesFigures(Figures, kw_only=True):
    tokens: int
    sources: list[SourceFigures]

    def summary(self, findings: list[Finding]) -> Summary:
        headline = f"{count(self.tokens, 'token')} in {count(len(self.sources), 'dataset')}"
        return Summary(headline, [], tables=[_sources_table(self.sources)])


class PlanFigures(Figures, kw_only=True):
    path: str
    tokens: int
    max_seq_len: int
    phases: list[PhaseFigures]
    # Over the whole run.
    datasets: list[Draw]
    sources: list[SourceFigures]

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
        tables = [_sources_table(self.sources), table]
        return Summary(headline, rows, self._picture(), tables=tables, charts=[chart])

    def _picture(self) -> str:
        """The run goes from left to right, and a dataset's height is its share."""
        ends = list(accumulate(phase.tokens for phase in self.phases))
        shown = [bisect_right(ends, (n + 0.5) * self.tokens / _COLUMNS) for n in range(_COLUMNS)]
        shares = [{each.dataset: each.share for each in phase.datasets} for phase in self.phases]
        lines = ["The mixture over the run:"]
        for name in (draw.dataset for draw in self.datasets):
            heights = (shares[phase].get(name, 0) * (len(_HEIGHTS) - 1) for phase in shown)
            marks = (_HEIGHTS[max(1, round(height)) if height else 0] for height in heights)
            lines.append(f"  {''.join(marks)}  {one_line(name)}")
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
        sources=sources_figures([each.split for each in stream.datasets]).sources,
    )


def sources_figures(splits: list[Split]) -> SourcesFigures:
    total, sources = sum(len(split.ids) for split in splits), []
    for split in splits:
        # Without an index, counting the documents would read every id.
        documents = None if split.ids.ends is None else len(split)
        sources.append(
            SourceFigures(split.dataset, documents, len(split.ids), len(split.ids) / (total or 1))
        )
    return SourcesFigures(tokens=total, sources=sources)


def often_repeated(draws: list[Draw]) -> list[Finding]:
    findings = []
    for draw in draws:
        if round(draw.epochs, 1) > _MOST_EPOCHS:
            message = (
                f"It is repeated {draw.epochs:,.1f} times. Beyond about {_MOST_EPOCHS}, a model "
                "gains little from it, and learns it by heart."
            )
            hint = "Lower its weight, or add data like it."
            where = Where(draw.dataset)
            findings.append(Finding("source-repeated", "warning", message, where, hint=hint))
    return findings


def mixture_table(draws: list[Draw]) -> Table:
    return Table("Sources", ["dataset", "tokens", "share", "epochs"], list(map(_cells, draws)))


def _sources_table(sources: list[SourceFigures]) -> Table:
    cells = []
    for each in sources:
        documents = "" if each.documents is None else f"{each.documents:,}"
        cells.append([each.dataset, documents, f"{each.tokens:,}", percent(each.share)])
    return Table("Sources", ["dataset", "documents", "tokens", "share"], cells)


def _phase_figures(laid: LaidPhase) -> PhaseFigures:
    samples, seq_len = laid.end - laid.start, laid.phase.seq_len
    members = zip(laid.datasets, laid.order.members, laid.drawn.tolist(), strict=True)
    draws = [
        Draw(each.split.dataset, drawn * seq_len, drawn / samples, drawn / member.size)
        for each, member, drawn in members
    ]
    return PhaseFigures(
        samples * seq_len, seq_len, laid.phase.batch_size, laid.phase.tokens_per_step, draws
    )


def _cells(draw: Draw) -> list[str]:
    return [draw.dataset, f"{draw.tokens:,}", percent(draw.share), f"{draw.epochs:.2f}"]
