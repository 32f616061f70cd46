"""An ONNX file: its inputs, outputs and precision."""

import math
import os
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tokenproof.base.extras import require
from tokenproof.base.files import StrPath, system_errors
from tokenproof.base.findings import Error, Where
from tokenproof.base.storage.paths import head_of
from tokenproof.base.wording import size

QUANTIZED = "quantized"
_LARGEST_FILE_BYTES = 1 << 31
_QUANTIZING = (
    "Quantize",
    "Dequantize",
    "QLinear",
    "Integer",
    "NBits",
    "Bnb4",
    "QAttention",
    "QGemm",
)
_FUSED = ("Attention", "EmbedLayerNorm", "Skip", "BiasGelu", "FastGelu", "IntegerToFloat")
# A float32 graph with a few half-precision weights is still judged as float32.
_LEAST_SHARE_OF_WEIGHTS = 0.25


class Port(NamedTuple):
    """In `shape`, None is a free dimension. The whole is None if the rank is not declared."""

    name: str
    dtype: np.dtype[Any]
    shape: tuple[int | None, ...] | None


@dataclass(frozen=True)
class Graph:
    """What is known about an ONNX file, without its weights."""

    path: Path
    inputs: list[Port]
    outputs: list[Port]
    precision: str
    is_fused: bool

    @classmethod
    def open(cls, path: StrPath) -> "Graph":
        path = Path(os.path.expanduser(path))
        graph = read_model(path).graph
        weights = [t for inner in _graphs(graph) for t in _weights(inner)]
        _require_external_weights(path, weights)
        kinds = {node.op_type for inner in _graphs(graph) for node in inner.node}
        constant = {tensor.name for tensor in graph.initializer}
        return cls(
            path,
            [_port(path, value) for value in graph.input if value.name not in constant],
            [_port(path, value) for value in graph.output],
            QUANTIZED if _has_any(kinds, _QUANTIZING) else _float_precision(weights),
            _has_any(kinds, _FUSED),
        )

    def gives(self, word: str) -> bool:
        return any(word in port.name for port in self.outputs)

    @property
    def takes_encoder_states(self) -> bool:
        return any(port.name == "encoder_hidden_states" for port in self.inputs)


def read_model(path: Path) -> Any:
    """Load an ONNX file, but not the weights that it keeps in other files."""
    onnx = require("onnx", "model", "Reading an ONNX graph")
    from google.protobuf.message import DecodeError

    with system_errors(path):
        _require_no_other_format(path)
        if (length := path.stat().st_size) > _LARGEST_FILE_BYTES:
            raise bad_graph(path, f"An ONNX file cannot have {size(length)}.")
        try:
            model = onnx.load(path, format="protobuf", load_external_data=False)
        except DecodeError:
            model = None
    if model is None or not (model.graph.node and model.graph.output):
        raise bad_graph(path, "This is not an ONNX graph, or it is cut short.")
    return model


def _require_no_other_format(path: Path) -> None:
    head, where = head_of(path), Where(str(path))
    if head.startswith(b"GGUF"):
        cause = "This is a GGUF model, which only llama.cpp runs, and not an ONNX graph."
        hint = "Serve it with llama-server, and compare that by `tokenproof check server`."
        raise Error("graph-unsupported", cause, where, hint)
    if head.startswith(b"PK\x03\x04") or head[8:10] == b'{"':
        cause = "This holds saved weights or an archive, not an ONNX graph."
        hint = "Load it yourself, and give check_model a callable that runs it."
        raise Error("graph-unsupported", cause, where, hint)


def bad_graph(path: Path, cause: str) -> Error:
    return Error("bad-graph", cause, Where(str(path)), "Export or copy the model again.")


def subgraphs_of(node: Any) -> list[Any]:
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def _graphs(graph: Any) -> Iterator[Any]:
    yield graph
    for node in graph.node:
        for inner in subgraphs_of(node):
            yield from _graphs(inner)


def _weights(graph: Any) -> list[Any]:
    constants = [a.t for node in graph.node for a in node.attribute if a.HasField("t")]
    return [*graph.initializer, *constants]


def _has_any(kinds: set[str], words: tuple[str, ...]) -> bool:
    return any(word in kind for kind in kinds for word in words)


def _float_precision(weights: list[Any]) -> str:
    onnx = require("onnx", "model", "Reading an ONNX graph")
    counts: Counter[int] = Counter()
    for tensor in weights:
        counts[tensor.data_type] += math.prod(tensor.dims)
    halves = {"bfloat16": onnx.TensorProto.BFLOAT16, "float16": onnx.TensorProto.FLOAT16}
    enough = _LEAST_SHARE_OF_WEIGHTS * counts.total()
    return next((name for name, kind in halves.items() if counts[kind] > enough), "float32")


def _require_external_weights(path: Path, weights: list[Any]) -> None:
    for tensor in weights:
        if not (place := {entry.key: entry.value for entry in tensor.external_data}):
            continue
        name = place.get("location", "")
        numbers = [place.get(key, "0") for key in ("offset", "length")]
        if os.path.isabs(name) or ".." in Path(name).parts or not all(map(str.isdecimal, numbers)):
            raise bad_graph(path, f"It names weights at {name!r}, which is not a place beside it.")
        file = path.parent / name
        if not file.is_file() or file.stat().st_size < sum(map(int, numbers)):
            state = "cut short" if file.is_file() else "missing"
            raise Error(
                "weights-missing",
                f"Its weights are in {name}, which is {state}.",
                Where(str(path)),
                "Copy that file into the same folder as the graph.",
            )


def _port(path: Path, value: Any) -> Port:
    onnx = require("onnx", "model", "Reading an ONNX graph")
    tensor = value.type.tensor_type
    try:
        dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type or onnx.TensorProto.FLOAT)
    except KeyError:
        raise bad_graph(path, f"{value.name!r} has an unknown type.") from None
    dims = (dim.dim_value if dim.dim_value > 0 else None for dim in tensor.shape.dim)
    return Port(value.name, np.dtype(dtype), tuple(dims) if tensor.HasField("shape") else None)
