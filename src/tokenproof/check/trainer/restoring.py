"""Puts a trainer back as it was, so that its run is the same with a check as without."""

import gc
import random
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from copy import copy
from itertools import tee
from typing import Any

import numpy as np
import torch

# Counters and running statistics are smaller than this. Larger tensors are weights or data.
_MOST_ELEMENTS_COPIED = 1 << 16
# Settings are at most this deep in an object's dicts and lists, and those are at most this long.
_DEPTH, _MOST_ITEMS_SEARCHED = 4, 1000


@contextmanager
def left_as_it_was(trainer: Any) -> Iterator[None]:
    """Inside, any attribute of the trainer or of its parts may be changed."""
    device = trainer.args.device
    devices = [] if device.type == "cpu" else [device]
    with ExitStack() as undo:
        # DistributedDataParallel takes its hooks off the parameters only when it is collected.
        undo.callback(gc.collect)
        undo.enter_context(torch.random.fork_rng(devices, device_type=device.type))
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())
        _share_iterators(trainer.train_dataset, undo)
        for part in parts_of(trainer):
            _save(getattr(part, "__dict__", None), undo, _DEPTH)
        for parameter in trainer.model.parameters():
            undo.callback(setattr, parameter, "grad", parameter.grad)
            undo.callback(parameter.requires_grad_, parameter.requires_grad)
            parameter.grad = None
            # Some optimizers update each parameter from such a hook, during the backward pass.
            if hooks := parameter._post_accumulate_grad_hooks:
                _save(hooks, undo, 1)
                hooks.clear()
        yield


def parts_of(trainer: Any) -> list[Any]:
    """The objects that hold a trainer's settings and state."""
    modules = list(trainer.model.modules())
    parts = [trainer, trainer.args, trainer.control, trainer.callback_handler, *modules]
    parts += [trainer.accelerator, trainer.accelerator.gradient_state, trainer._memory_tracker]
    parts += [trainer.label_smoother, trainer.train_dataset, trainer.data_collator]
    for name in ("config", "generation_config"):
        parts += [getattr(module, name, None) for module in modules]
    return list({id(part): part for part in parts}.values())


def _save(value: Any, undo: ExitStack, depth: int) -> None:
    if isinstance(value, dict | list | set | deque):
        undo.callback(_refill, value, copy(value))
        if depth > 1 and len(value) <= _MOST_ITEMS_SEARCHED:
            items = value.values() if isinstance(value, dict) else value
            for item in items:
                _save(item, undo, depth - 1)
    elif isinstance(value, random.Random):
        undo.callback(value.setstate, value.getstate())
    elif isinstance(value, np.random.RandomState | torch.Generator):
        undo.callback(value.set_state, value.get_state())  # type: ignore[arg-type]
    elif isinstance(value, np.random.Generator):
        undo.callback(setattr, value.bit_generator, "state", value.bit_generator.state)
    elif type(value) is torch.Tensor and value.numel() <= _MOST_ELEMENTS_COPIED:
        undo.callback(_copy_back, value, value.detach().clone())


def _refill(container: Any, saved: Any) -> None:
    if isinstance(container, dict):
        for key in container.keys() - saved.keys():
            del container[key]
        for key, value in saved.items():
            if key not in container or container[key] is not value:
                container[key] = value
        return
    container.clear()
    (container.update if isinstance(container, set) else container.extend)(saved)


def _copy_back(tensor: torch.Tensor, saved: torch.Tensor) -> None:
    if not tensor.is_meta and not torch.equal(tensor, saved):
        tensor.data.copy_(saved)


def _share_iterators(dataset: Any, undo: ExitStack) -> None:
    """An iterator cannot be rewound, so what the check reads from it is kept for the real run."""
    for name, value in list(getattr(dataset, "__dict__", {}).items()):
        # An open file or a data loader is an iterator too, but the dataset may need its methods.
        if isinstance(value, Iterator) and type(value).__module__ in ("builtins", "itertools"):
            for_check, for_run = tee(value)
            setattr(dataset, name, for_check)
            undo.callback(setattr, dataset, name, for_run)
