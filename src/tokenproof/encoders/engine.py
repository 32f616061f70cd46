"""What an engine is, and which one is the fastest for a tokenizer."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple, Protocol, TypeAlias

from tokenproof.encoders.tokenizer_file import TokenizerFile

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray


class Encoded(NamedTuple):
    """The ids of many texts in one array. Text i has `ids[offsets[i]:offsets[i + 1]]`."""

    ids: NDArray[np.unsignedinteger]
    offsets: NDArray[np.int64]

    def of(self, text: int) -> NDArray[np.unsignedinteger]:
        return self.ids[self.offsets[text] : self.offsets[text + 1]]


class Engine(Protocol):
    name: str

    def encode(self, texts: list[str]) -> Encoded:
        """The ids of each text, without the template."""


# Takes the file and whether special-token text is parsed. None: the reference is the best there is.
LoadEngine: TypeAlias = Callable[[TokenizerFile, bool], Engine | None]
