"""Records of fixed width, as the writers take them."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenproof.dataset.tables.columns import Records, column_of_rows


@dataclass(frozen=True)
class RowShape:
    """A record is one int32 row, with its fields side by side. A float32 is stored as its bits."""

    widths: dict[str, int]
    floats: frozenset[str]

    @property
    def edges(self) -> list[int]:
        return list(accumulate(self.widths.values(), initial=0))

    def fields(self, rows: NDArray[np.int32]) -> dict[str, NDArray[Any]]:
        parts = zip(self.widths, np.split(rows, self.edges[1:-1], axis=1), strict=True)
        return {
            name: part.view(np.float32) if name in self.floats else part for name, part in parts
        }


@dataclass(frozen=True)
class FixedRows:
    shape: RowShape
    count: int
    batches: Iterable[NDArray[np.int32]]

    def records(self) -> Iterator[Records]:
        for batch in self.batches:
            fields = self.shape.fields(batch)
            yield Records(len(batch), {name: column_of_rows(rows) for name, rows in fields.items()})
