"""`verify` on a folder of BERT samples: the hashes, and the samples against the plain reference."""

from functools import partial
from itertools import islice
from typing import NamedTuple

import numpy as np

from tokenproof.base.files import StrPath
from tokenproof.base.findings import Damaged, Finding, Where
from tokenproof.base.hints import Hint
from tokenproof.base.storage.paths import AnyPath
from tokenproof.base.wording import count, percent
from tokenproof.dataset.tables.comparing import RecordComparison, record_hashes
from tokenproof.dataset.tables.files import TableFile
from tokenproof.jobs.manifest import checked
from tokenproof.prepare.bert.features import padded, read_samples, row_shape
from tokenproof.prepare.bert.reference import PlainRun
from tokenproof.prepare.bert.rules import check_records
from tokenproof.prepare.bert.settings import BertSettings, listed_files
from tokenproof.prepare.bert.text import read_text
from tokenproof.prepare.bert.vocabulary import find_vocabulary
from tokenproof.prepare.verification import REBUILD, TableFigures, Verification, VerifyFigures

# Without --full, the reference makes about this many samples: a few seconds of its time.
SAMPLE_SIZE = 12_000
_PICK_HINT = Hint("Samples that were picked from so many are recomputed only with {--full}.")


class _Task(NamedTuple):
    source: AnyPath | None
    table: TableFile
    most_samples: int | None


class SampleFigures(TableFigures, kw_only=True):
    samples_recomputed: int = 0

    def recomputed_rows(self) -> list[tuple[str, str]]:
        samples = count(self.samples_recomputed, "sample")
        share = percent(self.samples_recomputed / max(1, self.records))
        return [("recomputed", f"{samples} ({share}) with the plain reference")]

    def has_recomputed_nothing(self) -> bool:
        return not self.samples_recomputed


def verify_samples(run: Verification) -> list[Finding]:
    if run.dataset.manifest is None:
        tables = run.executor.own_of(run.dataset.all_tables, lambda _: 1)
        check = partial(_check_rules, list(tables), run.dataset.lazy_tokenizer.path)
        findings, run.figures = run.executor.call(check) if tables else ([], run.figures)
        return findings
    settings = checked(run.path, run.manifest.settings, BertSettings)
    samples = [file.samples for file in listed_files(run.path, run.manifest)]
    own = run.executor.own(samples)
    records = sum(samples[number] for number in own)
    figures = run.figures = SampleFigures(format=settings.format, files=len(own), records=records)
    ids = run.load(partial(_vocabulary, run))
    run.find_inputs("its samples were not recomputed")

    tasks, budget, tables = [], SAMPLE_SIZE, run.dataset.all_tables
    for number in sorted(own, key=samples.__getitem__):
        table, source = tables[number], run.inputs.get(number)
        # Recomputing a whole file takes minutes, so without --full only damaged files get that.
        in_full = run.full or str(table.path) in run.damaged_files
        if (in_full or budget > 0) and table.path.is_file():
            most_samples = None if in_full else SAMPLE_SIZE
            tasks.append(_Task(source.file if source else None, table, most_samples))
            budget -= samples[number]
    differences = []
    with run.executor.pool(partial(_recompute, ids, settings), len(tasks) or 1) as pool:
        for findings, recomputed in pool.map(tasks):
            differences += findings
            figures.samples_recomputed += recomputed
    if not figures.samples_recomputed:
        run.gaps += differences
    return differences


def _check_rules(
    tables: list[TableFile], vocab: StrPath | None
) -> tuple[list[Finding], VerifyFigures]:
    findings: list[Finding] = []
    ids = None if vocab is None else find_vocabulary(vocab).ids
    return findings, check_records(tables, ids, findings)


def _vocabulary(run: Verification) -> dict[str, int]:
    recorded = run.manifest.tokenizer
    place = recorded.place(run.path) if recorded else ""
    vocabulary = find_vocabulary(run.dataset.lazy_tokenizer.path or place)
    run.manifest.require_artifact(vocabulary.artifact.name, vocabulary.artifact.sha256)
    return vocabulary.ids


def _recompute(
    ids: dict[str, int] | None, settings: BertSettings, task: _Task
) -> tuple[list[Finding], int]:
    """The faults of one file, and the number of samples that were recomputed."""
    findings: list[Finding] = []
    if task.source is None or ids is None:
        check_records([task.table], ids, findings)
        return findings, 0
    where = Where(str(task.table.path))
    plain = PlainRun(read_text(task.source, settings.on_error).decode(), ids, settings)
    samples = list(islice(plain.samples(), task.most_samples))
    stored = read_samples(task.table)
    if settings.variable_length:
        stored = (padded(records, row_shape(settings).widths) for records in stored)
    try:
        if len(samples) != task.most_samples:
            result = RecordComparison().run(plain.rows(plain.finished(samples)).records(), stored)
            return _faults_in_order(result, where), min(result.counts)
        if settings.eval_pick:
            check_records([task.table], ids, findings)
            message = "The samples were checked, but not recomputed."
            return [*findings, Finding("not-checked", "note", message, where, hint=_PICK_HINT)], 0
        # The final order is known only after all samples are made. So each of the first samples is
        # looked for anywhere in the file.
        expected = record_hashes(plain.rows(samples).records())
        absent = ~np.isin(expected, record_hashes(stored), kind="sort")
    except Damaged as damage:
        return [damage.finding], 0
    if absent.any():
        message = f"It lacks {absent.sum():,} of the reference's first {len(samples):,} samples."
        hint = Hint("{--full} names the first. ") + REBUILD + "."
        findings.append(Finding("samples-differ", "fault", message, where, hint=hint))
    return findings, len(samples)


def _faults_in_order(result: RecordComparison, file: Where) -> list[Finding]:
    hint = REBUILD + "."
    if first := result.first:
        message = f"{result.records_differing:,} of its samples differ. {first.detail}"
        where = Where(file.file, None, first.record, first.field, first.position)
        pair = first.expected, first.actual
        return [Finding("samples-differ", "fault", message, where, *pair, hint)]
    if len(set(result.counts)) > 1:
        message = "The reference makes another number of samples."
        return [Finding("count-mismatch", "fault", message, file, *result.counts, hint)]
    return []
