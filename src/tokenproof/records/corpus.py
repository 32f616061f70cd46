"""All inputs of a job: the plan for reading them, and digests that show when they change."""

import threading
from pathlib import Path
from typing import Literal, NamedTuple, Self

from tokenproof.core.files import sha256_file, system_errors
from tokenproof.core.report import Error, Where
from tokenproof.records.local import LocalUnit
from tokenproof.records.options import FindCut, ReadOptions
from tokenproof.records.parts import FILE_OVERHEAD_BYTES, FileUnit
from tokenproof.records.reader import Reader, Span
from tokenproof.records.sources import Source, stamp_of

BLOCK_BYTES = 2_000_000


class Digest(NamedTuple):
    """SHA-256 of an input's bytes or, where they were not all read, of its documents."""

    sha256: str
    of: Literal["bytes", "documents"]


class Corpus:
    """The plan depends on the inputs and the options alone, never on who does the work."""

    def __init__(
        self, sources: list[Source], options: ReadOptions, find_cut: FindCut, block_scale: float = 1
    ) -> None:
        self.sources = sources
        self.options = options
        self.reader = Reader(options, find_cut, int(BLOCK_BYTES * block_scale))
        self._local = self._local_units()
        taken = {number for unit in self._local.values() for number in unit.sources}
        self._files = {n: source for n, source in enumerate(sources) if n not in taken}
        self._file_digests: dict[int, str] = {}
        self._hash_failure: Error | None = None
        self._closed = threading.Event()
        self._hasher = threading.Thread(target=self._hash_files, daemon=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._closed.set()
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

    def keep_copy_in(self, folder: Path) -> None:
        """Allow a second pass over pipes and iterables, at the cost of their size on disk."""
        for unit in self._local.values():
            unit.keep_copy_in(folder)

    def units(self) -> list[FileUnit | LocalUnit]:
        """Small files are grouped and large ones cut, so that units are about one block each."""
        units: list[FileUnit | LocalUnit] = []
        group: list[tuple[Source, Span]] = []
        room = 0
        for number, source in enumerate(self.sources):
            if number not in self._files:
                units += [self._local[number]] if number in self._local else []
                room = 0
            elif (size := source.size or 0) > self.reader.block_bytes:
                units += [FileUnit([(source, s)]) for s in self._cut(number, source)]
                room = 0
            else:
                if size >= room or group[-1][0].split != source.split:
                    group, room = [], self.reader.block_bytes * 3 // 4
                    units.append(FileUnit(group))
                group.append((source, Span(number, 0, size)))
                room -= size + FILE_OVERHEAD_BYTES
        return units

    def start_hashing(self) -> None:
        """Hash the files beside the work on them. Call it after workers have been forked."""
        if self._hasher.ident is None:
            self._hasher.start()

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
        self._hasher.join()
        if self._hash_failure:
            raise self._hash_failure
        found |= {n: Digest(sha256, "bytes") for n, sha256 in self._file_digests.items()}
        self._require_unchanged()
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

    def _cut(self, number: int, source: Source) -> list[Span]:
        assert source.path
        with system_errors(source.name), source.path.open("rb") as file:
            return self.reader.spans(file, number, source)

    def _hash_files(self) -> None:
        try:
            for number, source in self._files.items():
                if source.path and not self._closed.is_set():
                    self._file_digests[number] = sha256_file(source.path, self._closed)
        except Error as error:
            self._hash_failure = error

    def _require_unchanged(self) -> None:
        for source in self.sources:
            if source.path is None or source.size is None:
                continue
            with system_errors(source.name):
                if stamp_of(source.path.stat()) == source.stamp:
                    continue
            raise Error(
                "input-changed",
                "The file changed while it was being read.",
                Where(source.name),
                "Wait until it is written, then run the same command again.",
            )
