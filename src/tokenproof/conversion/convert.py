"""`convert`: checks its arguments and builds a recipe, before anything is written."""

import os
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Unpack

import msgspec
from numpy.typing import DTypeLike

from tokenproof.base.arguments import (
    bad_argument,
    idle_flag,
    require_integer,
    require_number,
    require_size,
)
from tokenproof.base.files import StrPath, system_errors
from tokenproof.base.findings import Error, Finding, Severity, Where
from tokenproof.base.hints import Hint, Option, reworded
from tokenproof.base.report.keywords import hints_name_keywords
from tokenproof.base.report.report import Report
from tokenproof.base.splits import SPLIT_ORDER
from tokenproof.base.storage.paths import AnyPath, as_path
from tokenproof.check.data.checks import CUTS
from tokenproof.check.data.datasets import verify_foreign
from tokenproof.conversion.chats import ChatConversion
from tokenproof.conversion.parts import Part, inputs_and_lineage, moved_path
from tokenproof.conversion.recipe import Conversion, RecordedTokenizer
from tokenproof.conversion.shuffling import mixture_of, shuffle_settings
from tokenproof.conversion.tokens import TokenConversion
from tokenproof.dataset.dataset import Dataset, require_compatible, require_distinct
from tokenproof.dataset.lazy_tokenizer import LazyTokenizer
from tokenproof.dataset.listing import require_clear_splits
from tokenproof.dataset.lists import DocumentList, listed_in
from tokenproof.dataset.opening import find_dataset
from tokenproof.dataset.split import require_alike
from tokenproof.dataset.width import as_dtype
from tokenproof.inputs.input import Input
from tokenproof.inputs.keywords import CutKeyword
from tokenproof.jobs.manifest import UNKNOWN_TOKENIZER, Artifact
from tokenproof.jobs.run import JobInputs, run
from tokenproof.jobs.workers.executor import Executor, JobKeywords
from tokenproof.jobs.workspace import short_digest
from tokenproof.loader.opening import Paths, Weights, plan_of, unlisted
from tokenproof.loader.plan import is_plan

# These faults of `verify` do not stop a conversion: it checks them itself, or they stay visible.
_FOUND_ELSEWHERE = ("id-out-of-range", "no-delimiters", "no-tokens", "val-in-train", "not-checked")


class ConvertKeywords(CutKeyword, JobKeywords):
    pass


@hints_name_keywords
def convert(
    paths: Paths,
    output: StrPath,
    *,
    layout: str | None = None,
    dtype: DTypeLike | None = None,
    exclude: DocumentList | None = None,
    shuffle: bool = False,
    seed: int | None = None,
    weights: Weights | None = None,
    tokens: float | None = None,
    part_size: int | str | None = None,
    pack: bool = False,
    max_length: int | None = None,
    tokenizer: StrPath | None = None,
    input_dtype: DTypeLike | None = None,
    eot: str | int | None = None,
    **keywords: Unpack[ConvertKeywords],
) -> Report:
    """Join token or chat datasets into the folder `output`, without the documents in `exclude`.

    The layout is that of the first dataset, unless one is named. `tokenizer`, `input_dtype` and
    `eot` describe files that have no manifest. With `pack`, rows of `max_length` tokens are filled
    with whole documents.

    `shuffle` shuffles whole documents across all datasets. `weights` are their shares of the
    `tokens`, and `paths` may also be a mixture or a plan, as for `load`. All these shuffle too.
    `part_size` is the bytes of ids in each set of files.

    Raises `tokenproof.Error` if the job cannot be done. Calling it again goes on where it broke.
    """
    started, place = time.perf_counter(), as_path(output)
    running = Executor.of(keywords)
    allow_cut = keywords.get("allow_cut", False)
    paths = list(paths) if isinstance(paths, Iterator) else paths
    plan = plan_of(paths, None if is_plan(unlisted(paths)) else 1, weights)
    names = [name for group in plan.datasets for name in group]
    is_weighted = weights is not None or isinstance(paths, Mapping) or len(plan.datasets) > 1
    order = shuffle_settings(plan, is_weighted, shuffle, seed, tokens)
    part_bytes = None if part_size is None else require_size("--part-size", part_size)
    if order and running.shard and not part_bytes:
        cause = Hint("Shards share a shuffle only if it has parts.")
        raise bad_argument(cause, Hint("Pass {--part-size}, or leave out {--shard}."))
    if bool(pack) != (max_length is not None):
        cause = Hint("{--pack} and {--max-length} need each other.")
        raise bad_argument(cause, "Give both: the second is the number of tokens in a row.")
    if max_length is not None:
        max_length = require_integer("--max-length", max_length, 2)
        require_number("--max-length", min(max_length, 10**18), 2, 10**16)
    chosen = None if dtype is None else as_dtype(dtype).name
    with _about_input_dtype():
        datasets = _opened(names, tokenizer, input_dtype, eot, is_absolute=running.uses_ray)
        recorded = _recorded_tokenizer(datasets, place)
        parts = []
        for name, dataset in zip(names, datasets, strict=True):
            if not dataset.lazy_tokenizer.is_recorded:
                _require_sound(dataset, eot, allow_cut)
            # The manifest gets the names as they were given.
            splits = (replace(s, dataset=str(as_path(name))) for s in dataset.splits.values())
            parts += [Part.of(split, dataset.folder) for split in splits]
    require_alike([part.split for part in parts])
    parts.sort(key=lambda part: SPLIT_ORDER.index(part.split.name))
    digest = _exclude(parts, exclude)
    inputs, lineage = inputs_and_lineage(parts, place)
    _require_elsewhere(place, inputs)

    recipe: Conversion
    has_mask = pack or parts[0].split.mask is not None
    if has_mask and part_bytes:
        cause = Hint("{--part-size} is for token files, and not for chat data or packed rows.")
        raise bad_argument(cause, "Leave it out.")
    if has_mask:
        recipe = ChatConversion(parts, lineage, recorded, layout, digest, max_length, order)
    else:
        recipe = TokenConversion(
            parts, lineage, recorded, layout, chosen, digest, order, part_bytes
        )
    if order:
        lineage.reordered = True
        recipe.mixture = mixture_of(order, parts, [str(as_path(name)) for name in names])
    recipe.workers = keywords.get("workers") or recipe.workers
    recipe.allow_cut = bool(allow_cut)
    recipe.progress = None if running.uses_ray else keywords.get("progress")
    with running:
        running.require_visible([file.path for part in parts for file in part.split.ids.files])
        found = JobInputs(inputs, also_read=_list_files(exclude))
        report = run(recipe, found, place, running, keywords, started)

    if recorded.size is None:
        message = "The tokenizer is not known, so the ids were not checked against it."
        severity: Severity = "warning" if len(datasets) > 1 else "note"
        hint = Hint("Pass {--tokenizer}, and {--overwrite}.")
        report.findings.append(Finding("not-checked", severity, message, hint=hint))
    for flag, value in (("--input-dtype", input_dtype), ("--eot", eot)):
        if value is not None and all(dataset.folder for dataset in datasets):
            report.findings.append(idle_flag(flag, "it is for token files without a manifest"))
    if dtype is not None and has_mask:
        reason = "chat data and packed rows have the narrowest type"
        report.findings.append(idle_flag("--dtype", reason))
    if exclude is not None and digest is None:
        report.findings.append(idle_flag("--exclude", "it lists no document of these splits"))
    return report


@contextmanager
def _about_input_dtype() -> Iterator[None]:
    """Reword hints that name --dtype. In `convert`, that is the output's type, not the input's."""

    def renamed(option: Option) -> Option:
        return option._replace(flag="--input-dtype") if option.flag == "--dtype" else option

    try:
        yield
    except Error as error:
        hint = error.finding.hint and reworded(error.finding.hint, renamed)
        error.finding = msgspec.structs.replace(error.finding, hint=hint)
        raise


def _opened(
    names: list[StrPath],
    tokenizer: StrPath | None,
    dtype: DTypeLike | None,
    eot: str | int | None,
    is_absolute: bool,
) -> list[Dataset]:
    """Open the datasets. One without a tokenizer is checked against another dataset's."""
    places = [as_path(name).absolute() if is_absolute else as_path(name) for name in names]
    datasets = [find_dataset(place, tokenizer, dtype, eot) for place in places]
    require_compatible(datasets)
    require_distinct(datasets)
    files: dict[str, list[AnyPath]] = {}
    for dataset in datasets:
        for split, own in dataset.files.items():
            files.setdefault(split, []).extend(own)
    require_clear_splits(files, "Rename them, or make links to them, so that the names are clear.")

    known = _known_tokenizer(datasets)
    for number, dataset in enumerate(datasets):
        if known and not dataset.lazy_tokenizer.is_recorded:
            datasets[number] = find_dataset(dataset.path, known.require(), dtype, eot)
    return datasets


def _known_tokenizer(datasets: list[Dataset]) -> LazyTokenizer | None:
    """The tokenizer of the first folder that records one."""
    named = datasets[0].lazy_tokenizer.named
    folders = (folder for dataset in datasets for folder in dataset.folders)
    tokenizers = (LazyTokenizer(named, folder.path, folder.manifest) for folder in folders)
    return next((each for each in tokenizers if each.is_recorded), None)


def _recorded_tokenizer(datasets: list[Dataset], output: AnyPath) -> RecordedTokenizer:
    known = _known_tokenizer(datasets)
    if known is None:
        if (tokenizer := datasets[0].tokenizer) is None:
            return RecordedTokenizer(UNKNOWN_TOKENIZER, None)
        file = tokenizer.file
        artifact = Artifact(file.name, file.commit, file.sha256) if file else None
        return RecordedTokenizer(artifact, tokenizer.size)
    assert known.manifest and known.folder
    if known.named is not None:
        known.require()
    if artifact := known.manifest.tokenizer:
        relative = moved_path(artifact.relative_path, known.folder, output)
        artifact = msgspec.structs.replace(artifact, relative_path=relative)
    size = known.manifest.contents["vocabulary_size"]
    return RecordedTokenizer(artifact, size, known.saved_copy())


def _require_sound(dataset: Dataset, eot: str | int | None, allow_cut: bool) -> None:
    """Raise for each fault of `verify` that a new index and manifest would hide."""
    for fault in verify_foreign(dataset, eot)[0]:
        is_told = eot is not None and fault.code == "delimiters-missing"
        if fault.severity != "fault" or fault.code in _FOUND_ELSEWHERE or is_told:
            continue
        if fault.code not in CUTS:
            code = "tokenizer-differs" if fault.code == "tokenizer-unfit" else fault.code
            raise Error(code, fault.message, fault.where, fault.hint)
        if not allow_cut:
            hint = Hint(
                "Copy or make it again. If it is one shard of several, name them by one quoted "
                "glob. To convert it as it is, pass {--allow-cut}."
            )
            raise Error(fault.code, fault.message, fault.where, hint)


def _exclude(parts: list[Part], exclude: DocumentList | None) -> str | None:
    """Mark the listed documents as excluded in their parts, and return a digest of the list."""
    if exclude is not None:
        listed = listed_in(exclude, [part.split for part in parts])
        for part, excluded in zip(parts, listed, strict=True):
            part.excluded = excluded
    first = parts[0].split.name
    if not any(len(part.kept) for part in parts if part.split.name == first):
        cause = f"No document of the {first} split would be left."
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
            hint = Hint("Give {-o} another folder.")
            raise Error("input-is-output", cause, Where(str(output)), hint)
