import sys

import numpy as np
import pytest
import torch

from tokenproof.compat import transformer_deploy as helpers


class Greeter:
    def greet(self, name):
        text = """Hello,
        %s"""
        return text % name


def test_to_numpy_stacks_arrays_and_tensors():
    stacked = helpers.to_numpy([np.ones((2, 3)), torch.zeros(2, 3, requires_grad=True)])
    assert (stacked.shape, stacked.sum()) == ((2, 2, 3), 6)


def test_the_mean_difference():
    assert helpers.compare_outputs(np.arange(4) * 0.1, np.arange(4) * 0.2) == pytest.approx(0.15)


@pytest.mark.parametrize("output", [np.full(3, 1.2), np.array([1, np.nan, 1]), np.ones(1)])
def test_check_accuracy(output):
    helpers.check_accuracy("fast", [torch.ones(3)], [np.full(3, 1.05)], tolerance=0.1)
    with pytest.raises(AssertionError, match="fast"):
        helpers.check_accuracy("fast", [torch.ones(3)], [output], tolerance=0.1)


def test_generated_inputs():
    made = helpers.generate_multiple_inputs(16, 4, ["input_ids", "attention_mask"], 3, "cpu")
    assert [list(feed) for feed in made] == [["input_ids", "attention_mask"]] * 3
    assert torch.equal(made[0]["input_ids"], torch.ones(4, 16))
    assert made[0]["input_ids"].dtype == torch.int32


@pytest.mark.parametrize(
    ("family", "sizes"),
    [
        ("Bert", {"num_attention_heads": 3, "hidden_size": 48}),
        ("DistilBert", {"n_heads": 3, "dim": 48, "hidden_dim": 99}),
        ("Roberta", {"num_attention_heads": 3, "hidden_size": 48}),
        ("GPT2", {"n_head": 3, "n_embd": 48}),
        ("T5", {"num_heads": 3, "d_model": 48}),
    ],
)
def test_get_model_size(family, sizes, tmp_path):
    transformers = pytest.importorskip("transformers", exc_type=ImportError)
    getattr(transformers, f"{family}Config")(**sizes).save_pretrained(tmp_path)
    assert helpers.get_model_size(tmp_path) == (3, 48)


def test_code_patcher_takes_a_method_and_a_key_over_two_lines():
    key = '%s"""\n        return text % name'
    helpers.code_patcher(__name__, Greeter.greet, "shout", {key: f"{key}.upper()"})
    assert sys.modules[__name__].shout(None, "bo") == Greeter().greet("BO")
    with pytest.raises(AssertionError, match="absent"):
        helpers.code_patcher(__name__, Greeter.greet, "other", {"absent": ""})
