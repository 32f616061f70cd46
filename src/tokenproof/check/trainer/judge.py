"""Takes a trainer's step, and judges its three parts: the batches, the attention and the loss."""

import logging
import warnings
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import msgspec
import torch

from tokenproof.base.findings import Error, Finding, is_ok
from tokenproof.base.report.report import Report
from tokenproof.check.trainer.attention import check_attention
from tokenproof.check.trainer.batches import check_batches
from tokenproof.check.trainer.gradient import absent_gradients, check_loss
from tokenproof.check.trainer.ranks import NotComparable
from tokenproof.check.trainer.restoring import left_as_it_was
from tokenproof.check.trainer.step import switch_off_side_effects, take_step
from tokenproof.check.trainer.subject import CheckedStep


def judge_trainer(
    trainer: Any, parts: Collection[str], tokenizer: Any, tolerance: float | None
) -> Report:
    _refuse_sharded(trainer)
    with left_as_it_was(trainer), _quietly(trainer):
        switch_off_side_effects(trainer)
        subject = CheckedStep(trainer, take_step(trainer), tolerance)
        checks: dict[str, Callable[[], list[Finding]]] = {
            "batches": lambda: check_batches(subject, tokenizer),
            "attention": lambda: check_attention(subject),
            "loss": lambda: _loss(subject, tolerance),
        }
        findings = absent_gradients(subject) if "loss" in parts else []
        for name in filter(parts.__contains__, checks):
            try:
                findings += checks[name]()
                subject.figures.compared.append(name)
            except NotComparable as reason:
                subject.figures.not_compared.append(name)
                verb = "were" if name == "batches" else "was"
                message = f"The {name} {verb} not compared: {reason}."
                findings.append(Finding("not-checked", "warning", message))
    return Report(findings, subject.figures)


def _loss(subject: CheckedStep, tolerance: float | None) -> list[Finding]:
    findings = check_loss(subject)
    trainer = subject.trainer
    accumulation = trainer.args.gradient_accumulation_steps
    whole_steps, rest = divmod(subject.step.epoch_batches or 0, accumulation)
    is_short_step_reached = rest and 0 < whole_steps < trainer.state.max_steps
    if not is_short_step_reached or not is_ok(findings):
        return findings
    short = CheckedStep(trainer, take_step(trainer, most_batches=1), tolerance)
    if not short.figures.trained_tokens:
        return findings
    for finding in check_loss(short):
        if finding.code == "loss-differs":
            message = f"An epoch's last step, which has fewer batches, is wrong. {finding.message}"
            hint = "Divide by what the step really holds, not by gradient_accumulation_steps."
            findings.append(msgspec.structs.replace(finding, message=message, hint=hint))
            subject.figures.example = short.figures.example
    return findings


def _refuse_sharded(trainer: Any) -> None:
    kind = trainer.accelerator.distributed_type.value
    is_split = any(hasattr(parameter, "device_mesh") for parameter in trainer.model.parameters())
    is_asked_for = trainer.args.fsdp or trainer.args.deepspeed
    if is_split or is_asked_for or kind in ("FSDP", "DEEPSPEED", "MEGATRON_LM"):
        message = "This run shards the model, so a sequence cannot be run alone on one rank."
        hint = (
            "Check the same settings without `fsdp` and `deepspeed`, under plain torchrun. If the "
            "model is too large for that, load it with num_hidden_layers=4: these faults remain."
        )
        raise Error("unsupported-trainer", message, hint=hint)
    if trainer.args.n_gpu > 1:
        message = "This run copies the model to several GPUs in one process, with DataParallel."
        hint = "Check it with CUDA_VISIBLE_DEVICES=0, or under torchrun."
        raise Error("unsupported-trainer", message, hint=hint)


@contextmanager
def _quietly(trainer: Any) -> Iterator[None]:
    with ExitStack() as stack:
        stack.callback(logging.disable, logging.root.manager.disable)
        logging.disable(max(logging.INFO, logging.root.manager.disable))
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        if trainer.args.torch_compile:  # What it compiled here would change the real run's graphs.
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        yield
