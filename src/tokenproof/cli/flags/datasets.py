"""The flags of the commands that read or change stored data."""

import argparse

from tokenproof.cli.flags.common import (
    BARE_DTYPE_HELP,
    Parser,
    add_allow_cut,
    add_job,
    add_spreading,
    add_token_files,
    add_workers,
)


def add_verify(parser: Parser) -> None:
    add_token_files(parser)
    add = parser.add_argument_group("entropies").add_argument
    add("--model", metavar="NAME", help="the entropy model to recompute them with")
    add(
        "--max-error",
        type=float,
        metavar="NATS",
        help="the largest error allowed in a row; default: 0.25, or 0.01 for our fp32",
    )
    add(
        "--mean-error",
        type=float,
        metavar="NATS",
        help="the mean error allowed in a row; default: 0.03, or 0.003 for our fp32",
    )
    parser.add_argument(
        "--full", action="store_true", help="recompute every document, not a sample"
    )
    parser.add_argument(
        "--only", metavar="CHECKS", help="make only these checks, such as labels,vocabulary"
    )
    add_spreading(parser.add_argument_group("running"))


def add_diff(parser: Parser) -> None:
    add = parser.add_argument
    add("a", metavar="A", help="TFRecord, pickle, HDF5, Arrow, Parquet, NumPy or token files")
    add("b", metavar="B", help="the same, in any of those formats")
    add("--atol", type=float, metavar="X", help="how far floats may be apart; default: 0")
    add(
        "--dtype", metavar="TYPE", help="the type of the ids in bare token files; default: inferred"
    )
    add("--eot", type=int, metavar="ID", help="the delimiter in token files without an index")


def add_inspect(parser: Parser) -> None:
    add_token_files(parser)
    parser.add_argument("--document", type=int, metavar="N", help="show this document, from 0")
    parser.add_argument("--split", metavar="NAME", help="the split that it is in; default: train")
    parser.add_argument(
        "--list", metavar="FILE", help="scan all its documents, and write the odd ones as a list"
    )
    add_workers(parser)


def add_trace(parser: Parser) -> None:
    add = parser.add_argument
    add(
        "path",
        nargs="+",
        metavar="PATH",
        help="the dataset or plan that load was given; several are read as one",
    )
    add(
        "--step",
        metavar="N|A:B",
        help="the step, from 0; A:B is from A up to but not including B",
    )
    add("--find", metavar="TEXT", help="show the steps that hold this text")
    add("--documents", metavar="LIST", help="show the steps that hold the documents of this list")
    add("--list", metavar="FILE", help="write the documents as a list, for load's exclude")

    add = parser.add_argument_group("the order, as load was given it").add_argument
    add("--seq-len", type=int, metavar="L", help="the tokens in a row of x; a plan has its own")
    add("--batch-size", type=int, metavar="B", help="the rows of one rank; a plan may have its own")
    add("--world-size", type=int, metavar="W", help="default: 1")
    add("--seed", type=int, metavar="S", help="default: 0")
    add("--shuffle", type=_shuffle, metavar="full|block|none", help="default: full")
    add("--split", metavar="NAME", help="default: train")
    add("--epochs", type=int, metavar="N", help="default: an endless stream")
    add("--weights", nargs="+", type=float, metavar="W", help="one for each path of a mixture")
    add("--state", metavar="FILE", help="a saved state as JSON; steps then count from there")

    add = parser.add_argument_group("other tools' files").add_argument
    add("--tokenizer", metavar="NAME", help="the tokenizer that made the ids, to show their text")
    add("--dtype", metavar="TYPE", help=BARE_DTYPE_HELP)
    add("--eot", type=int, metavar="ID", help="the delimiter in files without an index")


def _shuffle(word: str) -> bool | str:
    kinds: dict[str, bool | str] = {"full": True, "true": True, "none": False, "false": False}
    if word.lower() not in (*kinds, "block"):
        raise argparse.ArgumentTypeError("choose full, block or none")
    return kinds.get(word.lower(), "block")


def add_convert(parser: Parser) -> None:
    add = parser.add_argument
    add(
        "paths",
        nargs="+",
        metavar="PATH",
        help="a prepared folder, another tool's token files, or a plan",
    )
    add("-o", "--output", required=True, metavar="DIR", help="the folder or s3:// URL to write")
    add(
        "--layout",
        choices=["bin", "megatron", "llmc", "datatrove", "parquet"],
        help="default: that of the first dataset; chat data has bin and parquet",
    )
    add(
        "--dtype",
        metavar="TYPE",
        help="the type of the ids to write; default: as prepare chooses it",
    )
    add(
        "--exclude",
        action="append",
        metavar="FILE",
        help="a list of documents to leave out; may be repeated",
    )
    add("--pack", action="store_true", help="fill rows of --max-length with whole documents")
    add("--max-length", type=int, metavar="N", help="the tokens in a packed row")
    add("--part-size", metavar="SIZE", help="write separate files for each SIZE of ids, as 200MB")

    add = parser.add_argument_group("shuffling and mixing").add_argument
    add("--shuffle", action="store_true", help="shuffle whole documents across all datasets")
    add("--seed", type=int, metavar="N", help="default: 0")
    add("--weights", nargs="+", type=float, metavar="W", help="each dataset's share of the tokens")
    add("--tokens", type=float, metavar="N", help="how many to write, as 10e9")

    add = parser.add_argument_group("other tools' files").add_argument
    add(
        "--tokenizer",
        metavar="NAME",
        help="the tokenizer that made the ids, to check and record it",
    )
    add("--input-dtype", metavar="TYPE", help=BARE_DTYPE_HELP)
    add("--eot", metavar="TOKEN|ID|none", help="their delimiter; default: inferred")
    add_allow_cut(add)
    add_job(parser.add_argument_group("running"))


def add_patch_stats(parser: Parser) -> None:
    add = parser.add_argument
    add("path", metavar="PATH", help="a shard, or a folder of them")
    add("--mode", choices=["entropy", "space", "static", "byte"], help="default: entropy")
    add("--threshold", type=float, metavar="NATS", help="default: 1.3354, the released model's")
    add("--threshold-add", type=float, metavar="NATS", help="also ask for a rise of this much")
    add("--monotonicity", action="store_true", help="compare the rise with the threshold")
    add("--max-patch-length", type=int, metavar="N", help="split longer patches")
    add("--patch-size", type=float, metavar="N", help="the size of each patch in mode static")


def add_patch_calibrate(parser: Parser) -> None:
    add = parser.add_argument
    add("path", metavar="PATH", help="a shard, or a folder of them")
    add("--size", type=float, metavar="X", help="the mean patch size wanted; default: 4.5")


def add_patch_view(parser: Parser) -> None:
    parser.add_argument("--document", type=int, metavar="N", help="the row, from 0; default: 0")
    add_patch_stats(parser)
