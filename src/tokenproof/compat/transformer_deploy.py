"""transformer-deploy's helpers, under their own names.

A mean difference on all-ones input misses most faults. `tokenproof.check_model` finds them.
"""

import ast
import inspect
from collections.abc import Callable, Mapping, Sequence
from importlib import import_module
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenproof.base.extras import require
from tokenproof.check.model.feeds import as_array
from tokenproof.tokenizer.pretrained import from_pretrained, model_size

__all__ = [
    "check_accuracy",
    "code_patcher",
    "compare_outputs",
    "generate_input",
    "generate_multiple_inputs",
    "get_model_size",
    "to_numpy",
]


class _CodeNotFound(AssertionError, ValueError):
    """An AssertionError, since the original raises one."""


def to_numpy(tensors: Sequence[Any]) -> NDArray[Any]:
    """Arrays or tensors, or lists of them, stacked into one array."""
    return np.stack([to_numpy(t) if isinstance(t, list | tuple) else as_array(t) for t in tensors])


def compare_outputs(pytorch_output: Any, engine_output: Any) -> float:
    """The mean absolute difference."""
    expected, actual = (
        as_array(side).astype(np.float64) for side in (pytorch_output, engine_output)
    )
    return float(np.abs(expected - actual).mean())


def check_accuracy(
    engine_name: str, pytorch_output: Sequence[Any], engine_output: Sequence[Any], tolerance: float
) -> None:
    """Raises AssertionError above the tolerance, on NaN, and if the shapes differ."""
    expected, actual = to_numpy(pytorch_output), to_numpy(engine_output)
    if expected.shape != actual.shape:
        raise AssertionError(f"{engine_name} gives shape {actual.shape}, not {expected.shape}.")
    difference = compare_outputs(expected, actual)
    if not difference <= tolerance:
        raise AssertionError(
            f"{engine_name} differs from PyTorch by {difference:.3g} on average, and the tolerance "
            f"is {tolerance}. tokenproof.check_model can name the module."
        )


def generate_input(
    seq_len: int, batch_size: int, input_names: Sequence[str], device: str = "cuda"
) -> dict[str, Any]:
    torch = require("torch", "model", "generate_input")
    options = {"dtype": torch.int32, "device": device}
    return {name: torch.ones((batch_size, seq_len), **options) for name in input_names}


def generate_multiple_inputs(
    seq_len: int, batch_size: int, input_names: Sequence[str], nb_inputs_to_gen: int, device: str
) -> list[dict[str, Any]]:
    return [
        generate_input(seq_len, batch_size, input_names, device) for _ in range(nb_inputs_to_gen)
    ]


def get_model_size(path: str, auth_token: str | None = None) -> tuple[int, int]:
    """Attention heads and hidden size. Either is 0 if the config does not have it."""
    config = from_pretrained("AutoConfig", "model", str(path), None, False, token=auth_token)
    heads, hidden_size = model_size(config.to_dict())
    return heads or 0, hidden_size or 0


def code_patcher(
    module_name: str,
    function: Callable[..., Any],
    new_function_name: str,
    modifications: Mapping[str, str],
) -> None:
    """Define a changed copy of `function` in that module, under the new name."""
    source = inspect.getsource(function)
    for old, new in modifications.items():
        if old not in source:
            raise _CodeNotFound(f"{old!r} is not in the source of {function.__name__}.")
        source = source.replace(old, new)
    # Wrap an indented method in a block to parse it. Dedenting would change its strings.
    is_indented = source[0].isspace()
    definition: Any = ast.parse(f"if True:\n{source}" if is_indented else source).body[0]
    definition = definition.body[0] if is_indented else definition
    definition.name = new_function_name
    code = compile(ast.Module([definition], []), f"<{new_function_name}>", "exec")
    exec(code, vars(import_module(module_name)))
