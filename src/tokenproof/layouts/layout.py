"""What each layout provides."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from tokenproof.core.files import Bytes, Stage
from tokenproof.layouts.stored import Positions, StoredTokens
from tokenproof.storage.paths import AnyPath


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


@dataclass(frozen=True)
class Layout:
    name: str
    # The id type for a vocabulary of that size, and whether it is plain bytes.
    dtype_for: Callable[[int, bool], np.dtype[Any]]
    # Matches the names of the files of one split or part, once `{stem}` is filled in.
    file_pattern: str
    writer: Callable[[Target], Writer]
    # Opens a split or a part that we wrote, from its files, in sorted order.
    open: Callable[[list[AnyPath], np.dtype[Any]], StoredTokens]
    # The id types that its readers know.
    dtypes: tuple[str, ...] = ("uint16", "uint32")
    delimiter_first: bool = False

    def names_of(self, split: str, in_parts: bool) -> str:
        """A pattern, whose group `stem` is the same for the files of one part."""
        return self.file_pattern.format(
            stem=f"(?P<stem>{split}_\\d{{6,}})" if in_parts else f"(?P<stem>{split})"
        )


def wide_dtype(vocabulary_size: int, is_bytes: bool) -> np.dtype[Any]:
    """For layouts whose readers know no uint8."""
    return np.dtype("<u2" if vocabulary_size <= 1 << 16 else "<u4")


def narrowest_dtype(vocabulary_size: int, is_bytes: bool) -> np.dtype[Any]:
    return np.dtype("u1") if is_bytes else wide_dtype(vocabulary_size, is_bytes)
