"""For `diff`: any dataset as a stream of records, made comparable with the other side."""

from bisect import bisect_right
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from tokenproof.base.findings import Finding
from tokenproof.base.storage.paths import AnyPath
from tokenproof.dataset.dataset import Dataset
from tokenproof.dataset.kinds import DataKind, kind_named
from tokenproof.dataset.split import Split
from tokenproof.dataset.stored import SLICE_ITEMS, StoredTokens
from tokenproof.dataset.tables.columns import (
    RECORDS_AT_ONCE,
    UNNAMED,
    Column,
    Records,
    column_of_rows,
)
from tokenproof.dataset.tables.files import TableFile


@dataclass
class Side:
    """One side of a `diff`. `read` starts a new pass, and yields each batch with its file."""

    name: str
    format: str
    read: Callable[[], Iterator[tuple[AnyPath, Records]]]
    lacks_padding: bool = False
    # Set for token files, whose records have no named fields.
    tokens: StoredTokens | None = None
    delimiter_first: bool = False
    kind: DataKind = field(default_factory=DataKind)
    _starts: list[int] = field(default_factory=list)
    _files: list[AnyPath] = field(default_factory=list)

    def batches(self) -> Iterator[Records]:
        self._starts, self._files, done = [], [], 0
        for path, records in self.read():
            if self._files[-1:] != [path]:
                self._starts.append(done)
                self._files.append(path)
            done += records.count
            if records.count:
                yield records

    def file_of(self, record: int) -> tuple[str, int]:
        """The file that held a record of the last pass, and the record's number in it."""
        if not self._files or self.tokens:
            return str(self.tokens.file_at(0)) if self.tokens else self.name, record
        number = bisect_right(self._starts, record) - 1
        return str(self._files[number]), record - self._starts[number]


def sides_of(dataset: Dataset) -> dict[str, Side]:
    """One for each split. Tables are compared with all their fields."""
    if not dataset.tables:
        return {name: _side_of(split) for name, split in dataset.splits.items()}
    kind = kind_named(dataset.kind)
    return {
        name: Side(
            str(dataset.path),
            own[0].format,
            partial(_records, kind, own),
            kind.lacks_padding(own[0]),
            kind=kind,
        )
        for name, own in dataset.tables.items()
    }


def _side_of(split: Split) -> Side:
    if split.mask is not None:
        return Side(split.dataset, split.layout.name, partial(_rows, split))
    is_first = split.layout.delimiter_first
    if split.ids.ends is not None:
        split.ids.ends.check()
    elif split.delimiter:
        is_first = split.delimiter.comes_first
    stored = split.indexed if split.has_documents else split.ids
    read = partial(_documents, stored, rotate=False)
    return Side(split.dataset, split.layout.name, read, tokens=stored, delimiter_first=is_first)


def comparable(a: Side, b: Side) -> tuple[Side, Side, list[Finding]]:
    """Undo differences that come only from the formats, such as padding. A note names each."""
    if _is_flat(a) or _is_flat(b):
        if a.tokens is not None or b.tokens is not None:
            a, b = (replace(s, read=partial(_ids, s.tokens)) if s.tokens else s for s in (a, b))
            return a, b, [_note("One side has no documents, so each record is one id.")]
    elif a.delimiter_first != b.delimiter_first:
        a, b = (
            replace(s, read=partial(_documents, s.tokens, rotate=s.delimiter_first))
            if s.tokens
            else s
            for s in (a, b)
        )
        return a, b, [_note("A delimiter before each document was read as the one after it.")]
    if a.lacks_padding != b.lacks_padding:
        ragged, fixed = (a, b) if a.lacks_padding else (b, a)
        if type(fixed.kind) is type(ragged.kind) and (first := next(fixed.batches(), None)):
            source, pad = ragged.read, ragged.kind.padded_like
            ragged.read = lambda: ((path, pad(records, first)) for path, records in source())
            return a, b, [_note("The samples of variable length were padded with zeros.")]
    return a, b, []


def _is_flat(side: Side) -> bool:
    if side.tokens is not None:
        return side.tokens.ends is None
    first = next(side.batches(), None) if side.format == "npy" else None
    return first is not None and all(len(c.values) == first.count for c in first.columns.values())


def _note(message: str) -> Finding:
    return Finding("forms-matched", "note", message)


def _records(kind: DataKind, tables: list[TableFile]) -> Iterator[tuple[AnyPath, Records]]:
    return ((table.path, records) for table in tables for records in kind.read(table))


def _rows(split: Split) -> Iterator[tuple[AnyPath, Records]]:
    """The split's rows as records, with the columns of the Parquet layout."""
    for first in range(0, len(split.row_index), RECORDS_AT_ONCE):
        rows = split.rows(first, first + RECORDS_AT_ONCE)
        columns = rows.columns(is_packed=split.row_ends is not None)
        named = {name: Column(*pair) for name, pair in columns.items()}
        yield split.ids.file_at(0), Records(len(rows.row_offsets) - 1, named)


def _ids(stored: StoredTokens) -> Iterator[tuple[AnyPath, Records]]:
    for start, ids in stored.slices():
        yield stored.file_at(start), Records(len(ids), {UNNAMED: column_of_rows(ids)})


def _documents(stored: StoredTokens, rotate: bool) -> Iterator[tuple[AnyPath, Records]]:
    for _, bounds in stored.bound_slices():
        while len(bounds) > 1:
            count = max(1, int(np.searchsorted(bounds, bounds[0] + SLICE_ITEMS, "right")) - 1)
            offsets = bounds[: count + 1] - bounds[0]
            ids = stored.read(int(bounds[0]), int(bounds[count]))
            if rotate:
                filled = np.diff(offsets) > 0
                firsts, ids = ids[offsets[:-1][filled]], np.roll(ids, -1)
                ids[offsets[1:][filled] - 1] = firsts
            yield stored.file_at(int(bounds[0])), Records(count, {UNNAMED: Column(ids, offsets)})
            bounds = bounds[count:]
