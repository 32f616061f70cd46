"""Models without a tokenizer, and inputs that cannot be used."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch

import tokenproof
from tests.check.model import tiny
from tests.check.model.tiny import faults, onnx
from tests.helpers import Runs, codes, write
from tokenproof.check.model import engines


def network(width=6):
    torch.manual_seed(0)
    layers = [torch.nn.Linear(8, 16), torch.nn.Tanh(), torch.nn.Linear(16, width)]
    return torch.nn.Sequential(*layers)


@pytest.fixture
def graph(tmp_path):
    def export(model):
        free, call = {"x": {0: "batch"}}, lambda model, x: model(x)
        return tiny.export(tmp_path / "m.onnx", model, call, ["x"], ["y"], [torch.ones(2, 8)], free)

    return export


@pytest.fixture
def inputs(tmp_path):
    np.savez(tmp_path / "in.npz", features=np.random.default_rng(0).normal(size=(200, 8)))
    return tmp_path / "in.npz"


def refusal(*arguments, **options):
    with pytest.raises(tokenproof.Error) as caught:
        tokenproof.check_model(*arguments, **options)
    return caught.value.finding


def test_arrays_from_a_file_or_at_random(graph, inputs):
    assert codes(tokenproof.check_model(network(), graph(network()), inputs=inputs)) == []
    assert codes(tokenproof.check_model(network(), graph(network()))) == ["inputs-random"]
    broken = network()
    broken[2].bias.data += 0.01
    [finding] = faults(tokenproof.check_model(network(), graph(broken), inputs=inputs))
    assert finding.location == "2"


def test_flags_for_text_do_nothing_with_arrays(graph, inputs):
    options = {"inputs": inputs, "max_length": 4, "limit": 2}
    assert (
        codes(tokenproof.check_model(network(), graph(network()), **options)) == ["flag-unused"] * 2
    )


def test_one_bad_row_is_not_averaged_away(inputs):
    model, marked = network(), np.load(inputs)["features"][150, 0]

    def engine(feed):
        values = model(torch.tensor(feed["features"]).float()).detach().numpy()
        return values * (1 + 5e-4 * (feed["features"][:, :1] == marked))

    [finding] = faults(tokenproof.check_model(model, engine, inputs=inputs))
    assert finding.actual["inputs"]["features"][0][0] == marked


@pytest.mark.slow
def test_torch_compile(inputs):
    [row] = tokenproof.check_model(network(), engine="torch.compile", inputs=inputs).stats[
        "engines"
    ]
    assert (row["name"], row["verdict"]) == ("torch.compile", "matches")


def test_a_graph_of_another_model(graph, inputs, tmp_path):
    assert codes(tokenproof.check_model(network(), graph(network(5)), inputs=inputs)) == [
        "outputs-unmatched"
    ]
    assert refusal(tiny.bert(), graph(network())).code == "graph-unrelated"
    twin = tiny.bert()
    for weight in twin.parameters():
        weight.data.normal_()
    other = tiny.export_bert(tmp_path / "b.onnx", twin)
    assert "another model" in faults(tokenproof.check_model(tiny.bert(), other))[0].message


@pytest.mark.parametrize("content", [b"", b"not a graph\n" * 9, None])
def test_a_file_that_is_not_onnx(content, graph):
    path = graph(network())
    write(path, path.read_bytes()[:-200] if content is None else content)
    assert refusal(network(), path).code == "bad-graph"


def test_external_weights_are_used_and_missed(graph, inputs):
    broken = network()
    broken[0].weight.data *= 1.01
    path = graph(broken)
    onnx.save(onnx.load(path), path, save_as_external_data=True, location="w.bin", size_threshold=0)
    assert faults(tokenproof.check_model(network(), path, inputs=inputs))[0].location == "0"
    path.with_name("w.bin").unlink()
    finding = refusal(network(), path)
    assert (finding.code, "w.bin" in finding.message) == ("weights-missing", True)


def test_inputs_never_run_code(graph, tmp_path):
    np.savez(tmp_path / "in.npz", x=np.array([Runs(os.mkdir, (str(tmp_path / "ran"),))]))
    assert refusal(network(), graph(network()), inputs=tmp_path / "in.npz").code == "bad-inputs"
    assert not (tmp_path / "ran").exists()


def test_engines_that_are_not_there(monkeypatch, tmp_path):
    assert "openvino" in refusal(network(), engine="tensorflow").message
    assert refusal(tmp_path).code == "model-missing"
    if not torch.cuda.is_available():
        assert refusal(network(), engine="onnxruntime-cuda").code == "engine-missing"
    monkeypatch.setitem(sys.modules, "openvino", None)
    assert '".[openvino]"' in refusal(network(), engine="openvino").hint


def test_the_engines_are_imported_with_telemetry_off():
    code = (
        "import os, sys; from tokenproof.check.model import engines;"
        "sys.addaudithook(lambda name, _: name in ('socket.connect', 'socket.getaddrinfo')"
        " and os._exit(3));"
        "engines.require_installed('openvino'); engines.require_installed('onnxruntime');"
        "print(sys.modules['openvino_telemetry'], os.environ['ORT_DISABLE_TELEMETRY'])"
    )
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (0, "None 1\n")


def test_signals_still_arrive_after_openvino_has_run(graph):
    code = (
        "import gc, os, signal, sys; from tokenproof.check.model import engines, graph;"
        "signal.signal(signal.SIGUSR1, lambda *_: print('arrived'));"
        "engines._on_openvino(graph.Graph.open(sys.argv[1])); gc.collect();"
        "os.kill(os.getpid(), signal.SIGUSR1)"
    )
    # This makes glibc unmap what is freed at once, so that a stale pointer cannot go unnoticed.
    environment = os.environ | {"MALLOC_MMAP_THRESHOLD_": "1024"}
    words = [sys.executable, "-c", code, graph(network())]
    assert subprocess.run(words, capture_output=True, env=environment).stdout == b"arrived\n"


def test_tensorrt_has_cuda_behind_it(graph, monkeypatch):
    path, asked = graph(network()), []
    monkeypatch.setattr(
        engines.onnxruntime(),
        "InferenceSession",
        lambda *given, **_: asked.extend(given[2]) or 1 / 0,
    )
    with pytest.raises(tokenproof.Error):
        engines.open_session(path, provider="onnxruntime-tensorrt")
    assert [name for name, _ in asked] == ["TensorrtExecutionProvider", "CUDAExecutionProvider"]
