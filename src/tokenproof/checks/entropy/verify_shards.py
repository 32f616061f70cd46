"""`verify` on entropy shards, ours or BLT's own."""

import math
from dataclasses import replace
from functools import partial

import msgspec
import numpy as np
from numpy.typing import NDArray

from tokenproof.checks.inputs import (
    REBUILD,
    artifact_unusable,
    changed_files,
    inputs_missing,
)
from tokenproof.checks.options import VerifyOptions
from tokenproof.core.report import Damaged, Error, Finding, Report, Where
from tokenproof.datasets.inputs import locate
from tokenproof.datasets.tables import EntropyShards
from tokenproof.jobs.freshness import damaged_outputs
from tokenproof.jobs.manifest import Manifest
from tokenproof.recipes.entropy.checkpoint import Checkpoint, find_checkpoint
from tokenproof.recipes.entropy.settings import EntropySettings
from tokenproof.recipes.entropy.shard_files import ScoredRows, read_shard, require_marker
from tokenproof.recipes.entropy.tokens import VOCABULARY_SIZE
from tokenproof.storage.paths import AnyPath

# The largest and the mean error of a row. bfloat16 gets room for its noise; float32 needs only
# room for float16 storage, which costs at most 0.002.
_LIMITS = {"bf16": (0.25, 0.03), "fp32": (0.01, 0.003)}


def verify_shards(dataset: EntropyShards, options: VerifyOptions) -> Report:
    if dataset.manifest:
        return _verify_folder(dataset, dataset.manifest, options)
    report, shards = Report(), options.executor.own_of(dataset.files, lambda _: 1)
    checkpoint = None if options.model is None else find_checkpoint(options.model)
    _check([shard.path for shard in shards], checkpoint, dataset.settings, options, report)
    if checkpoint is None:
        message = "The entropies were not recomputed."
        report.findings.append(Finding("not-checked", "note", message, hint="Pass --model."))
    return report


def _verify_folder(dataset: EntropyShards, manifest: Manifest, options: VerifyOptions) -> Report:
    path, executor = dataset.path, options.executor
    outputs = executor.own_of(manifest.outputs, lambda entry: entry.bytes)
    entries = executor.own_of(manifest.inputs, lambda entry: entry.bytes)
    report = Report(damaged_outputs(path, outputs, executor), {"files_hashed": len(outputs)})
    options = replace(options, full=options.full or not report.ok)
    located = list(zip(entries, locate(entries, path), strict=True))
    whole = [(entry, file) for entry, file in located if file and entry.sha256_of == "bytes"]
    report.findings += changed_files(whole, executor)
    if gone := [entry for entry, file in located if file is None]:
        report.findings.append(inputs_missing(gone, "only the stored text was scored"))
    checkpoint: Checkpoint | None = None
    try:
        recorded = manifest.model.place(path) if manifest.model else ""
        found = find_checkpoint(options.model or recorded)
        manifest.require_artifact(found.name, found.artifact().sha256)
        checkpoint = found
    except Error as error:
        report.findings.append(artifact_unusable(error, options.model is not None, "model"))
    shards = [path / entry.name for entry in outputs if entry.name.endswith(".arrow")]
    _check(
        [each for each in shards if each.exists()], checkpoint, dataset.settings, options, report
    )
    # The usual hint says to score again. A folder of ours would count as up to date, so it needs
    # another hint.
    report.findings = [
        msgspec.structs.replace(each, hint=each.hint.replace("Score the text again", REBUILD))
        if each.hint
        else each
        for each in report.findings
    ]
    return report


def _check(
    shards: list[AnyPath],
    checkpoint: Checkpoint | None,
    settings: EntropySettings,
    options: VerifyOptions,
    report: Report,
) -> None:
    executor = options.executor
    executor.require_visible(shards)
    largest = math.log(checkpoint.shape.vocab_size if checkpoint else VOCABULARY_SIZE)
    sound: list[tuple[AnyPath, NDArray[np.int64]]] = []
    with executor.pool(partial(_structure, largest), len(shards) or 1) as pool:
        for shard, (findings, lengths) in zip(shards, pool.map(shards), strict=True):
            report.findings += findings
            sound += [(shard, lengths)] if len(lengths) else []
    records = sum(len(lengths) for _, lengths in sound)
    report.stats |= {
        "format": "entropy",
        "files": len(shards),
        "records": records,
        "rows_recomputed": 0,
    }
    if report.ok and not records and executor.shard is None:
        where = Where(str(shards[0])) if shards else None
        report.findings.append(Finding("no-records", "fault", "There are no rows.", where))
    if checkpoint is None or not records:
        return
    # This needs torch, which checking the structure alone does not.
    from tokenproof.checks.entropy.recompute import Limits, recompute

    given = zip((options.max_error, options.mean_error), _LIMITS[settings.precision], strict=True)
    limits = Limits(*(default if limit is None else limit for limit, default in given))
    total = recompute(
        sound, checkpoint, limits, settings.carry_context, options.full, executor, options.progress
    )
    report.findings += total.findings()
    report.stats |= {
        "rows_recomputed": total.rows,
        "share_recomputed": total.tokens / sum(int(lengths.sum()) for _, lengths in sound),
        "largest_error": total.largest_error,
        "largest_mean_error": total.largest_mean_error,
        **limits._asdict(),
    }


def _structure(largest: float, shard: AnyPath) -> tuple[list[Finding], NDArray[np.int64]]:
    """A shard's faults, and its rows' lengths unless it is damaged."""
    lengths, outside = [np.empty(0, np.int64)], list[Finding]()
    try:
        require_marker(shard)
        for rows in read_shard(shard):
            rows.require_sound()
            lengths.append(np.diff(rows.offsets))
            outside = outside or _out_of_range(rows, largest)
    except Damaged as damage:
        return [damage.finding], lengths[0]
    return outside, np.concatenate(lengths)


def _out_of_range(rows: ScoredRows, largest: float) -> list[Finding]:
    values = rows.entropies.astype(np.float32)
    if not (wrong := (values < -0.01) | (values > largest + 0.05)).any():
        return []
    place = int(wrong.argmax())
    row = int(np.searchsorted(rows.offsets, place, "right")) - 1
    where = rows.where(row, place - int(rows.offsets[row]))
    message, hint = "No entropy in nats can have this value.", "It may be in bits."
    return [
        Finding(
            "entropies-out-of-range",
            "fault",
            message,
            where,
            f"0 to {largest:.3f}",
            float(values[place]),
            hint,
        )
    ]
