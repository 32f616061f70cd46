"""Rows and batches in memory, as a dataset: a `datasets` object, a list, or a data loader."""

import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenproof.base.arguments import bad_argument
from tokenproof.base.findings import Error, Where
from tokenproof.base.splits import split_named
from tokenproof.base.wording import listing
from tokenproof.dataset.dataset import TABLES, Dataset, Splits
from tokenproof.dataset.id_columns import has_ids
from tokenproof.dataset.layouts.columns import Columns
from tokenproof.dataset.lazy_tokenizer import LazyTokenizer
from tokenproof.dataset.rows import IGNORED
from tokenproof.dataset.split import Split
from tokenproof.dataset.tables import arrow
from tokenproof.dataset.tables.columns import RECORDS_AT_ONCE, Records, records_of_rows
from tokenproof.dataset.unpacking import CONVERSATION_FIELDS, unpack

# An iterable may be endless, so by default only this many of its rows are read.
MOST_ROWS = 10_000
# FlashAttention's arguments: where the sequences of a flattened batch begin.
_EDGES = ("cu_seq_lens_q", "cu_seqlens")


def dataset_in_memory(
    data: object, tokenizer: LazyTokenizer, eot: str | int | None, is_whole: bool
) -> Dataset:
    """With `is_whole`, an iterable is read to its end."""
    splits = {}
    for name, own in _by_split(data).items():
        split = _unpacked(own, Path(f"<{name}>"), None if is_whole else MOST_ROWS)
        splits[name] = replace(split, name=name, dataset=f"<{name}>", tokenizer=tokenizer, eot=eot)
    opened = Splits(splits, splits.__getitem__)
    return Dataset(Path("<memory>"), TABLES, opened, lazy_tokenizer=tokenizer)


def rows_in(item: Any) -> Iterator[dict[str, Any]]:
    """The rows of one item, which is a row or a batch of them."""
    fields = _fields_of(item)
    ids = fields.get("input_ids")
    if ids is None or not len(ids) or not hasattr(ids[0], "__len__"):
        if "shift_labels" not in fields:
            yield fields
            return
        fields = {name: np.asarray([value]) for name, value in fields.items()}
    fields = _with_plain_boundaries(fields)
    count = len(fields["input_ids"])
    by_row = {name: value for name, value in fields.items() if _has_length(value, count)}
    for number in range(count):
        yield _unshifted({name: value[number] for name, value in by_row.items()})


def _by_split(data: Any) -> dict[str, Any]:
    """A DatasetDict has several splits. Any other mapping is one batch."""
    if not isinstance(data, Mapping):
        return {"train": data}
    named = {name: split_named(str(name)) for name in data}
    if not any(named.values()) or "input_ids" in data:
        return {"train": [data]}
    is_training = {name: own is not None and own.split == "train" for name, own in named.items()}
    is_one = sum(is_training.values()) == 1
    return {"train" if is_one and is_training[name] else str(name): data[name] for name in data}


def _unpacked(data: Any, path: Path, most_rows: int | None) -> Split:
    with _left_as_it_was(data):
        batches, rest = _records(data, most_rows)
        first = next(batches, None)
        if first is None:
            raise Error("no-records", "There are no rows.", Where(str(path)))
        if not has_ids(first):
            fields = listing([*first.columns, *first.nested])
            cause = f"These rows have no input_ids, only {fields}."
            hint = "Pass the tokenized data, such as a trainer's train_dataset or its data loader."
            raise Error("not-a-dataset", cause, Where(str(path)), hint)
        split = unpack(Columns("memory"), {path: chain([first], batches)}, np.dtype("<i4"))
        assert split.table
        split.table.is_excerpt = next(rest, None) is not None
    return split


def _records(data: Any, most_rows: int | None) -> tuple[Iterator[Records], Iterator[object]]:
    """Also gives the rows that are left unread."""
    if _is_arrow_dataset(data):
        data = data.with_format("arrow").iter(RECORDS_AT_ONCE)
        batches = chain.from_iterable(table.combine_chunks().to_batches() for table in data)
        return arrow.records_of(batches, CONVERSATION_FIELDS), iter(())
    if hasattr(data, "to_batches"):
        return arrow.records_of(data.to_batches(), CONVERSATION_FIELDS), iter(())
    if hasattr(data, "itertuples"):  # A DataFrame of pandas.
        data = data.to_dict("records")
    elif hasattr(data, "ndim") or hasattr(data, "model_inputs"):
        data = [data]
    rows = chain.from_iterable(map(rows_in, _items(data)))
    return _in_groups(islice(rows, None if isinstance(data, list) else most_rows)), rows


def _is_arrow_dataset(data: Any) -> bool:
    """False for a dataset with a transform, whose rows differ from those in its Arrow table."""
    datasets = sys.modules.get("datasets")
    is_dataset = datasets is not None and isinstance(data, datasets.Dataset)
    return is_dataset and data.format["type"] != "custom"


def _items(data: Any) -> Iterable[Any]:
    if isinstance(data, Iterable):
        return data
    if hasattr(data, "__getitem__") and hasattr(data, "__len__"):
        return map(data.__getitem__, range(len(data)))
    hint = "Pass a path, a dataset of rows with input_ids, or an iterable of batches."
    raise bad_argument(f"A {type(data).__name__} holds no rows.", hint)


def _in_groups(rows: Iterator[dict[str, Any]]) -> Iterator[Records]:
    while some := list(islice(rows, RECORDS_AT_ONCE)):
        yield from records_of_rows(some, CONVERSATION_FIELDS)


def _left_as_it_was(data: Any) -> AbstractContextManager[Any]:
    """Undo the side effects of reading: our loader's position, or torch's random state."""
    if isinstance(data, Iterator) and hasattr(data, "load_state_dict"):
        stack = ExitStack()
        stack.callback(data.load_state_dict, data.state_dict())  # type: ignore[attr-defined]
        return stack
    torch = sys.modules.get("torch")
    return torch.random.fork_rng(devices=[]) if torch else nullcontext()


def _fields_of(item: Any) -> dict[str, Any]:
    if hasattr(item, "model_inputs"):  # A batch of our loader.
        item = {"input_ids": item.x, "shift_labels": item.y, "position_ids": item.position_ids}
    elif isinstance(item, tuple | list) and len(item) == 2 and hasattr(item[0], "ndim"):
        item = {"input_ids": item[0], "shift_labels": item[1]}  # nanoGPT's x and y.
    elif not isinstance(item, Mapping):
        item = {"input_ids": item}
    return {str(name): _as_array(value) for name, value in item.items() if value is not None}


def _as_array(value: Any) -> Any:
    if not hasattr(value, "detach"):
        return value
    tensor = value.detach().cpu()
    return (tensor.float() if tensor.is_floating_point() else tensor).numpy()


def _has_length(value: Any, count: int) -> bool:
    is_list = isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0
    return is_list and len(value) == count


def _with_plain_boundaries(batch: dict[str, Any]) -> dict[str, Any]:
    """Turn a batch's `cu_seqlens` or 4D attention mask into a sequence number for each id."""
    edges = next((batch[name] for name in _EDGES if name in batch), None)
    batch = {name: value for name, value in batch.items() if not name.startswith("cu_seq")}
    if edges is not None:
        shape = np.shape(batch["input_ids"])
        places = np.arange(np.prod(shape)).reshape(shape)
        batch["seq_idx"] = np.ravel(edges).searchsorted(places, "right")
    if getattr(batch.get("attention_mask"), "ndim", 0) == 4:
        batch["attention_mask"] = _numbered(batch["attention_mask"][:, 0])
    return batch


def _numbered(square: NDArray[Any]) -> NDArray[np.int64]:
    """Sequence numbers from a 2D mask. One begins where a token cannot see the token before it."""
    is_added_to_scores = square.min() < 0
    sees = square == 0 if is_added_to_scores else square != 0
    is_start = np.ones(sees.shape[:2], bool)
    is_start[:, 1:] = ~sees.diagonal(-1, 1, 2)
    numbers: NDArray[np.int64] = is_start.cumsum(axis=1) * sees.diagonal(0, 1, 2)
    return numbers


def _unshifted(row: dict[str, Any]) -> dict[str, Any]:
    """Turn `shift_labels` into plain `labels`. The last target becomes one more input id."""
    if "shift_labels" not in row:
        return row
    targets = np.asarray(row.pop("shift_labels"))
    row["labels"] = np.concatenate([[IGNORED], np.where(targets < 0, IGNORED, targets)])
    if targets[-1] < 0:
        return row | {"labels": row["labels"][:-1]}
    for name, values in row.items():
        if name != "labels" and _has_length(values, len(targets)):
            following = {"input_ids": targets[-1], "position_ids": values[-1] + 1}
            row[name] = np.append(values, following.get(name, values[-1]))
    return row
