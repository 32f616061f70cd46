"""Opens the file or folder that is checked, and compares its settings with the original's."""

import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from tokenproof.base.findings import Finding, Where
from tokenproof.check.weights.gguf_tensors import GgufWeights, rope_tensors, text_names
from tokenproof.check.weights.names import as_loaded, skeleton_of, ties_of
from tokenproof.check.weights.reference import Reference
from tokenproof.check.weights.tensors import Tensors, stored_tensors
from tokenproof.tokenizer.gguf_settings import WrongSetting, compare_settings
from tokenproof.tokenizer.hub import Home
from tokenproof.tokenizer.model_home import ADAPTER_CONFIG, MODEL_FILES, is_adapter, model_settings

# Settings that are about the file, training or the tokenizer, or that the tensors show themselves.
_FREE_SETTINGS = re.compile(
    r"(^|\.)_|architectures|auto_map|dtype|version|quantization|use_cache|return_dict|output_"
    r"|drop|init|aux_loss|label|problem_type|pretraining_tp|token_id|vocab_size|tie_word"
)
_ADAPTER_TENSOR = re.compile(r"\.(lora_\w+|base_layer)(\.|$)")
_MERGE = "Save the model that `merge_and_unload` returns, into a folder of its own."


@dataclass
class SavedWeights:
    tensors: Tensors = field(default_factory=dict)
    # What it must hold: all of the reference, or for GGUF the text model.
    expected: Tensors = field(default_factory=dict)
    settings: list[str] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    lost_shards: list[str] = field(default_factory=list)
    # A GGUF architecture whose tensors llama.cpp may permute or offset in an unknown way.
    unknown_layout: str | None = None


def open_gguf(path: Path, reference: Reference) -> SavedWeights:
    file, where = GgufWeights(path), Where(str(path))
    if file.header.get("general.type") == "adapter":
        return _unmerged("This is an adapter, which needs its base.", where)
    expected = {name: reference.tensors[name] for name in text_names(reference).values()}
    result = SavedWeights(file.tensors(reference), expected | rope_tensors(reference.skeleton))
    result.settings, wrong = compare_settings(file.header, reference.settings)
    result.findings = [each.finding(where, "Convert it again.") for each in wrong]
    result.unknown_layout = None if file.is_layout_known else file.architecture
    return result


def open_folder(home: Home, reference: Reference) -> SavedWeights:
    where = Where(home.name)
    if is_adapter(home):
        return _unmerged("This is an adapter, which needs its base.", where)
    stored, lost_shards = stored_tensors(home, MODEL_FILES)
    if any(map(_ADAPTER_TENSOR.search, stored.keys() - reference.tensors.keys())):
        return _unmerged("It holds the adapter beside the base's weights, not merged.", where)
    settings = model_settings(home, "config.json")
    skeleton = skeleton_of(settings, type(reference.skeleton).__name__)
    needed = reference.skeleton.state_dict() if reference.skeleton else reference.tensors
    expected = {name: each for name, each in reference.tensors.items() if name in needed}
    result = SavedWeights(as_loaded(stored, skeleton or reference.skeleton), expected)
    result.lost_shards = lost_shards
    if home.path(ADAPTER_CONFIG):
        message = f"It also holds an {ADAPTER_CONFIG}, so transformers adds that adapter on top."
        result.findings += _unmerged(message, where).findings

    ours, theirs = reference.settings, settings
    if skeleton:  # transformers fills in defaults, and updates the names of older versions.
        ours, theirs = reference.skeleton.config.to_dict(), skeleton.config.to_dict()
    ours, theirs = dict(_flattened(ours)), dict(_flattened(theirs))
    result.settings = [key for key in ours if key in theirs and not _FREE_SETTINGS.search(key)]
    wrong = [WrongSetting(key, ours[key], theirs[key]) for key in result.settings]
    hint = "Save it again with the original's config.json."
    result.findings += [each.finding(where, hint) for each in wrong if each.expected != each.actual]
    result.findings += _wrong_ties(result.tensors, ties_of(skeleton), where)
    return result


def _unmerged(message: str, where: Where) -> SavedWeights:
    return SavedWeights(findings=[Finding("update-lost", "fault", message, where, hint=_MERGE)])


def _flattened(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in settings.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _wrong_ties(
    tensors: Tensors, ties: Collection[tuple[str, str]], where: Where
) -> Iterator[Finding]:
    for names in ties:
        one, other = map(tensors.get, names)
        is_stored_twice = one is not other and one and other and one.read and other.read
        if is_stored_twice and one and other and not torch.equal(one.values(), other.values()):
            message = (
                f"Its config.json ties {names[0]} to {names[1]}, but the two differ. A loader that "
                "obeys it drops the first."
            )
            hint = "Set tie_word_embeddings to false there."
            yield Finding("setting-differs", "fault", message, where, hint=hint)
