"""What the loader needs of a dataset: numbered samples, and the documents in each."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from copy import copy
from functools import cached_property, partial
from typing import Any, NamedTuple, Self

import xxhash
from numpy.typing import NDArray

from tokenproof.base.storage.paths import local_path, overlapped
from tokenproof.dataset.split import Split
from tokenproof.dataset.stored import Positions, StoredTokens
from tokenproof.loader.batch import Drawn
from tokenproof.loader.state import DataIdentity

_WINDOWS, _WINDOW_TOKENS = 256, 16_384


class Stretch(NamedTuple):
    """The piece of a document of `part` that fills a sample's tokens from `start` up to `end`."""

    part: Split
    document: int
    start: int
    end: int
    # The position in `part.ids` of the token at `start`.
    position: int


class Samples(ABC):
    """One dataset as numbered samples. Pickling it copies none of the split's data.

    The documents in `untrained` are masked. Dropping them would move all later samples.
    """

    def __init__(self, split: Split, seq_len: int, untrained: Positions) -> None:
        self.split, self.seq_len, self.untrained = split, seq_len, untrained
        self.files = [file.path for file in split.ids.files]
        self.is_remote = not all(map(local_path, self.files))
        digest = split.manifest_digest()
        self.identity = DataIdentity(len(split.ids), None if digest else self._fingerprint, digest)

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def draw(self, samples: Positions, boundaries: bool) -> Drawn:
        """Read these samples. For remote files, consecutive samples share one request."""

    @abstractmethod
    def stretches(self, sample: int) -> Iterator[Stretch]: ...

    @abstractmethod
    def require_fit(self) -> None:
        """Raise unless the data gives samples of `seq_len`."""

    def with_seq_len(self, seq_len: int) -> Self:
        if seq_len == self.seq_len:
            return self
        other = copy(self)
        other.seq_len = seq_len
        other.require_fit()
        return other

    def require_boundaries(self) -> None:  # noqa: B027
        """Call it before drawing with boundaries."""

    def is_same(self, saved: DataIdentity) -> bool:
        if saved.tokens != self.identity.tokens:
            return False
        if saved.sha256 and self.identity.sha256:
            return saved.sha256 == self.identity.sha256
        return saved.fingerprint == self._fingerprint

    @cached_property
    def _fingerprint(self) -> str:
        """A hash of the ids and the mask. Of a large dataset, only evenly spaced windows count."""
        tokens, digest = len(self.split.ids), xxhash.xxh3_128()
        stride = max(_WINDOW_TOKENS, tokens // _WINDOWS)
        starts = (*range(0, tokens, stride), max(0, tokens - _WINDOW_TOKENS))
        for stored in (self.split.ids, self.split.mask):
            if stored is not None:
                for values in overlapped(partial(_window, stored), starts, self.files):
                    digest.update(values.astype("<u4").data)
        return digest.hexdigest()


def _window(stored: StoredTokens, start: int) -> NDArray[Any]:
    return stored.read(start, start + _WINDOW_TOKENS, exact=True)
