"""Records that a Python program hands over: dicts, or the rows of a `datasets` object."""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

from tokenproof.records import whole
from tokenproof.records.batch import BadRecord, Batch, checked_text
from tokenproof.records.fields import field_value, id_of
from tokenproof.records.options import ReadOptions


def blocks(records: Iterable[object], options: ReadOptions, block_bytes: int) -> Iterator[Batch]:
    batch = Batch()
    for record in records:
        try:
            if options.takes_records:
                batch.add(whole.of_value(record))
            else:
                batch.add(checked_text(field_value(record, options.text_field)))
        except BadRecord as bad:
            batch.reject(bad, None, record, options)
        if options.id_fields:
            batch.name_last(id_of, record, options.id_fields)
        # With a limit, take no more from the caller than is needed to reach it.
        if batch.size >= block_bytes or len(batch.records) == options.limit:
            yield batch
            batch = Batch()
    yield batch


def rows_of(inputs: Any) -> Any:
    """Iterating over a table of pandas, Polars or Arrow gives its columns. This gives its rows."""
    if hasattr(inputs, "itertuples"):
        rows = inputs.itertuples(index=False, name=None)
        return map(whole.TableRow, map(partial(zip, list(inputs.columns)), rows))
    if hasattr(inputs, "iter_rows"):
        return map(whole.TableRow, inputs.iter_rows(named=True))
    if hasattr(inputs, "to_batches"):
        return (whole.TableRow(row) for batch in inputs.to_batches() for row in batch.to_pylist())
    # The `datasets` library keeps its rows in Arrow.
    return map(whole.TableRow, inputs) if hasattr(inputs, "features") else inputs
