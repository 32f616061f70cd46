"""Compares the gradient of each parameter with the reference's."""

import math
import re
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from tokenproof.base.findings import Finding, Where
from tokenproof.base.wording import count, listing
from tokenproof.check.trainer import causes
from tokenproof.check.trainer.causes import Cause, ratio
from tokenproof.check.trainer.ranks import NotComparable, from_all_ranks, on_all_ranks
from tokenproof.check.trainer.report import ShownToken
from tokenproof.check.trainer.sequences import has_shifted_labels, unread_fields
from tokenproof.check.trainer.step import Sketch
from tokenproof.check.trainer.subject import CheckedStep
from tokenproof.check.trainer.tokens import compare_step

Sketches = Mapping[str, Sketch]


def absent_gradients(subject: CheckedStep) -> list[Finding]:
    """This needs no reference, so it holds for any objective and any model."""
    trainable = [name for name, each in subject.model.named_parameters() if each.requires_grad]
    reached = set().union(*from_all_ranks(set(subject.step.gradients)))
    absent = [name for name in trainable if name not in reached]
    idle = _may_be_idle(subject.model, absent)
    findings = _missing([name for name in absent if name not in idle])
    if idle:
        message = f"This step did not use {count(len(idle), 'parameter')}: {listing(idle, 3)}."
        hint = "They are of experts, or for pictures or sound. Freeze those that no data will use."
        findings.append(Finding("gradient-missing", "warning", message, hint=hint))
    return findings


def check_loss(subject: CheckedStep) -> list[Finding]:
    on_all_ranks(subject.require_rows)
    figures, step = subject.figures, subject.step
    tokens, expected = compare_step(subject)
    actual = from_all_ranks(step.gradients)[0]
    loss = float(np.mean(from_all_ranks(step.loss)))
    if not all(np.isfinite(sketch).all() for sketch in actual.values()):
        message = f"The gradient holds NaN or infinity. The loss is {loss:.4g}."
        hint = "Look for a batch with no trained token, or for float16 where bfloat16 is needed."
        return [Finding("loss-differs", "fault", message, hint=hint)]

    lost = _lost(subject.model, actual, expected)
    names = [name for name in actual if name not in lost]
    error = _error(actual, expected, names)
    if subject.has_leak:
        figures.error, figures.layers = error, _errors_by_layer(actual, expected, names)
        raise NotComparable("the leak changes the gradient, so mend that first")
    if tokens is None:
        cause = _cause_from_parameters(subject, actual, expected, names)
    else:
        cause = causes.find_cause(subject, tokens, loss, error)
    unread = listing(from_all_ranks(unread_fields(step.batches[0].fields))[0])
    if cause and unread and not cause.is_factor:
        raise NotComparable(f"it may depend on fields of the batch that are not known: {unread}")

    figures.error, figures.layers = error, _errors_by_layer(actual, expected, names)
    findings = _missing(lost)
    if cause:
        figures.example = [_shown(token, subject) for token in cause.tokens]
        if cause.shift == 2 and any(from_all_ranks(has_shifted_labels(step.batches[0].fields))):
            message = "The batch's labels are already moved on by one token."
            hint = "Store the ids themselves as labels."
            findings.append(Finding("labels-shifted", "fault", message, hint=hint))
        return [*findings, cause.finding]
    if not error <= subject.limits.gradient:
        message = "Each token's loss is right, but the parameters get another gradient."
        hint = "Look for a hook on the gradients, a zero_grad inside the step, or unsynced ranks."
        worst = max(figures.layers, key=lambda layer: figures.layers[layer] or math.inf)
        findings.append(Finding("loss-differs", "fault", message, Where(module=worst), hint=hint))
    return findings


def _lost(model: Any, actual: Sketches, expected: Sketches) -> list[str]:
    """The parameters whose gradient is zero without a reason."""
    zero = [name for name in actual if not actual[name].any()]
    # While LoRA's B is still zero, its A rightly has no gradient. Then the reference decides.
    if any(not model.get_parameter(name).any() for name in actual if name not in zero):
        return [name for name in zero if np.any(expected.get(name, 0))]
    idle = _may_be_idle(model, zero)
    return [name for name in zero if name not in idle]


def _may_be_idle(model: Any, names: list[str]) -> list[str]:
    """A step need not reach every expert, nor the encoders of a model that also sees or hears."""
    config = getattr(model, "config", None)
    if not hasattr(config, "get_text_config") or config.get_text_config() is config:  # type: ignore[union-attr]
        return [name for name in names if ".experts." in name]
    of_text = set(map(id, model.get_decoder().parameters()))
    return [name for name in names if id(model.get_parameter(name)) not in of_text]


def _missing(names: list[str]) -> list[Finding]:
    if not names:
        return []
    message = (
        f"No gradient reaches {count(len(names), 'trainable parameter')}: {listing(names, 3)}."
    )
    hint = (
        "With checkpointing and frozen embeddings, set use_reentrant=False or call "
        "model.enable_input_require_grads(). Else look for a detach, or a module that is not used."
    )
    return [Finding("gradient-missing", "fault", message, hint=hint)]


def _error(actual: Sketches, expected: Sketches, names: Iterable[str], factor: float = 1) -> float:
    difference = size = 0.0
    for name in names:
        scaled = factor * np.asarray(expected.get(name, 0), float)
        difference += np.square(actual[name] - scaled).sum()
        size += np.square(scaled).sum()
    return ratio(difference, size)


def _errors_by_layer(
    actual: Sketches, expected: Sketches, names: list[str]
) -> dict[str, float | None]:
    layers: dict[str, list[str]] = {}
    for name in names:
        numbered = re.search(r"\w+\.\d+(?=\.)", name)
        layers.setdefault(numbered[0] if numbered else name, []).append(name)
    errors = {layer: _error(actual, expected, own) for layer, own in layers.items()}
    return {layer: error if math.isfinite(error) else None for layer, error in errors.items()}


def _cause_from_parameters(
    subject: CheckedStep, actual: Sketches, expected: Sketches, names: list[str]
) -> Cause | None:
    """For a trainer that cuts or joins its rows itself. Only a factor can then be named."""
    shared = [name for name in names if name in expected]
    both = sum(np.vdot(actual[name], expected[name]) for name in shared)
    size = sum(np.vdot(expected[name], expected[name]) for name in shared)
    factor = float(both / size) if size else 1.0
    if factor <= 0 or _error(actual, expected, names, factor) > subject.limits.gradient:
        raise NotComparable(
            "it differs, but the trainer gives the model other rows than its batch's"
        )
    return causes.factor_cause(factor, subject.limits, [])


def _shown(token: Any, subject: CheckedStep) -> ShownToken:
    position = int(token["position"]) + 1
    return ShownToken(
        row=int(token["row"]),
        position=position,
        token=subject.spell(int(token["token"])),
        trained=bool(token["is_trained"]),
        may_see=list(range(token["first"], position)) if token["is_real"] else [],
        weight=float(token["both"] / token["reference"]) if token["reference"] else None,
    )
