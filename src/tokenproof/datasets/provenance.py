"""From a document of a prepared folder to the input, record, line and id that it came from."""

import os
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from tokenproof.core.arrays import grouped, offsets_from
from tokenproof.core.report import Error, Where
from tokenproof.core.source import Source
from tokenproof.core.wording import from_here
from tokenproof.datasets.chat import ChatFolder
from tokenproof.datasets.converted import OriginEntry
from tokenproof.datasets.inputs import locate
from tokenproof.datasets.token_folder import TokenFolder
from tokenproof.encoders.cuts import cut_between_characters
from tokenproof.jobs.manifest import InputEntry
from tokenproof.layouts.stored import Positions
from tokenproof.recipes.tokens.reference import is_held_out
from tokenproof.recipes.tokens.settings import SPLITS
from tokenproof.recipes.tokens.sources import HeldOutFlags
from tokenproof.records import doubts
from tokenproof.records.corpus import Corpus
from tokenproof.records.input import Input, file_input
from tokenproof.records.lookup import RecordLookup
from tokenproof.records.options import ReadOptions, RecordOptions
from tokenproof.records.reader import Reader
from tokenproof.storage.paths import AnyPath, is_url


class Origin:
    """The inputs of one `prepare`. Records are numbered through all of them, from 0."""

    def __init__(self, folder: AnyPath, entries: list[InputEntry], options: ReadOptions) -> None:
        self.folder, self.entries, self.options = folder, entries, options
        self._firsts = offsets_from([entry.records for entry in entries])
        self._lookups: dict[int, tuple[Input, RecordLookup]] = {}

    @property
    def records(self) -> int:
        return int(self._firsts[-1])

    def sources(self, records: Sequence[int], read_inputs: bool = True) -> list[Source]:
        """Lines and ids come from the inputs that are there. Raises if one of those has changed."""
        places, wanted = [], defaultdict(set)
        for record in records:
            number = int(np.searchsorted(self._firsts, record, "right")) - 1
            places.append((number, record - int(self._firsts[number])))
            wanted[number].add(places[-1][1])
        sources: dict[tuple[int, int], Source] = {}
        for number, own in wanted.items():
            if not 0 <= number < len(self.entries):
                continue
            entry, file = self.entries[number], self._found(number)
            name = _shown(entry, file)
            lookup = self._lookup(number, file) if file and read_inputs else None
            found = lookup.find(own) if lookup else {}
            sources |= {(number, n): Source(name, n, *found.get(n, ())) for n in own}
        return [sources.get(place, Source()) for place in places]

    def records_by_split(self, val: float | None) -> dict[str, Positions] | None:
        """What a folder of 0.2.0 does not record. None if that takes an input which is gone."""
        if val is None and not any(entry.rejected for entry in self.entries):
            train = sum(entry.records for entry in self.entries if entry.split == "train")
            return {"train": np.arange(train), "val": np.arange(train, self.records)}
        if self._all_unchanged is None:
            return None
        flags, found = HeldOutFlags(), []
        with self._corpus(self._all_unchanged) as corpus:
            for chunk in corpus.read(corpus.ledger()):
                texts, is_val = chunk.records, chunk.split == "val"
                held_out = [is_held_out(text, val) if val else is_val for text in texts]
                found.append(flags.sources(chunk, held_out))
        return {split: np.concatenate([each[split] for each in found]) for split in SPLITS}

    def _found(self, number: int) -> Input | None:
        [path] = locate([entry := self.entries[number]], self.folder)
        return file_input(path, entry.split) if path else None

    def _lookup(self, number: int, file: Input) -> RecordLookup | None:
        if number not in self._lookups or self._lookups[number][0].stamp != file.stamp:
            if self.entries[number].sha256_of == "bytes":
                self._require_unchanged([self.entries[number]], [file], has_limit=False)
            elif self._all_unchanged is None:  # A limit counts through all inputs.
                return None
            self._lookups[number] = file, RecordLookup(file, self.options, cut_between_characters)
        return self._lookups[number][1]

    @cached_property
    def _all_unchanged(self) -> list[Input] | None:
        files = list(filter(None, map(self._found, range(len(self.entries)))))
        if len(files) < len(self.entries):
            return None
        self._require_unchanged(self.entries, files, has_limit=True)
        return files

    def _require_unchanged(
        self, entries: list[InputEntry], files: list[Input], has_limit: bool
    ) -> None:
        with self._corpus(files) if has_limit else Corpus(files, Reader(ReadOptions())) as corpus:
            digests = corpus.digests()
        for entry, file, digest in zip(entries, files, digests, strict=True):
            if digest.sha256 != entry.sha256:
                cause = "This input has changed since the data was prepared, so its lines differ."
                hint = "Restore it, or move it away to get only the numbers of its records."
                raise Error("input-changed", cause, Where(file.name), hint)

    def _corpus(self, files: list[Input]) -> Corpus:
        return Corpus(files, Reader(self.options, cut_between_characters, settled=doubts.ALL))


def _shown(entry: InputEntry, found: Input | None) -> str:
    """An input that was given by a relative path is named by one, from the working folder."""
    if found is None or entry.path is None:
        return entry.path or entry.name
    is_relative = not (os.path.isabs(entry.path) or is_url(entry.path))
    return os.path.relpath(found.name) if is_relative else from_here(found.name)


def origins_of(folder: TokenFolder | ChatFolder) -> list[OriginEntry]:
    if folder.manifest.is_converted:
        return folder.lineage.origins
    return [OriginEntry(RecordOptions.of(folder.settings), folder.manifest.inputs)]


class Origins:
    """All that a folder's documents came from. Only a converted folder has more than one."""

    def __init__(self, folder: TokenFolder | ChatFolder) -> None:
        self._entries = origins_of(folder)
        self._firsts = offsets_from([entry.records for entry in self._entries])
        self.each = [e.options and Origin(folder.path, e.inputs, e.options) for e in self._entries]

    def sources(self, records: Positions, read_inputs: bool) -> list[Source]:
        found: dict[int, Source] = {}
        for number, places in grouped(np.searchsorted(self._firsts[1:], records, "right")):
            if number < len(self.each):
                own = (records[places] - self._firsts[number]).tolist()
                found |= zip(places.tolist(), self._sources(number, own, read_inputs), strict=True)
        return [found.get(place, Source()) for place in range(len(records))]

    def _sources(self, number: int, records: list[int], read_inputs: bool) -> list[Source]:
        if origin := self.each[number]:
            return origin.sources(records, read_inputs)
        dataset = self._entries[number].inputs[0]
        return [Source(from_here(dataset.path or dataset.name), record) for record in records]
