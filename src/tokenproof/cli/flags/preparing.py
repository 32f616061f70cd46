"""The flags of `prepare`."""

import argparse
from typing import Any

from tokenproof.cli.flags.common import (
    Parser,
    add_allow_cut,
    add_formats,
    add_job,
    add_reading,
    add_where,
)


def add_prepare_tokens(parser: Parser) -> None:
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
    add(
        "--dtype",
        metavar="TYPE",
        help="the type of the ids; default: the narrowest that the layout allows",
    )
    _encoding(add, "document")
    _validation(parser, "documents")
    _running(parser)


def add_prepare_chat(parser: Parser) -> None:
    _inputs_and_output(parser, "CSV or TSV")
    add = parser.add_argument_group("conversations").add_argument
    add(
        "--prompt-field",
        action="append",
        metavar="NAME",
        help="the field with the prompt; several are joined by a blank line",
    )
    add("--reply-field", metavar="NAME", help="the field with the reply, such as answer or chosen")
    add("--system-field", metavar="NAME", help="the field with the system message")
    add("--reasoning-field", metavar="NAME", help="the field with the last reply's reasoning")
    add_where(add)
    add(
        "--ignore-field",
        action="append",
        metavar="NAME",
        help="a field of a record or a message to leave out; may be repeated",
    )
    add_formats(add, "read only the first N records")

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


def add_prepare_bert(parser: Parser) -> None:
    add = parser.add_argument
    add(
        "inputs",
        nargs="+",
        metavar="INPUT",
        help="text with a sentence on each line and a blank line between documents",
    )
    add("-o", "--output", required=True, metavar="DIR", help="the folder or s3:// URL to write")
    _choosing(add)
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


def add_prepare_entropy(parser: Parser) -> None:
    _documents(parser)
    add = parser.add_argument_group("scoring").add_argument
    add("--model", required=True, metavar="NAME", help="a checkpoint's folder, or a hub name")
    add(
        "--model-name",
        metavar="NAME",
        help="the model's folder in the output; default: transformer_100m",
    )
    add("--device", choices=["cpu", "cuda"], help="default: cuda if there is one")
    add("--precision", choices=["fp32", "bf16"], help="default: fp32 on a CPU, bf16 on CUDA")
    add("--carry-context", action="store_true", help="score long documents without cuts")
    _running(parser)


def _documents(parser: Parser) -> None:
    _inputs_and_output(parser, "CSV, TSV or plain text")
    add_reading(parser, "keep only the first N documents")
    add_where(parser.add_argument_group("choosing records").add_argument)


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
    _choosing(add)
    add_allow_cut(add)


def _choosing(add: Any) -> None:
    add(
        "--include",
        action="append",
        metavar="GLOB",
        help="of a folder's files, read only these, such as '*.py'; may be repeated",
    )
    add("--ignore", action="append", metavar="GLOB", help="leave these out; may be repeated")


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


def _running(parser: Parser) -> None:
    group = parser.add_argument_group("running")
    group.add_argument(
        "--on-error",
        choices=["fail", "skip", "repair"],
        help="what to do with a bad record; default: fail",
    )
    add_job(group)
