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

from tokenproof.inputs import whole
from tokenproof.inputs.batch import (
    BadRecord,
    ParsedBlock,
    bad_utf8,
    checked_text,
    record_too_large,
    without_surrogates,
)
from tokenproof.inputs.fields import LENIENT_DECODER, describe, field_value, id_of, too_deep
from tokenproof.inputs.options import MAX_RECORD_BYTES, ReadOptions

_REFUSED = (ValueError, RecursionError)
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

    def parse(self, options: ReadOptions) -> ParsedBlock:
        lines = io.BytesIO(self.data).readlines()
        decode = _first_choice_decoder(options.wanted_fields[0]).decode
        try:
            if options.id_fields or options.wants_lines or options.reads_records:
                batch = _parse_one_by_one(lines, options)
            else:
                batch = ParsedBlock([decode(line).text for line in lines])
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


def text_of(record: bytes, names: Sequence[str]) -> str:
    """The text of one JSON object, or BadRecord. Faults in other fields do not matter."""
    try:
        value = field_value(msgspec.json.decode(record), names)
    except _REFUSED:
        return _text_of_refused(record, names)
    return checked_text(value)


def record_id(record: bytes, names: Sequence[str]) -> str | None:
    with suppress(*_REFUSED):  # The record may be invalid: whole records are parsed later.
        return id_of(_ID_DECODER.decode(record.decode(errors="replace")), names)
    return None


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


def _parse_one_by_one(lines: list[bytes], options: ReadOptions) -> ParsedBlock:
    batch, reads_records, wants_lines = ParsedBlock(), options.reads_records, options.wants_lines
    for number, line in enumerate(lines, 1):
        # Files joined with `cat` keep their byte order marks.
        record = line.removeprefix(codecs.BOM_UTF8)
        if not record or record.isspace():
            continue
        try:
            if reads_records:
                text = whole.of_json(record.rstrip(), options)
            else:
                text = text_of(record, options.wanted_fields)
            batch.add(text, number if wants_lines else None)
        except BadRecord as bad:
            batch.reject(bad, number, record, options)
        if options.id_fields:
            batch.name_last(record_id, record, options.id_fields)
    return batch


def _text_of_refused(record: bytes, names: Sequence[str]) -> str:
    """Try again with `json`, which reads the NaN and lone surrogates that Python writes."""
    try:
        source = record.decode()
    except UnicodeDecodeError as error:
        value = _lenient_value(record.decode(errors="replace"), names)
        if not isinstance(value, str):
            return checked_text(value)
        if value == _lenient_value(record.decode(errors="ignore"), names):
            return checked_text(value)
        raise bad_utf8(record, error, without_surrogates(value)) from None
    return checked_text(_lenient_value(source, names))


def _lenient_value(source: str, names: Sequence[str]) -> object:
    try:
        return field_value(LENIENT_DECODER.decode(source.rstrip("\r\n")), names)
    except json.JSONDecodeError as error:
        raise BadRecord("bad-json", describe(error)) from None
    except RecursionError:
        raise too_deep() from None
