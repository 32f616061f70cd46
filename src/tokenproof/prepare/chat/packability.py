"""Refuses --pack for models in which packed conversations would see each other.

transformers keeps them apart by turning `position_ids` into an attention mask. That does not help
in recurrent or convolutional layers, or in a model whose mask ignores `position_ids`.
"""

import re
from typing import Any

from tokenproof.base.findings import Error, Where
from tokenproof.base.hints import Hint
from tokenproof.tokenizer.tokenizer_file import TokenizerFile

_WITHOUT_POSITIONS = re.compile(r"bloom|mpt|openai-gpt|cpmant|reformer|xlm|xlnet|xlstm|.*rwkv.*")
_STATE_SETTING = re.compile(
    r"mamba|ssm_|lru_|alibi|conv.*(kernel|cache|width)|^linear_.*(attn|head)"
)
_STATELESS_LAYER = re.compile(r"((full|sliding|chunked|indexed)_)?attention|mlp|moe")


def require_packable(file: TokenizerFile) -> None:
    """Judges by the config.json beside the tokenizer, if there is one."""
    config = file.settings("config.json")
    inner = config.get("text_config")
    if sign := _sign_against(inner if isinstance(inner, dict) else config):
        cause = (
            f"In this model, packed conversations would see each other. Its config.json has "
            f"{sign}, so position_ids do not keep them apart."
        )
        raise Error("model-cannot-pack", cause, Where(file.name), Hint("Leave out {--pack}."))


def _sign_against(config: dict[str, Any]) -> str | None:
    if _WITHOUT_POSITIONS.fullmatch(str(config.get("model_type"))):
        return f"the type {config['model_type']}"
    layers = config.get("layer_types")
    if isinstance(layers, list):
        for layer in layers:
            if not _STATELESS_LAYER.fullmatch(str(layer)):
                return f"layers of the type {layer}"
    signs = (key for key, value in config.items() if value and _STATE_SETTING.search(key))
    return next(signs, None)
