"""A model's settings in a GGUF header, beside those in its config.json."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from tokenproof.base.findings import Finding, Where

# By our name for it: the header's keys after the architecture, and those of a config.
_SETTINGS = {
    "rope base": (["rope.freq_base"], ["rope_theta", "rotary_emb_base"]),
    "rope scaling": (["rope.scaling.factor"], ["rope_factor"]),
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
}
# What llama.cpp takes if a whole header has none.
_DEFAULTS = {"rope base": 10_000.0, "rope scaling": 1.0}


class WrongSetting(NamedTuple):
    name: str
    expected: float
    actual: float

    def finding(self, where: Where, hint: str) -> Finding:
        message = (
            f"For {self.name} it has {self.actual:,.7g}, and config.json {self.expected:,.7g}."
        )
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
        if not math.isclose(actual, expected, rel_tol=1e-7):  # A header holds float32.
            mismatches.append(WrongSetting(name, expected, actual))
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
        flat["rope_factor"] = rope.get("factor")
    elif kind in (None, "default") and "rope_theta" in flat:
        flat["rope_factor"] = 1.0
    return flat


def _inner(settings: Mapping[str, Any], key: str) -> dict[str, Any]:
    return dict(settings[key]) if isinstance(settings.get(key), dict) else {}


def _number(settings: Mapping[str, Any], keys: list[str]) -> float | None:
    values = (settings.get(key) for key in keys)
    return next((value for value in values if type(value) in (int, float) and value), None)
