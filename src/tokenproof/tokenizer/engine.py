"""What an engine is: anything that turns many texts into one array of ids."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate, chain
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeAlias

from tokenproof.tokenizer.tokenizer_file import TokenizerFile

# NumPy is imported late in this package, so that a tokenizer can load on another core meanwhile.
if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray


class Encoded(NamedTuple):
    """The ids of many texts in one array. Text i has `ids[offsets[i]:offsets[i + 1]]`."""

    ids: NDArray[np.unsignedinteger]
    offsets: NDArray[np.int64]

    @classmethod
    def from_lists(cls, lists: Sequence[list[int]]) -> Encoded:
        import numpy as np

        offsets = _offsets(map(len, lists))
        return cls(np.fromiter(chain.from_iterable(lists), np.uint32, offsets[-1]), offsets)

    @classmethod
    def from_arrays(cls, arrays: Sequence[NDArray[Any]]) -> Encoded:
        import numpy as np

        ids = np.concatenate(arrays, dtype=np.uint32, casting="unsafe")
        return cls(ids, _offsets(map(len, arrays)))

    def of(self, text: int) -> NDArray[np.unsignedinteger]:
        return self.ids[self.offsets[text] : self.offsets[text + 1]]


def _offsets(lengths: Iterable[int]) -> NDArray[np.int64]:
    import numpy as np

    return np.fromiter(accumulate(lengths, initial=0), np.int64)


class Engine(Protocol):
    library: str

    def encode_batch(self, texts: list[str]) -> Encoded:
        """The ids of each text, without the template."""


def try_encode(engine: Engine, texts: list[str]) -> Encoded | None:
    """None if the engine raises, panics, or does not answer for every text."""
    try:
        encoded = engine.encode_batch(texts)
    except (KeyboardInterrupt, MemoryError):
        raise
    except BaseException:  # A Rust panic is no Exception.
        return None
    is_whole = len(encoded.offsets) == len(texts) + 1 and encoded.offsets[-1] == len(encoded.ids)
    return encoded if is_whole else None


class FastEngine(Engine, Protocol):
    """An engine that is not the reference, and says where it might differ from it."""

    # Whether it splits or normalizes by Unicode tables of its own.
    has_own_unicode_tables: bool
    # Added tokens whose rules it may apply differently. Texts that hold one are not given to it.
    doubtful_tokens: list[str]


# Takes the file and whether special-token text is parsed. None: it cannot run this tokenizer.
LoadEngine: TypeAlias = Callable[[TokenizerFile, bool], FastEngine | None]
