"""The commands and their flags. Each flag is a keyword of the command's Python function.

Defaults live in those functions: a flag that is not given is not passed. This package imports
nothing heavy, so that --help is instant.
"""

from tokenproof.cli.flags.checking import add_check_model, add_check_overlap, add_check_tokenizer
from tokenproof.cli.flags.common import EXIT_STATUSES, Parser, add_command
from tokenproof.cli.flags.datasets import (
    add_convert,
    add_diff,
    add_inspect,
    add_patch,
    add_trace,
    add_verify,
)
from tokenproof.cli.flags.preparing import (
    add_prepare_bert,
    add_prepare_chat,
    add_prepare_entropy,
    add_prepare_tokens,
)
from tokenproof.core.version import __version__


def build_parser() -> Parser:
    parser = Parser(
        prog="tokenproof",
        description="Prepare language-model training data, and prove it against its reference.",
        epilog=EXIT_STATUSES,
    )
    parser.add_argument("--version", action="version", version=f"tokenproof {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    prepare = commands.add_parser("prepare", help="turn input files into a folder with a manifest")
    recipes = prepare.add_subparsers(title="recipes", metavar="RECIPE", required=True)
    add_prepare_tokens(
        add_command(recipes, "tokens", "prepare_tokens", "turn text into token files")
    )
    add_prepare_chat(
        add_command(recipes, "chat", "prepare_chat", "turn conversations into fine-tuning data")
    )
    add_prepare_bert(
        add_command(recipes, "bert", "prepare_bert", "make BERT samples exactly as MLPerf does")
    )
    add_prepare_entropy(add_command(recipes, "entropy", "prepare_entropy", "score bytes for BLT"))
    patch = commands.add_parser("patch", help="turn stored entropies into patches")
    add_patch(patch.add_subparsers(title="actions", metavar="ACTION", required=True))
    add_verify(add_command(commands, "verify", "verify", "check that a dataset is whole and right"))
    add_diff(add_command(commands, "diff", "diff", "compare two datasets record by record"))
    add_inspect(add_command(commands, "inspect", "inspect", "show what token or chat data holds"))
    add_trace(add_command(commands, "trace", "trace", "show the documents of a training step"))
    add_convert(
        add_command(commands, "convert", "convert", "join datasets, drop documents, change layout")
    )
    check = commands.add_parser("check", help="check a tokenizer, an export, or data for overlap")
    checks = check.add_subparsers(title="checks", metavar="WHAT", required=True)
    add_check_tokenizer(
        add_command(checks, "tokenizer", "check_tokenizer", "find the text that breaks a tokenizer")
    )
    add_check_model(
        add_command(checks, "model", "check_model", "compare an export with its original")
    )
    add_check_overlap(
        add_command(
            checks, "overlap", "check_overlap", "find copies, or a benchmark, in token data"
        )
    )
    return parser
