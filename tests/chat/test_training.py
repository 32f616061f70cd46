"""Real trainers and a real model, on what `prepare chat` stores."""

import subprocess
import sys

import pyarrow as pa
import pytest
import torch
from pyarrow import parquet
from transformers import AutoTokenizer

import tokenproof
from tests.chat import survey
from tests.chat.conversations import CASES, many, stored
from tests.helpers import ROOT, codes
from tests.loading.trainer_run import tiny_llama


@torch.no_grad()
def total_loss(folder, use_positions=True):
    model, total = tiny_llama(), 0.0
    for batch in tokenproof.load(folder, 400, 4, epochs=1).torch_dataset():
        positions = batch.position_ids if use_positions else None
        logits = model(batch.x, position_ids=positions, use_cache=False).logits
        losses = torch.nn.functional.cross_entropy(
            logits.transpose(1, 2), batch.y, reduction="none"
        )
        total += losses.double().sum().item()
    return total


def test_the_loss_over_packed_rows_is_that_over_their_sequences(model, tmp_path, out):
    tokenproof.prepare_chat(many(20), out, model)
    tokenproof.prepare_chat(many(20), tmp_path / "packed", model, pack=True, max_length=400)
    llama, expected = tiny_llama(), 0.0
    for ids, mask in stored(out):
        labels = torch.tensor([ids]).masked_fill(torch.tensor([mask]) == 0, -100)
        expected += llama(torch.tensor([ids]), labels=labels).loss.item() * sum(mask)
    assert total_loss(out) == pytest.approx(expected, rel=1e-5)
    assert total_loss(tmp_path / "packed") == pytest.approx(expected, rel=1e-5)
    assert total_loss(tmp_path / "packed", use_positions=False) != pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(
    "packing", [{}, {"pack": True, "max_length": 400}], ids=["plain", "packed"]
)
def test_trl_trains_on_our_labels(packing, model, tmp_path, out):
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
