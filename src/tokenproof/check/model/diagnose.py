"""Cutting a failing input down, and learning on the way what the fault needs."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from tokenproof.base.arrays import relative_error
from tokenproof.check.model import feeds
from tokenproof.check.model.feeds import DECODER_IDS, IDS, MASK, TYPES, Arrays, Case
from tokenproof.check.model.judge import Outcome
from tokenproof.check.model.wiring import Wiring

# To say that a fault starts at some length, shorter inputs must stay within this share of the
# limit.
_CLEAN_SHARE = 0.1
_SAME = 1e-6
_SHORT_ENOUGH_TO_TRACE = 64


@dataclass
class Diagnosis:
    """Two inputs that show the fault: the smallest, and one long enough to locate it."""

    smallest: Case
    traced: Case
    remarks: list[str] = field(default_factory=list)


class Shrinker:
    def __init__(
        self, wiring: Wiring, attempt: Callable[[Case], Outcome], limit: float, failed: Outcome
    ) -> None:
        self._wiring = wiring
        self._attempt = attempt
        self._limit = limit
        self._failed = failed
        self._remarks: list[str] = []

    def diagnose(self, case: Case) -> Diagnosis:
        if case.prefill:
            self._remarks.append("only when decoding step by step")
        case = self._fewest_rows(case)
        if not feeds.has_tokens(case.feed):
            return Diagnosis(case, case, self._remarks)
        traced = case = self._without_types(self._without_padding(case))
        case = self._shortest(case, IDS)
        case = self._shortest(case, DECODER_IDS) if DECODER_IDS in case.feed else case
        is_short = traced.feed[IDS].shape[1] <= _SHORT_ENOUGH_TO_TRACE
        return Diagnosis(case, traced if is_short else case, self._remarks)

    def _fails(self, case: Case, feed: Arrays) -> bool:
        outcome = self._attempt(case._replace(feed=feed))
        return outcome.kind == self._failed.kind and outcome.error > self._limit

    def _fewest_rows(self, case: Case) -> Case:
        if (batch := feeds.batch_size(case.feed) or 1) == 1:
            return case
        row = min(self._failed.row, batch - 1)
        if self._fails(case, alone := feeds.rows_of(case.feed, [row])):
            return case._replace(feed=alone)
        if self._attempt(case._replace(feed=alone)).error <= self._limit:
            self._remarks.append("only in a batch of several")
        pair = feeds.rows_of(case.feed, [0, row or 1])
        return case._replace(feed=pair) if self._fails(case, pair) else case

    def _without_padding(self, case: Case) -> Case:
        real = feeds.real_tokens(case.feed)
        if real.all() or not real.all(axis=0).any():
            return case
        if self._fails(case, unpadded := feeds.columns_of(case.feed, real.all(axis=0))):
            return case._replace(feed=unpadded)
        unmasked = case.feed | {MASK: np.ones_like(case.feed[MASK])}
        # The padded row is also longer, and that may be all that matters.
        if self._fails(case, unmasked):
            return case._replace(feed=unmasked)
        side = "padding" if real[:, 0].all() else "padding on the left"
        self._remarks.append(f"only with {side}")
        if self._ignores(case, unmasked):
            self._remarks.append("the attention mask is ignored")
        return case

    def _without_types(self, case: Case) -> Case:
        if TYPES not in case.feed or not case.feed[TYPES].any():
            return case
        if self._fails(case, untyped := case.feed | {TYPES: np.zeros_like(case.feed[TYPES])}):
            return case._replace(feed=untyped)
        is_ignored = self._ignores(case, untyped)
        self._remarks.append("token types are ignored" if is_ignored else "only with token types")
        return case

    def _ignores(self, case: Case, other: Arrays) -> bool:
        if self._failed.kind != "values":
            return False
        name = self._failed.output
        one, two = (self._wiring(case._replace(feed=feed))[name] for feed in (case.feed, other))
        return relative_error(one, two) < _SAME

    def _shortest(self, case: Case, name: str) -> Case:
        length, is_decoder = case.feed[name].shape[1], name == DECODER_IDS
        is_plain = feeds.real_tokens(case.feed).all() and not np.any(case.feed.get(TYPES, 0))
        if not (is_plain or is_decoder):
            return self._around_a_change(case)

        def cut(kept: int) -> Arrays:
            return feeds.columns_of(case.feed, slice(kept), is_decoder)

        passing = bisect_left(range(1, length), True, key=lambda kept: self._fails(case, cut(kept)))
        if passing and not case.prefill:  # The last token may be to blame, and not its place.
            last = feeds.columns_of(case.feed, slice(passing, passing + 1), is_decoder)
            if self._fails(case, last):
                return case._replace(feed=last)
        if (
            passing
            and self._attempt(case._replace(feed=cut(passing))).error <= _CLEAN_SHARE * self._limit
        ):
            what = "decoder length" if is_decoder else "length"
            self._remarks += [] if case.prefill else [f"only past {what} {passing}"]
        return case._replace(feed=cut(passing + 1))

    def _around_a_change(self, case: Case) -> Case:
        """The two tokens where the mask or the type changes, if they are enough."""
        marks = feeds.real_tokens(case.feed) + 2 * case.feed.get(TYPES, 0)
        for edge in np.flatnonzero(np.diff(marks).any(axis=0)):
            pair = feeds.columns_of(case.feed, slice(edge, edge + 2))
            if feeds.real_tokens(pair).any(axis=1).all() and self._fails(case, pair):
                return case._replace(feed=pair)
        return case
