"""Real trainers of tiny models, and the pieces from which sound and faulty ones are made."""

import tempfile
from functools import cache
from pathlib import Path

import datasets
import peft
import pytest
import torch
import transformers
from torch.nn.functional import cross_entropy

from tests.prepare.chat.conversations import CHATML, many, model_folder

trl = pytest.importorskip("trl")
SIZES = {
    "vocab_size": 270,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "num_hidden_layers": 2,
    "initializer_range": 0.15,
}
QUIET = {"use_cpu": True, "report_to": [], "save_strategy": "no", "disable_tqdm": True}
STEP = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 3, "max_steps": 4}
# Its replies are marked, as TRL's assistant_only_loss needs.
MARKED = CHATML.replace(
    "{{ m.content }}<|im_end|>",
    "{% if m.role == 'assistant' %}{% generation %}{{ m.content }}<|im_end|>{% endgeneration %}"
    "{% else %}{{ m.content }}<|im_end|>{% endif %}{{ '' }}",
)


@cache
def scratch():
    return tempfile.TemporaryDirectory()


def new_folder():
    return Path(tempfile.mkdtemp(dir=scratch().name))


def tokenizer(template=MARKED, **options):
    options.setdefault("pad_token", "<pad>")
    folder = model_folder(new_folder() / "model", template)
    return transformers.AutoTokenizer.from_pretrained(folder, **options)


def model(kind="llama", dtype=torch.float32, head=transformers.AutoModelForCausalLM, **changes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES | changes)
    return head.from_config(config).to(dtype)


def with_lora(base, **options):
    config = peft.LoraConfig(target_modules="all-linear", lora_dropout=0.1, **options)
    return peft.get_peft_model(base, config)


def rows(count=12, template=MARKED):
    """Conversations in which only the replies are trained."""
    own, made = tokenizer(template), []
    for each in many(count):
        found = own.apply_chat_template(each["messages"], return_assistant_tokens_mask=True)
        ids, mask = found["input_ids"], found["assistant_masks"]
        labels = [token if flag else -100 for token, flag in zip(ids, mask, strict=True)]
        made.append({"input_ids": ids, "labels": labels})
    return made


def whole_rows():
    return [{"input_ids": row["input_ids"], "labels": row["input_ids"]} for row in rows()]


def padding(side="right"):
    return transformers.DataCollatorForSeq2Seq(tokenizer(padding_side=side))


def flattening(**options):
    return transformers.DataCollatorWithFlattening(**options)


def changed(collator, change):
    """`change` gives the fields that replace those of the batch. None removes one."""

    def collate(features):
        batch = dict(collator(features))
        return {name: each for name, each in (batch | change(batch)).items() if each is not None}

    return collate


def trainer(net=None, data=None, collator=None, kind=transformers.Trainer, own=None, **settings):
    more = {name: settings.pop(name) for name in ["compute_loss_func"] if name in settings}
    return kind(
        net or model(),
        transformers.TrainingArguments(new_folder() / "run", **QUIET | STEP | settings),
        collator or padding(),
        rows() if data is None else data,
        processing_class=own or tokenizer(),
        **more,
    )


def sft(net=None, data=None, peft_config=None, own=None, **settings):
    return trl.SFTTrainer(
        net or model(),
        trl.SFTConfig(new_folder() / "run", **QUIET | STEP | {"bf16": False} | settings),
        train_dataset=datasets.Dataset.from_list(data or many(24)),
        processing_class=own or tokenizer(),
        peft_config=peft_config,
    )


def completions():
    return [{"prompt": c["messages"][:-1], "completion": c["messages"][-1:]} for c in many(12)]


def dpo():
    other = [{"role": "assistant", "content": "No."}]
    pairs = [
        {"prompt": each["prompt"], "chosen": each["completion"], "rejected": other}
        for each in completions()
    ]
    return trl.DPOTrainer(
        model(),
        model(),
        trl.DPOConfig(new_folder() / "run", **QUIET | STEP, bf16=False),
        train_dataset=datasets.Dataset.from_list(pairs),
        processing_class=tokenizer(),
    )


def token_losses(logits, labels, shift=1, **options):
    """The loss at each position that has a label `shift` places on."""
    logits = logits[:, : logits.shape[1] - shift].float().transpose(1, 2)
    return cross_entropy(logits, labels[:, shift:], reduction="none", **options)


def own_loss(loss):
    """A subclass of Trainer. `loss` takes the logits, the batch and the step's token count."""

    class OwnLoss(transformers.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            names = inputs.keys() & {"input_ids", "attention_mask", "position_ids"}
            logits = model(**{name: inputs[name] for name in names}).logits
            return loss(logits, inputs, num_items_in_batch)

    return OwnLoss


def summed(logits, batch, count):
    return token_losses(logits, batch["labels"]).sum() / count


def batch_mean(logits, batch, _):
    return summed(logits, batch, (batch["labels"][:, 1:] != -100).sum())


def next_ids(batch):
    return {"labels": torch.nn.functional.pad(batch["labels"][:, 1:], (0, 1), value=-100)}
