"""The `bin` layout: bare ids, as nanoGPT reads them, with the documents' ends in `.bin.index`.

Chat data also has a flag for each id in `.bin.mask` and, if packed, its rows' ends in `.bin.rows`.
"""

import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenproof.base.files import Bytes
from tokenproof.base.findings import Error, Where
from tokenproof.base.hints import Hint
from tokenproof.base.storage.paths import AnyPath, head_of
from tokenproof.dataset.layouts.layout import (
    Layout,
    RowWriter,
    Sink,
    Target,
    Widths,
    Writer,
    beside,
)
from tokenproof.dataset.rows import Rows
from tokenproof.dataset.sources import sources_name
from tokenproof.dataset.split import Split
from tokenproof.dataset.stored import FileArray, Positions, StoredIndex, StoredTokens, damaged
from tokenproof.dataset.width import evident_dtype

# OLMo's files of bare ids are named .npy, though they have no header.
_SUFFIXES_OF_IDS = (".bin", ".npy")
_LITDATA_NAME = re.compile(r"chunk-\d+-\d+(\.\w+)?\.bin")
_OTHER_FORMATS = re.compile(
    rb"PK\x03\x04|\x1f\x8b\x08[\0-\x1f]|\x28\xb5\x2f\xfd|PAR1\x15|ARROW1\0|\x89HDF|\x80[\x04\x05]\x95"
)


class Bare(Layout):
    """The fallback if no other layout recognises a file. It needs a known suffix or --dtype."""

    name = "bin"
    dtypes: tuple[str, ...] = ("uint8", "uint16", "uint32", "int32")
    writes_rows = True
    file_pattern = r"{stem}\.bin(\.index|\.mask|\.rows)?"

    def recognises(self, path: AnyPath, head: bytes) -> bool:
        return False

    def read_file(self, path: AnyPath, widths: Widths) -> Split:
        _require_bare_ids(path, widths)
        index, *others = self.files_beside(path)
        there = [each for each in (index, *others) if each.exists()]
        if there and index not in there:
            cause = f"{there[0].name} is here, and it cannot be read without this file."
            raise damaged(index, "file-missing", cause)
        return self.read_listed([path, *there], bare_dtype(path, widths))

    def files_beside(self, path: AnyPath) -> list[AnyPath]:
        return [beside(path, suffix) for suffix in (".index", ".mask", ".rows")]

    def read_listed(self, paths: list[AnyPath], dtype: np.dtype[Any]) -> Split:
        others = {path.suffix: path for path in paths[1:]}
        split = Split(self, indexed_ids(paths[0], dtype, others.get(".index")))
        if ".mask" in others:
            flags = FileArray.of(others[".mask"], np.dtype("u1"))
            flags.require_length(len(split.ids), paths[0].name)
            split.mask = StoredTokens([flags], None)
        if ".rows" in others:
            split.row_ends = StoredIndex.of(others[".rows"])
        return split

    def writer(self, target: Target) -> Writer:
        return BareWriter(target)

    def row_files(self, split: str, is_packed: bool) -> list[str]:
        names = [f"{split}.bin", f"{split}.bin.index", f"{split}.bin.mask"]
        if is_packed:
            names.append(f"{split}.bin.rows")
        return [*names, sources_name(split)]

    def row_writer(
        self, sinks: dict[str, Sink], dtype: np.dtype[Any], is_packed: bool
    ) -> RowWriter:
        return _RowWriter(sinks, dtype)


class BareWriter:
    def __init__(self, target: Target, suffix: str = ".bin") -> None:
        self._ids = target.stage(f"{target.stem}{suffix}")
        self._index = target.stage(f"{target.stem}{suffix}.index")

    def write(self, ids: Bytes, ends: Positions) -> None:
        self._ids.write(ids)
        self._index.write(ends.astype("<u8").tobytes())

    def finish(self) -> None:
        pass


class _RowWriter:
    def __init__(self, sinks: dict[str, Sink], dtype: np.dtype[Any]) -> None:
        self._sinks, self._dtype = sinks, dtype
        self._tokens = self._sequences = 0

    def write(self, rows: Rows) -> None:
        arrays: dict[str, NDArray[Any]] = {
            "bin": rows.ids.astype(self._dtype, copy=False),
            "index": (self._tokens + rows.offsets[1:]).astype("<i8"),
            "mask": rows.mask,
            "rows": (self._sequences + rows.row_offsets[1:]).astype("<i8"),
            "sources": rows.sources.astype("<i8"),
        }
        for name, sink in self._sinks.items():
            sink.write(np.ascontiguousarray(arrays[name]).view(np.uint8).data)
        self._tokens += len(rows.ids)
        self._sequences += len(rows.sources)

    def close(self) -> None:
        pass


def indexed_ids(path: AnyPath, dtype: np.dtype[Any], index: AnyPath | None) -> StoredTokens:
    ids = FileArray.of(path, dtype)
    if index is None:
        return StoredTokens([ids], None)
    ends = StoredIndex.of(index)
    ids.require_length(ends.array.last(), index.name)
    return StoredTokens([ids], ends)


def bare_dtype(path: AnyPath, widths: Widths) -> np.dtype[Any]:
    if widths.given is not None:
        return widths.given
    for dtype in (evident_dtype(path), widths.suggested):
        if dtype is not None:
            return dtype
    raise Error(
        "dtype-unknown",
        "Nothing records the width of these ids, and their bytes do not make it clear.",
        Where(str(path)),
        Hint("Pass {--dtype}: uint8, uint16 or uint32."),
    )


def _require_bare_ids(path: AnyPath, widths: Widths) -> None:
    head = head_of(path)
    if _LITDATA_NAME.fullmatch(path.name) and path.with_name("index.json").exists():
        cause = "This is a file of litdata's, in which a table of offsets comes before the ids."
        hint = "Read it with litdata, and save its ids as bare .bin files."
        raise Error("not-a-dataset", cause, Where(str(path)), hint)
    if not head:
        raise damaged(path, "file-cut", "The file is empty.")
    if widths.given is not None:
        return
    if _OTHER_FORMATS.match(head):
        cause = "This is an archive, a pickle or a table, not a file of token ids."
    elif path.suffix not in _SUFFIXES_OF_IDS:
        cause = "Neither its name nor its first bytes show that this is a file of token ids."
    else:
        return
    hint = Hint("If it is bare ids, pass {--dtype}.")
    raise Error("not-a-dataset", cause, Where(str(path)), hint)
