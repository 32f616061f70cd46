"""Keeping a folder's held-out files and copies out of the training data, before any is read."""

import os
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from functools import partial
from itertools import islice
from typing import TypeVar

import xxhash

from tokenproof.core.files import system_errors
from tokenproof.core.findings import Error, Finding, Where
from tokenproof.core.hints import Hint
from tokenproof.core.splits import split_named, topic_of
from tokenproof.core.wording import count, listing
from tokenproof.records.ambiguities import FolderFormats, ignoring, repeated_input
from tokenproof.records.batch import Unreadable
from tokenproof.records.compression import compression_of, decompressed, without_compression
from tokenproof.records.discovery import Discovery
from tokenproof.records.formats import format_by_name, holds_records
from tokenproof.records.input import Input
from tokenproof.records.side_files import is_code
from tokenproof.records.streams import buffers_of, peek, regrouped
from tokenproof.storage.paths import AnyPath, overlapped

# Shorter text files, such as an empty __init__.py, are equal by chance.
_SHORTEST_COPY_BYTES = 64
_HEAD_BYTES = 4096
# A folder with more code than this is a source tree.
_CODE_SHARE = 0.5
_MARKUP = (".md", ".rst", ".html")
_SAVED_SPLITS = "dataset_dict.json"

Item = TypeVar("Item")


def screened(found: Discovery, has_val_input: bool) -> tuple[list[Input], list[Finding]]:
    """The inputs to read, and notes on those that were left out.

    `has_val_input` says whether the running command has that flag.
    """
    inputs = found.inputs
    # The copies of one file, by their places. Two mentions of one file compare as equal.
    copies = _copies(inputs)
    moved = {n for group in copies for n in group if inputs[n].split != _owner(inputs, group)}
    kept = [each for n, each in enumerate(inputs) if n not in moved]
    _require_training_data(inputs, kept)
    _require_named_splits(kept, found, has_val_input)

    repeated: dict[int, int] = {}
    for group in copies:
        own = [n for n in group if n not in moved]
        original = min(own, key=lambda n: len(inputs[n].base_name))
        repeated |= {n: original for n in own if n != original}
    kept = [each for n, each in enumerate(inputs) if n not in moved and n not in repeated]
    _require_no_twins(kept)

    notes = []
    if moved:
        names = listing(inputs[n].name for n in sorted(moved))
        message = f"These were given for both splits, and went into only one: {names}."
        notes.append(Finding("splits-separated", "note", message))
    if repeated:
        pairs = (f"{inputs[copy].name} of {inputs[n].name}" for copy, n in repeated.items())
        message = f"Left out {count(len(repeated), 'copy', 'copies')}: {listing(pairs, 4)}."
        notes.append(Finding("input-repeated", "note", message))
    return kept, notes


def require_one_format(inputs: list[Input]) -> None:
    """As far as the names show it, before any work. The ledger checks the contents."""
    formats = FolderFormats()
    for each in inputs:
        if format_by_name(each.name) or is_code(each.name):
            formats.add(each, is_text=not holds_records(each.name))


def _owner(inputs: list[Input], copies: list[int]) -> str:
    """The split that gets a file. Naming the file outranks naming its folder; then val wins."""
    ranked = (inputs[n] for n in copies)
    return min(ranked, key=lambda each: (each.inner_path is not None, each.split == "train")).split


def _require_training_data(given: list[Input], kept: list[Input]) -> None:
    for lost in {each.split for each in given} - {each.split for each in kept}:
        cause = f"Every {lost} input was also given for the other split, so none is left."
        raise Error("splits-mixed", cause, hint="Give each split files of its own.")


def _require_named_splits(inputs: list[Input], found: Discovery, has_val_input: bool) -> None:
    """Raise if a folder puts a file into another split than its name says."""
    topics = _training_topics(inputs)
    saved = {path.parent.absolute() for path in found.passed_over if path.name == _SAVED_SPLITS}
    for group in _grouped(inputs, lambda each: each.found_by and (each.split, each.found_by), 1):
        split, folder = group[0].split, group[0].found_by or ""
        code_files = sum(is_code(each.name) for each in group)
        is_source_tree = code_files > _CODE_SHARE * len(group)
        wrong = [each for each in group if _is_of_other_split(each, topics, is_source_tree)]
        # Preparing nothing but held-out files is a way to make a validation set.
        is_asked_for = len(group) == len(inputs) or split_named(os.path.basename(folder))
        if len(wrong) == len(group) and is_asked_for:
            continue
        if wrong := wrong or _other_saved_splits(group, saved):
            names = listing(each.inner_path for each in wrong)
            cause = f"Going by their names, these files do not belong in {split}: {names}."
            raise Error("splits-mixed", cause, Where(folder), _way_out(wrong[0], has_val_input))


def _other_saved_splits(group: list[Input], saved: set[AnyPath]) -> list[Input]:
    """`save_to_disk` puts each split in a folder, which may have any name."""
    inside = [each for each in group if each.file.parent.parent in saved]
    names = {each.file.parent.name for each in inside}
    return [each for each in inside if len(names) > 1 and each.file.parent.name != "train"]


def _way_out(file: Input, has_val_input: bool) -> str:
    hint = Hint("Choose the files with {--include}, or leave some out, as {} does.", ignoring(file))
    if has_val_input and file.split == "train":
        hint += Hint(" Give {--val-input} those to validate on.")
    return Hint("{} If all are meant, pass {--include '*'}.", hint)


def _training_topics(inputs: list[Input]) -> dict[tuple[str, ...], bool]:
    """What the training files are about, and whether one of that topic has the word train."""
    topics: dict[tuple[str, ...], bool] = {}
    paths = [each.inner_path or each.base_name for each in inputs]
    if not any(map(split_named, paths)):  # A corpus may have a million files.
        return topics
    for path in paths:
        named = split_named(path)
        if named is None:
            for name in path.split("/"):
                topics.setdefault(topic_of(name), False)
        elif named.split == "train":
            topics[named.topic] = True
    return topics


def _is_of_other_split(
    file: Input, topics: dict[tuple[str, ...], bool], is_source_tree: bool
) -> bool:
    path = file.inner_path or ""
    # Source trees are full of test.py and docs/dev/. There, only test/ beside train/ is a split.
    is_source = is_code(path) or path.endswith(_MARKUP)
    is_source |= is_source_tree and format_by_name(path) is None  # Such as a Makefile.
    named = split_named(os.path.dirname(path) if is_source else path)
    if named is None or (named.split == "train") == (file.split == "train"):
        return False
    if is_source:
        return topics.get(named.topic, False)
    # The word may be the topic of a text, as in blood_test.txt, unless blood.txt lies beside it.
    return not named.topic or named.topic in topics or (named.is_last and holds_records(path))


def _copies(inputs: list[Input]) -> list[list[int]]:
    """The places of the files that have the same content, compressed or not."""
    files = [n for n, each in enumerate(inputs) if each.size is not None]
    # The third number of a stamp is the inode, which remote files lack.
    keys: dict[int, Hashable] = {
        n: inputs[n].stamp if inputs[n].stamp[2] else inputs[n].path for n in files
    }
    same_size = _grouped(files, lambda n: _telling_size(inputs[n]))
    same_name = _grouped(files, lambda n: without_compression(inputs[n].base_name))
    twins = [group for group in same_name if len({inputs[n].base_name for n in group}) > 1]
    suspects = sorted({n for group in (*same_size, *twins) for n in group})
    # Only the files that begin alike are read to their end.
    heads = _digests(inputs, suspects, 1)
    alike = [n for group in _grouped(suspects, heads.get) for n in group]
    keys |= {n: digest for n, digest in _digests(inputs, alike, None).items() if digest}
    return _grouped(files, keys.get)


def _telling_size(file: Input) -> int | None:
    size = file.size or 0
    return size if size >= _SHORTEST_COPY_BYTES or holds_records(file.name) else None


def _digests(inputs: list[Input], places: list[int], blocks: int | None) -> dict[int, bytes | None]:
    files = [inputs[n] for n in places]
    digests = overlapped(partial(_digest, blocks), files, (each.file for each in files))
    return dict(zip(places, digests, strict=True))


def _digest(blocks: int | None, file: Input) -> bytes | None:
    """Of the first blocks after decompression. None for a damaged file, which reading reports."""
    digest = xxhash.xxh3_128()
    with system_errors(file.name), file.file.open("rb") as opened:
        head, buffers = peek(buffers_of(opened))
        if compression := compression_of(head):
            buffers = decompressed(buffers, compression)
        try:
            for block in islice(regrouped(buffers, _HEAD_BYTES), blocks):
                digest.update(block)
        except Unreadable:
            return None
    return digest.digest()


def _require_no_twins(inputs: list[Input]) -> None:
    """Copies are gone by now, so a.jsonl differs from any a.jsonl.gz or a.jsonl.1 beside it."""
    first_with: dict[tuple[str, str], Input] = {}
    for each in sorted(inputs, key=lambda each: len(each.name)):
        if each.found_by is None:
            continue
        name = without_compression(each.name)
        stem = os.path.splitext(name)[0]
        twin = first_with.get((each.found_by, name))
        if twin is None and holds_records(stem):
            twin = first_with.get((each.found_by, stem))
        if twin:
            cause = f"This looks like a copy of {twin.base_name}, but its content differs."
            raise repeated_input(each, cause)
        first_with[each.found_by, name] = each


def _grouped(
    items: Iterable[Item], key: Callable[[Item], Hashable], fewest: int = 2
) -> list[list[Item]]:
    """The items that share a key. One whose key is None or 0 is left out."""
    groups = defaultdict(list)
    for item in items:
        if own := key(item):
            groups[own].append(item)
    return [group for group in groups.values() if len(group) >= fewest]
