"""A folder of ids that `prepare` or `convert` wrote, as its manifest describes it."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import chain
from typing import Annotated

import msgspec
import numpy as np

from tokenproof.base.files import system_errors
from tokenproof.base.splits import SPLIT_ORDER, numeric_order
from tokenproof.base.storage.paths import AnyPath, file_stamps, overlapped
from tokenproof.dataset.layouts.layout import Layout
from tokenproof.dataset.layouts.table import LAYOUTS
from tokenproof.dataset.lazy_tokenizer import LazyTokenizer
from tokenproof.dataset.sources import History, OriginEntry, sources_name
from tokenproof.dataset.split import Split, end_to_end
from tokenproof.dataset.stored import StoredIndex, damaged
from tokenproof.jobs.manifest import Manifest, OutputEntry, damaged_manifest

Count = Annotated[int, msgspec.Meta(ge=0)]


@dataclass(frozen=True, kw_only=True)
class Folder:
    """What all folders of ids have in common. Each `DataKind` fills it in from its manifest."""

    path: AnyPath
    manifest: Manifest
    layout_name: str
    dtype: str
    vocabulary_size: int
    # For each split, its counts by name.
    counts: dict[str, dict[str, int]]
    # The inputs that its documents came from, with the options to read them.
    origins: list[OriginEntry]
    # The share that --val held out. Equal documents are then never in two splits.
    val: float | None = None
    # `delimiter` is the id that was added to each document. `end_id` is the id that ends each one,
    # which the tokenizer itself may have added.
    delimiter: int | None = None
    end_id: int | None = None
    is_in_parts: bool = False
    is_reordered: bool = False
    has_mask: bool = False
    is_packed: bool = False
    pad_id: int = 0

    def __post_init__(self) -> None:
        if self.layout_name not in LAYOUTS:
            raise damaged_manifest(self.path, "its layout is unknown")
        splits = {entry.split for entry in self.manifest.inputs}
        if not self.manifest.is_converted:
            splits.add("train")
        if not (self.counts and splits <= set(self.counts) <= set(SPLIT_ORDER)):
            raise damaged_manifest(self.path, "its splits do not add up")
        for split in self.counts:
            names = {entry.name for entry in self.outputs(split)}
            needed = self.layout.row_files(split, self.is_packed) if self.has_mask else []
            if not (self._parts(split) and names.issuperset(needed)):
                raise damaged_manifest(self.path, "it does not list all files of a split")

    @property
    def layout(self) -> Layout:
        return LAYOUTS[self.layout_name]

    def outputs(self, split: str) -> list[OutputEntry]:
        """The split's layout files, followed by its `.sources` file."""
        sources = [entry for entry in self.manifest.outputs if entry.name == sources_name(split)]
        return [*chain.from_iterable(self._parts(split)), *sources]

    def split_of(self, file: AnyPath) -> str | None:
        """The name of the split whose only file of ids is `file`. None for one shard of several."""
        for split in self.counts:
            names = [entry.name for entry in self.outputs(split)]
            if [name for name in names if name.endswith(self.layout.suffixes)] == [file.name]:
                return split
        return None

    def open_split(self, tokenizer: LazyTokenizer, name: str) -> Split:
        """Sizes are checked here, and hashes only by `verify`."""
        listed = {self.path / entry.name: entry for entry in self.outputs(name)}
        sources = self.path / sources_name(name)
        with system_errors(self.path):
            require_sizes(listed)
            parts = list(overlapped(self._read_part, self._parts(name), [self.path]))
            records = StoredIndex.of(sources) if sources in listed else None
        return replace(
            end_to_end(parts),
            name=name,
            dataset=str(self.path),
            tokenizer=tokenizer,
            eot="none" if self.delimiter is None else self.delimiter,
            history=History(self.path, self.origins, records, name, self.val, self.is_reordered),
            listed=listed,
            counts=self.counts[name],
        )

    def _parts(self, split: str) -> list[list[OutputEntry]]:
        pattern = re.compile(self.layout.names_of(split, self.is_in_parts))
        parts: dict[str, list[OutputEntry]] = {}
        for entry in self.manifest.outputs:
            if found := pattern.fullmatch(entry.name):
                parts.setdefault(found["stem"], []).append(entry)
        return [parts[stem] for stem in sorted(parts, key=numeric_order)]

    def _read_part(self, entries: list[OutputEntry]) -> Split:
        paths = sorted((self.path / entry.name for entry in entries), key=str)
        return self.layout.read_listed(paths, np.dtype(self.dtype).newbyteorder("<"))


def require_sizes(listed: Mapping[AnyPath, OutputEntry]) -> None:
    for (path, entry), stamp in zip(listed.items(), file_stamps(list(listed)), strict=True):
        if stamp is None or stamp[0] != entry.bytes:
            cause = f"The manifest says that this file exists and has {entry.bytes:,} bytes."
            raise damaged(path, "size-mismatch", cause)
