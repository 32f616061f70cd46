"""The tokenizer of a dataset. Loading one is slow, and most readers of ids never need it."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from pathlib import Path

import msgspec

from tokenproof.base.files import StrPath, system_errors
from tokenproof.base.findings import Error, Where
from tokenproof.base.hints import Hint
from tokenproof.base.storage.paths import AnyPath
from tokenproof.base.wording import quoted
from tokenproof.jobs.manifest import UNKNOWN_TOKENIZER, Manifest
from tokenproof.tokenizer.json_tokenizer import tokenizer_of
from tokenproof.tokenizer.opening import find_tokenizer, given_tokenizer
from tokenproof.tokenizer.tokenizer import Tokenizer
from tokenproof.tokenizer.tokenizer_file import FILENAME as TOKENIZER
from tokenproof.tokenizer.tokenizer_file import TokenizerFile, tokenizer_from


@dataclass(frozen=True)
class LazyTokenizer:
    """Loads the tokenizer that the user named, or else the one that the manifest records."""

    named: StrPath | Tokenizer | None = None
    folder: AnyPath | None = None
    manifest: Manifest | None = None

    @property
    def path(self) -> StrPath | None:
        """The name or path that the user gave."""
        return self.named if isinstance(self.named, str | os.PathLike) else None

    @property
    def is_recorded(self) -> bool:
        return self.manifest is not None and self.manifest.tokenizer != UNKNOWN_TOKENIZER

    @property
    def is_known(self) -> bool:
        return self.is_recorded or self.named is not None

    @property
    def name(self) -> str | None:
        if self.manifest and (self.is_recorded or self.named is None):
            return self.manifest.tokenizer.name if self.manifest.tokenizer else "bytes"
        return self.require().name if self.is_known else None

    def get(self) -> Tokenizer | None:
        """None if it is not known. Raises if it is gone, or is not the one that made the ids."""
        return self._loaded if self.is_known else None

    def require(self, dataset: str | None = None) -> Tokenizer:
        if not self.is_known:
            cause = "These ids cannot be read as text without their tokenizer."
            hint = Hint("Pass {--tokenizer} with the one that made them.")
            raise Error("tokenizer-missing", cause, Where(dataset) if dataset else None, hint)
        return self._loaded

    def saved_copy(self) -> bytes | None:
        """The folder's own tokenizer.json, which it has if `prepare` got a loaded tokenizer."""
        assert self.manifest and self.folder
        if all(entry.name != TOKENIZER for entry in self.manifest.outputs):
            return None
        with system_errors(self.folder):
            return (self.folder / TOKENIZER).read_bytes()

    @cached_property
    def _loaded(self) -> Tokenizer:
        if isinstance(self.named, Tokenizer):
            return self.named
        file = self._recorded_file() if self.named is None else given_tokenizer(self.named)
        tokenizer = tokenizer_of(file)
        if self.manifest and self.is_recorded:
            self._require_recorded(tokenizer)
        return tokenizer

    def _require_recorded(self, tokenizer: Tokenizer) -> None:
        """Raise unless it matches the manifest. A re-saved copy with another hash passes."""
        assert self.manifest
        sha256 = tokenizer.file.sha256 if tokenizer.file else None
        try:
            self.manifest.require_artifact(tokenizer.name, sha256)
        except Error as other_hash:
            if self.named is None or tokenizer.file is None:
                raise
            try:
                recorded = replace(self, named=None).require()
            except Error:
                raise other_hash from None
            if recorded.file is None:
                raise
            if difference := recorded.difference(tokenizer):
                text, expected, actual = difference
                message = f"{other_hash.finding.message} They differ on {quoted(text)}."
                changes = {"message": message, "expected": expected, "actual": actual}
                other_hash.finding = msgspec.structs.replace(other_hash.finding, **changes)
                raise

    def _recorded_file(self) -> TokenizerFile | None:
        assert self.manifest and self.folder
        if (saved := self.saved_copy()) is not None:
            return replace(tokenizer_from(saved, Path(TOKENIZER)), loaded_config={})
        recorded = self.manifest.tokenizer
        return find_tokenizer(recorded.place(self.folder)) if recorded else None


def require_one_tokenizer(tokenizers: Iterable[LazyTokenizer]) -> None:
    """Raise unless all the tokenizers that manifests record are the same."""
    by_hash = {}
    for each in tokenizers:
        if each.manifest and each.is_recorded:
            by_hash[each.manifest.tokenizer and each.manifest.tokenizer.sha256] = each
    for first, other in pairwise(by_hash.values()):
        if not _are_same(first, other):
            cause = (
                f"{first.folder} and {other.folder} were made with different tokenizers: "
                f"{first.name} and {other.name}."
            )
            raise Error("tokenizer-differs", cause, hint="Prepare them all with one.")


def _are_same(first: LazyTokenizer, other: LazyTokenizer) -> bool:
    """Compare by behaviour, since re-saving changes the hash. False if either cannot be loaded."""
    try:
        ours, theirs = (replace(each, named=None).require() for each in (first, other))
    except Error:
        return False
    return ours.size == theirs.size and not ours.difference(theirs)
