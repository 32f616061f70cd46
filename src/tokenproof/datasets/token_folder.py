"""A folder that `prepare tokens` wrote, opened through its manifest."""

import hashlib
import re
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from tokenproof.core.files import StrPath, system_errors
from tokenproof.core.report import Error, Where
from tokenproof.encoders.opening import find_tokenizer
from tokenproof.encoders.tokenizer_file import FILENAME as TOKENIZER
from tokenproof.encoders.tokenizer_file import TokenizerFile, tokenizer_from
from tokenproof.jobs.manifest import Manifest, OutputEntry, checked, damaged_manifest, read_manifest
from tokenproof.layouts.registry import LAYOUTS
from tokenproof.layouts.stored import StoredTokens, damaged, joined
from tokenproof.recipes.tokens.settings import RECIPE, SPLITS, Contents, TokenSettings
from tokenproof.storage.paths import AnyPath, file_stamps, overlapped


@dataclass(frozen=True)
class TokenFolder:
    path: AnyPath
    manifest: Manifest
    settings: TokenSettings
    contents: Contents

    @classmethod
    def open(cls, path: AnyPath) -> "TokenFolder":
        manifest = read_manifest(path)
        if manifest.recipe != RECIPE:
            cause = (
                f"This folder was made by `prepare {manifest.recipe}`, and holds no token files."
            )
            raise Error("not-a-dataset", cause, Where(str(path)), "verify and diff can read it.")
        settings = checked(path, manifest.settings, TokenSettings)
        contents = checked(path, manifest.contents, Contents)
        if settings.layout not in LAYOUTS:
            raise damaged_manifest(path, "its layout is unknown")
        folder = cls(path, manifest, settings, contents)
        splits = {"train", *contents.splits, *(entry.split for entry in manifest.inputs)}
        if splits != set(contents.splits) or not splits <= set(SPLITS):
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
        """Sizes are checked here; hashes only by `verify`."""
        paths = [self.path / entry.name for entry in entries]
        for path, entry, stamp in zip(paths, entries, file_stamps(paths), strict=True):
            if stamp is None or stamp[0] != entry.bytes:
                cause = f"The manifest says that this file exists and has {entry.bytes:,} bytes."
                raise damaged(path, "size-mismatch", cause)
        dtype = np.dtype(self.contents.dtype).newbyteorder("<")
        return LAYOUTS[self.settings.layout].open(sorted(paths, key=str), dtype)

    def split_digest(self, split: str) -> str:
        """Covers the ids and the index, but not datatrove's metadata, which may hold a path."""
        hashes = [e.sha256 for e in self.outputs(split) if not e.name.endswith(".metadata")]
        return hashlib.sha256(" ".join(hashes).encode()).hexdigest()

    def tokenizer(self, override: StrPath | None = None) -> TokenizerFile | None:
        """The very file that made the ids, or None for bytes. `override` says where it is now."""
        recorded = self.manifest.tokenizer
        file = None
        if override is None and any(entry.name == TOKENIZER for entry in self.manifest.outputs):
            with system_errors(self.path):
                copy = (self.path / TOKENIZER).read_bytes()
            file = replace(tokenizer_from(copy, Path(TOKENIZER)), loaded_config={})
        elif (name := override or (recorded.pinned_name if recorded else "bytes")) != "bytes":
            file = find_tokenizer(name)
        self.manifest.require_artifact(
            file.name if file else "bytes", file.sha256 if file else None
        )
        return file
