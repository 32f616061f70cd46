"""`verify` on token files with no manifest: the faults that ruin a run without stopping it."""

from tokenproof.checks.tokens.boundaries import boundary_findings
from tokenproof.checks.tokens.ids import id_findings, width_faults
from tokenproof.checks.tokens.lengths import truncation
from tokenproof.checks.tokens.overlap import overlap
from tokenproof.checks.tokens.reading import Reading, with_documents
from tokenproof.core.files import StrPath
from tokenproof.core.report import Damaged, Finding, Report, Where
from tokenproof.datasets.tokens import TokenDataset
from tokenproof.layouts.stored import StoredTokens


def verify_foreign(
    dataset: TokenDataset, tokenizer: StrPath | None, eot: str | int | None
) -> Report:
    reading = Reading.of(tokenizer, eot)
    dataset, report = dataset.suggesting(reading.size), Report()
    checked = ["structure", "width"]
    splits: dict[str, StoredTokens] = {}
    for name in dataset.splits:
        try:
            stored = dataset.open(name)
            if stored.ends is not None:
                stored.ends.check()
        except Damaged as damage:
            report.findings.append(damage.finding)
            continue
        if not len(stored):
            where = Where(str(stored.file_at(0)))
            report.findings.append(Finding("no-tokens", "fault", "There are no ids.", where))
        elif faults := width_faults(stored):
            report.findings += faults  # Ids read at the wrong width would fail everything else.
        else:
            splits[name] = _check_split(stored, reading, report, checked)
    with_ends = {name: stored for name, stored in splits.items() if stored.ends is not None}
    if (train := with_ends.pop("train", None)) is not None:
        for name, stored in with_ends.items():
            report.findings += overlap(train, stored, name)
            checked.append("overlap")
    if splits:
        first = next(iter(splits.values()))
        has_documents = all(stored.ends is not None for stored in splits.values())
        report.stats = {
            "layout": first.layout,
            "dtype": first.dtype.name,
            "tokens": sum(map(len, splits.values())),
            "documents": sum(len(s.ends or ()) for s in splits.values()) if has_documents else None,
            "checked": list(dict.fromkeys(checked)),
        }
        report.findings += _gaps(first, reading, checked)
    return report


def _check_split(
    stored: StoredTokens, reading: Reading, report: Report, checked: list[str]
) -> StoredTokens:
    delimiter = reading.delimiter(stored)
    documents = with_documents(stored, delimiter)
    report.findings += id_findings(documents, reading.size)
    checked += ["vocabulary"] if reading.size or stored.dtype.itemsize == 1 else []
    if delimiter:
        report.findings += boundary_findings(stored, delimiter)
        checked.append("delimiters")
    if documents.ends is not None:
        report.findings += truncation(documents)
        checked.append("lengths")
    return documents


def _gaps(stored: StoredTokens, reading: Reading, checked: list[str]) -> list[Finding]:
    """Say what could not be checked, so that "ok" is not taken for more than it is."""
    gaps = []
    if "vocabulary" not in checked:
        message = "The ids were not checked against a vocabulary."
        gaps.append(Finding("not-checked", "note", message, hint="Pass --tokenizer."))
    if "delimiters" not in checked and reading.delimiters is None:
        message = "No id stands out as a delimiter: there may be none."
        where, hint = Where(str(stored.file_at(0))), "Pass --tokenizer or --eot to check."
        gaps.append(Finding("delimiter-unknown", "warning", message, where, hint=hint))
    return gaps
