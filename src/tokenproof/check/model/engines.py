"""What runs an exported model. An engine is any callable from named arrays to arrays."""

import logging
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from tokenproof.base.arguments import require_choice
from tokenproof.base.extras import require
from tokenproof.base.files import raise_if_out_of_memory
from tokenproof.base.findings import Error
from tokenproof.base.wording import cause_of
from tokenproof.check.model.export import export
from tokenproof.check.model.feeds import Arrays, as_array, named_arrays
from tokenproof.check.model.graph import QUANTIZED, Graph, bad_graph
from tokenproof.check.model.original import Original

_PROVIDERS: dict[str, tuple[str, dict[str, str]]] = {
    "onnxruntime": ("CPUExecutionProvider", {}),
    "onnxruntime-int8": ("CPUExecutionProvider", {}),
    # TF32, the default, keeps only ten bits of a float32's fraction.
    "onnxruntime-cuda": ("CUDAExecutionProvider", {"use_tf32": "0"}),
    "onnxruntime-tensorrt": ("TensorrtExecutionProvider", {}),
}
NAMES = (*_PROVIDERS, "openvino", "torch.compile")
_OPENVINO_TYPES = {"bf16": "bfloat16", "f16": "float16"}
_OPENVINO_EXACT = {"INFERENCE_PRECISION_HINT": "f32", "EXECUTION_MODE_HINT": "ACCURACY"}


@dataclass(frozen=True)
class ModelEngine:
    """An engine with a `graph` takes that graph's inputs.

    Any other takes those of the PyTorch model.
    """

    name: str
    function: Callable[[Arrays], Any]
    precision: str
    graph: Graph | None = None
    # The same engine with its default settings, if those lower the precision on this machine.
    by_default: "ModelEngine | None" = None

    def __call__(self, feed: Arrays) -> Arrays:
        return {name: as_array(each) for name, each in named_arrays(self.function(feed)).items()}


def require_installed(name: object) -> None:
    """Refuse a missing engine early, since loading and exporting the model may take minutes."""
    if callable(name):
        return
    require_choice("--engine", name, NAMES)
    if name == "openvino":
        _openvino()
    elif name in _PROVIDERS and _PROVIDERS[name][0] not in onnxruntime().get_available_providers():
        raise _no_provider(name)


@dataclass
class Workshop:
    """Makes engines from the given graph, or from one export that they share."""

    original: Original
    given: Graph | None
    example: Arrays
    scratch: Path

    def engine(self, wanted: Any) -> ModelEngine:
        if callable(wanted):
            name = getattr(wanted, "name", None) or getattr(wanted, "__name__", "callable")
            return ModelEngine(str(name), wanted, getattr(wanted, "precision", "float32"))
        if wanted == "torch.compile":
            return self._compiled()
        if wanted == "openvino":
            return _on_openvino(self._graph)
        graph = self._quantized() if wanted == "onnxruntime-int8" else self._graph
        session = open_session(graph.path, provider=wanted)
        names = [port.name for port in graph.outputs]
        # TensorRT uses TF32 unless the process was started with it switched off.
        is_coarse = wanted == "onnxruntime-tensorrt" and graph.precision == "float32"
        return ModelEngine(
            wanted,
            lambda feed: dict(zip(names, session.run(names, feed), strict=True)),
            "float16" if is_coarse else graph.precision,
            graph,
        )

    @cached_property
    def _graph(self) -> Graph:
        return self.given or Graph.open(export(self.original, self.example, self.scratch))

    def _quantized(self) -> Graph:
        if self._graph.precision == QUANTIZED:
            return self._graph
        onnxruntime()
        quantization = require("onnxruntime.quantization", "model", "onnxruntime-int8")
        target, level = self.scratch / "int8.onnx", logging.root.manager.disable
        # The quantizer gets the loaded model. Given a path, it would write a file beside the user's
        # graph.
        model = require("onnx", "model", "onnxruntime-int8").load(self._graph.path)
        logging.disable(logging.WARNING)
        try:
            quantization.quantize_dynamic(model, target, use_external_data_format=True)
        except Exception as error:  # The library's errors have no common base class.
            raise_if_out_of_memory(error)
            cause = f"ONNX Runtime cannot quantize the graph ({cause_of(error)})."
            raise Error("export-failed", cause, hint="Leave out this engine.") from None
        finally:
            logging.disable(level)
        return Graph.open(target)

    def _compiled(self) -> ModelEngine:
        torch, original = require("torch", "model", "torch.compile"), self.original
        compiled = torch.compile(original.module, dynamic=True)
        run = torch.no_grad()(lambda feed: original.forward(original.tensors(feed), compiled))
        return ModelEngine("torch.compile", run, original.precision)


def onnxruntime() -> Any:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    library = require("onnxruntime", "model", "Running an ONNX graph")
    # The variable has no effect if the caller has already imported the library.
    library.disable_telemetry_events()
    return library


def open_session(path: Path, changed: Any = None, provider: str = "onnxruntime") -> Any:
    """`changed` is an edited copy of the graph at `path`, to be run exactly as it is written."""
    library = onnxruntime()
    options = library.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = require("torch", "model", "check model").get_num_threads()
    # Threads that spin after a call would slow down whichever engine is timed next.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    if changed is not None:
        options.graph_optimization_level = library.GraphOptimizationLevel.ORT_DISABLE_ALL
        key = "session.model_external_initializers_file_folder_path"
        options.add_session_config_entry(key, str(path.parent))
    # What TensorRT cannot run should fall to CUDA, as in deployment, and not to the CPU.
    names = [provider, *["onnxruntime-cuda"] * (provider == "onnxruntime-tensorrt")]
    source = str(path) if changed is None else changed.SerializeToString()
    try:
        # With a fallback, a graph that a GPU cannot load would run on the CPU, and hide the cause.
        providers = [_PROVIDERS[name] for name in names]
        session = library.InferenceSession(source, options, providers, enable_fallback=0)
    except Exception as error:  # The library's errors have no common base class.
        raise_if_out_of_memory(error)
        raise bad_graph(path, f"ONNX Runtime cannot load it ({cause_of(error)}).") from None
    if session.get_providers()[0] != _PROVIDERS[provider][0]:
        raise _no_provider(provider)
    return session


def _no_provider(name: str) -> Error:
    return Error(
        "engine-missing",
        f"{name} needs a GPU and ONNX Runtime's {_PROVIDERS[name][0]}, which is not available.",
        hint="On a machine with a GPU, install onnxruntime-gpu in place of onnxruntime.",
    )


def _openvino() -> Any:
    # Importing OpenVINO sends a telemetry event. Older releases have no switch for that, but work
    # if the telemetry package is hidden.
    os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
    return require("openvino", "openvino", "The openvino engine")


@cache
def _openvino_core() -> Any:
    """Each Core swaps the process's signal stack. Two of them can leave a freed one in place."""
    return _openvino().Core()


def _on_openvino(graph: Graph) -> ModelEngine:
    """OpenVINO picks a lower precision on some processors, so we ask for float32 on all."""
    engine = _compiled_by_openvino(graph, graph.precision, _OPENVINO_EXACT)
    default = _openvino_core().get_property("CPU", "INFERENCE_PRECISION_HINT").get_type_name()
    if _OPENVINO_TYPES.get(default, graph.precision) == graph.precision:
        return engine
    return replace(engine, by_default=_compiled_by_openvino(graph, _OPENVINO_TYPES[default], {}))


def _compiled_by_openvino(graph: Graph, precision: str, config: dict[str, str]) -> ModelEngine:
    try:
        compiled = _openvino_core().compile_model(str(graph.path), "CPU", config)
    except RuntimeError as error:
        raise bad_graph(graph.path, f"OpenVINO cannot load it ({cause_of(error)}).") from None
    names = [port.name for port in graph.outputs]
    return ModelEngine(
        "openvino",
        lambda feed: dict(zip(names, compiled(feed).to_tuple(), strict=True)),
        precision,
        graph,
    )
