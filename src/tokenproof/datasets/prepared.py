"""What the folders of `prepare tokens`, `prepare chat` and `convert` have in common."""

import re
from dataclasses import dataclass, replace
from pathlib import Path

from tokenproof.core.files import StrPath, system_errors
from tokenproof.core.report import Error
from tokenproof.datasets.converted import Lineage
from tokenproof.encoders.opening import find_tokenizer, given_tokenizer
from tokenproof.encoders.tokenizer_file import FILENAME as TOKENIZER
from tokenproof.encoders.tokenizer_file import TokenizerFile, tokenizer_from
from tokenproof.jobs.manifest import UNKNOWN_TOKENIZER, Manifest, OutputEntry, checked
from tokenproof.layouts.stored import damaged
from tokenproof.storage.paths import AnyPath, file_stamps, hash_files


@dataclass(frozen=True)
class PreparedFolder:
    path: AnyPath
    manifest: Manifest

    @property
    def has_known_tokenizer(self) -> bool:
        return self.manifest.tokenizer != UNKNOWN_TOKENIZER

    @property
    def lineage(self) -> Lineage:
        return checked(self.path, self.manifest.contents, Lineage)

    def paths_of(self, entries: list[OutputEntry]) -> list[AnyPath]:
        """Sizes are checked here; hashes only by `verify`."""
        paths = [self.path / entry.name for entry in entries]
        for path, entry, stamp in zip(paths, entries, file_stamps(paths), strict=True):
            if stamp is None or stamp[0] != entry.bytes:
                cause = f"The manifest says that this file exists and has {entry.bytes:,} bytes."
                raise damaged(path, "size-mismatch", cause)
        return paths

    def require_index_hashes(self, split: str) -> None:
        """Of the files that say where documents and rows end, and where they came from."""
        pattern = re.compile(rf"(tokens_)?{split}[._](.*\.)?(index|idx|rows|sources)")
        entries = [entry for entry in self.manifest.outputs if pattern.fullmatch(entry.name)]
        paths = [self.path / entry.name for entry in entries]
        for path, entry, digest in zip(paths, entries, hash_files(paths), strict=True):
            if digest != entry.sha256:
                code = "hash-mismatch" if entry.name.endswith(".sources") else "index-mismatch"
                raise damaged(path, code, "The file's SHA-256 is not the one in the manifest.")

    def tokenizer_copy(self) -> bytes | None:
        """The tokenizer.json that is kept here if the tokenizer was passed as an object."""
        if all(entry.name != TOKENIZER for entry in self.manifest.outputs):
            return None
        with system_errors(self.path):
            return (self.path / TOKENIZER).read_bytes()

    def tokenizer(self, override: StrPath | None = None) -> TokenizerFile | None:
        """The very file that made the ids, or None for bytes. `override` says where it is now."""
        recorded = self.manifest.tokenizer
        file = None
        if not self.has_known_tokenizer:
            if override is None:
                raise Error("tokenizer-missing", "The folder does not record its tokenizer.")
            return given_tokenizer(override)
        if override is None and (copy := self.tokenizer_copy()) is not None:
            file = replace(tokenizer_from(copy, Path(TOKENIZER)), loaded_config={})
        elif (name := override or (recorded.place(self.path) if recorded else "bytes")) != "bytes":
            file = find_tokenizer(name)
        self.manifest.require_artifact(
            file.name if file else "bytes", file.sha256 if file else None
        )
        return file
