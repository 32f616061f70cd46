"""The settings that decide which documents an input holds, and the limits on reading."""

import codecs
from collections.abc import Callable
from typing import Any, ClassVar, Self, TypeAlias

import msgspec

from tokenproof.core.arguments import bad_argument, require_choice, require_integer

INPUT_FORMATS = ("json", "csv", "tsv", "tsv-unquoted", "text")
DOCUMENT_MODES = ("file", "line", "blank-line")
ERROR_MODES = ("fail", "skip", "repair")

# As the name of a field, it stands for all fields.
EVERY_FIELD = "*"

MAX_RECORD_BYTES = 256_000_000
MAX_UNCUT_BYTES = 64_000_000

# Given a stretch of a long document, a place inside it where the recipe can work on the two
# sides separately, or None.
FindCut: TypeAlias = Callable[[str], int | None]


def no_cut(text: str) -> None:
    """For recipes that need each document whole."""


class ReadOptions(msgspec.Struct, frozen=True, kw_only=True):
    # If there are any, a document gets the first of these that its record has as its id.
    id_fields: ClassVar[tuple[str, ...]] = ()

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
    def wants_lines(self) -> bool:
        """Whether the tallies say on which line each document begins."""
        return bool(self.record_fields)

    def __post_init__(self) -> None:
        require_choice("--documents", self.documents, DOCUMENT_MODES)
        require_choice("--on-error", self.on_error, ERROR_MODES)
        if self.input_format is not None:
            require_choice("--input-format", self.input_format, INPUT_FORMATS)
        if self.limit is not None:
            require_integer("--limit", self.limit, 1)
        for flag, text in (("--text-field", self.text_field), ("--separator", self.separator)):
            if text is not None and not (isinstance(text, str) and text):
                raise bad_argument(f"{flag} must be some text; got {text!r}.")
        if self.separator is not None and self.documents != "file":
            raise bad_argument(
                "--documents and --separator both say where a document ends.", "Give only one."
            )
        if self.encoding is not None:
            try:
                "".encode(self.encoding)
                codecs.getincrementaldecoder(self.encoding)
            except LookupError:
                raise bad_argument(
                    f"{self.encoding!r} is not a text encoding.",
                    "Give --encoding a name that Python knows, such as cp1252 or shift_jis.",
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
