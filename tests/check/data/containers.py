"""The same rows of ids in everything that `verify` reads. No writer of ours judges them first."""

import hashlib
import json

import datasets
import numpy as np
import pyarrow as pa
import torch
from pyarrow import parquet

import tokenproof
from tests.helpers import manifest, write


def labelled(ids, mask):
    if mask is None:
        return {"input_ids": list(ids)}
    return {"input_ids": list(ids), "labels": np.where(mask, ids, -100).tolist()}


def bare_files(folder, rows, _model=None):
    ids = np.concatenate([ids for ids, _ in rows]).astype("<u2")
    write(folder / "train.bin", ids.tobytes())
    ends = np.cumsum([len(ids) for ids, _ in rows]).astype("<u8")
    write(folder / "train.bin.index", ends.tobytes())
    if rows[0][1] is not None:
        flags = np.concatenate([mask for _, mask in rows]).astype("u1")
        write(folder / "train.bin.mask", flags.tobytes())
    return folder / "train.bin"


def parquet_table(folder, rows, _model):
    parquet.write_table(pa.Table.from_pylist(row_list(folder, rows)), folder / "rows.parquet")
    return folder / "rows.parquet"


def json_lines(folder, rows, _model):
    records = ({"input_ids": ids} | ({"loss_mask": mask} if mask else {}) for ids, mask in rows)
    return write(folder / "rows.jsonl", "".join(json.dumps(each) + "\n" for each in records))


def row_list(_folder, rows, _model=None):
    return [labelled(*row) for row in rows]


def hub_dataset(folder, rows, _model):
    return datasets.Dataset.from_list(row_list(folder, rows))


def padded_batches(folder, rows, _model, side="right"):
    def collate(some):
        def padded(lists, value):
            tensors = list(map(torch.tensor, lists))
            return torch.nn.utils.rnn.pad_sequence(tensors, True, value, side)

        batch = {name: padded([row[name] for row in some], -100) for name in some[0]}
        batch["attention_mask"] = padded([[1] * len(row["input_ids"]) for row in some], 0)
        batch["input_ids"].clamp_(min=0)
        return batch

    return torch.utils.data.DataLoader(row_list(folder, rows), 4, shuffle=True, collate_fn=collate)


def left_padded_batches(folder, rows, model):
    return padded_batches(folder, rows, model, "left")


def packed_batches(folder, rows, _model):
    listed = row_list(folder, rows)
    for first in range(0, len(listed), 3):
        some = listed[first : first + 3]
        batch = {name: [n for row in some for n in row[name]] for name in some[0]}
        batch["position_ids"] = [n for row in some for n in range(len(row["input_ids"]))]
        yield {name: torch.tensor([values]) for name, values in batch.items()}


def numbered_rows(folder, rows, _model):
    for batch in packed_batches(folder, rows, None):
        numbers = (batch.pop("position_ids") == 0).cumsum(1)
        yield {
            name: each[0].tolist() for name, each in (batch | {"attention_mask": numbers}).items()
        }


def our_folder(folder, rows, model):
    """`convert` would refuse faulty rows, so it gets harmless ones, which are then replaced."""
    stand_ins = [([*[7] * (len(ids) - 1), 9], mask and [1] * len(ids)) for ids, mask in rows]
    source = bare_files(folder / "source", stand_ins)
    options = {"input_dtype": "uint16", "dtype": "uint16", "eot": "none", "allow_cut": True}
    tokenproof.convert(source, folder / "out", **options)
    record = manifest(folder / "out")
    del record["contents"]["allow_cut"]
    wide = np.concatenate([ids for ids, _ in rows]).astype(record["contents"]["dtype"])
    bare_files(folder / "out", rows)
    write(folder / "out" / "train.bin", wide.tobytes())
    source.unlink()
    for entry in record["outputs"]:
        entry["sha256"] = hashlib.sha256((folder / "out" / entry["name"]).read_bytes()).hexdigest()
    if rows[0][1] is None:
        end = json.loads((model / "tokenizer.json").read_text())["added_tokens"][-1]["id"]
        record["settings"]["eot"] = end
    else:
        record["contents"]["splits"]["train"]["trained_tokens"] = sum(sum(m) for _, m in rows)
    write(folder / "out" / "manifest.json", json.dumps(record))
    return folder / "out"


CONTAINERS = [
    bare_files,
    parquet_table,
    json_lines,
    row_list,
    hub_dataset,
    padded_batches,
    left_padded_batches,
    packed_batches,
    numbered_rows,
    our_folder,
]
