"""The sentence embedding that an export may add to an encoder, computed from its states.

A model of sentence-transformers says in modules.json how its embedding is made. For any other
encoder, each of the usual ways is offered.
"""

import json
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tokenproof.base.extras import require
from tokenproof.base.findings import Error, Where
from tokenproof.check.model import feeds
from tokenproof.check.model.feeds import Arrays
from tokenproof.tokenizer.hub import Home
from tokenproof.tokenizer.tokenizer_file import read_bounded, read_settings

# Takes the values so far, and which tokens are no padding.
Step: TypeAlias = Callable[[NDArray[Any], NDArray[np.bool_]], NDArray[Any]]

STATES, EMBEDDING, POOLER = "last_hidden_state", "sentence_embedding", "pooler_output"
_USUAL = {f"the mean of {STATES}": "mean", f"the first token of {STATES}": "cls"}
NAMES = (*_USUAL, *(f"{name}, normalized" for name in _USUAL), EMBEDDING)
# Older files have a flag for each way of pooling. Their results are joined in this order.
_FLAGS = {
    "cls_token": "cls",
    "max_tokens": "max",
    "mean_tokens": "mean",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean_tokens": "weightedmean",
    "lasttoken": "lasttoken",
}


def with_pooled(feed: Arrays, outputs: Arrays, steps: dict[str, Step]) -> Arrays:
    """An engine's output is paired with one of these only if no output of the model is nearer."""
    states = outputs.get(STATES)
    if states is None or not feeds.has_tokens(feed) or states.shape[:-1] != feed[feeds.IDS].shape:
        return outputs
    values, real = states.astype(np.float32), feeds.real_tokens(feed)
    if not steps:
        pooled = {name: _pooled([mode], values, real) for name, mode in _USUAL.items()}
        unit = {f"{name}, normalized": _normalized(each, real) for name, each in pooled.items()}
        return outputs | pooled | unit
    for step in steps.values():
        values = step(values, real)
    return outputs | {EMBEDDING: values}


def embedding_steps(home: Home) -> dict[str, Step]:
    """The modules after the encoder, by their folders. Empty if the model lists none."""
    if (listed := home.path("modules.json")) is None:
        return {}
    try:
        return dict(_steps(home, json.loads(read_bounded(listed))[1:]))
    except (ValueError, TypeError, LookupError, AttributeError) as error:
        cause = f"The modules of this sentence embedder cannot be followed ({error})."
        hint = "Pass an nn.Module that returns the embedding."
        raise Error("bad-model", cause, Where(str(listed)), hint) from None


def _steps(home: Home, modules: list[dict[str, Any]]) -> Iterator[tuple[str, Step]]:
    for module in modules:
        kind, folder = module["type"].rpartition(".")[2], module["path"]
        if kind == "Normalize":
            yield folder or kind, _normalized
            continue
        settings = read_settings(home.path(f"{folder}/config.json"))
        if kind == "Pooling":
            flagged = [
                mode for flag, mode in _FLAGS.items() if settings.get(f"pooling_mode_{flag}")
            ]
            modes = settings.get("pooling_mode") or flagged
            modes = [modes] if isinstance(modes, str) else modes
            if not modes or set(modes) - set(_FLAGS.values()):
                raise ValueError(f"{folder} names no known way of pooling")
            yield folder, partial(_pooled, modes)
        elif kind == "Dense" and not settings.get("use_residual"):
            files = (home.path(f"{folder}/{n}") for n in ("model.safetensors", "pytorch_model.bin"))
            yield folder, _dense(next(filter(None, files), None), settings["activation_function"])
        else:
            raise ValueError(f"{folder} is a {kind} of an unknown kind")


def _pooled(modes: list[str], states: NDArray[Any], real: NDArray[np.bool_]) -> NDArray[Any]:
    rows, parts = np.arange(len(states)), []
    for mode in modes:
        if mode == "cls":
            parts.append(states[rows, real.argmax(1)])
        elif mode == "lasttoken":
            parts.append(states[rows, -1 - real[:, ::-1].argmax(1)])
        elif mode == "max":
            parts.append(np.where(real[..., None], states, -np.inf).max(1))
        else:
            weights = real * real.cumsum(1) if mode == "weightedmean" else real
            total = np.maximum(weights.sum(1, keepdims=True), 1)
            divisor = np.sqrt(total) if mode == "mean_sqrt_len_tokens" else total
            parts.append(np.where(real[..., None], states * weights[..., None], 0).sum(1) / divisor)
    return np.concatenate(parts, 1, dtype=np.float32)


def _normalized(values: NDArray[Any], _real: NDArray[np.bool_]) -> NDArray[Any]:
    unit: NDArray[Any] = values / np.maximum(np.linalg.norm(values, axis=1, keepdims=True), 1e-12)
    return unit


def _dense(file: Path | None, activation: str) -> Step:
    torch = require("torch", "model", "check model")
    if file is None:
        raise ValueError("a Dense module has no weights")
    if file.suffix == ".bin":
        weights = torch.load(file, weights_only=True)
    else:
        weights = require("safetensors.torch", "model", "check model").load_file(file)
    # Only torch's own activations: the file must not choose what is imported.
    activate = getattr(torch.nn, activation.rpartition(".")[2])()
    matrix, bias = weights["linear.weight"].float(), weights.get("linear.bias", torch.zeros(1))
    return lambda values, _: activate(torch.tensor(values) @ matrix.T + bias.float()).numpy()
