"""Telling a fault from rounding, in a quantized graph.

The original is run with each module's output replaced by the graph's nearest tensor. So every
module gets the graph's own input, and its error is its own, not the sum of all before it.
"""

import re
import statistics
from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenproof.base.arrays import relative_error
from tokenproof.check.model import feeds
from tokenproof.check.model.feeds import Case
from tokenproof.check.model.graph import Graph
from tokenproof.check.model.inner_tensors import InnerTensors
from tokenproof.check.model.locate import ModulePlace, block_errors
from tokenproof.check.model.recording import Call, record
from tokenproof.check.model.wiring import Wiring

# Healthy int8 exports of BERT, RoBERTa, GPT-2 and T5 stay within these.
_FAR = 0.3
_SLOPE_OF_NOISE = 0.04
_SLOPE_OF_A_RELATIVE = 0.6
_EXACT, _LEAST_OUTLIER = 1e-3, 0.02
_NOTICED_LATER = 0.15


class _Local(NamedTuple):
    error: float
    slope: float
    # How far rounding its input to 8 bits moves the module's output.
    noise: float = 0.0

    @property
    def is_lost(self) -> bool:
        """Whether no tensor of the graph resembles this module's output."""
        is_unrelated = self.error >= 1 or self.slope < _SLOPE_OF_A_RELATIVE
        return is_unrelated and self.error > _FAR + self.noise


def beyond_rounding(wiring: Wiring, graph: Graph, case: Case) -> ModulePlace:
    seen, root = _local_errors(wiring, graph, case)
    worst = {c: max(seen[each].error for each in [c, *c.finished()] if each in seen) for c in seen}
    layers = block_errors(root, worst)
    peers = defaultdict(list)
    for call, local in seen.items():
        peers[_kind(call)].append(local.error)
    noise_in = 0.0
    for call, (error, slope, noise) in seen.items():
        if max(_SLOPE_OF_NOISE + noise, error / 1.5) < abs(slope - 1) and not seen[call].is_lost:
            return ModulePlace(call.place, f"its output is scaled by {slope:.2f}", layers)
        is_rounded = _has_matrix(call)
        is_odd_one_out = statistics.median(peers[_kind(call)]) < _EXACT
        limit = max(_LEAST_OUTLIER, 3 * noise_in) if is_odd_one_out else _FAR
        if seen[call].is_lost or (not is_rounded and error > limit):
            return ModulePlace(
                call.place, f"it is off by {error:.0%} on the graph's own input", layers
            )
        noise_in = error if is_rounded else noise_in
    return ModulePlace(None, None, layers)


def _local_errors(wiring: Wiring, graph: Graph, case: Case) -> tuple[dict[Call, _Local], Call]:
    exported = wiring.outputs.values()
    calls = record(wiring.original, case.feed, exported).finished()
    sizes = {call.output.size for call in calls if call.output is not None}
    inner = InnerTensors(graph, next(wiring.steps(case))[1], sizes)
    real = feeds.real_tokens(case.feed) if feeds.has_tokens(case.feed) else None
    seen: dict[Call, _Local] = {}

    def substitute(call: Call) -> NDArray[Any] | None:
        assert call.output is not None
        versions = [call.output, *_on_rounded_input(call)]
        matches = [(inner.nearest(version, real), version) for version in versions]
        (error, values), expected = min(matches, key=lambda pair: pair[0].error)
        if values is None:
            return None
        kept = real if real is not None and values.shape[:2] == real.shape else ...
        noise = relative_error(versions[0][kept], versions[-1][kept])
        seen[call] = _Local(error, _slope(expected[kept], values[kept]), noise)
        return None if seen[call].is_lost else values

    root = record(wiring.original, case.feed, exported, substitute)
    found = [call for call in root.finished() if call in seen]
    return {call: seen[call] for call in found if not _is_only_hidden(call, seen)}, root


def _has_matrix(call: Call) -> bool:
    return any(weight.ndim > 1 for weight in call.module.parameters(recurse=False))


def _on_rounded_input(call: Call) -> list[NDArray[Any]]:
    """How much 8-bit rounding of the input explains.

    Beside one huge activation, it rounds most others to zero, which is no fault.
    """
    if call.children or len(call.inputs) != 1 or not _has_matrix(call):
        return []
    [given] = call.inputs
    if not given.is_floating_point():
        return []
    step = (given.max().clamp(min=0) - given.min().clamp(max=0)) / 255
    return [feeds.as_array(call.module.forward((given / step).round() * step))] if step else []


def _is_only_hidden(call: Call, seen: dict[Call, _Local]) -> bool:
    """Whether the module's output exists in the graph only as integers.

    Later modules are then right.
    """
    if not seen[call].is_lost or call.parent is None or not call.parent.path:
        return False
    around = [*call.parent.finished(), call.parent]
    later = [seen[each] for each in around[around.index(call) + 1 :] if each in seen]
    return bool(later) and all(local.error < _NOTICED_LATER for local in later)


def _slope(expected: NDArray[Any], actual: NDArray[Any]) -> float:
    """The nearer to 1 of two estimates, since rounding can mislead either.

    A few huge activations decide a fitted line, and many tiny ones the median ratio.
    """
    sizes = np.abs(expected)
    large = (sizes >= np.median(sizes)) & (sizes > 0) & np.isfinite(sizes)
    if not large.any():
        return 1.0
    ours, theirs = expected[large].astype(np.float64), actual[large]
    slopes = (float(np.median(theirs / ours)), float(ours @ theirs / (ours @ ours)))
    return min(slopes, key=lambda slope: abs(slope - 1))


def _kind(call: Call) -> str:
    return re.sub(r"\d+", "", call.path, count=1)
