"""The parser, and the flags that several commands share."""

import argparse
from typing import Any, NoReturn

EXIT_STATUSES = "Exit status: 0 done and no fault, 1 a check found a fault, 2 could not run."
BARE_DTYPE_HELP = "the type of the ids in a bare file, such as uint16; default: inferred"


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


def add_workers(group: Any) -> None:
    group.add_argument(
        "--workers", type=int, metavar="N", help="how many processes; default: all usable cores"
    )


def add_spreading(group: Any) -> None:
    add_workers(group)
    add = group.add_argument
    add("--executor", choices=["local", "ray"], help="ray joins the cluster at RAY_ADDRESS")
    add("--shard", metavar="I/N", help="do shard I, from 0, of a job array of N")


def add_job(group: Any) -> None:
    add_spreading(group)
    group.add_argument(
        "--overwrite",
        action="store_true",
        help="replace an output made from other inputs or settings",
    )


def add_reading(parser: Parser, limit: str | None, field: str = "text, else content") -> None:
    add = parser.add_argument_group("documents").add_argument
    add(
        "--text-field",
        action="append",
        metavar="NAME",
        help=f"the field with the text, as a.b if nested; several are joined; default: {field}",
    )
    add(
        "--documents",
        choices=["file", "line", "blank-line"],
        help="what a document is in plain text; default: file",
    )
    add("--separator", metavar="TEXT", help="what stands between documents in plain text")
    add_formats(add, limit, "text")


def add_formats(add: Any, limit: str | None, *more: str) -> None:
    add(
        "--input-format",
        choices=["json", "csv", "tsv", "tsv-unquoted", *more],
        help="default: found from the name and the content",
    )
    add(
        "--encoding",
        metavar="NAME",
        help="the encoding of files without a byte order mark; default: UTF-8",
    )
    if limit:
        add("--limit", type=int, metavar="N", help=limit)


def add_where(add: Any) -> None:
    add(
        "--where",
        action="append",
        metavar="CONDITION",
        help="keep only records where this holds, such as 'score>=3'; may be repeated",
    )


def add_allow_cut(add: Any) -> None:
    add("--allow-cut", action="store_true", help="go on with a file that may have been cut short")


def add_token_files(parser: Parser) -> None:
    add = parser.add_argument
    add(
        "path",
        nargs="+",
        metavar="PATH",
        help="a prepared folder; another tool's file, folder or glob; several of those; or a plan",
    )
    add(
        "--tokenizer",
        metavar="NAME",
        help="the tokenizer that made the ids: bytes, a hub name or a path",
    )
    add("--dtype", metavar="TYPE", help=BARE_DTYPE_HELP)
    add("--eot", metavar="TOKEN|ID|none", help="the delimiter in files without a manifest")
