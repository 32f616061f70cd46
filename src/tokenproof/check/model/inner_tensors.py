"""Every value that a graph computes on the way, to be searched by value: names do not survive."""

import re
from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenproof.base.arrays import relative_error
from tokenproof.base.extras import require
from tokenproof.check.model.engines import open_session
from tokenproof.check.model.feeds import Arrays
from tokenproof.check.model.graph import Graph, read_model, subgraphs_of

_NOT_TENSORS = re.compile("Sequence(?!At|Length)|Optional")
_FAILED_NODE = re.compile(r"node\. Name:'([^']+)'")
_VALUES_SAMPLED = 256
_FINALISTS = 4


class Match(NamedTuple):
    error: float
    values: NDArray[Any] | None = None


class InnerTensors:
    """Only those of the given sizes are kept, since attention scores alone can fill the memory."""

    def __init__(self, graph: Graph, feed: Arrays, sizes: set[int], rejection: str = "") -> None:
        model = read_model(graph.path)
        if failed := _FAILED_NODE.search(rejection):
            _cut_at(model.graph, failed[1])
        nodes = [node for node in model.graph.node if not _NOT_TENSORS.search(node.op_type)]
        names = [name for node in nodes for name in node.output if name]
        onnx = require("onnx", "model", "Reading an ONNX graph")
        _multiply_unsigned(onnx, model.graph)
        counted = len(model.graph.node)
        model.graph.node.extend(onnx.helper.make_node("Size", [n], [f"{n} size"]) for n in names)
        counts = _run(graph, model, [f"{name} size" for name in names], feed)
        del model.graph.node[counted:]
        wanted = [name for name, count in zip(names, counts, strict=True) if int(count) in sizes]
        self._by_size: dict[int, list[NDArray[Any]]] = defaultdict(list)
        for values in [*feed.values(), *(_run(graph, model, wanted, feed) if wanted else [])]:
            if values.dtype.kind == "f":
                self._by_size[values.size].append(values)

    def nearest(self, expected: NDArray[Any], real: NDArray[np.bool_] | None) -> Match:
        """`real` marks the tokens that count, if the first two axes are theirs."""
        if not (candidates := self._by_size[expected.size]):
            return Match(np.inf)
        kept = real if real is not None and expected.shape[:2] == real.shape else ...
        places = np.arange(expected.size).reshape(expected.shape)[kept].ravel()
        places = places[np.linspace(0, len(places) - 1, _VALUES_SAMPLED).astype(int)]
        sample = expected.ravel()[places]
        rough = sorted(candidates, key=lambda each: relative_error(sample, each.ravel()[places]))
        finalists = [each.reshape(expected.shape) for each in rough[:_FINALISTS]]
        matches = [
            Match(relative_error(expected[kept], each[kept]), each)
            for each in finalists
            if np.isfinite(each).all() or not np.isfinite(expected).all()
        ]
        return min(matches, key=lambda match: match.error, default=Match(np.inf, finalists[0]))


def _run(graph: Graph, model: Any, names: list[str], feed: Arrays) -> list[Any]:
    del model.graph.output[:]
    for name in names:
        model.graph.output.add().name = name
    return list(open_session(graph.path, model).run(names, feed))


def _multiply_unsigned(onnx: Any, graph: Any) -> None:
    """x86 processors without VNNI overflow on signed weights, which is no fault of the graph."""
    kinds, make = onnx.TensorProto, onnx.helper.make_node
    signed = {tensor.name for tensor in graph.initializer if tensor.data_type == kinds.INT8}
    moved = set()
    for node in graph.node:
        if (
            node.op_type == "MatMulInteger"
            and len(node.input) == 4
            and signed >= set(node.input[1::2])
        ):
            for place in (1, 3):
                moved.add(node.input[place])
                node.input[place] += " unsigned"
    if moved:
        graph.initializer.append(onnx.helper.make_tensor("half a byte", kinds.INT32, [], [128]))
    for name in moved:
        graph.node.append(make("Cast", [name], [f"{name} wide"], to=kinds.INT32))
        graph.node.append(make("Add", [f"{name} wide", "half a byte"], [f"{name} moved"]))
        graph.node.append(make("Cast", [f"{name} moved"], [f"{name} unsigned"], to=kinds.UINT8))


def _cut_at(graph: Any, node_name: str) -> None:
    """Keep what can be computed without the node that failed."""
    lost: set[str] = set()
    doomed = []
    for number, node in enumerate(graph.node):
        if (
            node.name == node_name
            or not lost.isdisjoint(node.input)
            or (lost and subgraphs_of(node))
        ):
            lost.update(node.output)
            doomed.append(number)
    for number in reversed(doomed):
        del graph.node[number]
