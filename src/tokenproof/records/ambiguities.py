"""Doubts: input that can be read, but probably not as its owner means it.

A reader reports each as a fault in its tally, whatever the options. The ledger then stops the run,
unless an option has settled that doubt. So a run that adds the option can reuse all results.
"""

import glob
from collections.abc import Iterator

from tokenproof.core.findings import Error, Finding, Where
from tokenproof.core.hints import Hint, Option
from tokenproof.records.input import Input
from tokenproof.records.options import ReadOptions

BINARY = "unsupported-input"
JSON_AS_TEXT = "looks-like-json"
SEPARATOR_UNUSED = "separator-unused"
QUOTE_JOINS_ROWS = "quote-joins-rows"
ROWS_ABOVE_HEADER = "header-unclear"
STREAM_CUT = "arrow-unterminated"
RECORDS_AS_SENTENCES = "looks-like-records"
LONE_CR = "cr-line-ends"
# For reading the inputs of a finished folder again: its doubts were settled when it was made.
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
    }
)


def doubt(code: str, cause: str, hint: str, line: int | None = None) -> Finding:
    """`line` counts from the start of the block."""
    return Finding(code, "fault", cause, Where(line=line), hint=hint)


def settled_by(documents: str | None = None, allow_cut: bool = False) -> frozenset[str]:
    """For the options that change no byte, and so are no part of `ReadOptions`."""
    answers = {SEPARATOR_UNUSED: documents is not None, STREAM_CUT: allow_cut}
    return frozenset(code for code, is_given in answers.items() if is_given)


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


def repeated_input(file: Input, cause: str) -> Error:
    hint = Hint("Leave one out, as {} does. To read both, pass {--include '*'}.", ignoring(file))
    return Error("input-repeated", cause, Where(file.name), hint)


class FolderFormats:
    """Refuses a folder that gives both plain text and records, since one kind is rarely data."""

    def __init__(self) -> None:
        self._first: dict[tuple[str, bool], Input] = {}

    def add(self, file: Input, is_text: bool) -> None:
        if file.found_by is None or not file.size:
            return
        self._first.setdefault((file.found_by, is_text), file)
        if (other := self._first.get((file.found_by, not is_text))) is None:
            return
        text, records = (file, other) if is_text else (other, file)
        cause = (
            f"This folder holds both plain text, such as {text.inner_path}, and records, such as "
            f"{records.inner_path}. One kind is probably not data."
        )
        hint = Hint(
            "Choose the files with {--include}, or leave some out, as {} does. To read both "
            "kinds, pass {--include '*'}.",
            ignoring(text),
        )
        raise Error("formats-mixed", cause, Where(file.found_by), hint)
