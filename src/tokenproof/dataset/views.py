"""Views: splits that are made of other splits, and copy none of their ids."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenproof.base.arrays import grouped, offsets_from
from tokenproof.base.findings import Finding, Where
from tokenproof.base.source import Source
from tokenproof.base.storage.paths import AnyPath
from tokenproof.dataset.split import Split, end_to_end
from tokenproof.dataset.stored import (
    DocumentIndex,
    MemoryIndex,
    Positions,
    StoredTokens,
    documents_at,
    joined,
)


def concat(splits: Sequence[Split]) -> Split:
    """The documents of all these, end to end."""
    return splits[0] if len(splits) == 1 else Joined(splits)


def without(split: Split, documents: Positions) -> Split:
    """A view without these documents. The rest are numbered from 0 again."""
    if not len(documents):
        return split
    return Selected(split, np.delete(np.arange(len(split)), documents))


def in_memory(
    like: Split, lengths: Positions, ids: NDArray[Any], mask: NDArray[Any] | None = None
) -> Split:
    """Documents of these lengths, under the name and the layout of `like`."""
    ends = MemoryIndex(lengths.cumsum())
    flags = None if mask is None else _HeldTokens(mask, ends)
    return Split(like.layout, _HeldTokens(ids, ends), flags, name=like.name, dataset=like.dataset)


class _HeldTokens(StoredTokens):
    def __init__(self, values: NDArray[Any], ends: DocumentIndex) -> None:
        self.files, self.ends, self.dtype, self.starts = [], ends, values.dtype, [0, len(values)]
        self._values = values
        values.flags.writeable = False  # Writers copy what could still change.

    def read(self, start: int, stop: int, exact: bool = False) -> NDArray[Any]:
        return self._values[start:stop]

    def take(self, positions: Positions) -> NDArray[Any]:
        return self._values.take(positions)

    def file_at(self, position: int) -> AnyPath:
        return Path("<memory>")


class Joined(Split):
    def __init__(self, splits: Sequence[Split]) -> None:
        whole, first = end_to_end(splits), splits[0]
        super().__init__(
            whole.layout,
            whole.ids,
            whole.mask,
            whole.row_ends,
            name=first.name,
            dataset=" + ".join(split.dataset for split in splits),
            tokenizer=first.tokenizer,
            eot=first.eot,
        )
        self._parts = tuple(chain.from_iterable(split.parts for split in splits))

    @property
    def parts(self) -> tuple[Split, ...]:
        return self._parts

    @cached_property
    def indexed(self) -> StoredTokens:
        if self.ids.ends is not None:
            return self.ids
        return joined([part.indexed for part in self.parts])

    @cached_property
    def longest_row(self) -> int:
        return max(part.longest_row for part in self.parts)

    def sources(
        self, documents: Sequence[int], findings: list[Finding] | None = None, lines: bool = True
    ) -> list[Source]:
        numbers = np.array(documents, np.int64)
        firsts = offsets_from(list(map(len, self.parts)))
        sources: dict[int, Source] = {}
        for owner, places in grouped(firsts.searchsorted(numbers, "right") - 1):
            own = (numbers[places] - firsts[owner]).tolist()
            found = self.parts[owner].sources(own, findings, lines)
            sources.update(zip(places.tolist(), found, strict=True))
        return [sources[place] for place in range(len(numbers))]

    def entries(
        self, documents: Iterable[int], findings: list[Finding] | None, names_dataset: bool = False
    ) -> Iterator[dict[str, Any]]:
        """Each names its own dataset, and has its number there."""
        numbers, firsts = np.fromiter(documents, np.int64), offsets_from(list(map(len, self.parts)))
        owners = firsts.searchsorted(numbers, "right") - 1
        of_part = {
            owner: self.parts[owner].entries(numbers[places] - firsts[owner], findings, True)
            for owner, places in grouped(owners)
        }
        return (next(of_part[owner]) for owner in owners.tolist())

    def manifest_digest(self) -> str | None:
        digests = [part.manifest_digest() or "" for part in self.parts]
        return hashlib.sha256(" ".join(digests).encode()).hexdigest() if all(digests) else None


class Selected(Split):
    """A view of chosen documents of `parent`. Adjacent documents of one row stay in one row."""

    def __init__(self, parent: Split, documents: Positions) -> None:
        self.parent, self.documents = parent, documents
        starts, lengths = parent.indexed.spans(documents)
        super().__init__(
            parent.layout,
            _SelectedTokens(parent.indexed, documents, starts, lengths),
            name=parent.name,
            dataset=parent.dataset,
            tokenizer=parent.tokenizer,
            eot=parent.eot,
        )
        if parent.mask is not None:
            self.mask = _SelectedTokens(parent.mask, documents, starts, lengths)
        if parent.row_ends is not None:
            rows = documents_at(parent.row_ends, documents)
            self.row_ends = MemoryIndex(np.flatnonzero(np.diff(rows, append=-1)) + 1)

    @cached_property
    def records(self) -> DocumentIndex | None:
        records = self.parent.records
        return None if records is None else MemoryIndex(records.at(self.documents))

    def sources(
        self, documents: Sequence[int], findings: list[Finding] | None = None, lines: bool = True
    ) -> list[Source]:
        return self.parent.sources(self.documents[list(documents)].tolist(), findings, lines)


class _SelectedTokens(StoredTokens):
    """Documents that follow each other in the parent form a run, which is read as one slice."""

    def __init__(
        self, parent: StoredTokens, documents: Positions, starts: Positions, lengths: Positions
    ) -> None:
        offsets = offsets_from(lengths)
        super().__init__(parent.files, MemoryIndex(offsets[1:]))
        self._parent, self._documents = parent, documents
        firsts = np.flatnonzero(np.diff(documents, prepend=-2) != 1)
        # Where each run starts here, and how much further on it starts in the parent.
        self._run_offsets = np.append(offsets[firsts], offsets[-1])
        self._shifts = starts[firsts] - offsets[firsts]

    def __len__(self) -> int:
        return int(self._run_offsets[-1])

    def read(self, start: int, stop: int, exact: bool = False) -> NDArray[Any]:
        first = int(self._run_offsets.searchsorted(start, "right")) - 1
        last = int(self._run_offsets.searchsorted(stop))
        edges = self._run_offsets[first : last + 1].clip(start, stop).tolist()
        runs = zip(edges, edges[1:], self._shifts[first:last].tolist(), strict=False)
        found = [self._parent.read(begin + shift, end + shift, exact) for begin, end, shift in runs]
        return found[0] if len(found) == 1 else np.concatenate([np.empty(0, self.dtype), *found])

    def take(self, positions: Positions) -> NDArray[Any]:
        return self._parent.take(self._in_parent(positions))

    def release(self, start: int, stop: int) -> None:
        self._parent.release(0, len(self._parent))

    def file_at(self, position: int) -> AnyPath:
        if not len(self):
            return self._parent.file_at(0)
        return self._parent.file_at(int(self._in_parent(np.array([position]))[0]))

    def where(self, document: int, position: int | None = None) -> Where:
        return self._parent.where(int(self._documents[document]), position)

    def _in_parent(self, positions: Positions) -> Positions:
        runs = self._run_offsets[:-1].searchsorted(positions, "right") - 1
        return positions + self._shifts[runs]
