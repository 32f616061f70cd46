"""All inputs of a job: the plan for reading them, and digests that show when they change."""

import threading
from collections.abc import Callable, Container, Sequence
from functools import partial
from pathlib import Path
from typing import Literal, NamedTuple, Self, TypeAlias

from tokenproof.core.arguments import bad_argument
from tokenproof.core.files import system_errors
from tokenproof.core.report import Error
from tokenproof.records.local import LocalUnit
from tokenproof.records.options import FindCut, ReadOptions
from tokenproof.records.parts import FILE_OVERHEAD_BYTES, FileUnit
from tokenproof.records.reader import Reader, Span
from tokenproof.records.sources import Source, require_unchanged
from tokenproof.storage.paths import AnyPath, hash_files, overlapped
from tokenproof.storage.remote import RemotePath

BLOCK_BYTES = 2_000_000
_CLOSING_SECONDS = 3

Unit: TypeAlias = FileUnit | LocalUnit
HashFiles: TypeAlias = Callable[[Sequence[AnyPath], threading.Event], list[str]]


class Digest(NamedTuple):
    """SHA-256 of an input's bytes or, where they were not all read, of its documents."""

    sha256: str
    of: Literal["bytes", "documents"]


class Corpus:
    """The plan depends on the inputs and the options alone, never on who does the work."""

    def __init__(
        self,
        sources: list[Source],
        options: ReadOptions,
        find_cut: FindCut,
        block_scale: float = 1,
        hash_with: HashFiles = hash_files,
    ) -> None:
        self.sources = sources
        self.options = options
        self.reader = Reader(options, find_cut, int(BLOCK_BYTES * block_scale))
        self._local = self._local_units()
        taken = {number for unit in self._local.values() for number in unit.sources}
        self._files = {n: source for n, source in enumerate(sources) if n not in taken}
        self._file_digests: dict[int, str] = {}
        self._hash_with = hash_with
        self._to_hash: Container[int] = self._files
        self._hash_failure: Error | None = None
        self._closed = threading.Event()
        self._hasher = threading.Thread(target=self._hash_files, daemon=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._closed.set()
        if self._hasher.is_alive():  # It may be using a cluster that is about to be left.
            self._hasher.join(_CLOSING_SECONDS)
        for unit in self._local.values():
            unit.close()

    @property
    def is_repeatable(self) -> bool:
        return all(source.size is not None for source in self.sources)

    @property
    def total_bytes(self) -> int | None:
        return None if self._local else self._file_bytes()

    def is_small(self) -> bool:
        """Whether starting workers would cost more than they could save."""
        is_small = self._file_bytes() <= self.reader.block_bytes
        return is_small and all(unit.is_small() for unit in self._local.values())

    def keep_copy_in(self, folder: Path | None) -> None:
        """Allow a second pass over pipes and iterables, at the cost of their size on disk."""
        for unit in self._local.values():
            unit.keep_copy_in(folder)

    def file_units(self, needed_by: str, span_bytes: int | None = None) -> list[FileUnit]:
        """For work that is split before any of it is read."""
        self.require_files(needed_by)
        return [unit for unit in self.units(span_bytes) if isinstance(unit, FileUnit)]

    def require_files(self, needed_by: str) -> None:
        if self._local:
            raise bad_argument(
                f"{needed_by} needs inputs of known size, and cannot be used with --limit.",
                "Save a pipe or an iterable as files first.",
            )

    def units(self, span_bytes: int | None = None) -> list[Unit]:
        """Small files are grouped and large ones cut, so that units are about one block each."""
        span_bytes = span_bytes or self.reader.block_bytes
        least_cut = min(span_bytes, self.reader.block_bytes)
        large = [n for n, source in self._files.items() if (source.size or 0) > least_cut]
        is_remote = any(isinstance(self.sources[n].path, RemotePath) for n in large)
        cuts = overlapped(partial(self._cut, span_bytes), large, is_remote)
        units: list[Unit] = []
        group: list[tuple[Source, Span]] = []
        room = 0
        for number, source in enumerate(self.sources):
            if number not in self._files:
                units += [self._local[number]] if number in self._local else []
                room = 0
            elif (size := source.size or 0) > least_cut:
                units += [FileUnit([(source, span)]) for span in next(cuts)]
                room = 0
            else:
                if size >= room or group[-1][0].split != source.split:
                    group, room = [], least_cut * 3 // 4
                    units.append(FileUnit(group))
                group.append((source, Span(number, 0, size)))
                room -= size + FILE_OVERHEAD_BYTES
        return units

    def start_hashing(self) -> None:
        """Hash the files beside the work on them. Call it after workers have been forked."""
        if self._hasher.ident is None:
            self._hasher.start()

    def hash_only(self, numbers: Container[int]) -> None:
        """For one share of a job. It learns the other files' digests from the other shares."""
        self._to_hash = numbers

    def learn_digests(self, digests: dict[int, str]) -> None:
        self._file_digests.update(digests)

    def file_digests(self) -> dict[int, str]:
        """By source, of the regular files that were hashed here or learnt."""
        self.start_hashing()
        self._hasher.join()
        if self._hash_failure:
            raise self._hash_failure
        return self._file_digests

    def digests(self) -> list[Digest]:
        """One for each source. Pipes and iterables that were not yet read are read for it."""
        self.start_hashing()
        found = {}
        for unit in self._local.values():
            if len(unit.digests) < len(unit.sources):
                for _ in unit:
                    pass
            for number, source in unit.sources.items():
                whole = unit.limit is None and source.records is None
                # A source that broke off has no digest, and so equals no recorded one.
                found[number] = Digest(
                    unit.digests.get(number, ""), "bytes" if whole else "documents"
                )
        found |= {n: Digest(sha256, "bytes") for n, sha256 in self.file_digests().items()}
        require_unchanged(self.sources)
        return [found[number] for number in range(len(self.sources))]

    def _local_units(self) -> dict[int, LocalUnit]:
        """Keyed by their first source. A limit counts through all the training inputs."""
        units = {}
        limited = {}
        for number, source in enumerate(self.sources):
            if self.options.limit is not None and source.split == "train":
                limited[number] = source
            elif source.size is None:
                units[number] = LocalUnit(self.reader, {number: source}, None)
        if limited:
            units[min(limited)] = LocalUnit(self.reader, limited, self.options.limit)
        return units

    def _file_bytes(self) -> int:
        return sum(source.size or 0 for source in self._files.values())

    def _cut(self, span_bytes: int, number: int) -> list[Span]:
        source = self.sources[number]
        with system_errors(source.name), source.file.open("rb") as file:
            return self.reader.spans(file, number, source, span_bytes)

    def _hash_files(self) -> None:
        numbers = [number for number in self._files if number in self._to_hash]
        try:
            digests = self._hash_with([self.sources[n].file for n in numbers], self._closed)
            self._file_digests.update(zip(numbers, digests, strict=False))
        except Error as error:
            self._hash_failure = error
