"""Compiling hot loops with Numba. It is slow to import, so import this module only when needed.

A cached kernel is not recompiled when a kernel or constant in another file changes, so each must
use only those in its own file.
"""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba

Function = TypeVar("Function", bound=Callable[..., Any])

# Without Numba's runtime a kernel cannot allocate, and so is given its scratch space. In return,
# slicing an array or passing it on costs no atomic reference count.
_OPTIONS = {"nogil": True, "error_model": "numpy", "_nrt": False}


def kernel(function: Function) -> Function:
    try:
        return cast(Function, numba.njit(cache=True, **_OPTIONS)(function))
    except RuntimeError:  # No folder for the cache can be written.
        return cast(Function, numba.njit(**_OPTIONS)(function))


def inlined(function: Function) -> Function:
    """For a helper of a kernel's innermost loop, where a call would cost more than its work."""
    return cast(Function, numba.njit(inline="always")(function))
