"""Graphs with a key/value cache: which ports carry it, and what an empty one is."""

import re
from dataclasses import dataclass
from typing import Any

import numpy as np

from tokenproof.base.findings import Error, Where
from tokenproof.check.model.feeds import Arrays
from tokenproof.check.model.graph import Graph, Port
from tokenproof.tokenizer.pretrained import model_size

BRANCH = "use_cache_branch"
_CACHE_NAME = re.compile(r"past|present|cache|key|value")


@dataclass(frozen=True)
class KeyValueCache:
    # Each input, and the output that gives its next value.
    pairs: dict[Port, str]
    heads: int
    head_size: int

    def empty(self, batch: int) -> Arrays:
        return {port.name: np.zeros(self._shape(port, batch), port.dtype) for port in self.pairs}

    def carried(self, outputs: Arrays) -> Arrays:
        return {port.name: outputs[name] for port, name in self.pairs.items()}

    def _shape(self, port: Port, batch: int) -> list[int]:
        """(batch, heads, past, head size), with keys and values stacked in front if it has five."""
        declared = port.shape or ()
        usual = [2, batch, self.heads, 0, self.head_size][-len(declared) :]
        if len(declared) == 3:
            usual = [batch * self.heads, 0, self.head_size]
        return [size or guess for size, guess in zip(declared, usual, strict=True)]


def is_cache(port: Port) -> bool:
    is_block = port.shape is None or len(port.shape) >= 3
    return port.dtype.kind == "f" and is_block and bool(_CACHE_NAME.search(port.name))


def find_cache(graph: Graph, config: dict[str, Any]) -> KeyValueCache | None:
    """Find the cache's inputs by name, or else as the float inputs with four dimensions."""
    takes_ids = any(port.dtype.kind in "iu" for port in graph.inputs) and "vocab_size" in config
    past = [port for port in graph.inputs if is_cache(port) and port.shape]
    present = [port.name for port in graph.outputs if is_cache(port)]
    if not past and takes_ids and len(graph.outputs) > 2:
        past = [p for p in graph.inputs if p.dtype.kind == "f" and len(p.shape or ()) == 4]
        present = [port.name for port in graph.outputs[-len(past) :]]
    if not (past and any(port.dtype.kind in "iu" for port in graph.inputs)):
        return None
    if len(past) != len(present) or config.get("is_encoder_decoder"):
        raise Error(
            "graph-unsupported",
            "Only a decoder-only graph that returns its whole cache can be run step by step.",
            Where(str(graph.path)),
            "Check the graph that has no cache, or wrap this one in a callable engine.",
        )
    heads, hidden = model_size(config)
    head_size = config.get("head_dim") or (hidden or 1) // (heads or 1)
    by_place = {_place(name): name for name in present}
    if by_place.keys() == {_place(port.name) for port in past} and len(by_place) == len(past):
        present = [by_place[_place(port.name)] for port in past]
    pairs = dict(zip(past, present, strict=True))
    return KeyValueCache(pairs, config.get("num_key_value_heads") or heads or 1, head_size)


def _place(name: str) -> tuple[str, ...]:
    """The part of a name that past_key_values.3.key and present.3.key have in common."""
    return tuple(re.findall(r"\d+|key|value", name.replace("key_values", "")))
