"""The settings that decide which documents an input holds, and the limits on reading."""

import codecs
import re
from collections.abc import Callable, Iterable
from typing import Any, ClassVar, Self, TypeAlias

import msgspec

from tokenproof.base.arguments import bad_argument, require_choice, require_integer, require_text
from tokenproof.base.hints import Hint
from tokenproof.inputs.conditions import Condition, parsed_condition

INPUT_FORMATS = ("json", "csv", "tsv", "tsv-unquoted", "text")
DOCUMENT_MODES = ("file", "line", "blank-line")
ERROR_MODES = ("fail", "skip", "repair")


_DEFAULT_FIELDS = ("text", "content")
_CHARACTER = re.compile(r"[^\s\udc80-\udcff]")
MAX_RECORD_BYTES = 256_000_000
MAX_UNCUT_BYTES = 64_000_000

# Given a stretch of a long document, a place inside it where the recipe can work on the two
# sides separately, or None.
FindCut: TypeAlias = Callable[[str], int | None]


def names_in(given: str | Iterable[str] | None) -> list[str]:
    """The values of an option that may be repeated."""
    if given is None:
        return []
    return list(given) if isinstance(given, list | tuple | set) else [given]  # type: ignore[list-item]


def one_or_several(given: str | Iterable[str] | None) -> str | list[str] | None:
    """A repeatable option as a manifest stores it: None, one value, or a list of several."""
    names = names_in(given)
    return names[0] if len(names) == 1 else names or None


def no_cut(text: str) -> None:
    """A `FindCut` for recipes that need each document whole."""


def cut_between_characters(text: str) -> int | None:
    """A `FindCut` for byte tokens. It avoids white space and invalid bytes."""
    found = _CHARACTER.search(text, 1)
    return found.start() if found else None


class ReadOptions(msgspec.Struct, frozen=True, kw_only=True):
    # If there are any, a document gets the first of these that its record has as its id.
    id_fields: ClassVar[tuple[str, ...]] = ()
    # Whether records are taken whole, whatever their fields are called.
    takes_any_fields: ClassVar[bool] = False

    input_format: str | None = None
    encoding: str | None = None
    # A list only if there are several.
    text_field: str | list[str] | None = None
    documents: str = "file"
    separator: str | None = None
    limit: int | None = None
    on_error: str = "fail"
    where: list[str] | msgspec.UnsetType = msgspec.UNSET

    @property
    def record_fields(self) -> tuple[str, ...]:
        """For a recipe that takes whole records instead of texts: the fields that it may use."""
        return ()

    @property
    def text_fields(self) -> list[str]:
        return names_in(self.text_field)

    @property
    def wanted_fields(self) -> tuple[str, ...]:
        """A record, or a table's header, must have one of these."""
        return self.record_fields or tuple(self.text_fields) or _DEFAULT_FIELDS

    @property
    def conditions(self) -> list[Condition]:
        return list(map(parsed_condition, self.where or ()))

    @property
    def takes_records(self) -> bool:
        """Whether a document is a whole record as JSON, and not its text."""
        return self.takes_any_fields or bool(self.record_fields)

    @property
    def reads_records(self) -> bool:
        """Whether more than one field of each record is read."""
        return self.takes_records or bool(self.where) or isinstance(self.text_field, list)

    @property
    def wants_lines(self) -> bool:
        """Whether the tallies say on which line each document begins."""
        return self.takes_records

    def __post_init__(self) -> None:
        require_choice("--documents", self.documents, DOCUMENT_MODES)
        require_choice("--on-error", self.on_error, ERROR_MODES)
        if self.input_format is not None:
            require_choice("--input-format", self.input_format, INPUT_FORMATS)
        if self.limit is not None:
            require_integer("--limit", self.limit, 1)
        for name in self.text_fields:
            require_text("--text-field", name)
        _ = self.conditions
        require_text("--separator", self.separator)
        if self.separator is not None and self.documents != "file":
            raise bad_argument(
                Hint("{--documents} and {--separator} both say where a document ends."),
                "Give only one.",
            )
        if self.encoding is not None:
            try:
                "".encode(self.encoding)
                codecs.getincrementaldecoder(self.encoding)
            except LookupError:
                raise bad_argument(
                    f"{self.encoding!r} is not a text encoding.",
                    Hint(
                        "Give {--encoding} a name that Python knows, such as cp1252 or shift_jis."
                    ),
                ) from None


class RecordOptions(ReadOptions, frozen=True, kw_only=True):
    """Reads whole records with any of these `fields`, or only their texts if there are none."""

    fields: tuple[str, ...] = ()

    @classmethod
    def of(cls, options: ReadOptions, **changes: Any) -> Self:
        given = {name: getattr(options, name) for name in ReadOptions.__struct_fields__}
        return cls(**{**given, "fields": options.record_fields, **changes})

    @property
    def record_fields(self) -> tuple[str, ...]:
        return self.fields


class AnyRecordOptions(RecordOptions, frozen=True, kw_only=True):
    takes_any_fields: ClassVar = True
