"""Where a stored document came from."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from tokenproof.core.report import Where
from tokenproof.core.wording import quoted


class Source(NamedTuple):
    """An input file, a record's number and line in it, and its `id` field. None is unknown."""

    file: str | None = None
    record: int | None = None
    line: int | None = None
    id: str | None = None

    def __str__(self) -> str:
        return str(self.where) + (f", id {quoted(self.id, 60)}" if self.id is not None else "")

    @classmethod
    def of(cls, entry: Mapping[str, Any]) -> "Source":
        """From an entry of a document list."""
        return cls(*(entry.get(name) for name in cls._fields))

    @property
    def where(self) -> Where:
        return Where(self.file, self.line, self.record if self.line is None else None)
