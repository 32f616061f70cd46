"""Traces a stored document back to the input, record, line and id that it came from."""

import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from tokenproof.base.arrays import grouped, offsets_from
from tokenproof.base.findings import Error, Finding, Where
from tokenproof.base.source import Source
from tokenproof.base.storage.paths import (
    FIRST_CONTACT_SECONDS,
    AnyPath,
    is_url,
    overlapped,
    recorded_places,
)
from tokenproof.base.storage.remote import RemotePath
from tokenproof.base.wording import from_here
from tokenproof.dataset.stored import (
    CountingIndex,
    DocumentIndex,
    MemoryIndex,
    Positions,
    StoredIndex,
)
from tokenproof.inputs import ambiguities
from tokenproof.inputs.corpus import Corpus
from tokenproof.inputs.input import Input, file_input, printable
from tokenproof.inputs.lookup import RecordLookup
from tokenproof.inputs.options import RecordOptions, cut_between_characters
from tokenproof.inputs.reader import Reader
from tokenproof.jobs import older
from tokenproof.jobs.manifest import InputEntry


def sources_name(split: str) -> str:
    """The file with the number of each document's record."""
    return f"{split}.sources"


class OriginEntry(msgspec.Struct):
    """The inputs of one `prepare` run. Without `options`, they are another tool's token files."""

    options: RecordOptions | None
    inputs: list[InputEntry]

    @property
    def records(self) -> int:
        return sum(entry.records for entry in self.inputs)

    @classmethod
    def of_files(cls, split: str, records: Mapping[AnyPath, int]) -> "OriginEntry":
        """The origin for another tool's files. `records` has each file's document or row count."""
        inputs = []
        for path, number in records.items():
            entry = InputEntry(
                name=printable(path.name),
                split=split,
                path=printable(path),
                relative_path=None,
                bytes=None,
                sha256="",
                sha256_of="bytes",
                records=number,
                documents=number,
                rejected=0,
                repaired=0,
            )
            inputs.append(entry)
        return cls(None, inputs)


class History:
    """Where one split's documents came from. Records count from 0 through all the origins."""

    def __init__(
        self,
        folder: AnyPath,
        origins: list[OriginEntry],
        records: DocumentIndex | None,
        split: str = "train",
        val: float | None = None,
        is_reordered: bool = False,
    ) -> None:
        # Whether `convert` has shuffled the documents, so that their records do not ascend.
        self.is_reordered = is_reordered
        self.folder, self.origins = folder, origins
        self._records, self._split, self._val = records, split, val
        self._inputs = [Origin(folder, origin) for origin in origins]
        self._firsts = offsets_from([origin.records for origin in origins])

    @property
    def is_stored(self) -> bool:
        return self._records is not None

    def records(self, documents: int) -> DocumentIndex | None:
        """The record number of each document. None unless exactly `documents` are known."""
        if isinstance(self._records, StoredIndex):
            self._records.array.require_length(documents, "the index")
        records = self._records if self._records is not None else self._records_found_again
        return records if records is not None and len(records) == documents else None

    def sources_of(
        self, records: Positions, findings: list[Finding] | None, lines: bool
    ) -> list[Source]:
        """The source of each record. Warnings go to `findings`, or else to `warnings.warn`."""
        sources = [Source()] * len(records)
        for number, places in grouped(np.searchsorted(self._firsts, records, "right") - 1):
            if 0 <= number < len(self._inputs):
                found = self._inputs[number].sources(records[places] - self._firsts[number], lines)
                for place, source in zip(places.tolist(), found, strict=True):
                    sources[place] = source
        for warning in chain.from_iterable(origin.changed.values() for origin in self._inputs):
            if findings is None:
                warnings.warn(str(warning), stacklevel=4)
            elif warning not in findings:
                findings.append(warning)
        return sources

    @cached_property
    def _records_found_again(self) -> DocumentIndex | None:
        """Recompute the record numbers from the inputs, since release 0.2 did not store them."""
        origin = self._inputs[0]
        found = older.records_of_split(origin.entries, self._split, self._val, origin.whole_corpus)
        if isinstance(found, range):
            return CountingIndex(len(found), found.start)
        return None if found is None else MemoryIndex(found)


class Origin:
    """Reads chosen records of one `prepare`'s inputs again."""

    def __init__(self, folder: AnyPath, origin: OriginEntry) -> None:
        self.entries = origin.inputs
        # A warning for each input that was found to have changed.
        self.changed: dict[int, Finding] = {}
        self._folder, self._options = folder, origin.options
        self._firsts = offsets_from([entry.records for entry in self.entries])
        self._lookups: dict[int, tuple[Input, RecordLookup | None]] = {}
        self._latest: RecordLookup | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_lookups": {}, "_latest": None}

    def sources(self, records: Positions, lines: bool) -> list[Source]:
        """Each record's source. It has a line and an id only if its input is still unchanged."""
        sources = [Source()] * len(records)
        for number, places in grouped(np.searchsorted(self._firsts, records, "right") - 1):
            own = (records[places] - self._firsts[number]).tolist()
            file = self._file(number)
            lookup = self._lookup(number, file) if file and lines else None
            found = lookup.find(set(own)) if lookup else {}
            if self._latest and self._latest is not lookup:  # Only one keeps a parsed block.
                self._latest.latest = {}
            self._latest = lookup
            name = _name_to_show(self.entries[number], file)
            for place, record in zip(places.tolist(), own, strict=True):
                sources[place] = Source(name, record, *found.get(record, ()))
        return sources

    def whole_corpus(self) -> Corpus | None:
        """All the inputs, if they are there and unchanged."""
        files = [file for file in map(self._file, range(len(self.entries))) if file]
        if len(files) < len(self.entries) or not self._are_unchanged(dict(enumerate(files))):
            return None
        return self._corpus(files)

    def _file(self, number: int) -> Input | None:
        return locate([self.entries[number]], self._folder)[0] if self._options else None

    def _lookup(self, number: int, file: Input) -> RecordLookup | None:
        assert self._options
        if number not in self._lookups or self._lookups[number][0].stamp != file.stamp:
            # Under --limit, a digest covers the documents that were taken from all inputs.
            if self.entries[number].sha256_of == "bytes":
                is_unchanged = self._are_unchanged({number: file})
            else:
                is_unchanged = self.whole_corpus() is not None
            lookup = RecordLookup(file, self._options, cut_between_characters)
            if is_unchanged and self._options.documents != "file" and self._options.limit is None:
                # Up to release 0.3 a lone CR did not end a line, so its record numbers may differ.
                is_unchanged = not lookup.find({self.entries[number].records})
            self._lookups[number] = file, lookup if is_unchanged else None
        return self._lookups[number][1]

    def _are_unchanged(self, files: dict[int, Input]) -> bool:
        with self._corpus(list(files.values())) as corpus:
            digests = corpus.digests()
        message = "This input has changed since the data was prepared, so no lines are given."
        for (number, file), digest in zip(files.items(), digests, strict=True):
            self.changed.pop(number, None)
            if digest.sha256 != self.entries[number].sha256:
                hint = "Restore it to get them."
                warning = Finding("input-changed", "warning", message, Where(file.name), hint=hint)
                self.changed[number] = warning
        return self.changed.keys().isdisjoint(files)

    def _corpus(self, files: list[Input]) -> Corpus:
        assert self._options
        return Corpus(files, Reader(self._options, cut_between_characters, settled=ambiguities.ALL))


def locate(entries: Sequence[InputEntry], folder: AnyPath) -> list[Input | None]:
    """The inputs that a manifest names, where they are now. None for each that is gone."""
    refusing: set[str] = set()

    def find(entry: InputEntry) -> Input | None:
        is_remote = entry.path is not None and is_url(entry.path)
        path = _at_url(entry.path or "", refusing) if is_remote else _on_disk(entry, folder)
        return replace(file_input(path, entry.split), is_text=entry.is_text) if path else None

    urls = (RemotePath(entry.path) for entry in entries if entry.path and is_url(entry.path))
    return list(overlapped(find, entries, urls))


def _at_url(url: str, refusing: set[str]) -> RemotePath | None:
    """None if unreachable. A store that fails is added to `refusing`, and is not asked again."""
    store = "/".join(url.split("/")[:3])
    if store in refusing:
        return None
    try:
        status = RemotePath(url).status(FIRST_CONTACT_SECONDS)
    except FileNotFoundError:
        return None
    except Error:
        refusing.add(store)
        return None
    return RemotePath(url, status) if status else None


def _on_disk(entry: InputEntry, folder: AnyPath) -> Path | None:
    """Look relative to the folder first, since both may have moved, and then at the old path."""
    places = recorded_places(folder, entry.path, entry.relative_path) if entry.path else []
    found = [Path(place) for place in places if os.path.isfile(place)]
    # From another working folder, a relative path may lead to another file of the same name.
    if len(places) > 1 and not os.path.isabs(entry.path or ""):
        found = [p for p in found if str(p) == places[0] or p.stat().st_size == entry.bytes]
    same_size = (path for path in found if path.stat().st_size == entry.bytes)
    return next(same_size, found[0] if found else None)


def _name_to_show(entry: InputEntry, found: Input | None) -> str:
    """If the user gave a relative path, the name is relative to the current working folder."""
    if found is None or entry.path is None:
        return from_here(entry.path or entry.name)
    is_relative = not (os.path.isabs(entry.path) or is_url(entry.path))
    return os.path.relpath(found.name) if is_relative else from_here(found.name)
