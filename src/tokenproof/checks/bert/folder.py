"""`verify` on a folder of BERT samples: the hashes, and the samples against the plain reference."""

from dataclasses import dataclass
from itertools import islice
from operator import itemgetter
from typing import NamedTuple

import numpy as np

from tokenproof.checks.bert.foreign import verify_tables
from tokenproof.checks.diff.compare import Comparison
from tokenproof.checks.diff.order import record_hashes
from tokenproof.checks.inputs import (
    REBUILD,
    artifact_unusable,
    changed_files,
    inputs_missing,
)
from tokenproof.checks.options import VerifyOptions
from tokenproof.core.files import StrPath
from tokenproof.core.report import Damaged, Error, Finding, Report, Where
from tokenproof.datasets.inputs import locate
from tokenproof.datasets.tables import BertFolder, TableFile
from tokenproof.jobs.freshness import damaged_outputs
from tokenproof.jobs.manifest import InputEntry, Manifest
from tokenproof.recipes.bert.features import padded, row_shape
from tokenproof.recipes.bert.reference import PlainRun
from tokenproof.recipes.bert.settings import BertSettings
from tokenproof.recipes.bert.text import read_text
from tokenproof.recipes.bert.vocabulary import find_vocabulary
from tokenproof.storage.paths import AnyPath
from tokenproof.workers.executor import Executor

# Without --full, the reference makes about this many samples: a few seconds of its time.
SAMPLE_SIZE = 12_000
_PICK_HINT = "Samples that were picked from so many are recomputed only with --full."


class _Task(NamedTuple):
    source: AnyPath | None
    table: TableFile
    most_samples: int | None


def verify_bert_folder(folder: BertFolder, options: VerifyOptions) -> Report:
    path, manifest, settings = folder.path, folder.manifest, folder.settings
    executor = options.executor
    own = executor.own(folder.samples)
    others = {file.path.name for number, file in enumerate(folder.files) if number not in own}
    files, samples = folder.files[own.start : own.stop], folder.samples[own.start : own.stop]
    entries = manifest.inputs[own.start : own.stop]
    outputs = [entry for entry in manifest.outputs if entry.name not in others]
    stats = {
        "format": settings.format,
        "files": len(files),
        "records": sum(samples),
        "files_hashed": len(outputs),
        "samples_recomputed": 0,
    }
    report = Report(damaged_outputs(path, outputs, executor), stats)
    damaged = {finding.where.file for finding in report.findings if finding.where}
    ids = _vocabulary(path, manifest, options.tokenizer, report)
    sources = _sources(entries, path, executor, report)

    tasks, budget = [], SAMPLE_SIZE
    for count, file, source in sorted(zip(samples, files, sources, strict=True), key=itemgetter(0)):
        # A wrong hash says that something changed; only a full pass can say what.
        in_full = options.full or str(file.path) in damaged
        if (in_full or budget > 0) and file.path.is_file():
            tasks.append(_Task(source, file, None if in_full else SAMPLE_SIZE))
            budget -= count
    with executor.pool(_Recomputer(ids or {}, settings), len(tasks) or 1) as pool:
        for findings, recomputed in pool.map(tasks):
            report.findings += findings
            report.stats["samples_recomputed"] += recomputed
    return report


@dataclass(frozen=True)
class _Recomputer:
    ids: dict[str, int]
    settings: BertSettings

    def __call__(self, task: _Task) -> tuple[list[Finding], int]:
        try:
            return self._recompute(task)
        except Damaged as damage:
            return [damage.finding], 0

    def _recompute(self, task: _Task) -> tuple[list[Finding], int]:
        if task.source is None or not self.ids:
            return verify_tables([task.table], self.ids or None).findings, 0
        where, widths = Where(str(task.table.path)), row_shape(self.settings).widths
        stored = task.table.records()
        if self.settings.variable_length:
            stored = (padded(records, widths) for records in stored)
        run = PlainRun(
            read_text(task.source, self.settings.on_error).decode(), self.ids, self.settings
        )
        samples = list(islice(run.samples(), task.most_samples))
        hint = f"{REBUILD}."
        if len(samples) != task.most_samples:
            result = Comparison().run(run.rows(run.finished(samples)).records(), stored)
            if first := result.first:
                message = f"{result.records_differing:,} of its samples differ. {first.detail}"
                where = Where(where.file, None, first.record, first.field, first.position)
                found = [
                    Finding(
                        "samples-differ",
                        "fault",
                        message,
                        where,
                        first.expected,
                        first.actual,
                        hint,
                    )
                ]
            elif len(set(result.counts)) > 1:
                message = "The reference makes another number of samples."
                found = [Finding("count-mismatch", "fault", message, where, *result.counts, hint)]
            else:
                found = []
            return found, min(result.counts)
        # The final order is known only after all samples are made. So each of the first samples is
        # looked for anywhere in the file.
        if self.settings.eval_pick:
            message = "The samples were checked, but not recomputed."
            return [
                *verify_tables([task.table], self.ids).findings,
                Finding("not-checked", "note", message, where, hint=_PICK_HINT),
            ], 0
        absent = ~np.isin(record_hashes(run.rows(samples).records()), record_hashes(stored))
        message = f"It lacks {absent.sum():,} of the reference's first {len(samples):,} samples."
        found = [
            Finding(
                "samples-differ", "fault", message, where, hint=f"--full names the first. {hint}"
            )
        ]
        return found if absent.any() else [], len(samples)


def _vocabulary(
    folder: AnyPath, manifest: Manifest, override: StrPath | None, report: Report
) -> dict[str, int] | None:
    recorded = manifest.tokenizer
    try:
        vocabulary = find_vocabulary(override or (recorded.place(folder) if recorded else ""))
        manifest.require_artifact(vocabulary.artifact.name, vocabulary.artifact.sha256)
    except Error as error:
        report.findings.append(artifact_unusable(error, was_named=override is not None))
        return None
    return vocabulary.ids


def _sources(
    entries: list[InputEntry], folder: AnyPath, executor: Executor, report: Report
) -> list[AnyPath | None]:
    """Each input that is still there and unchanged."""
    located = list(zip(entries, locate(entries, folder), strict=True))
    findings = changed_files([(entry, path) for entry, path in located if path], executor)
    changed = {finding.where.file for finding in findings if finding.where}
    report.findings += findings
    if gone := [entry for entry, path in located if path is None]:
        report.findings.append(inputs_missing(gone, "its samples were not recomputed"))
    return [None if str(path) in changed else path for _, path in located]
