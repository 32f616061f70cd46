"""CSV and TSV with a header row, as programs and spreadsheets save them."""

import csv
import io
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Literal, NamedTuple

from tokenproof.base.findings import Finding
from tokenproof.base.hints import Hint, Option
from tokenproof.base.wording import count, quoted
from tokenproof.inputs import ambiguities, whole
from tokenproof.inputs.batch import (
    BadRecord,
    ParsedBlock,
    Unreadable,
    decoded,
    record_too_large,
)
from tokenproof.inputs.fields import first_path, id_of
from tokenproof.inputs.options import MAX_RECORD_BYTES, ReadOptions
from tokenproof.inputs.streams import as_file, peek

_SEPARATORS = ",\t;|"
_EXCEL_DECLARATION = re.compile(r'"?sep=(.)"?\s*')
_LONGEST_NAME = 30
_ID_OR_LABEL = re.compile(r"[\w./:-]{1,100}")
_HEADER_SEARCH_LINES, _ROWS_COMPARED = 10, 20
_QUOTE_HINT = Hint(
    "Put the cell in quotes and double the quotes inside it. For tab-separated text in "
    "which quotes are ordinary characters, pass {--input-format tsv-unquoted}."
)
_EMPTY_CELLS = Finding(
    "empty-cells", "note", "Some rows have an empty text cell; each became an empty document."
)


class Header(NamedTuple):
    lines_above: int
    separator: str
    names: list[str]
    column: int

    @property
    def is_spaced(self) -> bool:
        """Whether a space follows each separator, as in a table typed by hand."""
        return len(self.names) > 1 and all(name.startswith(" ") for name in self.names[1:])


def find_header(head: bytes, options: ReadOptions, tabs: bool = False) -> Header:
    """The first line that names the text column under some separator, or BadRecord."""
    lines = io.StringIO(head.decode(errors="replace"), newline="").readlines()
    separators = "\t" if tabs else _SEPARATORS
    failure = BadRecord("missing-field", "There is no header row.")
    widest, titles = 0, 0
    for number, line in enumerate(lines):
        if number == 0 and (declared := _EXCEL_DECLARATION.fullmatch(line)):
            separators = declared.group(1)
            continue
        splits = [(mark, next(csv.reader([line], delimiter=mark), [])) for mark in separators]
        for separator, names in sorted(splits, key=lambda split: -len(split[1])):
            if options.takes_any_fields and names:
                if _is_title(lines[number:], separators):
                    break
                return _header_of_any_names(lines[number:], separators, number)
            try:
                [name] = first_path(dict.fromkeys(names), options.wanted_fields)
            except BadRecord as bad:
                if len(names) > widest and (widest <= 1 and titles < 3):
                    widest, failure = len(names), bad
                continue
            if names.count(name) > 1:
                raise BadRecord("missing-field", f"Several columns are named {name!r}.")
            # Below other lines, a lone word "text" is far more likely data than a header.
            if len(names) > 1 or not titles:
                return Header(number, separator, names, names.index(name))
        titles += bool(line.strip(separators + " \r\n"))
        if titles >= _HEADER_SEARCH_LINES:
            break
    raise failure


def _is_title(lines: list[str], separators: str) -> bool:
    """Whether the first line is a comment or one cell, above a table of several columns."""
    if lines[0].count('"') % 2:  # Its cell goes on in the next line.
        return False
    is_above_table = False
    for separator in separators:
        with suppress(csv.Error, ValueError):
            rows = filter(None, csv.reader(lines, delimiter=separator))
            first, *rest = islice(rows, _ROWS_COMPARED)
            widths = {len(row) for row in rest[len(rest) // 2 : -1] or rest}
            if len(widths) != 1 or widths == {1}:
                continue
            if _filled(first) > 1 and (len(first) in widths or not lines[0].startswith("#")):
                return False
            is_above_table = True
    return is_above_table


def _header_of_any_names(lines: list[str], separators: str, lines_above: int) -> Header:
    """Find the header when any names will do. If the first row is data, number the columns."""

    def first_rows(separator: str) -> list[list[str]]:
        rows: list[list[str]] = []
        with suppress(csv.Error):
            rows += islice(filter(None, csv.reader(lines, delimiter=separator)), _ROWS_COMPARED)
        return rows or [[""]]

    def evenness(separator: str) -> tuple[bool, int]:
        widths = list(map(len, first_rows(separator)))
        return widths[0] > 1 and len(set(widths[:-1] or widths)) == 1, widths[0]

    separator = max(separators, key=evenness)
    first, *rest = first_rows(separator)
    columns = [[row[n].strip() for row in rest if n < len(row)] for n in range(len(first))]
    is_data = any(map(_is_like_data, map(str.strip, first), columns))
    names = [
        str(number) if is_data or name in first[:number] else name
        for number, name in enumerate(first)
    ]
    return Header(lines_above - is_data, separator, names, 0)


def _is_like_data(cell: str, column: list[str]) -> bool:
    """Whether a cell of the first row is a sentence, or resembles the cells below it."""
    if len(cell) > _LONGEST_NAME or "\n" in cell or cell.endswith(("?", "？", "。")):
        return True
    is_letter = (
        len(cell) == 1 and cell.isupper() and all(len(c) == 1 and c.isupper() for c in column)
    )
    is_number = cell.isdecimal() and all(map(str.isdecimal, column))
    return bool(cell and column) and (is_letter or is_number or (len(cell) > 1 and cell in column))


def blocks(
    buffers: Iterator[bytes], kind: str, options: ReadOptions, block_bytes: int
) -> Iterator[ParsedBlock]:
    head, buffers = peek(buffers)
    if not head.strip():
        return
    header = _header(head, kind, options)
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_BYTES + 1))
    lines = _Lines(buffers)
    above = [next(lines) for _ in range(header.lines_above + 1)][:-1]
    batch, wants_lines = ParsedBlock(), options.wants_lines
    batch.tally.findings += _title_findings(above, header)
    quoting: Literal[0, 3] = csv.QUOTE_NONE if kind == "tsv-unquoted" else csv.QUOTE_MINIMAL
    rows = csv.reader(
        lines,
        delimiter=header.separator,
        quoting=quoting,
        skipinitialspace=header.is_spaced,
        strict=True,
    )
    try:
        while True:
            lines.begin_row()
            records = batch.tally.records
            try:
                row = next(rows, None)
                if row is None:
                    break
                if not _is_empty(row, header):
                    if options.reads_records:
                        text = _record(row, header, options)
                    else:
                        text = _text(row, header)
                    batch.add(text, lines.row_start if wants_lines else None)
                    if lines.number > lines.row_start and len(batch.tally.findings) < 4:
                        batch.tally.findings += _swallowed_rows(row, header, lines.row_start)
                    if not (batch.records[-1] or _EMPTY_CELLS in batch.tally.findings):
                        batch.tally.findings.append(_EMPTY_CELLS)
            except csv.Error as error:
                cause = f"The quotes in this row do not pair up ({error})."
                if lines.number > lines.row_start:
                    raise Unreadable("bad-csv", cause, _QUOTE_HINT, lines.row_start) from None
                batch.reject(BadRecord("bad-csv", cause), lines.row_start, lines.last, options)
            except BadRecord as bad:
                batch.reject(bad, lines.row_start, header.separator.join(row or []), options)
            if options.id_fields and row and batch.tally.records > records:
                cells = dict(zip(header.names, row, strict=False))
                batch.name_last(id_of, cells, options.id_fields)
            if batch.size >= block_bytes:
                batch.tally.lines, lines.number = lines.number, 0
                yield batch
                batch = ParsedBlock()
    except Unreadable:
        yield batch  # An earlier bad record must be reported before this error.
        raise
    yield batch


def _header(head: bytes, kind: str, options: ReadOptions) -> Header:
    try:
        header = find_header(head, options, tabs=kind == "tsv-unquoted")
    except BadRecord as bad:
        hint = Hint("Name the text column in a header row, or choose it with {--text-field}.")
        hint = whole.COLUMNS_HINT if options.record_fields and not options.text_field else hint
        raise Unreadable(bad.code, bad.cause, hint) from None
    # A single column shows no separator, so the file's kind decides.
    return header._replace(separator="\t") if len(header.names) == 1 and kind != "csv" else header


def _is_empty(row: list[str], header: Header) -> bool:
    """A blank line, or the row of bare separators that a spreadsheet leaves."""
    if len(header.names) == 1:
        return not row
    return not any(row) or (len(row) == 1 and row[0].isspace())


def _text(row: list[str], header: Header) -> str:
    _require_width(row, header)
    text = row[header.column]
    return text if text.isascii() else decoded(text.encode(errors="surrogateescape"))


def _record(row: list[str], header: Header, options: ReadOptions) -> str:
    """In a whole record, an empty cell is an absent field."""
    _require_width(row, header)
    cells = dict(zip(header.names, row, strict=False))
    if options.takes_records:
        cells = {name: cell for name, cell in cells.items() if cell}
    source = json.dumps(cells, ensure_ascii=False).encode(errors="surrogateescape")
    return whole.of_json(source, options)


def _require_width(row: list[str], header: Header) -> None:
    width = len(header.names)
    # A separator or line break without quotes shows only as a wrong number of cells.
    if len(row) < width or any(row[width:]):
        cause = f"The row has {count(len(row), 'cell')}, but the header has {width}."
        raise BadRecord("bad-csv", cause)


def _swallowed_rows(row: list[str], header: Header, line: int) -> list[Finding]:
    """Detect a stray quote that a later one closes, which joins several rows into one cell."""
    separator, width = header.separator, len(header.names)
    rows = [text.split(separator) for text in re.split("[\r\n]+", separator.join(row))]
    if width == 1 or len(rows) == 1 or any(len(cells) != width for cells in rows):
        return []
    if separator == "\t":
        are_rows = all(cells[0] for cells in rows)
    else:
        # Prose has commas too, but with a space after each, and without a column of ids or labels.
        has_spaces = any(cell.startswith(" ") for cells in rows for cell in cells[1:])
        is_prose = has_spaces and not header.is_spaced
        columns = zip(*rows, strict=True)
        are_rows = not is_prose and any(all(map(_ID_OR_LABEL.fullmatch, c)) for c in columns)
    if not are_rows:
        return []
    start = quoted(separator.join(rows[0]), 40)
    cause = f"A quote joins {len(rows)} lines that look like rows into one cell: {start}."
    hint: str
    if separator == "\t":
        hint = Hint("If quotes are ordinary text in this file, pass {--input-format tsv-unquoted}.")
    else:
        hint = "If that quote is ordinary text, put its cell in quotes and double it."
    hint += Hint(" If the cell is right as it is, pass {--input-format csv}.")
    return [ambiguities.doubt(ambiguities.QUOTE_JOINS_ROWS, cause, hint, line)]


def _title_findings(above: list[str], header: Header) -> list[Finding]:
    """Report lines above the header. One with as many cells suggests that it is no header."""
    titles = {
        number: line
        for number, line in enumerate(above, 1)
        if line.strip(header.separator + " \r\n") and not _EXCEL_DECLARATION.fullmatch(line)
    }
    if not titles:
        return []
    findings = []
    for number, line in titles.items():
        cells = next(csv.reader([line], delimiter=header.separator))
        if _filled(cells) >= max(2, _filled(header.names)) and not line.startswith("#"):
            name = header.names[header.column].strip()
            cause = (
                f"This looks like a row of data, yet line {len(above) + 1} below it would be taken "
                f"for the header, since it has a cell {name!r}."
            )
            hint = Hint(
                "Add a header row. If that line is the header, pass {}.",
                Option("--text-field", repr(name)),
            )
            findings.append(ambiguities.doubt(ambiguities.ROWS_ABOVE_HEADER, cause, hint, number))
            break
    message = f"Passed over {count(len(titles), 'line')} above the header row."
    first = next(iter(titles.values())).strip()[:200]
    return [*findings, Finding("title-lines", "note", message, actual=first)]


def _filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


class _Lines:
    """The file's lines, numbered, with a bound on how much one row may take."""

    def __init__(self, buffers: Iterator[bytes]) -> None:
        self._file = io.TextIOWrapper(as_file(buffers), "utf-8", "surrogateescape", newline="")
        self.number = 0
        self.last = ""
        self.begin_row()

    def begin_row(self) -> None:
        self.row_start = self.number + 1
        self._room = MAX_RECORD_BYTES

    def __iter__(self) -> "_Lines":
        return self

    def __next__(self) -> str:
        line = self._file.readline(self._room + 1)
        if not line:
            raise StopIteration
        self._room -= len(line)
        if self._room < 0:
            raise record_too_large(self.row_start)
        self.number += 1
        self.last = line
        return line
