"""The figures of `check model`, and how they are shown."""

import time
from collections.abc import Callable, Iterator
from typing import Any

import msgspec
import numpy as np

from tokenproof.base.findings import Finding
from tokenproof.base.report.report import Figures
from tokenproof.base.report.summary import Chart, Summary, Table, error_chart, pinned, verdict
from tokenproof.base.wording import count, listing

_WARM_UP_CALLS = 2
_FEWEST_CALLS, _MOST_CALLS = 5, 100
_SECONDS = 1.0


class Latency(msgspec.Struct):
    median_ms: float
    p95_ms: float
    calls: int

    @classmethod
    def of(cls, call: Callable[[], object]) -> "Latency":
        for _ in range(_WARM_UP_CALLS):
            call()
        times: list[float] = []
        while len(times) < _FEWEST_CALLS or (sum(times) < _SECONDS and len(times) < _MOST_CALLS):
            started = time.perf_counter()
            call()
            times.append(time.perf_counter() - started)
        median, p95 = np.percentile(times, [50, 95]) * 1000
        return cls(float(median), float(p95), len(times))

    def cells(self) -> list[str]:
        return [f"{self.median_ms:.1f} ms", f"{self.p95_ms:.1f} ms"]


class EngineFigures(msgspec.Struct, kw_only=True):
    name: str
    precision: str
    verdict: str
    tolerance: float | None
    largest_error: float | None
    smallest_tolerance: float | None
    # The error of each kind of input. None stands for no number.
    cases: dict[str, float | None]
    figures: dict[str, dict[str, float]]
    inputs: dict[str, str]
    outputs: dict[str, str]
    matched_by: dict[str, str]
    cache_tensors: int
    diagnosis: list[str]
    layers: list[dict[str, Any]]
    latency: Latency | None
    speed_up: float | None

    def cells(self) -> list[str]:
        errors = (self.smallest_tolerance, self.tolerance)
        cells = [self.name, self.precision, self.verdict]
        cells += ["-" if error is None else f"{error:.2g}" for error in errors]
        cells += self.latency.cells() if self.latency else ["-", "-"]
        return [*cells, f"{self.speed_up:.2f}" if self.speed_up else "-"]

    def matching(self) -> str:
        ways: dict[str, list[str]] = {}
        for theirs, ours in [*self.inputs.items(), *self.outputs.items()]:
            way = self.matched_by.get(theirs, "name")
            ways.setdefault(way, []).append(ours if ours == theirs else f"{theirs} = {ours}")
        parts = [f"by {way}: {listing(names)}" for way, names in ways.items()]
        if self.cache_tensors:
            parts.append(f"a cache of {count(self.cache_tensors, 'tensor')}")
        return "; ".join(parts)

    def charts(self) -> Iterator[Chart]:
        layers = {layer["module"]: layer["error"] for layer in self.layers}
        own = ", each on the graph's own input" if self.precision == "quantized" else ""
        for what, errors in ((f"layer{own}", layers), ("input", self.cases)):
            if errors:
                yield error_chart(f"Error of {self.name} by {what}", errors, self.tolerance)


class ModelFigures(Figures, kw_only=True):
    model: str
    commit: str | None
    model_class: str = msgspec.field(name="class")
    heads: int | None
    hidden_size: int | None
    reference: str
    source: str
    samples: int
    timed_shape: list[int]
    latency: Latency
    engines: list[EngineFigures]

    def summary(self, findings: list[Finding]) -> Summary:
        shape = f", {self.heads} heads, hidden size {self.hidden_size}" if self.heads else ""
        rows = [
            ("model", f"{pinned(self.model, self.commit)}: {self.model_class}{shape}"),
            ("tried", f"{count(self.samples, 'sample')} of {self.source}, in {self.reference}"),
        ]
        matchings = dict.fromkeys(engine.matching() for engine in self.engines)
        rows += [("matched", text) for text in matchings if text]
        rows.append(("timed on", " x ".join(map(str, self.timed_shape))))
        header = ("engine", "precision", "verdict", "error", "limit", "median", "p95", "speed-up")
        lines = [["PyTorch", "", "", "", "", *self.latency.cells(), "1.00"]]
        lines += [engine.cells() for engine in self.engines]
        table = Table("Engines", header, lines)
        charts = [chart for engine in self.engines for chart in engine.charts()]
        return Summary(verdict(findings), rows, tables=[table], charts=charts)
