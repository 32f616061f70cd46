"""Opens stored data: finds out which kind of dataset a path holds."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from numpy.typing import DTypeLike

from tokenproof.base.files import StrPath, system_errors
from tokenproof.base.findings import Damaged
from tokenproof.base.hints import Hint
from tokenproof.base.splits import numeric_order
from tokenproof.base.storage.paths import AnyPath, members
from tokenproof.dataset.dataset import TABLES, TOKEN_FILES, Dataset, Splits
from tokenproof.dataset.folder import Folder
from tokenproof.dataset.id_columns import has_ids
from tokenproof.dataset.kinds import all_kinds, kind_named
from tokenproof.dataset.layouts.layout import Widths, narrowest_dtype
from tokenproof.dataset.layouts.table import id_suffixes, read_files, read_tables
from tokenproof.dataset.lazy_tokenizer import LazyTokenizer
from tokenproof.dataset.listing import data_file, files_by_split, files_of_ids, require_clear_splits
from tokenproof.dataset.split import Split
from tokenproof.dataset.stored import damaged
from tokenproof.dataset.tables.columns import UNNAMED
from tokenproof.dataset.tables.files import (
    TableFile,
    first_records,
    format_by_suffix,
    read_table,
    table_format,
)
from tokenproof.dataset.width import as_dtype
from tokenproof.inputs.file_kinds import is_side_name
from tokenproof.jobs.manifest import FILENAME, is_manifest, read_manifest
from tokenproof.jobs.workspace import WORK
from tokenproof.tokenizer.tokenizer import Tokenizer

# Only tokenproof writes these, so a folder that has one but no manifest is unfinished.
_SIGNS_OF_OURS = (WORK, "train.bin.index", "tokens_train.index")


def open_dataset_of_ids(
    path: AnyPath, tokenizer: StrPath | None, dtype: DTypeLike | None, eot: str | int | None
) -> Dataset:
    dataset = find_dataset(path, tokenizer, dtype, eot).require_ids()
    require_clear_splits(dataset.files, "Name the files by a glob that leaves no doubt.")
    return dataset


def find_dataset(
    path: AnyPath,
    tokenizer: StrPath | Tokenizer | None = None,
    dtype: DTypeLike | None = None,
    eot: str | int | None = None,
) -> Dataset:
    """Open by the manifest if there is one, and otherwise by the files' names and first bytes."""
    width = None if dtype is None else as_dtype(dtype)
    with system_errors(path):
        if ours := _find_ours(path, tokenizer):
            if ours.folder and width and width.itemsize != np.dtype(ours.folder.dtype).itemsize:
                cause = f"The manifest records {ours.folder.dtype} ids, not {width.name}."
                raise damaged(path, "wrong-width", cause, Hint("Leave out {--dtype}."))
            return ours
        dataset = Dataset(path, TOKEN_FILES, lazy_tokenizer=LazyTokenizer(tokenizer))
        tables = _find_tables(path, is_width_given=width is not None)
        holds_ids = _are_token_arrays(tables) if tables else _has_token_files(path)
        if not holds_ids:
            for name, kind in all_kinds():
                if own := kind.find(path, tables):
                    return replace(dataset, kind=name, tables={"train": own})
            if tables:
                return _of_tables(dataset, tables, eot)
        dataset.files = files_by_split(files_of_ids(path))
        if tables:  # `diff` takes an array's rows as its records.
            dataset.tables = {
                name: [TableFile(file, "npy") for file in files]
                for name, files in dataset.files.items()
            }
        dataset.parents = _folders_around(dataset.files)
    recorded = {folder.dtype for folder in dataset.parents}
    widths = Widths(width, np.dtype(recorded.pop()) if len(recorded) == 1 else None)
    opener = _ForeignSplits(str(path), dataset.lazy_tokenizer, eot)
    dataset.splits = Splits(dataset.files, partial(opener.of_files, dataset.files, widths))
    return dataset


def _find_ours(path: AnyPath, tokenizer: StrPath | Tokenizer | None) -> Dataset | None:
    """Open a folder with a manifest, or one split of it if `path` is that split's file of ids."""
    is_folder = path.is_dir()
    place = path if is_folder else path.parent
    if not is_manifest(place / FILENAME):
        if is_folder and any((path / sign).exists() for sign in _SIGNS_OF_OURS):
            _require_manifest(path)
        return None
    manifest = read_manifest(place)
    lazy = LazyTokenizer(tokenizer, place, manifest)
    dataset = Dataset(path, manifest.recipe, manifest=manifest, lazy_tokenizer=lazy)
    kind = kind_named(manifest.recipe)
    folder = dataset.folder = kind.folder(place, manifest)
    if folder is None:
        if not is_folder:
            return None
        dataset.tables = {"train": kind.tables(path, manifest)}
        return dataset if dataset.all_tables else dataset.require_ids()
    names = list(folder.counts)
    if not is_folder:
        if (own := folder.split_of(data_file(path))) is None:
            return None
        names = [own]
    dataset.splits = Splits(names, partial(folder.open_split, lazy))
    return dataset


def _require_manifest(path: AnyPath) -> None:
    if (path / FILENAME).exists():
        read_manifest(path)  # This raises an error that says what is wrong with it.
    cause = "There is no manifest, so this is not a whole output."
    hint = Hint("Prepare it again with {--overwrite}, or name a file to check it alone.")
    raise damaged(path, "manifest-missing", cause, hint)


def _folders_around(files: dict[str, list[AnyPath]]) -> list[Folder]:
    parents = dict.fromkeys(file.parent for own in files.values() for file in own)
    manifests = {path: read_manifest(path) for path in parents if is_manifest(path / FILENAME)}
    folders = (kind_named(each.recipe).folder(path, each) for path, each in manifests.items())
    return [folder for folder in folders if folder]


def _is_token_file(path: AnyPath) -> bool:
    return path.name.endswith(id_suffixes()) and path.suffix != ".npy"


def _has_token_files(path: AnyPath) -> bool:
    return any(map(_is_token_file, [path] if path.is_file() else members(path)))


def _find_tables(path: AnyPath, is_width_given: bool) -> list[TableFile]:
    """The tables at `path`, in numeric order. Empty for token files and unknown formats."""
    if not path.is_file():
        files = sorted(members(path), key=numeric_order)
        if any(map(_is_token_file, files)):
            return []
        files = [file for file in files if file.is_file() and not is_side_name(file.name)]
        found = ((file, table_format(file, is_named=False)) for file in files)
        return [TableFile(file, kind) for file, kind in found if kind]
    # Bare ids can begin like an archive by chance.
    if is_width_given and not format_by_suffix(path):
        return []
    try:
        kind = table_format(path)
    except Damaged:
        if _is_token_file(path):
            return []
        raise
    return [TableFile(path, kind)] if kind else []


def _are_token_arrays(tables: list[TableFile]) -> bool:
    if any(table.format != "npy" for table in tables):
        return False
    first = next(read_table(*tables[0]), None)
    return first is not None and first.column(UNNAMED).values.dtype.kind in "iu"


def _of_tables(dataset: Dataset, tables: list[TableFile], eot: str | int | None) -> Dataset:
    dataset.kind, dataset.tables = TABLES, {"train": tables}
    first = first_records(tables)
    if first and has_ids(first):
        by_path = {table.path: table for table in tables}
        dataset.files = files_by_split(list(by_path))
        dataset.tables = {name: [by_path[p] for p in own] for name, own in dataset.files.items()}
        opener = _ForeignSplits(str(dataset.path), dataset.lazy_tokenizer, eot)
        dataset.splits = Splits(dataset.tables, partial(opener.of_tables, dataset.tables))
    return dataset


@dataclass(frozen=True)
class _ForeignSplits:
    """Opens the splits of a dataset that has no manifest."""

    dataset: str
    tokenizer: LazyTokenizer
    eot: str | int | None

    def of_files(self, files: dict[str, list[AnyPath]], widths: Widths, name: str) -> Split:
        if tokenizer := self.tokenizer.get():
            usual = narrowest_dtype(tokenizer.size, is_bytes=tokenizer.file is None)
            widths = Widths(widths.given, usual)
        with system_errors(self.dataset):
            return self._named(read_files(files[name], widths), name)

    def of_tables(self, tables: dict[str, list[TableFile]], name: str) -> Split:
        return self._named(read_tables(tables[name]), name)

    def _named(self, split: Split, name: str) -> Split:
        # The documents of chat data have stop tokens of their own, and no delimiter.
        eot = self.eot if split.mask is None else "none"
        return replace(split, name=name, dataset=self.dataset, tokenizer=self.tokenizer, eot=eot)
