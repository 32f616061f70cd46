"""The callback through which a job reports its progress."""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias


class Progress(NamedTuple):
    """`fraction` runs from 0 to 1, and is None when the input's size is unknown."""

    fraction: float | None
    documents: int
    # What `documents` counts, in a check that reads none.
    unit: str = "document"


OnProgress: TypeAlias = Callable[[Progress], None]
