"""Matches the result's tensors with the reference's, compares each pair, and gives the findings."""

import math
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property

import torch
from transformers.core_model_loading import dot_natural_key

from tokenproof.base.findings import Error, Finding, Severity, Where
from tokenproof.base.hints import Hint
from tokenproof.base.progress import OnProgress, Progress
from tokenproof.base.wording import count, listing
from tokenproof.check.weights.compare import TensorComparison, compare, share_of
from tokenproof.check.weights.names import is_unused, ties_of
from tokenproof.check.weights.reference import Reference
from tokenproof.check.weights.report import TensorFigures, WeightFigures
from tokenproof.check.weights.result import SavedWeights
from tokenproof.check.weights.tensors import LazyTensor
from tokenproof.check.weights.update import judge_update, layer_of, place_of, shares_by
from tokenproof.tokenizer.opening import open_tokenizer

_OTHER_MODEL = "See that it was made from this original, and by a converter that knows this model."


@dataclass
class WeightCheck:
    result: SavedWeights
    reference: Reference
    figures: WeightFigures
    findings: list[Finding] = field(default_factory=list)
    _compared: list[TensorComparison] = field(default_factory=list)
    # Names by the reason why they were not compared.
    _skipped: dict[str, list[str]] = field(default_factory=dict)
    _misshapen: dict[str, tuple[list[int], list[int]]] = field(default_factory=dict)

    def run(self, progress: OnProgress | None) -> None:
        self.findings += [*self.reference.findings, *self.result.findings]
        names = self._matched_names()
        total, done = sum(math.prod(self.result.expected[name].shape) for name in names), 0
        for number, name in enumerate(names, 1):
            self._compare(name)
            done += math.prod(self.result.expected[name].shape)
            if progress:
                progress(Progress(done / (total or 1), number, "tensor"))
        lost = self._judge_update() if self.reference.base_home and self._compared else set()
        self._judge_errors(lost)
        self._name_the_skipped()
        self._fill_figures(lost)

    def _matched_names(self) -> list[str]:
        """Those that both sides have. The others are reported."""
        own, expected, skeleton = self.result.tensors, self.result.expected, self.reference.skeleton
        known = self.reference.tensors.keys() | expected.keys()
        unknown = [name for name in own if name not in known]
        unknown = [name for name in unknown if not is_unused(name, skeleton)]
        # A quantizer or a converter may have put these in the place of a layer's own tensors.
        replaced = set(map(_neighbourhood, unknown))
        absent = sorted(expected.keys() - own.keys(), key=dot_natural_key)
        absent += [name for name in own if name in expected and self._lacks_experts(name)]
        if missing := [name for name in absent if _neighbourhood(name) not in replaced]:
            message = f"It lacks {count(len(missing), 'tensor')}: {listing(missing, 4)}."
            if self.result.lost_shards:
                message += f" Its index names absent files: {listing(self.result.lost_shards, 2)}."
            self._add("tensor-missing", message, "Save or copy it again.", missing[0])
        if unknown:
            self._skipped["the original has none of that name"] = unknown
        others = [name for name in self.reference.tensors if name not in expected and expected]
        if others := [name for name in others if not is_unused(name, skeleton)]:
            message = (
                f"{count(len(others), 'tensor')} of the original are no part of this kind of "
                f"model, and were left out: {listing(others, 3)}."
            )
            self._add("not-checked", message, severity="note")
        names = expected.keys() - set(absent)
        for head, embeddings in ties_of(skeleton):
            if all(side.get(head) is side.get(embeddings) for side in (own, expected)):
                names.discard(head)
        return sorted(names, key=dot_natural_key)

    def _lacks_experts(self, name: str) -> bool:
        own, expected = self.result.tensors[name].shape, self.result.expected[name].shape
        return len(own) == len(expected) == 3 and own[0] < expected[0]

    def _compare(self, name: str) -> None:
        own, expected = self.result.tensors[name], self.result.expected[name]
        base = self.reference.base.get(name)
        for side, tensor in (("the base", base), ("the original", expected), ("it", own)):
            if tensor and tensor.read is None:
                reason = f"{side} has them as {tensor.format}, which cannot be decoded"
                self._skipped.setdefault(reason, []).append(name)
                return
        values, expected_values = own.values(), expected.values()
        if values.squeeze().shape == expected_values.squeeze().shape:
            values = values.reshape(expected_values.shape)
        elif rows := self._shared_vocabulary(name, values, expected_values):
            values, expected_values = values[:rows], expected_values[:rows]
        else:
            self._misshapen[name] = (list(expected_values.shape), list(values.shape))
            return
        base_values = None if base is expected else _base_values(base, expected_values)
        found = compare(name, own.format, own.bits, values, expected_values, base_values)
        if found.differs_otherwise and (kind := self.result.unknown_layout):
            reason = f"they differ, but llama.cpp may store those of {kind} in another layout"
            self._skipped.setdefault(reason, []).append(name)
        else:
            self._compared.append(found)

    def _shared_vocabulary(self, name: str, own: torch.Tensor, expected: torch.Tensor) -> int:
        """Embeddings may be padded or trimmed, as long as each token keeps its row."""
        if own.shape[1:] != expected.shape[1:] or not own.ndim or not self._is_by_token(name):
            return 0
        rows = min(len(own), len(expected))
        return rows if rows == len(expected) or rows >= self._tokens else 0

    def _is_by_token(self, name: str) -> bool:
        model = self.reference.skeleton
        if model is None or name not in model.state_dict():
            return False
        module = model.get_submodule(name.rpartition(".")[0])
        return module in (model.get_input_embeddings(), model.get_output_embeddings())

    @cached_property
    def _tokens(self) -> float:
        with suppress(Error):
            vocabulary = open_tokenizer(self.figures.original, False).tokenizer.vocabulary
            return max(vocabulary.values()) + 1
        return math.inf

    def _judge_update(self) -> set[str]:
        findings, lost = judge_update(self._compared, self.figures.result)
        if self.reference.findings:  # Such an adapter has no update to look for.
            return lost
        self.findings += findings
        if share_of(self._compared) is None and not self._skipped:
            message = "The original's weights are the base's, so there is no update to keep."
            self._add("update-lost", message, "Name the fine-tuned model as the original.")
        return lost

    def _judge_errors(self, lost: set[str]) -> None:
        if self._misshapen:
            first, shapes = next(iter(self._misshapen.items()))
            names = listing(self._misshapen, 4)
            message = f"It has another shape in {count(len(self._misshapen), 'tensor')}: {names}."
            where, hint = Where(self.figures.result, module=first), _OTHER_MODEL
            if self._is_by_token(first):
                hint = "Resize the base's embeddings as in training, and merge again."
            self.findings.append(Finding("weights-differ", "fault", message, where, *shapes, hint))
        wrong = [each for each in self._compared if _is_wrong(each, lost)]
        if not wrong:
            return
        worst = max(wrong, key=lambda each: _or_infinity(each.error / each.limit))
        place = worst.name if worst.row is None else f"row {worst.row:,} of {worst.name}"
        how = f"is off by {worst.error:.2g}, where {worst.format} explains {worst.limit:.2g}"
        if not math.isfinite(worst.error):
            how = "holds NaN or infinity, here or in the original"
        names = listing([each.name for each in wrong], 4)
        message = (
            f"It is further from the original than rounding explains in "
            f"{count(len(wrong), 'tensor')}: {names}. The worst, {place}, {how}."
        )
        hint = _OTHER_MODEL
        if ties_of(self.reference.skeleton) and all(self._is_by_token(e.name) for e in wrong):
            hint = "If the adapter changes the head, untie it from the embeddings before merging."
        self._add("weights-differ", message, hint, worst.name)

    def _name_the_skipped(self) -> None:
        for reason, names in self._skipped.items():
            message = f"{count(len(names), 'tensor')} could not be compared, since {reason}"
            hint = "Check the weights from which it was made, in floats or as GGUF."
            if reason.startswith("the base"):
                hint = Hint("Name the same model in 16 bits as {--base}.")
            self._add("not-checked", f"{message}: {listing(names, 4)}.", hint, names[0])

    def _fill_figures(self, lost: set[str]) -> None:
        figures, compared = self.figures, self._compared
        figures.settings = self.result.settings
        figures.formats = dict(Counter(each.format for each in compared).most_common())
        figures.layers = shares_by(layer_of, compared)
        if whole := share_of(compared):
            figures.update_kept, figures.update_noise = whole.kept, whole.noise
            update = sum(each.projection.update for each in compared)
            size = sum(each.size for each in compared if each.projection.update)
            figures.update_size = math.sqrt(update / (size or 1))
        figures.tensors = [
            TensorFigures(
                name=each.name,
                format=each.format,
                error=each.error if math.isfinite(each.error) else None,
                limit=each.limit if math.isfinite(each.limit) else None,
                differs=_is_wrong(each, lost),
                share=share_of([each]),
            )
            for each in compared
        ]

    def _add(
        self,
        code: str,
        message: str,
        hint: str | None = None,
        name: str | None = None,
        severity: Severity = "fault",
    ) -> None:
        where = Where(self.figures.result, module=name)
        self.findings.append(Finding(code, severity, message, where, hint=hint))


def _base_values(base: LazyTensor | None, expected: torch.Tensor) -> torch.Tensor | None:
    """None also if it is of another shape, as a new head is. Only a matrix may lack rows."""
    if base is None:
        return None
    values = base.values()
    if values.ndim == 2 and values.shape[1:] == expected.shape[1:]:
        return values[: len(expected)]
    return values if values.shape == expected.shape else None


def _neighbourhood(name: str) -> str:
    return place_of(name).layer or name.rpartition(".")[0]


def _is_wrong(tensor: TensorComparison, lost: set[str]) -> bool:
    """A lost update is an error too, but is reported only once."""
    return tensor.differs and (tensor.differs_otherwise or tensor.name not in lost)


def _or_infinity(value: float) -> float:
    return math.inf if math.isnan(value) else value
