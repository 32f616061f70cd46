"""`inspect`: what a token dataset holds."""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from tokenproof.checks.chat.inspection import inspect_chat
from tokenproof.checks.inputs import source_of
from tokenproof.checks.tokens.lengths import describe_lengths, length_counts
from tokenproof.core.arguments import bad_argument, idle_flag, require_integer
from tokenproof.core.files import StrPath, system_errors
from tokenproof.core.keywords import hints_name_keywords
from tokenproof.core.report import Finding, Report
from tokenproof.core.wording import count
from tokenproof.datasets.chat import ChatFolder
from tokenproof.datasets.delimiters import with_documents
from tokenproof.datasets.documents import Documents
from tokenproof.datasets.opening import open_dataset
from tokenproof.datasets.reading import Reading, reading_of
from tokenproof.datasets.tables import Tables
from tokenproof.datasets.tokens import TokenDataset
from tokenproof.encoders.spelling import spelt_tokens, whole_characters
from tokenproof.layouts.listing import doubtful_splits
from tokenproof.layouts.stored import StoredTokens
from tokenproof.storage.paths import as_path

_PREVIEW_TOKENS = 200
_MOST_TOKENS_MARKED, _MOST_TOKENS_SHOWN = 20_000, 1_000_000


@hints_name_keywords
def inspect(
    path: StrPath,
    *,
    document: int | None = None,
    split: str = "train",
    tokenizer: StrPath | None = None,
    dtype: DTypeLike | None = None,
    eot: str | int | None = None,
) -> Report:
    """The layout, width, counts and document lengths of any token dataset, and one document.

    Without `document`, the start of the first is shown. For chat data, a document is a sequence,
    and its trained tokens are marked. A damaged dataset raises `tokenproof.Error`.
    """
    if document is not None:
        document = require_integer("--document", document, 0)
    report = Report()
    with system_errors(place := as_path(path)):
        opened = open_dataset(place, dtype)
        if isinstance(opened, ChatFolder) or (isinstance(opened, Tables) and opened.are_chats()):
            report = inspect_chat(opened, document, split, tokenizer)
            given = (
                flag for flag, value in (("--dtype", dtype), ("--eot", eot)) if value is not None
            )
            report.findings += [idle_flag(flag, "it is for token files") for flag in given]
            return report
        dataset = opened.as_tokens(dtype)
        folder = dataset.folder
        reading = reading_of(folder, tokenizer, report) if folder else Reading.of(tokenizer, eot)
        report.findings += doubtful_splits(dataset.files)
        if folder and eot is not None:
            report.findings.append(idle_flag("--eot", "the manifest says where documents end"))
        dataset = dataset.suggesting(reading.size)
        splits = {name: _open(dataset, name, reading) for name in dataset.splits}
        shown = dataset.split_name(split if split != "train" else dataset.splits[0])
        figures = {name: _figures(stored) for name, stored in splits.items()}
        documents = [figure["documents"] for figure in figures.values()]
        recorded = folder.manifest.tokenizer if folder else None
        report.stats = {
            "path": str(dataset.path),
            "layout": splits[shown].layout,
            "dtype": splits[shown].dtype.name,
            "tokenizer": (recorded.name if recorded else "bytes") if folder else None,
            "tokens": sum(map(len, splits.values())),
            "documents": None if None in documents else sum(documents),
            "splits": figures,
            "document": {"split": shown, **_document(splits[shown], document, reading)},
        }
        if folder and len(splits[shown]):
            source = source_of(Documents(dataset, shown), document, report)
            report.stats["document"]["source"] = source._asdict()
    if report.stats["document"]["text"] is None and "not-decoded" not in [
        f.code for f in report.findings
    ]:
        hint = "Pass --tokenizer with the one that made them."
        message = (
            "The ids do not fit the tokenizer." if reading.size else "The ids were not decoded."
        )
        report.findings.append(Finding("not-decoded", "note", message, hint=hint))
    return report


def _open(dataset: TokenDataset, split: str, reading: Reading) -> StoredTokens:
    stored = dataset.open(split)
    if stored.ends is None:
        return with_documents(stored, reading.delimiter(stored))
    stored.ends.check()
    return stored


def _figures(stored: StoredTokens) -> dict[str, Any]:
    return {
        "files": len(stored.files),
        "tokens": len(stored),
        "documents": None if stored.ends is None else len(stored.ends),
        "lengths": describe_lengths(length_counts(stored)),
    }


def _document(stored: StoredTokens, number: int | None, reading: Reading) -> dict[str, Any]:
    if number is not None and stored.ends is None:
        cause = "No index or known delimiter says where documents are."
        raise bad_argument(cause, "Pass --tokenizer or --eot.")
    if number is not None and number >= len(stored.ends or ()):
        held = count(len(stored.ends or ()), "document")
        raise bad_argument(f"There is no document {number}: the split has {held}, counted from 0.")
    first = number or 0
    start, stop = stored.bounds(first, first + 1).tolist() if stored.ends else (0, len(stored))
    most = _PREVIEW_TOKENS if number is None else _MOST_TOKENS_SHOWN
    ids = stored.read(start, min(stop, start + most))
    text, pieces = reading.text(ids), []
    if text is not None and len(ids) < stop - start:
        whole = whole_characters(
            ids.tolist(), lambda some: reading.text(np.array(some, ids.dtype)) or ""
        )
        text = reading.text(ids := ids[: len(whole)])
    if text is not None and reading.tokenizer and len(ids) <= _MOST_TOKENS_MARKED:
        done = 0
        for spelt, tokens in spelt_tokens(ids.tolist(), reading.tokenizer.decode):
            pieces.append({"text": spelt, "ids": ids[done : done + tokens].tolist()})
            done += tokens
    return {
        "number": first if stored.ends else None,
        "tokens": stop - start,
        "ids": ids.tolist(),
        "text": text,
        "pieces": pieces,
    }
