"""Records of which more than one field is read: for --where, for joining, or to pass on as JSON."""

import json
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import msgspec

from tokenproof.base.hints import Hint
from tokenproof.base.wording import clip
from tokenproof.inputs.batch import BadRecord, LeftOut, checked_text, decoded
from tokenproof.inputs.fields import field_value, parsed_record
from tokenproof.inputs.options import ReadOptions

COLUMNS_HINT = Hint("Rename the columns, or choose them with {--prompt-field} and {--reply-field}.")
_ESCAPED_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")


class TableRow(dict[Any, Any]):
    """A row of a table, where a null also stands for a key that only other rows have."""


@dataclass
class _JsonCell:
    """The value of a cell whose type is JSON. Nulls inside it are kept."""

    value: object


def holds_json(field: Any) -> bool:
    """Whether an Arrow field has the type JSON, or has such a field inside it."""
    return _is_json(field) or any(map(holds_json, _inner_fields(field)))


def table_row(cells: dict[str, Any], json_fields: Iterable[Any]) -> TableRow:
    """A row of an Arrow table. `json_fields` are the columns that `holds_json` is true of."""
    row = TableRow(cells)
    for field in json_fields:
        row[field.name] = _with_json_read(row[field.name], field)
    return row


def is_message(value: object) -> bool:
    """Whether this is one turn of a conversation, and so only a part of a record."""
    if not isinstance(value, dict):
        return False
    has_content = bool(value.keys() & {"content", "value", "parts", "message"})
    return has_content and bool(value.keys() & {"role", "from"})


def of_json(source: bytes, options: ReadOptions) -> str:
    """A JSON record's text, or with `takes_records` its source, which the recipe validates."""
    if options.where or not options.takes_records:
        record = _parsed(source)
        _require_conditions(record, options)
        if not options.takes_records:
            return _joined_text(record, options)
    text = decoded(source)
    if _ESCAPED_SURROGATE.search(text):
        with suppress(ValueError, RecursionError):
            return checked_text(json.dumps(json.loads(text), ensure_ascii=False))
    return text


def of_value(record: object, options: ReadOptions) -> str:
    _require_conditions(record, options)
    if not options.takes_records:
        return _joined_text(record, options)
    try:
        plain = _without_nulls(record) if isinstance(record, TableRow) else record
        return checked_text(json.dumps(plain, ensure_ascii=False, default=_as_json))
    except (TypeError, ValueError, RecursionError) as error:
        raise BadRecord("not-a-record", f"The record cannot be read as JSON ({error}).") from None


def _parsed(source: bytes) -> object:
    """A bad byte becomes a lone surrogate, so that it matters only in a field that is used."""
    try:
        return msgspec.json.decode(source)
    except (ValueError, RecursionError):
        return parsed_record(source.decode(errors="surrogateescape"))


def _require_conditions(record: object, options: ReadOptions) -> None:
    for condition in options.conditions:
        try:
            value = _plain(field_value(record, [condition.field]))
        except BadRecord as bad:
            remedy = Hint("add the field, or correct its name in {--where}")
            raise BadRecord(bad.code, bad.cause, remedy=remedy) from None
        holds = None if _is_null(value) else condition.holds_for(value)
        if holds is None:
            cause = (
                f"{condition.field!r} is {clip(repr(value), 40)}, so {condition} cannot be told."
            )
            raise BadRecord("missing-field", cause, remedy="mend the record")
        if not holds:
            raise LeftOut


def _joined_text(record: object, options: ReadOptions) -> str:
    """Several fields are joined by a blank line. One that is null or empty adds nothing."""
    if len(options.text_fields) < 2:
        return checked_text(_plain(field_value(record, options.wanted_fields)))
    values = [_plain(field_value(record, [name])) for name in options.text_fields]
    texts = [value for value in values if not _is_null(value)]
    for value in texts or [None]:
        if not isinstance(value, str):
            checked_text(value)
    return checked_text("\n\n".join(filter(None, map(str, texts))))


def _plain(value: object) -> object:
    if isinstance(value, bytes):
        return value.decode(errors="surrogateescape")
    return value.value if isinstance(value, _JsonCell) else value


def _is_json(field: Any) -> bool:
    """A pyarrow that does not know the type leaves its name in the metadata."""
    name = (field.metadata or {}).get(b"ARROW:extension:name", b"").decode()
    return str(getattr(field.type, "extension_name", name)) == "arrow.json"


def _inner_fields(field: Any) -> list[Any]:
    return [field.type.field(number) for number in range(field.type.num_fields)]


def _with_json_read(value: Any, field: Any) -> object:
    if isinstance(value, str) and _is_json(field):
        try:
            return _JsonCell(json.loads(value))
        except (ValueError, RecursionError) as error:
            raise BadRecord("bad-json", f"{field.name!r} is not valid JSON ({error}).") from None
    inner = _inner_fields(field)
    if isinstance(value, dict) and inner:
        return {each.name: _with_json_read(value[each.name], each) for each in inner}
    if isinstance(value, list) and inner:
        return [_with_json_read(each, inner[0]) for each in value]
    return value


def _as_json(value: object) -> object:
    if isinstance(value, _JsonCell):
        return value.value
    if _is_null(value):
        return None
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    # NumPy's arrays and numbers have `tolist`. Arrow reads text such as 2025-01-31 as a date.
    return value.tolist() if hasattr(value, "tolist") else str(value)


def _without_nulls(value: object) -> object:
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, dict):
        return {key: _without_nulls(v) for key, v in value.items() if not _is_null(v)}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def _is_null(value: object) -> bool:
    """pandas has NaN and NA for a missing value."""
    is_nan = isinstance(value, float) and value != value
    return value is None or is_nan or type(value).__name__ in ("NAType", "NaTType")
