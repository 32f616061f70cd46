"""JSON Lines: one object on each line."""

import codecs
import io
import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import IO, Any

import msgspec

from tokenproof.records import whole
from tokenproof.records.batch import (
    BadRecord,
    Batch,
    bad_utf8,
    checked_text,
    record_too_large,
    without_surrogates,
)
from tokenproof.records.fields import field_value, id_of, wanted_fields
from tokenproof.records.options import MAX_RECORD_BYTES, ReadOptions

_REFUSED = (ValueError, RecursionError)
# Python refuses integers of thousands of digits, and we never need their value.
LENIENT_DECODER = json.JSONDecoder(parse_int=float)
_ID_DECODER = json.JSONDecoder(parse_int=str)


@dataclass
class JsonLinesBlock:
    data: bytes
    fragment = None

    @property
    def size(self) -> int:
        return len(self.data)

    def content(self) -> bytes:
        return self.data

    def parse(self, options: ReadOptions) -> Batch:
        lines = io.BytesIO(self.data).readlines()
        decode = _first_choice_decoder(wanted_fields(options.text_field)[0]).decode
        try:
            batch = (
                _parse_one_by_one(lines, options)
                if options.id_fields or options.wants_lines
                else Batch([decode(line).text for line in lines])
            )
        except _REFUSED:
            batch = _parse_one_by_one(lines, options)
        batch.tally.lines = len(lines)
        return batch


def blocks(file: IO[bytes], block_bytes: int) -> Iterator[JsonLinesBlock]:
    while data := file.read(block_bytes):
        yield from _completed(data, file)


def blocks_in_range(file: IO[bytes], start: int, stop: int, first: int) -> Iterator[JsonLinesBlock]:
    """The lines that begin from byte `start` up to `stop`. The file's first begins at `first`."""
    if start <= first:
        file.seek(first)
    else:
        file.seek(start - 1)
        file.readline(stop - start + 1)
    if data := file.read(max(0, stop - file.tell())):
        yield from _completed(data, file)


def text_of(record: bytes, text_field: str | None) -> str:
    """The text of one JSON object, or BadRecord. Faults in other fields do not matter."""
    try:
        value = field_value(msgspec.json.decode(record), text_field)
    except _REFUSED:
        return _text_of_refused(record, text_field)
    return checked_text(value)


def record_id(record: bytes, names: Sequence[str]) -> str | None:
    with suppress(*_REFUSED):  # A whole record has not yet been checked.
        return id_of(_ID_DECODER.decode(record.decode(errors="replace")), names)
    return None


def too_deep() -> BadRecord:
    return BadRecord("bad-json", "The JSON is nested too deeply; 500 levels are always read.")


def _completed(data: bytes, file: IO[bytes]) -> Iterator[JsonLinesBlock]:
    if data.endswith(b"\n"):
        yield JsonLinesBlock(data)
        return
    complete = data.rfind(b"\n") + 1
    room = MAX_RECORD_BYTES - (len(data) - complete)
    rest = file.readline(max(0, room) + 1)
    if len(rest) > room:
        yield JsonLinesBlock(data[:complete])
        raise record_too_large()
    yield JsonLinesBlock(data + rest)


@cache
def _first_choice_decoder(field: str) -> msgspec.json.Decoder[Any]:
    """Decodes one field and steps over the others, which is the fastest way to read a line."""
    try:
        record = msgspec.defstruct("Record", [("text", str)], rename={"text": field}, gc=False)
    except ValueError:  # A name with quotes or control characters: match no record here.
        return msgspec.json.Decoder(msgspec.UnsetType)
    return msgspec.json.Decoder(record)


def _parse_one_by_one(lines: list[bytes], options: ReadOptions) -> Batch:
    batch, is_whole, wants_lines = Batch(), options.takes_records, options.wants_lines
    for number, line in enumerate(lines, 1):
        # Files joined with `cat` keep their byte order marks.
        record = line.removeprefix(codecs.BOM_UTF8)
        if not record or record.isspace():
            continue
        try:
            if is_whole:
                batch.add(whole.of_json(record.rstrip()), number)
            else:
                batch.add(text_of(record, options.text_field), number if wants_lines else None)
        except BadRecord as bad:
            batch.reject(bad, number, record, options)
        if options.id_fields:
            batch.name_last(record_id, record, options.id_fields)
    return batch


def _text_of_refused(record: bytes, text_field: str | None) -> str:
    """Try again with `json`, which reads the NaN and lone surrogates that Python writes."""
    try:
        source = record.decode()
    except UnicodeDecodeError as error:
        value = _lenient_value(record.decode(errors="replace"), text_field)
        if not isinstance(value, str):
            return checked_text(value)
        if value == _lenient_value(record.decode(errors="ignore"), text_field):
            return checked_text(value)
        raise bad_utf8(record, error, without_surrogates(value)) from None
    return checked_text(_lenient_value(source, text_field))


def _lenient_value(source: str, text_field: str | None) -> object:
    try:
        return field_value(LENIENT_DECODER.decode(source.rstrip("\r\n")), text_field)
    except json.JSONDecodeError as error:
        raise BadRecord("bad-json", describe(error)) from None
    except RecursionError:
        raise too_deep() from None


def describe(error: json.JSONDecodeError) -> str:
    return f"This is not valid JSON: {error.msg.removesuffix(' at')} at column {error.colno}."


def parsed_record(text: str, decoder: json.JSONDecoder = LENIENT_DECODER) -> object:
    """A whole record, as `takes_records` gives it."""
    try:
        return decoder.decode(text)
    except json.JSONDecodeError as error:
        raise BadRecord("bad-json", describe(error)) from None
    except ValueError:
        raise BadRecord("bad-json", "A number has thousands of digits.") from None
    except RecursionError:
        raise too_deep() from None
