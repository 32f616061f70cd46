"""The fast path: all documents as one stream, without padding. Plain twin: `reference.py`.

The stream goes through the model in slabs, and each layer caches the keys that later queries can
still see. At the start of a document or a chunk, the earlier keys are masked.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenproof.prepare.entropy.model import EntropyModel, entropy, torch

# Small enough for a CPU's caches, and large enough to keep a GPU busy.
SLAB_TOKENS = {"cpu": 2048, "cuda": 65_536}


def score(
    model: EntropyModel,
    tokens: NDArray[Any],
    offsets: NDArray[np.int64],
    carry_context: bool = False,
) -> NDArray[np.float32]:
    """Entry i is the uncertainty about the token after i, in nats."""
    shape, slab = model.shape, SLAB_TOKENS.get(model.output.weight.device.type, 2048)
    scores = np.empty(len(tokens), np.float32)
    memories: list[list[Any]] = [[] for _ in model.layers]
    remembered_from = 0
    with torch.inference_mode():
        for start in range(0, len(tokens), slab):
            places = np.arange(start, min(start + slab, len(tokens)))
            positions = places - offsets[np.searchsorted(offsets, places, "right") - 1]
            positions = positions if carry_context else positions % shape.max_seqlen
            first_keys = places - np.minimum(positions, (shape.window or len(tokens)) - 1)
            forgotten, remembered_from = int(first_keys[0]) - remembered_from, int(first_keys[0])
            memories = [[kept[:, forgotten:].clone() for kept in memory] for memory in memories]
            logits = model.logits(
                torch.from_numpy(tokens[places].astype(np.int64))[None],
                # BLT computes angles in float32. Only carried context needs float64.
                torch.from_numpy(positions.astype(np.float64 if carry_context else np.float32)),
                torch.from_numpy(first_keys - remembered_from)[None],
                memories,
            )
            scores[places] = entropy(logits[0]).cpu().numpy()
    return scores
