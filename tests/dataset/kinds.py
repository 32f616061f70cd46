"""The same few documents, stored as each kind of data that the commands read."""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
from pyarrow import feather, parquet

import tokenproof
from tests.helpers import jsonl, leaking, manifest, prose, write
from tests.prepare.chat.conversations import chat, lines, model_folder

TEXTS = [f"Number {n}: {text}" for n, text in enumerate(prose(5, 40, 12))]
QUESTION = "How many sheep can the old ferry carry across the river on one calm trip in May?"
ODD = "spam and eggs " * 40
SEQ_LEN = 1023


@dataclass
class Stored:
    path: Path
    # The keywords that describe it to a command.
    options: dict
    has_manifest: bool
    has_sources: bool
    # The file of training ids, or the table.
    file: Path


def prepared(root, is_chat, train, val, **options):
    model = model_folder(root / "model")
    content = (lambda texts: lines([chat(text, "Yes.") for text in texts])) if is_chat else jsonl
    train, val = (write(root / f"{n}.jsonl", content(t)) for n, t in (("a", train), ("b", val)))
    prepare = tokenproof.prepare_chat if is_chat else tokenproof.prepare_tokens
    with leaking():
        prepare(train, root / "ours", model, val_input=val, workers=1, **options)
    return root / "ours"


def first_file(folder):
    files = (path for path in sorted(folder.glob("*train*")))
    return next(
        p for p in files if p.suffix in (".bin", ".ds", ".parquet", ".arrow", ".jsonl", ".npy")
    )


def ours(is_chat, **options):
    def make(root, train, val):
        folder = prepared(root, is_chat, train, val, **options)
        return Stored(folder, {}, True, True, first_file(folder))

    return make


def converted(is_chat, layout):
    def make(root, train, val):
        folder = root / "converted"
        tokenproof.convert(prepared(root, is_chat, train, val), folder, layout=layout)
        return Stored(folder, {}, True, True, first_file(folder))

    return make


def described(root, folder, has_sources=False):
    return Stored(folder, {"tokenizer": root / "model"}, False, has_sources, first_file(folder))


def token_files(layout):
    def make(root, train, val):
        folder = prepared(root, False, train, val, layout="bin" if layout == "npy" else layout)
        others = shutil.ignore_patterns("manifest.json", "*.sources", "*bin.index", "tokens*.index")
        shutil.copytree(folder, root / "theirs", ignore=others)
        for path in list((root / "theirs").iterdir()) if layout == "npy" else ():
            np.save(
                path.with_suffix(".npy"), np.fromfile(path, manifest(folder)["contents"]["dtype"])
            )
            path.unlink()
        return described(root, root / "theirs")

    return make


def write_table(path, rows):
    path.parent.mkdir(exist_ok=True)
    if path.suffix == ".jsonl":
        return write(path, "".join(json.dumps(row) + "\n" for row in rows))
    save = parquet.write_table if path.suffix == ".parquet" else feather.write_feather
    save(pa.Table.from_pylist(rows), path)
    return path


def tables(suffix, mask_name):
    def make(root, train, val):
        data = tokenproof.open_dataset(prepared(root, mask_name is not None, train, val))
        for name in data:
            rows = [{"input_ids": document.ids.tolist()} for document in data[name]]
            for row, document in zip(rows, data[name], strict=True):
                if mask_name == "labels":
                    row["labels"] = np.where(document.mask, row["input_ids"], -100).tolist()
                elif mask_name:
                    row[mask_name] = document.mask.astype(int).tolist()
            write_table(root / "theirs" / f"{name}.{suffix}", rows)
        return described(root, root / "theirs", has_sources=True)

    return make


TOKENS = {
    **{
        f"our {name}": ours(False, layout=name) for name in ("bin", "megatron", "llmc", "datatrove")
    },
    "our parts": ours(False, part_size="2kB"),
    "converted tokens": converted(False, "megatron"),
    **{
        f"their {name}": token_files(name)
        for name in ("bin", "megatron", "llmc", "datatrove", "npy")
    },
    "their table of ids": tables("parquet", None),
}
CHATS = {
    "our chat": ours(True),
    "our packed chat": ours(True, pack=True, max_length=SEQ_LEN),
    "our chat table": ours(True, layout="parquet"),
    "converted chat": converted(True, "parquet"),
    "their Parquet with labels": tables("parquet", "labels"),
    "their Arrow with assistant_masks": tables("arrow", "assistant_masks"),
    "their JSON Lines with loss_mask": tables("jsonl", "loss_mask"),
}
KINDS = TOKENS | CHATS
