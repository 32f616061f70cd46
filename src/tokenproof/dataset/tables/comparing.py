"""Compares two streams of records: how many differ in each field, and which differs first."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from tokenproof.base.arrays import differing, first_difference
from tokenproof.base.findings import Finding, Where
from tokenproof.base.wording import count, listing
from tokenproof.dataset.tables.columns import ABSENT, Column, Records

_TEXT_CONTEXT = 30
# The limit for explaining a difference by order, which takes a second pass and 8 bytes a record.
MOST_RECORDS = 20_000_000


class FieldDifference(NamedTuple):
    """`expected` and `actual` are each side's values around `position`, or else their shapes."""

    record: int
    field: str
    position: int | None
    expected: Any
    actual: Any
    detail: str


@dataclass
class RecordComparison:
    atol: float = 0.0
    counts: tuple[int, int] = (0, 0)
    records_differing: int = 0
    by_field: Counter[str] = field(default_factory=Counter)
    names: tuple[dict[str, None], dict[str, None]] = field(default_factory=lambda: ({}, {}))
    first: FieldDifference | None = None
    # The smallest atol under which no float would differ.
    largest_gap: float = 0.0

    def run(self, a: Iterable[Records], b: Iterable[Records]) -> "RecordComparison":
        for left, right in _in_step(iter(a), iter(b)):
            for names, records in zip(self.names, (left, right), strict=True):
                names.update(dict.fromkeys(records.columns if records else ()))
            if left and right:
                self._compare(left, right)
            self.counts = (
                self.counts[0] + (left.count if left else 0),
                self.counts[1] + (right.count if right else 0),
            )
        return self

    def _compare(self, left: Records, right: Records) -> None:
        names = dict.fromkeys([*left.columns, *right.columns])
        wrong = {name: self._differing(left.column(name), right.column(name)) for name in names}
        self.by_field.update({name: int(mask.sum()) for name, mask in wrong.items()})
        in_any = np.logical_or.reduce([np.zeros(left.count, bool), *wrong.values()])
        self.records_differing += int(in_any.sum())
        if self.first is None and in_any.any():
            record = int(in_any.argmax())
            name = next(name for name, mask in wrong.items() if mask[record])
            found = _describe(left.column(name), right.column(name), record, self.atol)
            self.first = FieldDifference(self.counts[0] + record, name, *found)

    def _differing(self, left: Column, right: Column) -> NDArray[np.bool_]:
        lengths = np.diff(left.offsets)
        wrong: NDArray[np.bool_] = lengths != np.diff(right.offsets)
        if left.forms is not None or right.forms is not None:
            wrong |= [left.form(n) != right.form(n) for n in range(len(wrong))]
        ours, theirs = left.values, right.values
        if wrong.any():
            ours, theirs = (c.values[np.repeat(~wrong, np.diff(c.offsets))] for c in (left, right))
            lengths = lengths * ~wrong
        if (places := np.flatnonzero(differing(ours, theirs, self.atol))).size:
            wrong[np.searchsorted(np.cumsum(lengths), places, "right")] = True
            if ours.dtype.kind == theirs.dtype.kind == "f":
                gaps = np.abs(ours[places].astype(np.float64) - theirs[places])
                largest = float(np.nan_to_num(gaps, nan=np.inf).max())
                self.largest_gap = max(self.largest_gap, largest)
        return wrong


def _in_step(
    a: Iterator[Records], b: Iterator[Records]
) -> Iterator[tuple[Records | None, Records | None]]:
    """Batches of equal size, and then the rest of the longer side alone."""
    left, right = next(a, None), next(b, None)
    while left and right:
        count = min(left.count, right.count)
        yield left.part(0, count), right.part(0, count)
        left = left.part(count, left.count) if count < left.count else next(a, None)
        right = right.part(count, right.count) if count < right.count else next(b, None)
    while left or right:
        yield left, right
        left, right = left and next(a, None), right and next(b, None)


def _describe(
    left: Column, right: Column, record: int, atol: float
) -> tuple[int | None, Any, Any, str]:
    ours, theirs = left.of(record), right.of(record)
    if left.form(record) != right.form(record):
        forms = (c.form(record) or f"length {len(c.of(record))}" for c in (left, right))
        return None, *forms, "They are not of one shape."  # type: ignore[return-value]
    is_one_value = len(ours) == 1 and len(theirs) == 1
    if is_one_value and isinstance(ours[0], bytes) and isinstance(theirs[0], bytes):
        texts = [np.frombuffer(side[0], np.uint8) for side in (ours, theirs)]
        found = first_difference(texts[0], texts[1])
        assert found
        around = slice(max(0, found.position - _TEXT_CONTEXT), found.position + _TEXT_CONTEXT)
        expected, actual = _shown(ours[0][around]), _shown(theirs[0][around])
        return found.position, expected, actual, "Positions count bytes."
    found = first_difference(ours, theirs, atol)
    assert found
    detail = f"The values shown start at position {found.start}."
    if len(ours) != len(theirs):
        detail = f"Its lengths are {len(ours):,} and {len(theirs):,}. {detail}"
    return found.position, [*map(_shown, found.expected)], [*map(_shown, found.actual)], detail


def _shown(value: object) -> object:
    """The value in a form that JSON can hold."""
    if isinstance(value, bytes):
        return value[:200].decode(errors="backslashreplace")
    return str(value) if isinstance(value, float) and not np.isfinite(value) else value


def record_hashes(batches: Iterable[Records], skip_floats: bool = False) -> NDArray[np.uint64]:
    """Equal values hash alike, whatever their width."""
    found = [np.empty(0, np.uint64)]
    for records in batches:
        hashes = [0] * records.count
        for name in sorted(records.columns):
            values, offsets, _ = column = records.columns[name]
            if values.dtype.kind == "f" and skip_floats:
                values = np.zeros(len(values))
            elif values.dtype != object:
                # Adding zero turns -0.0 into 0.0, so that both hash alike.
                values = values.astype(np.float64) + 0.0
            for number, (start, stop) in enumerate(pairwise(offsets.tolist())):
                if column.form(number) != ABSENT:
                    own = values[start:stop]
                    data = repr(own.tolist()).encode() if own.dtype == object else own.data
                    hashes[number] = xxhash.xxh3_64_intdigest(data, hashes[number])
        found.append(np.array(hashes, np.uint64))
    return np.concatenate(found)


def explain_order(
    a: NDArray[np.uint64], b: NDArray[np.uint64], names: tuple[str, str]
) -> list[Finding]:
    if len(a) == len(b):
        if np.array_equal(a, b) or not np.array_equal(np.sort(a), np.sort(b)):
            return []
        moved = np.flatnonzero(a != b)
        first, now = int(moved[0]), int(moved[b[moved] == a[moved[0]]][0])
        message = (
            f"The records are the same, but in another order: A's record {first} is B's {now}."
        )
        hint = "Look for a shuffle, another seed, or files read in another order."
        return [Finding("order-differs", "fault", message, hint=hint)]
    (longer, label, name), (shorter, other, _) = sorted(
        zip((a, b), "AB", names, strict=True), key=lambda side: -len(side[0])
    )
    if (missing := _missing(longer, shorter)) is None:
        return []
    shift = "after them nothing follows" if missing[0] == len(shorter) else "the rest is shifted"
    message = (
        f"{other} is {label} with {count(len(missing), 'record')} missing ({listing(missing)}); "
        f"{shift}, and otherwise they are the same."
    )
    return [Finding("records-missing", "fault", message, Where(name, record=missing[0]))]


def _missing(longer: NDArray[np.uint64], shorter: NDArray[np.uint64]) -> list[int] | None:
    """The records to drop from `longer` to get `shorter`. None if dropping cannot give it."""
    missing, matched = [], 0
    for number, value in enumerate(longer):
        if matched < len(shorter) and value == shorter[matched]:
            matched += 1
        else:
            missing.append(number)
            if len(missing) > len(longer) - len(shorter):
                return None
    return missing
