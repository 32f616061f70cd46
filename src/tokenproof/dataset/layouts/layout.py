"""The base class of layouts, which recognise their files, read them, and may write them."""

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
    """The id type for files that record none: `given` by --dtype, or `suggested` as a fallback."""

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
        """Append ids. `ends` has the documents that end in them, as offsets in the split."""

    def finish(self) -> None: ...


class RowWriter(Protocol):
    def write(self, rows: Rows) -> None: ...

    def close(self) -> None: ...


class Sink(Protocol):
    def write(self, data: Bytes, /) -> object: ...


class Layout:
    """A read-only layout needs just `name`, `recognises` and `read_file`."""

    name: str
    # The suffixes of its files of ids. Other files in a folder are ignored.
    suffixes: tuple[str, ...] = (".bin",)
    # Whether the delimiter opens each document instead of closing it.
    delimiter_first = False
    # Whether a file holds whole rows with named fields, and not one stream of ids.
    is_table = False
    # Whether the tool that defines the layout pads its last file.
    pads_last_file = False
    # The id types that it can write, and whether it can write rows with a loss mask.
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
        """Read a split or a part that a manifest lists. `paths` are all its files, sorted."""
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
        """`sinks` has an open file for each name in `row_files`, keyed by its last suffix."""
        raise NotImplementedError

    def names_of(self, split: str, in_parts: bool) -> str:
        """A regex for a split's file names. The files of one part share its group `stem`."""
        stem = rf"{split}_\d{{6,}}" if in_parts else split
        return self.file_pattern.format(stem=f"(?P<stem>{stem})")


def narrowest_dtype(vocabulary_size: int, is_bytes: bool = False) -> np.dtype[Any]:
    if is_bytes:
        return np.dtype("u1")
    return np.dtype("<u2" if vocabulary_size <= 1 << 16 else "<u4")


def beside(path: AnyPath, suffix: str) -> AnyPath:
    return path.with_name(path.name + suffix)
