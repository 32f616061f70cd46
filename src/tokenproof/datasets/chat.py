"""Chat data: a folder of ours, and other tools' tables of ids and labels."""

import hashlib
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from tokenproof.core.arrays import offsets_from
from tokenproof.core.files import system_errors
from tokenproof.core.report import Error, Where
from tokenproof.datasets.prepared import PreparedFolder
from tokenproof.jobs.manifest import (
    CONVERTED_CHAT,
    Manifest,
    OutputEntry,
    checked,
    damaged_manifest,
)
from tokenproof.layouts.chat import StoredChats, file_names, writer_for
from tokenproof.layouts.chat_rows import IGNORED, Rows
from tokenproof.layouts.stored import FileArray, damaged
from tokenproof.recipes.chat.settings import RECIPE, ChatSettings, Contents
from tokenproof.recipes.tokens.settings import SPLITS
from tokenproof.storage.paths import AnyPath
from tokenproof.tables.columns import RECORDS_AT_ONCE, Column, Records
from tokenproof.tables.files import read_table

CHAT_RECIPES = (RECIPE, CONVERTED_CHAT)
MASK_FIELDS = ("labels", "assistant_masks", "completion_mask")


@dataclass(frozen=True)
class ChatFolder(PreparedFolder):
    settings: ChatSettings
    contents: Contents

    @classmethod
    def open(cls, path: AnyPath, manifest: Manifest) -> Self:
        settings = checked(path, manifest.settings, ChatSettings)
        folder = cls(path, manifest, settings, checked(path, manifest.contents, Contents))
        splits = tuple(folder.contents.splits)
        if splits not in (SPLITS, SPLITS[:1]) or not (manifest.tokenizer and settings.eot):
            raise damaged_manifest(path, "it lacks a split, the tokenizer or the stop ids")
        if any(len(folder.outputs(split)) != len(folder._names(split)) for split in splits):
            raise damaged_manifest(path, "it does not list all files of a split")
        return folder

    def outputs(self, split: str) -> list[OutputEntry]:
        return [entry for entry in self.manifest.outputs if entry.name in self._names(split)]

    def split_digest(self, split: str) -> str:
        """Covers the ids, the mask and the rows, but not which records they came from."""
        hashes = [e.sha256 for e in self.outputs(split) if not e.name.endswith(".sources")]
        return hashlib.sha256(" ".join(hashes).encode()).hexdigest()

    def split(self, name: str) -> StoredChats:
        """Parquet allows no quick access to a row, so it is unpacked into a temporary folder."""
        if name not in self.contents.splits:
            message = f"There is no split {name!r}, only {' and '.join(self.contents.splits)}."
            hint = "A validation split comes from --val or --val-input."
            raise Error("split-missing", message, Where(str(self.path)), hint)
        with system_errors(self.path):
            self.paths_of(self.outputs(name))
            if self.settings.layout == "bin":
                dtype = np.dtype(self.contents.dtype).newbyteorder("<")
                return StoredChats.open(self.path, name, self.settings.pack, dtype)
            table = self.path / f"{name}.parquet"
            stored = unpacked((table, records) for records in read_table(table, "parquet"))
            sources = FileArray.of(self.path / f"{name}.sources", stored.sources.dtype)
            sources.require_length(stored.sources.length, table.name)
            stored.sources = sources
            return stored

    def records(self, split: str) -> Iterator[Records]:
        """Its rows with the fields of the Parquet layout."""
        stored = self.split(split)
        for first in range(0, stored.row_count, RECORDS_AT_ONCE):
            rows = stored.rows(first, first + RECORDS_AT_ONCE)
            columns = {n: Column(*pair) for n, pair in rows.columns(self.settings.pack).items()}
            yield Records(len(rows.row_offsets) - 1, columns)

    def _names(self, split: str) -> list[str]:
        return file_names(self.settings.layout, split, self.settings.pack)


def is_chat(records: Records) -> bool:
    """Whether these have ids, and for each id a label or a flag that says if it is trained."""
    ids, columns = records.columns.get("input_ids"), records.columns
    masks = [columns[name] for name in MASK_FIELDS if name in columns]
    if ids is None or not masks or ids.values.dtype.kind not in "iu":
        return False
    is_alike = np.diff(masks[0].offsets) == np.diff(ids.offsets)
    return masks[0].values.dtype.kind in "biu" and is_alike.mean() > 0.5


def rows_of_table(path: AnyPath, records: Records, first: int) -> Rows:
    """As in TRL, labels win over the masks, and two masks must both allow a token.

    `first` is the number of the first record in its file. Each sequence's source is its record.
    """
    ids = records.column("input_ids")
    names = [name for name in (*MASK_FIELDS, "attention_mask") if name in records.columns]
    for name in ("input_ids", *names):
        column = records.column(name)
        is_uneven = np.diff(column.offsets) != np.diff(ids.offsets)
        if is_uneven.any() or (len(column.values) and column.values.dtype.kind not in "biu"):
            cause = f"{name} must hold one whole number for each id."
            raise damaged(path, "bad-shape", cause, record=first + int(is_uneven.argmax()))
    if "labels" in names:
        mask = records.column("labels").values != IGNORED
    else:
        flags = [records.column(name).values != 0 for name in names if name in MASK_FIELDS]
        mask = np.all(flags, axis=0) if flags else np.zeros(len(ids.values), bool)
    sources = first + np.arange(records.count)
    if (packed := records.columns.get("seq_lengths")) is None:
        return Rows.unpacked(ids.values, mask, ids.offsets, sources)
    is_whole = packed.values.dtype.kind in "iu" and (packed.values > 0).all()
    offsets = offsets_from(packed.values if is_whole else np.zeros(len(packed.values)))
    if (is_uneven := np.diff(offsets[packed.offsets]) != np.diff(ids.offsets)).any():
        cause = "seq_lengths do not add up to the length of the row."
        raise damaged(path, "bad-shape", cause, record=first + int(is_uneven.argmax()))
    return Rows(ids.values, mask, offsets, packed.offsets, sources.repeat(np.diff(packed.offsets)))


def unpacked(batches: Iterable[tuple[AnyPath, Records]]) -> StoredChats:
    """The rows of tables in the layout `bin`, in a folder that lasts as long as the result."""
    keeper, dtype, first = tempfile.TemporaryDirectory(prefix="tokenproof-"), np.dtype("<u4"), 0
    folder = Path(keeper.name)
    with system_errors(folder), ExitStack() as files:
        writer = writer_for(
            "bin", "rows", True, dtype, lambda name: files.enter_context((folder / name).open("wb"))
        )
        for path, records in batches:
            writer.write(rows_of_table(path, records, first))
            first += records.count
    stored = StoredChats.open(folder, "rows", True, dtype)
    stored.keeper = keeper
    return stored
