"""What a layout provides: it recognises its files, reads them as a split, and may write one."""

from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from tokenproof.base.files import Bytes, Stage
from tokenproof.base.storage.paths import AnyPath
from tokenproof.dataset.rows import Rows
from tokenproof.dataset.split import Split
from tokenproof.dataset.stored import Positions


@dataclass(frozen=True)
class Widths:
    """For files that do not record the type of their ids: the user's word, and a fallback."""

    given: np.dtype[Any] | None = None
    suggested: np.dtype[Any] | None = None


@dataclass(frozen=True)
class Target:
    """What a writer is told about the split that it writes."""

    split: str
    dtype: np.dtype[Any]
    tokenizer_name: str
    stage: Stage
    # Under --part-size, the number of the part.
    part: int | None = None

    @property
    def stem(self) -> str:
        return self.split if self.part is None else f"{self.split}_{self.part:06}"


class Writer(Protocol):
    def write(self, ids: Bytes, ends: Positions) -> None:
        """Append ids. `ends`, from the split's start, are of the documents that end in them."""

    def finish(self) -> None: ...


class RowWriter(Protocol):
    def write(self, rows: Rows) -> None: ...

    def close(self) -> None: ...


class Sink(Protocol):
    def write(self, data: Bytes, /) -> object: ...


class Layout:
    """A layout that is only read needs `name`, `recognises` and `read_file`."""

    name: str
    # How its files of ids are named. A folder's other files are not looked at.
    suffixes: tuple[str, ...] = (".bin",)
    # Whether the delimiter opens each document instead of closing it.
    delimiter_first = False
    # Whether a file holds whole rows with named fields, and not one stream of ids.
    is_table = False
    # Whether its own writer fills up the last file with padding.
    pads_last_file = False
    # The id types in which token data can be written, and whether data with a mask can.
    dtypes: tuple[str, ...] = ()
    writes_rows = False
    # Matches the names of the files that we write for one split, once `{stem}` is filled in.
    file_pattern = ""

    def recognises(self, path: AnyPath, head: bytes) -> bool:
        """`head` is the start of the file."""
        raise NotImplementedError

    def read_file(self, path: AnyPath, widths: Widths) -> Split:
        raise NotImplementedError

    def files_beside(self, path: AnyPath) -> list[AnyPath]:
        """The index and the other files that `read_file` may read with this one."""
        return []

    def read_listed(self, paths: list[AnyPath], dtype: np.dtype[Any]) -> Split:
        """A split or a part that we wrote, from all its files in sorted order."""
        return self.read_file(paths[0], Widths(dtype))

    def dtype_for(self, vocabulary_size: int, is_bytes: bool) -> np.dtype[Any]:
        return narrowest_dtype(vocabulary_size, is_bytes and "uint8" in self.dtypes)

    def writer(self, target: Target) -> Writer:
        raise NotImplementedError

    def row_files(self, split: str, is_packed: bool) -> list[str]:
        """The names of the files that `row_writer` writes."""
        return []

    def row_writer(
        self, sinks: dict[str, Sink], dtype: np.dtype[Any], is_packed: bool
    ) -> RowWriter:
        """`sinks` has a file for each of `row_files`, under its last suffix."""
        raise NotImplementedError

    def names_of(self, split: str, in_parts: bool) -> str:
        """A pattern, whose group `stem` is the same for the files of one part."""
        stem = rf"{split}_\d{{6,}}" if in_parts else split
        return self.file_pattern.format(stem=f"(?P<stem>{stem})")


def narrowest_dtype(vocabulary_size: int, is_bytes: bool = False) -> np.dtype[Any]:
    if is_bytes:
        return np.dtype("u1")
    return np.dtype("<u2" if vocabulary_size <= 1 << 16 else "<u4")


def beside(path: AnyPath, suffix: str) -> AnyPath:
    return path.with_name(path.name + suffix)
