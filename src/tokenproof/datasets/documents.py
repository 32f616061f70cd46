"""One split of a dataset as numbered documents, each with its ids and its source."""

import hashlib
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from tokenproof.core.files import system_errors
from tokenproof.core.report import Error, Where
from tokenproof.core.source import Source
from tokenproof.datasets.chat import ChatFolder
from tokenproof.datasets.delimiters import Delimiter, evident_delimiter, with_documents
from tokenproof.datasets.ids import IdDataset
from tokenproof.datasets.provenance import Origins
from tokenproof.datasets.reading import Reading
from tokenproof.datasets.token_folder import TokenFolder
from tokenproof.layouts.chat import StoredChats
from tokenproof.layouts.stored import SLICE_ITEMS, FileArray, Positions, StoredTokens
from tokenproof.recipes.tokens.sources import sources_name

# A larger index takes too long to read for one answer, and is left to `verify`.
MOST_CHECKED_BYTES = 256_000_000


class Documents:
    """The documents of chat data are its sequences. `eot` is for files without an index."""

    def __init__(self, dataset: IdDataset, split: str, eot: int | None = None) -> None:
        self.dataset, self.name, self.eot = dataset, str(dataset.path), eot
        self.folder: TokenFolder | ChatFolder | None
        self.chats: StoredChats | None = None
        self._is_index_checked = False
        if isinstance(dataset, ChatFolder):
            self.folder, self.split, self.chats = dataset, split, dataset.split(split)
            self.tokens = self.chats.tokens
        else:
            self.folder, self.split = dataset.folder, dataset.split_name(split)
            self.tokens = dataset.open(self.split)

    def __len__(self) -> int:
        return len(self.indexed.ends or ())

    @cached_property
    def indexed(self) -> StoredTokens:
        """Where there is no index, this reads every id to find the delimiters."""
        if self.tokens.ends is not None:
            return self.tokens
        return with_documents(self.tokens, delimiter_of(self.tokens, self.eot, self.name))

    def require_sound_index(self) -> None:
        """A damaged index, or list of rows or sources, would name the wrong documents and lines."""
        if self._is_index_checked:
            return
        ends = self.tokens.ends
        if ends is not None and 8 * len(ends) <= MOST_CHECKED_BYTES:
            ends.check()
            if self.folder:
                self.folder.require_index_hashes(self.split)
        self._is_index_checked = True

    def span(self, document: int) -> tuple[int, int]:
        start, stop = self.indexed.bounds(document, document + 1).tolist()
        return start, stop

    def sha256(self, document: int) -> str:
        """Of its ids as little-endian uint32, so that it is the same for any width."""
        (start, stop), digest = self.span(document), hashlib.sha256()
        for first in range(start, stop, SLICE_ITEMS):
            ids = self.tokens.read(first, min(stop, first + SLICE_ITEMS), exact=True)
            digest.update(ids.astype("<u4").data)
        return digest.hexdigest()

    def sources(self, documents: Sequence[int], read_inputs: bool = True) -> list[Source]:
        """Raises if an input has changed. Without `read_inputs`, there are no lines or ids."""
        self.require_sound_index()
        if (records := self.records(read_inputs)) is None:
            return [Source()] * len(documents)
        return self._origins.sources(records[np.array(documents, np.int64)], read_inputs)

    def entries(
        self, documents: Sequence[int], names_dataset: bool, read_inputs: bool = True
    ) -> list[dict[str, Any]]:
        """Their lines in a document list."""
        return [
            {"document": document, "split": self.split}
            | ({"dataset": self.name} if names_dataset else {})
            | {"sha256": self.sha256(document)}
            | {key: value for key, value in source._asdict().items() if value is not None}
            for document, source in zip(
                documents, self.sources(documents, read_inputs), strict=True
            )
        ]

    def records(self, read_inputs: bool) -> Positions | None:
        """The record of each document. It may be remote, and then can only be indexed."""
        if self.folder is None:
            return None
        if self.chats:
            return self.chats.sources.values
        entries = [e for e in self.folder.manifest.outputs if e.name == sources_name(self.split)]
        if not entries:
            return self._records_found_again if read_inputs else None
        with system_errors(self.folder.path):
            records = FileArray.of(self.folder.paths_of(entries)[0], np.dtype("<i8"))
        records.require_length(len(self), "the index")
        return records.values

    @cached_property
    def _origins(self) -> Origins:
        assert self.folder
        return Origins(self.folder)

    @cached_property
    def _records_found_again(self) -> Positions | None:
        origin = self._origins.each[0]
        assert self.folder and origin
        by_split = origin.records_by_split(self.folder.settings.val)
        return by_split[self.split] if by_split and len(by_split[self.split]) == len(self) else None


def documents_of(dataset: IdDataset, split: str, reading: Reading) -> Documents:
    """With a sound index, or else with the delimiter that `reading` finds in the ids."""
    documents = Documents(dataset, split)
    if documents.tokens.ends is not None:
        documents.tokens.ends.check()
        return documents
    delimiter = reading.delimiter(documents.tokens)
    if not (delimiter and any(delimiter.id in ids for _, ids in documents.tokens.slices())):
        raise _no_boundaries(documents.name)
    documents.eot = delimiter.id
    return documents


def delimiter_of(stored: StoredTokens, eot: int | None, name: str) -> Delimiter:
    if (token := evident_delimiter(stored) if eot is None else eot) is None:
        raise _no_boundaries(name)
    return Delimiter.placed(token, stored)


def _no_boundaries(name: str) -> Error:
    message = "No index or evident delimiter says where documents begin."
    return Error("delimiter-unknown", message, Where(name), "Pass --eot with its id.")
