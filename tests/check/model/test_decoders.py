import pytest
import torch

import tokenproof
from tests.check.model import tiny
from tests.check.model.tiny import faults, transformers

PAST = [f"past_key_values.{layer}.{part}" for layer in range(2) for part in ("key", "value")]
PRESENT = [name.replace("past_key_values", "present") for name in PAST]


def export_with_cache(path, model, positions=lambda given: given, kept=lambda tensor: tensor):
    def call(model, ids, mask, position_ids, *past):
        cache = transformers.DynamicCache()
        for layer in range(2):
            cache.update(past[2 * layer], past[2 * layer + 1], layer)
        given = {"attention_mask": mask, "position_ids": positions(position_ids)}
        result = model(ids, past_key_values=cache, **given)
        layers = result.past_key_values.layers
        return (
            result.logits,
            layers[0].keys,
            layers[0].values,
            kept(layers[1].keys),
            layers[1].values,
        )

    inputs = ["input_ids", "attention_mask", "position_ids"]
    examples = [torch.ones(2, 4).long(), tiny.example("attention_mask"), torch.ones(2, 4).long()]
    examples += [torch.randn(2, 4, 3, 8) for _ in PAST]
    free = {name: {0: "batch", 1: f"{name}_length"} for name in inputs}
    free |= {name: {0: "batch", 2: "past"} for name in PAST}
    twin = tiny.eager_copy(model)
    return tiny.export(path, twin, call, inputs + PAST, ["logits", *PRESENT], examples, free)


def test_step_by_step_decoding_matches_the_full_pass(tmp_path):
    report = tokenproof.check_model(
        tiny.gpt2(), export_with_cache(tmp_path / "m.onnx", tiny.gpt2())
    )
    [engine] = report.stats["engines"]
    assert (faults(report), engine["cache_tensors"]) == ([], 4)
    assert "a left-padded batch, step by step" in engine["cases"]


@pytest.mark.parametrize(
    ("fault", "module"),
    [
        ({"positions": lambda given: given - given[:, :1]}, "transformer.wpe"),
        ({"kept": lambda keys: keys * 0.9}, "transformer.h.1.attn"),
    ],
)
def test_a_fault_that_only_the_cache_shows(fault, module, tmp_path):
    graph = export_with_cache(tmp_path / "m.onnx", tiny.gpt2(), **fault)
    [finding] = faults(tokenproof.check_model(tiny.gpt2(), graph))
    assert "only when decoding step by step" in finding.message
    assert finding.location.startswith(module)


@pytest.mark.parametrize("make", [tiny.gpt2, tiny.t5])
@pytest.mark.slow
def test_a_language_model_is_exported_and_compared(make):
    report = tokenproof.check_model(make(), engine=["onnxruntime", "onnxruntime-int8"])
    assert [row["verdict"] for row in report.stats["engines"]] == ["matches", "lossy"]
    assert report.stats["engines"][1]["figures"]["logits"]["kl_divergence"] > 0


def whole(model, ids, mask, decoder_ids):
    return model(ids, mask, decoder_ids, use_cache=False).logits


def encoder(model, ids, mask):
    return model.encoder(ids, mask)[0]


def decoder(model, ids, states, mask):
    return model(None, mask, ids, encoder_outputs=(states,), use_cache=False).logits


T5_GRAPHS = {
    whole: (["input_ids", "attention_mask", "decoder_input_ids"], "logits", "decoder"),
    encoder: (["input_ids", "attention_mask"], "last_hidden_state", "encoder"),
    decoder: (
        ["input_ids", "encoder_hidden_states", "encoder_attention_mask"],
        "logits",
        "decoder",
    ),
}


@pytest.mark.parametrize("call", T5_GRAPHS)
@pytest.mark.slow
def test_t5_whole_and_in_halves(call, tmp_path):
    inputs, output, half = T5_GRAPHS[call]
    examples = [tiny.example(name.replace("encoder_att", "att")) for name in inputs]
    twin = tiny.eager_copy(tiny.t5())
    graph = tiny.export(tmp_path / "m.onnx", twin, call, inputs, [output], examples)
    assert faults(tokenproof.check_model(tiny.t5(), graph, max_length=40)) == []
    getattr(twin, half).block[1].layer[-1].DenseReluDense.wo.weight.data *= 1.02
    tiny.export(graph, twin, call, inputs, [output], examples)
    [finding] = faults(tokenproof.check_model(tiny.t5(), graph, max_length=40))
    assert finding.location.startswith(f"{half}.block.1.layer.")
    assert finding.location.endswith("DenseReluDense.wo")
