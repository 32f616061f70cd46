"""The hints of `check model`, each followed."""

import re
from pathlib import Path

import numpy as np
import pytest

import tokenproof
from tests import tiny_tokenizers
from tests.check.model import tiny
from tests.check.model.tiny import transformers
from tests.helpers import jsonl
from tests.hints.following import Case, after, each_of

CHECK, AGAINST = "check model model", "check model model --against m.onnx"
INPUTS = "--inputs in.npz"


def model(**changes):
    return lambda: tiny.bert(**changes).save_pretrained("model")


def graph(scale=1, **options):
    def call(*arguments):
        return tiny.encode(*arguments) * scale

    return lambda: tiny.export_bert(Path("m.onnx"), tiny.bert(), call, **options)


def words(make=tiny_tokenizers.wordpiece):
    file, names = make(Path("tok")), {"model_input_names": tiny.TOKENS}
    transformers.PreTrainedTokenizerFast(tokenizer_file=str(file), **names).save_pretrained("tok")


def arrays():
    np.savez("in.npz", **{name: np.ones((2, 7), np.int64) for name in tiny.TOKENS})


def images(free=()):
    """A model that takes no text, its graph with these axes left open, and arrays for it."""

    def save():
        sizes = {"embedding_size": 4, "hidden_sizes": [4], "depths": [1]}
        network = tiny.seeded(transformers.ResNetModel, transformers.ResNetConfig(**sizes))
        network.save_pretrained("model")
        pixels = np.random.default_rng(0).normal(size=(2, 3, 16, 16)).astype(np.float32)
        np.savez("in.npz", pixel_values=pixels)
        names = ["pixel_values"], ["last_hidden_state"]
        examples, axes = [tiny.torch.tensor(pixels)], {"pixel_values": list(free)}
        tiny.export(Path("m.onnx"), network, lambda m, x: m(x)[0], *names, examples, axes)

    return save


def tolerance(hint):
    return f"--tolerance {re.search(r'is ([-.e0-9]+)[.]$', hint)[1]}"


CASES = [
    Case(
        "Real ones show more",
        [model(), graph(), words, arrays],
        AGAINST,
        ["--tokenizer tok", INPUTS],
    ),
    Case(
        "Name one with --tokenizer",
        [model(), graph(), words, {"a.txt": "a b"}],
        f"{AGAINST} --text a.txt",
        ["--tokenizer tok"],
    ),
    Case(
        "Pass --text with other documents",
        [model(), graph(), lambda: words(tiny_tokenizers.without_words), {"a.jsonl": jsonl([""])}],
        f"{AGAINST} --tokenizer tok --text a.jsonl",
        [after({"b.txt": "a b"}, then="--text b.txt")],
    ),
    Case(
        "Pass --max-length for more",
        [model(max_position_embeddings=4200, num_hidden_layers=1)],
        CHECK,
        ["--max-length 4200"],
    ),
    Case(
        "or a smaller --max-length",
        [model(), graph(), arrays],
        f"{AGAINST} --max-length 999",
        ["--max-length 100", INPUTS],
    ),
    Case(
        "If one shape is meant",
        [model(), graph(free={}), arrays],
        AGAINST,
        [INPUTS, after(graph())],
    ),
    Case("The smallest --tolerance", [model(), graph(1.01)], AGAINST, [tolerance]),
    Case(
        "or lower --floor",
        [model(), graph()],
        f"{AGAINST} --engine onnxruntime-int8 --floor 1",
        ["--floor 0.5"],
    ),
    Case("pass the graph as --against", [model(), graph()], "check model m.onnx", [AGAINST]),
    Case("Save them with numpy.savez", [images()], CHECK, [f"{CHECK} {INPUTS}"]),
    Case("Save them with numpy.savez", [images(free=(0, 2, 3))], AGAINST, [f"{AGAINST} {INPUTS}"]),
    Case(
        "Export it your own way",
        [model(), graph()],
        CHECK,
        ["--against m.onnx"],
        {"check.model.export._plain_attention": None},
    ),
]


@each_of(CASES)
@pytest.mark.slow
def test_following(case, tmp_path, monkeypatch):
    case.follow(tmp_path, monkeypatch)


def test_a_floor_with_nothing_to_apply_to():
    def engine(feed):
        return feed["input"]

    engine.precision = "int8"
    module = tiny.torch.nn.Identity()
    options = {"engine": engine, "inputs": {"input": np.ones(3, np.float32)}}
    [finding] = tiny.faults(tokenproof.check_model(module, floor=0.9, **options))
    assert finding.hint == "Pass `tolerance` instead."
    assert tokenproof.check_model(module, tolerance=0.1, **options).ok


def test_a_graph_that_takes_more_than_text(tmp_path):
    class Scaled(tiny.torch.nn.Embedding):
        def forward(self, input_ids, scale=1.0):
            return super().forward(input_ids) * scale

    module, feed = (
        Scaled(9, 4),
        {"input_ids": np.ones((2, 7), np.int64), "scale": np.ones((2, 7, 1), np.float32)},
    )
    examples = map(tiny.torch.tensor, feed.values())
    path = tiny.export(
        tmp_path / "m.onnx", module, lambda m, *x: m(*x), list(feed), ["y"], examples
    )
    with pytest.raises(tokenproof.Error, match="Pass `inputs` if the model takes more than text"):
        tokenproof.check_model(module, path)
    assert tokenproof.check_model(module, path, inputs=feed).ok
