"""Compares stored entropies with the plain reference, and guesses the cause of a difference."""

import math
import random
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from tokenproof.base.arrays import offsets_from
from tokenproof.base.findings import Error, Finding
from tokenproof.base.progress import Progress
from tokenproof.base.storage.paths import AnyPath
from tokenproof.prepare.entropy.checkpoint import Checkpoint
from tokenproof.prepare.entropy.model import EntropyModel, device_for, load_model, torch
from tokenproof.prepare.entropy.reference import plain_entropies
from tokenproof.prepare.entropy.shard_files import ScoredRows, read_shard
from tokenproof.prepare.entropy.tokens import tokens_of
from tokenproof.prepare.verification import Verification

# A sample is about this much arithmetic: a minute of a CPU for the released model.
SAMPLE_FLOPS = 4e12
_MOST_SAMPLED_TOKENS = 200_000
_AROUND = 3
_TELLING_TOKENS = 32
_ROWS_IN_A_TASK = 200


class Limits(NamedTuple):
    """The errors allowed in each row, in nats.

    They are absolute, since a relative limit would pass a model that always gives the same value.
    """

    max_error: float
    mean_error: float

    def hold(self, errors: NDArray[Any]) -> bool:
        return bool(errors.max() <= self.max_error and errors.mean() <= self.mean_error)


@dataclass
class Errors:
    """The largest errors of the rows that were compared so far."""

    rows: int = 0
    tokens: int = 0
    failed_rows: int = 0
    largest_error: float = 0.0
    largest_mean_error: float = 0.0
    example: Finding | None = None
    example_tokens: int = 0

    def add(self, later: "Errors") -> None:
        self.rows += later.rows
        self.tokens += later.tokens
        self.failed_rows += later.failed_rows
        self.largest_error = max(self.largest_error, later.largest_error)
        self.largest_mean_error = max(self.largest_mean_error, later.largest_mean_error)
        if self.wants_example(later.example_tokens):
            self.example, self.example_tokens = later.example, later.example_tokens

    def wants_example(self, tokens: int) -> bool:
        """Whether a failing row is a better example. A very short one cannot show the cause."""
        return self.example_tokens < min(tokens, _TELLING_TOKENS)

    def findings(self, remedy: str) -> list[Finding]:
        if (first := self.example) is None:
            return []
        message = f"{self.failed_rows:,} of {self.rows:,} recomputed rows differ. {first.message}"
        hint = f"{first.hint} " + remedy + "."
        return [msgspec.structs.replace(first, message=message, hint=hint)]


def recompute_rows(
    run: Verification,
    shards: list[tuple[AnyPath, NDArray[np.int64]]],
    checkpoint: Checkpoint,
    limits: Limits,
    carry_context: bool,
) -> Errors:
    """`shards` come with their rows' lengths. One worker is enough, as torch uses every core."""
    executor, progress = run.executor, run.progress
    lengths = np.concatenate([own for _, own in shards])
    chosen = (
        dict.fromkeys(range(len(lengths))) if run.recomputes_all else _sample(checkpoint, lengths)
    )
    firsts = offsets_from([len(own) for _, own in shards])
    tasks: dict[tuple[int, int], dict[int, int | None]] = defaultdict(dict)
    for row in sorted(chosen):
        shard = int(np.searchsorted(firsts, row, "right")) - 1
        own_row = row - int(firsts[shard])
        tasks[shard, own_row // _ROWS_IN_A_TASK][own_row] = chosen[row]
    device, total = device_for(executor, None), Errors()
    comparer = _Comparer(checkpoint, device, limits, carry_context)
    with _about_gpu_memory(), executor.pool(comparer, most=1, gpu=device == "cuda") as pool:
        for errors in pool.map((shards[shard][0], rows) for (shard, _), rows in tasks.items()):
            total.add(errors)
            if progress:
                progress(Progress(total.rows / len(chosen), total.rows))
    return total


def _sample(checkpoint: Checkpoint, lengths: NDArray[np.int64]) -> dict[int, int | None]:
    """The rows to recompute, and how many tokens of each.

    The longest row comes first, since it alone may be long enough to have been cut into chunks.
    """
    shape = checkpoint.shape
    with torch.device("meta"):
        parameters = sum(weight.numel() for weight in EntropyModel(shape).parameters())
    budget = min(_MOST_SAMPLED_TOKENS, int(SAMPLE_FLOPS / 2 / parameters))
    most = shape.max_seqlen + min(shape.max_seqlen, 2 * (shape.window or 512))
    chosen: dict[int, int | None] = {int(lengths.argmax()): max(most, budget // 20)}
    for row in random.Random(0).sample(range(len(lengths)), min(len(lengths), budget // 2)):
        if budget > 0 and row not in chosen:
            chosen[row] = tokens = max(1024, budget // 20)
            budget -= min(int(lengths[row]), tokens)
    return chosen


@dataclass
class _Comparer:
    checkpoint: Checkpoint
    device: str
    limits: Limits
    carry_context: bool

    @cached_property
    def model(self) -> EntropyModel:
        return load_model(self.checkpoint, self.device)

    def __call__(self, task: tuple[AnyPath, dict[int, int | None]]) -> Errors:
        shard, chosen = task
        total = Errors()
        for rows in read_shard(shard, min(chosen)):
            for row in chosen:
                if 0 <= row - rows.first_row < len(rows):
                    self._compare(rows, row - rows.first_row, chosen[row], total)
            if rows.first_row + len(rows) > max(chosen):
                break
        return total

    def _compare(self, rows: ScoredRows, row: int, most_tokens: int | None, total: Errors) -> None:
        sample_id, text, stored = rows.row(row)
        tokens = tokens_of([text.encode()])[0][:most_tokens]
        stored = stored[:most_tokens].astype(np.float32)
        expected = plain_entropies(self.model, tokens, self.carry_context)
        errors = np.abs(expected - stored)
        has_failed = not self.limits.hold(errors)
        own = Errors(1, len(tokens), has_failed, float(errors.max()), float(errors.mean()))
        if has_failed and total.wants_example(len(tokens)):
            over = errors > self.limits.max_error
            position = int(over.argmax() if over.any() else errors.argmax())
            around = slice(max(0, position - _AROUND), position + _AROUND + 1)
            place = "BOS" if position == 0 else f"byte {position - 1}"
            own.example_tokens = len(tokens)
            own.example = Finding(
                "entropies-differ",
                "fault",
                f"In {sample_id!r} they first differ at {place}; its largest error is "
                f"{errors.max():.3f} and its mean {errors.mean():.3f}.",
                rows.where(row, position),
                expected[around].astype(float).round(3).tolist(),
                stored[around].astype(float).round(3).tolist(),
                self._likely_cause(tokens, expected, stored),
            )
        total.add(own)

    def _likely_cause(
        self, tokens: NDArray[Any], expected: NDArray[Any], stored: NDArray[Any]
    ) -> str:
        carry = self.carry_context
        cuts = "the text was cut into chunks" if carry else "context was carried across the cuts"
        gaps: dict[str, Callable[[], NDArray[Any]]] = {
            "they are in bits, not nats": lambda: stored * math.log(2) - expected,
            "they are shifted by one, to later tokens": lambda: stored[1:] - expected[:-1],
            "they are shifted by one, to earlier tokens": lambda: stored[:-1] - expected[1:],
            "they are a constant": lambda: (stored - stored[0]) * 10,
            "the attention window was ignored": lambda: (
                stored - plain_entropies(self.model, tokens, carry, False)
            ),
            cuts: lambda: stored - plain_entropies(self.model, tokens, not carry),
        }
        causes = (cause for cause, gap in gaps.items() if self.limits.hold(np.abs(gap())))
        found = next(causes, None)
        return f"Likely cause: {found or 'another model, or other settings'}."


@contextmanager
def _about_gpu_memory() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        hint = "Free the GPU's memory, or set CUDA_VISIBLE_DEVICES to nothing to use the CPU."
        raise Error("out-of-memory", "The device ran out of memory.", hint=hint) from None
