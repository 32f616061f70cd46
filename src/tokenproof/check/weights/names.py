"""Gives stored tensors the names and layouts that they have in a model of transformers.

Files of one model differ in their prefixes, and in whether experts are fused. A *skeleton*, which
is the model without memory for its weights, knows how each is loaded.
"""

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from copy import deepcopy
from functools import partial
from typing import Any

import torch
import transformers
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, dot_natural_key, rename_source_key

from tokenproof.check.weights.tensors import LazyTensor, Tensors, computed

_MOST_LAYERS = 2000
# A converter, and the tensors that it takes, each with the pattern that matched it.
_Conversion = tuple[Any, list[tuple[str, LazyTensor]]]


def skeleton_of(settings: dict[str, Any], class_name: str) -> Any:
    """None if transformers cannot build it. Code that comes with a model is never run."""
    with suppress(Exception), torch.device("meta"):  # A model's constructor can raise anything.
        config = transformers.CONFIG_MAPPING[settings["model_type"]].from_dict(deepcopy(settings))
        if getattr(config.get_text_config(), "num_hidden_layers", 0) > _MOST_LAYERS:
            return None
        kind = getattr(transformers, class_name)
        if class_name.startswith("AutoModel"):
            return kind.from_config(config, trust_remote_code=False)
        if issubclass(kind, transformers.PreTrainedModel):
            return kind(config)
    return None


def as_loaded(stored: Tensors, skeleton: Any) -> Tensors:
    """Tensors that the model does not load keep their names."""
    if skeleton is None:
        return dict(stored)
    transforms = get_model_conversion_mapping(skeleton)
    tensors = transformed(stored, skeleton, transforms, skeleton.state_dict())
    for one, other in ties_of(skeleton):
        if shared := tensors.get(other) or tensors.get(one):
            tensors.setdefault(one, shared)
            tensors.setdefault(other, shared)
    return tensors


def ties_of(skeleton: Any) -> list[tuple[str, str]]:
    """The pairs of names that share a tensor, such as the output layer and the embeddings."""
    return list(getattr(skeleton, "all_tied_weights_keys", {}).items())


def is_unused(name: str, skeleton: Any) -> bool:
    """Whether the model expects files to hold this tensor, and has no use for it."""
    patterns = getattr(skeleton, "_keys_to_ignore_on_load_unexpected", None) or []
    return any(re.search(pattern, name) for pattern in [*patterns, r"\.inv_freq$"])


def transformed(
    stored: Tensors, skeleton: Any, transforms: list[Any], known: Mapping[str, Any] | None = None
) -> Tensors:
    """Apply transforms of transformers. With `known`, only where that leads to one of its names."""
    converters = [each for each in transforms if isinstance(each, WeightConverter)]
    renamings = [each for each in transforms if not isinstance(each, WeightConverter)]
    by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}
    prefix = skeleton.base_model_prefix
    tensors: Tensors = {}
    conversions: dict[str, _Conversion] = {}
    for key in sorted(stored, key=dot_natural_key):
        name, pattern = rename_source_key(key, renamings, converters, prefix, known)  # type: ignore[arg-type]
        if known is not None and name not in known:
            tensors[key] = stored[key]
        elif pattern is None:
            tensors[name] = stored[key]
        else:
            _, sources = conversions.setdefault(name, (by_pattern[pattern], []))
            sources.append((pattern, stored[key]))
    for first, conversion in conversions.items():
        convert = partial(_convert, first, conversion, skeleton)
        sources_alone = [tensor for _, tensor in conversion[1]]
        # If a part is missing, the parts do not fit together, and the whole counts as missing.
        with suppress(RuntimeError, ValueError, KeyError):
            for name, empty in convert(_empty).items():
                read = partial(_one_of, convert, name)
                tensors[name] = computed(tuple(empty.shape), read, *sources_alone)
    return tensors


def _convert(
    first: str, conversion: _Conversion, skeleton: Any, read: Callable[[LazyTensor], torch.Tensor]
) -> dict[str, torch.Tensor]:
    converter, sources = deepcopy(conversion[0]), conversion[1]
    for pattern, tensor in sources:
        converter.add_tensor(first, first, pattern, partial(read, tensor))
    made = converter.convert(first, model=skeleton, config=skeleton.config)
    return {name: each[0] if isinstance(each, list) else each for name, each in made.items()}


def _empty(tensor: LazyTensor) -> torch.Tensor:
    return torch.empty(tensor.shape, device="meta")


def _one_of(convert: Callable[..., dict[str, torch.Tensor]], name: str) -> torch.Tensor:
    return convert(LazyTensor.values)[name]
