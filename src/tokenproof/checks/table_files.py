"""The files of records that a path stands for."""

import re
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from tokenproof.recipes.bert import settings as bert
from tokenproof.recipes.bert.features import is_unpadded, with_implied_features
from tokenproof.recipes.bert.folder import BertFolder
from tokenproof.recipes.entropy.shard_files import find_shards
from tokenproof.records.discovery import is_metadata
from tokenproof.shards.folder import is_unfinished
from tokenproof.shards.manifest import FILENAME, Manifest, is_manifest, read_manifest
from tokenproof.storage.paths import AnyPath, members
from tokenproof.tables.columns import Records
from tokenproof.tables.files import read_table, table_format

_TOKEN_SUFFIXES = (".bin", ".idx", ".ds")


class TableFile(NamedTuple):
    path: AnyPath
    format: str

    def records(self) -> Iterator[Records]:
        batches = read_table(self.path, self.format)
        return map(with_implied_features, batches) if self.format == "hdf5" else batches

    def lacks_padding(self) -> bool:
        return self.format == "hdf5" and any(map(is_unpadded, islice(read_table(*self), 1)))


def manifest_of(path: AnyPath) -> Manifest | None:
    return read_manifest(path) if path.is_dir() and is_manifest(path / FILENAME) else None


def find_tables(path: AnyPath) -> list[TableFile]:
    """Empty for token files, and for anything unknown. Numbers in names sort as numbers."""
    if (manifest := manifest_of(path)) and manifest.recipe == bert.RECIPE:
        folder = BertFolder.open(path, manifest)
        return [TableFile(path / file.name, folder.settings.format) for file in folder.files]
    if path.is_file():
        return [TableFile(path, kind)] if (kind := table_format(path)) else []
    if is_unfinished(path):
        return []
    if shards := find_shards(path):
        return [TableFile(shard, "arrow-file") for shard in shards]
    if manifest:
        return []
    files = sorted(members(path), key=lambda file: _natural(str(file)))
    if any(file.suffix in _TOKEN_SUFFIXES for file in files):
        return []
    data = [file for file in files if file.is_file() and not is_metadata(file.name)]
    return [TableFile(file, kind) for file in data if (kind := table_format(file))]


def _natural(name: str) -> list[str]:
    return [part.zfill(30) if part.isdigit() else part for part in re.split(r"(\d+)", name)]
