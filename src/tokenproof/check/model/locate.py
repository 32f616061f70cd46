"""Finding the first module of the original whose output the graph does not compute."""

import re
from dataclasses import dataclass
from typing import Any

import numpy as np

from tokenproof.check.model import feeds
from tokenproof.check.model.feeds import Case
from tokenproof.check.model.graph import Graph
from tokenproof.check.model.inner_tensors import InnerTensors
from tokenproof.check.model.recording import Call, record
from tokenproof.check.model.wiring import Wiring


@dataclass
class ModulePlace:
    """`module` is None if the graph computes the output of every module."""

    module: str | None
    remark: str | None
    # Each block's error, in order, for a picture.
    layers: list[dict[str, Any]]


def first_divergence(
    wiring: Wiring, graph: Graph, case: Case, limit: float, rejection: str = ""
) -> ModulePlace:
    """A module is right if some tensor of the graph is within `limit` of its output."""
    root = record(wiring.original, case.feed, wiring.outputs.values())
    positions, feed = (slice(None), wiring.engine_feed(case.feed))
    if wiring.cache:
        *_, (positions, feed, _) = wiring.steps(case)
    real = feeds.real_tokens(case.feed) if feeds.has_tokens(case.feed) else None
    outputs = {
        call: call.output[:, positions] if _is_per_token(call.output, real) else call.output
        for call in root.finished()
        if call.output is not None
    }
    inner = InnerTensors(graph, feed, {values.size for values in outputs.values()}, rejection)
    real = None if real is None else real[:, positions]
    matches = {call: inner.nearest(values, real) for call, values in outputs.items()}
    right = [call for call, match in matches.items() if match.error <= limit]
    # A module that the exporter fused with the next has no tensor either. Then the next module is
    # right.
    used = {id(tensor) for call in right for tensor in call.inputs}
    wrong = {c for c, m in matches.items() if m.error > limit and m.values is not None}
    wrong -= {call for call in wrong if id(call.result) in used}
    call = root
    while deeper := next((child for child in call.children if child in wrong), None):
        call = deeper
    layers = block_errors(root, {call: match.error for call, match in matches.items()})
    if (
        not rejection
        and matches
        and not any(c.output is not None and c.output.any() for c in right)
    ):
        return ModulePlace(
            call.place or None, "no module matches, so it may be a graph of another model", layers
        )
    remark = None if call.place == call.path else f"in its step {call.path.rpartition('.')[2]}"
    return ModulePlace(call.place or None, remark, layers)


def _is_per_token(values: Any, real: Any) -> bool:
    return real is not None and values.ndim > 1 and values.shape[1] == real.shape[1]


def block_errors(root: Call, errors: dict[Call, float]) -> list[dict[str, Any]]:
    """The error of each top-level module.

    A list of numbered layers counts as one module for each.
    """
    rows = []
    for call in root.children:
        is_stack = not re.search(r"\d$", call.path) and any(
            re.search(r"\.\d+$", inner.path) for inner in call.finished()
        )
        if is_stack:
            rows += block_errors(call, errors)
        elif call in errors:
            error = errors[call]
            rows.append({"module": call.path, "error": error if np.isfinite(error) else None})
    return rows
