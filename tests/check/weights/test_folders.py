"""Merges and saves, sound and faulty, as folders."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

import tokenproof
from tests.check.weights import models
from tests.check.weights.models import (
    EXPERTS,
    only_fault,
    passed,
    rewrite,
    save_adapter,
    save_base,
    save_merged,
)
from tests.helpers import Runs, command

UP = "model.layers.1.mlp.up_proj.weight"


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_a_sound_merge_passes(dtype, base, adapter, tmp_path):
    merged = save_merged(tmp_path, adapter, dtype)
    stats = passed(merged, adapter)
    assert len(stats["tensors"]) == 30
    exact = models.load(save_merged(tmp_path / "exact", adapter))
    vectors = [
        torch.nn.utils.parameters_to_vector(each.parameters()).double().detach()
        for each in (models.load(base), exact, models.load(merged))
    ]
    update, kept = (each - vectors[0] for each in vectors[1:])
    assert stats["update_kept"] == pytest.approx(float(kept @ update / (update @ update)), 1e-4)


def test_rounding_is_told_from_a_wrong_merge_and_its_hint_works(base, tmp_path):
    save_adapter(light := tmp_path / "light", base, rate=2e-5)
    fault = only_fault(save_merged(tmp_path / "rounded", light, torch.bfloat16), light)
    assert fault.code == "update-lost"
    assert fault.message.startswith("Rounding to bfloat16")
    assert "dtype=torch.float32" in fault.hint
    passed(save_merged(tmp_path / "kept", light), light)
    alike = save_merged(tmp_path / "scaled", light, scale=lambda _: fault.actual)
    assert "times the update" in only_fault(alike, light).message
    assert "absent" in only_fault(base, light).message


@pytest.mark.parametrize(
    ("scale", "words"),
    [
        (lambda name: 0, "absent from the whole model"),
        (lambda name: 0.5, "0.50 times the update in the whole model"),
        (lambda name: 2, "2.00 times the update in the whole model"),
        (lambda name: ".1." not in name, "absent from model.layers.1:"),
        (lambda name: ".0." in name, "absent from model.layers.1, model.layers.2:"),
        (lambda name: "k_proj" not in name, "absent from model.layers.*.self_attn.k_proj:"),
        (lambda name: "2.mlp.up" not in name, "absent from model.layers.2.mlp.up_proj.weight:"),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_lost_update_is_placed(scale, words, dtype, adapter, tmp_path):
    fault = only_fault(save_merged(tmp_path, adapter, dtype, scale), adapter)
    assert fault.code == "update-lost"
    assert words in fault.message


def test_a_scale_that_is_nearly_right_is_still_found(adapter, tmp_path):
    assert only_fault(save_merged(tmp_path, adapter, scale=lambda _: 0.97), adapter)


def test_an_ignored_rslora(base, tmp_path):
    save_adapter(adapter := tmp_path / "adapter", base, use_rslora=True, r=16)
    plain = shutil.copytree(adapter, tmp_path / "plain")
    models.settings(plain / "adapter_config.json", use_rslora=False)
    fault = only_fault(save_merged(tmp_path / "merged", plain), adapter)
    assert (fault.actual, "use_rslora" in fault.hint) == (0.25, True)


def test_trained_embeddings_that_were_left_out(base, tmp_path):
    save_adapter(adapter := tmp_path / "adapter", base, modules_to_save=["embed_tokens", "lm_head"])
    merged, old = save_merged(tmp_path / "merged", adapter), load_file(base / "model.safetensors")
    names = ["lm_head.weight", "model.embed_tokens.weight"]
    rewrite(merged / "model.safetensors", lambda own: own.update({n: old[n] for n in names}))
    assert "absent from lm_head, model.embed_tokens:" in only_fault(merged, adapter).message


def test_experts(tmp_path):
    base, adapter = save_base(tmp_path / "base", "qwen3_moe", **EXPERTS), tmp_path / "adapter"
    stacks = ["gate_up_proj", "down_proj"]
    save_adapter(adapter, base, target_modules=["q_proj"], target_parameters=stacks)
    skipped = save_merged(tmp_path / "skipped", adapter, scale=lambda name: "experts" not in name)
    assert "absent from model.layers.*.mlp.experts.down_proj, " in str(only_fault(skipped, adapter))
    merged = save_merged(tmp_path / "merged", adapter)
    models.load(merged).save_pretrained(tmp_path / "fused", save_original_format=False)
    passed(tmp_path / "fused", adapter)
    for part in ("up_proj", "down_proj"):
        name = f"model.layers.1.mlp.experts.3.{part}.weight"
        rewrite(merged / "model.safetensors", lambda own, name=name: own.pop(name))
        assert only_fault(merged, adapter).code == "tensor-missing"


def test_another_adapter_differs(base, sound_merge, tmp_path):
    save_adapter(tmp_path, base, steps=8)
    report = tokenproof.check_weights(sound_merge, tmp_path)
    assert [fault.code for fault in report.findings] == ["update-lost", "weights-differ"]


def test_a_result_that_needs_its_adapter(base, adapter, merged, tmp_path):
    assert "needs its base" in only_fault(adapter, adapter).message
    save_adapter(tmp_path / "again", base).get_base_model().save_pretrained(tmp_path / "wrapped")
    assert only_fault(tmp_path / "wrapped", adapter).code == "update-lost"
    shutil.copytree(adapter, merged, dirs_exist_ok=True)
    assert "adds that adapter on top" in only_fault(merged, adapter).message


def test_a_full_fine_tuning(base, tmp_path):
    tuned = models.train(models.load(base), 1e-3)
    tuned.save_pretrained(original := tmp_path / "tuned")
    tuned.to(torch.bfloat16).save_pretrained(tmp_path / "saved")
    assert passed(tmp_path / "saved", original, base=base)["update_kept"] > 0.95
    assert passed(tmp_path / "saved", original)["update_kept"] is None
    assert only_fault(base, original, base=base).code == "update-lost"
    assert only_fault(base, original).code == "weights-differ"
    assert "no update to keep" in only_fault(base, base, base=base).message


@pytest.mark.parametrize(
    ("change", "code", "words"),
    [
        (lambda own: own.pop(UP), "tensor-missing", UP),
        (lambda own: own.pop("lm_head.weight"), "tensor-missing", "lm_head"),
        (lambda own: own["model.norm.weight"].add_(1), "weights-differ", "model.norm.weight"),
        (lambda own: own[UP][5, 5].fill_(torch.nan), "weights-differ", "NaN"),
        (lambda own: own["lm_head.weight"][77, 0].add_(0.01), "weights-differ", "lm_head"),
        (lambda own: own.update({UP: own[UP].T.contiguous()}), "weights-differ", "another shape"),
        (lambda own: own.update({UP: own[UP].to(torch.float8_e4m3fn)}), "not-checked", "F8_E4M3"),
        (lambda own: own.update({UP[:-6] + "qweight": own.pop(UP)}), "not-checked", "qweight"),
    ],
)
def test_a_damaged_tensor(change, code, words, adapter, merged):
    rewrite(merged / "model.safetensors", change)
    fault = only_fault(merged, adapter)
    assert (fault.code, words in fault.message) == (code, True), fault.message


def test_shards(adapter, sound_merge, tmp_path):
    models.load(sound_merge).save_pretrained(tmp_path, max_shard_size="150KB")
    passed(tmp_path, adapter)
    (lost := sorted(tmp_path.glob("model-*"))[1]).unlink()
    fault = only_fault(tmp_path, adapter)
    assert (fault.code, lost.name in fault.message) == ("tensor-missing", True)
    with pytest.raises(tokenproof.Error, match=lost.name):
        tokenproof.check_weights(sound_merge, tmp_path)
    index = tmp_path / "model.safetensors.index.json"
    kept = {k: v for k, v in models.settings(index)["weight_map"].items() if v != lost.name}
    models.settings(index, weight_map=kept)
    assert only_fault(tmp_path, adapter).code == "tensor-missing"


def test_tied_weights(tmp_path):
    def add_head(own, change=0):
        own["lm_head.weight"] = own["model.embed_tokens.weight"] + change

    base = save_base(tmp_path / "base", tie_word_embeddings=True)
    copy = shutil.copytree(base, tmp_path / "copy")
    models.settings(copy / "config.json", tie_word_embeddings=False)
    assert only_fault(copy, base).code == "tensor-missing"
    rewrite(copy / "model.safetensors", add_head)
    passed(copy, base)
    passed(base, copy)
    rewrite(copy / "model.safetensors", lambda own: add_head(own, 1))
    tied = shutil.copytree(copy, tmp_path / "tied")
    models.settings(tied / "config.json", tie_word_embeddings=True)
    assert only_fault(tied, copy).code == "setting-differs"


def test_padded_embeddings(sound_merge, adapter, tmp_path):
    padded = models.load(sound_merge)
    padded.resize_token_embeddings(320)
    padded.save_pretrained(tmp_path)
    passed(tmp_path, adapter)


def test_settings(adapter, merged):
    config = json.loads((merged / "config.json").read_text())
    older = config.pop("rope_parameters") | config | {"use_cache": False}
    (merged / "config.json").write_text(json.dumps(older))
    assert "rope_parameters.rope_theta" in passed(merged, adapter)["settings"]
    models.settings(merged / "config.json", rope_theta=5e5)
    fault = only_fault(merged, adapter)
    assert (fault.code, fault.expected, fault.actual) == ("setting-differs", 10_000, 5e5)


def test_a_model_with_code_of_its_own_is_matched_by_name(base, adapter, merged, tmp_path):
    base = shutil.copytree(base, tmp_path / "base")
    for folder in (base, merged):
        own = {"model_type": "mine", "auto_map": {"AutoConfig": "mine.Config"}}
        models.settings(folder / "config.json", **own)
        (folder / "mine.py").write_text("raise SystemExit")
    assert passed(merged, adapter, base=base)["update_kept"] == pytest.approx(1, abs=1e-3)
    assert only_fault(base, adapter, base=base).code == "update-lost"


def test_a_pickle_is_read_but_never_run(adapter, merged, tmp_path):
    tensors = load_file(merged / "model.safetensors")
    torch.save(tensors, merged / "pytorch_model.bin")
    (merged / "model.safetensors").unlink()
    passed(merged, adapter)
    torch.save({"x": Runs(exec, (f"open('{tmp_path}/ran', 'w')",))}, merged / "pytorch_model.bin")
    with pytest.raises(tokenproof.Error, match="never run"):
        tokenproof.check_weights(merged, adapter)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("keep", [0, 5, 200, -1])
@pytest.mark.parametrize("name", ["model.safetensors", "config.json"])
def test_a_cut_file(name, keep, adapter, merged):
    (merged / name).write_bytes((merged / name).read_bytes().rstrip(b"\n")[:keep])
    with pytest.raises(tokenproof.Error) as caught:
        tokenproof.check_weights(merged, adapter)
    assert (caught.value.finding.code, caught.value.finding.where.file) == (
        "bad-model",
        str(merged / name),
    )


@pytest.mark.slow
def test_the_command(base, adapter):
    result = command("check", "weights", base, "--against", adapter, "--json")
    assert (result.returncode, json.loads(result.stdout)["stats"]["update_kept"]) == (1, 0)
