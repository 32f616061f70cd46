"""The entropy model's settings, from any of the four ways in which checkpoints record them."""

from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec

from tokenproof.base.findings import Error, Where
from tokenproof.prepare.entropy.tokens import EOS, VOCABULARY_SIZE

Size = Annotated[int, msgspec.Meta(ge=1, le=1 << 24)]
Positive = Annotated[float, msgspec.Meta(gt=0)]
_FOR_TRAINING = (
    "seed",
    "init_base_std",
    "init_std_factor",
    "rope_use_fp32_in_outer_product",
    "attn_impl",
)
_BANDED = {"attn_bias_type": "local_block_causal", "sliding_window": 512}
_TRANSFORMERS_NAMES = {
    "hidden_size": "dim",
    "num_hidden_layers": "n_layers",
    "num_attention_heads": "n_heads",
    "num_key_value_heads": "n_kv_heads",
    "intermediate_size": "ffn_dim",
    "max_position_embeddings": "max_seqlen",
    "rms_norm_eps": "norm_eps",
}


class ModelShape(msgspec.Struct, frozen=True, kw_only=True):
    """BLT's names and defaults. `ffn_dim` is ours, for checkpoints that state the width."""

    dim: Size = 512
    n_layers: Annotated[int, msgspec.Meta(ge=1, le=1024)] = 8
    head_dim: Size | None = None
    n_heads: Size | None = None
    n_kv_heads: Size | None = None
    ffn_dim: Size | None = None
    ffn_dim_multiplier: Positive | None = None
    multiple_of: Size = 256
    norm_eps: Positive = 1e-5
    rope_theta: Positive = 10_000.0
    max_seqlen: Size = 1024
    vocab_size: int = VOCABULARY_SIZE
    sliding_window: Size | None = None
    attn_bias_type: Literal["causal", "block_causal", "local_block_causal"] | None = None
    eos_id: int | None = EOS
    weight_tying: bool = False

    def __post_init__(self) -> None:
        if self.n_heads is None and self.head_dim is None:
            raise ValueError("neither n_heads nor head_dim is set")
        if not self.heads or self.heads % self.kv_heads or self.head_size % 2 or not self.head_size:
            raise ValueError("n_kv_heads must divide n_heads, and a head's size must be even")
        if self.vocab_size < VOCABULARY_SIZE:
            raise ValueError(f"vocab_size must be at least {VOCABULARY_SIZE}")
        if self.attn_bias_type == "local_block_causal" and self.sliding_window is None:
            raise ValueError("local_block_causal needs a sliding_window")

    @property
    def heads(self) -> int:
        return self.n_heads or self.dim // (self.head_dim or 1)

    @property
    def kv_heads(self) -> int:
        return self.n_kv_heads or self.heads

    @property
    def head_size(self) -> int:
        return self.head_dim or self.dim // self.heads

    @property
    def ffn_width(self) -> int:
        width = int((self.ffn_dim_multiplier or 1) * int(8 * self.dim / 3))
        return self.ffn_dim or -(-width // self.multiple_of) * self.multiple_of

    @property
    def window(self) -> int | None:
        """How many tokens a query sees, itself included."""
        return self.sliding_window if self.attn_bias_type == "local_block_causal" else None

    @property
    def separator(self) -> int | None:
        """The token that attention does not reach back across."""
        return None if self.attn_bias_type in (None, "causal") else self.eos_id


def shape_from(config: Any, path: Path) -> ModelShape:
    sections = config if isinstance(config, dict) else {}
    keys = ("entropy_model", "args", "patcher_config", "model")
    key = next((key for key in keys if isinstance(sections.get(key), dict)), None)
    if key is None:
        raise bad_model(path, f"It has none of the sections {', '.join(keys)}.")
    given, known = dict(sections[key]), ModelShape.__struct_fields__
    if key == "patcher_config":
        given |= given.get("rope_parameters") or {}
        given = _BANDED | {
            _TRANSFORMERS_NAMES.get(n, n): v for n, v in given.items() if v is not None
        }
    elif key == "model":
        given = {**given, **_BANDED, "max_seqlen": given.get("max_length", given.get("max_seqlen"))}
    spellings = [*known, *_TRANSFORMERS_NAMES]
    for name in given.keys() - {*known, *_FOR_TRAINING}:
        # These two formats also hold unrelated settings, so only a name that looks misspelt is
        # refused.
        near = get_close_matches(name, spellings, 1, 0.9)
        if near or key in keys[:2]:
            guess = f" Is it {near[0]!r}?" if near else ""
            raise bad_model(path, f"The setting {name!r} under {key!r} is unknown.{guess}")
    try:
        return msgspec.convert(given, ModelShape)
    except msgspec.ValidationError as error:
        raise bad_model(path, f"The settings under {key!r} describe no model: {error}.") from None


def bad_model(path: Path, cause: str) -> Error:
    hint = "Check that the settings and the weights are whole, and belong to one entropy model."
    return Error("bad-model", cause, Where(str(path)), hint)
