import json
import os
import shutil

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

import tokenproof
from tests.helpers import Runs, write
from tests.prepare.entropy.recorded_files import FP32, HUB, RECORDED, TEXTS, UNCHUNKED
from tokenproof.compat.blt import entropy, load_entropy_model, new_entropy_model
from tokenproof.prepare.entropy import scoring
from tokenproof.prepare.entropy.reference import plain_entropies
from tokenproof.prepare.entropy.tokens import tokens_of

WEIGHTS = load_file(HUB / "model.safetensors")
ARGS = json.loads((HUB / "config.json").read_text())["args"]
DEVICES = [
    "cpu",
    pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")),
]


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("slab", [100, 2048])
@pytest.mark.parametrize("carry", [False, True])
def test_both_paths_give_the_recorded_entropies(monkeypatch, device, slab, carry):
    monkeypatch.setitem(scoring.SLAB_TOKENS, device, slab)
    model, expected = load_entropy_model(HUB, device=device), FP32 | (UNCHUNKED if carry else {})
    tokens, offsets = tokens_of([text.encode() for text in TEXTS.values()])
    recorded = np.concatenate([expected[name] for name in TEXTS])
    assert_close(scoring.score(model, tokens, offsets, carry), recorded)
    plain = [plain_entropies(model, row, carry) for row in np.split(tokens, offsets[1:-1])]
    assert_close(np.concatenate(plain), recorded)


@pytest.mark.parametrize("device", DEVICES)
def test_a_direct_call_on_packed_rows(device):
    recorded, model = np.load(RECORDED / "forward_fp32.npz"), load_entropy_model(HUB).to(device)
    logits = model(torch.from_numpy(recorded["tokens"]).long().to(device)).cpu()
    assert_close(entropy(logits), recorded["entropies"])
    assert_close(logits[0, :32], recorded["logits_row0_first32"])
    with pytest.raises(tokenproof.Error, match="1 to 256"):
        model(torch.zeros(1, 257, dtype=torch.long))


@settings(max_examples=25)
@given(
    st.sampled_from([(4, 4, None), (4, 2, 6), (6, 1, None), (None, None, 8)]),
    st.sampled_from([None, "causal", "block_causal", "local_block_causal"]),
    st.integers(1, 200),
    st.integers(2, 300),
    st.lists(st.integers(0, 350), min_size=1, max_size=4),
    st.booleans(),
)
def test_other_shapes_against_the_plain_reference(
    monkeypatch, heads, bias, window, chunk, lengths, carry
):
    monkeypatch.setitem(scoring.SLAB_TOKENS, "cpu", 170)
    torch.manual_seed(0)
    shape = dict(zip(("n_heads", "n_kv_heads", "head_dim"), heads, strict=True))
    model = new_entropy_model(
        dim=24,
        n_layers=2,
        multiple_of=8,
        max_seqlen=chunk,
        sliding_window=window,
        attn_bias_type=bias,
        **shape,
    )
    for weight in model.requires_grad_(False).parameters():
        weight *= 3
    tokens, offsets = tokens_of([np.random.default_rng(n).bytes(n) for n in lengths])
    plain = [plain_entropies(model, row, carry) for row in np.split(tokens, offsets[1:-1])]
    np.testing.assert_allclose(
        scoring.score(model, tokens, offsets, carry), np.concatenate(plain), atol=2e-3
    )
    first = torch.from_numpy(tokens[: min(chunk, offsets[1])]).long()[None]
    np.testing.assert_allclose(entropy(model(first))[0], plain[0][: first.shape[1]], atol=2e-3)


def transformers_name(name):
    renames = {
        "tok_embeddings": "embed_tokens",
        "output": "lm_head",
        "attention_norm": "input_layernorm",
    }
    renames |= {
        "ffn_norm": "post_attention_layernorm",
        "attention.w": "self_attn.",
        "feed_forward.w1": "mlp.gate_proj",
    }
    renames |= {"feed_forward.w3": "mlp.up_proj", "feed_forward.w2": "mlp.down_proj"}
    for old, new in renames.items():
        name = name.replace(old, new)
    return "model.patcher." + (
        name.replace(".weight", "_proj.weight") if "self_attn" in name else name
    )


@pytest.mark.parametrize("layout", ["original", "nested", "early", "transformers"])
def test_each_checkpoint_layout(tmp_path, layout):
    if layout in ("original", "nested"):
        shutil.copy(RECORDED / "entropy_model/params.json", tmp_path)
        path = write(
            tmp_path / ("consolidated" if layout == "nested" else "") / "consolidated.pth", ""
        )
        torch.save({"model": WEIGHTS, "optim": {"state": {}}}, path)
    elif layout == "early":
        early = {
            "dim": 64,
            "n_layers": 2,
            "n_heads": 4,
            "max_length": 256,
            "ffn_dim_multiplier": 1.0,
            "dropout": 0,
        }
        write(tmp_path / "params.json", json.dumps({"model": early}))
        torch.save(WEIGHTS, tmp_path / "entropy_model.pth")
    else:
        config = {
            "hidden_size": 64,
            "num_hidden_layers": 2,
            "num_attention_heads": 4,
            "intermediate_size": 256,
        }
        config |= {
            "rope_parameters": {"rope_theta": 1e4},
            "sliding_window": 64,
            "model_type": "blt_patcher",
        }
        write(tmp_path / "config.json", json.dumps({"patcher_config": config}))
        renamed = {transformers_name(name): weight for name, weight in WEIGHTS.items()}
        save_file(
            {**renamed, "model.local_encoder.norm.weight": torch.ones(3)},
            tmp_path / "model.safetensors",
        )
    model = load_entropy_model(tmp_path)
    assert (model.shape.window, torch.get_default_dtype()) == (
        512 if layout == "early" else 64,
        torch.float32,
    )
    tokens = torch.from_numpy(tokens_of([TEXTS["sentence"].encode()])[0]).long()
    assert_close(entropy(model(tokens[None]))[0], FP32["sentence"])


@pytest.mark.parametrize(
    ("changes", "weights", "cause"),
    [
        ({"n_layers": 3}, WEIGHTS, "missing: layers.2"),
        ({"n_layers": 1}, WEIGHTS, "no place"),
        ({"n_kv_heads": 2}, WEIGHTS, r"wk.weight is \(64, 64\), not \(32, 64\)"),
        ({"n_kv_heads": 3}, WEIGHTS, "must divide"),
        ({"sliding_windov": 8}, WEIGHTS, "Is it 'sliding_window'"),
        ({}, {"other": torch.ones(1)}, "missing"),
        ({}, WEIGHTS | {"norm.weight": torch.full((64,), torch.nan)}, "not finite"),
        ({}, {"model": Runs(os.mkdir, ("ran",))}, "plain weights"),
    ],
)
def test_a_checkpoint_that_does_not_fit_is_refused(tmp_path, monkeypatch, changes, weights, cause):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "params.json", json.dumps({"entropy_model": ARGS | changes}))
    torch.save(weights, tmp_path / "consolidated.pth")
    with pytest.raises(tokenproof.Error, match=cause) as caught:
        load_entropy_model(tmp_path)
    assert caught.value.finding.code == "bad-model"
    assert not (tmp_path / "ran").exists()
