"""A model's inputs by name, and the changes that are made to them in search of a fault."""

import re
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

Arrays: TypeAlias = dict[str, NDArray[Any]]

IDS, MASK, TYPES = "input_ids", "attention_mask", "token_type_ids"
POSITIONS = "position_ids"
DECODER_IDS, DECODER_MASK = "decoder_input_ids", "decoder_attention_mask"
_ROLES = {
    DECODER_MASK: re.compile("decoder.*mask"),
    DECODER_IDS: re.compile("decoder.*ids"),
    MASK: re.compile("mask"),
    TYPES: re.compile("type|segment"),
    POSITIONS: re.compile("pos(ition)?(s|_ids)?$"),
    IDS: re.compile("ids$|^idx$|^tokens$"),
}


class Case(NamedTuple):
    """`prefill` is how many tokens a graph with a cache gets before it goes on one by one."""

    name: str
    feed: Arrays
    prefill: int | None = None


def role_of(name: str) -> str | None:
    """The usual name for an input, such as attention_mask for input_mask."""
    return next((role for role, sign in _ROLES.items() if sign.search(name.lower())), None)


def batch_size(feed: Arrays) -> int | None:
    sizes = {array.shape[0] if array.ndim else None for array in feed.values()}
    return sizes.pop() if len(sizes) == 1 else None


def has_tokens(feed: Arrays) -> bool:
    return IDS in feed and feed[IDS].ndim == 2


def rows_of(feed: Arrays, rows: list[int]) -> Arrays:
    return {name: array[rows] for name, array in feed.items()}


def columns_of(feed: Arrays, columns: Any, decoder: bool = False) -> Arrays:
    names = (DECODER_IDS, DECODER_MASK) if decoder else (IDS, MASK, TYPES, POSITIONS)
    return {name: array[:, columns] if name in names else array for name, array in feed.items()}


def real_tokens(feed: Arrays) -> NDArray[np.bool_]:
    return feed[MASK].astype(bool) if MASK in feed else np.ones(feed[IDS].shape, bool)


def completed(feed: Arrays, wanted: set[str]) -> Arrays:
    """The feed, plus those `wanted` inputs that can be derived from it, such as positions."""
    if not has_tokens(feed):
        return feed
    real = real_tokens(feed)
    derived = {
        MASK: real.astype(np.int64),
        TYPES: np.zeros(real.shape, np.int64),
        POSITIONS: np.maximum(real.cumsum(axis=1) - 1, 0),
    }
    if DECODER_IDS in feed:
        derived[DECODER_MASK] = np.ones_like(feed[DECODER_IDS])
    return feed | {name: derived[name] for name in derived if name in wanted - feed.keys()}


def named_arrays(outputs: Any, name: str = "") -> dict[str, Any]:
    """A model's result, however it is nested, as its arrays or tensors by name."""
    if hasattr(outputs, "shape"):
        return {name or "output": outputs}
    if hasattr(outputs, "items"):
        inner = outputs.items()
    elif isinstance(outputs, list | tuple):
        fields = getattr(outputs, "_fields", None)
        inner = zip(fields, outputs, strict=True) if fields else enumerate(outputs)
    else:
        inner = vars(outputs).items() if hasattr(outputs, "__dataclass_fields__") else ()
    found: dict[str, Any] = {}
    for key, value in inner:
        prefix = name or ("output" if isinstance(key, int) else "")
        found |= named_arrays(value, f"{prefix}.{key}" if prefix else str(key))
    return found


def as_array(value: Any) -> NDArray[Any]:
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        value = value.float() if "bfloat16" in str(value.dtype) else value
    return np.asarray(value)
