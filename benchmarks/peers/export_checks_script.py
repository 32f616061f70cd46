"""Whether Polygraphy and optimum fail each graph, as JSON. Usage: MODEL GRAPH...

Both make their own inputs. optimum has its default tolerance. Polygraphy has 1e-4, since its
default of 1e-5 fails the healthy graph.
"""

import json
import sys
from pathlib import Path

import numpy as np
import torch
from optimum.exporters.onnx.convert import validate_model_outputs
from optimum.exporters.onnx.model_configs import BertOnnxConfig
from polygraphy.backend.onnxrt import OnnxrtRunner, SessionFromOnnx
from polygraphy.common import TensorMetadata
from polygraphy.comparator import CompareFunc, DataLoader, IterationResult
from transformers import AutoModel

OUTPUT = "last_hidden_state"
model = AutoModel.from_pretrained(sys.argv[1]).eval()


def polygraphy(graph: str) -> None:
    """Its runner for PyTorch needs a GPU, so the model is called here. The shape is optimum's."""
    shapes = TensorMetadata()
    for name in ("input_ids", "attention_mask", "token_type_ids"):
        shapes.add(name, np.int64, (2, 16))
    [feed] = DataLoader(input_metadata=shapes)
    with OnnxrtRunner(SessionFromOnnx(graph)) as runner, torch.no_grad():
        actual = runner.infer(feed)[OUTPUT]
        expected = model(**{name: torch.from_numpy(ids) for name, ids in feed.items()})[OUTPUT]
    results = (
        IterationResult({OUTPUT: each}, runner_name="") for each in (actual, expected.numpy())
    )
    assert all(CompareFunc.simple(atol=1e-4)(*results).values())


def optimum(graph: str) -> None:
    config = BertOnnxConfig(model.config)
    validate_model_outputs(config, model, Path(graph), [OUTPUT], use_subprocess=False)


def fails(check: object, graph: str) -> bool:
    try:
        check(graph)
    except Exception as error:
        print(check.__name__, graph, repr(error)[:200], file=sys.stderr)
        return True
    return False


print(
    json.dumps([[fails(check, graph) for check in (polygraphy, optimum)] for graph in sys.argv[2:]])
)
