"""A sample's seven features, and the two forms that NVIDIA's HDF5 files give them."""

from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenproof.base.arrays import offsets_from
from tokenproof.base.hints import Hint
from tokenproof.dataset.tables.columns import Column, Records
from tokenproof.dataset.tables.files import TableFile, read_table
from tokenproof.dataset.tables.rows import FixedRows, RowShape
from tokenproof.inputs.batch import Unreadable
from tokenproof.prepare.bert.settings import BertSettings

BY_TOKEN = ("input_ids", "input_mask", "segment_ids")
BY_PREDICTION = ("masked_lm_positions", "masked_lm_ids", "masked_lm_weights")
LABEL = "next_sentence_labels"
FEATURES = (*BY_TOKEN, *BY_PREDICTION, LABEL)
_MASK, _WEIGHTS = "input_mask", "masked_lm_weights"
_INT16 = ("input_ids", "masked_lm_positions", "masked_lm_ids")


def row_shape(settings: BertSettings) -> RowShape:
    widths = dict.fromkeys(BY_TOKEN, settings.max_seq_length)
    widths |= dict.fromkeys(BY_PREDICTION, settings.max_predictions_per_seq)
    return RowShape({**widths, LABEL: 1}, frozenset([_WEIGHTS]))


def hdf5_batches(rows: FixedRows, variable_length: bool) -> Iterator[dict[str, NDArray[Any]]]:
    """Batches as NVIDIA stores them: narrow integers, no weights, and optionally no padding."""
    done = 0
    for batch in rows.batches:
        fields = rows.shape.fields(batch)
        for name in _INT16:
            _require_int16(name, fields[name], done)
        done += len(batch)
        predictions = np.count_nonzero(fields.pop(_WEIGHTS), axis=1)
        fields = {n: f.astype(np.int16 if n in _INT16 else np.int8) for n, f in fields.items()}
        labels = fields.pop(LABEL)[:, 0]
        if variable_length:
            tokens = np.count_nonzero(fields.pop(_MASK), axis=1)
            fields = {
                n: _unpadded(f, tokens if n in BY_TOKEN else predictions) for n, f in fields.items()
            }
        yield {**fields, LABEL: labels}


def is_bert(records: Records) -> bool:
    return {"input_ids", "masked_lm_positions", "masked_lm_ids"} <= set(records.columns)


def is_unpadded(records: Records) -> bool:
    return is_bert(records) and _MASK not in records.columns


def with_implied_features(records: Records) -> Records:
    """Restore what the HDF5 forms leave out because it follows from the rest."""
    if not is_bert(records):
        return records
    ids, positions = records.columns["input_ids"], records.columns["masked_lm_positions"]
    implied = {
        _MASK: ids._replace(values=np.ones(len(ids.values), np.int8)),
        _WEIGHTS: positions._replace(values=(positions.values != 0).astype(np.float32)),
    }
    return Records(records.count, {**implied, **records.columns})


def padded(records: Records, widths: Mapping[str, int]) -> Records:
    """Fill the named fields with zeros up to their widths. A longer one is left as it is."""
    columns = dict(records.columns)
    for name in widths.keys() & columns.keys():
        values, offsets, forms = columns[name]
        lengths = np.diff(offsets)
        wider = offsets_from(np.maximum(lengths, widths[name]))
        filled = np.zeros(wider[-1], values.dtype)
        filled[np.arange(len(values)) + np.repeat(wider[:-1] - offsets[:-1], lengths)] = values
        columns[name] = Column(filled, wider, forms)
    return Records(records.count, columns)


def _unpadded(rows: NDArray[Any], lengths: NDArray[np.intp]) -> NDArray[Any]:
    ragged = np.empty(len(rows), object)
    for number, length in enumerate(lengths.tolist()):
        ragged[number] = rows[number, :length]
    return ragged


def _require_int16(name: str, rows: NDArray[np.int32], records_before: int) -> None:
    if rows.max() > np.iinfo(np.int16).max:
        record, position = np.argwhere(rows > np.iinfo(np.int16).max)[0].tolist()
        raise Unreadable(
            "id-too-wide",
            f"Sample {records_before + record} has {rows[record, position]} at position {position} "
            f"of {name}, but NVIDIA's HDF5 files hold int16.",
            Hint("Use a vocabulary of at most 32,768 entries, or {--format tfrecord} or pickle."),
            None,
        )


def read_samples(table: TableFile) -> Iterator[Records]:
    """Read a table. For BERT samples in HDF5, restore the features that the format leaves out."""
    batches = read_table(*table)
    return map(with_implied_features, batches) if table.format == "hdf5" else batches


def lacks_padding(table: TableFile) -> bool:
    return table.format == "hdf5" and any(map(is_unpadded, islice(read_table(*table), 1)))
