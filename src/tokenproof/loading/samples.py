"""What the loader needs of a dataset: numbered samples, and the documents in each."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import NamedTuple

from tokenproof.datasets.documents import Documents
from tokenproof.layouts.stored import Positions
from tokenproof.loading.batch import Drawn
from tokenproof.loading.state import DataIdentity
from tokenproof.storage.paths import local_path


class Stretch(NamedTuple):
    """A document of `part` fills a sample's tokens from `start` up to `end`."""

    part: Documents
    document: int
    start: int
    end: int
    # Where the token at `start` stands among those of the part.
    position: int


class Samples(ABC):
    """The `parts` count as one dataset, end to end. Pickling this copies none of their data."""

    identity: DataIdentity

    def __init__(self, parts: list[Documents], seq_len: int) -> None:
        self.parts, self.seq_len = parts, seq_len
        self.name = " + ".join(part.name for part in parts)
        self.files = [file.path for part in parts for file in part.tokens.files]
        self.is_remote = not all(map(local_path, self.files))

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def draw(self, samples: Positions, boundaries: bool) -> Drawn:
        """From a server, each run of consecutive samples is one request."""

    @abstractmethod
    def stretches(self, sample: int) -> Iterator[Stretch]: ...

    @abstractmethod
    def exclude(self, documents: list[Positions]) -> None:
        """Train no token of these. Takes the sorted numbers for each part."""

    def require_boundaries(self) -> None:  # noqa: B027
        """Call it before drawing with boundaries."""

    def is_same(self, saved: DataIdentity) -> bool:
        return (saved.tokens, saved.sha256) == (self.identity.tokens, self.identity.sha256)

    def as_in_0_2(self) -> "Samples":
        """The same dataset as release 0.2 read it, for going on from a state that it saved."""
        return self

    def _digest_from_manifests(self) -> str | None:
        digests = [part.folder.split_digest(part.split) for part in self.parts if part.folder]
        if len(digests) < len(self.parts):
            return None
        return hashlib.sha256(" ".join(digests).encode()).hexdigest() if digests[1:] else digests[0]
