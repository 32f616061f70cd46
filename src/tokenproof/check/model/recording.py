"""The original's modules as they are called, with what each returns."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenproof.check.model.feeds import Arrays, as_array, named_arrays
from tokenproof.check.model.original import Original
from tokenproof.check.model.pooling import NAMES, STATES


@dataclass(eq=False)
class Call:
    path: str
    module: Any
    parent: "Call | None" = None
    children: list["Call"] = field(default_factory=list)
    # The tensor objects, whose identity shows which call takes the result of which other.
    inputs: list[Any] = field(default_factory=list)
    result: Any = None
    output: NDArray[Any] | None = None

    def finished(self) -> list["Call"]:
        """The calls within this one, in the order in which they return."""
        return [inner for child in self.children for inner in (*child.finished(), child)]

    @property
    def place(self) -> str:
        """An activation or a dropout is a step of the module that holds it."""
        is_step = not self.children and next(self.module.parameters(), None) is None
        return self.parent.path if is_step and self.parent and self.parent.path else self.path


def record(
    original: Original,
    feed: Arrays,
    exported: Iterable[str],
    substitute: Callable[[Call], NDArray[Any] | None] | None = None,
) -> Call:
    """`substitute` sees each call as it returns, and may give values to go on with instead."""
    stack = [Call("", original.module)]

    def enter(path: str, module: Any, arguments: Any, keywords: Any) -> None:
        inputs = list(named_arrays([arguments, keywords]).values())
        stack.append(Call(path, module, stack[-1], inputs=inputs))
        stack[-2].children.append(stack[-1])

    def leave(_module: Any, _arguments: Any, outputs: Any) -> Any:
        call = stack.pop()
        tensors = (t for t in named_arrays(outputs).values() if hasattr(t, "is_floating_point"))
        call.result = next((tensor for tensor in tensors if tensor.is_floating_point()), None)
        if call.result is None:
            return None
        call.output = as_array(call.result).copy()
        if substitute is None or (values := substitute(call)) is None:
            return None
        own, call.result = call.result, call.result.new_tensor(values)
        if type(outputs) is tuple:
            return tuple(call.result if each is own else each for each in outputs)
        return call.result if outputs is own else None

    with ExitStack() as hooks:
        for name, module in list(original.module.named_modules())[1:]:
            on_entry = partial(enter, original.prefix + name)
            hooks.enter_context(module.register_forward_pre_hook(on_entry, with_kwargs=True))
            hooks.enter_context(module.register_forward_hook(leave))
        results = original(feed)
    _drop_unexported(stack[0], [results[STATES if name in NAMES else name] for name in exported])
    return stack[0]


def _drop_unexported(root: Call, results: list[NDArray[Any]]) -> None:
    """What runs after the last exported output is ready, such as a pooler, is not in the graph."""
    ready = [
        next((n for n, call in enumerate(root.children) if _gives(call, values)), None)
        for values in results
    ]
    if ready and None not in ready:
        del root.children[max(number or 0 for number in ready) + 1 :]


def _gives(call: Call, values: NDArray[Any]) -> bool:
    each = (inner.result for inner in [call, *call.finished()] if inner.result is not None)
    return any(
        tuple(result.shape) == values.shape and np.array_equal(as_array(result), values, True)
        for result in each
    )
