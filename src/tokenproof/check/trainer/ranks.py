"""Shares results among the ranks of torchrun.

Each rank must call these equally often, so whatever decides about a call must be shared first.
"""

from collections.abc import Callable
from typing import Any, TypeVar

from accelerate.utils import gather_object

from tokenproof.base.wording import cause_of

Shared = TypeVar("Shared")


class NotComparable(Exception):
    """A part of the check cannot be made. The text says why, as the end of a sentence."""


def from_all_ranks(value: Shared) -> list[Shared]:
    return list(gather_object([value]))


def on_all_ranks(work: Callable[[], Shared]) -> list[Shared]:
    """`work` calls the user's model, which may refuse. If it does on one rank, all ranks stop."""
    result: Any
    try:
        result = work()
    except NotComparable as reason:
        result = reason
    except Exception as error:
        result = NotComparable(f"the model could not be run for it ({cause_of(error)})")
    results = from_all_ranks(result)
    for result in results:
        if isinstance(result, NotComparable):
            raise result
    return results
