"""The arguments of `verify`, as every kind of dataset's check receives them."""

import math
from dataclasses import dataclass

from tokenproof.core.arguments import bad_argument
from tokenproof.core.files import StrPath
from tokenproof.core.progress import OnProgress
from tokenproof.workers.executor import Executor


@dataclass(frozen=True)
class VerifyOptions:
    full: bool
    tokenizer: StrPath | None
    eot: str | int | None
    model: StrPath | None
    max_error: float | None
    mean_error: float | None
    executor: Executor
    progress: OnProgress | None

    def __post_init__(self) -> None:
        limits = (self.max_error, self.mean_error)
        if not all(limit is None or 0 <= limit < math.inf for limit in limits):
            raise bad_argument("--max-error and --mean-error must be zero or more.")
