"""Which files of a folder belong to another split, going by their names."""

import os

from tokenproof.base.splits import NamedSplit, split_named, topic_of
from tokenproof.inputs.discovery import Listing
from tokenproof.inputs.formats import holds_records, suffix_of
from tokenproof.inputs.input import Input
from tokenproof.inputs.selection import matches

# A tree is a corpus of splits if files named after splits hold this share of its bytes.
_NEARLY_ALL = 0.9
_SAVED_SPLITS = "dataset_dict.json"


def of_another_split(own: Listing, include: list[str]) -> list[Input]:
    """The files named for another split: record files, and texts with a counterpart in this one."""
    named = {file.name: split_named(file.inner_path or "") for file in own.files}
    for_training = own.split == "train"
    suspects = [
        file
        for file in own.files
        if (word := named[file.name]) and (word.split == "train") != for_training
    ]
    # A glob that spells the split's word asks for those files.
    spelt = [glob for glob in include if split_named(glob)]
    suspects = [f for f in suspects if not any(matches(g, f.inner_path or "") for g in spelt)]
    if not suspects:
        return _other_saved_splits(own) if for_training and not spelt else []

    others = [file for file in own.files if not named[file.name]]
    is_all_split = _bytes(others) <= (1 - _NEARLY_ALL) * _bytes(own.files)
    counterparts = {
        _kind(file, word)
        for file in own.files
        if (word := named[file.name]) and (word.split == "train") == for_training
    }
    # A single text or series of shards without a split word, such as input.txt, is a counterpart.
    lone = {(os.path.dirname(file.name), topic_of(file.base_name)) for file in others}

    def is_evident(file: Input) -> bool:
        word = named[file.name]
        assert word
        if not file.is_text and (own.name or holds_records(file.name)):
            return True
        is_data = suffix_of(file.name) in ("", ".txt") or holds_records(file.name)
        if _kind(file, word) in counterparts:
            return is_data or is_all_split
        if counterparts or len(lone) != 1 or not is_data:
            return False
        [(folder, topic)] = lone
        return folder == os.path.dirname(file.name) and word.topic in ((), topic)

    return list(filter(is_evident, suspects))


def _kind(file: Input, word: NamedSplit) -> tuple[tuple[str, ...], str]:
    """What a file has in common with its counterpart in another split."""
    return word.topic, "records" if holds_records(file.name) else suffix_of(file.name)


def _bytes(files: list[Input]) -> int:
    return sum(file.size or 0 for file in files)


def _other_saved_splits(own: Listing) -> list[Input]:
    """`save_to_disk` puts each split in a folder, which may have any name."""
    saved = {os.path.dirname(path) for path in own.left_out if path.endswith(_SAVED_SPLITS)}
    folders = {file.name: os.path.dirname(file.name) for file in own.files}
    inside = [file for file in own.files if os.path.dirname(folders[file.name]) in saved]
    if len({folders[file.name] for file in inside}) < 2:
        return []
    return [file for file in inside if os.path.basename(folders[file.name]) != "train"]
