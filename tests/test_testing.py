"""The assertions for users' own suites."""

import numpy as np
import pytest

import tokenproof
from tests import tiny_tokenizers
from tests.prepare.entropy.recorded_files import FP32, HUB, SHARD, write_shard
from tokenproof import testing


def test_same_dataset(tmp_path):
    for name, last in (("a", 3), ("b", 3), ("c", 4)):
        np.savez(tmp_path / name, ids=[[1, 2], [2, last]])
    assert testing.assert_same_dataset(tmp_path / "a.npz", tmp_path / "b.npz").ok
    with pytest.raises(AssertionError, match=r"(?s)DIFFERENT.*record 1, field ids, position 1"):
        testing.assert_same_dataset(tmp_path / "a.npz", tmp_path / "c.npz")
    with pytest.raises(tokenproof.Error):
        testing.assert_same_dataset(tmp_path / "a.npz", tmp_path / "gone.npz")


def test_healthy_tokenizer(tmp_path):
    assert testing.assert_healthy_tokenizer(tiny_tokenizers.bpe(tmp_path)).ok
    with pytest.raises(AssertionError, match="' ' comes back as 'Ġ'"):
        testing.assert_healthy_tokenizer(tiny_tokenizers.bpe(tmp_path, decoder=None))


def test_matching_model():
    import torch

    inputs = {"input": np.linspace(-1, 1, 12).reshape(3, 4)}
    assert testing.assert_matching_model(
        torch.nn.Tanh(), lambda f: np.tanh(f["input"]), inputs=inputs
    ).ok
    with pytest.raises(AssertionError, match="outputs-differ"):
        testing.assert_matching_model(torch.nn.Tanh(), lambda feed: feed["input"], inputs=inputs)


def test_matching_entropies(tmp_path):
    assert testing.assert_matching_entropies(SHARD, HUB).ok
    shifted = {name: np.roll(row, 1) for name, row in FP32.items()}
    with pytest.raises(AssertionError, match="shifted by one"):
        testing.assert_matching_entropies(write_shard(tmp_path / SHARD.name, shifted), HUB)
    with pytest.raises(AssertionError, match="No entropy was recomputed"):
        testing.assert_matching_entropies(SHARD)


def test_a_quantized_model_is_held_to_a_floor():
    import torch

    def coarse(feed):
        return np.tanh(feed["input"]).round(1)

    coarse.precision, inputs = "int8", {"input": np.linspace(-1, 1, 12).reshape(3, 4)}
    testing.assert_matching_model(torch.nn.Tanh(), coarse, inputs=inputs)
    with pytest.raises(AssertionError, match="below-floor"):
        testing.assert_matching_model(torch.nn.ReLU(), coarse, inputs=inputs)
