"""Telling what kind of stored data a path stands for."""

from typing import TypeAlias

from numpy.typing import DTypeLike

from tokenproof.core.files import StrPath, system_errors
from tokenproof.core.report import Damaged
from tokenproof.datasets.chat import CHAT_RECIPES, ChatFolder
from tokenproof.datasets.tables import (
    TOKEN_SUFFIXES,
    BertFolder,
    EntropyShards,
    Tables,
    find_tables,
)
from tokenproof.datasets.tokens import TokenDataset
from tokenproof.jobs.folder import is_unfinished
from tokenproof.jobs.manifest import FILENAME, is_manifest, read_manifest
from tokenproof.recipes.bert import settings as bert
from tokenproof.recipes.entropy import settings as entropy
from tokenproof.recipes.entropy.shard_files import find_shards
from tokenproof.storage.paths import AnyPath, as_path

Dataset: TypeAlias = TokenDataset | ChatFolder | Tables


def open_dataset(name: StrPath | AnyPath, dtype: DTypeLike | None = None) -> Dataset:
    """A manifest decides if there is one, and otherwise the files' names and first bytes do.

    `dtype` is the width of ids in token files that do not record it.
    """
    path = as_path(name)
    with system_errors(path):
        if path.is_dir() and is_manifest(path / FILENAME):
            manifest = read_manifest(path)
            if manifest.recipe in CHAT_RECIPES:
                return ChatFolder.open(path, manifest)
            if manifest.recipe == bert.RECIPE:
                return BertFolder.open(path, manifest)
            if manifest.recipe == entropy.RECIPE:
                return EntropyShards.open(path, manifest)
        elif not is_unfinished(path):
            try:
                if shards := find_shards(path):
                    return EntropyShards.of(path, shards)
                if files := find_tables(path):
                    return Tables(path, files)
            except Damaged:
                # Bare ids can begin like an archive by chance.
                if dtype is None and path.suffix not in TOKEN_SUFFIXES:
                    raise
        return TokenDataset.find(path, dtype)
