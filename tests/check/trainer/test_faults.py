"""Faults that were reported in public, rebuilt. Each of these trainers runs without an error."""

import datasets
import pytest
import torch
import transformers

import tokenproof
from tests.check.trainer import setups
from tests.check.trainer.setups import (
    batch_mean,
    changed,
    flattening,
    model,
    own_loss,
    padding,
    rows,
    summed,
    token_losses,
    trainer,
    with_lora,
)
from tests.helpers import slow_except


def ones(batch):
    return {"attention_mask": torch.ones_like(batch["input_ids"])}


def without(name):
    return lambda _: {name: None}


def unaware(made):
    """As for a model whose forward does not take num_items_in_batch."""
    made.model_accepts_loss_kwargs = False
    return made


def old_smoothing():
    made = trainer(label_smoothing_factor=0.1)

    class OwnMean(type(made.label_smoother)):
        def __call__(self, outputs, labels, shift_labels=False, **_):
            return super().__call__(outputs, labels, shift_labels)

    made.label_smoother = OwnMean(0.1)
    return made


class CountsFirstTokens(transformers.Trainer):
    def _get_num_items_in_batch(self, batches, device):
        return sum((batch["labels"] != -100).sum() for batch in batches)


class AlwaysFullStep(transformers.Trainer):
    def _get_num_items_in_batch(self, batches, device):
        count = super()._get_num_items_in_batch(batches, device)
        return count * self.args.gradient_accumulation_steps / len(batches)


class ForgetsBatches(transformers.Trainer):
    def training_step(self, model, *arguments):
        model.zero_grad()
        return super().training_step(model, *arguments)


def sequence_means(logits, batch, _):
    counts = (batch["labels"][:, 1:] != -100).sum(1)
    return (token_losses(logits, batch["labels"]).sum(1) / counts).mean() / 3


def with_labels(choose):
    return own_loss(lambda logits, batch, n: token_losses(logits, choose(batch)).sum() / n)


def without_stop(batch):
    stop = setups.tokenizer().eos_token_id
    return batch["labels"].masked_fill(batch["labels"] == stop, -100)


def reentrant_lora():
    net = with_lora(model())
    made = trainer(net)
    net.gradient_checkpointing_enable({"use_reentrant": True})
    net.get_input_embeddings()._forward_hooks.clear()  # transformers now adds the hook that helps.
    return made


def frozen_by_a_hook():
    net = model()
    net.model.norm.weight.register_hook(torch.zeros_like)
    return trainer(net)


def all_ids_as_labels(data, **options):
    own = setups.tokenizer(**options)
    collator = transformers.DataCollatorForLanguageModeling(own, mlm=False)
    return trainer(data=data, collator=collator, own=own)


def with_mask_column():
    masked = [
        {"input_ids": row["input_ids"], "assistant_masks": [int(n >= 0) for n in row["labels"]]}
        for row in rows()
    ]
    return datasets.Dataset.from_list(masked)


def plain_texts():
    own = setups.tokenizer()
    texts = (f"Some text, number {n * 7}.{own.eos_token}" for n in range(12))
    return [{"input_ids": own.encode(text)} for text in texts]


def packed_by_lengths():
    packed = [
        {name: a[name] + b[name] for name in a}
        | {"seq_lengths": [len(a["labels"]), len(b["labels"])]}
        for a, b in zip(rows()[::2], rows()[1::2], strict=True)
    ]
    return datasets.Dataset.from_list(packed)


def served_with(template):
    return trainer(own=setups.tokenizer(template))


def second_end_token():
    end = [setups.tokenizer().eos_token_id]
    return [{name: values + end for name, values in row.items()} for row in rows()]


SYSTEM = "{{ bos_token }}<|im_start|>system\nBe brief.<|im_end|>\n"
FAULTS = {
    "a mask switches packing off": (
        lambda: trainer(collator=changed(flattening(), ones)),
        "sequences-leak",
        "ignore the boundaries",
    ),
    "the cache switches packing off": (
        lambda: trainer(collator=flattening(), use_cache=True),
        "sequences-leak",
        "use_cache=False",
    ),
    "boundaries do not reach recurrent layers": (
        lambda: trainer(model("lfm2", layer_types=["conv", "full_attention"]), None, flattening()),
        "sequences-leak",
        "seq_idx",
    ),
    "the collator drops the boundaries": (
        lambda: trainer(data=packed_by_lengths()),
        "format-differs sequences-leak",
        "The dataset packs",
    ),
    "left padding without a mask": (
        lambda: trainer(collator=changed(padding("left"), without("attention_mask"))),
        "sequences-leak",
        "sees its padding",
    ),
    "no causal mask": (lambda: trainer(model(is_causal=False)), "future-leaks", "after it"),
    "the loss grows with accumulation": (
        lambda: trainer(kind=own_loss(lambda *given: 3 * summed(*given))),
        "loss-differs",
        "3 times the size. Adam",
    ),
    "an own loss ignores the count": (
        lambda: trainer(kind=own_loss(batch_mean)),
        "loss-differs",
        "Each batch of the step is averaged alone",
    ),
    "a mean of the batches' means": (lambda: unaware(trainer()), "loss-differs", "Each batch"),
    "smoothing divides by the batch": (old_smoothing, "loss-differs", "Each batch"),
    "a mean of the sequences' means": (
        lambda: trainer(kind=own_loss(sequence_means)),
        "loss-differs",
        "Each sequence",
    ),
    "the divisor counts first tokens": (
        lambda: trainer(data=setups.whole_rows(), kind=CountsFirstTokens),
        "loss-differs",
        "0.99",
    ),
    "a short step is divided as a full one": (
        lambda: trainer(data=rows(14), kind=AlwaysFullStep),
        "loss-differs",
        "An epoch's last step",
    ),
    "the loss shifts twice": (
        lambda: trainer(kind=with_labels(lambda batch: setups.next_ids(batch)["labels"])),
        "loss-differs",
        "shifted twice",
    ),
    "the collator shifts too": (
        lambda: trainer(collator=changed(padding(), setups.next_ids)),
        "labels-shifted loss-differs",
        "shifted twice",
    ),
    "nothing shifts": (
        lambda: trainer(kind=own_loss(lambda x, b, n: token_losses(x, b["labels"], 0).sum() / n)),
        "loss-differs",
        "not shifted",
    ),
    "the loss ignores the labels": (
        lambda: trainer(kind=with_labels(lambda batch: batch["input_ids"])),
        "loss-differs",
        "a token that is masked",
    ),
    "the loss ignores the stop token": (
        lambda: trainer(kind=with_labels(without_stop)),
        "loss-differs",
        "leaves out a token",
    ),
    "the first token is predicted from padding": (
        lambda: trainer(data=setups.whole_rows(), collator=padding("left")),
        "loss-differs",
        "predicted from padding",
    ),
    "left padding moves absolute positions": (
        lambda: trainer(model("gpt2"), collator=padding("left")),
        "loss-differs",
        "other hidden states",
    ),
    "gradients are not accumulated": (
        lambda: trainer(kind=ForgetsBatches),
        "loss-differs",
        "zero_grad",
    ),
    "checkpointing hides LoRA": (reentrant_lora, "gradient-missing", "28 trainable parameters"),
    "a hook clears a gradient": (frozen_by_a_hook, "gradient-missing", "model.norm.weight"),
    "the collator drops the mask": (
        lambda: all_ids_as_labels(with_mask_column()),
        "prompt-trained",
        "the dataset's own",
    ),
    "the stop token is masked as padding": (
        lambda: all_ids_as_labels(plain_texts(), pad_token="<|im_end|>"),
        "stop-not-trained",
        "also the pad token",
    ),
    "the replies are cut off": (lambda: setups.sft(max_length=60), "replies-cut", ""),
    "no default system message": (
        lambda: served_with(setups.CHATML.replace("{{ bos_token }}", SYSTEM)),
        "format-differs",
        "",
    ),
    "a doubled line break": (
        lambda: trainer(data=rows(template=setups.MARKED.replace("}}\n{% end", "}}\n\n{% end"))),
        "format-differs",
        "",
    ),
    "a second end token": (lambda: trainer(data=second_end_token()), "format-differs", ""),
}


def faults_of(report):
    return [finding for finding in report.findings if finding.severity == "fault"]


@pytest.mark.parametrize(
    "name",
    slow_except(
        FAULTS,
        "a mask switches packing off",
        "no causal mask",
        "the loss grows with accumulation",
        "a mean of the batches' means",
        "a short step is divided as a full one",
        "the loss shifts twice",
        "checkpointing hides LoRA",
        "the collator drops the mask",
        "a second end token",
    ),
)
def test_a_fault_is_found_and_its_cause_named(name):
    make, expected, cause = FAULTS[name]
    report = tokenproof.check_trainer(make())
    assert [fault.code for fault in faults_of(report)] == expected.split(), str(report)
    assert cause in str(faults_of(report)[-1]), str(report)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["a mask switches packing off", "a mean of the batches' means", "the loss shifts twice"]
)
def test_bfloat16_does_not_hide_it(name):
    make, expected, cause = FAULTS[name]
    made = make()
    made.model.to(torch.bfloat16)
    [fault] = faults_of(tokenproof.check_trainer(made))
    assert fault.code == expected
    assert cause in str(fault)


def test_the_error_is_that_of_the_whole_gradients():
    def gradient(made):
        seen = []
        parameters = list(made.model.parameters())
        made.create_optimizer().register_step_pre_hook(
            lambda *_: seen.append(torch.cat([each.grad.ravel() for each in parameters]))
        )
        made.train()
        return seen[0]

    settings = {"max_steps": 1, "max_grad_norm": 0}
    right, wrong = gradient(trainer(**settings)), gradient(unaware(trainer(**settings)))
    error = float((wrong - right).norm() / right.norm())
    assert tokenproof.check_trainer(unaware(trainer())).stats["error"] == pytest.approx(error, 0.2)


def test_a_leak_is_shrunk_to_six_tokens():
    report = tokenproof.check_trainer(FAULTS["a mask switches packing off"][0]())
    example = report.stats["example"]
    start = report.findings[0].where.position
    assert [token["position"] for token in example] == [0, 1, 2, start, start + 1, start + 2]
    assert example[3]["token"] == "<s>"
    assert (example[3]["may_see"], example[3]["sees"]) == ([start], [0, 1, 2, start])
    assert example[2]["may_see"] == example[2]["sees"] == [0, 1, 2]
    page = report._repr_html_()
    assert "The smallest batch that shows it" in page
    assert "layers.1" in page


def test_weights_are_shown_for_two_batches():
    report = tokenproof.check_trainer(unaware(trainer()))
    weights = [round(token["weight"], 3) for token in report.stats["example"]]
    assert weights[0] == weights[2] > 1 > weights[3] == weights[5]


def test_only_leaves_the_other_parts_out():
    report = tokenproof.check_trainer(unaware(trainer()), only="batches,attention")
    assert (report.ok, report.stats["compared"]) == (True, ["batches", "attention"])


def test_a_template_that_is_changed_on_the_tokenizer_counts():
    made = trainer()
    assert tokenproof.check_trainer(made, only="batches").ok
    made.processing_class.chat_template = setups.CHATML.replace("{{ bos_token }}", SYSTEM)
    assert not tokenproof.check_trainer(made, only="batches").ok
