"""The one table of commands. Each is a function of `tokenproof`, whose keywords are its flags.

Defaults live in those functions: a flag that is not given is not passed. Nothing heavy is imported
here, so that --help is instant.
"""

from collections.abc import Callable
from typing import NamedTuple

from tokenproof.base.version import __version__
from tokenproof.cli.flags import checking, datasets, preparing
from tokenproof.cli.flags.common import EXIT_STATUSES, Parser


class Command(NamedTuple):
    words: str
    # The module that has its function.
    home: str
    add_flags: Callable[[Parser], None]
    purpose: str
    # The argument that takes all positional words, even those that stand between flags.
    positionals: str | None = None

    @property
    def function(self) -> str:
        return self.words.replace(" ", "_")

    @property
    def resumes(self) -> bool:
        return self.words.startswith(("prepare", "convert"))


_ALL = [
    Command(
        "prepare tokens",
        "prepare.tokens.prepare",
        preparing.add_prepare_tokens,
        "turn text into token files",
        "inputs",
    ),
    Command(
        "prepare chat",
        "prepare.chat.prepare",
        preparing.add_prepare_chat,
        "turn conversations into fine-tuning data",
        "inputs",
    ),
    Command(
        "prepare bert",
        "prepare.bert.prepare",
        preparing.add_prepare_bert,
        "make BERT samples exactly as MLPerf does",
        "inputs",
    ),
    Command(
        "prepare entropy",
        "prepare.entropy.prepare",
        preparing.add_prepare_entropy,
        "score bytes for BLT",
        "inputs",
    ),
    Command(
        "patch stats",
        "prepare.entropy.patch_commands",
        datasets.add_patch_stats,
        "the mean patch size, and a histogram",
    ),
    Command(
        "patch calibrate",
        "prepare.entropy.patch_commands",
        datasets.add_patch_calibrate,
        "find the threshold for a size",
    ),
    Command(
        "patch view",
        "prepare.entropy.patch_commands",
        datasets.add_patch_view,
        "show text with its entropies and boundaries",
    ),
    Command(
        "verify",
        "check.data.verify",
        datasets.add_verify,
        "check that a dataset is whole and right",
    ),
    Command("diff", "check.diff.check", datasets.add_diff, "compare two datasets record by record"),
    Command(
        "inspect",
        "check.inspect.inspect",
        datasets.add_inspect,
        "show what token or chat data holds",
    ),
    Command(
        "trace",
        "check.trace.trace",
        datasets.add_trace,
        "show the documents of a training step",
        "path",
    ),
    Command(
        "convert",
        "conversion.convert",
        datasets.add_convert,
        "join, shuffle or mix datasets, or change the layout",
        "paths",
    ),
    Command(
        "check tokenizer",
        "check.tokenizer.check",
        checking.add_check_tokenizer,
        "find the text that breaks a tokenizer",
        "name_or_object",
    ),
    Command(
        "check trainer",
        "check.trainer.check",
        checking.add_check_trainer,
        "compare a training step with a plain reference",
    ),
    Command(
        "check weights",
        "check.weights.check",
        checking.add_check_weights,
        "see whether a fine-tuning is in a saved model",
    ),
    Command(
        "check model",
        "check.model.check",
        checking.add_check_model,
        "compare an export with its original",
    ),
    Command(
        "check server",
        "check.server.check",
        checking.add_check_server,
        "compare a served model with its original",
    ),
    Command(
        "check overlap",
        "check.overlap.check",
        checking.add_check_overlap,
        "find copies, or a benchmark, in token data",
    ),
]
COMMANDS = {command.function: command for command in _ALL}
# For the first of two words: its purpose, and what help calls the second.
_GROUPS = {
    "prepare": ("turn input files into a folder with a manifest", "recipes", "RECIPE"),
    "patch": ("turn stored entropies into patches", "actions", "ACTION"),
    "check": ("check a tokenizer, a trainer, a model, a server, or overlap", "checks", "WHAT"),
}


def build_parser() -> Parser:
    parser = Parser(
        prog="tokenproof",
        description="Prepare language-model training data, and prove it against its reference.",
        epilog=EXIT_STATUSES,
    )
    parser.add_argument("--version", action="version", version=f"tokenproof {__version__}")
    groups = {"": parser.add_subparsers(title="commands", metavar="COMMAND", required=True)}
    for command in _ALL:
        group, _, name = command.words.rpartition(" ")
        if group not in groups:
            purpose, title, metavar = _GROUPS[group]
            outer = groups[""].add_parser(group, help=purpose)
            groups[group] = outer.add_subparsers(title=title, metavar=metavar, required=True)
        description = f"{command.purpose[0].upper()}{command.purpose[1:]}."
        own = groups[group].add_parser(
            name, help=command.purpose, description=description, epilog=EXIT_STATUSES
        )
        own.set_defaults(function=command.function)
        own.add_argument("--json", action="store_true", help="print the report as one JSON object")
        own.add_argument("--html", metavar="FILE", help="also write the report as a page")
        command.add_flags(own)
    return parser
