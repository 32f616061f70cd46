"""The reference: the original's weights, or its base plus its adapter, and that base."""

from dataclasses import dataclass, field
from typing import Any

from tokenproof.base.findings import Finding, Where
from tokenproof.base.wording import count, listing
from tokenproof.check.weights.adapter import Adapter
from tokenproof.check.weights.names import as_loaded, skeleton_of
from tokenproof.check.weights.tensors import Tensors, whole_tensors
from tokenproof.tokenizer.hub import Home
from tokenproof.tokenizer.model_home import MODEL_FILES, base_of_adapter, is_adapter, model_settings


@dataclass
class Reference:
    tensors: Tensors
    # Its config.json, and the model that transformers builds of that, if it can.
    settings: dict[str, Any]
    skeleton: Any
    base_home: Home | None = None
    base: Tensors = field(default_factory=dict)
    # The faults of an adapter.
    findings: list[Finding] = field(default_factory=list)


def open_reference(original: Home, base: Home | None = None) -> Reference:
    if is_adapter(original):
        return _of_adapter(original, base or base_of_adapter(original))
    settings = model_settings(original, "config.json")
    skeleton = next(filter(None, _skeletons(settings, [])), None)
    tensors = as_loaded(whole_tensors(original, MODEL_FILES), skeleton)
    reference = Reference(tensors, settings, skeleton, base)
    if base:
        own = skeleton_of(model_settings(base, "config.json"), type(skeleton).__name__)
        reference.base = as_loaded(whole_tensors(base, MODEL_FILES), own or skeleton)
    return reference


def _skeletons(settings: dict[str, Any], first_choices: list[str]) -> list[Any]:
    named = settings.get("architectures")
    names = [*first_choices, *(named if isinstance(named, list) else ["AutoModelForCausalLM"])]
    return [each for name in names if (each := skeleton_of(settings, name))]


def _of_adapter(home: Home, base_home: Home) -> Reference:
    adapter, settings = Adapter(home), model_settings(base_home, "config.json")
    skeletons = _skeletons(settings, adapter.class_names)
    skeleton = max(skeletons, key=lambda each: len(adapter.names_in(each)), default=None)
    stored = whole_tensors(base_home, MODEL_FILES)
    base = as_loaded(stored, skeleton)
    # An adapter of transformers 4 has the stored names, such as one for each expert.
    in_the_model = adapter.names_in(skeleton) if skeleton else set()
    partly = adapter.applied(stored, adapter.unmatched - in_the_model)
    is_changed = any(partly[name] is not stored[name] for name in stored)
    tensors = as_loaded(partly, skeleton) if is_changed else base
    tensors = adapter.applied(tensors, in_the_model, skeleton)
    return Reference(tensors, settings, skeleton, base_home, base, _faults(adapter, home))


def _faults(adapter: Adapter, home: Home) -> list[Finding]:
    if unmatched := sorted(adapter.unmatched):
        message = (
            f"No module of the base has the name and the shape of {count(len(unmatched), 'part')} "
            f"of this adapter: {listing(unmatched, 3)}. A loader may skip them without a word."
        )
        hint = "Name the base that it was trained on, or save it again from the unwrapped model."
    elif adapter.is_zero:
        message = "This adapter changes nothing: each of its products is zero, as before training."
        hint = "Save it again from the trained model. After a sharded run, gather it first."
    else:
        return []
    return [Finding("update-lost", "fault", message, Where(home.name), hint=hint)]
