"""Stored entropies against the plain reference, row by row, and why they may differ."""

import math
import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenproof.core.report import Finding
from tokenproof.recipes.entropy.model import EntropyModel
from tokenproof.recipes.entropy.reference import plain_entropies
from tokenproof.recipes.entropy.shard_files import ScoredRows
from tokenproof.recipes.entropy.tokens import tokens_of

# A sample is about this much arithmetic: a minute of a CPU for the released model.
SAMPLE_FLOPS = 4e12
_MOST_SAMPLED_TOKENS = 200_000
_AROUND = 3


class Limits(NamedTuple):
    """For each row, in nats. There is no relative term: it would let a constant pass."""

    max_error: float
    mean_error: float

    def hold(self, errors: NDArray[Any]) -> bool:
        return bool(errors.max() <= self.max_error and errors.mean() <= self.mean_error)


@dataclass
class Recomputation:
    model: EntropyModel
    limits: Limits
    carry_context: bool
    rows: int = 0
    tokens: int = 0
    failed_rows: int = 0
    largest_error: float = 0.0
    largest_mean_error: float = 0.0
    _first: Finding | None = None

    def sample(self, lengths: NDArray[np.int64]) -> dict[int, int]:
        """Rows and how many of their tokens. The longest comes first: only it may show a cut."""
        shape = self.model.shape
        parameters = sum(weight.numel() for weight in self.model.parameters())
        budget = min(_MOST_SAMPLED_TOKENS, int(SAMPLE_FLOPS / 2 / parameters))
        most = shape.max_seqlen + min(shape.max_seqlen, 2 * (shape.window or 512))
        chosen = {int(lengths.argmax()): max(most, budget // 20)}
        for row in random.Random(0).sample(range(len(lengths)), min(len(lengths), budget // 2)):
            if budget > 0 and row not in chosen:
                chosen[row] = max(1024, budget // 20)
                budget -= min(int(lengths[row]), chosen[row])
        return chosen

    def compare(self, rows: ScoredRows, row: int, most_tokens: int | None) -> None:
        sample_id, text, stored = rows.row(row)
        tokens, stored = (
            tokens_of([text.encode()])[0][:most_tokens],
            stored[:most_tokens].astype(np.float32),
        )
        expected = plain_entropies(self.model, tokens, self.carry_context)
        errors = np.abs(expected - stored)
        self.rows, self.tokens = self.rows + 1, self.tokens + len(tokens)
        self.largest_error = max(self.largest_error, float(errors.max()))
        self.largest_mean_error = max(self.largest_mean_error, float(errors.mean()))
        if self.limits.hold(errors):
            return
        self.failed_rows += 1
        # A row of a few tokens fits too many causes, so a longer one may take its place.
        if self._first is not None and (
            self._first_length >= 32 or len(tokens) <= self._first_length
        ):
            return
        self._first_length: int = len(tokens)
        over = errors > self.limits.max_error
        position = int(over.argmax() if over.any() else errors.argmax())
        around = slice(max(0, position - _AROUND), position + _AROUND + 1)
        place = "BOS" if position == 0 else f"byte {position - 1}"
        self._first = Finding(
            "entropies-differ",
            "fault",
            f"In {sample_id!r} they part at {place}; its largest error is {errors.max():.3f} and "
            f"its mean {errors.mean():.3f}.",
            rows.where(row, position),
            expected[around].astype(float).round(3).tolist(),
            stored[around].astype(float).round(3).tolist(),
            self._likely_cause(tokens, expected, stored),
        )

    def findings(self) -> list[Finding]:
        if (first := self._first) is None:
            return []
        message = f"{self.failed_rows:,} of {self.rows:,} recomputed rows differ. {first.message}"
        return [
            Finding(
                first.code, "fault", message, first.where, first.expected, first.actual, first.hint
            )
        ]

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
        found = next(
            (cause for cause, gap in gaps.items() if self.limits.hold(np.abs(gap()))), None
        )
        return f"Likely cause: {found or 'another model, or other settings'}. Score the text again."
