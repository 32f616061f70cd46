"""`verify` on entropy shards, ours or BLT's own."""

import math
from functools import partial

import numpy as np
from msgspec import UNSET, UnsetType
from numpy.typing import NDArray

from tokenproof.base.findings import Damaged, Finding, Where, is_ok
from tokenproof.base.hints import Hint
from tokenproof.base.storage.paths import AnyPath
from tokenproof.base.wording import count, percent
from tokenproof.jobs.manifest import checked
from tokenproof.prepare.entropy.checkpoint import Checkpoint, find_checkpoint
from tokenproof.prepare.entropy.settings import EntropySettings
from tokenproof.prepare.entropy.shard_files import ScoredRows, read_shard, require_marker
from tokenproof.prepare.entropy.tokens import VOCABULARY_SIZE
from tokenproof.prepare.verification import REBUILD, TableFigures, Verification

# The limits for a row's largest and mean error. bfloat16 arithmetic is noisy. With float32, only
# the float16 storage adds an error, of at most 0.002.
_LIMITS = {"bf16": (0.25, 0.03), "fp32": (0.01, 0.003)}


class ShardFigures(TableFigures, kw_only=True):
    rows_recomputed: int = 0
    share_recomputed: float | UnsetType = UNSET
    largest_error: float | UnsetType = UNSET
    largest_mean_error: float | UnsetType = UNSET
    max_error: float | UnsetType = UNSET
    mean_error: float | UnsetType = UNSET

    def recomputed_rows(self) -> list[tuple[str, str]]:
        number, share = count(self.rows_recomputed, "row"), percent(self.share_recomputed or 0)
        rows = [("recomputed", f"{number} ({share} of the tokens) with the plain reference")]
        if self.largest_error is not UNSET:
            worst = f"{self.largest_error:.4f} at most, {self.largest_mean_error:.4f} on average"
            rows.append(("worst row", f"{worst} (limits {self.max_error} and {self.mean_error})"))
        return rows

    def has_recomputed_nothing(self) -> bool:
        return not self.rows_recomputed


def verify_shards(run: Verification) -> list[Finding]:
    """Returns no findings to blame on a changed input, since shards hold their own text."""
    shards = [table.path for table in run.dataset.all_tables if table.path.exists()]
    shards = list(run.executor.own_of(shards, lambda _: 1))
    figures = run.figures = ShardFigures(format="entropy", files=len(shards))
    if run.dataset.manifest:
        settings = checked(run.path, run.manifest.settings, EntropySettings)
        run.find_inputs("only the stored text was scored", are_needed=False)
        checkpoint = run.load(partial(_recorded_model, run), "model")
        remedy: str = REBUILD
    else:
        settings, remedy = EntropySettings(precision="bf16"), "Score the text again"
        checkpoint = None if run.model is None else find_checkpoint(run.model)

    sound = _sound_shards(run, shards, checkpoint)
    figures.records = sum(len(lengths) for _, lengths in sound)
    if is_ok(run.findings) and not figures.records and run.executor.shard is None:
        where = Where(str(shards[0])) if shards else None
        run.findings.append(Finding("no-records", "fault", "There are no rows.", where))
    if checkpoint is None and run.dataset.manifest is None:
        message = "The entropies were not recomputed."
        run.findings.append(Finding("not-checked", "note", message, hint=Hint("Pass {--model}.")))
        run.gaps.append(run.findings[-1])
    if checkpoint is None or not figures.records:
        return []

    # Imported late: it needs torch, which the checks above do not.
    from tokenproof.prepare.entropy.recompute import Limits, recompute_rows

    largest, mean = _LIMITS[settings.precision]
    figures.max_error = largest if run.max_error is None else run.max_error
    figures.mean_error = mean if run.mean_error is None else run.mean_error
    limits = Limits(figures.max_error, figures.mean_error)
    total = recompute_rows(run, sound, checkpoint, limits, settings.carry_context)
    run.findings += total.findings(remedy)
    figures.rows_recomputed = total.rows
    figures.share_recomputed = total.tokens / sum(int(lengths.sum()) for _, lengths in sound)
    figures.largest_error = total.largest_error
    figures.largest_mean_error = total.largest_mean_error
    return []


def _recorded_model(run: Verification) -> Checkpoint:
    recorded = run.manifest.model
    found = find_checkpoint(run.model or (recorded.place(run.path) if recorded else ""))
    run.manifest.require_artifact(found.name, found.artifact().sha256)
    return found


def _sound_shards(
    run: Verification, shards: list[AnyPath], checkpoint: Checkpoint | None
) -> list[tuple[AnyPath, NDArray[np.int64]]]:
    """The shards that can be read, each with the lengths of its rows."""
    run.executor.require_visible(shards)
    largest = math.log(checkpoint.shape.vocab_size if checkpoint else VOCABULARY_SIZE)
    sound = []
    with run.executor.pool(partial(_structure, largest), len(shards) or 1) as pool:
        for shard, (findings, lengths) in zip(shards, pool.map(shards), strict=True):
            run.findings += findings
            if len(lengths):
                sound.append((shard, lengths))
    return sound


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
    expected, actual = f"0 to {largest:.3f}", float(values[place])
    return [Finding("entropies-out-of-range", "fault", message, where, expected, actual, hint)]
