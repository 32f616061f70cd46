"""Records stored by column. Every table format is read into this form."""

from array import array as typed_array
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenproof.base.arrays import offsets_from
from tokenproof.inputs.batch import Unreadable

# The name of the only field, in formats that have no names.
UNNAMED = "values"
ABSENT, NULL = "absent", "null"
RECORDS_AT_ONCE = 512
_NUMBERS = (int, float, bool)


class Column(NamedTuple):
    """Record i has `values[offsets[i]:offsets[i + 1]]`. A string is one value, as bytes.

    If any record is not a flat list, `forms` describes each record: absent, null, or a shape.
    Leading axes of length 1 are ignored, so a scalar equals a list of one.
    """

    values: NDArray[Any]
    offsets: NDArray[np.int64]
    forms: NDArray[Any] | None = None

    def of(self, record: int) -> NDArray[Any]:
        return self.values[self.offsets[record] : self.offsets[record + 1]]

    def form(self, record: int) -> str:
        return "" if self.forms is None else str(self.forms[record])

    def part(self, start: int, stop: int) -> "Column":
        offsets = self.offsets[start : stop + 1]
        forms = None if self.forms is None else self.forms[start:stop]
        return Column(self.values[offsets[0] : offsets[-1]], offsets - offsets[0], forms)


@dataclass(frozen=True)
class Records:
    count: int
    columns: dict[str, Column]
    # The fields that the reader was asked to leave as they are, with a value for each record.
    nested: dict[str, list[Any]] = field(default_factory=dict)

    def column(self, name: str) -> Column:
        if name in self.columns:
            return self.columns[name]
        return Column(np.empty(0), np.zeros(self.count + 1, np.int64), np.full(self.count, ABSENT))

    def part(self, start: int, stop: int) -> "Records":
        columns = {name: column.part(start, stop) for name, column in self.columns.items()}
        return Records(stop - start, columns)


def column_of_rows(rows: NDArray[Any]) -> Column:
    """A column from an array whose first axis is the records."""
    if rows.dtype.kind not in "biuf":
        return column_of(list(rows))
    form = _shape_form(rows.shape[1:])
    offsets = np.arange(len(rows) + 1) * int(np.prod(rows.shape[1:]))
    return Column(np.asarray(rows).reshape(-1), offsets, np.full(len(rows), form) if form else None)


def column_of(values: Sequence[object]) -> Column:
    """A column from plain Python values, one for each record."""
    flat, forms = zip(*(_flattened(value) for value in values), strict=True)
    offsets = offsets_from([len(array) for array in flat])
    return Column(_joined(flat), offsets, np.array(forms, object) if any(forms) else None)


def records_of_arrays(arrays: Mapping[str, Any]) -> Iterator[Records]:
    """Arrays, or anything that slices like them, whose first axes count the same records."""
    sizes = {name: len(array) for name, array in arrays.items()}
    if len(set(sizes.values())) > 1:
        cause = f"Its fields hold different numbers of records: {sizes}."
        raise Unreadable("fields-uneven", cause, "Make the file again.", None)
    width = sum(int(np.prod(getattr(array, "shape", (1, 512))[1:])) for array in arrays.values())
    is_plain = all(getattr(array, "dtype", np.dtype("O")).kind != "O" for array in arrays.values())
    step = max(1, (1 << 20) // max(1, width)) if is_plain else RECORDS_AT_ONCE
    total = max(sizes.values(), default=0)
    for start in range(0, total, step):
        parts = {name: array[start : start + step] for name, array in arrays.items()}
        columns = {
            name: column_of_rows(part) if isinstance(part, np.ndarray) else column_of(part)
            for name, part in parts.items()
        }
        yield Records(min(step, total - start), columns)


def records_of_rows(rows: Sequence[Any], nested: Collection[str] = ()) -> Iterator[Records]:
    """Each row is a dict of fields, or the value of the only field."""
    for start in range(0, len(rows), RECORDS_AT_ONCE):
        part = rows[start : start + RECORDS_AT_ONCE]
        kept = {}
        if nested and all(isinstance(row, dict) for row in part):
            present = (name for name in nested if any(name in row for row in part))
            kept = {name: [row.get(name) for row in part] for name in present}
        if kept:
            part = [{name: row[name] for name in row if name not in kept} for row in part]
        flat = [_fields(row, "") for row in part]
        names = dict.fromkeys(name for row in flat for name in row)
        columns = {name: column_of([row.get(name, _Absent) for row in flat]) for name in names}
        yield Records(len(flat), columns, kept)


def refused_value(cause: str) -> Unreadable:
    hint = "Save it as numbers, strings, arrays, lists and dicts."
    return Unreadable("unsupported-value", cause, hint, None)


class _Absent:
    pass


def _fields(row: object, prefix: str) -> dict[str, object]:
    if not isinstance(row, Mapping):
        return {prefix.removesuffix(".") or UNNAMED: row}
    fields: dict[str, object] = {}
    for name, value in row.items():
        if isinstance(value, Mapping):
            fields |= _fields(value, f"{prefix}{name}.")
        else:
            fields[f"{prefix}{name}"] = value
    return fields


def _flattened(value: object) -> tuple[NDArray[Any], str]:
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        return value.reshape(-1), _shape_form(value.shape)
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if value is None or value is _Absent:
        return np.empty(0), NULL if value is None else ABSENT
    if isinstance(value, Mapping):
        value = [item for name in sorted(value, key=str) for item in (name, value[name])]
    if not isinstance(value, list | tuple):
        if isinstance(value, _NUMBERS):
            return np.array([value]), ""
        if not isinstance(value, bytes | bytearray):
            value = str(value).encode(errors="surrogatepass")
        return np.array([bytes(value)], object), ""
    if value and type(value[0]) is int:
        with suppress(TypeError, OverflowError):  # A fast path for lists of ids.
            return np.frombuffer(typed_array("q", value), np.int64), ""
    if all(type(item) in _NUMBERS for item in value):
        return np.array(value), ""
    flat, forms = zip(*(_flattened(item) for item in value), strict=True)
    if len(value) == 1:
        return flat[0], forms[0]
    lengths = [len(array) for array in flat]
    if not any(forms) and not any(isinstance(item, list | tuple | np.ndarray) for item in value):
        return _joined(flat), ""
    if not any(forms) and len(set(lengths)) == 1:
        return _joined(flat), _shape_form((len(value), lengths[0]))
    return _joined(flat), f"lists of {[form or n for form, n in zip(forms, lengths, strict=True)]}"


def _shape_form(shape: tuple[int, ...]) -> str:
    while shape[:1] == (1,):
        shape = shape[1:]
    return f"shape {shape}" if len(shape) > 1 else ""


def _joined(arrays: Sequence[NDArray[Any]]) -> NDArray[Any]:
    filled = [array for array in arrays if len(array)]
    # NumPy would join int64 with uint64, or large integers with floats, as rounded float64.
    kinds = {array.dtype.kind for array in filled} - {"b"}
    return np.concatenate(filled or [np.empty(0)], dtype=object if len(kinds) > 1 else None)
