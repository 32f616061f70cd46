"""Running a recipe: compare, plan, do the missing tasks, assemble, publish."""

import re
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from tokenproof.core.files import system_errors
from tokenproof.core.progress import OnProgress
from tokenproof.core.report import Error, Finding, Mismatch, Report, Where
from tokenproof.core.version import __version__
from tokenproof.jobs.bucket_folder import BucketFolder
from tokenproof.jobs.disk_folder import DiskFolder
from tokenproof.jobs.folder import OutputFolder
from tokenproof.jobs.freshness import manifest_of_twin, up_to_date_manifest
from tokenproof.jobs.job_array import JobArray
from tokenproof.jobs.manifest import REJECTED, Manifest, OutputEntry, input_entries
from tokenproof.jobs.recipe import Recipe
from tokenproof.jobs.results import Result, with_data
from tokenproof.jobs.runner import TaskRunner
from tokenproof.jobs.tasks import TaskHandler, start_workers, with_progress
from tokenproof.jobs.workspace import StagedOutput, Staging, Workspace, short_digest
from tokenproof.records.corpus import Corpus
from tokenproof.records.discovery import Discovery
from tokenproof.records.input import Inputs
from tokenproof.storage.paths import AnyPath, local_path, overlapped, write_whole
from tokenproof.storage.store import is_storage_error
from tokenproof.workers.executor import Executor, Shard


def find_inputs(
    output: AnyPath,
    train: Inputs,
    val: Inputs | None = None,
    owns: Callable[[str], bool] = lambda _: False,
) -> Discovery:
    """Expand what the user named, and leave out outputs that lie among it."""
    found = Discovery(output, _folder(output, owns, None).is_output)
    found.add(train, "train")
    if val is not None:
        found.add(val, "val")
    return found


def run(
    recipe: Recipe,
    found: Discovery,
    output: AnyPath,
    executor: Executor,
    overwrite: bool = False,
    progress: OnProgress | None = None,
) -> Report:
    """Make `output` hold what the recipe gives for these inputs. `executor` must be entered."""
    corpus = Corpus(found.inputs, recipe.reader(), executor.hash_files)
    lists_rejected = corpus.on_error != "fail"
    folder = _folder(
        output, lambda n: recipe.owns(n) or (lists_rejected and n == REJECTED), executor.shard
    )
    report = Report(found.findings(), {"output": str(output), "pieces": 0, "reused_pieces": 0})
    if executor.shard:
        corpus.require_files("--shard")
        report.stats |= {"shard": str(executor.shard), "waiting_for": []}

    with system_errors(output), folder, corpus:
        old = new = None
        try:
            old = up_to_date_manifest(recipe, corpus, folder, executor, overwrite, report)
            if old is None:
                workspace = _open_workspace(recipe, corpus, folder, executor, overwrite)
                new = _make(recipe, corpus, folder, workspace, executor, progress, report)
        except (Error, OSError) as failure:
            # Another process may have finished this job and deleted our temporary files.
            if is_storage_error(failure) or not (old := manifest_of_twin(recipe, corpus, folder)):
                raise
        if old:
            folder.mark_whole()
            message = "The output is whole and matches these inputs and settings; nothing was done."
            report.findings.append(Finding("up-to-date", "note", message, Where(str(output))))

    report.stats["up_to_date"] = old is not None
    if manifest := old or new:
        report.stats |= manifest.figures() | recipe.describe(manifest)
        report.stats |= {"waiting_for": []} if executor.shard else {}
    return report


def _folder(path: AnyPath, owns: Callable[[str], bool], shard: Shard | None) -> OutputFolder[Any]:
    if isinstance(path, Path):
        return DiskFolder(path, owns, shard)
    return BucketFolder(path, owns, shard)


def _open_workspace(
    recipe: Recipe, corpus: Corpus, folder: OutputFolder[Any], executor: Executor, overwrite: bool
) -> Workspace:
    artifact = recipe.tokenizer or recipe.model
    job = [__version__, recipe.name, recipe.settings, artifact and artifact.sha256]
    # Machines may mount the inputs under different paths, so only their base names count.
    inputs = [(each.base_name, each.split, each.stamp[:2]) for each in corpus.inputs]
    workspace = folder.workspace_for(short_digest(job), short_digest(inputs), overwrite)
    if executor.cluster:
        probe = workspace.root / "probe"
        write_whole(probe, [b"Can every node see this?"])
        files = [each.file for each in corpus.inputs if each.size is not None]
        executor.require_visible([*files, probe])
    return workspace


def _make(
    recipe: Recipe,
    corpus: Corpus,
    folder: OutputFolder[Any],
    workspace: Workspace,
    executor: Executor,
    progress: OnProgress | None,
    report: Report,
) -> Manifest | None:
    """Returns None if this is a shard, and others are not yet done."""
    methods, mismatches = recipe.methods(), list[Finding]()
    if len(methods) > 1:
        corpus.keep_copy_in(local_path(folder.work))
    most = recipe.most_workers(corpus)
    for method in methods:
        handler = TaskHandler(TaskRunner(method, corpus.reader, workspace), corpus.reader)
        try:
            with start_workers(handler, executor, most, recipe.needs_gpu) as do:
                plan = recipe.plan(corpus)
                results: Iterable[Result] | None
                if executor.shard:
                    array = JobArray(executor.shard, plan, do, corpus, workspace, mismatches)
                    if (results := _do_shard(array, folder, progress, report)) is None:
                        return None
                else:
                    corpus.start_hashing()
                    results = with_progress(do(plan), corpus.total_bytes, progress)
                manifest, outputs = _assemble(recipe, results, corpus, workspace, executor, report)
        except Mismatch as mismatch:
            mismatches.append(mismatch.finding)
            report.findings.append(mismatch.finding)
        else:
            folder.publish(manifest, workspace, outputs)
            return manifest
    raise AssertionError("The last method is the reference, which cannot mismatch.")


def _do_shard(
    array: JobArray, folder: OutputFolder[Any], progress: OnProgress | None, report: Report
) -> list[Result] | None:
    """Do this shard's tasks. Returns the results of all shards if none is missing."""
    own = array.do_own_tasks(progress)
    report.stats |= {"pieces": len(own), "reused_pieces": sum(each.is_reused for each in own)}
    report.stats["waiting_for"] = array.missing_shards()
    if is_last := not report.stats["waiting_for"]:
        folder.await_turn_to_finish()
        array.read_lists()
    if folder.new_manifest():  # If it is of this very job, `run` reports success instead.
        cause, where = "Another job was finished in this folder meanwhile.", Where(str(folder.path))
        raise Error("output-busy", cause, where, "Choose another folder.")
    return array.all_results() if is_last else None


def _assemble(
    recipe: Recipe,
    results: Iterable[Result],
    corpus: Corpus,
    workspace: Workspace,
    executor: Executor,
    report: Report,
) -> tuple[Manifest, list[StagedOutput]]:
    outputs: list[StagedOutput] = []
    reused: list[bool] = []

    def noted() -> Iterator[Result]:
        for result in results:
            outputs.extend(result.files)
            reused.append(result.is_reused)
            yield result

    def accepted() -> Iterator[Result]:
        yield from ledger.accepted(noted())
        if not recipe.allows_empty_input:
            ledger.require_documents()

    with Staging(workspace) as out:
        ledger = corpus.ledger(lambda line: out.file(REJECTED).write(line))
        # Locally, assembling runs beside the workers. On a cluster it is one more task after them.
        taken = list(accepted()) if executor.cluster else accepted()
        contents, remarks, files = executor.call(partial(_write_outputs, recipe, taken, workspace))
        outputs = sorted([*outputs, *files, *out.finish()], key=lambda staged: staged.name)
    report.findings += map(_with_overwrite, ledger.findings() + remarks.findings)
    report.stats |= {"pieces": len(reused), "reused_pieces": sum(reused), **remarks.stats}
    manifest = Manifest(
        recipe=recipe.name,
        settings=msgspec.to_builtins(recipe.settings),
        tokenizer=recipe.tokenizer,
        model=recipe.model,
        contents=contents,
        inputs=input_entries(corpus, ledger, workspace.output),
        outputs=[OutputEntry(each.name, each.bytes, each.sha256) for each in outputs],
    )
    return manifest, outputs


def _with_overwrite(finding: Finding) -> Finding:
    """A hint to prepare with another flag must say how to replace what this run publishes."""
    if not re.search(r"\b[Pp]ass (a \w+ )?--", finding.hint or ""):
        return finding
    return msgspec.structs.replace(finding, hint=f"{finding.hint} Add --overwrite to start again.")


def _write_outputs(
    recipe: Recipe, results: Iterable[Result], workspace: Workspace
) -> tuple[dict[str, Any], Report, list[StagedOutput]]:
    with system_errors(workspace.output), Staging(workspace, resumable=True) as out:
        loaded = overlapped(partial(with_data, workspace.results), results, [workspace.output])
        contents, remarks = recipe.assemble(loaded, out)
        assert next(loaded, None) is None, "A recipe must take all results."
        return contents, remarks, out.finish()
