"""What each layout provides."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, TypeAlias

import numpy as np

from tokenproof.core.files import Bytes, StagedFile
from tokenproof.layouts.stored import Positions, StoredTokens

# Gives the file that will be published under a name.
Stage: TypeAlias = Callable[[str], StagedFile]


@dataclass(frozen=True)
class Target:
    """What a writer is told about the split that it writes."""

    split: str
    dtype: np.dtype[Any]
    tokenizer_name: str
    stage: Stage


class Writer(Protocol):
    def write(self, ids: Bytes, ends: Positions) -> None:
        """Append ids. `ends`, from the split's start, are of the documents that end in them."""

    def finish(self) -> None: ...


@dataclass(frozen=True)
class Layout:
    name: str
    # The id type for a vocabulary of that size, and whether it is plain bytes.
    dtype_for: Callable[[int, bool], np.dtype[Any]]
    # Matches the names of a split's files, once `{split}` is filled in.
    file_pattern: str
    writer: Callable[[Target], Writer]
    # Opens a split of our own from its files, in sorted order.
    open: Callable[[list[Path], np.dtype[Any]], StoredTokens]
    delimiter_first: bool = False


def wide_dtype(vocabulary_size: int, is_bytes: bool) -> np.dtype[Any]:
    """For layouts whose readers know no uint8."""
    return np.dtype("<u2" if vocabulary_size <= 1 << 16 else "<u4")


def narrowest_dtype(vocabulary_size: int, is_bytes: bool) -> np.dtype[Any]:
    return np.dtype("u1") if is_bytes else wide_dtype(vocabulary_size, is_bytes)
