"""Judging an engine's outputs: each sample by itself, and only where there are real tokens."""

import math
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenproof.base.arrays import differing, relative_error
from tokenproof.check.model import feeds
from tokenproof.check.model.feeds import DECODER_IDS, Arrays, Case
from tokenproof.check.model.original import Original

LIMITS = {"float32": 1e-4, "float16": 5e-3, "bfloat16": 2e-2}
# A logit near zero has no meaningful relative error, so its size counts as this share of the usual.
_LEAST_SHARE_OF_USUAL = 0.25


class Outcome(NamedTuple):
    """The worst result of a case. Unless its kind is `values`, the `error` is infinite."""

    kind: Literal["values", "not-finite", "shape", "rejected"]
    error: float
    output: str = ""
    row: int = 0
    detail: str = ""


class Judge:
    def __init__(self, original: Original, typical: Case, simplest: Case) -> None:
        tried = [(case.feed, original(case.feed)) for case in (typical, simplest)]
        outputs = tried[0][1]
        self._usual = {name: _usual_size(values) for name, values in outputs.items()}
        self._per_token = {
            name for name in outputs if all(_follows_tokens(name, *each) for each in tried)
        }

    def samples(self, name: str, values: NDArray[Any], feed: Arrays) -> Iterator[NDArray[Any]]:
        if not values.ndim or len(values) != feeds.batch_size(feed):
            yield values
        elif name in self._per_token and not (real := feeds.real_tokens(feed)).all():
            yield from (row[kept] for row, kept in zip(values, real, strict=True))
        else:
            yield from values

    def outcome(self, feed: Arrays, expected: Arrays, actual: Arrays) -> Outcome:
        each = [
            o for name in actual for o in self._outcomes(name, feed, expected[name], actual[name])
        ]
        return max(each, key=lambda outcome: outcome.error, default=Outcome("values", 0))

    def _outcomes(
        self, name: str, feed: Arrays, expected: NDArray[Any], actual: NDArray[Any]
    ) -> Iterator[Outcome]:
        if expected.shape != actual.shape:
            detail = f"has shape {actual.shape}, not {expected.shape}"
            yield Outcome("shape", math.inf, name, detail=detail)
            return
        # NaN is a fault at padded positions too, since the next layer or a pooling step would
        # spread it.
        if (
            not np.isfinite(actual).all()
            and (bad := ~np.isfinite(actual) & differing(expected, actual)).any()
        ):
            place = tuple(map(int, np.argwhere(np.atleast_1d(bad))[0]))
            detail = f"is {np.atleast_1d(actual)[place]} at {list(place)}"
            yield Outcome("not-finite", math.inf, name, place[0] * (len(actual.shape) > 0), detail)
            return
        floor = _LEAST_SHARE_OF_USUAL * self._usual[name]
        sides = (self.samples(name, values, feed) for values in (expected, actual))
        for row, (ours, theirs) in enumerate(zip(*sides, strict=True)):
            if expected.dtype.kind == "f":
                yield Outcome("values", relative_error(ours, theirs, floor), name, row)
            else:
                yield Outcome(
                    "values", float(differing(np.ravel(ours), np.ravel(theirs)).any()), name, row
                )


def _follows_tokens(name: str, feed: Arrays, outputs: Arrays) -> bool:
    is_decoders = DECODER_IDS in feed and not name.startswith("encoder")
    has_shape = feeds.has_tokens(feed) and outputs[name].shape[:2] == feed[feeds.IDS].shape
    return has_shape and not is_decoders


def _usual_size(values: NDArray[Any]) -> float:
    """The median size of the values. Masked logits of -1e9 would swamp a mean."""
    finite = np.abs(values.ravel()[:: max(1, values.size // 10_000)].astype(np.float64))
    finite = finite[np.isfinite(finite)]
    return float(np.median(finite)) if finite.size else 0.0
