"""Whole records, for recipes that need more than one text field. Each travels as JSON text."""

import json
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from tokenproof.core.hints import Hint
from tokenproof.records.batch import BadRecord, checked_text, decoded

COLUMNS_HINT = Hint("Rename the columns, or choose them with {--prompt-field} and {--reply-field}.")
_ESCAPED_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")


class TableRow(dict[Any, Any]):
    """A row of a table, where a null also stands for a key that only other rows have."""


@dataclass
class _JsonCell:
    """The value of a cell whose type is JSON. A null inside it is meant."""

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
    has_content = bool(value.keys() & {"content", "value", "parts"})
    return has_content and bool(value.keys() & {"role", "from"})


def of_json(source: bytes) -> str:
    """The record as text that is valid Unicode.

    Invalid JSON shows only when the recipe parses it.
    """
    text = decoded(source)
    if _ESCAPED_SURROGATE.search(text):
        with suppress(ValueError, RecursionError):
            return checked_text(json.dumps(json.loads(text), ensure_ascii=False))
    return text


def of_value(record: object) -> str:
    try:
        plain = _without_nulls(record) if isinstance(record, TableRow) else record
        return checked_text(json.dumps(plain, ensure_ascii=False, default=_as_json))
    except (TypeError, ValueError, RecursionError) as error:
        raise BadRecord("not-a-record", f"The record cannot be read as JSON ({error}).") from None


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
