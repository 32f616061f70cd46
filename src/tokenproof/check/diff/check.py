"""The verdict of `diff`, and its wording."""

import math
from collections import Counter
from collections.abc import Iterator
from itertools import islice

from numpy.typing import DTypeLike

from tokenproof.base.arguments import bad_argument, idle_flag
from tokenproof.base.arrays import smallest_tolerance
from tokenproof.base.files import StrPath
from tokenproof.base.findings import Finding, Where, is_ok
from tokenproof.base.hints import Hint
from tokenproof.base.report.keywords import hints_name_keywords
from tokenproof.base.report.report import Figures, Report
from tokenproof.base.report.summary import Summary
from tokenproof.base.storage.paths import as_path
from tokenproof.base.wording import clip, count, listing
from tokenproof.check.diff.sides import Side, comparable, sides_of
from tokenproof.dataset.opening import find_dataset
from tokenproof.dataset.tables.columns import UNNAMED, Records
from tokenproof.dataset.tables.comparing import (
    MOST_RECORDS,
    RecordComparison,
    explain_order,
    record_hashes,
)


class DiffFigures(Figures, kw_only=True):
    formats: list[str]
    records: list[int]
    records_compared: int
    records_differing: int
    differing_by_field: dict[str, int]

    def summary(self, findings: list[Finding]) -> Summary:
        sides = zip("AB", self.formats, self.records, strict=True)
        rows = [(label, f"{kind}, {count(records, 'record')}") for label, kind, records in sides]
        if is_ok(findings):
            rows.append(("fields", listing(self.differing_by_field)))
            return Summary(f"SAME: all {self.records_compared:,} records are equal.", rows)
        for name, number in islice(self.differing_by_field.items(), 40):
            state = f"differs in {count(number, 'record')}" if number else "same"
            rows.append((clip(name, 40), state))
        return Summary("DIFFERENT: expected values are A's, actual ones B's.", rows)


@hints_name_keywords
def diff(
    a: StrPath,
    b: StrPath,
    *,
    atol: float = 0.0,
    dtype: DTypeLike | None = None,
    eot: int | None = None,
) -> Report:
    """Compare two datasets record by record, in any two formats.

    Integer width and leading axes of length 1 do not count; nothing is broadcast. Floats may
    differ by `atol`. `dtype` and `eot` are for bare token files. A dataset that cannot be read
    raises `tokenproof.Error`.
    """
    if not (isinstance(atol, int | float) and 0 <= atol < math.inf):
        raise bad_argument(Hint("{--atol} must be zero or more; got {!r}.", atol))
    ours, theirs = (sides_of(find_dataset(as_path(each), None, dtype, eot)) for each in (a, b))
    if len(ours) == len(theirs) == 1:
        ours, theirs = ({"train": next(iter(sides.values()))} for sides in (ours, theirs))
    report = Report()
    if all(side.tokens is None for sides in (ours, theirs) for side in sides.values()):
        given = [flag for flag, value in (("--dtype", dtype), ("--eot", eot)) if value is not None]
        report.findings += [idle_flag(flag, "neither side is a token file") for flag in given]
    for split in sorted(ours.keys() ^ theirs.keys()):
        message = f"Only {'A' if split in ours else 'B'} has a {split} split."
        hint = "Name its files to compare less."
        report.findings.append(Finding("split-missing", "fault", message, hint=hint))
    results = [_diff_sides(ours[s], theirs[s], atol, report) for s in ours if s in theirs]
    by_field: Counter[str] = Counter()
    for result in results:
        by_field.update(result.by_field)
    report.figures = figures = DiffFigures(
        formats=[next(iter(sides.values())).format for sides in (ours, theirs)],
        records=[sum(result.counts[side] for result in results) for side in (0, 1)],
        records_compared=sum(min(result.counts) for result in results),
        records_differing=sum(result.records_differing for result in results),
        differing_by_field=dict(by_field),
    )
    if report.ok and not figures.records_compared:
        message = "Neither side has any record to compare."
        report.findings.append(Finding("no-records", "fault", message))
    return report


def _first_difference(result: RecordComparison, side: Side) -> list[Finding]:
    if (first := result.first) is None:
        return []
    file, in_file = side.file_of(first.record)
    place = "" if in_file == first.record else f" It is record {in_file} of that file."
    message = (
        f"{result.records_differing:,} of {min(result.counts):,} records differ, and this is "
        f"the first.{place} {first.detail}"
    )
    where = Where(file, record=first.record, field=first.field, position=first.position)
    gap, hint = result.largest_gap, None
    if 0 < gap < math.inf:
        tolerance = smallest_tolerance(gap)
        hint = Hint("Floats are up to {:.3g} apart; {--atol} {:g} allows that.", gap, tolerance)
    return [Finding("values-differ", "fault", message, where, first.expected, first.actual, hint)]


def _diff_sides(a: Side, b: Side, atol: float, report: Report) -> RecordComparison:
    a, b, notes = comparable(a, b)
    # A format without field names has one field, which is matched with the other side's only field.
    rename = any(side.tokens is not None or side.format == "npy" for side in (a, b))
    left, right = (_named_alike(side.batches(), rename) for side in (a, b))
    result = RecordComparison(atol).run(left, right)
    findings = _first_difference(result, b)
    if result.counts[0] != result.counts[1]:
        message = "A has {:,} records and B has {:,}.".format(*result.counts)
        _, longer = max(zip(result.counts, (a.name, b.name), strict=True))
        where = Where(longer, record=min(result.counts))
        findings.append(Finding("count-differs", "fault", message, where, *result.counts))
    lone = [
        [name for name in own if name not in other]
        for own, other in (result.names, result.names[::-1])
    ]
    if any(lone) and all(result.counts):
        sides = (
            f"only {label} has {listing(names)}"
            for label, names in zip("AB", lone, strict=True)
            if names
        )
        findings.append(Finding("fields-differ", "fault", f"Of the fields, {' and '.join(sides)}."))
    elif findings and all(result.counts) and max(result.counts) <= MOST_RECORDS:
        hashes = [record_hashes(side.batches(), skip_floats=atol > 0) for side in (a, b)]
        findings += explain_order(hashes[0], hashes[1], (a.name, b.name))
    report.findings += findings + [note for note in notes if note not in report.findings]
    return result


def _named_alike(batches: Iterator[Records], rename: bool) -> Iterator[Records]:
    for records in batches:
        if rename and len(records.columns) == 1:
            records = Records(records.count, {UNNAMED: next(iter(records.columns.values()))})
        yield records
