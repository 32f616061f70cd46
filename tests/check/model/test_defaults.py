"""Faults that no text would show, and the floor for a quantized model."""

import numpy as np
import pytest
import torch

import tokenproof
from tests.check.model import tiny
from tests.check.model.tiny import faults
from tests.helpers import codes, write
from tokenproof.check.model import vocabulary

SIZE, RARE = 3000, 2871


def with_wrong_row(model):
    twin = tiny.eager_copy(model)
    with torch.no_grad():
        twin.get_input_embeddings().weight[RARE] *= -1
    return twin


def as_engine(model, precision="float32", change=lambda values: values):
    def engine(feed):
        with torch.no_grad():
            return change(model(**{name: torch.tensor(a) for name, a in feed.items()})[0].numpy())

    engine.precision = precision
    return engine


@pytest.fixture(scope="module")
def model():
    return tiny.bert(vocab_size=SIZE, num_hidden_layers=1)


@pytest.mark.parametrize("how", ["lookup", "clamped", "callable"])
def test_one_wrong_row_of_the_embeddings(how, model, tmp_path, monkeypatch):
    def clamped(model, ids, mask, types):
        return tiny.encode(model, torch.where(ids == RARE, 0, ids), mask, types)

    monkeypatch.setattr(vocabulary, "_MOST_CHEAP_PRODUCTS", 0)
    if how == "callable":
        against = as_engine(with_wrong_row(model))
    else:
        monkeypatch.delattr(vocabulary, "_run_all")  # The lookup alone must find it.
        assert tokenproof.check_model(model, tiny.export_bert(tmp_path / "a.onnx", model)).ok
        planted = (model, clamped) if how == "clamped" else (with_wrong_row(model),)
        against = tiny.export_bert(tmp_path / "b.onnx", *planted)
    [fault] = faults(tokenproof.check_model(model, against))
    assert (fault.code, f"[[{RARE}]]" in str(fault.actual)) == ("outputs-differ", True)
    assert how == "callable" or fault.location == "embeddings.word_embeddings"


def test_a_wrong_row_in_a_quantized_graph(model, tmp_path):
    path = tiny.export_bert(tmp_path / "a.onnx", with_wrong_row(model))
    [fault] = faults(tokenproof.check_model(model, path, engine="onnxruntime-int8"))
    assert (fault.location, str(RARE) in fault.message) == ("embeddings.word_embeddings", True)


def test_padding_is_tried_at_the_longest_length(model, tmp_path):
    def late(model, ids, mask, types):
        is_late = torch.ones_like(mask).cumsum(1) > 140
        return tiny.encode(model, ids, (mask + is_late.long()).clamp(max=1), types)

    [fault] = faults(
        tokenproof.check_model(model, tiny.export_bert(tmp_path / "a.onnx", model, late))
    )
    assert "only with padding" in fault.message


@pytest.mark.parametrize(
    ("counts_itself", "expected"), [(True, []), (False, ["positions-missing"])]
)
def test_a_graph_that_takes_no_positions(counts_itself, expected, tmp_path):
    def call(model, ids, mask):
        positions = (mask.cumsum(1) - 1).clamp(min=0) if counts_itself else None
        return model(ids, attention_mask=mask, position_ids=positions, use_cache=False).logits

    model = tiny.gpt2()
    path = tiny.export(
        tmp_path / "a.onnx", tiny.eager_copy(model), call, tiny.TOKENS[:2], ["logits"]
    )
    assert codes(tokenproof.check_model(model, path)) == [*expected, "inputs-random"]


def noisy(values):
    return values + 0.1 * values.std() * np.random.default_rng(0).normal(size=values.shape)


class Head(torch.nn.Linear):
    def __init__(self, name, width):
        super().__init__(8, width)
        self.name = name

    def forward(self, input):
        values = super().forward(input)
        return {self.name: values.argmax(1) if self.name == "label" else values}


PLANTED = {
    "sign": np.negative,
    "constant": lambda values: np.broadcast_to(values[0], values.shape),
    "rows": lambda values: np.roll(values, 1, axis=0),
    "scale": lambda values: 20 * values,
}


@pytest.mark.parametrize("fault", PLANTED)
@pytest.mark.parametrize(
    ("name", "width"),
    [("logits", 2), ("logits", 50), ("embedding", 16), ("score", 1), ("label", 9)],
)
def test_the_default_floor(name, width, fault):
    torch.manual_seed(0)
    model, inputs = Head(name, width), {"input": np.random.default_rng(0).normal(size=(64, 8))}

    def check(change, **options):
        def engine(feed):
            return {name: change(model(torch.tensor(feed["input"]).float())[name].detach().numpy())}

        engine.precision = "int8"
        return tokenproof.check_model(model, engine, inputs=inputs, **options)

    assert check(np.copy if name == "label" else noisy).ok
    is_harmless = (fault, width) == ("scale", 2)  # Every choice between the two stays as it was.
    assert is_harmless or [each.code for each in faults(check(PLANTED[fault]))] == ["below-floor"]


def test_always_naming_the_most_common_class():
    model = Head("logits", 3)
    with torch.no_grad():
        model.weight.copy_(20 * torch.eye(3, 8))
    rows = np.eye(8)[[1] + [0] * 63]

    def engine(feed):
        return {"logits": np.tile(np.float32([4, 0, -9]), (len(feed["input"]), 1))}

    engine.precision = "int8"
    [fault] = faults(tokenproof.check_model(model, engine, inputs={"input": rows}))
    assert (fault.code, "kl_divergence" in fault.message) == ("below-floor", True)


def test_a_floor_that_is_given_replaces_the_default(model):
    engine = as_engine(model, "int8", lambda values: 3 * values)
    assert not tokenproof.check_model(model, engine).ok
    assert "below-floor" not in codes(tokenproof.check_model(model, engine, floor=0.9))


@pytest.mark.parametrize(
    ("head", "named"), [(b"GGUF\3\0\0\0", "GGUF"), (b'\x10\0\0\0\0\0\0\0{"a"', "saved weights")]
)
def test_another_format_is_not_called_damaged(head, named, model, tmp_path):
    with pytest.raises(tokenproof.Error, match=named):
        tokenproof.check_model(model, write(tmp_path / "model.onnx", head))
