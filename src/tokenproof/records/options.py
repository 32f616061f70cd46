"""The settings that decide which documents an input holds, and the limits on reading."""

import codecs
import re
from collections.abc import Callable
from typing import Any, ClassVar, Self, TypeAlias

import msgspec

from tokenproof.core.arguments import bad_argument, require_choice, require_integer, require_text
from tokenproof.core.hints import Hint

INPUT_FORMATS = ("json", "csv", "tsv", "tsv-unquoted", "text")
DOCUMENT_MODES = ("file", "line", "blank-line")
ERROR_MODES = ("fail", "skip", "repair")


_CHARACTER = re.compile(r"[^\s\udc80-\udcff]")
MAX_RECORD_BYTES = 256_000_000
MAX_UNCUT_BYTES = 64_000_000

# Given a stretch of a long document, a place inside it where the recipe can work on the two
# sides separately, or None.
FindCut: TypeAlias = Callable[[str], int | None]


def no_cut(text: str) -> None:
    """For recipes that need each document whole."""


def cut_between_characters(text: str) -> int | None:
    """Bytes can be cut anywhere; this stays clear of line ends and of broken characters."""
    found = _CHARACTER.search(text, 1)
    return found.start() if found else None


class ReadOptions(msgspec.Struct, frozen=True, kw_only=True):
    # If there are any, a document gets the first of these that its record has as its id.
    id_fields: ClassVar[tuple[str, ...]] = ()
    # Whether records are taken whole, whatever their fields are called.
    takes_any_fields: ClassVar[bool] = False

    input_format: str | None = None
    encoding: str | None = None
    text_field: str | None = None
    documents: str = "file"
    separator: str | None = None
    limit: int | None = None
    on_error: str = "fail"
    # Set for a folder of release 0.3 or earlier, whose inputs are read as they were then.
    old_reading: bool | msgspec.UnsetType = msgspec.UNSET

    @property
    def record_fields(self) -> tuple[str, ...]:
        """For a recipe that takes whole records instead of texts: the fields that it may use."""
        return ()

    @property
    def takes_records(self) -> bool:
        """Whether a document is a whole record as JSON, and not the text of one field."""
        return self.takes_any_fields or bool(self.record_fields)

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
        require_text("--text-field", self.text_field)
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
