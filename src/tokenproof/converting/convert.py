"""`convert`: from arguments to a recipe. All that can be refused is, before anything is written."""

import os
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import msgspec
from numpy.typing import DTypeLike

from tokenproof.checks.tokens.foreign import verify_foreign
from tokenproof.converting.chats import ChatConversion
from tokenproof.converting.parts import Part, inputs_and_lineage, moved_path, parts_of
from tokenproof.converting.recipe import ConvertRecipe, Tokenizer
from tokenproof.converting.tokens import TokenConversion
from tokenproof.core.arguments import bad_argument, idle_flag, require_choice
from tokenproof.core.files import StrPath, system_errors
from tokenproof.core.keywords import hints_name_keywords
from tokenproof.core.progress import OnProgress
from tokenproof.core.report import Error, Finding, Report, Severity, Where
from tokenproof.core.splits import SPLIT_ORDER
from tokenproof.datasets.chat import ChatFolder
from tokenproof.datasets.document_lists import DocumentList, listed_in
from tokenproof.datasets.ids import (
    IdDataset,
    folders_with_tokenizer,
    open_ids,
    require_joinable,
    require_one_delimiter,
    require_one_tokenizer,
)
from tokenproof.datasets.reading import Reading
from tokenproof.datasets.tokens import TokenDataset
from tokenproof.encoders.opening import given_tokenizer
from tokenproof.jobs.manifest import UNKNOWN_TOKENIZER, Artifact
from tokenproof.jobs.run import Found, run
from tokenproof.jobs.workspace import short_digest
from tokenproof.layouts.listing import require_clear_splits
from tokenproof.layouts.registry import LAYOUTS
from tokenproof.layouts.width import as_dtype
from tokenproof.records.input import Input
from tokenproof.storage.paths import AnyPath, as_path
from tokenproof.workers.executor import Executor

_CUTS = ("file-cut", "delimiters-missing", "documents-truncated", "ids-padded")
# Converting checks the ids and the delimiter itself, and `verify` still finds a leak afterwards.
_FOUND_ELSEWHERE = ("id-out-of-range", "no-delimiters", "no-tokens", "val-in-train")


@hints_name_keywords
def convert(
    paths: StrPath | Iterable[StrPath],
    output: StrPath,
    *,
    layout: str | None = None,
    dtype: DTypeLike | None = None,
    exclude: DocumentList | None = None,
    tokenizer: StrPath | None = None,
    input_dtype: DTypeLike | None = None,
    eot: str | int | None = None,
    allow_cut: bool = False,
    workers: int | None = None,
    executor: str = "local",
    shard: str | tuple[int, int] | None = None,
    overwrite: bool = False,
    progress: OnProgress | None = None,
) -> Report:
    """Join token or chat datasets into the folder `output`, without the documents in `exclude`.

    The layout is that of the first dataset, unless one is named. `tokenizer`, `input_dtype` and
    `eot` describe files that have no manifest.

    Raises `tokenproof.Error` if the job cannot be done. Calling it again goes on where it broke.
    """
    started, place = time.perf_counter(), as_path(output)
    running = Executor(executor, workers, shard)
    names = [paths] if isinstance(paths, str | os.PathLike) else list(paths)
    if not names or not all(isinstance(name, str | os.PathLike) for name in names):
        raise bad_argument("There must be at least one dataset, and each must be a path.")
    chosen = None if dtype is None else as_dtype(dtype).name
    typed = list(map(as_path, names))
    places = [each.absolute() if executor == "ray" else each for each in typed]
    with _about_input_dtype():
        datasets = [open_ids(each, input_dtype) for each in places]
        require_one_tokenizer(datasets)
        require_joinable(datasets)
        require_one_delimiter(datasets)
        _require_clear_splits(datasets)
        described, reading = _tokenizer_of(datasets, tokenizer, eot, place)
        parts = _checked_parts(datasets, reading, eot is not None, allow_cut)
    digest = _exclude(parts, exclude)
    given = dict(zip(map(str, places), map(str, typed), strict=True))
    for part in parts:  # The manifest gets the names as they were given.
        part.documents.name = given[part.documents.name]
    inputs, lineage = inputs_and_lineage(parts, place)
    _require_elsewhere(place, inputs)

    recipe: ConvertRecipe
    if isinstance(first := datasets[0], ChatFolder):
        recipe = ChatConversion(parts, lineage, described, layout or first.settings.layout, digest)
    else:
        own = parts[0].documents.tokens.layout
        layout = layout or (own if own in LAYOUTS else "bin")
        require_choice("--layout", layout, list(LAYOUTS))
        recipe = TokenConversion(parts, lineage, described, LAYOUTS[layout], chosen, digest)
    with running:
        running.require_visible([file.path for p in parts for file in p.documents.tokens.files])
        report = run(
            recipe,
            Found(inputs, also_read=_list_files(exclude)),
            place,
            running,
            overwrite,
            progress,
        )
    report.findings += _remarks(datasets, described, dtype, input_dtype, eot)
    if exclude is not None and digest is None:
        report.findings.append(idle_flag("--exclude", "it lists no document of these splits"))
    report.stats["seconds"] = time.perf_counter() - started
    return report


@contextmanager
def _about_input_dtype() -> Iterator[None]:
    """Everywhere else --dtype is the type of what is read. Here it is that of the output."""
    try:
        yield
    except Error as error:
        hint = error.finding.hint and error.finding.hint.replace("--dtype", "--input-dtype")
        error.finding = msgspec.structs.replace(error.finding, hint=hint)
        raise


def _require_clear_splits(datasets: list[IdDataset]) -> None:
    files: dict[str, list[AnyPath]] = {}
    for dataset in datasets:
        for split, own in dataset.files.items() if isinstance(dataset, TokenDataset) else ():
            files.setdefault(split, []).extend(own)
    require_clear_splits(files, "Rename them, or make links to them, so that the names are clear.")


def _tokenizer_of(
    datasets: list[IdDataset], named: StrPath | None, eot: str | int | None, output: AnyPath
) -> tuple[Tokenizer, Reading]:
    """The tokenizer to record.

    It is loaded only if it was named, or to check files that record none.
    """
    if not (known := next(iter(folders_with_tokenizer(datasets)), None)):
        if named is None:
            return Tokenizer(UNKNOWN_TOKENIZER, None), Reading.of(None, eot)
        file = given_tokenizer(named)
        reading = Reading.of(file or "bytes", eot)
        artifact = Artifact(file.name, file.commit, file.sha256) if file else None
        return Tokenizer(artifact, reading.size), reading
    copy = known.tokenizer_copy()
    if artifact := known.manifest.tokenizer:
        relative = moved_path(artifact.relative_path, known.path, output)
        artifact = msgspec.structs.replace(artifact, relative_path=relative)
    described = Tokenizer(artifact, known.contents.vocabulary_size, copy)
    if named is None and all(map(_is_vouched_for, datasets)):
        return described, Reading()
    return described, Reading.of(known.tokenizer(named) or "bytes", eot)


def _checked_parts(
    datasets: list[IdDataset], reading: Reading, is_eot_given: bool, allow_cut: bool
) -> list[Part]:
    """In the output's order. Ids that are misread must not come out under a sound manifest."""
    parts = []
    for dataset in datasets:
        if isinstance(dataset, TokenDataset) and not _is_vouched_for(dataset):
            dataset = dataset.suggesting(reading.size)
            _require_sound(dataset, reading, is_eot_given, allow_cut)
        parts += parts_of(dataset, reading, is_eot_given)
    return sorted(parts, key=lambda part: SPLIT_ORDER.index(part.split))


def _require_sound(
    dataset: TokenDataset, reading: Reading, is_eot_given: bool, allow_cut: bool
) -> None:
    """Raise for each fault of `verify` that a new index and manifest would hide."""
    for fault in verify_foreign(dataset, reading, is_eot_given).findings:
        is_told = is_eot_given and fault.code == "delimiters-missing"
        if fault.severity != "fault" or fault.code in _FOUND_ELSEWHERE or is_told:
            continue
        if fault.code not in _CUTS:
            code = "tokenizer-differs" if fault.code == "tokenizer-unfit" else fault.code
            raise Error(code, fault.message, fault.where, fault.hint)
        if not allow_cut:
            hint = (
                "Copy or make it again. If it is one shard of several, name them by one quoted "
                "glob. To convert it as it is, pass --allow-cut."
            )
            raise Error(fault.code, fault.message, fault.where, hint)


def _is_vouched_for(dataset: IdDataset) -> bool:
    return isinstance(dataset, ChatFolder) or bool(
        dataset.folder and dataset.folder.has_known_tokenizer
    )


def _exclude(parts: list[Part], exclude: DocumentList | None) -> str | None:
    """Marks the listed documents in their parts, and returns a digest of them."""
    if exclude is not None:
        listed = listed_in(exclude, [part.documents for part in parts])
        for part, excluded in zip(parts, listed, strict=True):
            part.excluded = excluded
    first_split = [part for part in parts if part.split == parts[0].split]
    if all(len(part.excluded) == len(part.documents) for part in first_split):
        cause = f"No document of the {parts[0].split} split would be left."
        raise Error("no-documents", cause, hint="Check the datasets and the list.")
    numbers = [part.excluded.tolist() for part in parts]
    return short_digest(numbers) if any(numbers) else None


def _list_files(exclude: DocumentList | None) -> list[AnyPath]:
    given = exclude if isinstance(exclude, list | tuple) else [exclude]
    return [as_path(each) for each in given if isinstance(each, str | os.PathLike)]


def _require_elsewhere(output: AnyPath, inputs: list[Input]) -> None:
    with system_errors(output):
        folders = {each.file.parent: None for each in inputs}
        real = {each.file.resolve().parent for each in inputs}
        if output.resolve() in {*real, *(folder.resolve() for folder in folders)}:
            cause = "This folder holds a dataset that is being converted."
            raise Error("input-is-output", cause, Where(str(output)), "Give -o another folder.")


def _remarks(
    datasets: list[IdDataset], tokenizer: Tokenizer, dtype: object, input_dtype: object, eot: object
) -> Iterator[Finding]:
    foreign = [each for each in datasets if isinstance(each, TokenDataset) and not each.folder]
    if tokenizer.size is None:
        message = "The tokenizer is not known, so the ids were not checked against it."
        severity: Severity = "warning" if len(datasets) > 1 else "note"
        yield Finding("not-checked", severity, message, hint="Pass --tokenizer, and --overwrite.")
    for flag, value in (("--input-dtype", input_dtype), ("--eot", eot)):
        if value is not None and not foreign:
            yield idle_flag(flag, "it is for token files without a manifest")
    if dtype is not None and isinstance(datasets[0], ChatFolder):
        yield idle_flag("--dtype", "chat data keeps the type of its ids")
