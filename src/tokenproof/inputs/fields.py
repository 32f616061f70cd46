"""Parsing a record, and finding its fields."""

import json
from collections.abc import Collection, Mapping, Sequence

from tokenproof.base.wording import listing
from tokenproof.inputs.batch import BadRecord, type_name

# Python refuses integers of thousands of digits, and we never need their value.
LENIENT_DECODER = json.JSONDecoder(parse_int=float)


def match_name(names: Collection[object], wanted: str) -> str | None:
    """The name that is `wanted`: spelt exactly if one is, else in any letter case."""
    if wanted in names:
        return wanted
    folded = wanted.casefold()
    matches = [n for n in names if isinstance(n, str) and n.strip().casefold() == folded]
    if len(matches) > 1:
        raise BadRecord("missing-field", f"Several fields could be the text: {listing(matches)}.")
    return matches[0] if matches else None


def first_path(record: Mapping[str, object], names: Sequence[str]) -> list[str]:
    """The keys that lead to the first of these fields that the record has.

    A name that itself holds dots wins over nesting.
    """
    for wanted in names:
        if (path := _path_to(record, wanted)) is not None:
            return path
    wanted = " or ".join(map(repr, names[:4]))
    found = f"Fields found: {listing(_names(record), 40)}." if record else "The record is empty."
    raise BadRecord("missing-field", f"There is no field {wanted}. {found}")


def field_value(record: object, names: Sequence[str]) -> object:
    """The value of the first of these fields that the record has."""
    if not isinstance(record, Mapping):
        raise BadRecord(
            "not-a-record", f"The record is a {type_name(record)} value, not an object with fields."
        )
    value: object = record
    for key in first_path(record, names):
        assert isinstance(value, Mapping)
        value = value[key]
    return value


def id_of(record: object, names: Sequence[str]) -> str | None:
    """The first of those fields that the record has, as a string."""
    values = (record.get(name) for name in names) if isinstance(record, Mapping) else ()
    return next((str(value) for value in values if value is not None), None)


def _path_to(record: Mapping[str, object], wanted: str) -> list[str] | None:
    if (name := match_name(record, wanted)) is not None:
        return [name]
    head, dot, rest = wanted.partition(".")
    name = match_name(record, head) if dot else None
    if name is None or not isinstance(inner := record[name], Mapping):
        return None
    path = _path_to(inner, rest)
    return path and [name, *path]


def _names(record: Mapping[str, object]) -> list[str]:
    names = []
    for name, value in record.items():
        nested = isinstance(value, Mapping) and [f"{name}.{inner}" for inner in value]
        names += nested or [name]
    return names


def too_deep() -> BadRecord:
    return BadRecord("bad-json", "The JSON is nested too deeply; 500 levels are always read.")


def describe(error: json.JSONDecodeError) -> str:
    return f"This is not valid JSON: {error.msg.removesuffix(' at')} at column {error.colno}."


def parsed_record(text: str, decoder: json.JSONDecoder = LENIENT_DECODER) -> object:
    """Parse a record's JSON, or raise BadRecord."""
    try:
        return decoder.decode(text)
    except json.JSONDecodeError as error:
        raise BadRecord("bad-json", describe(error)) from None
    except ValueError:
        raise BadRecord("bad-json", "A number has thousands of digits.") from None
    except RecursionError:
        raise too_deep() from None
