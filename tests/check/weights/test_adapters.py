"""Our reading of an adapter, with PEFT as the judge."""

import shutil

import peft
import pytest
import torch
import transformers

import tokenproof
from tests.check.model import tiny
from tests.check.weights import models
from tests.check.weights.models import EXPERTS, only_fault, passed, save_adapter, save_base
from tests.helpers import codes, slow_except, write
from tests.prepare.chat.conversations import many, model_folder
from tokenproof.check.model.original import open_original

TIED = {"tie_word_embeddings": True}
STACKS = {"target_modules": ["q_proj"], "target_parameters": ["gate_up_proj", "down_proj"]}
# The base's settings, and the adapter's.
ADAPTERS = {
    "LoRA": ({}, {}),
    "rsLoRA": ({}, {"use_rslora": True}),
    "DoRA": ({}, {"use_dora": True}),
    "patterns": (
        {},
        {"rank_pattern": {"q_proj": 2, "^model.layers.1.mlp.up_proj": 8}, "use_rslora": True}
        | {"alpha_pattern": {r"layers\.0\..*": 3, "v_proj": 20}},
    ),
    "saved modules": ({}, {"modules_to_save": ["embed_tokens", "lm_head", "norm"]}),
    "a saved head that was tied": (TIED, {"modules_to_save": ["lm_head"]}),
    "saved and still tied": (
        TIED,
        {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    ),
    "embeddings": ({}, {"target_modules": ["embed_tokens", "lm_head"]}),
    "DoRA on embeddings": ({}, {"target_modules": ["embed_tokens"], "use_dora": True}),
    "tied embeddings": (TIED, {"target_modules": ["embed_tokens", "q_proj"]}),
    "a tied head": (TIED, {"target_modules": ["lm_head"]}),
    "both, still tied": (TIED, {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
    "some tokens": ({}, {"trainable_token_indices": [3, 7, 200]}),
    "some tied tokens": (TIED, {"trainable_token_indices": {"embed_tokens": [3, 7]}}),
    "biases": ({"kind": "qwen2"}, {"bias": "all"}),
    "a bias of its own": ({"kind": "qwen2"}, {"lora_bias": True, "target_modules": ["q_proj"]}),
    "GPT-2": ({"kind": "gpt2"}, {}),
    "DoRA on GPT-2": ({"kind": "gpt2"}, {"use_dora": True}),
    "experts": ({"kind": "qwen3_moe"} | EXPERTS, STACKS),
    "renamed experts": ({"kind": "mixtral"}, STACKS),
    "transposed experts": ({"kind": "gpt_oss", "num_local_experts": 4}, STACKS),
}


def assert_same_logits(tuned, adapter):
    ids = torch.arange(tuned.get_input_embeddings().weight.shape[0]).reshape(2, -1)
    ours = open_original(adapter, None, False).module.eval()
    with torch.no_grad():
        expected = tuned.eval()(input_ids=ids).logits
        torch.testing.assert_close(ours(input_ids=ids).logits, expected, atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize(
    "name", slow_except(ADAPTERS, "patterns", "DoRA", "saved modules", "a tied head", "experts")
)
def test_our_reference_is_the_model_that_peft_runs(name, tmp_path):
    sizes, options = ADAPTERS[name]
    adapter = tmp_path / "adapter"
    tuned = save_adapter(adapter, save_base(tmp_path / "base", **sizes), **options)
    assert_same_logits(tuned, adapter)
    # PEFT's own merge is wrong for these: it changes the tied tensor too, or changes it twice.
    if name not in ("a tied head", "tied embeddings", "both, still tied"):
        merged = models.save_merged(tmp_path / "merged", adapter)
        assert passed(merged, adapter)["update_kept"] == pytest.approx(1, abs=1e-3)


def test_merging_into_a_tied_head_changes_the_embeddings(tmp_path):
    base, adapter = save_base(tmp_path / "base", **TIED), tmp_path / "adapter"
    save_adapter(adapter, base, target_modules=["lm_head"])
    fault = only_fault(models.save_merged(tmp_path / "merged", adapter), adapter)
    assert (fault.code, fault.where.module) == ("weights-differ", "model.embed_tokens.weight")
    assert "untie" in fault.hint
    untied = models.load(base)
    untied.lm_head.weight = torch.nn.Parameter(untied.lm_head.weight.clone())
    untied.config.tie_word_embeddings = False
    passed(models.save_merged(tmp_path / "untied", adapter, base=untied), adapter)


@pytest.mark.parametrize("sizes", [{}, TIED])
def test_added_tokens(sizes, tmp_path):
    def resized():
        model = models.load(base)
        model.resize_token_embeddings(260)
        return model

    base, adapter = save_base(tmp_path / "base", **sizes), tmp_path / "adapter"
    assert_same_logits(save_adapter(adapter, resized()), adapter)
    merged = models.save_merged(tmp_path / "merged", adapter, base=resized())
    assert passed(merged, adapter)["update_kept"] == pytest.approx(1, abs=1e-3)
    cut = models.load(merged)
    cut.resize_token_embeddings(256)
    cut.save_pretrained(tmp_path / "cut")
    fault = only_fault(tmp_path / "cut", adapter)
    assert (fault.code, fault.expected, fault.actual) == ("weights-differ", [260, 64], [256, 64])


def test_a_new_head(base, tmp_path):
    head, adapter = transformers.AutoModelForSequenceClassification, tmp_path / "adapter"
    tuned = save_adapter(adapter, models.load(base, head=head), task_type="SEQ_CLS")
    tuned.merge_and_unload().save_pretrained(tmp_path / "merged")
    names = [each["name"] for each in passed(tmp_path / "merged", adapter)["tensors"]]
    assert "score.weight" in names


def test_an_adapter_with_a_name_for_each_expert(tmp_path):
    """As transformers 4 has them."""

    def add_one(tensors):
        tensors[f"base_model.model.{name}.lora_A.weight"] = a
        tensors[f"base_model.model.{name}.lora_B.weight"] = b

    base, adapter = save_base(tmp_path / "base", "qwen3_moe", **EXPERTS), tmp_path / "adapter"
    save_adapter(adapter, base, target_modules=["q_proj"])
    merged = models.save_merged(tmp_path / "merged", adapter)
    name, a, b = "model.layers.1.mlp.experts.2.up_proj", torch.randn(4, 64), torch.randn(32, 4)
    models.rewrite(adapter / "adapter_model.safetensors", add_one)
    assert only_fault(merged, adapter).code == "update-lost"
    models.rewrite(merged / "model.safetensors", lambda own: own[f"{name}.weight"].add_(2 * b @ a))
    passed(merged, adapter)


def renamed(old, new):
    def change(tensors):
        for name in list(tensors):
            tensors[name.replace(old, new)] = tensors.pop(name)

    return change


def emptied(tensors):
    tensors.update({name: torch.zeros(0) for name in tensors})


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda own: [own[name].zero_() for name in own if "lora_B" in name], "changes nothing"),
        (renamed(".layers.", ".language_model.layers."), "21 parts"),
        (renamed(".layers.2.", ".layers.7."), "7 parts"),
        (renamed("lora_A.", "lora_A.default."), "No module"),
        (emptied, "21 parts"),
    ],
)
def test_an_adapter_that_a_loader_would_pass_over(change, cause, base, adapter, tmp_path):
    adapter = shutil.copytree(adapter, tmp_path / "adapter")
    models.rewrite(adapter / "adapter_model.safetensors", change)
    fault = models.faults(tokenproof.check_weights(base, adapter))[0]
    assert (fault.code, fault.where.file) == ("update-lost", str(adapter))
    assert cause in fault.message
    with pytest.raises(tokenproof.Error, match=cause):
        open_original(adapter, None, False)


@pytest.mark.parametrize(
    ("change", "code"),
    [
        ({"peft_type": "IA3"}, "unsupported-adapter"),
        ({"init_lora_weights": "pissa"}, "unsupported-adapter"),
        ({"r": 0}, "bad-model"),
        ({"rank_pattern": {"(": 2}}, "bad-model"),
        ({"base_model_name_or_path": "/gone/base"}, "model-missing"),
        ({"base_model_name_or_path": "adapter"}, "model-missing"),
    ],
)
def test_an_adapter_that_cannot_be_read(change, code, adapter, sound_merge, tmp_path):
    adapter = shutil.copytree(adapter, tmp_path / "adapter")
    models.settings(adapter / "adapter_config.json", **change)
    with pytest.raises(tokenproof.Error) as caught:
        tokenproof.check_weights(sound_merge, adapter)
    assert caught.value.finding.code == code


def test_a_base_that_has_moved(base, adapter, sound_merge, tmp_path):
    adapter = shutil.copytree(adapter, tmp_path / "run" / "checkpoint-4")
    shutil.copy(base / "config.json", adapter)  # As axolotl does.
    models.settings(adapter / "adapter_config.json", base_model_name_or_path="models/base")
    passed(sound_merge, adapter, base=base)
    shutil.copytree(base, tmp_path / "models" / "base")
    passed(sound_merge, adapter)


def test_a_quantized_base_is_named(base, adapter, sound_merge, tmp_path):
    name = "model.layers.0.mlp.up_proj.weight"
    packed = {name: torch.zeros(96 * 32, 1, dtype=torch.uint8), f"{name}.absmax": torch.ones(96)}
    quantized = shutil.copytree(base, tmp_path / "base")
    models.rewrite(quantized / "model.safetensors", lambda own: own.update(packed))
    fault = only_fault(sound_merge, adapter, base=quantized)
    assert (fault.code, fault.hint) == ("not-checked", "Name the same model in 16 bits as `base`.")
    passed(sound_merge, adapter, base=base)


def test_verify_takes_what_an_adapter_lacks_from_its_base(tmp_path):
    base, data = model_folder(tmp_path / "base"), tmp_path / "data"
    write(base / "config.json", "{}")
    tokenproof.prepare_chat(many(8), data, base)
    adapter = tmp_path / "adapter"
    write(adapter / "adapter_config.json", '{"base_model_name_or_path": "base"}')
    assert tokenproof.verify(data, tokenizer=adapter).ok
    shutil.copytree(base, adapter, dirs_exist_ok=True)
    for name in ("config.json", "generation_config.json"):
        (adapter / name).unlink(missing_ok=True)
    write(base / "generation_config.json", '{"eos_token_id": 5}')
    assert "stop-differs" in codes(tokenproof.verify(data, tokenizer=adapter))


@pytest.mark.slow
def test_check_model_takes_an_adapter(tmp_path):
    tiny.bert().save_pretrained(base := tmp_path / "base")
    config = peft.LoraConfig(target_modules=["query", "value"], init_lora_weights=False)
    tuned = peft.get_peft_model(transformers.AutoModel.from_pretrained(base), config)
    tuned.save_pretrained(adapter := tmp_path / "adapter")
    graph = tiny.export_bert(tmp_path / "merged.onnx", tuned.merge_and_unload().eval())
    assert tokenproof.check_model(adapter, graph).ok
    unmerged = tiny.export_bert(tmp_path / "base.onnx", tiny.bert())
    assert "outputs-differ" in codes(tokenproof.check_model(adapter, unmerged))
