"""Whole records, for recipes that need more than one text field. Each travels as JSON text."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from tokenproof.core.hints import Hint
from tokenproof.records.batch import BadRecord, checked_text, decoded

COLUMNS_HINT = Hint("Rename the columns, or choose them with {--prompt-field} and {--reply-field}.")
_ESCAPED_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")


class TableRow(dict[Any, Any]):
    """A row of a table, where a null also stands for a key that only other rows have."""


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


def _as_json(value: object) -> object:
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
    return value is None or is_nan or type(value).__name__ == "NAType"
