"""A check leaves the trainer as it was, and refuses a run that it cannot follow."""

import random
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
import transformers

import tokenproof
from tests.check.trainer import setups
from tests.check.trainer.setups import model, padding, rows, sft, trainer, with_lora
from tests.helpers import slow_except
from tests.prepare.chat.conversations import many


class Stream(torch.utils.data.IterableDataset):
    """It can be read only once."""

    def __init__(self):
        self.rows = (row for row in rows(30))

    def __iter__(self):
        yield from self.rows


class RandomCuts:
    """It draws from a generator of its own and from the global ones, and changes its rows."""

    def __init__(self):
        self.pad, self.own = padding(), np.random.default_rng(0)

    def __call__(self, features):
        for row in features:
            cut = 1 + self.own.integers(2) + random.randrange(2) + np.random.randint(2)
            row["labels"] = row["labels"][:-cut] + [-100] * cut
        return self.pad(features)


def from_our_loader():
    folder = setups.new_folder() / "data"
    tokenproof.prepare_chat(many(40), folder, setups.tokenizer().name_or_path, workers=1)
    data = tokenproof.load(folder, 250, 2).trainer_dataset()
    return trainer(data=data, collator=transformers.default_data_collator)


def with_own_optimizer():
    made = trainer(model("gpt2"))
    made.optimizer = torch.optim.AdamW(made.model.parameters(), 0.01)
    return made


RUNS = {
    "dropout, noise and smoothing": lambda: trainer(
        model("gpt2"), rows(14), neftune_noise_alpha=5.0, label_smoothing_factor=0.1
    ),
    "LoRA, checkpointing and bfloat16": lambda: trainer(
        with_lora(model()), gradient_checkpointing=True, bf16=True
    ),
    "SFTTrainer": lambda: sft(peft_config=peft.LoraConfig(lora_dropout=0.1), packing=True),
    "experts": lambda: sft(model("mixtral", num_local_experts=4, router_jitter_noise=0.1)),
    "DPOTrainer": setups.dpo,
    "a stream": lambda: trainer(data=Stream()),
    "a random collator": lambda: trainer(collator=RandomCuts(), remove_unused_columns=False),
    "workers": lambda: trainer(dataloader_num_workers=1, dataloader_prefetch_factor=2),
    "our loader": from_our_loader,
    "an own optimizer": with_own_optimizer,
}


def outcome(made):
    made.args.logging_steps = 1
    made.train()
    logs = [
        {name: value for name, value in entry.items() if not name.startswith("train_")}
        for entry in made.state.log_history
    ]
    return made.model.state_dict(), logs, torch.get_rng_state()


@pytest.mark.parametrize("name", slow_except(RUNS, "dropout, noise and smoothing", "our loader"))
def test_a_check_and_then_train_is_train_alone_bit_for_bit(name):
    weights, logs, state = outcome(RUNS[name]())
    checked = RUNS[name]()
    tokenproof.check_trainer(checked)
    weights_after, logs_after, state_after = outcome(checked)
    assert logs_after == logs
    assert torch.equal(state_after, state)
    assert all(torch.equal(weights[key], weights_after[key]) for key in weights)


def test_nothing_is_logged_saved_or_told_to_a_callback(capsys):
    events = []

    class Tracker(transformers.TrainerCallback):
        def __getattribute__(self, name):
            if name.startswith("on_"):
                events.append(name)
            return super().__getattribute__(name)

    made = trainer(save_strategy="steps", save_steps=1, logging_steps=1, disable_tqdm=False)
    made.add_callback(Tracker())
    capsys.readouterr()
    assert tokenproof.check_trainer(made).ok
    assert (events, made.state.log_history, capsys.readouterr().out) == ([], [], "")
    assert not list(Path(made.args.output_dir).iterdir())
    assert made.optimizer is None
    assert all(parameter.grad is None for parameter in made.model.parameters())


def test_a_trainer_that_has_trained_keeps_its_optimizers_state():
    made = trainer()
    made.train()
    moments = [state["exp_avg"].clone() for state in made.optimizer.state.values()]
    assert tokenproof.check_trainer(made).ok
    after = [state["exp_avg"] for state in made.optimizer.state.values()]
    assert all(torch.equal(*pair) for pair in zip(moments, after, strict=True))
    assert made.state.global_step == 4


def test_a_step_that_fails_is_an_error_and_is_undone():
    made = trainer(model("gpt2"), kind=setups.own_loss(lambda *_: 1 / 0))
    with pytest.raises(tokenproof.Error, match="own step failed: ZeroDivisionError") as raised:
        tokenproof.check_trainer(made)
    assert raised.value.finding.code == "trainer-failed"
    assert made.model.transformer.drop.p == 0.1
    assert "training_step" not in vars(made)


@pytest.mark.parametrize("setting", ["fsdp", "deepspeed"])
def test_a_sharded_run_is_refused_with_a_way_out(setting):
    made = trainer()
    setattr(made.args, setting, True)
    with pytest.raises(tokenproof.Error, match="Check the same settings without") as raised:
        tokenproof.check_trainer(made)
    assert raised.value.finding.code == "unsupported-trainer"


def test_only_a_trainer_is_taken():
    with pytest.raises(tokenproof.Error, match="A LlamaForCausalLM is no trainer"):
        tokenproof.check_trainer(model())


def test_a_collator_that_replaces_our_mask_is_refused_without_a_check():
    made = from_our_loader()
    made.data_collator = transformers.DataCollatorForLanguageModeling(setups.tokenizer(), mlm=False)
    with pytest.raises(tokenproof.Error, match="replaces the labels"):
        made.train()
