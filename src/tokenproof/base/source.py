"""Where a stored document came from."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from tokenproof.base.findings import Where
from tokenproof.base.wording import one_line, quoted


class Source(NamedTuple):
    """An input file, a record's number and line in it, and its `id` field. None is unknown."""

    file: str | None = None
    record: int | None = None
    line: int | None = None
    id: str | None = None

    def __str__(self) -> str:
        return str(self.where) + (f", id {quoted(self.id, 60)}" if self.id is not None else "")

    def known(self) -> dict[str, Any]:
        return {key: value for key, value in self._asdict().items() if value is not None}

    @classmethod
    def of(cls, entry: Mapping[str, Any]) -> "Source":
        """Read the source from an entry of a document list."""
        return cls(*(entry.get(name) for name in cls._fields))

    @property
    def where(self) -> Where:
        return Where(self.file, self.line, self.record if self.line is None else None)


def document_name(number: int, split: str, source: Source | None = None) -> str:
    """How every command names a stored document."""
    name = f"document {number} of {split}"
    return one_line(f"{name}, from {source}") if source and source.file else name
