"""Tables with a column `input_ids`, as trainers take them: Parquet, Arrow and JSON Lines."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenproof.base.storage.paths import AnyPath
from tokenproof.dataset.layouts.layout import Layout, RowWriter, Sink
from tokenproof.dataset.rows import Rows
from tokenproof.dataset.sources import sources_name
from tokenproof.dataset.split import Split
from tokenproof.dataset.tables.files import read_table
from tokenproof.dataset.unpacking import CONVERSATION_FIELDS, unpack


class Columns(Layout):
    """`name` is the format of the table. Only Parquet is written."""

    is_table = True
    suffixes = (".parquet",)
    file_pattern = r"{stem}\.parquet"

    def __init__(self, name: str) -> None:
        self.name = name
        self.writes_rows = name == "parquet"

    def recognises(self, path: AnyPath, head: bytes) -> bool:
        return False  # `dataset.tables.files` tells the formats apart.

    def read_listed(self, paths: list[AnyPath], dtype: np.dtype[Any]) -> Split:
        tables = {path: read_table(path, self.name, CONVERSATION_FIELDS) for path in paths}
        return unpack(self, tables, dtype)

    def row_files(self, split: str, is_packed: bool) -> list[str]:
        return [f"{split}.parquet", sources_name(split)]

    def row_writer(
        self, sinks: dict[str, Sink], dtype: np.dtype[Any], is_packed: bool
    ) -> RowWriter:
        return _ParquetWriter(sinks, is_packed)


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
        self._sources.write(rows.sources.astype("<i8").tobytes())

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
