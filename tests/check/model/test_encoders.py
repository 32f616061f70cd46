"""One fault at a time, planted in a copy of the model before it is exported."""

import json

import numpy as np
import pytest
import torch

import tokenproof
from tests import tiny_tokenizers
from tests.check.model import tiny
from tests.check.model.tiny import encode, export_bert, faults, onnx, transformers
from tests.helpers import STORIES, codes, command
from tokenproof.check.model import engines

FAULTS = {}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


def planted(module, diagnosis=None, code="outputs-differ"):
    """The function edits the model, or returns another way to call it."""

    def register(edit):
        FAULTS[edit.__name__] = edit, code, module, diagnosis
        return edit

    return register


@planted("encoder.layer.0.attention.self", "the attention mask is ignored")
def mask_ignored(model):
    return lambda model, ids, mask, types: encode(model, ids, mask * 0 + 1, types)


@planted("embeddings.token_type_embeddings", "token types are ignored")
def types_ignored(model):
    return lambda model, ids, mask, types: encode(model, ids, mask, types * 0)


@planted("embeddings.token_type_embeddings")
def inputs_swapped(model):
    return lambda model, ids, mask, types: encode(model, ids, types, mask)


@planted("embeddings.position_embeddings", "only past length 128")
def positions_clamped(model):
    model.embeddings.position_ids.clamp_(max=127)


@planted("encoder.layer.1.attention.output.dense")
def weight_transposed(model):
    weight = model.encoder.layer[1].attention.output.dense.weight
    weight.data = weight.data.T.contiguous()


@planted("encoder.layer.2.attention.self.key")
def one_weight_changed(model):
    model.encoder.layer[2].attention.self.key.weight.data[3, 5] += 0.1


@planted("encoder.layer.1.attention.self")
def attention_scaled_wrongly(model):
    model.encoder.layer[1].attention.self.scaling *= 1.05


@planted("encoder.layer.2.intermediate")
def another_activation(model):
    model.encoder.layer[2].intermediate.intermediate_act_fn = torch.nn.SiLU()


@planted("encoder.layer.2.output.LayerNorm")
def another_epsilon(model):
    model.encoder.layer[2].output.LayerNorm.eps = 1e-3


@planted("encoder.layer.0.output.dense", "only in a batch of several")
def rows_leak_into_each_other(model):
    dense = model.encoder.layer[0].output.dense
    dense.register_forward_pre_hook(lambda _, given: 0.9 * given[0] + 0.1 * given[0].mean(0))


@planted(None, "only with padding", "not-finite")
def nan_under_padding(model):
    def call(model, ids, mask, types):
        return encode(model, ids, mask, types) * mask[..., None] / mask[..., None]

    return call


@pytest.mark.parametrize("name", FAULTS)
def test_a_planted_fault_is_found_and_placed_without_names(name, path):
    edit, code, module, diagnosis = FAULTS[name]
    broken = tiny.bert()
    export_bert(path, broken, edit(broken) or encode)
    report = tokenproof.check_model(tiny.bert(), tiny.anonymous(path))
    [finding] = faults(report)
    assert (finding.code, finding.location) == (code, module)
    assert diagnosis is None or diagnosis in finding.message
    length = np.shape(finding.actual["inputs"]["input_ids"])[1]
    assert length == 129 if edit is positions_clamped else length <= 8


def test_a_healthy_export_passes_and_the_model_is_left_as_it_was(path):
    model = tiny.bert().train()
    report = tokenproof.check_model(model, export_bert(path, tiny.bert()))
    [engine] = report.stats["engines"]
    assert (report.ok, engine["verdict"], engine["precision"]) == (True, "matches", "float32")
    assert (report.stats["heads"], report.stats["hidden_size"]) == (4, 32)
    assert engine["latency"]["p95_ms"] >= engine["latency"]["median_ms"] > 0
    assert "output-not-exported" in codes(report)
    assert model.training
    assert not any(part._forward_hooks for part in model.modules())


def test_the_smallest_tolerance_passes_and_nine_tenths_of_it_does_not(path):
    another_epsilon(broken := tiny.bert())
    export_bert(path, broken)
    smallest = tokenproof.check_model(tiny.bert(), path).stats["engines"][0]["smallest_tolerance"]
    assert tokenproof.check_model(tiny.bert(), path, tolerance=smallest).ok
    assert not tokenproof.check_model(tiny.bert(), path, tolerance=0.9 * smallest).ok


def test_ports_with_meaningless_names_are_matched_by_shape_and_value(path):
    def call(model, types, ids, mask):
        return encode(model, ids, mask, types)

    examples = [tiny.example(tiny.TOKENS[n]) for n in (2, 0, 1)]
    export_bert(path, tiny.bert(), call, ["a", "b", "c"], "out", examples=examples)
    report = tokenproof.check_model(tiny.bert(), path)
    [engine] = report.stats["engines"]
    assert report.ok
    assert engine["inputs"] == {"a": "token_type_ids", "b": "input_ids", "c": "attention_mask"}
    assert (engine["outputs"], engine["matched_by"]["out"]) == (
        {"out": "last_hidden_state"},
        "shape",
    )


def test_a_fixed_shape_is_a_finding_unless_the_inputs_have_it(path):
    export_bert(path, tiny.bert(), free={})
    [finding] = faults(tokenproof.check_model(tiny.bert(), path))
    assert (finding.code, "only at length 7" in finding.message) == ("shape-rejected", True)
    inputs = {name: tiny.example(name) for name in tiny.TOKENS}
    assert tokenproof.check_model(tiny.bert(), path, inputs=inputs).ok


def test_half_precision_gets_its_own_limit(path):
    from onnxruntime.transformers.float16 import convert_float_to_float16

    half = convert_float_to_float16(onnx.load(export_bert(path, tiny.bert())), keep_io_types=True)
    onnx.save(half, path)
    [engine] = tokenproof.check_model(tiny.bert(), path).stats["engines"]
    assert (engine["precision"], engine["verdict"]) == ("float16", "matches")
    assert engine["largest_error"] > 1e-4


def quantized(path, model):
    from onnxruntime.quantization import quantize_dynamic

    quantize_dynamic(export_bert(path, model), path.with_name("int8.onnx"))
    return path.with_name("int8.onnx")


def test_a_quantized_model_is_lossy_and_fails_only_below_its_floor(path):
    graph = quantized(path, tiny.bert())
    report = tokenproof.check_model(tiny.bert(), graph, floor=0.9)
    [engine] = report.stats["engines"]
    assert (report.ok, engine["verdict"]) == (True, "lossy")
    assert {"lowest_cosine", "nearest_neighbour_kept"} < set(engine["figures"]["last_hidden_state"])
    assert codes(tokenproof.check_model(tiny.bert(), graph, floor=0.999999))[0] == "below-floor"


def wrong_scale(model):
    model.encoder.layer[1].output.dense.weight.data *= 1.1


def relu(model):
    model.encoder.layer[1].intermediate.intermediate_act_fn = torch.nn.ReLU()


@pytest.mark.parametrize("edit", [wrong_scale, relu, weight_transposed])
@pytest.mark.slow
def test_a_fault_is_found_under_the_noise_of_quantization(edit, path):
    edit(broken := tiny.bert())
    [finding] = faults(tokenproof.check_model(tiny.bert(), quantized(path, broken)))
    assert finding.code == "beyond-rounding"
    assert finding.location.startswith("encoder.layer.1.")


@pytest.mark.parametrize("engine", ["onnxruntime", "openvino", "onnxruntime-int8"])
def test_engines_export_a_classifier_by_themselves(engine):
    report = tokenproof.check_model(
        tiny.bert(transformers.BertForSequenceClassification), engine=engine
    )
    [row] = report.stats["engines"]
    assert (report.ok, row["outputs"]) == (True, {"logits": "logits"})
    assert ("top1_agreement" in row["figures"].get("logits", {})) == engine.endswith("int8")


@pytest.mark.parametrize("default", ["f32", "bf16"])
def test_openvino_is_judged_in_float32_whatever_the_processor_prefers(default, monkeypatch):
    openvino = engines._openvino()
    preferred = getattr(openvino.Type, default)
    monkeypatch.setattr(openvino.Core, "get_property", lambda *_: preferred)
    report = tokenproof.check_model(tiny.bert(), engine="openvino")
    [row] = report.stats["engines"]
    assert (row["verdict"], row["precision"], row["tolerance"]) == ("matches", "float32", 1e-4)
    assert ("engine-lowers-precision" in codes(report)) == (default == "bf16")


def test_a_callable_is_an_engine():
    model = tiny.bert()

    def mine(feed, scale=1):
        return model(**{name: torch.tensor(array) for name, array in feed.items()})[0] * scale

    report = tokenproof.check_model(model, engine=[mine, lambda feed: mine(feed, 1.01)])
    assert [row["verdict"] for row in report.stats["engines"]] == ["matches", "differs"]


@pytest.mark.slow
def test_the_command_on_a_saved_model_with_real_text(tmp_path, path):
    file = tiny_tokenizers.wordpiece(tmp_path / "words")
    names = {"model_input_names": tiny.TOKENS, "unk_token": "[UNK]"}
    transformers.PreTrainedTokenizerFast(tokenizer_file=str(file), **names).save_pretrained(
        tmp_path
    )
    tiny.bert(transformers.BertForPreTraining).save_pretrained(tmp_path)
    weight_transposed(broken := tiny.bert(transformers.BertForPreTraining).bert)
    text = ("--text", STORIES, "--documents", "blank-line")
    result = command(
        "check", "model", tmp_path, "--against", export_bert(path, broken), *text, "--json"
    )
    report = json.loads(result.stdout)
    assert (result.returncode, report["stats"]["source"]) == (1, "your text")
    assert report["findings"][0]["where"] == {"module": "encoder.layer.1.attention.output.dense"}
    assert result.stderr == ""


@pytest.mark.parametrize("block", [16, 64, 128])
def test_an_engine_that_loses_its_last_partial_block(block):
    model = tiny.bert(max_position_embeddings=256)

    def engine(feed):
        states = model(**{name: torch.tensor(array) for name, array in feed.items()})[0]
        states[:, max(64, states.shape[1] // block * block, block) :] = 0
        return {"last_hidden_state": states}

    assert [finding.code for finding in faults(tokenproof.check_model(model, engine))] == [
        "outputs-differ"
    ]


@pytest.mark.parametrize(
    ("pooling", "is_sound"), [("mean", True), ("unit", True), ("padded", False)]
)
def test_a_pooled_sentence_embedding_is_checked_as_such(pooling, is_sound, path):
    def embed(model, ids, mask, types):
        states = encode(model, ids, mask, types)
        weights = torch.ones_like(states) if pooling == "padded" else mask[..., None]
        mean = (states * weights).sum(1) / weights.sum(1)
        return states, torch.nn.functional.normalize(mean) if pooling == "unit" else mean

    model, outputs = tiny.bert(), ["token_embeddings", "sentence_embedding"]
    report = tokenproof.check_model(
        model, tiny.export(path, tiny.eager_copy(model), embed, tiny.TOKENS, outputs)
    )
    assert report.ok == is_sound
    assert report.stats["engines"][0]["outputs"]["sentence_embedding"].startswith("the mean of")
