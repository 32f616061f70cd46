"""`convert`: from arguments to a recipe. All that can be refused is, before anything is written."""

import os
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import msgspec
from numpy.typing import DTypeLike

from tokenproof.converting.chats import ChatConversion
from tokenproof.converting.parts import Part, inputs_and_lineage, parts_of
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
from tokenproof.datasets.fit import misfit, width_faults
from tokenproof.datasets.ids import (
    IdDataset,
    folders_with_tokenizer,
    open_ids,
    require_joinable,
    require_one_tokenizer,
)
from tokenproof.datasets.reading import Reading
from tokenproof.datasets.tokens import TokenDataset
from tokenproof.encoders.opening import given_tokenizer
from tokenproof.jobs.manifest import UNKNOWN_TOKENIZER, Artifact
from tokenproof.jobs.run import run
from tokenproof.jobs.workspace import short_digest
from tokenproof.layouts.listing import doubtful_splits
from tokenproof.layouts.registry import LAYOUTS
from tokenproof.layouts.width import as_dtype
from tokenproof.records.discovery import Discovery
from tokenproof.records.input import Input
from tokenproof.storage.paths import AnyPath, as_path
from tokenproof.workers.executor import Executor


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
    places = [as_path(name).absolute() if executor == "ray" else as_path(name) for name in names]
    with _about_input_dtype():
        datasets = [open_ids(each, input_dtype) for each in places]
        require_one_tokenizer(datasets)
        require_joinable(datasets)
        described, reading = _tokenizer_of(datasets, tokenizer, eot)
        parts = _checked_parts(datasets, reading, eot is not None)
    digest = _exclude(parts, exclude)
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
        report = run(recipe, _Named(inputs), place, running, overwrite, progress)
    report.findings += _remarks(datasets, described, dtype, input_dtype, eot)
    if exclude is not None and digest is None:
        report.findings.append(idle_flag("--exclude", "it lists no document of these splits"))
    report.stats["seconds"] = time.perf_counter() - started
    return report


class _Named(Discovery):
    """Files that belong to datasets, so that their names and sizes raise no doubts."""

    def __init__(self, inputs: list[Input]) -> None:
        super().__init__()
        self.inputs = inputs

    def findings(self) -> list[Finding]:
        return []


@contextmanager
def _about_input_dtype() -> Iterator[None]:
    """Everywhere else --dtype is the type of what is read. Here it is that of the output."""
    try:
        yield
    except Error as error:
        hint = error.finding.hint and error.finding.hint.replace("--dtype", "--input-dtype")
        error.finding = msgspec.structs.replace(error.finding, hint=hint)
        raise


def _tokenizer_of(
    datasets: list[IdDataset], named: StrPath | None, eot: str | int | None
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
    described = Tokenizer(known.manifest.tokenizer, known.contents.vocabulary_size, copy)
    if named is None and all(map(_is_vouched_for, datasets)):
        return described, Reading()
    return described, Reading.of(known.tokenizer(named) or "bytes", eot)


def _checked_parts(datasets: list[IdDataset], reading: Reading, is_eot_given: bool) -> list[Part]:
    """In the output's order. Ids that are misread must not come out under a sound manifest."""
    parts = []
    for dataset in datasets:
        if isinstance(dataset, TokenDataset) and not _is_vouched_for(dataset):
            dataset = dataset.suggesting(reading.size)
            for stored in map(dataset.open, dataset.splits):
                for fault in width_faults(stored) or misfit(stored, reading):
                    code = "tokenizer-differs" if fault.code == "tokenizer-unfit" else fault.code
                    raise Error(code, fault.message, fault.where, fault.hint)
        parts += parts_of(dataset, reading, is_eot_given)
    return sorted(parts, key=lambda part: SPLIT_ORDER.index(part.split))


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
    for each in foreign:
        yield from doubtful_splits(each.files)
    if tokenizer.size is None:
        message = "The tokenizer is not known, so the ids were not checked against it."
        severity: Severity = "warning" if len(datasets) > 1 else "note"
        yield Finding("not-checked", severity, message, hint="Pass --tokenizer, and --overwrite.")
    for flag, value in (("--input-dtype", input_dtype), ("--eot", eot)):
        if value is not None and not foreign:
            yield idle_flag(flag, "it is for token files without a manifest")
    if dtype is not None and isinstance(datasets[0], ChatFolder):
        yield idle_flag("--dtype", "chat data keeps the type of its ids")
