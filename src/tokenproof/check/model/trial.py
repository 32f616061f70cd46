"""One engine's run over all cases."""

import math
from dataclasses import dataclass, field
from typing import Any

from tokenproof.check.model import feeds, pooling
from tokenproof.check.model.cases import PADDED
from tokenproof.check.model.feeds import Arrays, Case
from tokenproof.check.model.figures import Figures, figures_for
from tokenproof.check.model.graph import QUANTIZED
from tokenproof.check.model.judge import LIMITS, Judge, Outcome
from tokenproof.check.model.wiring import Rejected, Wiring, unpartnered


@dataclass
class Trial:
    wiring: Wiring
    judge: Judge
    tolerance: float | None
    results: list[tuple[Case, Outcome]] = field(default_factory=list)
    figures: dict[str, Figures] = field(default_factory=dict)
    # Outputs without a partner: the original's, and the engine's with their shapes.
    only_original: list[str] = field(default_factory=list)
    only_engine: dict[str, Any] = field(default_factory=dict)
    # Whether one of them is a side's main output.
    lacks_main_output: bool = False
    is_matched: bool = False

    @property
    def precision(self) -> str:
        """The lower of the engine's and the PyTorch model's precision."""
        sides = (self.wiring.engine.precision, self.wiring.original.precision)
        return max(sides, key=lambda precision: LIMITS.get(precision, math.inf))

    @property
    def is_lossy(self) -> bool:
        return self.precision not in LIMITS

    @property
    def limit(self) -> float:
        """The largest error that passes. A quantized engine fails only on an infinite one."""
        return LIMITS.get(self.precision, 1e30) if self.tolerance is None else self.tolerance

    @property
    def has_quantized_graph(self) -> bool:
        graph = self.wiring.engine.graph
        return graph is not None and graph.precision == QUANTIZED

    def match(self, case: Case) -> None:
        """Pair the outputs on the first case that the engine takes."""
        if self.is_matched:
            return
        try:
            actual = self.wiring.run(case)
        except Rejected:
            return
        expected = self.wiring.original(case.feed)
        self.wiring.match_outputs(expected, actual)
        settled = {*self.wiring.outputs.values(), *pooling.NAMES}
        self.only_original = [name for name in expected if name not in settled]
        self.only_engine = {name: actual[name].shape for name in unpartnered(self.wiring, actual)}
        lacking = set(self.only_original) - {pooling.STATES, pooling.POOLER}
        self.lacks_main_output = (
            any(name.endswith("logits") or name == next(iter(expected)) for name in lacking)
            or next(iter(actual), None) in self.only_engine
            or pooling.EMBEDDING in self.only_engine
            or bool(lacking and self.only_engine)
        )
        self.is_matched = True

    def run(self, case: Case, expected: Arrays, figures: dict[str, Figures] | None = None) -> None:
        """A quantized engine's outputs are added to `figures`, by default the trial's own."""
        self.match(case)
        outcome, actual = self._attempt(case, expected)
        self.results.append((case, outcome))
        figures = self.figures if figures is None else figures
        is_distinct = case.name == PADDED or not feeds.has_tokens(case.feed)
        if not self.is_lossy or outcome.kind != "values":
            return
        for name in actual:
            own = figures.setdefault(name, figures_for(name, expected[name]))
            sides = (self.judge.samples(name, side[name], case.feed) for side in (expected, actual))
            for ours, theirs in zip(*sides, strict=True):
                own.add(ours, theirs, is_distinct)

    def attempt(self, case: Case) -> Outcome:
        return self._attempt(case, self.wiring.original(case.feed))[0]

    def failures(self) -> list[tuple[Case, Outcome]]:
        """The first failing case for each kind of failure."""
        first: dict[str, tuple[Case, Outcome]] = {}
        for case, outcome in self.results:
            if outcome.error > self.limit:
                first.setdefault(outcome.kind, (case, outcome))
        return list(first.values())

    def _attempt(self, case: Case, expected: Arrays) -> tuple[Outcome, Arrays]:
        try:
            actual = self.wiring(case)
        except Rejected as rejection:
            return Outcome("rejected", math.inf, detail=str(rejection)), {}
        return self.judge.outcome(case.feed, expected, actual), actual
