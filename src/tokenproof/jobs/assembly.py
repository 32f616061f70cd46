"""From the results of all tasks to the files and the manifest that are to be published."""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import msgspec

from tokenproof.base.files import system_errors
from tokenproof.base.findings import Finding
from tokenproof.base.hints import Hint, options_in
from tokenproof.base.report.report import Report
from tokenproof.inputs.corpus import Corpus
from tokenproof.jobs.assembling_stage import AssemblingStage
from tokenproof.jobs.manifest import REJECTED, Manifest, OutputEntry, input_entries
from tokenproof.jobs.recipe import Assembled, Recipe
from tokenproof.jobs.results import Result
from tokenproof.jobs.workers.executor import Executor
from tokenproof.jobs.workspace import StagedOutput, Staging, Workspace


def assemble(
    recipe: Recipe,
    results: Iterable[Result],
    corpus: Corpus,
    workspace: Workspace,
    executor: Executor,
    report: Report,
) -> tuple[Manifest, list[StagedOutput], dict[str, Any]]:
    """Count the records, have the recipe write its files, and list all that in a manifest.

    Also returns the figures that are about this run only.
    """
    outputs: list[StagedOutput] = []
    reused: list[bool] = []

    def noted() -> Iterator[Result]:
        for result in results:
            outputs.extend(result.files)
            reused.append(result.is_reused)
            yield result

    def accepted() -> Iterator[Result]:
        yield from ledger.accepted(noted())
        if recipe.reads_records:
            ledger.require_documents()
            ledger.require_no_repeats()

    with Staging(workspace) as out:
        ledger = corpus.ledger(lambda line: out.file(REJECTED).write(line))
        write = partial(_write_outputs, recipe, workspace)
        (contents, findings, figures), files = executor.consume(write, accepted())
        outputs = sorted([*outputs, *files, *out.finish()], key=lambda staged: staged.name)
    report.findings += map(_with_overwrite, [*ledger.findings(), *findings])
    manifest = Manifest(
        recipe=recipe.name,
        settings=msgspec.to_builtins(recipe.settings),
        tokenizer=recipe.tokenizer and recipe.tokenizer.seen_from(workspace.output),
        model=recipe.model and recipe.model.seen_from(workspace.output),
        contents=contents,
        inputs=input_entries(corpus, ledger, workspace.output),
        outputs=[OutputEntry(each.name, each.bytes, each.sha256) for each in outputs],
    )
    recipe.finish_inputs(manifest.inputs)
    return manifest, outputs, {"pieces": len(reused), "reused_pieces": sum(reused), **figures}


def _with_overwrite(finding: Finding) -> Finding:
    """Add --overwrite to a hint that suggests other flags, since the output will exist by then."""
    if finding.hint is None or not options_in(finding.hint):
        return finding
    hint = finding.hint + Hint(" Add {--overwrite} to start again.")
    return msgspec.structs.replace(finding, hint=hint)


def _write_outputs(
    recipe: Recipe, workspace: Workspace, results: Iterable[Result]
) -> tuple[Assembled, list[StagedOutput]]:
    with system_errors(workspace.output), AssemblingStage(workspace) as out:
        loaded = out.taking(results)
        assembled = recipe.assemble(loaded, out)
        assert next(loaded, None) is None, "A recipe must take all results."
        return assembled, out.finish()
