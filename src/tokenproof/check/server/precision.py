"""How far a model's probabilities may move at each precision. docs/servers.md has the method."""

import math
import re

from tokenproof.base.arguments import bad_argument
from tokenproof.base.hints import Hint
from tokenproof.base.wording import listing

# The largest mean KL divergence from float32, in nats.
LIMITS = {
    "f16": 0.001,
    "bf16": 0.004,
    "q8": 0.012,
    "q6": 0.03,
    "q5": 0.08,
    "q4_k": 0.11,
    "q4": 0.4,
    "q3": 0.8,
    "q2": 2.0,
}
# docs/benchmarks.md has how much of this sound servers were seen to use.
_MARGIN = 15
_OTHER_NAMES = {
    **dict.fromkeys(["f32", "fp32", "float32", "fp16", "float16"], "f16"),
    "bfloat16": "bf16",
    # Weights of 8 bits with one scale for a whole row are coarser than GGUF's blocks of 32.
    **dict.fromkeys(["int8", "fp8"], "q5"),
    **dict.fromkeys(["int4", "awq", "gptq", "nf4", "fp4", "mxfp4"], "q4"),
}
# The values of `general.file_type` in a GGUF file.
_FILE_TYPES = {
    **dict.fromkeys([0, 1], "f16"),
    32: "bf16",
    7: "q8",
    18: "q6",
    **dict.fromkeys([8, 9, 16, 17], "q5"),
    15: "q4_k",
    **dict.fromkeys([2, 3, 14, 25, 30, 38, 39], "q4"),
    **dict.fromkeys([11, 12, 13, 22, 23, 26, 27], "q3"),
    **dict.fromkeys([10, 19, 20, 21, 24, 28, 29, 31, 36, 37, 40], "q2"),
}
# The fewest bits for each weight, embeddings aside, that a file of each precision has.
_LEAST_BITS = {
    15: "bf16",
    8.4: "q8",
    6.4: "q6",
    5.4: "q5",
    4.7: "q4_k",
    4.1: "q4",
    3.2: "q3",
    0: "q2",
}
# A quantized file may keep its embeddings this fine, and they are much of a small model.
_EMBEDDING_BITS = 8.5


def precision_named(name: str) -> str:
    """From a name such as Q4_K_M, bfloat16 or int8."""
    folded = name.lower()
    if quantized := re.fullmatch(r"i?(q\d)(_\w+)?", folded):
        folded = "q4_k" if folded in ("q4_k", "q4_k_m") else quantized[1]
    if (known := _OTHER_NAMES.get(folded, folded)) not in LIMITS:
        names = listing([*LIMITS, "int8", "int4"], 20)
        raise bad_argument(Hint("{--precision} must be like {}; got {!r}.", names, name))
    return known


def precision_of_file_type(number: object) -> str | None:
    return _FILE_TYPES.get(number) if isinstance(number, int) else None


def precision_of_size(size: int, weights: int, embedding_weights: int) -> str:
    bits = (8 * size - _EMBEDDING_BITS * embedding_weights) / max(1, weights - embedding_weights)
    return next((name for least, name in _LEAST_BITS.items() if bits >= least), "q2")


def logit_margin(limit: float) -> float:
    """How far below the best token, in nats, rounding at this KL limit may still choose one."""
    return _MARGIN * math.sqrt(limit)
