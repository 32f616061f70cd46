"""Connecting an engine to the original: which input is which, and which output."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice, permutations
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenproof.base.arrays import relative_error
from tokenproof.base.files import raise_if_out_of_memory
from tokenproof.base.findings import Error, Where
from tokenproof.base.hints import Hint
from tokenproof.base.wording import cause_of, listing
from tokenproof.check.model import feeds
from tokenproof.check.model.cache import BRANCH, KeyValueCache, find_cache, is_cache
from tokenproof.check.model.engines import ModelEngine
from tokenproof.check.model.feeds import (
    DECODER_IDS,
    DECODER_MASK,
    IDS,
    MASK,
    POSITIONS,
    TYPES,
    Arrays,
    Case,
)
from tokenproof.check.model.graph import Graph, Port
from tokenproof.check.model.original import Original
from tokenproof.check.model.pooling import EMBEDDING, POOLER

_ENCODER_STATES = "encoder_last_hidden_state"
# A graph that holds only the decoder calls its own inputs by the plain names.
_DECODER_PORTS = {
    "input_ids": DECODER_IDS,
    "attention_mask": DECODER_MASK,
    "encoder_attention_mask": MASK,
    "encoder_hidden_states": _ENCODER_STATES,
}
_MOST_ORDERS_TRIED = 24
# ONNX Runtime's messages cite its own source code at length.
_SOURCE_PLACE = re.compile(r"\[ONNXRuntimeError\] : \d+ : \w+ : |/onnxruntime_src/.*? was false\. ")


class Rejected(Exception):
    """The engine raised on an input. The argument is its own message."""


@dataclass
class Wiring:
    original: Original
    engine: ModelEngine
    cache: KeyValueCache | None = None
    # The engine's names to the original's, and how each pair was found.
    inputs: dict[str, str] = field(default_factory=dict)
    outputs: dict[str, str] = field(default_factory=dict)
    matched_by: dict[str, str] = field(default_factory=dict)

    def __call__(self, case: Case) -> Arrays:
        """The matched outputs, under the original's names."""
        given = self.run(case)
        return {ours: given[theirs] for theirs, ours in self.outputs.items() if theirs in given}

    def run(self, case: Case) -> Arrays:
        results = [outputs for _, _, outputs in self.steps(case)]
        names = [
            name for name in results[0] if not self.cache or name not in self.cache.pairs.values()
        ]
        if len(results) == 1:
            return {name: results[0][name] for name in names}
        names = [name for name in names if results[0][name].ndim == 3]
        return {name: np.concatenate([each[name] for each in results], 1) for name in names}

    def steps(self, case: Case) -> Iterator[tuple[slice, Arrays, Arrays]]:
        """The positions, the engine's inputs and its outputs, for each call that a case takes."""
        whole = self.engine_feed(case.feed)
        if self.cache is None:
            yield slice(None), whole, self._call(whole)
            return
        batch, length = case.feed[IDS].shape
        first = 1 if self._takes_one_token else min(case.prefill or length, length)
        past = self.cache.empty(batch)
        for start, stop in zip([0, *range(first, length)], range(first, length + 1), strict=True):
            feed = past | {
                name: array[:, 0 if self.inputs[name] == MASK else start : stop]
                for name, array in whole.items()
            }
            if any(port.name == BRANCH for port in self._ports):
                feed[BRANCH] = np.array([start > 0])
            outputs = self._call(feed)
            yield slice(start, stop), feed, outputs
            past = self.cache.carried(outputs)

    def engine_feed(self, feed: Arrays) -> Arrays:
        if self.engine.graph is None:
            return {name: array.copy() for name, array in feed.items()}
        feed = feeds.completed(feed, set(self.inputs.values()))
        if _ENCODER_STATES in self.inputs.values():
            feed = feed | self.original(feed)
        return {
            port.name: np.ascontiguousarray(feed[self.inputs[port.name]], port.dtype)
            for port in self._ports
            if port.name in self.inputs
        }

    def match_outputs(self, expected: Arrays, actual: Arrays) -> float:
        """By name, then by shape and nearest value. Returns how near the pairs are."""
        self.outputs = {name: name for name in actual if name in expected}
        errors = {
            (theirs, ours): relative_error(expected[ours], actual[theirs])
            for theirs in actual
            for ours in expected
            if actual[theirs].shape == expected[ours].shape
            # BERT's pooler has the shape of a sentence embedding, and is not one.
            and (ours == theirs or ours != POOLER or EMBEDDING not in expected)
        }
        for theirs, ours in sorted(errors, key=errors.__getitem__):
            if theirs not in self.outputs and ours not in self.outputs.values():
                self.outputs[theirs] = ours
        for theirs, ours in self.outputs.items():
            self.matched_by[theirs] = "name" if theirs == ours else "shape"
        return min((errors.get(pair, np.inf) for pair in self.outputs.items()), default=np.inf)

    @property
    def _ports(self) -> list[Port]:
        return self.engine.graph.inputs if self.engine.graph else []

    @property
    def _takes_one_token(self) -> bool:
        ids = (port for port in self._ports if self.inputs.get(port.name) == IDS)
        return any((port.shape or ())[1:] == (1,) for port in ids)

    def _call(self, feed: Arrays) -> Arrays:
        try:
            return self.engine(feed)
        except Exception as error:  # Each engine has error types of its own.
            raise_if_out_of_memory(error)
            raise Rejected(_SOURCE_PLACE.sub("", cause_of(error, 600))) from error


def wire(original: Original, engine: ModelEngine, example: Case) -> Wiring:
    """Inputs that neither a name nor a shape tells apart are tried in each order."""
    wiring = Wiring(original, engine)
    if (graph := engine.graph) is None:
        wiring.inputs = {name: name for name in example.feed}
        return wiring
    wiring.cache = find_cache(graph, original.config) if feeds.has_tokens(example.feed) else None
    offered = feeds.completed(example.feed, {MASK, TYPES, POSITIONS, DECODER_MASK})
    ports = [
        p
        for p in graph.inputs
        if not (wiring.cache and (p in wiring.cache.pairs or p.name == BRANCH))
    ]
    for port in ports:
        if ours := _by_name(port, graph, offered, set(wiring.inputs.values())):
            wiring.inputs[port.name], wiring.matched_by[port.name] = ours, "name"
    named, rest = dict(wiring.inputs), [port for port in ports if port.name not in wiring.inputs]
    free = [name for name in offered if name not in named.values()]
    orders = (
        dict(zip((port.name for port in rest), names, strict=True))
        for names in permutations(free[: len(rest) + 2], len(rest))
        if all(_fits(port, offered[name]) for port, name in zip(rest, names, strict=True))
    )
    choices = list(islice(orders, _MOST_ORDERS_TRIED)) if len(rest) <= 8 else []
    if not choices:
        raise _unrelated(graph, rest, example.feed)
    if len(choices) > 1:
        expected = original(example.feed)
        choices.sort(key=lambda choice: _distance(wiring, named | choice, example, expected))
    wiring.inputs = named | choices[0]
    wiring.matched_by = dict.fromkeys(named, "name") | dict.fromkeys(choices[0], "shape")
    return wiring


def unpartnered(wiring: Wiring, actual: Arrays) -> list[str]:
    graph = wiring.engine.graph
    caches = {port.name for port in graph.outputs if is_cache(port)} if graph else set()
    return [name for name in actual if name not in wiring.outputs and name not in caches]


def _by_name(port: Port, graph: Graph, offered: Arrays, taken: set[str]) -> str | None:
    if graph.takes_encoder_states and DECODER_IDS in offered and port.name in _DECODER_PORTS:
        return _DECODER_PORTS[port.name]
    if port.name in offered:
        return port.name
    role = feeds.role_of(port.name)
    is_named_elsewhere = any(other.name == role for other in graph.inputs)
    return role if role in offered and role not in taken and not is_named_elsewhere else None


def _fits(port: Port, array: NDArray[Any]) -> bool:
    same_kind = (port.dtype.kind == "f") == (array.dtype.kind == "f")
    if port.shape is None:
        return same_kind
    # The batch and the length of tokens may be fixed by mistake, which is a later finding.
    sizes = zip(port.shape, array.shape, strict=False)
    agree = array.dtype.kind != "f" or all(size in (None, given) for size, given in sizes)
    return same_kind and len(port.shape) == array.ndim and agree


def _distance(wiring: Wiring, inputs: dict[str, str], example: Case, expected: Arrays) -> float:
    wiring.inputs = inputs
    try:
        return wiring.match_outputs(expected, wiring.run(example))
    except (Rejected, KeyError):
        return np.inf


def _unrelated(graph: Graph, ports: list[Port], feed: Arrays) -> Error:
    described = listing(f"{port.name} ({port.dtype.name})" for port in ports)
    return Error(
        "graph-unrelated",
        f"The graph takes {described}, which is not among "
        f"the model's inputs: {listing(feed)}. It may be a graph of another model.",
        Where(str(graph.path)),
        Hint("Check both names. Pass {--inputs} if the model takes more than text."),
    )
