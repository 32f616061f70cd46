"""Real trainers and a real model, on what `prepare chat` stores."""

import subprocess
import sys

import pyarrow as pa
import pytest
import torch
from pyarrow import parquet
from transformers import (
    AutoConfig,
    AutoTokenizer,
    Trainer,
    TrainingArguments,
    default_data_collator,
)
from transformers import modeling_flash_attention_utils as flash

import tokenproof
from tests.helpers import ROOT, codes
from tests.loader.trainer_run import tiny_llama
from tests.prepare.chat import survey
from tests.prepare.chat.conversations import CASES, many, model_folder, refused, stored

PACKED = {"pack": True, "max_length": 400}
QUIET = {"use_cpu": True, "report_to": [], "save_strategy": "no", "disable_tqdm": True}


@pytest.fixture(scope="module")
def expected_loss(model, tmp_path_factory):
    """The mean over all trained tokens, with each conversation in a call of its own."""
    tokenproof.prepare_chat(many(20), out := tmp_path_factory.mktemp("unpacked"), model)
    llama, total, trained = tiny_llama(), 0.0, 0
    for ids, mask in stored(out):
        labels = torch.tensor([ids]).masked_fill(torch.tensor([mask]) == 0, -100)
        total += llama(torch.tensor([ids]), labels=labels).loss.item() * sum(mask)
        trained += sum(mask)
    return pytest.approx(total / trained, rel=1e-5)


@pytest.mark.parametrize("packing", [{}, PACKED], ids=["plain", "packed"])
def test_the_loss_in_a_plain_loop(packing, expected_loss, model, out):
    longest = tokenproof.prepare_chat(many(20), out, model, **packing).stats["longest_row"]
    # The last target of the longest row has no place in x.
    [batch] = tokenproof.load(out, longest - 1, 20, epochs=1)
    inputs = batch.model_inputs()
    assert tiny_llama()(**inputs).loss.item() == expected_loss
    if packing:
        assert tiny_llama()(**inputs | {"use_cache": True}).loss.item() != expected_loss
        assert inputs["seq_idx"].max(dim=1).values.add(1).sum() == len(inputs["cu_seq_lens_q"]) - 1


def trainer_loss(folder, **more):
    rows = tokenproof.load(folder, 400, epochs=1).trainer_dataset()
    arguments = TrainingArguments(
        folder / "run", per_device_train_batch_size=20, max_steps=1, **QUIET
    )
    return Trainer(tiny_llama(), arguments, train_dataset=rows, **more).train().training_loss


def test_the_loss_in_trainer(expected_loss, model, tmp_path, out):
    tokenproof.prepare_chat(many(20), tmp_path / "plain", model)
    tokenproof.prepare_chat(many(20), out, model, **PACKED)
    with_tokenizer = {"processing_class": AutoTokenizer.from_pretrained(model)}
    assert trainer_loss(tmp_path / "plain", **with_tokenizer) == expected_loss
    assert trainer_loss(out) == expected_loss
    with pytest.raises(
        tokenproof.Error, match=r"data_collator=transformers\.default_data_collator"
    ):
        trainer_loss(out, **with_tokenizer)
    assert trainer_loss(out, data_collator=default_data_collator, **with_tokenizer) == expected_loss


def test_flash_attention_gets_a_batch_in_which_it_sees_the_packing(
    expected_loss, model, out, monkeypatch
):
    tokenproof.prepare_chat(many(20), out, model, **PACKED)
    monkeypatch.setattr(flash, "_loaded_implementation", "flash_attention_2")
    rows = tokenproof.load(out, 400, epochs=1).trainer_dataset()
    positions = default_data_collator(rows.__getitems__([0, 1, 2]))["position_ids"]
    assert flash._is_packed_sequence(positions, len(positions))
    assert trainer_loss(out) == expected_loss


@pytest.mark.parametrize("packing", [{}, PACKED], ids=["plain", "packed"])
def test_the_loss_in_trl(packing, expected_loss, model, tmp_path, out):
    pytest.importorskip("trl")
    from datasets import Dataset
    from trl import SFTConfig, SFTTrainer

    tokenproof.prepare_chat(many(20), out, model, layout="parquet", **packing)
    trainer = SFTTrainer(
        tiny_llama(),
        SFTConfig(tmp_path, per_device_train_batch_size=20, max_steps=1, bf16=False, **QUIET),
        train_dataset=Dataset.from_parquet(str(out / "train.parquet"), cache_dir=str(tmp_path)),
        processing_class=AutoTokenizer.from_pretrained(model),
    )
    assert trainer.train().training_loss == expected_loss


@pytest.mark.parametrize(
    "kind", ["bloom", "mpt", "lfm2", "qwen3_next", "qwen3_5", "jamba", "mamba2", "recurrent_gemma"]
)
def test_packing_is_refused_for_a_model_that_would_not_keep_rows_apart(kind, tmp_path, out):
    AutoConfig.for_model(kind).save_pretrained(model := model_folder(tmp_path / "model"))
    assert refused(many(2), out, model, **PACKED).code == "model-cannot-pack"
    assert tokenproof.prepare_chat(many(2), out, model).ok


@pytest.mark.parametrize("kind", ["llama", "gemma3", "qwen3_moe", "gpt_oss", "llama4", "falcon"])
def test_packing_is_allowed_for_attention(kind, tmp_path, out):
    AutoConfig.for_model(kind).save_pretrained(model := model_folder(tmp_path / "model"))
    assert tokenproof.prepare_chat(many(2), out, model, **PACKED).ok


@pytest.mark.parametrize(
    "packing", [{}, {"pack": True, "max_length": 400}], ids=["plain", "packed"]
)
def test_trl_trains_on_our_labels(packing, model, tmp_path, out):
    pytest.importorskip("trl")
    from datasets import Dataset
    from trl import SFTConfig, SFTTrainer

    tokenproof.prepare_chat(many(8), out, model, layout="parquet", **packing)
    llama, seen = tiny_llama(), []
    settings = {"use_cpu": True, "bf16": False, "report_to": [], "save_strategy": "no"}
    trainer = SFTTrainer(
        llama,
        SFTConfig(tmp_path / "run", num_train_epochs=1, per_device_train_batch_size=1, **settings),
        train_dataset=Dataset.from_parquet(str(out / "train.parquet"), cache_dir=str(tmp_path)),
        processing_class=AutoTokenizer.from_pretrained(model),
    )
    llama.register_forward_pre_hook(lambda _, __, given: seen.append(given), with_kwargs=True)
    assert trainer.train().training_loss > 0
    rows = parquet.read_table(out / "train.parquet").to_pylist()
    reached = [(given["input_ids"][0].tolist(), given["labels"][0].tolist()) for given in seen]
    assert sorted(reached) == sorted((row["input_ids"], row["labels"]) for row in rows)
    if packing:
        assert sum(int((given["position_ids"] == 0).sum()) for given in seen) == 8


@pytest.mark.parametrize("name", ["llama3_1", "qwen3", "gemma3", "mistral", "phi3"])
def test_what_trl_makes_passes_verify(name, modern, tmp_path):
    tokenizer, _ = survey.model_for(modern / "templates" / f"{name}.jinja", tmp_path / "model")
    twin = (modern / "templates" / f"{name}_training.jinja").read_text()
    options = {"chat_template": twin, "return_assistant_tokens_mask": True}
    records = [CASES["several"], *many(6)]
    rows = [dict(tokenizer.apply_chat_template(each["messages"], **options)) for each in records]
    parquet.write_table(pa.Table.from_pylist(rows), tmp_path / "trl.parquet")
    report = tokenproof.verify(tmp_path / "trl.parquet", tokenizer=tmp_path / "model")
    assert (codes(report), report.stats["replies"]) == ([], 15)


@pytest.mark.slow
def test_the_example_fine_tunes_a_model_that_then_stops(hub, tmp_path):
    hub("HuggingFaceTB/SmolLM2-135M-Instruct")
    words = [sys.executable, ROOT / "examples" / "fine_tune.py", "--out", tmp_path]
    assert "The reply stopped by itself" in subprocess.check_output(words, text=True)
