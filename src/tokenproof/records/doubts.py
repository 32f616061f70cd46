"""Warnings about inputs that are read, but that were probably not meant as training data."""

import re
from collections.abc import Hashable, Iterable, Iterator

from tokenproof.core.report import Finding, Where
from tokenproof.core.splits import splits_named
from tokenproof.core.wording import count, listing
from tokenproof.records.compression import SUFFIXES
from tokenproof.records.formats import format_by_name
from tokenproof.records.input import Input

_SIDE_FILE = re.compile(
    r"_started_.*|nohup\.out|slurm-.*\.out|.*~"
    r"|.*\.(log|part|partial|crdownload|incomplete|aria2|tmp|temp|lock|bak|orig|swp)",
    re.IGNORECASE | re.DOTALL,
)


def held_out_names(inputs: list[Input]) -> Iterator[Finding]:
    for split in ("train", "val"):
        own = [each.name for each in inputs if each.split == split]
        named = splits_named(own)
        topics = {each.topic for each in named if each and each.split == "train"}
        # A name such as blood_test.txt counts only beside a blood_train.txt.
        other = [
            name
            for name, each in zip(own, named, strict=True)
            if each
            and (not each.topic or each.topic in topics)
            and (each.split == "train") != (split == "train")
        ]
        # Preparing nothing but held-out files is a way to make a validation set.
        if other and (len(other) < len(own) or any(each.split != split for each in inputs)):
            message = (
                f"{count(len(other), 'input')} went into {split}, but the name says otherwise: "
                f"{listing(other)}."
            )
            hint = "Name only the training files, and pass --val-input for the others."
            yield Finding("splits-mixed", "warning", message, hint=hint)


def side_files(found_in_folders: list[Input]) -> Iterator[Finding]:
    """Logs, unfinished downloads, and files of no known format among files of records."""
    names = [each.base_name for each in found_in_folders]
    formats = list(map(format_by_name, names))
    has_records = any(kind not in (None, "text") for kind in formats)
    odd = [
        name
        for name, kind in zip(names, formats, strict=True)
        if _SIDE_FILE.fullmatch(name) or (has_records and kind is None)
    ]
    if 0 < len(odd) < len(names):
        message = f"These were read as data, but look like side files: {listing(odd)}."
        hint = "Move them away, or name the data with a glob such as 'corpus/*.jsonl'."
        yield Finding("side-files", "warning", message, hint=hint)


def repeated_files(inputs: list[Input]) -> Iterator[Finding]:
    """One file under two names, or a file beside its compressed form."""
    files = [each for each in inputs if each.size is not None]
    # The third number of a stamp is the inode, which remote files lack.
    same = repeat_among((each, each.stamp if each.stamp[2] else each.path) for each in files)
    yield from same or repeat_among((each, _unpacked_name(each.name)) for each in files)


def repeat_among(keyed: Iterable[tuple[Input, Hashable]]) -> list[Finding]:
    first_with: dict[Hashable, Input] = {}
    repeats = [
        (each, first)
        for each, key in keyed
        if (first := first_with.setdefault(key, each)) is not each
    ]
    if not repeats:
        return []
    (again, first), others = repeats[0], len(repeats) - 1
    message = f"This input repeats {first.name}, and both were read."
    message += f" Likewise {count(others, 'other input')}." if others else ""
    return [Finding("input-repeated", "warning", message, Where(again.name), hint="Leave one out.")]


def _unpacked_name(name: str) -> str:
    return name.rpartition(".")[0] if name.endswith(SUFFIXES) else name
