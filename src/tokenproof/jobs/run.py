"""Running a recipe: compare, plan, do the missing tasks, assemble, publish."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec
from msgspec import UNSET

from tokenproof.base.files import system_errors
from tokenproof.base.findings import Error, Finding, Mismatch, Where
from tokenproof.base.report.report import Report
from tokenproof.base.storage.paths import AnyPath, local_path, read_if_there, write_whole
from tokenproof.base.storage.store import is_storage_error
from tokenproof.base.version import __version__
from tokenproof.inputs.corpus import Corpus
from tokenproof.inputs.discovery import Discovery
from tokenproof.inputs.folders import choose_files
from tokenproof.inputs.input import Input, Inputs
from tokenproof.inputs.keywords import FolderKeywords, settled_doubts
from tokenproof.inputs.options import ReadOptions
from tokenproof.inputs.selection import Selection
from tokenproof.jobs.assembly import assemble
from tokenproof.jobs.bucket_folder import BucketFolder
from tokenproof.jobs.disk_folder import DiskFolder
from tokenproof.jobs.figures import JobFigures
from tokenproof.jobs.folder import OutputFolder
from tokenproof.jobs.freshness import require_same_as_older, same_new_manifest, up_to_date_manifest
from tokenproof.jobs.job_array import JobArray
from tokenproof.jobs.manifest import (
    FILENAME,
    REJECTED,
    Manifest,
    checked,
    is_manifest,
    read_manifest,
)
from tokenproof.jobs.recipe import Recipe
from tokenproof.jobs.results import Result
from tokenproof.jobs.runner import TaskRunner
from tokenproof.jobs.tasks import start_workers, with_progress
from tokenproof.jobs.workers.executor import Executor, JobKeywords, Shard
from tokenproof.jobs.workspace import WORK, short_digest

_SETTINGS = "settings.json"
_UP_TO_DATE = "The output is whole and matches these inputs and settings; nothing was done."
# These only decide what a chunk holds, and a result's key covers that. So a run that differs in
# them can reuse each result whose chunk came out the same.
_READING_SETTINGS = ("input_format", "encoding")


@dataclass
class JobInputs:
    """The inputs of a run, the findings about them, and the doubts that options have settled."""

    inputs: list[Input]
    findings: Sequence[Finding] = ()
    settled: frozenset[str] = frozenset()
    # Other files that the run reads, such as a document list.
    also_read: Sequence[AnyPath] = ()
    # Why each other file of the folders was left out, by its path.
    left_out: dict[str, str] = field(default_factory=dict)


def run(
    recipe: Recipe,
    found: JobInputs,
    output: AnyPath,
    executor: Executor,
    keywords: JobKeywords,
    started: float | None = None,
) -> Report:
    """Make `output` hold what the recipe gives for these inputs. `executor` must be entered.

    `started` is what `time.perf_counter` gave when the command began.
    """
    started = started or time.perf_counter()
    overwrite, progress = keywords.get("overwrite", False), keywords.get("progress")
    reader = recipe.reader()
    reader.settled |= found.settled
    corpus, shard = Corpus(found.inputs, reader, executor.hash_files), executor.shard
    folder = _folder(output, recipe.owns, corpus.on_error != "fail", shard)
    job = JobFigures(output=str(output), shard=str(shard) if shard else UNSET)
    report = Report(list(found.findings), job)

    def finished(manifest: Manifest, of_run: Mapping[str, Any] | None) -> Report:
        """Complete the report. `of_run` is None if the folder was up to date."""
        if of_run is None:
            folder.mark_whole()
            report.findings.append(Finding("up-to-date", "note", _UP_TO_DATE, Where(str(output))))
        job.up_to_date, job.seconds = of_run is None, time.perf_counter() - started
        job.waiting_for = [] if shard else UNSET
        fields = msgspec.to_builtins(job) | manifest.figures() | recipe.describe(manifest)
        report.figures = checked(output, {**fields, **(of_run or {})}, recipe.figures_type)
        return report

    if shard:
        corpus.require_files("--shard")

    with (
        system_errors(output),
        folder,
        corpus,
        _success_if_done_meanwhile(recipe, corpus, folder, lambda new: finished(new, None)),
    ):
        if manifest := up_to_date_manifest(recipe, corpus, folder, executor, overwrite, report):
            return finished(manifest, None)

        folder.require_kept([*found.also_read, *_tokenizer_files(recipe)])
        workspace = folder.workspace_for(*_digests(recipe, corpus), overwrite)
        if recipe.keeps_settings:
            write_whole(workspace.root / _SETTINGS, [msgspec.json.encode(recipe.settings)])
        if executor.cluster:
            executor.require_visible([*corpus.files, workspace.probe()])
        recipe.get_ready(corpus, workspace, executor)
        methods, mismatches = recipe.methods(), list[Finding]()
        has_val_input = recipe.reads_records and any(each.split == "val" for each in found.inputs)
        if len(methods) > 1 or has_val_input:
            corpus.keep_copy_in(local_path(folder.work))
        if has_val_input:
            corpus.hold_out_validation_documents()

        for method in methods:
            runner = TaskRunner(method, corpus.reader, workspace, is_shard=shard is not None)
            most = recipe.most_workers(corpus)
            try:
                with start_workers(runner, corpus.reader, executor, most, recipe.needs_gpu) as do:
                    plan = recipe.plan(corpus)
                    results: Iterable[Result] | None
                    if shard:
                        array = JobArray(
                            shard, method.name, plan, do, corpus, workspace, mismatches
                        )
                        results = array.run(folder, progress, job)
                    else:
                        corpus.start_hashing()
                        results = do(plan)
                        if recipe.reads_records:
                            results = with_progress(results, corpus.total_bytes, progress)
                    if results is None:  # Other shards are not done yet.
                        job.seconds = time.perf_counter() - started
                        return report
                    manifest, files, figures = assemble(
                        recipe, results, corpus, workspace, executor, report
                    )
            except Mismatch as mismatch:  # A fast method failed its proof, so try the next.
                mismatches.append(mismatch.finding)
                report.findings.append(mismatch.finding)
                continue
            manifest.left_out = found.left_out or UNSET
            if not overwrite:
                require_same_as_older(folder, manifest)
            folder.publish(manifest, workspace, files)
            return finished(manifest, figures)
        raise AssertionError("The last method is the reference, which cannot mismatch.")
    return report


def find_inputs(
    output: AnyPath,
    options: ReadOptions,
    keywords: FolderKeywords,
    train: Inputs,
    val: Inputs | None = None,
    owns: Callable[[str], bool] = lambda _: False,
    has_val_input: bool = False,
) -> JobInputs:
    """Expand the paths that the user gave, and choose among folders' files with `choose_files`.

    `has_val_input` says whether the running command has that flag.
    """
    selection = Selection(keywords.get("include"), keywords.get("ignore"))
    discovery = Discovery(output, _folder(output, owns, True, None).is_output, selection)
    discovery.add(train, "train")
    if val is not None:
        discovery.add(val, "val")
    choice = choose_files(discovery, options, has_val_input)
    return JobInputs(
        choice.inputs, choice.findings, settled_doubts(keywords), left_out=choice.left_out
    )


def earlier_settings(output: AnyPath, also_finished: bool) -> dict[str, Any]:
    """The settings of a folder's unfinished job, or else of its finished one, or else {}."""
    with system_errors(output):
        jobs = (output / WORK).iterdir() if (output / WORK).is_dir() else ()
        for job in jobs:
            if job.is_dir() and (kept := read_if_there(job / _SETTINGS)):
                with suppress(ValueError):
                    return msgspec.json.decode(kept, type=dict[str, Any])
        is_finished = also_finished and is_manifest(output / FILENAME)
        return read_manifest(output).settings if is_finished else {}


def _folder(
    path: AnyPath, owns: Callable[[str], bool], lists_rejected: bool, shard: Shard | None
) -> OutputFolder[Any]:
    def writes(name: str) -> bool:
        return owns(name) or (lists_rejected and name == REJECTED)

    if isinstance(path, Path):
        return DiskFolder(path, writes, shard)
    return BucketFolder(path, writes, shard)


def _tokenizer_files(recipe: Recipe) -> list[Path]:
    """The tokenizer's local file, unless this run writes a copy of it again."""
    if recipe.tokenizer is None or recipe.tokenizer.commit:
        return []
    path = Path(recipe.tokenizer.name)
    return [] if recipe.owns(path.name) else [path]


def _digests(recipe: Recipe, corpus: Corpus) -> tuple[str, str]:
    """A workspace's `job` and `corpus`."""
    artifact = recipe.tokenizer or recipe.model
    settings = msgspec.to_builtins(recipe.settings)
    reading = [settings.pop(name, None) for name in _READING_SETTINGS]
    job = [__version__, recipe.name, settings, artifact and artifact.sha256]
    # Machines may mount the inputs under different paths, so only their base names count.
    inputs = [(each.base_name, each.split, each.stamp[:2]) for each in corpus.inputs]
    return short_digest(job), short_digest([inputs, reading])


@contextmanager
def _success_if_done_meanwhile(
    recipe: Recipe, corpus: Corpus, folder: OutputFolder[Any], succeed: Callable[[Manifest], object]
) -> Iterator[None]:
    """Another process may finish this job and delete our temporary files. Report success then."""
    try:
        yield
    except (Error, OSError) as failure:
        if is_storage_error(failure) or not (manifest := same_new_manifest(recipe, corpus, folder)):
            raise
        succeed(manifest)
