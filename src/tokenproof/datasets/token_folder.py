"""A folder that `prepare tokens` or `convert` wrote, opened through its manifest."""

import hashlib
import re
from dataclasses import dataclass

import numpy as np

from tokenproof.core.report import Error, Where
from tokenproof.core.splits import SPLIT_ORDER
from tokenproof.datasets.prepared import PreparedFolder
from tokenproof.jobs.manifest import (
    CONVERTED_TOKENS,
    OutputEntry,
    checked,
    damaged_manifest,
    read_manifest,
)
from tokenproof.layouts.registry import LAYOUTS
from tokenproof.layouts.stored import StoredTokens, joined
from tokenproof.recipes.tokens.settings import RECIPE, Contents, TokenSettings
from tokenproof.storage.paths import AnyPath, overlapped


@dataclass(frozen=True)
class TokenFolder(PreparedFolder):
    settings: TokenSettings
    contents: Contents

    @classmethod
    def open(cls, path: AnyPath) -> "TokenFolder":
        manifest = read_manifest(path)
        if manifest.recipe not in (RECIPE, CONVERTED_TOKENS):
            cause = f"This folder was made by `{manifest.command}`, and holds no token files."
            hint = "Name the folder, not a file in it." if "chat" in manifest.recipe else None
            raise Error(
                "not-a-dataset", cause, Where(str(path)), hint or "verify and diff can read it."
            )
        settings = checked(path, manifest.settings, TokenSettings)
        contents = checked(path, manifest.contents, Contents)
        if settings.layout not in LAYOUTS:
            raise damaged_manifest(path, "its layout is unknown")
        folder = cls(path, manifest, settings, contents)
        splits = {*contents.splits, *(entry.split for entry in manifest.inputs)}
        splits |= set() if manifest.is_converted else {"train"}
        if not splits or splits != set(contents.splits) or not splits <= set(SPLIT_ORDER):
            raise damaged_manifest(path, "its splits do not add up")
        if not all(map(folder.outputs, splits)):
            raise damaged_manifest(path, "it lists no files for one of its splits")
        return folder

    def outputs(self, split: str) -> list[OutputEntry]:
        return [entry for entries in self._parts(split) for entry in entries]

    def split(self, name: str) -> StoredTokens:
        return joined(list(overlapped(self._open_part, self._parts(name), [self.path])))

    def _parts(self, split: str) -> list[list[OutputEntry]]:
        layout = LAYOUTS[self.settings.layout]
        pattern = re.compile(layout.names_of(split, self.settings.part_size is not None))
        parts: dict[str, list[OutputEntry]] = {}
        for entry in self.manifest.outputs:
            if found := pattern.fullmatch(entry.name):
                parts.setdefault(found["stem"], []).append(entry)
        return [parts[stem] for stem in sorted(parts, key=lambda stem: (len(stem), stem))]

    def _open_part(self, entries: list[OutputEntry]) -> StoredTokens:
        dtype = np.dtype(self.contents.dtype).newbyteorder("<")
        return LAYOUTS[self.settings.layout].open(sorted(self.paths_of(entries), key=str), dtype)

    def split_digest(self, split: str) -> str:
        """Covers the ids and the index, but not datatrove's metadata, which may hold a path."""
        hashes = [e.sha256 for e in self.outputs(split) if not e.name.endswith(".metadata")]
        return hashlib.sha256(" ".join(hashes).encode()).hexdigest()
