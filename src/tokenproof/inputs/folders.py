"""Choosing which of a folder's files are read, and whether as records or as plain text.

A folder holds either records or a tree of text files, whichever has more bytes. Unclear cases are
collected and raised as one error, whose hint has the flags that resolve them all.
"""

import glob
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice

import xxhash

from tokenproof.base.files import system_errors
from tokenproof.base.findings import Error, Finding, Where
from tokenproof.base.hints import Hint, Option, joined_hints
from tokenproof.base.splits import split_named
from tokenproof.base.storage.paths import overlapped
from tokenproof.base.wording import count, listing, size
from tokenproof.inputs.batch import Unreadable
from tokenproof.inputs.compression import compression_of, decompressed, without_compression
from tokenproof.inputs.discovery import IGNORED, Discovery, Listing
from tokenproof.inputs.file_kinds import Kind, finished_name, is_readme, kind_of
from tokenproof.inputs.formats import holds_records, is_columnar
from tokenproof.inputs.held_out import of_another_split
from tokenproof.inputs.input import Input, printable
from tokenproof.inputs.options import ReadOptions
from tokenproof.inputs.selection import EVERY_FILE, matches
from tokenproof.inputs.streams import buffers_of, peek, regrouped

# If the smaller kind of file has this share of a folder's bytes, and this many, the user is asked.
_LESSER_SHARE, _LESSER_BYTES = 0.1, 1_000_000
_HEAD_BYTES = 4096
_MOST_GLOBS_TRIED = 200


@dataclass
class Question:
    """An unclear case. Ignoring `files` resolves it, and `other_way` describes the alternative."""

    code: str
    cause: str
    folder: str | None
    files: list[str]
    other_way: str = ""


@dataclass
class Choice:
    inputs: list[Input] = field(default_factory=list)
    # Why each other file or folder was left out, by its path.
    left_out: dict[str, str] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)


def every_file(found: Discovery) -> Choice:
    """Take both records and texts, for a command that has no splits."""
    choice = Choice()
    for own in found.listings:
        choice.left_out |= own.left_out
        kinds = _kinds(own.files, ReadOptions()) if own.name else {}
        for file in own.files:
            if reason := own.name and _reason_to_leave_out(file, kinds[file.name], None):
                choice.left_out[file.name] = reason
            else:
                choice.inputs.append(file)
    choice.findings += _note_on(choice.left_out)
    return choice


def choose_files(found: Discovery, options: ReadOptions, has_val_input: bool) -> Choice:
    """`has_val_input` says whether the running command has that flag."""
    choice, questions = Choice(), list[Question]()
    takes_all = EVERY_FILE in found.selection.include
    for own in found.listings:
        questions += _unfinished(own)
        if own.name:
            questions += _sort_out(own, options, takes_all)
        choice.left_out |= own.left_out
    choice.findings += _separate_splits(found.listings)
    if not takes_all:
        questions += _held_out(found, has_val_input)
    found.selection.mark_used(EVERY_FILE)
    choice.inputs = [file for own in found.listings for file in own.files]
    if questions:
        raise _refusal(questions, choice.inputs)
    for own in found.listings:
        if not any(file.split == own.split for file in choice.inputs):
            cause = f"There are no data files here, only {listing(own.left_out, 4)}."
            hint = "Extract their text first, or name a file itself to read it."
            raise Error("input-missing", cause, Where(own.name), hint)
    choice.findings += [*found.selection.findings(), *_note_on(choice.left_out)]
    return choice


def _note_on(left_out: dict[str, str]) -> list[Finding]:
    paths = [path for path, reason in left_out.items() if reason != IGNORED]
    if not paths:
        return []
    names = listing(dict.fromkeys(os.path.basename(path.rstrip("/")) for path in paths))
    message = f"Left out {count(len(paths), 'path')}: {names}."
    return [Finding("passed-over", "note", message, hint="Name a file itself to read it.")]


def _unfinished(own: Listing) -> Iterator[Question]:
    """Find unfinished downloads. aria2 writes to the final name, so only its .aria2 tells."""
    unfinished = []
    for path, inner in own.leftovers.items():
        is_whole = path.with_name(finished_name(path.name) or "").exists()
        if is_whole and path.suffix != ".aria2":
            own.left_out[printable(path)] = "left by a download that has finished"
        else:
            unfinished.append(inner)
            if is_whole and (finished := finished_name(inner)):
                unfinished.append(finished)
    if unfinished:
        cause = f"A download has not finished: {listing(dict.fromkeys(unfinished), 4)}."
        yield Question("download-unfinished", cause, own.name, unfinished, "Or let it finish.")


def _kinds(files: list[Input], options: ReadOptions) -> dict[str, Kind]:
    kinds = overlapped(partial(kind_of, options=options), files, (file.file for file in files))
    return dict(zip((file.name for file in files), kinds, strict=True))


def _sort_out(own: Listing, options: ReadOptions, takes_all: bool) -> Iterator[Question]:
    kinds = _kinds(own.files, options)
    by_kind: dict[Kind, list[Input]] = defaultdict(list)
    for file in own.files:
        if file.is_chosen or not _is_own_readme(file):
            by_kind[kinds[file.name]].append(file)
    sizes = Counter({kind: sum(file.size or 0 for file in own) for kind, own in by_kind.items()})
    is_tree = sizes[Kind.TEXT] > sizes[Kind.RECORDS] or set(by_kind) <= {Kind.TEXT, Kind.BINARY}
    if options.input_format or options.takes_records:
        is_tree = options.input_format == "text"
    main = Kind.TEXT if is_tree else Kind.RECORDS
    if not is_tree and not by_kind[Kind.RECORDS]:
        main = Kind.JSON if by_kind[Kind.JSON] else Kind.TEXT

    lesser = Kind.RECORDS if is_tree else Kind.TEXT
    is_told = takes_all or options.input_format or options.takes_records
    is_much = sizes[lesser] >= max(_LESSER_BYTES, _LESSER_SHARE * (sizes[main] + sizes[lesser]))
    for kind, is_unclear in (
        (lesser, is_much),
        (Kind.JSON, sizes[Kind.JSON] > sizes[main] and is_tree),
    ):
        if is_unclear and not is_told and kind is not main:
            yield _mixed(own, main, kind, by_kind[kind], sizes)
    # In a source tree, PDFs and archives may well outweigh the text, so allow more of them.
    least_packed = sizes[main] / _LESSER_SHARE if is_tree else sizes[main]
    if sizes[Kind.PACKED] > least_packed and by_kind[main]:
        yield _mixed(own, main, Kind.PACKED, by_kind[Kind.PACKED], sizes)

    kept = []
    for file in own.files:
        kind = kinds[file.name]
        if reason := _reason_to_leave_out(file, kind, main):
            own.left_out[file.name] = reason
        else:
            is_text = is_tree and not (takes_all and kind is Kind.RECORDS)
            kept.append(replace(file, is_text=True) if is_text else file)
    # If no file is readable, keep one: reading it gives an error that says what it is.
    own.files = kept or by_kind[Kind.PACKED][:1] or by_kind[Kind.BINARY][:1]
    yield from _without_copies(own, are_records=not is_tree, takes_all=takes_all)


def _is_own_readme(file: Input) -> bool:
    return is_readme(file.inner_path or "")


def _reason_to_leave_out(file: Input, kind: Kind, main: Kind | None) -> str | None:
    if kind in (Kind.BINARY, Kind.PACKED):
        return str(kind.value)
    if file.is_chosen:
        is_settings = kind is Kind.JSON and main is Kind.RECORDS
        return "JSON without records" if is_settings else None
    if _is_own_readme(file):
        return "the folder's own README or licence"
    if main is Kind.TEXT:
        return "a table among texts" if is_columnar(file.name) else None
    return None if main in (None, kind) else f"{kind.value} beside records"


def _mixed(
    own: Listing, main: Kind, kind: Kind, files: list[Input], sizes: Counter[Kind]
) -> Question:
    largest = max(files, key=lambda file: file.size or 0)
    cause = (
        f"Beside {size(sizes[main])} of {main.value}, {size(sizes[kind])} are {kind.value}, such "
        f"as {largest.inner_path}."
    )
    other_way = Hint("To read both kinds, pass {--include '*'}.")
    other_way += Hint(" To take every file as a text, pass {--input-format text}.")
    if kind is Kind.PACKED:
        other_way = Hint("Or extract their text first.")
    paths = [file.inner_path or "" for file in files]
    return Question("formats-mixed", cause, own.name, paths, other_way)


def _without_copies(own: Listing, are_records: bool, takes_all: bool) -> Iterator[Question]:
    """Leave out duplicates: links, compressed copies, and record files with the same bytes."""
    files = own.files
    by_name = {file.name: file for file in files}
    twins = {}
    for file in files:
        plain = without_compression(file.name)
        names = [plain]
        if are_records:
            names.append(plain.rstrip("~"))
            if holds_records(stem := os.path.splitext(names[-1])[0]):
                names.append(stem)
        for name in names:
            if name in by_name and name != file.name:
                twins[file.name] = by_name[name]
                break
    groups = [[twin, by_name[name]] for name, twin in twins.items()]
    if are_records:
        groups += _grouped(files, lambda file: file.size)
        groups += _grouped(files, lambda file: without_compression(file.base_name))
    keys = _content_keys(files, groups)
    for group in _grouped(files, lambda file: keys[file.name]):
        original = min(group, key=lambda file: len(file.base_name))
        copies = [
            file for file in group if file is not original and not _may_be_held_out(file, original)
        ]
        own.left_out |= {file.name: f"a copy of {original.inner_path}" for file in copies}
    own.files = [file for file in files if file.name not in own.left_out]
    differing = [file for file in own.files if file.name in twins]
    if differing and not takes_all:
        first = differing[0]
        cause = (
            f"{first.inner_path} looks like a copy of {twins[first.name].base_name}, but differs."
        )
        paths = [file.inner_path or "" for file in differing]
        other_way = Hint("To read both, pass {--include '*'}.")
        yield Question("input-repeated", cause, own.name, paths, other_way)


def _may_be_held_out(file: Input, original: Input) -> bool:
    """Whether the names give different splits. Such a copy is kept for `_held_out` to report."""
    ours, theirs = (split_named(each.inner_path or "") for each in (file, original))
    return (ours.split if ours else "train") != (theirs.split if theirs else "train")


def _separate_splits(listings: list[Listing]) -> list[Finding]:
    """A file that was given for both splits goes into one.

    Naming the file outranks naming its folder, and then val wins.
    """
    files = [file for own in listings for file in own.files if file.size]
    if len({file.split for file in files}) < 2:
        return []
    same_size = _grouped(files, lambda file: file.size)
    keys = _content_keys(files, [own for own in same_size if len({f.split for f in own}) > 1])
    moved = set()
    for group in _grouped(files, lambda file: keys[file.name]):
        owner = min(group, key=lambda file: (file.folder is not None, file.split == "train"))
        moved |= {(file.name, file.split) for file in group if file.split != owner.split}
    for own in listings:
        own.files = [file for file in own.files if (file.name, file.split) not in moved]
    for lost in {own.split for own in listings} - {own.split for own in listings if own.files}:
        cause = f"Every {lost} input was also given for the other split, so none is left."
        raise Error("splits-mixed", cause, hint="Give each split files of its own.")
    names = listing(sorted(name for name, _ in moved))
    message = f"These were given for both splits, and went into only one: {names}."
    return [Finding("splits-separated", "note", message)] if moved else []


def _held_out(found: Discovery, has_val_input: bool) -> Iterator[Question]:
    for split in dict.fromkeys(own.split for own in found.listings):
        listings = [own for own in found.listings if own.split == split]
        named = [file for own in listings if own.name is None for file in own.files]
        groups = [Listing(split, None, named), *(own for own in listings if own.name)]
        total = sum(len(own.files) for own in found.listings)
        for own in groups:
            wrong = of_another_split(own, found.selection.include)
            # Preparing nothing but held-out files is a way to make a validation set.
            is_asked_for = len(wrong) == total or split_named(os.path.basename(own.name or ""))
            if not wrong or (len(wrong) == len(own.files) and is_asked_for):
                continue
            paths = [file.inner_path or "" for file in wrong]
            cause = f"Going by their names, these do not belong in {split}: {listing(paths, 6)}."
            other_way = Hint("If all are meant, pass {--include '*'}.")
            if has_val_input and split == "train":
                other_way += Hint(" Give {--val-input} those to validate on.")
            yield Question("splits-mixed", cause, own.name, paths, other_way)


def _refusal(questions: list[Question], inputs: list[Input]) -> Error:
    unwanted = dict.fromkeys(path for question in questions for path in question.files)
    wanted = [file.inner_path or "" for file in inputs if file.inner_path not in unwanted]
    ignoring = Option.repeated("--ignore", _globs_for(unwanted, wanted))
    other_ways = dict.fromkeys(question.other_way for question in questions)
    hint = joined_hints(" ", [Hint("To leave those out, pass {}.", ignoring), *other_ways])
    cause = " ".join(question.cause for question in questions)
    folder = questions[0].folder
    return Error(questions[0].code, cause, Where(folder) if folder else None, hint)


def _globs_for(unwanted: Iterable[str], wanted: list[str]) -> list[str]:
    """Few globs that match all of the first paths, and none of the others."""
    chosen: list[str] = []
    too_wide: set[str] = set()
    for path in unwanted:
        if any(matches(each, path) for each in chosen):
            continue
        named, suffix = split_named(path), os.path.splitext(path)[1]
        parts = glob.escape(path).split("/")
        candidates = [f"*{named.word}*"] if named else []
        candidates.append(f"*{glob.escape(suffix)}")
        candidates += ["/".join(parts[:depth]) + "/*" for depth in range(1, len(parts))]
        if len(too_wide) >= _MOST_GLOBS_TRIED:
            candidates = []
        for each in candidates:
            if each in too_wide or not matches(each, path):
                continue
            if not any(matches(each, other) for other in wanted):
                chosen.append(each)
                break
            too_wide.add(each)
        else:
            # Without a slash, a glob would match that name at any depth.
            is_common = "/" not in path and any(other.endswith(f"/{path}") for other in wanted)
            chosen.append(glob.escape(f"/{path}" if is_common else path))
    return chosen


def _content_keys(files: list[Input], suspects: list[list[Input]]) -> dict[str, object]:
    """A key for each file, equal for links to one file and for suspects with the same bytes."""
    # The third number of a stamp is the inode, which remote files lack.
    keys: dict[str, object] = {f.name: f.stamp if f.stamp[2:] > (0,) else f.name for f in files}
    alike = list({file.name: file for group in suspects for file in group}.values())
    heads = _digests(alike, 1)
    # Only the files that begin alike are read to their end.
    alike = [file for group in _grouped(alike, lambda file: heads[file.name]) for file in group]
    return keys | {name: digest for name, digest in _digests(alike, None).items() if digest}


def _digests(files: list[Input], blocks: int | None) -> dict[str, bytes | None]:
    digests = overlapped(partial(_digest, blocks), files, (each.file for each in files))
    return dict(zip((file.name for file in files), digests, strict=True))


def _digest(blocks: int | None, file: Input) -> bytes | None:
    """Hash the first `blocks` after decompression. None for damage, which reading reports later."""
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


def _grouped(files: Iterable[Input], key: Callable[[Input], object]) -> list[list[Input]]:
    """The files that share a key with another. One whose key is None or 0 is left out."""
    groups = defaultdict(list)
    for file in files:
        if own := key(file):
            groups[own].append(file)
    return [group for group in groups.values() if len(group) > 1]
