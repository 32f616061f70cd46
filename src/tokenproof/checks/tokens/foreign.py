"""`verify` on token files with no manifest: the faults that ruin a run without stopping it."""

from collections import Counter

from tokenproof.checks.tokens.boundaries import boundary_findings
from tokenproof.checks.tokens.ids import id_findings
from tokenproof.checks.tokens.leaks import overlap
from tokenproof.checks.tokens.lengths import truncation
from tokenproof.checks.tokens.repeats import copies, padding
from tokenproof.core.report import Damaged, Finding, Report, Where
from tokenproof.datasets.delimiters import Delimiter, with_documents
from tokenproof.datasets.fit import misfit, width_faults
from tokenproof.datasets.reading import Reading
from tokenproof.datasets.tokens import TokenDataset
from tokenproof.layouts.listing import doubtful_splits
from tokenproof.layouts.stored import StoredTokens


def verify_foreign(dataset: TokenDataset, reading: Reading, is_eot_given: bool) -> Report:
    dataset, report = dataset.suggesting(reading.size), Report()
    checked = ["structure", "width", "padding", "copies"]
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
            splits[name] = stored
    unfit = [finding for stored in list(splits.values())[:1] for finding in misfit(stored, reading)]
    delimiters = {name: reading.delimiter(stored) for name, stored in splits.items()}
    if (
        unfit and not is_eot_given
    ):  # That tokenizer's special tokens would make a sound file look cut.
        delimiters = {
            name: Reading().delimiter(splits[name]) or own for name, own in delimiters.items()
        }
    # Where one stream was cut into files, only the first split shows that delimiters lead.
    leading = {each.id for each in delimiters.values() if each and each.comes_first}
    files = [file for stored in splits.values() for file in stored.files]
    lengths = Counter(file.length for file in files)
    report.findings += unfit + doubtful_splits(dataset.files) + copies(files)
    for name, stored in splits.items():
        if (delimiter := delimiters[name]) and delimiter.id in leading and stored.ends is None:
            delimiter = Delimiter(delimiter.id, comes_first=True)
        # A file may end inside a document if it is a shard: it has a header, or another file has
        # its length.
        may_end_inside = (
            bool(unfit or stored.files[-1].offset) or lengths[stored.files[-1].length] > 1
        )
        splits[name] = _check_split(stored, delimiter, may_end_inside, reading, report, checked)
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
            "files_by_split": {
                name: [file.path.name for file in s.files] for name, s in splits.items()
            },
            "checked": list(dict.fromkeys(checked)),
        }
        report.findings += _gaps(first, reading, checked)
    return report


def _check_split(
    stored: StoredTokens,
    delimiter: Delimiter | None,
    may_end_inside: bool,
    reading: Reading,
    report: Report,
    checked: list[str],
) -> StoredTokens:
    documents = with_documents(stored, delimiter)
    report.findings += id_findings(documents, reading.size)
    checked += ["vocabulary"] if reading.size or stored.dtype.itemsize == 1 else []
    report.findings += padding(documents, delimiter.id if delimiter else None)
    if delimiter:
        report.findings += boundary_findings(stored, delimiter, may_end_inside)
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
