"""A few steps of transformers' Trainer, alone or as a script under torchrun."""

import json
import sys
from pathlib import Path

import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

import tokenproof

SEQ_LEN, STEPS = 250, 4


def tiny_llama():
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=270, num_hidden_layers=2, initializer_range=0.5, **sizes)
    return LlamaForCausalLM(config)


def train(dataset, folder, checkpoint=None, **more):
    """The rows that reached the model, and the loss of each step."""
    arguments = TrainingArguments(
        folder,
        train_sampling_strategy="sequential",
        per_device_train_batch_size=2,
        max_steps=STEPS,
        save_steps=2,
        logging_steps=1,
        optim="sgd",
        learning_rate=0.1,
        lr_scheduler_type="constant",
        max_grad_norm=0,
        use_cpu=True,
        report_to=[],
        disable_tqdm=True,
        **more,
    )
    model, seen = tiny_llama(), []
    model.register_forward_pre_hook(
        lambda _, __, given: seen.append(given["input_ids"].tolist()), with_kwargs=True
    )
    trainer = Trainer(model, arguments, train_dataset=dataset)
    trainer.train(checkpoint)
    return seen, [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


if __name__ == "__main__":
    data, folder = map(Path, sys.argv[1:])
    loader = tokenproof.load(data, SEQ_LEN, 2, rank="env")
    own = [next(loader).x.tolist() for _ in range(STEPS)]
    seen, losses = train(loader.trainer_dataset(), folder / "run")
    result = {"own": own, "seen": seen, "losses": losses}
    (folder / f"{torch.distributed.get_rank()}.json").write_text(json.dumps(result))
    torch.distributed.destroy_process_group()
