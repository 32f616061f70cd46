"""Reads a mixture pile by pile, without a seek for each document.

The sources are read once, in *runs* that fit in memory. Each run is written to a temporary file,
sorted by pile. A pile then takes one slice of each such file. These files only save time: if one is
missing or damaged, its documents are read from the source.
"""

import struct
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from tokenproof.base.arrays import gathered, offsets_from
from tokenproof.base.storage.paths import AnyPath, read_range, write_whole
from tokenproof.conversion.order import Mixture, keys_of
from tokenproof.conversion.parts import Part
from tokenproof.dataset.stored import MemoryIndex, Positions, unmap_files
from tokenproof.dataset.views import in_memory

_ORDERED_BY = ("feed", "epoch", "key", "length")
_COLUMNS = np.dtype([(name, "<i8") for name in (*_ORDERED_BY, "record")])
# The header of a run's file has, for each pile, its slice's start, size, documents and checksum.
_SLICE = struct.Struct("<4Q")
_TOKENS_AT_ONCE = 1 << 22


class Stored(NamedTuple):
    """Consecutive documents as the output stores them. `columns` has their ids, and any mask."""

    columns: list[NDArray[Any]]
    offsets: Positions


class _Drawn(NamedTuple):
    table: NDArray[np.void]
    columns: list[NDArray[Any]]


class Run(NamedTuple):
    number: int
    feed: int
    epoch: int
    part: int
    documents: range
    # The piles that may get any of its documents.
    piles: range


@dataclass
class Piles:
    mixture: Mixture
    read: Callable[[Part, range], Stored]
    dtypes: list[np.dtype[Any]]
    run_tokens: int
    # The piles that this shard writes, and the folder for their temporary files, if there are any.
    own: range
    folder: AnyPath | None
    # It depends on the sources' content, so that no other job's file is taken for this one's.
    salt: int

    @cached_property
    def runs(self) -> list[Run]:
        runs: list[Run] = []
        for feed, (source, cuts) in enumerate(
            zip(self.mixture.feeds, self.mixture.cuts, strict=True)
        ):
            groups = [
                (number, documents)
                for number, part in source.parts.items()
                for documents in part.kept.indexed.document_groups(self.run_tokens)
            ]
            for epoch in range(cuts[-1, 0] + 1):
                filled = np.flatnonzero(np.diff(self.mixture.keys_at_edges(feed, epoch)))
                if len(filled):
                    piles = range(filled[0], filled[-1] + 1)
                    runs += [
                        Run(len(runs) + n, feed, epoch, *g, piles) for n, g in enumerate(groups)
                    ]
        return runs

    def sort_run(self, run: Run) -> int:
        """Write its temporary file, unless a stopped job left it. Gives the documents read."""
        piles = self._own_piles(run)
        if not piles or self._slice(run, piles[-1]):
            return len(run.documents)
        header, slices, start = [], [], _SLICE.size * len(piles)
        for drawn in self._from_source(run, piles):
            buffers = [each.view(np.uint8).data for each in (drawn.table, *drawn.columns)]
            size, checksum = sum(map(len, buffers)), xxhash.xxh3_64(seed=self.salt)
            for buffer in buffers:
                checksum.update(buffer)
            header.append(_SLICE.pack(start, size, len(drawn.table), checksum.intdigest()))
            slices += buffers
            start += size
        write_whole(self._path(run), [*header, *slices])
        return len(run.documents)

    def documents(self, pile: int) -> Iterator[Part]:
        """The pile in its final order, as parts that lie in memory."""
        runs = [run for run in self.runs if pile in run.piles]
        if not runs:
            return
        table, columns = _joined([self._of_pile(run, pile) for run in runs])
        order = self.mixture.order_within(pile, *(table[name] for name in _ORDERED_BY))
        starts, table = offsets_from(table["length"])[order], table[order]
        offsets = offsets_from(table["length"])
        edges = offsets.searchsorted(np.arange(0, offsets[-1], _TOKENS_AT_ONCE))
        parts = [part for feed in self.mixture.feeds for part in feed.parts.values()]
        like = max((part.split for part in parts), key=lambda split: split.layout.is_table)
        for first, stop in pairwise(np.union1d(edges, [0, len(table)]).tolist()):
            lengths = table["length"][first:stop]
            arrays = [gathered(each, starts[first:stop], lengths) for each in columns]
            split = in_memory(like, lengths, *arrays)
            split.records = MemoryIndex(table["record"][first:stop])
            yield Part(split, None)

    def _of_pile(self, run: Run, pile: int) -> _Drawn:
        return self._slice(run, pile) or next(self._from_source(run, range(pile, pile + 1)))

    def _from_source(self, run: Run, piles: range) -> Iterator[_Drawn]:
        feed = self.mixture.feeds[run.feed]
        part, documents = feed.parts[run.part], np.arange(run.documents.start, run.documents.stop)
        stored = self.read(part, run.documents)
        table = np.empty(len(documents), _COLUMNS)
        table["feed"], table["epoch"] = run.feed, run.epoch
        table["key"] = keys_of(part.in_source(documents), feed.seed, run.part, run.epoch)
        table["length"], table["record"] = np.diff(stored.offsets), part.records(documents)
        order = np.argsort(table["key"])
        edges = table["key"][order].searchsorted(self.mixture.keys_at_edges(run.feed, run.epoch))
        for pile in piles:
            own = order[edges[pile] : edges[pile + 1]]
            starts, lengths = stored.offsets[own], table["length"][own]
            yield _Drawn(table[own], [gathered(each, starts, lengths) for each in stored.columns])
        unmap_files()

    def _slice(self, run: Run, pile: int) -> _Drawn | None:
        piles = self._own_piles(run)
        if self.folder is None or pile not in piles:
            return None
        place, path = _SLICE.size * piles.index(pile), self._path(run)
        with suppress(FileNotFoundError, struct.error, OverflowError):
            start, size, count, checksum = _SLICE.unpack(read_range(path, place, _SLICE.size))
            data = read_range(path, start, size)
            if xxhash.xxh3_64_intdigest(data, self.salt) == checksum:
                table = np.frombuffer(data, _COLUMNS, count)
                tokens = int(table["length"].sum())
                columns: list[NDArray[Any]] = []
                for dtype in self.dtypes:
                    start = table.nbytes + sum(each.nbytes for each in columns)
                    columns.append(np.frombuffer(data, dtype, tokens, start))
                return _Drawn(table, columns)
        return None

    def _own_piles(self, run: Run) -> range:
        return range(max(run.piles.start, self.own.start), min(run.piles.stop, self.own.stop))

    def _path(self, run: Run) -> AnyPath:
        assert self.folder
        if isinstance(self.folder, Path):
            self.folder.mkdir(exist_ok=True)
        return self.folder / f"{self.own.start}-{self.own.stop}-{run.number}"


def _joined(slices: list[_Drawn]) -> _Drawn:
    columns = zip(*(each.columns for each in slices), strict=True)
    table = np.concatenate([each.table for each in slices], dtype=_COLUMNS)
    return _Drawn(table, list(map(np.concatenate, columns)))
