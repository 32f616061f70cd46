"""Finding the text among a record's fields."""

from collections.abc import Collection, Mapping, Sequence

from tokenproof.core.wording import listing
from tokenproof.records.batch import BadRecord, type_name

_DEFAULT_FIELDS = ("text", "content")


def wanted_fields(text_field: str | None) -> tuple[str, ...]:
    return (text_field,) if text_field else _DEFAULT_FIELDS


def match_name(names: Collection[object], wanted: str) -> str | None:
    """The name that is `wanted`: spelt exactly if one is, else in any letter case."""
    if wanted in names:
        return wanted
    folded = wanted.casefold()
    matches = [n for n in names if isinstance(n, str) and n.strip().casefold() == folded]
    if len(matches) > 1:
        raise BadRecord("missing-field", f"Several fields could be the text: {listing(matches)}.")
    return matches[0] if matches else None


def field_path(record: Mapping[str, object], text_field: str | None) -> list[str]:
    """The keys that lead to the text. A name that itself holds dots wins over nesting."""
    return first_path(record, wanted_fields(text_field))


def first_path(record: Mapping[str, object], names: Sequence[str]) -> list[str]:
    """The keys that lead to the first of these fields that the record has."""
    for wanted in names:
        if (path := _path_to(record, wanted)) is not None:
            return path
    wanted = " or ".join(map(repr, names[:4]))
    found = f"Fields found: {listing(_names(record), 40)}." if record else "The record is empty."
    raise BadRecord("missing-field", f"There is no field {wanted}. {found}")


def field_value(record: object, text_field: str | None) -> object:
    if not isinstance(record, Mapping):
        raise BadRecord(
            "not-a-record", f"The record is a {type_name(record)} value, not an object with fields."
        )
    value: object = record
    for key in field_path(record, text_field):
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
