"""The table of kinds of data. Each kind's own package says how to open and verify it.

The table holds the names of modules, so that opening token data imports no other kind's code.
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

# By the name of the recipe, as a manifest has it.
_KINDS = {
    "tokens": "prepare.tokens.kind:TokenKind",
    "chat": "prepare.chat.kind:ChatKind",
    CONVERTED_TOKENS: "conversion.kind:ConvertedTokenKind",
    CONVERTED_CHAT: "conversion.kind:ConvertedChatKind",
    "entropy": "prepare.entropy.kind:EntropyKind",
    "bert": "prepare.bert.kind:BertKind",
}


class DataKind:
    """A kind is stored either as documents of ids, in a `Folder`, or as tables.

    This base class stands for data of no known kind.
    """

    # The flags of `verify` that only this kind uses, and what it calls itself in a message.
    own_flags: tuple[str, ...] = ()
    noun = ""
    has_tokenizer = True

    def folder(self, path: AnyPath, manifest: Manifest) -> Folder | None:
        return None

    def tables(self, path: AnyPath, manifest: Manifest) -> list[TableFile]:
        return []

    def find(self, path: AnyPath, tables: list[TableFile]) -> list[TableFile]:
        """Its tables at a path without a manifest. `tables` are those that lie right there."""
        return []

    def read(self, table: TableFile) -> Iterator[Records]:
        return read_table(*table)

    def lacks_padding(self, table: TableFile) -> bool:
        return False

    def padded_like(self, records: Records, model: Records) -> Records:
        """For `diff`: records that lack their padding, at the widths of the other side's."""
        return records

    def missing(self, path: AnyPath) -> Error | None:
        """The error for one of its own flags, if the data is of another kind."""
        return None

    def verify(self, run: Any) -> list[Finding]:
        """Takes a `Verification`, and returns the findings that a changed input would explain.

        It adds all others to the run.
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
