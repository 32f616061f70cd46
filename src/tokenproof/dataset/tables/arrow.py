"""Reads Parquet and Arrow files, with all their columns."""

from collections.abc import Collection, Iterable, Iterator
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from tokenproof.base.arrays import offsets_from
from tokenproof.dataset.tables.columns import RECORDS_AT_ONCE, Column, Records, column_of
from tokenproof.inputs.columnar import damage_as_unreadable, open_arrow, open_parquet


def read(file: IO[bytes], kind: str, nested: Collection[str]) -> Iterator[Records]:
    with damage_as_unreadable("Parquet" if kind == "parquet" else "Arrow"):
        if kind == "parquet":
            batches = open_parquet(file).iter_batches(RECORDS_AT_ONCE, use_threads=False)
        else:
            _, batches = open_arrow(file, kind == "arrow-stream")
        for batch in batches:
            batch.validate(full=True)
            yield from records_of([batch], nested)


def records_of(batches: Iterable[Any], nested: Collection[str]) -> Iterator[Records]:
    """Convert Arrow record batches. The fields in `nested` are not flattened."""
    for batch in batches:
        for start in range(0, batch.num_rows, RECORDS_AT_ONCE):
            part = batch.slice(start, RECORDS_AT_ONCE)
            records = Records(part.num_rows, {})
            for name, array in zip(part.schema.names, part.columns, strict=True):
                if name in nested:
                    records.nested[name] = array.to_pylist()
                else:
                    records.columns.update(_columns(name, array))
            yield records


def numbers_of(array: Any) -> NDArray[Any]:
    """Like `to_numpy`, but without the half second that it spends importing pandas."""
    from pyarrow import types

    if array.null_count or not len(array):
        return np.asarray(array.to_numpy(zero_copy_only=False))
    kind, width = array.type, array.type.byte_width
    letter = "i" if types.is_signed_integer(kind) else "u"
    if types.is_floating(kind):
        letter = "f"
    return np.frombuffer(array.buffers()[1], f"{letter}{width}", len(array), array.offset * width)


def _columns(name: str, array: Any) -> Iterator[tuple[str, Column]]:
    import pyarrow
    from pyarrow import types

    if isinstance(array, pyarrow.ExtensionArray):
        array = array.storage
    kind = array.type
    if types.is_struct(kind):
        for field, inner in zip(kind, array.flatten(), strict=True):
            yield from _columns(f"{name}.{field.name}", inner)
        return
    is_list = types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind)
    leaves = array.flatten() if is_list else array
    is_number = types.is_integer(leaves.type) or types.is_floating(leaves.type)
    if not is_number or array.null_count or leaves.null_count:
        yield name, column_of(array.to_pylist())
        return
    lengths = numbers_of(array.value_lengths()) if is_list else np.ones(len(array), np.int64)
    yield name, Column(numbers_of(leaves), offsets_from(lengths))
