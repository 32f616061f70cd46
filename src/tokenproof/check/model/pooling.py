"""The sentence embeddings that exports often add to an encoder, computed from its states."""

import numpy as np

from tokenproof.check.model import feeds
from tokenproof.check.model.feeds import Arrays

STATES = "last_hidden_state"
_POOLED = (f"the mean of {STATES}", f"the first token of {STATES}")
NAMES = (*_POOLED, *(f"{name}, normalized" for name in _POOLED))


def with_pooled(feed: Arrays, outputs: Arrays) -> Arrays:
    """An engine's output is paired with one of these only if no output of the model is nearer."""
    states = outputs.get(STATES)
    if states is None or not feeds.has_tokens(feed) or states.shape[:-1] != feed[feeds.IDS].shape:
        return outputs
    real = feeds.real_tokens(feed)[..., None]
    mean = np.where(real, states, 0).sum(1, np.float32) / np.maximum(
        real.sum(1), 1, dtype=np.float32
    )
    pooled = [mean, states[:, 0].astype(np.float32)]
    unit = [
        each / np.maximum(np.linalg.norm(each, axis=1, keepdims=True), 1e-12) for each in pooled
    ]
    return outputs | dict(zip(NAMES, [*pooled, *unit], strict=True))
