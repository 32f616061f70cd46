"""Trainers that do what is meant, and objectives that the reference cannot follow."""

import datasets
import peft
import pytest
import torch
import transformers

import tokenproof
from tests.check.trainer import setups
from tests.check.trainer.setups import (
    changed,
    flattening,
    model,
    own_loss,
    padding,
    rows,
    sft,
    summed,
    token_losses,
    trainer,
    with_lora,
)
from tests.helpers import prose, slow_except
from tests.prepare.chat.conversations import many
from tokenproof.testing import assert_sound_trainer

EXPERTS = {"num_local_experts": 4, "output_router_logits": True, "router_aux_loss_coef": 0.5}


def from_our_loader(prepare, records, loading, **options):
    folder, own = setups.new_folder(), setups.tokenizer()
    prepare(records, folder / "data", own.name_or_path, workers=1, **options)
    data = tokenproof.load(folder / "data", 250, 2, **loading).trainer_dataset()
    return trainer(data=data, collator=transformers.default_data_collator)


def texts():
    return [{"text": text} for text in prose(1, 60, words=20)]


def block_mask(batch):
    numbers = (batch["position_ids"] == 0).cumsum(1)
    return {"attention_mask": (numbers[:, :, None] == numbers[:, None]).tril()[:, None]}


class WithoutPadding(transformers.Trainer):
    """It runs the rows of a batch one by one."""

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        loss = 0
        for ids, labels in zip(inputs["input_ids"], inputs["labels"], strict=True):
            loss += token_losses(model(input_ids=ids[None]).logits, labels[None]).sum()
        return loss / num_items_in_batch


SOUND = {
    "padded on the right": trainer,
    "padded on the left": lambda: trainer(collator=padding("left")),
    "flattened": lambda: trainer(collator=flattening(return_flash_attn_kwargs=True)),
    "packed with a 4D mask": lambda: trainer(collator=changed(flattening(), block_mask)),
    "whole conversations": lambda: trainer(data=setups.whole_rows()),
    "an Arrow dataset": lambda: trainer(data=datasets.Dataset.from_list(rows())),
    "a stream": lambda: trainer(data=datasets.Dataset.from_list(rows()).to_iterable_dataset()),
    "a short last step": lambda: trainer(data=rows(14)),
    "LoRA with checkpointing": lambda: trainer(with_lora(model()), gradient_checkpointing=True),
    "bfloat16": lambda: trainer(model(dtype=torch.bfloat16)),
    "mixed precision": lambda: trainer(with_lora(model()), collator=flattening(), bf16=True),
    "label smoothing": lambda: trainer(label_smoothing_factor=0.1),
    "NEFTune": lambda: trainer(neftune_noise_alpha=5.0),
    "dropout": lambda: trainer(model("gpt2")),
    "attention dropout": lambda: trainer(model(attention_dropout=0.2)),
    "experts": lambda: trainer(model("mixtral", **EXPERTS)),
    "capped logits": lambda: trainer(model("gemma2", head_dim=16, final_logit_softcapping=2.0)),
    "recurrent layers": lambda: trainer(model("mamba")),
    "compiled": lambda: trainer(torch_compile=True, torch_compile_backend="eager"),
    "an own loss": lambda: trainer(kind=own_loss(summed)),
    "an own loss, row by row": lambda: trainer(kind=WithoutPadding),
    "labels that only the collator shifts": lambda: trainer(
        collator=changed(padding(), setups.next_ids),
        kind=own_loss(lambda logits, b, n: token_losses(logits, b["labels"], 0).sum() / n),
    ),
    "SFTTrainer": sft,
    "SFTTrainer, packing": lambda: sft(packing=True, max_length=300, assistant_only_loss=True),
    "SFTTrainer, padding-free": lambda: sft(padding_free=True, max_length=None),
    "SFTTrainer, completions": lambda: sft(data=setups.completions()),
    "SFTTrainer, prompts too": lambda: sft(data=setups.completions(), completion_only_loss=False),
    "SFTTrainer, LoRA in bfloat16": lambda: sft(peft_config=peft.LoraConfig(), bf16=True),
    "SFTTrainer, experts": lambda: sft(model("mixtral", **EXPERTS)),
    "SFTTrainer, plain text": lambda: sft(data=texts()),
    "SFTTrainer, wrapped text": lambda: sft(
        data=texts(), packing=True, packing_strategy="wrapped", max_length=100
    ),
    "our text": lambda: from_our_loader(tokenproof.prepare_tokens, texts(), {}),
    "our text, documents apart": lambda: from_our_loader(
        tokenproof.prepare_tokens, texts(), {"boundaries": True}
    ),
    "our packed chats": lambda: from_our_loader(
        tokenproof.prepare_chat, many(40), {}, pack=True, max_length=250
    ),
}


@pytest.mark.parametrize(
    "name",
    slow_except(
        SOUND,
        "padded on the left",
        "a short last step",
        "LoRA with checkpointing",
        "bfloat16",
        "SFTTrainer",
        "SFTTrainer, packing",
        "our packed chats",
    ),
)
def test_a_sound_trainer_passes_whole(name):
    report = assert_sound_trainer(SOUND[name]())
    assert report.stats["compared"] == ["batches", "attention", "loss"], str(report)
    assert str(report).startswith("OK: no fault found.")
    assert [each for each in report.findings if each.severity != "note"] == []
    assert report.stats["error"] < (1e-5 if report.stats["precision"] == "float32" else 0.05)


def smoothed(logits, batch, count):
    return token_losses(logits, batch["labels"], label_smoothing=0.1).sum() / count


def weighted_rows():
    collator = changed(padding(), lambda _: {"weights": torch.tensor([[1.0], [3.0]])})
    kind = own_loss(lambda x, b, n: (token_losses(x, b["labels"]) * b["weights"]).sum() / n)
    return trainer(collator=collator, kind=kind)


def noisy():
    net = model()
    net.model.layers[0].mlp.register_forward_hook(lambda _, __, x: x + torch.randn_like(x))
    return trainer(net)


def classifier():
    net = model(head=transformers.AutoModelForSequenceClassification, pad_token_id=259)
    data = [{"input_ids": row["input_ids"], "labels": n % 2} for n, row in enumerate(rows())]
    return trainer(net, data, transformers.DataCollatorWithPadding(setups.tokenizer()))


def soft_prompt():
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4)
    return trainer(peft.get_peft_model(model(), config))


OTHER = {
    "DPO": (setups.dpo, ["loss"]),
    "DFT": (lambda: sft(loss_type="dft"), ["loss"]),
    "DFT in bfloat16": (lambda: sft(loss_type="dft", bf16=True), ["loss"]),
    "own smoothing": (lambda: trainer(kind=own_loss(smoothed)), ["loss"]),
    "a penalty on the logits": (
        lambda: trainer(kind=own_loss(lambda x, b, n: summed(x, b, n) + x.square().mean())),
        ["loss"],
    ),
    "weights in the batch": (weighted_rows, ["loss"]),
    "noise of its own": (noisy, ["loss"]),
    "a classifier": (classifier, ["attention", "loss"]),
    "a soft prompt": (soft_prompt, ["attention", "loss"]),
}


@pytest.mark.parametrize("name", slow_except(OTHER, "DPO", "a classifier"))
def test_another_objective_is_no_fault_and_no_plain_ok(name):
    make, parts = OTHER[name]
    report = tokenproof.check_trainer(make())
    assert report.ok, str(report)
    assert report.stats["not_compared"] == parts, str(report)
    assert {each.code for each in report.findings if each.severity != "note"} == {"not-checked"}
    assert str(report).startswith("OK in part. Not compared:")


def test_without_a_tokenizer_the_template_is_not_compared():
    own = trainer(collator=flattening())
    own.processing_class = None
    assert tokenproof.check_trainer(own).stats["not_compared"] == ["template"]
    named = tokenproof.check_trainer(own, tokenizer=setups.tokenizer().name_or_path)
    assert named.ok
    assert named.stats["trained"] == {"every reply": 6}
    assert not named.stats["not_compared"]
