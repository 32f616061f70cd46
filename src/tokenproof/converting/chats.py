"""Converting chat data. Packed rows stay as they are, less their excluded sequences."""

from collections.abc import Iterator
from contextlib import ExitStack, closing
from itertools import pairwise
from typing import Any

import msgspec
import numpy as np

from tokenproof.converting.parts import Part
from tokenproof.converting.recipe import ConvertRecipe, Tokenizer
from tokenproof.core.report import Error, Report
from tokenproof.datasets.chat import ChatFolder
from tokenproof.datasets.converted import Lineage
from tokenproof.jobs.manifest import CONVERTED_CHAT, OLD_READING
from tokenproof.jobs.workspace import Staging
from tokenproof.layouts.chat import file_names
from tokenproof.layouts.chat_rows import Rows
from tokenproof.layouts.stored import StoredEnds, documents_at
from tokenproof.recipes.chat.settings import ChatSettings
from tokenproof.recipes.chat.writing import SplitWriter

# Joined data must agree on these, or a model would be trained on two formats.
_SHARED = {
    "template": "chat templates",
    "eot": "stop tokens",
    "pack": "packing",
}


class Settings(ChatSettings, frozen=True, kw_only=True):
    """Those of the first source, and a digest of the excluded sequences."""

    exclude: str | None = None


class ChatConversion(ConvertRecipe):
    name = CONVERTED_CHAT
    settings: Settings

    def __init__(
        self,
        parts: list[Part],
        lineage: Lineage,
        tokenizer: Tokenizer,
        layout: str,
        exclude: str | None,
    ) -> None:
        folders = [p.documents.folder for p in parts if isinstance(p.documents.folder, ChatFolder)]
        dtype = np.dtype(folders[0].contents.dtype).newbyteorder("<")
        super().__init__(parts, lineage, tokenizer, dtype)
        for first, other in pairwise(folders):
            for setting, what in _SHARED.items():
                if getattr(first.settings, setting) != getattr(other.settings, setting):
                    cause = f"{first.path} and {other.path} differ in their {what}."
                    raise Error("files-differ", cause, hint="Prepare them alike.")
        lengths = [folder.settings.max_length or 0 for folder in folders]
        longest = max(lengths) if all(lengths) else None
        changes: dict[str, Any] = {"layout": layout, "max_length": longest}
        changes[OLD_READING] = msgspec.UNSET
        self.settings = Settings(
            **msgspec.structs.asdict(folders[0].settings) | changes, exclude=exclude
        )
        self._pad_id = folders[0].contents.pad_id

    def holds_ids(self, name: str) -> bool:
        layout, is_packed = self.settings.layout, self.settings.pack
        return any(name in file_names(layout, split, is_packed) for split in self._splits)

    def copy(
        self, groups: Iterator[tuple[Part, range]], out: Staging
    ) -> tuple[dict[str, Any], Report]:
        with ExitStack() as stack:
            writers = {
                s: stack.enter_context(closing(SplitWriter(s, self.settings, self.dtype, out)))
                for s in self._splits
            }
            for part, documents in groups:
                if not self.settings.pack:
                    writers[part.split].add(_kept_sequences(part, documents))
                elif rows := _kept_rows(part, documents):
                    writers[part.split].write(rows)
            counts = {split: writer.finish() for split, writer in writers.items()}
        for split, own in counts.items():
            own.conversations = sum(_conversations(p) for p in self.parts if p.split == split)
        return {"pad_id": self._pad_id, "splits": msgspec.to_builtins(counts)}, Report()


def _kept_sequences(part: Part, documents: range) -> Rows:
    assert part.documents.chats
    sequences = part.documents.chats.sequences(documents.start, documents.stop)
    kept = sequences.take(part.kept(documents) - documents.start)
    return kept._replace(sources=kept.sources + part.first_record)


def _kept_rows(part: Part, documents: range) -> Rows | None:
    """The rows that end in these sequences, if anything is left of them."""
    stored = part.documents.chats
    assert stored and stored.row_ends
    sequences = np.array([documents.start, documents.stop])
    first, stop = documents_at(StoredEnds(stored.row_ends), sequences).tolist()
    edges = stored.row_bounds(first, stop)
    whole = range(int(edges[0]), int(edges[-1]))
    if not len(kept := part.kept(whole)):
        return None
    return _kept_sequences(part, whole)._replace(row_offsets=np.unique(kept.searchsorted(edges)))


def _conversations(part: Part) -> int:
    return len(np.unique(part.records(part.kept(range(len(part.documents))))))
