"""Runs a trainer's own first step, stops it before the optimizer, and records what it did.

A gradient is kept only as a sketch: its product with fixed random matrices. Sketching is linear and
keeps lengths and angles, so sketches can be added and compared in place of the gradients.
"""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache
from itertools import islice
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from numpy.typing import NDArray
from torch.optim.optimizer import register_optimizer_step_pre_hook

from tokenproof.base.findings import Error
from tokenproof.base.wording import cause_of
from tokenproof.check.trainer.restoring import parts_of

Sketch = NDArray[np.float32]

_SKETCH_SIZE = 32
# The settings that add noise or a further term to the loss.
_REGULARIZER = re.compile(
    "dropout|pdrop|drop_?path|drop_prob|layerdrop|jitter|(aux|z)_loss_(coef|alpha|weight)"
)


@dataclass
class Pass:
    """One forward and backward pass through the decoder: the model without its output layer."""

    # The decoder's arguments, by name.
    inputs: dict[str, Any]
    # For each row and position, a sketch of the last hidden state, and of its gradient.
    states: Sketch
    gradients: Sketch


@dataclass
class MicroBatch:
    fields: Mapping[str, Any]
    passes: list[Pass] = field(default_factory=list)


@dataclass
class Step:
    batches: list[MicroBatch] = field(default_factory=list)
    # The dataset's rows, before the trainer removed columns and the collator changed them.
    rows: list[Any] = field(default_factory=list)
    # The sum of the losses that were differentiated.
    loss: float = 0.0
    gradients: dict[str, Sketch] = field(default_factory=dict)
    # The type that the forward pass was autocast to, if any.
    autocast: torch.dtype | None = None
    # How many batches an epoch has, if that is known.
    epoch_batches: int | None = None


class _StepTaken(BaseException):
    """It passes through the `except Exception` of a trainer."""


def decoder_of(model: Any) -> Any | None:
    """None for a model that the reference cannot run: any but a causal LM of transformers."""
    with suppress(AttributeError):
        if model.can_generate() and not model.config.is_encoder_decoder:
            return model.get_decoder()
    return None


def switch_off_side_effects(trainer: Any) -> None:
    """Also switches off dropout and other regularizers. `left_as_it_was` undoes all of it."""
    args = trainer.args
    trainer.callback_handler.callbacks = []
    trainer._memory_tracker.skip_memory_metrics = True
    trainer.model_init = trainer.neftune_noise_alpha = None
    args.max_grad_norm = args.dataloader_num_workers = 0
    args.eval_on_start = args.auto_find_batch_size = args.dataloader_persistent_workers = False
    args.dataloader_prefetch_factor = args.dataloader_multiprocessing_context = None
    if trainer.accelerator.scaler:
        trainer.accelerator.scaler = torch.amp.GradScaler(args.device.type, enabled=False)
    if trainer.label_smoother:  # It stays in use, since it also decides how the loss is averaged.
        trainer.label_smoother.epsilon = 0.0
    for part in parts_of(trainer):
        if isinstance(part, torch.nn.modules.dropout._DropoutNd):
            part.p = 0.0
        for name, value in getattr(part, "__dict__", {}).items():
            if isinstance(value, float) and _REGULARIZER.search(name):
                vars(part)[name] = 0.0


def take_step(trainer: Any, most_batches: int | None = None) -> Step:
    """With `most_batches`, the epoch ends after that many, as it does in its last step."""
    step = Step()
    # Merely preparing some optimizers changes the weights, so the trainer gets an idle one.
    trainer.optimizer = torch.optim.SGD(trainer.model.parameters(), lr=0.0)
    trainer.lr_scheduler = torch.optim.lr_scheduler.LambdaLR(trainer.optimizer, lambda _: 0.0)
    with _recording(trainer, step, most_batches):
        try:
            trainer.train()
        except _StepTaken:
            step.gradients = take_gradients(trainer.model)
            return step
        except Error:
            raise
        except Exception as error:
            message = f"The trainer's own step failed: {type(error).__name__}: {cause_of(error)}."
            hint = "Run it without the check to see the whole traceback."
            raise Error("trainer-failed", message, hint=hint) from error
    hint = "See that its dataset has rows, and that it is set to train at least one step."
    raise Error("no-records", "The trainer ended without a step.", hint=hint)


def take_gradients(model: Any) -> dict[str, Sketch]:
    """Sketch the gradient of each parameter that has one, and free it."""
    sketches = {}
    for name, parameter in model.named_parameters():
        if parameter.grad is not None:
            matrix = torch.atleast_2d(parameter.grad.to_dense()).flatten(0, -2)
            sketches[name] = _on_host(_narrowed(_narrowed(matrix).float().T))
            parameter.grad = None
    return sketches


def sketch_tokens(vectors: torch.Tensor) -> Sketch:
    return _on_host(_narrowed(vectors.detach().float()))


def _narrowed(matrix: torch.Tensor) -> torch.Tensor:
    with torch.autocast(matrix.device.type, enabled=False):
        return matrix @ _random_matrix(matrix.shape[-1]).to(matrix)


@cache
def _random_matrix(rows: int) -> torch.Tensor:
    values = np.random.default_rng(rows).standard_normal((rows, _SKETCH_SIZE), np.float32)
    # In bfloat16, so that every type of 16 bits or more holds the same values.
    return torch.from_numpy(values / _SKETCH_SIZE**0.5).bfloat16()


def _on_host(tensor: torch.Tensor) -> Sketch:
    return tensor.cpu().numpy()


@contextmanager
def _recording(trainer: Any, step: Step, most_batches: int | None) -> Iterator[None]:
    training_step, backward = trainer.training_step, torch.Tensor.backward
    get_loader, draw = trainer.get_train_dataloader, torch.utils.data.BatchSampler.__iter__
    # Trainer drops an Arrow dataset's columns that the model does not take, masks among them.
    # So its rows are fetched again by their indexes. Other rows reach the collator whole.
    is_arrow = hasattr(trainer.train_dataset, "cache_files")

    def recorded_step(model: Any, inputs: Any, *others: Any, **keywords: Any) -> Any:
        step.batches.append(MicroBatch(_copied(inputs) if isinstance(inputs, Mapping) else {}))
        return training_step(model, inputs, *others, **keywords)

    def recorded_backward(loss: torch.Tensor, *others: Any, **keywords: Any) -> None:
        if loss.numel() == 1:
            step.loss += loss.item()
        backward(loss, *others, **keywords)

    def recorded_draw(sampler: Any) -> Iterator[list[int]]:
        for indexes in draw(sampler):
            with suppress(IndexError, TypeError):  # The sampler may be of another dataset.
                step.rows += [trainer.train_dataset[index] for index in indexes if is_arrow]
            yield indexes

    def recorded_loader() -> Any:
        loader = get_loader()
        inner = getattr(loader, "base_dataloader", loader)
        if hasattr(inner, "collate_fn") and not is_arrow:
            recorded = _recorded_collator(inner.collate_fn, step)
            patches.enter_context(patch.object(inner, "collate_fn", recorded))
        with suppress(TypeError):
            step.epoch_batches = len(loader)
        return _ShortEpoch(loader, most_batches) if most_batches else loader

    with ExitStack() as patches:
        patches.enter_context(patch.object(trainer, "training_step", recorded_step))
        patches.enter_context(patch.object(trainer, "get_train_dataloader", recorded_loader))
        patches.enter_context(patch.object(torch.Tensor, "backward", recorded_backward))
        patches.enter_context(
            patch.object(torch.utils.data.BatchSampler, "__iter__", recorded_draw)
        )
        patches.enter_context(register_optimizer_step_pre_hook(_stop))
        if decoder := decoder_of(trainer.model):
            hook = _pass_recorder(step)
            patches.enter_context(decoder.register_forward_hook(hook, with_kwargs=True))
        yield


def _stop(*_: Any) -> None:
    raise _StepTaken


def _copied(fields: Mapping[str, Any]) -> dict[str, Any]:
    """A trainer or a collator may change a tensor in place."""
    return {
        name: value.detach().cpu().clone() if isinstance(value, torch.Tensor) else value
        for name, value in fields.items()
    }


def _recorded_collator(collate: Callable[[Any], Any], step: Step) -> Callable[[Any], Any]:
    def recorded(rows: Any) -> Any:
        if isinstance(rows, list) and all(isinstance(row, dict) for row in rows):
            step.rows += map(_copied, rows)
            rows = list(map(dict, rows))  # Some collators take the labels out of their rows.
        return collate(rows)

    return recorded


def _pass_recorder(step: Step) -> Callable[..., None]:
    def record(_: Any, positional: tuple[Any, ...], keywords: dict[str, Any], output: Any) -> None:
        if not torch.is_grad_enabled() or not step.batches:  # Such as DPO's reference model.
            return
        hidden = output[0].requires_grad_()
        if torch.is_autocast_enabled(hidden.device.type):
            step.autocast = torch.get_autocast_dtype(hidden.device.type)
        inputs = dict(zip(["input_ids"], positional, strict=False)) | keywords
        for name, value in inputs.items():
            inputs[name] = value.detach() if isinstance(value, torch.Tensor) else value
        states = sketch_tokens(hidden)
        recorded = Pass(inputs, states, np.zeros_like(states))

        def add(gradient: torch.Tensor) -> None:
            recorded.gradients += sketch_tokens(gradient)

        hidden.register_hook(add)
        step.batches[-1].passes.append(recorded)

    return record


class _ShortEpoch:
    def __init__(self, loader: Any, length: int) -> None:
        self._loader, self._length = loader, length

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Any]:
        return islice(self._loader, self._length)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)
