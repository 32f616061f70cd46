"""A LoRA adapter of PEFT, and the weights that it makes of its base, in float32."""

import re
from collections.abc import Collection
from functools import partial
from typing import Annotated, Any

import msgspec
import torch

from tokenproof.base.findings import Error, Where
from tokenproof.check.weights.names import ties_of
from tokenproof.check.weights.tensors import LazyTensor, Tensors, computed, whole_tensors
from tokenproof.tokenizer.hub import Home
from tokenproof.tokenizer.model_home import ADAPTER_CONFIG, ADAPTER_FILES, model_settings

_PART = re.compile(
    r"(.+?)\.(lora_[AB]\.weight|lora_B\.bias|lora_embedding_[AB]|lora_magnitude_vector"
    r"|token_adapter\.trainable_tokens_delta)(?:\.weight)?"
)
_WRAPPERS = re.compile(r"\.(base_layer|modules_to_save|token_adapter)(?=\.|$)")
_NEW_ROWS = "token_adapter.trainable_tokens_delta"
_CLASSES_BY_TASK = {
    "CAUSAL_LM": "AutoModelForCausalLM",
    "SEQ_2_SEQ_LM": "AutoModelForSeq2SeqLM",
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "TOKEN_CLS": "AutoModelForTokenClassification",
    "QUESTION_ANS": "AutoModelForQuestionAnswering",
    "FEATURE_EXTRACTION": "AutoModel",
}
# The other ways to begin, such as PiSSA, change the base's weights too.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")
_NOT_A_SUM = (
    "alora_invocation_tokens layer_replication use_qalora use_bdlora arrow_config kasa_config"
)


class _Config(msgspec.Struct):
    lora_alpha: float = 8
    r: Annotated[int, msgspec.Meta(gt=0)] = 8
    alpha_pattern: dict[str, float] | None = None
    rank_pattern: dict[str, Annotated[int, msgspec.Meta(gt=0)]] | None = None
    use_rslora: bool = False
    trainable_token_indices: list[int] | dict[str, list[int]] | None = None
    task_type: str | None = None
    auto_mapping: dict[str, Any] | None = None


class Adapter:
    def __init__(self, home: Home) -> None:
        self._config = _read_config(home)
        # Whole tensors that replace the base's, as those of `modules_to_save` do.
        self._replacements: Tensors = {}
        # For each module, its tensors by the end of their names.
        self._modules: dict[str, Tensors] = {}
        for key, tensor in whole_tensors(home, ADAPTER_FILES).items():
            name = key.removeprefix("base_model.model.")
            if found := _PART.fullmatch(name):
                self._modules.setdefault(found[1], {})[found[2]] = tensor
            else:
                self._replacements[_WRAPPERS.sub("", name)] = tensor
        # The names that have not yet been applied to a tensor.
        self.unmatched = {*self._replacements, *self._modules}

    @property
    def class_names(self) -> list[str]:
        """The classes of transformers on which it may have been trained."""
        named = (self._config.auto_mapping or {}).get("base_model_class")
        return list(filter(None, [named, _CLASSES_BY_TASK.get(self._config.task_type or "")]))

    def names_in(self, skeleton: Any) -> set[str]:
        known = {*dict(skeleton.named_modules()), *skeleton.state_dict()}
        return {name for name in self.unmatched if _WRAPPERS.sub("", name) in known}

    @property
    def is_zero(self) -> bool:
        """Whether each product of its matrices is zero, as before training."""
        pairs = [pair for pair in map(_matrices, self._modules.values()) if pair]
        return bool(pairs) and not any(a.values().any() and b.values().any() for a, b in pairs)

    def applied(self, base: Tensors, names: Collection[str], skeleton: Any = None) -> Tensors:
        """The base with those parts of the adapter that are among `names`, and that fit."""
        tensors = dict(base)
        for name, tensor in self._replacements.items():
            # A new head has no counterpart in the base, and embeddings may have more rows.
            fits = base[name].shape[1:] == tensor.shape[1:] if name in base else skeleton
            if name in names and fits:
                tensors[name] = tensor
                self.unmatched.discard(name)
        for path in self._modules:
            if path in names and (changed := self._changed(path, tensors, skeleton)):
                tensors |= changed
                self.unmatched.discard(path)
        return tensors

    def _changed(self, path: str, tensors: Tensors, skeleton: Any) -> Tensors:
        parts, module = self._modules[path], _WRAPPERS.sub("", path)
        weight, pair = tensors.get(name := f"{module}.weight"), _matrices(parts)
        if weight and weight.read is None:
            return {name: weight}
        if weight and _NEW_ROWS in parts:
            changed = self._with_new_rows(name, weight, parts[_NEW_ROWS])
            # PEFT gives these rows to a tied head too, but saves them once.
            heads = [head for head, embeddings in ties_of(skeleton) if embeddings in changed]
            return changed | dict.fromkeys(heads, changed[name])
        if pair is None:
            return {}
        if weight is None or len(weight.shape) == 3:
            return self._changed_experts(module, tensors, pair, skeleton)
        a, b = pair
        # Embeddings, and GPT-2's linear layers, store their inputs along the first axis.
        kind = type(skeleton.get_submodule(module)).__name__ if skeleton else ""
        is_transposed = "lora_embedding_A" in parts or kind == "Conv1D"
        shape = weight.shape[::-1] if is_transposed else weight.shape
        rank, scale = self._rank_and_scale(module)
        if not shape or (a.shape, b.shape[:2]) != ((rank, *shape[1:]), (shape[0], rank)):
            return {}
        magnitudes = parts.get("lora_magnitude_vector")
        if magnitudes and magnitudes.shape != shape[:1]:
            return {}
        merge = partial(_merged, weight, a, b, scale, magnitudes, is_transposed)
        changed = {name: computed(weight.shape, merge, weight, a, b)}
        if (added := parts.get("lora_B.bias")) and (bias := tensors.get(f"{module}.bias")):
            changed[f"{module}.bias"] = bias._replace(
                read=lambda: bias.values().float() + scale * added.values().float()
            )
        return changed

    def _changed_experts(
        self, module: str, tensors: Tensors, pair: tuple[LazyTensor, LazyTensor], skeleton: Any
    ) -> Tensors:
        """The file does not say which of a module's stacks of experts is meant. The sizes do."""
        a, b = pair
        for name, stack in tensors.items():
            if name.rpartition(".")[0] != module or len(stack.shape) != 3:
                continue
            experts, *sides = stack.shape
            rank, scale = self._rank_and_scale(name)
            owner = skeleton and skeleton.get_submodule(module)
            is_transposed = getattr(owner, "is_transposed", False)
            outputs, inputs = reversed(sides) if is_transposed else sides
            if (a.shape, b.shape) == ((experts * rank, inputs), (outputs, experts * rank)):
                merge = partial(_merged_experts, stack, a, b, scale, is_transposed)
                return {name: computed(stack.shape, merge, stack, a, b)}
        return {}

    def _with_new_rows(self, name: str, weight: LazyTensor, rows: LazyTensor) -> Tensors:
        indexes = self._config.trainable_token_indices or []
        if isinstance(indexes, dict):
            own = (each for key, each in indexes.items() if name.endswith(f"{key}.weight"))
            indexes = next(own, next(iter(indexes.values()), []))
        is_inside = all(0 <= index < weight.shape[0] for index in indexes)
        if not is_inside or rows.shape != (len(indexes), *weight.shape[1:]):
            return {}
        places = torch.tensor(indexes)

        def replaced() -> torch.Tensor:
            return weight.values().float().index_copy(0, places, rows.values().float())

        return {name: computed(weight.shape, replaced, weight, rows)}

    def _rank_and_scale(self, name: str) -> tuple[int, float]:
        config = self._config
        rank = _by_pattern(config.rank_pattern, name, config.r)
        alpha = _by_pattern(config.alpha_pattern, name, config.lora_alpha)
        return rank, alpha / (rank**0.5 if config.use_rslora else rank)


def _read_config(home: Home) -> _Config:
    settings, where = model_settings(home, ADAPTER_CONFIG), Where(home.name)
    others = [name for name in _NOT_A_SUM.split() if settings.get(name)]
    if settings.get("init_lora_weights", True) not in _PLAIN_STARTS:
        others.append(f"init_lora_weights={settings['init_lora_weights']}")
    if settings.get("peft_type") != "LORA":
        others = [f"peft_type={settings.get('peft_type')}"]
    if others:
        cause = f"With {others[0]}, this adapter is not the base plus a LoRA, rsLoRA or DoRA."
        hint = "Merge it in float32 with PEFT, and name that folder in its place."
        raise Error("unsupported-adapter", cause, where, hint)
    try:
        config = msgspec.convert(settings, _Config)
        for pattern in [*(config.rank_pattern or []), *(config.alpha_pattern or [])]:
            re.compile(pattern)
    except (msgspec.ValidationError, re.error) as error:
        cause = f"Its {ADAPTER_CONFIG} is not valid ({error})."
        raise Error("bad-model", cause, where, "Save the adapter again.") from None
    return config


def _by_pattern(patterns: dict[str, Any] | None, name: str, default: Any) -> Any:
    """PEFT takes the first pattern that matches the end of the name."""
    for pattern, value in (patterns or {}).items():
        if re.fullmatch(rf"(.*\.)?({pattern})", name):
            return value
    return default


def _matrices(parts: Tensors) -> tuple[LazyTensor, LazyTensor] | None:
    a = parts.get("lora_A.weight") or parts.get("lora_embedding_A")
    b = parts.get("lora_B.weight") or parts.get("lora_embedding_B")
    return (a, b) if a and b and a.read and b.read else None


def _merged(
    weight: LazyTensor,
    a: LazyTensor,
    b: LazyTensor,
    scale: float,
    magnitudes: LazyTensor | None,
    is_transposed: bool,
) -> torch.Tensor:
    merged = weight.values().to(torch.float32, copy=True)
    by_output = merged.T if is_transposed else merged.view(len(merged), -1)
    by_output.addmm_(b.values().float().flatten(1), a.values().float().flatten(1), alpha=scale)
    if magnitudes:  # DoRA learns the length of each output's weights apart from their direction.
        by_output *= (magnitudes.values().float() / by_output.norm(dim=1))[:, None]
    return merged


def _merged_experts(
    stack: LazyTensor, a: LazyTensor, b: LazyTensor, scale: float, is_transposed: bool
) -> torch.Tensor:
    merged = stack.values().to(torch.float32, copy=True)
    each_a = a.values().float().unflatten(0, (len(merged), -1))
    each_b = b.values().float().unflatten(1, (-1, len(merged))).permute(2, 0, 1)
    by_output = merged.mT if is_transposed else merged
    by_output.baddbmm_(each_b, each_a, alpha=scale)
    return merged
