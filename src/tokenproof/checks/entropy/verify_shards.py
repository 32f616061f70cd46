"""`verify` on entropy shards, ours or BLT's own."""

import math
from dataclasses import dataclass
from pathlib import Path

import msgspec
import numpy as np

from tokenproof.checks.inputs import artifact_unusable, inputs_changed, inputs_missing, locate
from tokenproof.core.arguments import bad_argument
from tokenproof.core.files import StrPath, sha256_file
from tokenproof.core.progress import OnProgress, Progress
from tokenproof.core.report import Damaged, Error, Finding, Report, Where
from tokenproof.recipes.entropy.checkpoint import Checkpoint, find_checkpoint
from tokenproof.recipes.entropy.settings import EntropySettings
from tokenproof.recipes.entropy.shard_files import ScoredRows, read_shard, require_marker
from tokenproof.recipes.entropy.tokens import VOCABULARY_SIZE
from tokenproof.shards.freshness import damaged_outputs
from tokenproof.shards.manifest import Manifest, damaged_manifest

# The largest and the mean error of a row. bfloat16 gets room for its noise; float32 needs only
# room for float16 storage, which costs at most 0.002.
_LIMITS = {"bf16": (0.25, 0.03), "fp32": (0.01, 0.003)}


@dataclass(frozen=True)
class EntropyCheck:
    model: StrPath | None
    full: bool
    max_error: float | None
    mean_error: float | None
    progress: OnProgress | None

    def __post_init__(self) -> None:
        if not all(
            limit is None or 0 <= limit < math.inf for limit in (self.max_error, self.mean_error)
        ):
            raise bad_argument("--max-error and --mean-error must be zero or more.")

    def of_folder(self, path: Path, manifest: Manifest) -> Report:
        try:
            settings = msgspec.convert(manifest.settings, EntropySettings)
        except (msgspec.ValidationError, Error) as error:
            raise damaged_manifest(path, str(error)) from None
        report = Report(damaged_outputs(path, manifest), {"files_hashed": len(manifest.outputs)})
        full = self.full or not report.ok
        located = [(entry, locate(entry, path)) for entry in manifest.inputs]
        whole = [(entry, file) for entry, file in located if file and entry.sha256_of == "bytes"]
        report.findings += inputs_changed(
            (entry, str(file), sha256_file(file)) for entry, file in whole
        )
        if gone := [entry for entry, file in located if file is None]:
            report.findings.append(inputs_missing(gone, "only the stored text was scored"))
        checkpoint: Checkpoint | None = None
        try:
            found = find_checkpoint(
                self.model or (manifest.model.pinned_name if manifest.model else "")
            )
            manifest.require_artifact(found.name, found.artifact().sha256)
            checkpoint = found
        except Error as error:
            report.findings.append(artifact_unusable(error, self.model is not None, "model"))
        shards = [path / entry.name for entry in manifest.outputs if entry.name.endswith(".arrow")]
        self._check(
            [shard for shard in shards if shard.exists()], checkpoint, settings, full, report
        )
        return report

    def of_shards(self, shards: list[Path]) -> Report:
        report = Report()
        checkpoint = None if self.model is None else find_checkpoint(self.model)
        self._check(shards, checkpoint, EntropySettings(precision="bf16"), self.full, report)
        if checkpoint is None:
            message = "The entropies were not recomputed."
            report.findings.append(Finding("not-checked", "note", message, hint="Pass --model."))
        return report

    def _check(
        self,
        shards: list[Path],
        checkpoint: Checkpoint | None,
        settings: EntropySettings,
        full: bool,
        report: Report,
    ) -> None:
        sound, lengths = [], [np.empty(0, np.int64)]
        largest = math.log(checkpoint.shape.vocab_size if checkpoint else VOCABULARY_SIZE)
        for shard in shards:
            try:
                require_marker(shard)
                own, outside = [], list[Finding]()
                for rows in read_shard(shard):
                    rows.require_sound()
                    own.append(np.diff(rows.offsets))
                    outside = outside or _out_of_range(rows, largest)
            except Damaged as damage:
                report.findings.append(damage.finding)
                continue
            report.findings += outside
            sound.append(shard)
            lengths += own
        all_lengths = np.concatenate(lengths)
        report.stats |= {
            "format": "entropy",
            "files": len(shards),
            "records": len(all_lengths),
            "rows_recomputed": 0,
        }
        if report.ok and not len(all_lengths):
            where = Where(str(shards[0])) if shards else None
            report.findings.append(Finding("no-records", "fault", "There are no rows.", where))
        if checkpoint is None or not len(all_lengths):
            return
        # These need torch, which checking the structure alone does not.
        from tokenproof.checks.entropy.recompute import Limits, Recomputation
        from tokenproof.recipes.entropy.model import choose_device, load_model

        given = zip((self.max_error, self.mean_error), _LIMITS[settings.precision], strict=True)
        limits = Limits(*(default if limit is None else limit for limit, default in given))
        work = Recomputation(
            load_model(checkpoint, choose_device(None)), limits, settings.carry_context
        )
        chosen, done = None if full else work.sample(all_lengths), 0
        for rows in (rows for shard in sound for rows in read_shard(shard)):
            for row in range(len(rows)):
                if chosen is None or done + row in chosen:
                    work.compare(rows, row, None if chosen is None else chosen[done + row])
                    if self.progress:
                        self.progress(
                            Progress(
                                work.rows / len(all_lengths if chosen is None else chosen),
                                work.rows,
                            )
                        )
            done += len(rows)
        report.findings += work.findings()
        report.stats |= {
            "rows_recomputed": work.rows,
            "share_recomputed": work.tokens / int(all_lengths.sum()),
            "largest_error": work.largest_error,
            "largest_mean_error": work.largest_mean_error,
            **limits._asdict(),
        }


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
