"""Any dataset as a stream of records, made comparable with the other side."""

from bisect import bisect_right
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
from numpy.typing import DTypeLike

from tokenproof.core.files import StrPath, system_errors
from tokenproof.core.report import Finding
from tokenproof.datasets.chat import ChatFolder
from tokenproof.datasets.delimiters import with_documents
from tokenproof.datasets.opening import open_dataset
from tokenproof.datasets.reading import Reading
from tokenproof.datasets.tables import Tables
from tokenproof.layouts.stored import SLICE_ITEMS, StoredTokens
from tokenproof.recipes.bert.features import BY_PREDICTION, BY_TOKEN, is_bert, padded
from tokenproof.storage.paths import AnyPath, as_path
from tokenproof.tables.columns import UNNAMED, Column, Records, column_of_rows


@dataclass
class Side:
    """`read` starts a new pass, and gives each batch with the file that it is from."""

    name: str
    format: str
    read: Callable[[], Iterator[tuple[AnyPath, Records]]]
    lacks_padding: bool = False
    tokens: StoredTokens | None = None
    delimiter_first: bool = False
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


def open_splits(name: StrPath, dtype: DTypeLike | None, eot: int | None) -> dict[str, Side]:
    """One side for each split. Only token and chat data have more than one split."""
    path = as_path(name)
    with system_errors(path):
        if isinstance(dataset := open_dataset(path, dtype), Tables):
            first = dataset.files[0]
            return {"train": Side(str(path), first.format, dataset.batches, first.lacks_padding())}
        if isinstance(dataset, ChatFolder):
            layout, splits = dataset.settings.layout, dataset.contents.splits
            return {s: Side(str(path), layout, partial(_chat_rows, dataset, s)) for s in splits}
        reading, sides = Reading.of(None, eot), {}
        for split in dataset.splits:
            stored = dataset.open(split)
            if stored.ends is not None:
                stored.ends.check()
            delimiter = None if stored.ends is not None else reading.delimiter(stored)
            is_first = delimiter.comes_first if delimiter else stored.layout == "llmc"
            stored = with_documents(stored, delimiter)
            read = partial(_documents, stored, rotate=False)
            sides[split] = Side(str(path), stored.layout, read, False, stored, is_first)
        return sides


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
        if (first := next(fixed.batches(), None)) and is_bert(first):
            widths = {name: len(first.column(name).of(0)) for name in (*BY_TOKEN, *BY_PREDICTION)}
            source = ragged.read
            ragged.read = lambda: ((path, padded(records, widths)) for path, records in source())
            return a, b, [_note("The samples of variable length were padded with zeros.")]
    return a, b, []


def _is_flat(side: Side) -> bool:
    if side.tokens is not None:
        return side.tokens.ends is None
    first = next(side.batches(), None) if side.format == "npy" else None
    return first is not None and all(len(c.values) == first.count for c in first.columns.values())


def _note(message: str) -> Finding:
    return Finding("forms-matched", "note", message)


def _chat_rows(folder: ChatFolder, split: str) -> Iterator[tuple[AnyPath, Records]]:
    file = folder.path / f"{split}.{folder.settings.layout}"
    return ((file, records) for records in folder.records(split))


def _ids(stored: StoredTokens) -> Iterator[tuple[AnyPath, Records]]:
    for start, ids in stored.slices():
        yield stored.file_at(start), Records(len(ids), {UNNAMED: column_of_rows(ids)})


def _documents(stored: StoredTokens, rotate: bool) -> Iterator[tuple[AnyPath, Records]]:
    for _, bounds in stored.bound_slices():
        while len(bounds) > 1:
            count = max(1, int(np.searchsorted(bounds, bounds[0] + SLICE_ITEMS, "right")) - 1)
            offsets, ids = (
                bounds[: count + 1] - bounds[0],
                stored.read(*bounds[[0, count]].tolist()),
            )
            if rotate:
                filled = np.diff(offsets) > 0
                firsts, ids = ids[offsets[:-1][filled]], np.roll(ids, -1)
                ids[offsets[1:][filled] - 1] = firsts
            yield stored.file_at(int(bounds[0])), Records(count, {UNNAMED: Column(ids, offsets)})
            bounds = bounds[count:]
