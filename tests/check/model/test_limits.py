"""Models that cannot be run or exported, and notes on what a check left out."""

import numpy as np
import pytest
import torch

import tokenproof
from tests.check.model import tiny
from tests.check.model.test_any_module import network, refusal
from tests.check.model.test_defaults import as_engine
from tests.check.model.tiny import faults, onnx
from tests.helpers import codes, write

INPUTS = {"features": np.random.default_rng(0).normal(size=(200, 8)).astype(np.float32)}


@pytest.mark.parametrize(
    ("head", "cause"), [(b"GGUF", "GGUF model"), (b"PK\x03\x04", "saved weights")]
)
def test_a_model_file_of_another_kind(head, cause, tmp_path):
    finding = refusal(network(), path := write(tmp_path / "m.onnx", head + bytes(60)))
    assert (finding.code, finding.where.file) == ("graph-unsupported", str(path))
    assert cause in finding.message


def test_inputs_that_the_original_does_not_take():
    finding = refusal(network(), engine="onnxruntime", inputs={"features": np.ones((4, 7))})
    assert (finding.code, "7)" in finding.message) == ("original-failed", True)


def test_a_model_that_neither_exporter_takes():
    class Unexportable(torch.nn.Module):
        def forward(self, features):
            return torch.special.i0e(features)

    finding = refusal(Unexportable(), engine="onnxruntime", inputs=INPUTS)
    assert (finding.code, "i0e" in finding.message) == ("export-failed", True)


def test_an_output_whose_shape_is_right_only_for_some_lengths():
    model = tiny.bert(num_hidden_layers=1)
    assert tokenproof.check_model(model, as_engine(model)).ok
    cutting = as_engine(model, change=lambda values: values[:, :100])
    [finding] = faults(tokenproof.check_model(model, cutting))
    assert (finding.code, "100, 32), not" in finding.message) == ("shape-differs", True)


def test_a_model_that_takes_more_than_is_tried(monkeypatch):
    model = tiny.bert(num_hidden_layers=1)
    assert "length-limited" not in codes(tokenproof.check_model(model, as_engine(model)))
    monkeypatch.setattr("tokenproof.check.model.cases._LONGEST_BY_DEFAULT", 100)
    found = {each.code: each for each in tokenproof.check_model(model, as_engine(model)).findings}
    assert "takes 150 tokens, and the longest text tried has 100" in found["length-limited"].message
    report = tokenproof.check_model(model, as_engine(model), max_length=150)
    assert "length-limited" not in codes(report)


def test_the_layers_of_a_fused_and_quantized_graph(tmp_path):
    def found():
        return codes(tokenproof.check_model(model, path, engine="onnxruntime-int8", inputs=INPUTS))

    model, path, free = network(), tmp_path / "m.onnx", {"x": {0: "batch"}}
    model[1] = torch.nn.GELU(approximate="tanh")
    tiny.export(
        path,
        model,
        lambda model, x: model(x),
        ["x"],
        ["y"],
        [torch.ones(2, 8)],
        free,
        opset_version=20,
    )
    assert found() == ["lossy", "batch-dependent"]
    fused = onnx.shape_inference.infer_shapes(onnx.load(path))
    [gelu] = (node for node in fused.graph.node if node.op_type == "Gelu")
    gelu.op_type, gelu.domain = "FastGelu", "com.microsoft"
    del gelu.attribute[:]
    fused.opset_import.add(domain="com.microsoft", version=1)
    onnx.save(fused, path)
    assert set(found()) == {"lossy", "layers-unchecked", "batch-dependent"}
