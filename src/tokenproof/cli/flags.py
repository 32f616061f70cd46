"""The commands and their flags. Each flag is a keyword of the command's Python function.

Defaults live in those functions: a flag that is not given is not passed. This module imports
nothing heavy, so that --help is instant.
"""

import argparse
from typing import Any, NoReturn

from tokenproof.core.version import __version__

_EXIT = "Exit status: 0 done and no fault, 1 a check found a fault, 2 could not run."


class UsageError(Exception):
    def __init__(self, message: str, hint: str) -> None:
        super().__init__(message)
        self.hint = hint


def see_help(command: str) -> str:
    return f"See `{command} --help`."


class Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        # With abbreviations, any new flag could break a script.
        super().__init__(allow_abbrev=False, argument_default=argparse.SUPPRESS, **options)

    def error(self, message: str) -> NoReturn:
        raise UsageError(message, see_help(self.prog))


def build_parser() -> Parser:
    parser = Parser(
        prog="tokenproof",
        description="Prepare language-model training data, and prove it against its reference.",
        epilog=_EXIT,
    )
    parser.add_argument("--version", action="version", version=f"tokenproof {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    prepare = commands.add_parser("prepare", help="turn input files into a folder with a manifest")
    recipes = prepare.add_subparsers(title="recipes", metavar="RECIPE", required=True)
    _prepare_tokens(_command(recipes, "tokens", "prepare_tokens", "turn text into token files"))
    _prepare_chat(
        _command(recipes, "chat", "prepare_chat", "turn conversations into fine-tuning data")
    )
    _prepare_bert(
        _command(recipes, "bert", "prepare_bert", "make BERT samples exactly as MLPerf does")
    )
    _prepare_entropy(_command(recipes, "entropy", "prepare_entropy", "score bytes for BLT"))
    patch = commands.add_parser("patch", help="turn stored entropies into patches")
    _patch(patch.add_subparsers(title="actions", metavar="ACTION", required=True))
    _verify(_command(commands, "verify", "verify", "check that a dataset is whole and right"))
    _diff(_command(commands, "diff", "diff", "compare two datasets record by record"))
    _inspect(_command(commands, "inspect", "inspect", "show what token or chat data holds"))
    _trace(_command(commands, "trace", "trace", "show the documents of a training step"))
    _convert(
        _command(commands, "convert", "convert", "join datasets, drop documents, change layout")
    )
    check = commands.add_parser("check", help="check a tokenizer, an export, or data for overlap")
    checks = check.add_subparsers(title="checks", metavar="WHAT", required=True)
    _check_tokenizer(
        _command(checks, "tokenizer", "check_tokenizer", "find the text that breaks a tokenizer")
    )
    _check_model(_command(checks, "model", "check_model", "compare an export with its original"))
    _check_overlap(
        _command(checks, "overlap", "check_overlap", "find copies, or a benchmark, in token data")
    )
    return parser


def _command(commands: Any, name: str, function: str, purpose: str) -> Parser:
    description = f"{purpose[0].upper()}{purpose[1:]}."
    parser: Parser = commands.add_parser(name, help=purpose, description=description, epilog=_EXIT)
    parser.set_defaults(function=function)
    parser.add_argument("--json", action="store_true", help="print the report as one JSON object")
    parser.add_argument("--html", metavar="FILE", help="also write the report as a page")
    return parser


def _workers(group: Any) -> None:
    group.add_argument("--workers", type=int, metavar="N", help="default: all usable cores")


def _spreading(group: Any) -> None:
    _workers(group)
    add = group.add_argument
    add("--executor", choices=["local", "ray"], help="ray joins the cluster at RAY_ADDRESS")
    add("--shard", metavar="I/N", help="do shard I, from 0, of a job array of N")


def _documents(parser: Parser) -> None:
    _inputs_and_output(parser, "CSV, TSV or plain text")
    _reading(parser, "keep only the first N documents")


def _inputs_and_output(parser: Parser, last_formats: str) -> None:
    add = parser.add_argument
    add(
        "inputs",
        nargs="+",
        metavar="INPUT",
        help="a file, folder, glob or URL, or - for standard input. JSON Lines, JSON, Parquet, "
        f"Arrow, {last_formats}, compressed or not",
    )
    add("-o", "--output", required=True, metavar="DIR", help="the folder or s3:// URL to write")


def _reading(parser: Parser, limit: str | None, field: str = "text, else content") -> None:
    add = parser.add_argument_group("documents").add_argument
    add("--text-field", metavar="NAME", help=f"default: {field}; dots reach inner fields")
    add(
        "--documents",
        choices=["file", "line", "blank-line"],
        help="what a document is in plain text; default: file",
    )
    add("--separator", metavar="TEXT", help="what stands between documents in plain text")
    _formats(add, limit, "text")


def _formats(add: Any, limit: str | None, *more: str) -> None:
    add(
        "--input-format",
        choices=["json", "csv", "tsv", "tsv-unquoted", *more],
        help="default: found from the name and the content",
    )
    add("--encoding", metavar="NAME", help="of files without a byte order mark; default: UTF-8")
    if limit:
        add("--limit", type=int, metavar="N", help=limit)


def _prepare_tokens(parser: Parser) -> None:
    _documents(parser)
    add = parser.add_argument_group("tokens").add_argument
    add(
        "--tokenizer",
        metavar="NAME",
        help="bytes (default), a hub name, a tokenizer.json, a SentencePiece model, a tekken.json, "
        "or tiktoken:NAME",
    )
    add("--layout", choices=["bin", "megatron", "llmc", "datatrove"], help="default: bin")
    add("--part-size", metavar="SIZE", help="write separate files for each SIZE of input, as 1GB")
    add(
        "--eot",
        metavar="TOKEN|ID|none",
        help="the delimiter; default: the tokenizer's end token, and 255 for bytes",
    )
    add("--no-bos", action="store_true", help="leave out what the tokenizer puts before a text")
    add("--dtype", metavar="TYPE", help="of the ids; default: the narrowest that the layout allows")
    _encoding(add, "document")
    _validation(parser, "documents")
    _running(parser)


def _prepare_chat(parser: Parser) -> None:
    _inputs_and_output(parser, "CSV or TSV")
    add = parser.add_argument_group("conversations").add_argument
    add("--prompt-field", metavar="NAME", help="for pairs with other names, such as question")
    add("--reply-field", metavar="NAME", help="likewise, such as answer or chosen")
    _formats(add, "read only the first N records")

    add = parser.add_argument_group("template and tokens").add_argument
    add("--tokenizer", required=True, metavar="NAME", help="the model's hub name or folder")
    add("--template", metavar="FILE", help="a chat template; default: the model's own")
    add(
        "--template-option",
        action="append",
        metavar="KEY=VALUE",
        help="such as enable_thinking=false or date=2025-01-31; may be repeated",
    )
    add(
        "--turns",
        choices=["all", "last", "rendered"],
        help="the replies to train; rendered takes them from one rendering, as TRL does; "
        "default: all",
    )
    add("--eot", metavar="TOKEN|ID", help="a token that ends a reply, beside the model's own")
    _encoding(add, "message")

    add = parser.add_argument_group("rows").add_argument
    add("--layout", choices=["bin", "parquet"], help="bin (default) for load, parquet for TRL")
    add("--max-length", type=int, metavar="N", help="the most tokens in a row; default: no limit")
    add(
        "--too-long",
        choices=["fail", "skip", "truncate"],
        help="what to do with a longer sequence; default: fail",
    )
    add("--pack", action="store_true", help="fill rows of --max-length with whole sequences")
    _validation(parser, "conversations")
    _running(parser)


def _encoding(add: Any, text: str) -> None:
    add(
        "--special-tokens",
        choices=["text", "parse"],
        help=f"how <|endoftext|> and its like are read inside a {text}; default: text",
    )
    add(
        "--prove",
        choices=["sample", "all"],
        help="all: the reference encodes everything itself, even where it is slow; default: sample",
    )


def _validation(parser: Parser, records: str) -> None:
    add = parser.add_argument_group("validation").add_argument
    add("--val", type=float, metavar="FRACTION", help=f"hold out {records} by a hash of their text")
    add(
        "--val-input",
        action="append",
        metavar="INPUT",
        help=f"take validation {records} from here; may be repeated",
    )


def _prepare_bert(parser: Parser) -> None:
    add = parser.add_argument
    add(
        "inputs",
        nargs="+",
        metavar="INPUT",
        help="text with a sentence on each line and a blank line between documents",
    )
    add("-o", "--output", required=True, metavar="DIR", help="the folder or s3:// URL to write")
    add("--vocab", required=True, metavar="NAME", help="a hub name, or a vocab.txt")
    add("--preset", choices=["mlperf"], help="mlperf: length 512 and 76 predictions")
    add("--format", choices=["tfrecord", "pickle", "hdf5"], help="default: tfrecord")
    add("--variable-length", action="store_true", help="HDF5 without padding")
    add("--eval-pick", type=int, metavar="N", help="keep N evenly spaced samples of each input")

    add = parser.add_argument_group("the reference's settings").add_argument
    add("--max-seq-length", type=int, metavar="N", help="default: 128")
    add("--max-predictions-per-seq", type=int, metavar="N", help="default: 20")
    add("--random-seed", type=int, metavar="N", help="default: 12345")
    add("--dupe-factor", type=int, metavar="N", help="passes over the text; default: 10")
    add("--masked-lm-prob", type=float, metavar="P", help="default: 0.15")
    add("--short-seq-prob", type=float, metavar="P", help="default: 0.1")
    add("--do-lower-case", action=argparse.BooleanOptionalAction, help="default: on")
    add("--do-whole-word-mask", action="store_true", help="mask all pieces of a word together")
    add("--preserve-unused-tokens", action="store_true", help="keep [unused1] and its like whole")
    _running(parser)


def _prepare_entropy(parser: Parser) -> None:
    _documents(parser)
    add = parser.add_argument_group("scoring").add_argument
    add("--model", required=True, metavar="NAME", help="a checkpoint's folder, or a hub name")
    add("--model-name", metavar="NAME", help="its folder in the output; default: transformer_100m")
    add("--device", choices=["cpu", "cuda"], help="default: cuda if there is one")
    add("--precision", choices=["fp32", "bf16"], help="default: fp32 on a CPU, bf16 on CUDA")
    add("--carry-context", action="store_true", help="score long documents without cuts")
    _running(parser)


def _patch(actions: Any) -> None:
    stats = _command(actions, "stats", "patch_stats", "the mean patch size, and a histogram")
    calibrate = _command(actions, "calibrate", "patch_calibrate", "find the threshold for a size")
    view = _command(actions, "view", "patch_view", "show text with its entropies and boundaries")
    for parser in (stats, calibrate, view):
        parser.add_argument("path", metavar="PATH", help="a shard, or a folder of them")
    calibrate.add_argument("--size", type=float, metavar="X", help="the mean wanted; default: 4.5")
    view.add_argument("--document", type=int, metavar="N", help="the row, from 0; default: 0")
    for add in (stats.add_argument, view.add_argument):
        add("--mode", choices=["entropy", "space", "static", "byte"], help="default: entropy")
        add("--threshold", type=float, metavar="NATS", help="default: 1.3354, the released model's")
        add("--threshold-add", type=float, metavar="NATS", help="also ask for a rise of this much")
        add("--monotonicity", action="store_true", help="compare the rise with the threshold")
        add("--max-patch-length", type=int, metavar="N", help="split longer patches")
        add("--patch-size", type=float, metavar="N", help="for static")


def _running(parser: Parser) -> None:
    group = parser.add_argument_group("running")
    group.add_argument(
        "--on-error",
        choices=["fail", "skip", "repair"],
        help="what to do with a bad record; default: fail",
    )
    _job(group)


def _job(group: Any) -> None:
    _spreading(group)
    group.add_argument(
        "--overwrite",
        action="store_true",
        help="replace an output made from other inputs or settings",
    )


def _check_tokenizer(parser: Parser) -> None:
    add = parser.add_argument
    add(
        "name_or_object",
        nargs="*",
        metavar="NAME",
        help="a hub name or NAME@REVISION, a folder, a tokenizer.json, a SentencePiece model, "
        "a tekken.json, a GGUF file, or tiktoken:ENCODING",
    )
    add("--against", metavar="NAME", help="a tokenizer that must give the same ids")
    add(
        "--text",
        action="append",
        metavar="INPUT",
        help="also try your corpus, and count its tokens; may be repeated",
    )
    add("--trust-remote-code", action="store_true", help="run code that comes with a tokenizer")
    add("--verbose", action="store_true", help="show a sentence's tokens, each with its decoding")
    _reading(parser, "how many documents of --text to try; default: 5,000, or 5 MB")

    group = parser.add_argument_group("many tokenizers")
    add = group.add_argument
    add("--catalog", metavar="PATH", help="a list of names, JSON cards, or a folder of TOML cards")
    add("--ignore", action="append", metavar="GLOB", help="leave these out; may be repeated")
    add("--waivers", metavar="FILE", help="findings to accept, by model and code, with a reason")
    _workers(group)


def _check_model(parser: Parser) -> None:
    add = parser.add_argument
    add("name_or_module", metavar="NAME", help="the PyTorch model: a hub name or a folder")
    add("--against", metavar="FILE.onnx", help="the graph; default: export one")
    add(
        "--engine",
        nargs="+",
        action="extend",
        metavar="NAME",
        help="onnxruntime (default), onnxruntime-int8, onnxruntime-cuda, onnxruntime-tensorrt, "
        "openvino or torch.compile",
    )
    add("--tolerance", type=float, metavar="X", help="relative L2 error; default: by precision")
    add(
        "--floor", type=float, metavar="X", help="the least top-1 agreement or cosine, if quantized"
    )
    add("--trust-remote-code", action="store_true", help="run code that comes with the model")

    add = parser.add_argument_group("inputs").add_argument
    add("--text", action="append", metavar="INPUT", help="default: built-in sentences")
    add("--tokenizer", metavar="NAME", help="default: the model's")
    add("--inputs", metavar="FILE.npz", help="arrays, for a model without a tokenizer")
    add("--max-length", type=int, metavar="N", help="default: the model's limit, up to 4,096")
    _reading(parser, "how many documents of --text to use; default: 32")


def _diff(parser: Parser) -> None:
    add = parser.add_argument
    add("a", metavar="A", help="TFRecord, pickle, HDF5, Arrow, Parquet, NumPy or token files")
    add("b", metavar="B", help="the same, in any of those formats")
    add("--atol", type=float, metavar="X", help="how far floats may be apart; default: 0")
    add("--dtype", metavar="TYPE", help="of bare token files; default: told if clear")
    add("--eot", type=int, metavar="ID", help="the delimiter in token files without an index")


def _verify(parser: Parser) -> None:
    _token_files(parser)
    add = parser.add_argument_group("entropies").add_argument
    add("--model", metavar="NAME", help="the entropy model to recompute them with")
    add(
        "--max-error",
        type=float,
        metavar="NATS",
        help="in a row; default: 0.25, or 0.01 for our fp32",
    )
    add(
        "--mean-error",
        type=float,
        metavar="NATS",
        help="of a row; default: 0.03, or 0.003 for our fp32",
    )
    parser.add_argument(
        "--full", action="store_true", help="recompute every document, not a sample"
    )
    _spreading(parser.add_argument_group("running"))


def _inspect(parser: Parser) -> None:
    _token_files(parser)
    parser.add_argument("--document", type=int, metavar="N", help="show this document, from 0")
    parser.add_argument("--split", metavar="NAME", help="the split that it is in; default: train")


def _trace(parser: Parser) -> None:
    add = parser.add_argument
    add("path", nargs="+", metavar="PATH", help="what load was given; several are read as one")
    add("--step", required=True, metavar="N|A:B", help="from 0; a range is without B")
    add("--list", metavar="FILE", help="write the documents as a list, for load's exclude")

    add = parser.add_argument_group("the order, as load was given it").add_argument
    add("--seq-len", required=True, type=int, metavar="L", help="the tokens in a row of x")
    add("--batch-size", required=True, type=int, metavar="B", help="the rows of one rank")
    add("--world-size", type=int, metavar="W", help="default: 1")
    add("--seed", type=int, metavar="S", help="default: 0")
    add("--shuffle", type=_shuffle, metavar="full|block|none", help="default: full")
    add("--split", metavar="NAME", help="default: train")
    add("--epochs", type=int, metavar="N", help="default: an endless stream")
    add("--weights", nargs="+", type=float, metavar="W", help="one for each path of a mixture")
    add("--state", metavar="FILE", help="a saved state as JSON; steps then count from there")

    add = parser.add_argument_group("other tools' files").add_argument
    add("--tokenizer", metavar="NAME", help="the one that made the ids, to show their text")
    add("--dtype", metavar="TYPE", help="of a bare file, such as uint16; default: told if clear")
    add("--eot", type=int, metavar="ID", help="the delimiter in files without an index")


def _convert(parser: Parser) -> None:
    add = parser.add_argument
    add("paths", nargs="+", metavar="PATH", help="a prepared folder, or another tool's token files")
    add("-o", "--output", required=True, metavar="DIR", help="the folder or s3:// URL to write")
    add(
        "--layout",
        choices=["bin", "megatron", "llmc", "datatrove", "parquet"],
        help="default: that of the first dataset; chat data has bin and parquet",
    )
    add("--dtype", metavar="TYPE", help="of the ids to write; default: as prepare chooses it")
    add(
        "--exclude",
        action="append",
        metavar="FILE",
        help="a list of documents to leave out; may be repeated",
    )

    add = parser.add_argument_group("other tools' files").add_argument
    add("--tokenizer", metavar="NAME", help="the one that made the ids, to check and record it")
    add(
        "--input-dtype",
        metavar="TYPE",
        help="of a bare file, such as uint16; default: told if clear",
    )
    add("--eot", metavar="TOKEN|ID|none", help="their delimiter; default: told if clear")
    _job(parser.add_argument_group("running"))


def _check_overlap(parser: Parser) -> None:
    _token_files(parser)
    add = parser.add_argument
    add(
        "--against",
        nargs="+",
        action="extend",
        metavar="INPUT",
        help="a benchmark in any input format, or token data; default: look for exact copies",
    )
    add("--words", type=int, metavar="N", help="how many words in a row make a match; default: 13")
    add(
        "--boilerplate",
        type=int,
        metavar="N",
        help="words that more documents than this share are no fault; default: 10",
    )
    add("--split", metavar="NAME", help="the one to search; default: train, or all for copies")
    add("--list", metavar="FILE", help="write the documents found, for convert --exclude")
    _reading(parser, None, "all fields of --against")
    _spreading(parser.add_argument_group("running"))


def _shuffle(word: str) -> bool | str:
    kinds: dict[str, bool | str] = {"full": True, "true": True, "none": False, "false": False}
    if word.lower() not in (*kinds, "block"):
        raise argparse.ArgumentTypeError("choose full, block or none")
    return kinds.get(word.lower(), "block")


def _token_files(parser: Parser) -> None:
    add = parser.add_argument
    add("path", metavar="PATH", help="a prepared folder, or another tool's file, folder or glob")
    add(
        "--tokenizer", metavar="NAME", help="the one that made the ids: bytes, a hub name or a path"
    )
    add("--dtype", metavar="TYPE", help="of a bare file, such as uint16; default: told if clear")
    add("--eot", metavar="TOKEN|ID|none", help="the delimiter in files without a manifest")
