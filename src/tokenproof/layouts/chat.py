"""The files of chat data, in the layouts `bin` and `parquet`. See docs/formats.md."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from tokenproof.core.files import Bytes
from tokenproof.layouts.bare import open_bare
from tokenproof.layouts.chat_rows import Rows
from tokenproof.layouts.stored import FileArray, Positions, StoredTokens, damaged
from tokenproof.storage.paths import AnyPath

_POSITION = np.dtype("<i8")


class Sink(Protocol):
    def write(self, data: Bytes, /) -> object: ...


class ChatWriter(Protocol):
    def write(self, rows: Rows) -> None: ...

    def close(self) -> None: ...


def file_names(layout: str, split: str, is_packed: bool) -> list[str]:
    suffixes = ["parquet"] if layout == "parquet" else ["bin", "bin.index", "bin.mask"]
    suffixes += ["bin.rows"] if layout == "bin" and is_packed else []
    return [f"{split}.{suffix}" for suffix in (*suffixes, "sources")]


def writer_for(
    layout: str, split: str, is_packed: bool, dtype: np.dtype[Any], sink_for: Callable[[str], Sink]
) -> ChatWriter:
    names = file_names(layout, split, is_packed)
    sinks = {name.rpartition(".")[2]: sink_for(name) for name in names}
    return _ParquetWriter(sinks, is_packed) if layout == "parquet" else _BinWriter(sinks, dtype)


class _BinWriter:
    def __init__(self, sinks: dict[str, Sink], dtype: np.dtype[Any]) -> None:
        self._sinks, self._dtype = sinks, dtype
        self._tokens = self._sequences = 0

    def write(self, rows: Rows) -> None:
        arrays: dict[str, NDArray[Any]] = {
            "bin": rows.ids.astype(self._dtype, copy=False),
            "index": (self._tokens + rows.offsets[1:]).astype(_POSITION),
            "mask": rows.mask,
            "rows": (self._sequences + rows.row_offsets[1:]).astype(_POSITION),
            "sources": rows.sources.astype(_POSITION),
        }
        for name, sink in self._sinks.items():
            sink.write(np.ascontiguousarray(arrays[name]).view(np.uint8).data)
        self._tokens += len(rows.ids)
        self._sequences += len(rows.sources)

    def close(self) -> None:
        pass


class _ParquetWriter:
    """Each `write` is one row group."""

    def __init__(self, sinks: dict[str, Sink], is_packed: bool) -> None:
        from pyarrow import parquet

        self._sources, self._is_packed = sinks["sources"], is_packed
        none = np.zeros(0, np.int64)
        schema = self._table(Rows.unpacked(none, none > 0, np.zeros(1, np.int64), none)).schema
        self._writer = parquet.ParquetWriter(
            _ArrowSink(sinks["parquet"]),
            schema,
            compression="zstd",
            use_dictionary=False,
            write_statistics=False,
            write_page_checksum=True,
        )

    def write(self, rows: Rows) -> None:
        self._writer.write_table(self._table(rows))
        self._sources.write(rows.sources.astype(_POSITION).tobytes())

    def close(self) -> None:
        self._writer.close()

    def _table(self, rows: Rows) -> Any:
        import pyarrow

        def as_arrow(values: NDArray[Any]) -> Any:  # `pyarrow.array` would import pandas.
            kind = pyarrow.from_numpy_dtype(values.dtype)
            return pyarrow.Array.from_buffers(kind, len(values), [None, pyarrow.py_buffer(values)])

        columns = rows.columns(self._is_packed)
        lists = [
            pyarrow.ListArray.from_arrays(as_arrow(offsets.astype(np.int32)), as_arrow(values))
            for values, offsets in columns.values()
        ]
        return pyarrow.Table.from_arrays(lists, list(columns))


class _ArrowSink:
    closed = False

    def __init__(self, sink: Sink) -> None:
        self.write = sink.write


@dataclass
class StoredChats:
    """One split in the layout `bin`. The documents of `tokens` are its sequences."""

    tokens: StoredTokens
    mask: FileArray
    sources: FileArray
    # Where each row ends, in sequences. Without it, each sequence is a row.
    row_ends: FileArray | None
    # What keeps the files in being, if they are temporary. It stays in this process.
    keeper: object = field(default=None, repr=False)

    @classmethod
    def open(
        cls, folder: AnyPath, split: str, is_packed: bool, dtype: np.dtype[Any]
    ) -> "StoredChats":
        stored = cls(
            open_bare(folder / f"{split}.bin", dtype),
            FileArray.of(folder / f"{split}.bin.mask", np.dtype("u1")),
            FileArray.of(folder / f"{split}.sources", _POSITION),
            FileArray.of(folder / f"{split}.bin.rows", _POSITION) if is_packed else None,
        )
        stored.mask.require_length(len(stored.tokens), f"{split}.bin")
        stored.sources.require_length(len(stored.tokens.ends or ()), f"{split}.bin.index")
        return stored

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "keeper": None}

    @property
    def row_count(self) -> int:
        return (self.row_ends or self.sources).length

    def row_bounds(self, first: int, stop: int) -> Positions:
        """The first sequence of row `first`, then the end of each row up to `stop`."""
        stop = min(stop, self.row_count)
        if self.row_ends is None:
            return np.arange(first, stop + 1)
        edges: Positions = self.row_ends.values[np.arange(max(0, first - 1), stop)]
        edges = edges if first else np.concatenate([[0], edges])
        self._require_rising(edges, self.sources.length, self.row_ends.path)
        return edges

    def rows(self, first: int, stop: int) -> Rows:
        edges = self.row_bounds(first, stop)
        sequences = self.sequences(int(edges[0]), int(edges[-1]), exact=True)
        return sequences._replace(row_offsets=edges - edges[0])

    def sequences(self, first: int, stop: int, exact: bool = False) -> Rows:
        edges = self.tokens.bounds(first, stop)
        self._require_rising(edges, len(self.tokens), self.tokens.file_at(0))
        start, end = int(edges[0]), int(edges[-1])
        ids, mask = self.tokens.read(start, end, exact), self.mask.read(start, end, exact) != 0
        sources = self.sources.values[np.arange(first, first + len(edges) - 1)]
        return Rows.unpacked(ids, mask, edges - start, sources)

    @staticmethod
    def _require_rising(edges: Positions, most: int, path: AnyPath) -> None:
        if edges[0] < 0 or edges[-1] > most or (np.diff(edges) <= 0).any():
            raise damaged(path, "index-mismatch", "The index of sequences or rows is damaged.")
