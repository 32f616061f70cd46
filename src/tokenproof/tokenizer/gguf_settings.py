"""A model's settings in a GGUF header, beside those in its config.json."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from tokenproof.base.findings import Finding, Where
from tokenproof.base.wording import clip
from tokenproof.tokenizer.pretrained import model_size, position_limit

# By our name for it: the header's keys after the architecture, and those of a config.
_SETTINGS = {
    "rope base": (["rope.freq_base"], ["rope_theta", "rotary_emb_base"]),
    "rope scaling": (["rope.scaling.factor", "rope.scale_linear"], ["rope_factor"]),
    "norm epsilon": (
        ["attention.layer_norm_rms_epsilon", "attention.layer_norm_epsilon"],
        ["rms_norm_eps", "layer_norm_eps", "layer_norm_epsilon", "norm_eps", "norm_epsilon"],
    ),
    "layers": (["block_count"], ["num_hidden_layers", "n_layer"]),
    "hidden size": (["embedding_length"], ["hidden_size", "n_embd"]),
    "feed-forward size": (["feed_forward_length"], ["intermediate_size", "n_inner"]),
    "heads": (["attention.head_count"], ["num_attention_heads", "n_head"]),
    "key-value heads": (["attention.head_count_kv"], ["num_key_value_heads"]),
    "context length": (["context_length"], ["max_position_embeddings", "n_positions"]),
}
# If a config has one of these keys, the converter writes another value for that setting.
_CONVERTED = {
    "layers": ["num_nextn_predict_layers", "mtp_num_hidden_layers"],
    "feed-forward size": ["block_auto_adjust_ff_dim", "kv_channels", "shared_intermediate_size"],
    "key-value heads": ["kv_lora_rank"],
    "context length": ["rope_alpha"],
}
# What llama.cpp takes if a whole header has none.
_DEFAULTS = {"rope base": 10_000.0, "rope scaling": 1.0}


class WrongSetting(NamedTuple):
    name: str
    expected: Any
    actual: Any

    def finding(self, where: Where, hint: str) -> Finding:
        actual, expected = (
            f"{side:,.7g}" if type(side) in (int, float) else clip(str(side))
            for side in (self.actual, self.expected)
        )
        message = f"For {self.name} it has {actual}, and the original {expected}."
        return Finding("setting-differs", "fault", message, where, self.expected, self.actual, hint)


def compare_settings(
    header: Mapping[str, Any], config: Mapping[str, Any]
) -> tuple[list[str], list[WrongSetting]]:
    """The names of those that both sides have, and those that differ."""
    prefix = f"{header.get('general.architecture')}."
    own = {key.removeprefix(prefix): value for key, value in header.items()}
    config = _flattened(config)
    compared, mismatches = [], []
    for name, (header_keys, config_keys) in _SETTINGS.items():
        actual, expected = _number(own, header_keys), _number(config, config_keys)
        if actual is None and "block_count" in own:
            actual = _DEFAULTS.get(name)
        if actual is None or expected is None or any(map(config.get, _CONVERTED.get(name, []))):
            continue
        compared.append(name)
        allowed = [expected]
        if name == "context length":  # Some converters write what the model can really take.
            allowed += filter(None, [_number(config, ["model_max_length"]), position_limit(config)])
        # A header holds float32.
        if not any(math.isclose(actual, each, rel_tol=1e-7) for each in allowed):
            mismatches.append(WrongSetting(name, expected, actual))
    # llama.cpp takes a factor without a kind as linear.
    kind, wanted = own.get("rope.scaling.type", "linear"), config.get("rope_kind")
    has_factor = "rope scaling" in compared and all(m.name != "rope scaling" for m in mismatches)
    if wanted and has_factor and kind != wanted and config["rope_factor"] != 1:
        mismatches.append(WrongSetting("the kind of rope scaling", wanted, str(kind)))
    return compared, mismatches


def _flattened(config: Mapping[str, Any]) -> dict[str, Any]:
    """With the text model's keys, and those of rope as transformers 4 and 5 each nest them."""
    flat = {**config, **_inner(config, "text_config")}
    rope = _inner(flat, "rope_scaling") | _inner(flat, "rope_parameters")
    rope |= _inner(rope, "full_attention")
    if "rope_theta" in rope:
        flat["rope_theta"] = rope["rope_theta"]
    # The other kinds of scaling become tensors.
    if (kind := rope.get("rope_type") or rope.get("type")) in ("linear", "yarn"):
        flat["rope_kind"], flat["rope_factor"] = kind, rope.get("factor")
    elif (alpha := _number(rope, ["alpha"])) and (size := _head_size(flat)) > 2:
        # Hunyuan's scaling is converted into a larger base, and a context of its own.
        flat["rope_alpha"] = alpha
        flat["rope_theta"] = flat.get("rope_theta", 10_000) * alpha ** (size / (size - 2))
    elif kind in (None, "default") and "rope_theta" in flat:
        flat["rope_factor"] = 1.0
    return flat


def _head_size(config: Mapping[str, Any]) -> float:
    heads, hidden = model_size(config)
    return _number(config, ["head_dim"]) or (hidden or 0) / (heads or 1)


def _inner(settings: Mapping[str, Any], key: str) -> dict[str, Any]:
    return dict(settings[key]) if isinstance(settings.get(key), dict) else {}


def _number(settings: Mapping[str, Any], keys: list[str]) -> float | None:
    values = (settings.get(key) for key in keys)
    return next((value for value in values if type(value) in (int, float) and value), None)
