"""Tables with a column `input_ids`, as trainers take them: Parquet, Arrow, JSON Lines and others.

A table allows no quick access to a row, so it is unpacked into a temporary folder. Padding, which
`attention_mask` shows, is left out.
"""

import re
import tempfile
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenproof.core.arrays import offsets_from
from tokenproof.core.files import system_errors
from tokenproof.core.findings import Finding, Where
from tokenproof.core.wording import quoted
from tokenproof.dataset.layouts.bare import Bare
from tokenproof.dataset.layouts.layout import Layout, RowWriter, Sink
from tokenproof.dataset.rows import IGNORED, Rows
from tokenproof.dataset.sources import History, OriginEntry, sources_name
from tokenproof.dataset.split import Split
from tokenproof.dataset.stored import StoredIndex, StoredTokens, damaged
from tokenproof.storage.paths import AnyPath
from tokenproof.tables.columns import Records
from tokenproof.tables.files import read_table

# The usual names of a column that says for every id whether it is trained.
_MASK_NAME = re.compile(
    r"(?:(?:loss|labels?|assistant(?:_tokens)?|completion|response|answer|output|target|train|action)_)?"
    r"masks?|loss_weights?"
)
_OTHER_MASKS = ("attention_mask", "special_tokens_mask", "input_mask")


class Columns(Layout):
    """`name` is the format of the table. Only Parquet is written."""

    is_table = True
    suffixes = (".parquet",)
    file_pattern = r"{stem}\.parquet"

    def __init__(self, name: str) -> None:
        self.name = name
        self.writes_rows = name == "parquet"

    def recognises(self, path: AnyPath, head: bytes) -> bool:
        return False  # `tables.files` tells the formats apart.

    def read_listed(self, paths: list[AnyPath], dtype: np.dtype[Any]) -> Split:
        scratch = tempfile.TemporaryDirectory(prefix="tokenproof-")
        files = [Path(scratch.name, name) for name in Bare().row_files("rows", is_packed=True)]
        fields: set[str] | None = None
        is_masked: bool | None = None
        label_fault = None
        rows_in: dict[AnyPath, int] = {}
        tokens_in: dict[AnyPath, int] = {}
        with system_errors(scratch.name), ExitStack() as stack:
            sinks = {file.suffix[1:]: stack.enter_context(file.open("wb")) for file in files}
            writer = Bare().row_writer(dict(sinks), dtype, is_packed=True)
            for path in paths:
                earlier_rows = sum(rows_in.values())
                rows_in[path] = tokens_in[path] = 0
                for records in read_table(path, self.name):
                    rows = rows_of_table(path, records, rows_in[path])
                    _require_fitting_ids(path, rows, dtype)
                    label_fault = label_fault or _label_fault(path, records, rows)
                    rows = _without_padding(rows, records)
                    writer.write(rows._replace(sources=rows.sources + earlier_rows))
                    fields = set(records.columns) if fields is None else fields
                    is_masked = _require_same_kind(path, records, rows_in[path], is_masked)
                    rows_in[path] += records.count
                    tokens_in[path] += len(rows.ids)
        unpacked = Bare().read_listed(list(files), dtype)
        origins = [OriginEntry.of_files("train", rows_in)]
        return Split(
            self,
            _as_tables(unpacked.ids, tokens_in),
            mask=unpacked.mask if is_masked else None,
            row_ends=unpacked.row_ends if is_masked and "seq_lengths" in (fields or ()) else None,
            label_fault=label_fault,
            scratch=scratch,
            history=History(paths[0].parent, origins, StoredIndex.of(files[-1])),
        )

    def row_files(self, split: str, is_packed: bool) -> list[str]:
        return [f"{split}.parquet", sources_name(split)]

    def row_writer(
        self, sinks: dict[str, Sink], dtype: np.dtype[Any], is_packed: bool
    ) -> RowWriter:
        return _ParquetWriter(sinks, is_packed)


def has_ids(records: Records) -> bool:
    ids = records.columns.get("input_ids")
    return ids is not None and ids.values.dtype.kind in "iu"


def mask_fields(records: Records) -> list[str]:
    """A classifier's table has `labels` too, but only one for each row."""
    names = (name for name in records.columns if name == "labels" or _MASK_NAME.fullmatch(name))
    return [name for name in names if _is_per_id(records, name)]


def _is_per_id(records: Records, name: str) -> bool:
    column = records.columns[name]
    is_alike = np.diff(column.offsets) == np.diff(records.column("input_ids").offsets)
    return column.values.dtype.kind in "biuf" and bool(is_alike.mean() > 0.5)


def rows_of_table(path: AnyPath, records: Records, first: int) -> Rows:
    """`first` is the number of the first record in its file. A sequence's source is its record."""
    ids = records.column("input_ids")
    masks = mask_fields(records)
    others = ["attention_mask"] if "attention_mask" in records.columns else []
    for name in ("input_ids", *masks, *others):
        _require_one_for_each_id(path, records, name, first)
    if "labels" in masks:  # As in TRL, labels win over the masks.
        mask = records.column("labels").values != IGNORED
    else:  # Where there are two masks, both must allow a token.
        mask = np.full(len(ids.values), bool(masks))
        for name in masks:
            mask &= records.column(name).values != 0
    sources = first + np.arange(records.count)
    if (packed := records.columns.get("seq_lengths")) is None:
        return Rows.unpacked(ids.values, mask, ids.offsets, sources)

    is_whole = packed.values.dtype.kind in "iu" and (packed.values > 0).all()
    offsets = offsets_from(packed.values if is_whole else np.zeros(len(packed.values)))
    is_uneven = np.diff(offsets[packed.offsets]) != np.diff(ids.offsets)
    if is_uneven.any():
        cause = "seq_lengths do not add up to the length of the row."
        raise damaged(path, "bad-shape", cause, record=first + int(is_uneven.argmax()))
    return Rows(ids.values, mask, offsets, packed.offsets, sources.repeat(np.diff(packed.offsets)))


def _require_one_for_each_id(path: AnyPath, records: Records, name: str, first: int) -> None:
    column = records.column(name)
    is_uneven = np.diff(column.offsets) != np.diff(records.column("input_ids").offsets)
    is_whole = not len(column.values) or column.values.dtype.kind in "biu"
    if name not in ("input_ids", "labels") and column.values.dtype.kind == "f":
        is_whole = bool(np.isin(column.values, (0, 1)).all())
    if is_uneven.any() or not is_whole:
        cause = f"{name} must hold one whole number for each id."
        raise damaged(path, "bad-shape", cause, record=first + int(is_uneven.argmax()))
    if name == "input_ids" and column.forms is not None and any(column.forms):
        cause = "input_ids must be a flat list in every record."
        raise damaged(
            path, "bad-shape", cause, record=first + int(column.forms.astype(bool).argmax())
        )


def _require_same_kind(
    path: AnyPath, records: Records, first: int, was_masked: bool | None
) -> bool:
    """Returns whether these records have a mask."""
    is_masked = bool(mask_fields(records))
    if was_masked not in (None, is_masked):
        cause = "Some records have labels or a mask for their ids, and others do not."
        raise damaged(path, "bad-shape", cause, record=first)
    return is_masked


def _require_fitting_ids(path: AnyPath, rows: Rows, dtype: np.dtype[Any]) -> None:
    is_outside = (rows.ids < 0) | (rows.ids > np.iinfo(dtype).max)
    if is_outside.any():
        place = int(is_outside.argmax())
        cause = f"This record holds the id {rows.ids[place]}, which is in no vocabulary."
        raise damaged(path, "id-out-of-range", cause, record=_record_at(rows, place))


def _label_fault(path: AnyPath, records: Records, rows: Rows) -> Finding | None:
    masks = mask_fields(records)
    for name in () if masks else records.columns:
        if "mask" in name and name not in _OTHER_MASKS and _is_per_id(records, name):
            message = f"It is not clear whether {quoted(name)} says which ids are trained."
            hint = "If it does, call it loss_mask. If not, drop that column."
            return Finding("labels-differ", "fault", message, Where(str(path)), hint=hint)
    if "labels" not in masks:
        return None
    is_other = rows.mask & (records.column("labels").values != rows.ids)
    if not is_other.any():
        return None
    message = "These labels are not the ids themselves, so a mask cannot stand for them."
    where = Where(str(path), record=_record_at(rows, int(is_other.argmax())))
    return Finding("labels-differ", "fault", message, where, hint="Store the ids as labels.")


def _record_at(rows: Rows, place: int) -> int:
    return int(rows.sources[np.searchsorted(rows.offsets, place, "right") - 1])


def _without_padding(rows: Rows, records: Records) -> Rows:
    attended = records.columns.get("attention_mask")
    if attended is None or attended.values.all():
        return rows
    is_real = attended.values != 0
    offsets = offsets_from(is_real)[rows.offsets]
    return rows._replace(ids=rows.ids[is_real], mask=rows.mask[is_real], offsets=offsets)


def _as_tables(unpacked: StoredTokens, tokens_in: dict[AnyPath, int]) -> StoredTokens:
    """The same ids, with each stretch named after the table that it came from."""
    [whole] = unpacked.files
    files, offset = [], 0
    for path, tokens in tokens_in.items():
        files.append(replace(whole, offset=offset, length=tokens, unpacked_from=path.absolute()))
        offset += tokens * whole.dtype.itemsize
    return StoredTokens(files, unpacked.ends)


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
