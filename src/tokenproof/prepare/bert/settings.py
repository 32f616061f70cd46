"""The settings of `prepare bert`. They have the names and defaults of the reference's flags."""

import msgspec

from tokenproof.base.arguments import bad_argument, require_choice, require_integer
from tokenproof.base.hints import Hint
from tokenproof.base.storage.paths import AnyPath
from tokenproof.jobs.manifest import Manifest, OutputName, checked, damaged_manifest

RECIPE = "bert"
SUFFIXES = {"tfrecord": ".tfrecord", "pickle": ".pkl", "hdf5": ".hdf5"}
PRESETS = {"mlperf": {"max_seq_length": 512, "max_predictions_per_seq": 76}}
# [CLS], two [SEP], and a token each for A and B.
SHORTEST_SAMPLE = 5
_LONGEST_SAMPLE = 1 << 16


class BertSettings(msgspec.Struct, frozen=True, kw_only=True):
    max_seq_length: int = 128
    max_predictions_per_seq: int = 20
    random_seed: int = 12345
    dupe_factor: int = 10
    masked_lm_prob: float = 0.15
    short_seq_prob: float = 0.1
    do_lower_case: bool = True
    do_whole_word_mask: bool = False
    preserve_unused_tokens: bool = False
    eval_pick: int | None = None
    format: str = "tfrecord"
    variable_length: bool = False
    on_error: str = "fail"

    def __post_init__(self) -> None:
        require_integer("--max-seq-length", self.max_seq_length, SHORTEST_SAMPLE)
        require_integer("--max-predictions-per-seq", self.max_predictions_per_seq, 1)
        require_integer("--dupe-factor", self.dupe_factor, 1)
        require_choice("--format", self.format, list(SUFFIXES))
        require_choice("--on-error", self.on_error, ("fail", "skip", "repair"))
        if self.eval_pick is not None:
            require_integer("--eval-pick", self.eval_pick, 1)
        if not isinstance(self.random_seed, int):
            raise bad_argument(
                Hint("{--random-seed} must be a whole number; got {!r}.", self.random_seed)
            )
        if max(self.max_seq_length, self.max_predictions_per_seq) > _LONGEST_SAMPLE:
            raise bad_argument(f"A sample may have at most {_LONGEST_SAMPLE:,} positions.")
        for name in ("masked_lm_prob", "short_seq_prob"):
            if not (isinstance(value := getattr(self, name), int | float) and 0 <= value <= 1):
                raise bad_argument(
                    f"--{name.replace('_', '-')} must be from 0 to 1; got {value!r}."
                )
        if self.variable_length and self.format != "hdf5":
            raise bad_argument(
                "Only HDF5 has a variable-length form.", Hint("Pass {--format hdf5}.")
            )

    def predictions_for(self, tokens: int) -> int:
        return min(self.max_predictions_per_seq, max(1, round(tokens * self.masked_lm_prob)))


def picked(samples: int, wanted: int) -> list[int]:
    """The samples that --eval-pick keeps. Like the reference, it divides first, in floats."""
    return [int(number * (samples / wanted)) for number in range(wanted)]


class SampleFile(msgspec.Struct):
    name: OutputName
    samples: int


def listed_files(path: AnyPath, manifest: Manifest) -> list[SampleFile]:
    """The output files that the manifest lists, in the order of the inputs."""
    listed = checked(path, manifest.contents.get("files"), list[SampleFile])
    if not listed or len(listed) != len(manifest.inputs):
        raise damaged_manifest(path, "its inputs and outputs do not pair up")
    return listed
