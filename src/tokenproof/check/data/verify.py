"""`verify`: is this dataset whole, and is it what its reference gives?

For a folder with a manifest, this checks the hashes and the counts, and has the folder's kind
recompute a sample. A changed input is blamed for any difference. Data that cannot be recomputed
gets the checks in `checks.py`. Under --shard, each shard hashes and recomputes its share, and the
first also runs the checks that need the whole dataset.
"""

import math
import os
from collections.abc import Iterable
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from typing import Any, Unpack

import msgspec
import numpy as np
from numpy.typing import DTypeLike

from tokenproof.base.arguments import bad_argument, idle_flag, named_checks
from tokenproof.base.files import StrPath, system_errors
from tokenproof.base.findings import Damaged, Error, Finding, Where, is_ok
from tokenproof.base.hints import Hint
from tokenproof.base.report.keywords import hints_name_keywords
from tokenproof.base.report.report import Report
from tokenproof.base.storage.paths import as_path
from tokenproof.base.storage.remote import RemotePath
from tokenproof.base.storage.store import is_storage_error
from tokenproof.base.wording import listing
from tokenproof.check.data.checks import NAMES
from tokenproof.check.data.datasets import check_folder, verify_foreign
from tokenproof.check.data.several import several_paths, verify_each
from tokenproof.dataset.dataset import TABLES, Dataset
from tokenproof.dataset.folder import Folder
from tokenproof.dataset.kinds import all_kinds, is_kind, kind_named
from tokenproof.dataset.lazy_tokenizer import LazyTokenizer
from tokenproof.dataset.memory import dataset_in_memory
from tokenproof.dataset.opening import find_dataset
from tokenproof.dataset.split import Split
from tokenproof.dataset.tables.files import first_records, read_table
from tokenproof.jobs.freshness import damaged_outputs
from tokenproof.jobs.workers.executor import Executor, RunKeywords
from tokenproof.loader.opening import unlisted
from tokenproof.prepare.verification import (
    FolderFigures,
    Verification,
    VerifyFigures,
    read_to_the_end,
)

_SEQUENCES_AT_ONCE = 1024


@hints_name_keywords
def verify(
    path: StrPath | Any,
    *,
    full: bool = False,
    tokenizer: StrPath | Any = None,
    only: str | Iterable[str] | None = None,
    dtype: DTypeLike | None = None,
    eot: str | int | None = None,
    model: StrPath | None = None,
    max_error: float | None = None,
    mean_error: float | None = None,
    **keywords: Unpack[RunKeywords],
) -> Report:
    """Check a prepared folder, another tool's files or tables, or data in memory.

    A folder of ours has every hash checked and a sample of its documents recomputed; with `full`,
    all of them. Other data must be what `tokenizer` and its chat template would give; `only` names
    the checks to make. In place of a path, pass a dataset of rows with `input_ids`, or an iterable
    of batches, of which the first 10,000 rows are read unless `full` is set.
    Stored entropies are recomputed with `model`, within `max_error` and `mean_error` for each row.

    Several paths, or a plan, are checked each alone and then together.
    Damage is a fault in the report; only a check that cannot run raises `tokenproof.Error`.
    """
    if not all(limit is None or 0 <= limit < math.inf for limit in (max_error, mean_error)):
        raise bad_argument(Hint("{--max-error} and {--mean-error} must be zero or more."))
    running, progress = Executor.of(keywords), keywords.get("progress")
    if paths := several_paths(path := unlisted(path)):
        options = {"full": full, "tokenizer": tokenizer, "only": only, "dtype": dtype, "eot": eot}
        options |= {"model": model, "max_error": max_error, "mean_error": mean_error}

        def opened(each: StrPath) -> Dataset:
            return find_dataset(as_path(each), tokenizer, dtype, eot)

        is_first_shard = running.shard is None or running.shard.number == 0
        each_alone = partial(verify.__wrapped__, **options, **keywords)  # type: ignore[attr-defined]
        return verify_each(paths, each_alone, opened if is_first_shard else None)
    checks = None if only is None else named_checks(only, NAMES)
    place = as_path("<memory>")
    if is_path := isinstance(path, str | os.PathLike | RemotePath):
        place = as_path(path).absolute() if running.uses_ray else as_path(path)
    try:
        with running, system_errors(place):
            if is_path:
                dataset = find_dataset(place, tokenizer, dtype, eot)
            else:
                dataset = dataset_in_memory(path, LazyTokenizer(tokenizer), eot, is_whole=full)
            if model is not None:
                _require_use_for_model(dataset)
            run = Verification(dataset, full, eot, running, progress, model, max_error, mean_error)
            with closing(run):
                _verify(run, checks)
    except Error as error:
        if isinstance(error, Damaged) or error.finding.code == "not-a-dataset":
            return Report([error.finding])
        raise
    if full and run.gaps and is_ok(run.findings):
        gap = run.gaps[0]
        hint = (gap.hint or "Restore it.") + Hint(" To check the rest alone, leave out {--full}.")
        raise Error(gap.code, gap.message, gap.where, hint)
    if running.shard:
        run.figures.shard = str(running.shard)
    return Report(run.findings + _idle_flags(run, dtype, only), run.figures)


def _require_use_for_model(dataset: Dataset) -> None:
    for name, kind in all_kinds():
        if name != dataset.kind and (error := kind.missing(dataset.path)):
            raise error


def _verify(run: Verification, only: list[str] | None) -> None:
    dataset, executor = run.dataset, run.executor
    if dataset.manifest:
        _verify_folder(run, only)
    elif is_kind(dataset.kind):
        run.findings += kind_named(dataset.kind).verify(run)
    elif executor.shard:
        raise bad_argument(
            Hint("{--shard} needs a prepared folder, or entropy shards."), "Leave it out."
        )
    elif not dataset.splits:
        run.findings, run.figures = executor.call(partial(_verify_other_tables, dataset))
    else:
        # Ray's workers cannot see tables that were unpacked here. A worker runs the checks alone.
        is_remote = executor.cluster is not None and bool(dataset.files)
        workers = 1 if is_remote else executor.workers
        verify_ids = partial(verify_foreign, dataset, run.eot, run.full, only, workers)
        run.findings, run.figures = executor.call(verify_ids) if is_remote else verify_ids()
    if dataset.folder:
        run.findings = [_with_source(finding, run) for finding in run.findings]


def _verify_other_tables(dataset: Dataset) -> tuple[list[Finding], VerifyFigures]:
    """For a table without ids, the only check is that it can be read to its end."""
    findings: list[Finding] = []
    tables = dataset.all_tables
    first = first_records(tables)
    where = Where(str(dataset.path))
    if first and "input_ids" in first.columns:
        message = "input_ids must be a list of whole numbers in every record."
        findings.append(Finding("bad-shape", "fault", message, where, hint="Make the file again."))
    elif first and dataset.lazy_tokenizer.named is not None:
        message = f"There is no column input_ids to compare, only {listing(first.columns)}."
        hint = "Tokenize it first, as `prepare` does."
        findings.append(Finding("not-checked", "fault", message, where, hint=hint))
    return findings, read_to_the_end(tables, lambda table: read_table(*table), findings)


def _verify_folder(run: Verification, only: list[str] | None) -> None:
    outputs = run.executor.own_of(run.manifest.outputs, lambda entry: entry.bytes)
    run.findings += damaged_outputs(run.path, outputs, run.executor)
    run.damaged_files = {finding.where.file for finding in run.findings if finding.where}
    differences: list[Finding] = []
    failure = None
    try:
        if run.dataset.folder:
            _check_ids(run, run.dataset.folder)
        differences = kind_named(run.dataset.kind).verify(run)
    except Error as error:
        if is_storage_error(error):
            raise
        failure = error
    run.figures.files_hashed = len(outputs)

    # After a difference, hash other shards' inputs too, since a changed one would explain it.
    if changed := run.changed_inputs(only_own=not (differences or failure)):
        run.findings += changed
    elif _is_by_older_rules(run, differences, failure):
        first = failure.finding if failure else differences[0]
        run.findings.append(_older_rules_warning(run, first))
        differences, failure = [], None
    elif failure is None:
        run.findings += differences
    elif not isinstance(failure, Damaged):
        raise failure
    elif not run.damaged_files:  # Otherwise a wrong hash has reported the damage.
        run.findings.append(failure.finding)
    if run.dataset.folder and failure is None and run.is_first_shard:
        assert isinstance(run.figures, FolderFigures)
        is_rebuilt = bool(run.figures.tokens_recomputed) and not differences
        run.findings += check_folder(run, is_rebuilt, only)


def _is_by_older_rules(
    run: Verification, differences: list[Finding], failure: Error | None
) -> bool:
    """Whether an undamaged folder differs from its inputs because an earlier release made it."""
    if not run.manifest.is_of_older_release or run.manifest.is_converted or not run.dataset.folder:
        return False
    is_whole = is_ok(run.findings) and not isinstance(failure, Damaged)
    return is_whole and (failure is not None or not is_ok(differences))


def _older_rules_warning(run: Verification, first: Finding) -> Finding:
    message = (
        f"This folder is as {run.manifest.written_by} made it, but today's rules give other ids. "
        f"{first.message}"
    )
    hint = Hint("Prepare it again with {--overwrite}.")
    return Finding("reference-differs", "warning", message, first.where, hint=hint)


def _check_ids(run: Verification, folder: Folder) -> None:
    """The checks for every folder of ids, whichever command made it."""
    counts = folder.counts.values()
    # A prepared conversation counts once, however many sequences it has.
    chats = "sequences" if run.manifest.is_converted else "conversations"
    run.figures = FolderFigures(
        layout=folder.layout.name,
        dtype=folder.dtype,
        documents=sum(own[chats if folder.has_mask else "documents"] for own in counts),
        tokens=sum(own["tokens"] for own in counts),
    )
    splits = run.splits
    if run.dataset.lazy_tokenizer.named is not None:
        run.load(run.dataset.lazy_tokenizer.require)
    if run.damaged_files or not run.is_first_shard:
        return
    for name, split in splits.items():
        for key, counted in _counts_of(split).items():
            run.check_manifest(f"{name} {key.replace('_', ' ')}", split.counts[key], counted)
        if folder.end_id is not None and len(split.ids):
            edge = 0 if folder.layout.delimiter_first else len(split.ids) - 1
            run.check_manifest("end id", folder.end_id, int(split.ids.read(edge, edge + 1)[0]))


def _counts_of(split: Split) -> dict[str, int]:
    if split.mask is None:
        return {"tokens": len(split.ids), "documents": len(split)}
    assert split.records is not None
    trained = 0
    for first in range(0, len(split), _SEQUENCES_AT_ONCE):
        trained += int(split.sequences(first, first + _SEQUENCES_AT_ONCE).mask.sum())
    return {
        "conversations": len(np.unique(split.records.at(np.arange(len(split))))),
        "sequences": len(split),
        "rows": len(split.row_index),
        "tokens": len(split.ids),
        "trained_tokens": trained,
        "longest_row": replace(split, counts={}).longest_row,
    }


def _with_source(finding: Finding, run: Verification) -> Finding:
    """Add the document's input and line to a finding that names a stored document."""
    if finding.where is None or (document := finding.where.record) is None:
        return finding
    with suppress(Error):  # The damage is already in the report.
        for split in run.splits.values():
            names = {path.name for path in split.listed}
            if os.path.basename(finding.where.file or "") in names and document < len(split):
                [source] = split.sources([document], findings=[])
                if source.file:
                    message = finding.message + f" It came from {source}."
                    return msgspec.structs.replace(finding, message=message)
    return finding


def _idle_flags(run: Verification, dtype: DTypeLike | None, only: object) -> list[Finding]:
    dataset = run.dataset
    kind = kind_named(dataset.kind)
    is_foreign = bool(dataset.splits) and not dataset.manifest
    has_width = bool(dataset.splits) and dataset.kind != TABLES
    flags: list[tuple[str, object, bool, str]] = [
        ("--eot", run.eot, is_foreign, "it is for token files without a manifest"),
        ("--only", only, bool(dataset.splits), "it is for token and chat data"),
        ("--dtype", dtype, has_width, "it is for token files"),
        ("--tokenizer", dataset.lazy_tokenizer.named, kind.has_tokenizer, f"{kind.noun} have none"),
    ]
    given = {"--model": run.model, "--max-error": run.max_error, "--mean-error": run.mean_error}
    for flag, value in given.items():
        if value is not None:
            owner = next(each for _, each in all_kinds() if flag in each.own_flags)
            flags.append((flag, value, flag in kind.own_flags, f"it is for {owner.noun}"))
    return [
        idle_flag(flag, why) for flag, value, used, why in flags if value is not None and not used
    ]
