"""GGUF files: their layouts, and their quantized formats."""

import json
import random
import shutil
import subprocess
import sys
from contextlib import suppress

import gguf
import pytest
import torch
import transformers

import tokenproof
from tests.check.server.running import ollama
from tests.check.weights import models
from tests.check.weights.converting import export, quantized, with_llama_cpp
from tests.check.weights.models import (
    EXPERTS,
    WIDE,
    only_fault,
    passed,
    save_adapter,
    save_base,
    save_merged,
)
from tests.helpers import ROOT, require_program, slow_except
from tests.manual.guides import matches, steps_of

LLAMA3 = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 8.0, "low_freq_factor": 1.0}
LLAMA3 |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 256}
FAMILIES = {
    "llama": {"tie_word_embeddings": True},
    "qwen2": {},
    "qwen3": {},
    "gemma": {},
    "gemma2": {},
    "gemma3_text": {},
    "qwen3_moe": EXPERTS,
}
LINEAR = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "num_hidden_layers": 4}
LINEAR |= {"linear_key_head_dim": 16, "linear_value_head_dim": 16}
LONG = {"rope_type": "longrope", "long_factor": [2.0] * 8, "short_factor": [1.1] * 8}
MORE_FAMILIES = {
    "llama 3": {"rope_parameters": LLAMA3},
    "mistral": {},
    "mixtral": {},
    "qwen2_moe": EXPERTS | {"shared_expert_intermediate_size": 32},
    "qwen3_5_text": LINEAR,
    "qwen3_5_moe_text": LINEAR | EXPERTS | {"shared_expert_intermediate_size": 32},
    "phi3": {"rope_parameters": LONG, "original_max_position_embeddings": 1024},
    "granite": {},
    "smollm3": {},
    "olmo": {},
    "olmo2": {},
    "olmoe": EXPERTS,
    "starcoder2": {},
    "stablelm": {},
    "nemotron": {},
    "cohere": {},
}


@pytest.mark.parametrize("kind", slow_except(FAMILIES, "llama", "qwen3_moe", "gemma3_text"))
def test_a_family(kind, tmp_path):
    base, adapter = save_base(tmp_path / "base", kind, **FAMILIES[kind]), tmp_path / "adapter"
    save_adapter(adapter, base)
    stats = passed(export(save_merged(tmp_path / "merged", adapter)), adapter)
    assert stats["update_kept"] == pytest.approx(1, abs=0.01)
    assert len(stats["tensors"]) == len(list(models.load(base).parameters()))
    assert "rope base" in stats["settings"]
    assert only_fault(export(base), adapter).code == "update-lost"


@pytest.mark.slow
def test_the_files_of_llama_cpps_own_converter(tmp_path):
    folders = [
        save_base(tmp_path / name, name.split()[0], **sizes)
        for name, sizes in (FAMILIES | MORE_FAMILIES).items()
    ]
    text, vision = (
        models.SIZES,
        {"hidden_size": 32, "num_attention_heads": 2, "num_hidden_layers": 1},
    )
    config = transformers.Gemma3Config(text_config=text, vision_config=vision)
    transformers.Gemma3ForConditionalGeneration(config).save_pretrained(tmp_path / "with pictures")
    folders.append(tmp_path / "with pictures")
    reports = map(tokenproof.check_weights, with_llama_cpp(*folders), folders)
    for folder, report in zip(folders, reports, strict=True):
        # The converter has begun to fuse tensors of this one, which transformers cannot undo yet.
        allowed = ["not-checked"] if folder.name == "qwen3_5_text" else []
        assert [fault.code for fault in models.faults(report)] in ([], allowed), str(report)


@pytest.mark.slow
@pytest.mark.parametrize("quantizing", [[], ["--quantize", "q4_K_M"]])
def test_the_files_of_ollamas_converter(quantizing, hub, tmp_path):
    require_program("ollama")
    base = save_base(tmp_path / "base", **WIDE | {"vocab_size": 49152, "num_hidden_layers": 2})
    save_adapter(adapter := tmp_path / "adapter", base)
    merged = save_merged(tmp_path / "merged", adapter)
    shutil.copy(hub("HuggingFaceTB/SmolLM2-135M-Instruct"), merged)
    (home := tmp_path / "home").mkdir()
    with ollama(home) as (_, create):
        create("tuned", f"FROM {merged}", *quantizing)
    [manifest] = home.glob(".ollama/models/manifests/**/latest")
    blob = json.loads(manifest.read_text())["layers"][0]["digest"].replace(":", "-")
    stats = passed(home / ".ollama/models/blobs" / blob, adapter)
    assert stats["update_kept"] == pytest.approx(1, abs=0.03)


def unpermuted(tensors):
    name = "blk.1.attn_q.weight"
    tensors[name] = tensors[name].reshape(4, 8, 2, 64).swapaxes(1, 2).reshape(64, 64)


@pytest.mark.parametrize(
    ("change", "code", "words"),
    [
        (unpermuted, "weights-differ", "model.layers.1.self_attn.q_proj.weight"),
        (lambda own: own.pop("blk.2.ffn_up.weight"), "tensor-missing", "layers.2.mlp.up_proj"),
        (lambda own: own.pop("output.weight"), "weights-differ", "lm_head.weight"),
        (lambda own: own.update(odd=torch.ones(4)), "not-checked", "odd"),
    ],
)
def test_a_fault_of_the_converter(change, code, words, adapter, merged):
    fault = only_fault(export(merged, change), adapter)
    assert (fault.code, words in fault.message) == (code, True), fault.message


def test_norms_that_got_their_one_twice(tmp_path):
    base = save_base(tmp_path / "base", "gemma3_text")
    file = export(base, lambda own: [own[name].add_(1) for name in own if "norm" in name])
    assert "in 19 tensors" in only_fault(file, base).message


def test_settings_and_rope_that_is_stored_as_a_tensor(merged, adapter, tmp_path):
    models.settings(merged / "config.json", rms_norm_eps=0.01)
    assert only_fault(export(merged), adapter).code == "setting-differs"
    scaled = save_base(tmp_path / "scaled", rope_parameters=LLAMA3)
    assert "lacks 1 tensor: rope_freqs.weight" in only_fault(export(scaled), scaled).message


def test_an_unknown_layout_passes_only_if_the_tensors_match(merged, adapter):
    passed(export(merged, architecture="exaone"), adapter)
    assert only_fault(export(merged, unpermuted, "exaone"), adapter).code == "not-checked"


def test_a_file_in_parts(merged, adapter, tmp_path):
    export(merged, split_max_tensors=12)
    first, second, _ = sorted(tmp_path.glob("*.gguf"))
    passed(first, adapter)
    second.unlink()
    assert only_fault(first, adapter).code == "tensor-missing"


def test_a_damaged_file_gives_an_error_or_a_verdict(merged, adapter):
    file, draw = export(merged), random.Random(0)
    whole = file.read_bytes()
    for length in (3, 30, 1000, len(whole) - 100):
        file.write_bytes(whole[:length])
        with pytest.raises(tokenproof.Error) as caught:
            tokenproof.check_weights(file, adapter)
        assert caught.value.finding.code == "bad-model"
    for _ in range(20):
        damaged = bytearray(whole)
        damaged[draw.randrange(2400)] = draw.choice([0, 1, 12, 77, 255])
        file.write_bytes(damaged)
        with suppress(tokenproof.Error):
            assert str(tokenproof.check_weights(file, adapter))


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """A light adapter, which changes the weights far less than quantizing does."""
    require_program("llama-quantize")
    folder = tmp_path_factory.mktemp("wide")
    save_adapter(folder / "adapter", save_base(folder / "base", **WIDE), rate=2e-4, steps=8)
    return folder / "adapter"


KINDS = ["Q8_0", "Q6_K", "Q5_K_M", "Q4_K_M", "Q4_0", "Q4_1", "IQ4_XS", "Q3_K_M", "IQ3_S", "Q2_K"]


@pytest.mark.parametrize("kind", slow_except(KINDS, "Q8_0", "Q4_K_M", "Q3_K_M"))
def test_a_sound_file_passes(kind, wide, tmp_path):
    report = tokenproof.check_weights(quantized(export(save_merged(tmp_path, wide)), kind), wide)
    assert report.ok, str(report)
    assert abs(report.stats["update_kept"] - 1) < report.stats["update_noise"] + 0.02


@pytest.mark.parametrize(
    ("scale", "words"),
    [
        (lambda name: 0, "absent from the whole model"),
        (lambda name: 0.5, "times the update in the whole model"),
        (lambda name: ".2." not in name, "absent from model.layers.2:"),
    ],
)
def test_a_lost_update_shows_through_four_bits(scale, words, wide, tmp_path):
    file = quantized(export(save_merged(tmp_path, wide, scale=scale)), "Q4_K_M")
    fault = only_fault(file, wide)
    assert (fault.code, words in fault.message) == ("update-lost", True), fault.message


def test_rounding_shows_through_quantizing(wide, tmp_path):
    save_adapter(light := tmp_path / "light", wide.with_name("base"), rate=4e-5)
    rounded = quantized(export(save_merged(tmp_path / "a", light, torch.bfloat16)), "Q8_0")
    fault = only_fault(rounded, light)
    assert fault.message.startswith("Rounding to bfloat16")
    scaled = save_merged(tmp_path / "b", light, scale=lambda _: fault.actual)
    assert "times the update" in only_fault(quantized(export(scaled), "Q8_0"), light).message


def test_an_update_that_the_noise_hides(wide, tmp_path):
    save_adapter(faint := tmp_path / "faint", wide.with_name("base"), rate=1e-6, steps=1)
    file = quantized(export(save_merged(tmp_path / "merged", faint)), "Q4_K_M")
    fault = only_fault(file, faint)
    assert (fault.code, "hides the update" in fault.message) == ("not-checked", True)


def test_fusing_onto_a_quantized_base(wide, tmp_path):
    """The base's weights are those of a 4-bit file, to which the merged ones round back."""

    def onto_the_grid(tensors):
        for name in filter(lambda name: "proj" in name, tensors):
            packed = gguf.quantize(tensors[name].float().numpy(), gguf.GGMLQuantizationType.Q4_0)
            tensors[name] = torch.from_numpy(
                gguf.dequantize(packed, gguf.GGMLQuantizationType.Q4_0)
            )

    base = shutil.copytree(wide.with_name("base"), tmp_path / "base")
    models.rewrite(base / "model.safetensors", onto_the_grid)
    file = quantized(export(save_merged(tmp_path / "fused", wide, base=models.load(base))), "Q4_0")
    fault = only_fault(file, wide, base=base)
    assert (fault.code, "quantized base" in fault.hint) == ("update-lost", True), str(fault)


def test_one_damaged_row_of_a_quantized_file(wide, tmp_path):
    file = export(save_merged(tmp_path, wide), lambda own: own["token_embd.weight"][9].zero_())
    assert "row 9 of model.embed_tokens" in only_fault(quantized(file, "Q4_K_M"), wide).message


@pytest.mark.slow
def test_the_guide(hub, tmp_path, monkeypatch):
    def shell(line):
        subprocess.run(line.replace("python", sys.executable), shell=True, check=True)

    require_program("llama-quantize")
    hub("HuggingFaceTB/SmolLM2-135M-Instruct")
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    for command, shown, printed in steps_of(ROOT / "docs/guides/weights.md", shell):
        assert matches(shown, printed), f"{command}\n{printed}"
