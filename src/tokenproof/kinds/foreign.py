"""`verify` on data without a manifest: the faults that ruin a run without stopping it."""

from collections import Counter
from dataclasses import replace
from itertools import chain

from msgspec import UNSET

from tokenproof.core.findings import Damaged, Finding, Where, is_ok
from tokenproof.core.hints import Hint
from tokenproof.core.wording import listing
from tokenproof.dataset.dataset import TABLES, Dataset
from tokenproof.dataset.delimiters import Delimiter, with_documents
from tokenproof.dataset.fit import unfit_tokenizer, wrong_width
from tokenproof.dataset.layouts.columns import mask_fields
from tokenproof.dataset.lazy_tokenizer import LazyTokenizer
from tokenproof.dataset.leaks import leaks
from tokenproof.dataset.listing import doubtful_splits
from tokenproof.dataset.split import Split
from tokenproof.dataset.stored import StoredTokens
from tokenproof.kinds.bert.rules import check_records
from tokenproof.kinds.bert.vocabulary import find_vocabulary
from tokenproof.kinds.chat.masks import check_masks
from tokenproof.kinds.tokens.faults import (
    delimiter_faults,
    id_faults,
    padding,
    repeated_files,
    truncation,
)
from tokenproof.kinds.verification import IdFigures, TableFigures, VerifyFigures
from tokenproof.tables.files import first_records
from tokenproof.tokenizer.tokenizer import Tokenizer


class FileFigures(IdFigures, kw_only=True):
    files_by_split: dict[str, list[str]]

    def data_rows(self) -> list[tuple[str, str]]:
        rows = super().data_rows()
        if len(self.files_by_split) > 1:
            rows += [(split, listing(names, 4)) for split, names in self.files_by_split.items()]
        return rows


def verify_files(dataset: Dataset, eot: str | int | None) -> tuple[list[Finding], VerifyFigures]:
    """Token files, and tables of ids or of anything else."""
    findings = doubtful_splits(dataset.files)
    if dataset.kind == TABLES:
        return findings, _check_tables(dataset, eot, findings)
    splits = _sound_splits(dataset, findings)
    if not splits:
        return findings, VerifyFigures()
    checked = ["structure", "width", "padding", "copies"]
    documents = _check_streams(splits, dataset.tokenizer, findings, checked)
    if leak_checks := leaks({name: ids for name, ids in documents.items() if ids.ends is not None}):
        findings += chain.from_iterable(check() for check in leak_checks)
        checked.append("overlap")

    first = splits[0]
    if "vocabulary" not in checked:
        findings.append(_no_vocabulary())
    if "delimiters" not in checked and eot is None and first.mask is None:
        message = "No id stands out as a delimiter: there may be none."
        where, hint = (
            Where(str(first.ids.file_at(0))),
            Hint("Pass {--tokenizer} or {--eot} to check."),
        )
        findings.append(Finding("delimiter-unknown", "warning", message, where, hint=hint))
    counts = [len(ids.ends) for ids in documents.values() if ids.ends is not None]
    return findings, FileFigures(
        layout=first.layout.name,
        dtype=first.ids.dtype.name,
        tokens=sum(map(len, documents.values())),
        documents=sum(counts) if len(counts) == len(splits) else None,
        files_by_split={s.name: [file.path.name for file in s.ids.files] for s in splits},
        checked=list(dict.fromkeys(checked)),
    )


def _sound_splits(dataset: Dataset, findings: list[Finding]) -> list[Split]:
    splits = []
    for name in dataset.splits:
        try:
            split = dataset.splits[name]
            if split.ids.ends is not None:
                split.ids.ends.check()
        except Damaged as damage:
            findings.append(damage.finding)
            continue
        if not len(split.ids):
            where = Where(str(split.ids.file_at(0)))
            findings.append(Finding("no-tokens", "fault", "There are no ids.", where))
        elif not split.layout.is_table and (faults := wrong_width(split.ids)):
            findings += faults  # Ids read at the wrong width would fail everything else.
        else:
            splits.append(split)
    return splits


def _check_streams(
    splits: list[Split], tokenizer: Tokenizer | None, findings: list[Finding], checked: list[str]
) -> dict[str, StoredTokens]:
    """Returns each split's ids, with their documents if those are known."""
    unfit = unfit_tokenizer(splits[0].ids, tokenizer)
    delimiters = [split.delimiter for split in splits]
    if unfit and splits[0].eot is None:
        # That tokenizer's special tokens would make a sound file look cut.
        unaided = (replace(split, tokenizer=LazyTokenizer()).delimiter for split in splits)
        delimiters = [found or own for found, own in zip(unaided, delimiters, strict=True)]
    # Where one stream was cut into files, only the first split shows that delimiters lead.
    leading = {each.id for each in delimiters if each and each.comes_first}
    files = [file for split in splits for file in split.ids.files]
    lengths = Counter(file.length for file in files)
    findings += unfit + repeated_files(files)

    documents = {}
    for split, delimiter in zip(splits, delimiters, strict=True):
        if delimiter and delimiter.id in leading and split.ids.ends is None:
            delimiter = Delimiter(delimiter.id, comes_first=True)
        stored = documents[split.name] = with_documents(split.ids, delimiter)
        findings += id_faults(stored, tokenizer.size if tokenizer else None)
        if tokenizer or stored.dtype.itemsize == 1:
            checked.append("vocabulary")
        findings += padding(stored, delimiter, split.layout.pads_last_file)
        if delimiter:
            # A shard may end inside a document. It has a header, or another file has its length.
            last = stored.files[-1]
            may_end_inside = bool(unfit or last.offset) or lengths[last.length] > 1
            findings += delimiter_faults(split.ids, delimiter, may_end_inside)
            checked.append("delimiters")
        if stored.ends is not None:
            findings += truncation(stored)
            checked.append("lengths")
    return documents


def _check_tables(dataset: Dataset, eot: str | int | None, findings: list[Finding]) -> TableFigures:
    tables, named = dataset.all_tables, dataset.lazy_tokenizer.path
    if not dataset.splits:
        return check_records(
            tables, None if named is None else find_vocabulary(named).ids, findings
        )
    first = first_records(tables)
    if is_masked := first is not None and bool(mask_fields(first)):
        figures = check_masks(tables, dataset.tokenizer, eot, findings)
    else:
        figures = check_records(tables, None, findings)
    # The masks were checked with their ids, so unpacking would only serve to look for leaks.
    if not is_ok(findings) or (is_masked and len(dataset.splits) == 1):
        return figures
    assert figures.checked is not UNSET
    splits = _sound_splits(dataset, findings)
    if not is_masked and splits:
        if tokenizer := dataset.tokenizer:
            findings += unfit_tokenizer(splits[0].ids, tokenizer)
            findings += chain.from_iterable(id_faults(s.ids, tokenizer.size) for s in splits)
            figures.checked.append("vocabulary")
        else:
            findings.append(_no_vocabulary())
    if leak_checks := leaks({split.name: split.ids for split in splits}):
        findings += chain.from_iterable(check() for check in leak_checks)
        figures.checked.append("overlap")
    return figures


def _no_vocabulary() -> Finding:
    message = "The ids were not checked against a vocabulary."
    return Finding("not-checked", "note", message, hint=Hint("Pass {--tokenizer}."))
