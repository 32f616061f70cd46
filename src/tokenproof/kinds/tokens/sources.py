"""`train.sources` and `val.sources`: the number of the record that each document came from."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from tokenproof.core.files import Bytes
from tokenproof.dataset.stored import Positions
from tokenproof.records.batch import Fragment
from tokenproof.records.chunks import Tallied


class HeldOutFlags:
    """Only the first fragment of a long document knows its split, and only the last one counts."""

    def __init__(self) -> None:
        self._of_long_document = np.zeros(0, bool)

    def of_ending(self, fragment: Fragment, flags: Bytes | Sequence[bool]) -> NDArray[np.bool_]:
        """From the flags of a chunk's texts, those of the documents that end in the chunk."""
        own = np.frombuffer(bytes(flags), bool)
        if fragment == "first":
            self._of_long_document = own
        return own if fragment is None else self._of_long_document[: int(fragment == "last")]

    def sources(self, counted: Tallied, flags: Bytes | Sequence[bool]) -> dict[str, Positions]:
        """For each split, the records of the documents that end in this chunk or part."""
        records, is_held_out = counted.document_records(), self.of_ending(counted.fragment, flags)
        return {"train": records[~is_held_out], "val": records[is_held_out]}
