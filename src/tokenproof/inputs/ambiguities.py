"""Doubts: signs that an input, though readable, is not being read as the user intends.

A reader always reports a doubt as a fault in its `Tally`. The `Ledger` then stops the run, unless
an option settles (answers) that doubt. Readers' results thus do not depend on that option, and a
second run that adds it can reuse them.
"""

import glob
from collections.abc import Iterator

from tokenproof.base.findings import Finding, Where
from tokenproof.base.hints import Option
from tokenproof.inputs.input import Input
from tokenproof.inputs.options import ReadOptions

BINARY = "unsupported-input"
JSON_AS_TEXT = "looks-like-json"
SEPARATOR_UNUSED = "separator-unused"
QUOTE_JOINS_ROWS = "quote-joins-rows"
ROWS_ABOVE_HEADER = "header-unclear"
STREAM_CUT = "arrow-unterminated"
RECORDS_AS_SENTENCES = "looks-like-records"
LONE_CR = "cr-line-ends"
# A record that is marked as bad stops the run, also under --on-error skip.
BAD_EXAMPLE = "bad-example"
# All doubts. They count as settled when the inputs of a finished folder are read again.
ALL = frozenset(
    {
        BINARY,
        JSON_AS_TEXT,
        SEPARATOR_UNUSED,
        QUOTE_JOINS_ROWS,
        ROWS_ABOVE_HEADER,
        STREAM_CUT,
        RECORDS_AS_SENTENCES,
        LONE_CR,
        BAD_EXAMPLE,
    }
)


def doubt(code: str, cause: str, hint: str, line: int | None = None) -> Finding:
    """`line` counts from the start of the block."""
    return Finding(code, "fault", cause, Where(line=line), hint=hint)


def settled_by_options(options: ReadOptions) -> Iterator[str]:
    if options.input_format:
        yield from (BINARY, JSON_AS_TEXT, QUOTE_JOINS_ROWS)
    # Binary data is rarely valid in a Unicode encoding, but always in one such as Latin-1.
    if options.encoding and options.encoding.lower().startswith("utf"):
        yield BINARY
    if options.text_field:
        yield ROWS_ABOVE_HEADER


def ignoring(file: Input) -> Option:
    """The flag that leaves out a file of a folder."""
    pattern = glob.escape(file.inner_path or "").replace("'", "?")
    return Option("--ignore", f"'{pattern}'")
