"""The registry of data kinds. Each kind's own package says how to open and verify it.

The registry holds module names, so that opening one kind does not import the others.
"""

from collections.abc import Iterator
from pkgutil import resolve_name
from typing import Any

from tokenproof.base.findings import Error, Finding
from tokenproof.base.storage.paths import AnyPath
from tokenproof.dataset.folder import Folder
from tokenproof.dataset.tables.columns import Records
from tokenproof.dataset.tables.files import TableFile, read_table
from tokenproof.jobs.manifest import CONVERTED_CHAT, CONVERTED_TOKENS, Manifest

# The keys are the recipe names that manifests record.
_KINDS = {
    "tokens": "prepare.tokens.kind:TokenKind",
    "chat": "prepare.chat.kind:ChatKind",
    CONVERTED_TOKENS: "conversion.kind:ConvertedTokenKind",
    CONVERTED_CHAT: "conversion.kind:ConvertedChatKind",
    "entropy": "prepare.entropy.kind:EntropyKind",
    "bert": "prepare.bert.kind:BertKind",
}


class DataKind:
    """How to open and verify one kind of data, which is stored as a `Folder` of ids or as tables.

    The base class itself is used for data of unknown kind.
    """

    # The flags of `verify` that only this kind uses, and the kind's name in messages.
    own_flags: tuple[str, ...] = ()
    noun = ""
    has_tokenizer = True

    def folder(self, path: AnyPath, manifest: Manifest) -> Folder | None:
        return None

    def tables(self, path: AnyPath, manifest: Manifest) -> list[TableFile]:
        return []

    def find(self, path: AnyPath, tables: list[TableFile]) -> list[TableFile]:
        """This kind's tables at a path without a manifest. `tables` are all tables found there."""
        return []

    def read(self, table: TableFile) -> Iterator[Records]:
        return read_table(*table)

    def lacks_padding(self, table: TableFile) -> bool:
        return False

    def padded_like(self, records: Records, model: Records) -> Records:
        """For `diff`: pad `records` to the widths of `model`, a batch from the other side."""
        return records

    def missing(self, path: AnyPath) -> Error | None:
        """The error to raise if one of `own_flags` is given for data of another kind."""
        return None

    def verify(self, run: Any) -> list[Finding]:
        """Run this kind's checks. `run` is a `Verification`.

        Findings that a changed input could explain are returned. All others are added to `run`.
        """
        raise NotImplementedError


def is_kind(name: str) -> bool:
    return name in _KINDS


def kind_named(name: str) -> DataKind:
    if name not in _KINDS:
        return DataKind()
    kind: DataKind = resolve_name(f"tokenproof.{_KINDS[name]}")()
    return kind


def all_kinds() -> Iterator[tuple[str, DataKind]]:
    return ((name, kind_named(name)) for name in _KINDS)
