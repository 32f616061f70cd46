"""The four scripts' flags, parsed as the originals parse them."""

import argparse
from collections.abc import Sequence
from functools import partial
from typing import Any

import tokenproof
from tokenproof.cli.flags.common import Parser
from tokenproof.cli.main import present

_BOOLEANS = ("do_lower_case", "do_whole_word_mask", "preserve_unused_tokens")
_TRUTHS = {"true": True, "t": True, "1": True, "false": False, "f": False, "0": False}


def main(argv: Sequence[str]) -> int:
    def call() -> "tokenproof.Report":
        arguments = vars(_parser().parse_args([*map(_spelt_out, argv)] or ["--help"]))
        from tokenproof.compat.mlperf import scripts

        report: tokenproof.Report = getattr(scripts, arguments.pop("script"))(**arguments)
        return report

    return present(call, "diff" if argv[:1] == ["check_part"] else "written_files", as_json=False)


def _spelt_out(word: str) -> str:
    """absl takes one dash too, `--flag` for true and `--noflag` for false."""
    if word[:1] == "-" and word[1:2].isalpha() and word != "-h":
        word = f"-{word}"
    if word.removeprefix("--") in _BOOLEANS:
        return f"{word}=true"
    return f"--{word[4:]}=false" if word.removeprefix("--no") in _BOOLEANS else word


def _boolean(word: str) -> bool:
    if word.lower() not in _TRUTHS:
        raise argparse.ArgumentTypeError(f"{word!r} is neither true nor false")
    return _TRUTHS[word.lower()]


def _parser() -> Parser:
    parser = Parser(prog="python -m tokenproof.compat.mlperf", description=__doc__)
    scripts = parser.add_subparsers(dest="script", required=True)

    def script(name: str, purpose: str, required: list[str], **optional: Any) -> Any:
        add = scripts.add_parser(name, help=purpose, description=purpose).add_argument
        for flag in required:
            add(f"--{flag}", required=True)
        for flag, kind in optional.items():
            add(f"--{flag}", type=kind)
        return add

    with_lengths = partial(script, max_seq_length=int, max_predictions_per_seq=int)
    with_lengths(
        "create_pretraining_data",
        "one run over all inputs, dealt out to the output TFRecords",
        ["input_file", "output_file", "vocab_file"],
        random_seed=int,
        dupe_factor=int,
        masked_lm_prob=float,
        short_seq_prob=float,
        **dict.fromkeys(_BOOLEANS, _boolean),
    )
    with_lengths(
        "pick_eval_samples",
        "take evenly spaced records",
        ["input_tfrecord", "output_tfrecord"],
        num_examples_to_pick=int,
    )
    with_lengths(
        "check_part",
        "compare a pickle with a TFRecord",
        ["preprocessed_part", "tf_records"],
        is_eval=bool,
    )
    add = script("wikipedia", "tinygrad's pickles under $BASEDIR", [])
    add("step", choices=["pre-train", "pre-eval"])
    add("part", nargs="?", help="a number, or all")
    return parser
