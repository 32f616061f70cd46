"""Parquet and Arrow. Only wanted columns are converted, and pyarrow is imported on first use."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice, zip_longest
from typing import IO, Any

import msgspec

from tokenproof.base.files import raise_if_out_of_memory
from tokenproof.base.hints import Hint
from tokenproof.inputs import ambiguities, whole
from tokenproof.inputs.batch import (
    BadRecord,
    Block,
    ParsedBlock,
    Unreadable,
    checked_text,
    damaged,
    decoded,
    record_too_large,
)
from tokenproof.inputs.fields import first_path, id_of
from tokenproof.inputs.options import MAX_RECORD_BYTES, ReadOptions

_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"
_READ_BUFFER_BYTES = 1 << 20
_MOST_ROWS_AT_ONCE = 8192
_CELLS_AT_ONCE, _RECORDS_AT_ONCE = 1024, 64
# Larger columns are not read as dictionaries: pyarrow copies the dictionary into each batch.
_MOST_PACKED_BYTES = 16_000_000
_PAGE_HEADER_BYTES = 100_000
_TOO_LARGE = object()
_FIELD_HINT = Hint("Choose the text column with {--text-field}.")


@dataclass
class Cells:
    """The values of a text column, still as bytes."""

    values: list[bytes | None]
    size: int
    ids: list[str | None]
    fragment = None

    def content(self) -> bytes:
        return msgspec.msgpack.encode((self.values, self.ids))

    def parse(self, options: ReadOptions) -> ParsedBlock:
        batch = ParsedBlock()
        batch.tally.form = "table"
        for value, record_id in zip_longest(self.values, self.ids):
            try:
                batch.add(checked_text(None) if value is None else decoded(value))
            except BadRecord as bad:
                batch.reject(bad, None, value, options)
            if record_id is not None:
                batch.name_last(str, record_id)
        return batch


def open_parquet(file: IO[bytes], **options: Any) -> Any:
    from pyarrow import parquet

    return parquet.ParquetFile(
        file,
        buffer_size=_READ_BUFFER_BYTES,
        pre_buffer=False,
        page_checksum_verification=True,
        **options,
    )


def open_arrow(file: IO[bytes], is_stream: bool) -> tuple[Any, Iterator[Any]]:
    """The schema and the record batches."""
    from pyarrow import ipc

    if is_stream:
        stream = ipc.open_stream(file)
        return stream.schema, iter(stream)
    reader = ipc.open_file(file)
    return reader.schema, map(reader.get_batch, range(reader.num_record_batches))


def row_group_sizes(file: IO[bytes]) -> list[int]:
    """The uncompressed size of each row group of a Parquet file."""
    from pyarrow import parquet

    with damage_as_unreadable("Parquet"):
        metadata = parquet.read_metadata(file)
        return [metadata.row_group(n).total_byte_size for n in range(metadata.num_row_groups)]


def parquet_blocks(
    file: IO[bytes], row_groups: range | None, options: ReadOptions, block_bytes: int
) -> Iterator[Block]:
    with damage_as_unreadable("Parquet"):
        reader = open_parquet(file)
        path = _text_path(reader.schema_arrow, options)
        name, metadata, schema = ".".join(path), reader.metadata, reader.schema_arrow
        text_columns = list(dict.fromkeys([name, *_id_columns(schema, options)]))
        columns = _record_columns(schema, options) or text_columns
        leaves = [reader.schema.column(n).path for n in range(metadata.num_columns)]
        # Keep the column dictionary-encoded: a small file may repeat one long text in every row.
        packed = open_parquet(
            file, metadata=metadata, read_dictionary=[name] if name in leaves else None
        )
        if row_groups is None:
            row_groups = range(metadata.num_row_groups)
        for number in row_groups:
            group, stored = metadata.row_group(number), 0
            if name in leaves:
                stored = group.column(leaves.index(name)).total_uncompressed_size
            most_stored = group.num_rows * (MAX_RECORD_BYTES + _PAGE_HEADER_BYTES)
            if group.num_rows > 0 and stored > most_stored:
                raise record_too_large(None, 0 if group.num_rows == 1 else None)
            rows = group.num_rows * block_bytes // max(1, group.total_byte_size)
            rows_read = 0
            for batch in (packed if stored <= _MOST_PACKED_BYTES else reader).iter_batches(
                batch_size=max(1, min(rows, _MOST_ROWS_AT_ONCE)),
                row_groups=[number],
                columns=columns,
                use_threads=False,
            ):
                rows_read += batch.num_rows
                yield from _cells(batch, path, options, block_bytes)
            if rows_read != group.num_rows:
                raise ValueError(f"row group {number} has {rows_read} of its {group.num_rows} rows")


def arrow_blocks(
    file: IO[bytes], is_stream: bool, options: ReadOptions, block_bytes: int
) -> Iterator[Block]:
    with damage_as_unreadable("Arrow"):
        schema, batches = open_arrow(file, is_stream)
        path = _text_path(schema, options)
        for batch in batches:
            yield from _cells(batch, path, options, block_bytes)
        if is_stream:
            yield from _check_stream_end(file)


def _check_stream_end(file: IO[bytes]) -> Iterator[ParsedBlock]:
    """pyarrow stops quietly both at a cut between batches and before a second stream."""
    file.seek(-len(_END_OF_STREAM), 1)
    tail = file.read(len(_END_OF_STREAM) + 1)
    if len(tail) > len(_END_OF_STREAM):
        raise ValueError("more data follows the end of the stream")
    if tail != _END_OF_STREAM:
        batch = ParsedBlock()
        cause = "The Arrow stream has no end marker, so it may have been cut between batches."
        hint = Hint(
            "Copy the file again. If it is whole, or its start will do, pass {--allow-cut}."
        )
        batch.tally.findings.append(ambiguities.doubt(ambiguities.STREAM_CUT, cause, hint))
        yield batch


@contextmanager
def damage_as_unreadable(format_name: str) -> Iterator[None]:
    import pyarrow

    try:
        yield
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        raise_if_out_of_memory(error)
        cause = f"The {format_name} file is cut or corrupt ({str(error).strip().rstrip('.')})."
        raise damaged(cause) from None


def _text_path(schema: Any, options: ReadOptions) -> list[str]:
    if options.takes_any_fields:
        return list(schema.names[:1])
    try:
        return first_path(_as_mapping(schema), options.wanted_fields)
    except BadRecord as bad:
        hint = (
            whole.COLUMNS_HINT if options.record_fields and not options.text_field else _FIELD_HINT
        )
        raise Unreadable(bad.code, bad.cause, hint, None) from None


def _record_columns(schema: Any, options: ReadOptions) -> list[str]:
    """The columns to read for whole records. Empty if only the text is read."""
    if options.takes_records:
        return list(schema.names)
    if not options.reads_records:
        return []
    fields = [*options.wanted_fields, *(each.field for each in options.conditions)]
    wanted = {name.casefold() for field in fields for name in (field, field.partition(".")[0])}
    wanted.update(options.id_fields)
    return [name for name in schema.names if name.strip().casefold() in wanted]


def _id_columns(schema: Any, options: ReadOptions) -> list[str]:
    return [name for name in options.id_fields if schema.names.count(name) == 1]


def _as_mapping(fields: Any) -> Mapping[str, object]:
    from pyarrow import types

    return {f.name: _as_mapping(f.type) if types.is_struct(f.type) else None for f in fields}


def _cells(batch: Any, path: list[str], options: ReadOptions, block_bytes: int) -> Iterator[Block]:
    if options.reads_records:
        yield from _records(batch, options, block_bytes)
        return
    if batch.schema.names.count(path[0]) > 1:
        raise Unreadable("missing-field", f"Two columns are named {path[0]!r}.", _FIELD_HINT, None)
    column = batch.column(path[0])
    for name in path[1:]:
        column = column.flatten()[column.type.get_field_index(name)]
    names = _id_columns(batch.schema, options)
    id_rows = batch.select(names).to_pylist() if names else []
    ids = (id_of(row, names) for row in id_rows)
    values: list[bytes | None] = []
    size = 0
    for value in _values(column, ".".join(path)):
        if value is _TOO_LARGE:
            yield Cells(values, size, list(islice(ids, len(values))))
            raise record_too_large(None, 0)
        values.append(value)
        size += len(value or b"") + 1
        if size >= block_bytes:
            yield Cells(values, size, list(islice(ids, len(values))))
            values, size = [], 0
    if values:
        yield Cells(values, size, list(islice(ids, len(values))))


def _records(rows: Any, options: ReadOptions, block_bytes: int) -> Iterator[ParsedBlock]:
    rows = rows.select(_record_columns(rows.schema, options))
    rows.validate(full=True)
    batch = ParsedBlock()
    with_json = list(filter(whole.holds_json, rows.schema))
    for number in range(0, rows.num_rows, _RECORDS_AT_ONCE):
        for row in rows.slice(number, _RECORDS_AT_ONCE).to_pylist():
            batch.tally.form = "table"
            try:
                batch.add(whole.of_value(whole.table_row(row, with_json), options))
            except BadRecord as bad:
                batch.reject(bad, None, row, options)
            if options.id_fields:
                batch.name_last(id_of, row, options.id_fields)
            if batch.size >= block_bytes:
                yield batch
                batch = ParsedBlock()
    yield batch


def _values(column: Any, name: str) -> Iterator[Any]:
    """Each cell as bytes, None or `_TOO_LARGE`. Only a few are copied out at a time."""
    import pyarrow

    is_packed = pyarrow.types.is_dictionary(column.type)
    cells = _as_binary(column.dictionary if is_packed else column, name)
    cells.validate(full=True)  # Corrupt offsets would otherwise be followed out of bounds.
    may_be_too_large = cells.nbytes > MAX_RECORD_BYTES
    for start in range(0, len(column), _CELLS_AT_ONCE):
        if not (is_packed or may_be_too_large):
            yield from cells.slice(start, _CELLS_AT_ONCE).to_pylist()
            continue
        places = range(start, min(start + _CELLS_AT_ONCE, len(column)))
        if is_packed:
            places = column.indices.slice(start, len(places)).to_pylist()
        for place in places:
            if place is not None and not 0 <= place < len(cells):
                raise ValueError("a row points outside its dictionary")
            if place is None or (cell := cells[place].as_buffer()) is None:
                yield None
            else:
                yield _TOO_LARGE if cell.size > MAX_RECORD_BYTES else cell.to_pybytes()


def _as_binary(column: Any, name: str) -> Any:
    """View a column as bytes, so that bad UTF-8 fails only its row and not the batch."""
    import pyarrow

    kind = str(column.type)
    if kind in ("string", "binary"):
        return column.view(pyarrow.binary())
    if kind in ("large_string", "large_binary"):
        return column.view(pyarrow.large_binary())
    if kind in ("string_view", "binary_view", "null"):
        return column.cast(pyarrow.large_binary())
    raise Unreadable(
        "text-not-string", f"The column {name!r} holds {kind}, not strings.", _FIELD_HINT, None
    )
