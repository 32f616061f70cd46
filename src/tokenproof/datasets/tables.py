"""Stored data whose records have named fields: any tables, BERT samples and entropy shards."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple, Self

import msgspec
from numpy.typing import DTypeLike

from tokenproof.core.report import Damaged
from tokenproof.core.splits import numeric_order
from tokenproof.datasets.chat import is_chat
from tokenproof.datasets.tokens import TokenDataset
from tokenproof.jobs.manifest import Manifest, OutputName, checked, damaged_manifest
from tokenproof.recipes.bert.features import is_bert, is_unpadded, with_implied_features
from tokenproof.recipes.bert.settings import BertSettings
from tokenproof.recipes.entropy.settings import EntropySettings
from tokenproof.recipes.entropy.shard_files import in_shard_order
from tokenproof.records.side_files import is_side_file
from tokenproof.storage.paths import AnyPath, members
from tokenproof.tables.columns import Records
from tokenproof.tables.files import read_table, table_format

TOKEN_SUFFIXES = (".bin", ".idx", ".ds", ".heldout")


class TableFile(NamedTuple):
    path: AnyPath
    format: str

    def records(self) -> Iterator[Records]:
        batches = read_table(self.path, self.format)
        return map(with_implied_features, batches) if self.format == "hdf5" else batches

    def lacks_padding(self) -> bool:
        return self.format == "hdf5" and any(map(is_unpadded, islice(read_table(*self), 1)))


@dataclass(frozen=True)
class Tables:
    path: AnyPath
    files: list[TableFile]

    def as_tokens(self, dtype: DTypeLike | None) -> TokenDataset:
        """Read the same files as token ids. Raises if they cannot be."""
        return TokenDataset.find(self.path, dtype)

    def batches(self) -> Iterator[tuple[AnyPath, Records]]:
        return ((file.path, records) for file in self.files for records in file.records())

    def are_chats(self) -> bool:
        """Whether they hold ids with labels, as tokenized conversations do."""
        try:
            return any(
                is_chat(records) and not is_bert(records)
                for _, records in islice(self.batches(), 1)
            )
        except Damaged:
            return False

    def are_token_arrays(self) -> bool:
        if any(file.format != "npy" for file in self.files):
            return False
        first = islice(self.files[0].records(), 1)
        columns = [column for records in first for column in records.columns.values()]
        return len(columns) == 1 and columns[0].values.dtype.kind in "iu"


class _SampleFile(msgspec.Struct):
    name: OutputName
    samples: int


@dataclass(frozen=True)
class BertFolder(Tables):
    """What `prepare bert` wrote. `files` and `samples` are in the order of the inputs."""

    manifest: Manifest
    settings: BertSettings
    samples: list[int]

    @classmethod
    def open(cls, path: AnyPath, manifest: Manifest) -> Self:
        settings = checked(path, manifest.settings, BertSettings)
        listed = checked(path, manifest.contents.get("files"), list[_SampleFile])
        if not listed or len(listed) != len(manifest.inputs):
            raise damaged_manifest(path, "its inputs and outputs do not pair up")
        files = [TableFile(path / file.name, settings.format) for file in listed]
        return cls(path, files, manifest, settings, [file.samples for file in listed])


@dataclass(frozen=True)
class EntropyShards(Tables):
    """What `prepare entropy` wrote or, without a manifest, what BLT did."""

    manifest: Manifest | None
    settings: EntropySettings

    @classmethod
    def of(cls, path: AnyPath, shards: list[AnyPath]) -> Self:
        files = [TableFile(shard, "arrow-file") for shard in shards]
        return cls(path, files, None, EntropySettings(precision="bf16"))

    @classmethod
    def open(cls, path: AnyPath, manifest: Manifest) -> Self:
        listed = [path / entry.name for entry in manifest.outputs]
        if not (files := [TableFile(shard, "arrow-file") for shard in in_shard_order(listed)]):
            raise damaged_manifest(path, "it lists no shards")
        return cls(path, files, manifest, checked(path, manifest.settings, EntropySettings))


def find_tables(path: AnyPath) -> list[TableFile]:
    """Empty for token files, and for anything unknown. Numbers in names sort as numbers."""
    if path.is_file():
        return [TableFile(path, kind)] if (kind := table_format(path)) else []
    files = sorted(members(path), key=numeric_order)
    if any(file.suffix in TOKEN_SUFFIXES for file in files):
        return []
    data = [file for file in files if file.is_file() and not is_side_file(file.name)]
    return [TableFile(file, kind) for file in data if (kind := table_format(file))]
