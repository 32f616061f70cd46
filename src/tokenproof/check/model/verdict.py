"""From an engine's results to findings: what differs, on which smallest input, and where."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from tokenproof.base.arrays import relative_error, smallest_tolerance
from tokenproof.base.findings import Finding, Severity, Where
from tokenproof.base.hints import Hint
from tokenproof.base.wording import count, listing, quoted
from tokenproof.check.model import feeds, locate
from tokenproof.check.model.diagnose import Shrinker
from tokenproof.check.model.feeds import IDS, Case
from tokenproof.check.model.figures import Figures, Limit, missed
from tokenproof.check.model.inputs import Trials
from tokenproof.check.model.judge import LIMITS, Outcome
from tokenproof.check.model.pooling import EMBEDDING
from tokenproof.check.model.rounding import beyond_rounding
from tokenproof.check.model.trial import Trial
from tokenproof.check.model.wiring import Rejected

_CODES = {
    "values": "outputs-differ",
    "not-finite": "not-finite",
    "shape": "shape-differs",
    "rejected": "shape-rejected",
}
_HINTS: dict[str, str] = {
    "values": "Compare that module in the export with the original, then export again.",
    "not-finite": "Look for a mask of minus infinity over a whole row, or an overflow in float16.",
    "shape": "Check that the graph is this model's, and export it with free batch and length axes.",
    "rejected": Hint(
        "Export it with free batch and length axes. If one shape is meant, pass {--inputs} "
        "of that shape."
    ),
}
_MOST_VALUES_SHOWN = 2_048


class Verdict:
    def __init__(self, trial: Trial, trials: Trials, floor: float | None) -> None:
        self._trial = trial
        self._trials = trials
        self._floor = floor
        self._wiring = trial.wiring
        self._name = trial.wiring.engine.name
        self.layers: list[dict[str, Any]] = []
        self.diagnosis: list[str] = []

    def findings(self) -> Iterator[Finding]:
        trial = self._trial
        if trial.is_matched and not self._wiring.outputs:
            yield self._nothing_matched()
            return
        for case, outcome in trial.failures():
            yield self._failure(case, outcome)
        if trial.is_lossy and trial.is_matched:
            yield from self._lossy()
        yield from self._unpaired()

    def _unpaired(self) -> Iterator[Finding]:
        trial, steps = self._trial, self._wiring.original.embedding_steps
        severity: Severity = "fault" if trial.lacks_main_output else "warning"
        if trial.only_engine:
            message = f"{self._name} gives {listing(trial.only_engine)}, which was not checked."
            hint = "To check it, pass an nn.Module that returns it too."
            yield Finding("output-unchecked", severity, message, hint=hint)
        if trial.only_original:
            message = f"Only PyTorch gives {listing(trial.only_original)}, and not {self._name}."
            if trial.lacks_main_output and not trial.only_engine:
                hint = "Export that too. If it is not wanted, pass an nn.Module without it."
                yield Finding("output-not-exported", "fault", message, hint=hint)
            else:
                yield Finding("output-not-exported", "note", message)
        if steps and trial.is_matched and EMBEDDING not in self._wiring.outputs.values():
            message = f"{self._name} gives no embedding. Its callers must apply {listing(steps)}."
            yield Finding("output-not-exported", "note", message)

    def _batch_dependence(self) -> Iterator[Finding]:
        """Dynamic quantization takes one scale for a whole batch."""
        case = self._trials.typical
        if (feeds.batch_size(case.feed) or 1) == 1:
            return
        with suppress(Rejected):
            together = self._wiring(case)
            alone = self._wiring(Case(case.name, feeds.rows_of(case.feed, [0])))
            pairs = ((own, together[name][:1]) for name, own in alone.items())
            errors = [relative_error(*pair) for pair in pairs if pair[0].shape == pair[1].shape]
            if (error := max(errors, default=0)) > LIMITS["float32"]:
                message = (
                    f"The output of {self._name} for one input changes by {error:.2g} (relative "
                    "L2) with the others in its batch."
                )
                hint = "For results that repeat, use batches of one, or quantize with fixed scales."
                yield Finding("batch-dependent", "note", message, hint=hint)

    @property
    def has_failed(self) -> bool:
        figures = self._trial.figures.items()
        return bool(self._trial.failures()) or any(any(self._below_floor(*f)) for f in figures)

    @property
    def largest_error(self) -> float:
        return max(outcome.error for _, outcome in self._trial.results)

    def _failure(self, case: Case, outcome: Outcome) -> Finding:
        trial = self._trial
        found = Shrinker(self._wiring, trial.attempt, trial.limit, outcome).diagnose(case)
        small = trial.attempt(found.smallest)
        place = self._place(found.traced, outcome)
        remarks = [
            *self._only_length(outcome),
            *found.remarks,
            *([place.remark] if place and place.remark else []),
        ]
        self.diagnosis += remarks
        if outcome.kind == "values":
            worst = max(each.error for _, each in trial.results if each.kind == "values")
            what = (
                f"{outcome.output} of {self._name} is off by up to {worst:.2g} (relative L2), "
                f"and the limit is {trial.limit:.2g}"
            )
        elif outcome.kind == "rejected":
            what = f"{self._name} refuses {case.name} ({small.detail or outcome.detail})"
        else:
            what = f"{outcome.output} of {self._name} {small.detail or outcome.detail}"
        message = f"{what}. Smallest input: {self._described(found.smallest)}."
        message += f" Diagnosis: {'; '.join(remarks)}." if remarks else ""
        hint = _HINTS[outcome.kind]
        if outcome.kind == "values":
            hint = hint if place and place.module else "No module could be named."
            if tolerance := smallest_tolerance(self.largest_error):
                hint += Hint(" The smallest {--tolerance} that would pass is {:g}.", tolerance)
        return Finding(
            _CODES[outcome.kind],
            "fault",
            message,
            Where(module=place.module) if place and place.module else None,
            expected=f"an error of at most {trial.limit:g}" if outcome.kind == "values" else None,
            actual=self._example(found.smallest, small),
            hint=hint,
        )

    def _place(self, case: Case, outcome: Outcome) -> locate.ModulePlace | None:
        trial, graph = self._trial, self._wiring.engine.graph
        if graph is None or trial.has_quantized_graph:
            return None
        # A faint fault may start below the limit, and grow from there.
        limit = LIMITS[trial.precision]
        limit = min(limit, max(limit / 5, trial.attempt(case).error / 30))
        rejection = trial.attempt(case).detail if outcome.kind == "rejected" else ""
        try:
            place = locate.first_divergence(self._wiring, graph, case, limit, rejection)
        except Exception:  # The verdict stands even if the graph cannot be opened up.
            return None
        self.layers = self.layers or place.layers
        return place

    def _only_length(self, outcome: Outcome) -> list[str]:
        lengths = {
            case.feed[IDS].shape[1]
            for case, each in self._trial.results
            if each.kind == "values" and feeds.has_tokens(case.feed)
        }
        if outcome.kind in ("rejected", "shape") and len(lengths) == 1:
            return [f"it works only at length {min(lengths)}"]
        return []

    def _lossy(self) -> Iterator[Finding]:
        trial, graph = self._trial, self._wiring.engine.graph
        if graph and trial.has_quantized_graph:
            yield from self._beyond_rounding()
            yield from self._batch_dependence()
        for name, figures in trial.figures.items():
            yield from self._below_floor(name, figures)
        described = "; ".join(
            f"{name} has {', '.join(f'{key} {value:.4g}' for key, value in own.result().items())}"
            for name, own in trial.figures.items()
        )
        is_told = self._floor is not None or trial.tolerance is not None
        yield Finding(
            "lossy",
            "note" if is_told else "warning",
            f"{self._name} is quantized, so it is judged by its task figures. {described}.",
            hint=None
            if is_told
            else Hint(
                "The default floor only tells a broken model from a sound one. {--floor} sets the "
                "least agreement, cosine or correlation that you need."
            ),
        )

    def _below_floor(self, name: str, figures: Figures) -> Iterator[Finding]:
        message: str
        if self._floor is None:
            limits = figures.limits() if self._trial.tolerance is None else []
        elif figures.main in figures.result():
            limits = [Limit(figures.main, least=self._floor)]
        else:
            message = Hint(
                "{} of {} has too few values for {--floor} to apply to.", name, self._name
            )
            yield Finding("below-floor", "fault", message, hint=Hint("Pass {--tolerance} instead."))
            return
        if miss := missed(figures, limits):
            limit, value = miss
            bound = limit.least if value < limit.least else limit.most
            message = (
                f"{name} of {self._name} has {limit.figure} {value:.4g}, past the limit {bound:g}."
            )
            hint = Hint("Quantize fewer layers, or by channel, or lower {--floor}.")
            yield Finding("below-floor", "fault", message, None, bound, value, hint)

    def _beyond_rounding(self) -> Iterator[Finding]:
        graph, typical = self._wiring.engine.graph, self._trials.typical
        ran = [case for case, outcome in self._trial.results if outcome.kind == "values"]
        case = typical if any(each is typical for each in ran) else next(iter(ran), None)
        place = None
        if graph and case and not (graph.is_fused or graph.takes_encoder_states):
            try:
                place = beyond_rounding(self._wiring, graph, case)
            except Exception:  # The figures stand even if the graph cannot be opened up.
                place = None
        if place is None:
            message = f"The layers of {self._name} are fused or hidden, and were not checked."
            yield Finding("layers-unchecked", "note", message)
            return
        self.layers = place.layers
        if place.module:
            message = f"{self._name} differs here by more than rounding explains: {place.remark}."
            hint = "Check this module's weights, scale and zero point, or leave it unquantized."
            yield Finding(
                "beyond-rounding", "fault", message, Where(module=place.module), hint=hint
            )

    def _nothing_matched(self) -> Finding:
        return Finding(
            "outputs-unmatched",
            "fault",
            f"No output of {self._name} has the name or shape of one of the model's, so nothing "
            "could be compared. It may be a graph of another model.",
            expected=self._trial.only_original,
            actual={name: list(shape) for name, shape in self._trial.only_engine.items()},
            hint="Check both names. If the graph ends in another head, pass an nn.Module with it.",
        )

    def _described(self, case: Case) -> str:
        if not feeds.has_tokens(case.feed):
            return listing(f"{name} {array.shape}" for name, array in case.feed.items())
        ids, text = case.feed[IDS], self._text(case)
        rows = "" if len(ids) == 1 else f"{len(ids)} rows of "
        return f"{rows}{count(ids.shape[1], 'token')}" + (f", {quoted(text, 40)}" if text else "")

    def _text(self, case: Case) -> str | None:
        tokenizer = self._trials.tokenizer
        return None if tokenizer is None else str(tokenizer.decode(case.feed[IDS][0].tolist()))

    def _example(self, case: Case, outcome: Outcome) -> dict[str, Any]:
        inputs = {
            name: array.tolist()
            if array.size <= _MOST_VALUES_SHOWN and np.isfinite(array).all()
            else f"shape {array.shape}"
            for name, array in case.feed.items()
        }
        return {"error": outcome.error if outcome.kind == "values" else None, "inputs": inputs}
