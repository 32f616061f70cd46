"""Small real transformers with seeded weights, and ONNX graphs exported from them."""

import copy
import os
import warnings

import pytest
import torch

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
transformers = pytest.importorskip("transformers", exc_type=ImportError)
onnx = pytest.importorskip("onnx")

TOKENS = ["input_ids", "attention_mask", "token_type_ids"]
SIZES = {"vocab_size": 80, "initializer_range": 0.15}


def seeded(model_class, config):
    torch.manual_seed(0)
    return model_class(config).eval()


def bert(model_class=transformers.BertModel, **changes):
    shape = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4}
    options = {**SIZES, **shape, "num_hidden_layers": 3, "max_position_embeddings": 150, **changes}
    return seeded(model_class, transformers.BertConfig(**options))


def gpt2():
    shape = {"n_embd": 32, "n_head": 4, "n_layer": 2, "n_positions": 40}
    config = transformers.GPT2Config(**SIZES, **shape, bos_token_id=0, eos_token_id=0)
    return seeded(transformers.GPT2LMHeadModel, config)


def t5():
    shape = {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_heads": 4, "num_layers": 2}
    config = transformers.T5Config(vocab_size=80, decoder_start_token_id=0, **shape)
    return seeded(transformers.T5ForConditionalGeneration, config)


def eager_copy(model):
    twin = copy.deepcopy(model)
    for part in twin.modules():
        if hasattr(part, "config"):
            part.config._attn_implementation = "eager"
    return twin


def example(name):
    if name == "attention_mask":
        return torch.tensor([[1] * 7, [1] * 4 + [0] * 3])
    if name == "encoder_hidden_states":
        return torch.randn(2, 7, 32)
    return torch.randint(2, (2, 5 if name.startswith("decoder") else 7))


def export(path, model, call, inputs, outputs, examples=None, free=None, **options):
    """`call` takes the model and the graph's inputs in order."""

    class Wrapper(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = model

        def forward(self, *values):
            return call(self.model, *values)

    examples = tuple(examples or map(example, inputs))
    axes = {name: {0: "batch", 1: f"{name}_length"} for name in inputs} if free is None else free
    with warnings.catch_warnings(action="ignore"):
        names = {"input_names": inputs, "output_names": outputs, "dynamic_axes": axes}
        torch.onnx.export(Wrapper().eval(), examples, path, dynamo=False, **names, **options)
    return path


def encode(model, ids, mask, types):
    return model(input_ids=ids, attention_mask=mask, token_type_ids=types)[0]


def export_bert(path, model, call=encode, inputs=TOKENS, output="last_hidden_state", **options):
    options.setdefault("examples", [example(name) for name in TOKENS[: len(inputs)]])
    return export(path, eager_copy(model), call, inputs, [output], **options)


def anonymous(path):
    """No inner name says anything."""
    model = onnx.load(path)
    graph = model.graph
    kept = {value.name for value in (*graph.input, *graph.output)} | {""}
    names = {}

    def renamed(name):
        return name if name in kept else names.setdefault(name, f"t{len(names)}")

    for tensor in graph.initializer:
        tensor.name = renamed(tensor.name)
    for number, node in enumerate(graph.node):
        node.name = f"n{number}"
        node.input[:] = map(renamed, list(node.input))
        node.output[:] = map(renamed, list(node.output))
    onnx.save(model, path)
    return path


def faults(report):
    return [finding for finding in report.findings if finding.severity == "fault"]
