"""All inputs of a job: where they can be cut, and digests that show when they change."""

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from copy import copy
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self, TypeAlias, TypeVar

from tokenproof.base.arguments import bad_argument
from tokenproof.base.files import system_errors
from tokenproof.base.findings import Error
from tokenproof.base.hints import Hint, subject
from tokenproof.base.storage.paths import AnyPath, hash_files, overlapped
from tokenproof.inputs.chunks import FILE_OVERHEAD_BYTES, Chunk, FileSegment, ParsedChunk, Tallied
from tokenproof.inputs.input import Input, require_unchanged
from tokenproof.inputs.ledger import Ledger
from tokenproof.inputs.local import LocalSegment
from tokenproof.inputs.reader import Reader, Span

Converted = TypeVar("Converted")

_CLOSING_SECONDS = 3

# Input that can be read without reading what comes before it.
Segment: TypeAlias = FileSegment | LocalSegment
HashFiles: TypeAlias = Callable[[Sequence[AnyPath], threading.Event], list[str]]


class Digest(NamedTuple):
    """SHA-256 of an input's bytes or, where they were not all read, of its documents."""

    sha256: str
    of: Literal["bytes", "documents"]


class RecordPlace(NamedTuple):
    """The number of an input, and of a record and its line in that input."""

    file: int
    number: int
    line: int | None


class Corpus:
    """The inputs in order, with the reader for them. An input's number is its place here."""

    def __init__(
        self, inputs: list[Input], reader: Reader, hash_with: HashFiles = hash_files
    ) -> None:
        self.inputs = inputs
        self.reader = reader
        self.on_error = reader.options.on_error
        self._local = self._local_segments()
        taken = {number for segment in self._local.values() for number in segment.inputs}
        self._files = {n: each for n, each in enumerate(inputs) if n not in taken}
        self._file_digests: dict[int, str] = {}
        self._hash_with = hash_with
        self._closed = threading.Event()
        self._hasher: threading.Thread | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._closed.set()
        if self._hasher:  # It may be using a cluster that is about to be left.
            self._hasher.join(_CLOSING_SECONDS)
        for segment in self._local.values():
            segment.close()

    @property
    def files(self) -> list[AnyPath]:
        return [each.file for each in self.inputs if each.size is not None]

    @property
    def is_repeatable(self) -> bool:
        return all(each.size is not None for each in self.inputs)

    @property
    def total_bytes(self) -> int | None:
        return None if self._local else self._file_bytes()

    def is_small(self) -> bool:
        """Whether starting workers would cost more than they could save."""
        is_small = self._file_bytes() <= self.reader.block_bytes
        return is_small and all(segment.is_small() for segment in self._local.values())

    def keep_copy_in(self, folder: Path | None) -> None:
        """Allow a second pass over pipes and iterables, at the cost of their size on disk."""
        for segment in self._local.values():
            segment.keep_copy_in(folder)

    def hold_out_validation_documents(self) -> None:
        """Read the validation documents, so that their copies are left out of training."""
        numbers = [number for number, each in enumerate(self.inputs) if each.split == "val"]
        segments: list[Segment] = [self._local[n] for n in numbers if n in self._local]
        for number in numbers:
            if file := self._files.get(number):
                segments.append(FileSegment([Span(file, number, 0, file.size or 0)]))
        keys: set[bytes] = set()
        for chunk in chain.from_iterable(segment.chunks(self.reader) for segment in segments):
            if not (parsed := chunk.parse(self.reader)).fragment:
                keys.update(map(self.reader.key_of, parsed.records))
        self.reader.held_out = frozenset(keys - {b""})

    def ledger(self, on_rejection: Callable[[bytes], None] = lambda _: None) -> Ledger:
        return Ledger(self.inputs, self.reader, on_rejection)

    def read(self, ledger: Ledger) -> Iterator[ParsedChunk[list[Any]]]:
        """Every chunk, parsed in this process. A bad record raises, or is counted in `ledger`."""
        chunks = (chunk for segment in self.segments() for chunk in segment.chunks(self.reader))
        return ledger.accepted(chunk.parse(self.reader) for chunk in chunks)

    def each_record(
        self, ledger: Ledger, convert: Callable[[str, str], Converted]
    ) -> Iterator[tuple[RecordPlace, Converted]]:
        """Every record with its place. `convert` takes the input's form and the record's text."""
        for segment in self.segments():
            for chunk in segment.chunks(self.reader):
                for number, block in chunk.blocks:
                    parsed = Chunk(chunk.split, [(number, block)]).parse(self.reader)
                    [(_, tally)] = parsed.tallies
                    before, lines = copy(ledger.accounts[number]), tally.document_lines
                    converted = parsed.converted(partial(convert, tally.form))
                    ledger.add(parsed)
                    for place, record in enumerate(converted):
                        line = before.lines + lines[place] if lines else None
                        yield RecordPlace(number, before.records + place, line), record
                ledger.add(Tallied(failure=chunk.failure))

    def file_segments(self, needed_by: str, span_bytes: int | None = None) -> list[FileSegment]:
        """The segments of regular files, for work that is divided before any of it is read."""
        self.require_files(needed_by)
        return [each for each in self.segments(span_bytes) if isinstance(each, FileSegment)]

    def require_files(self, needed_by: str) -> None:
        if self._local:
            raise bad_argument(
                Hint(
                    "{} needs inputs of known size, and cannot be used with {--limit}.",
                    subject(needed_by),
                ),
                "Save a pipe or an iterable as files first.",
            )

    def segments(self, span_bytes: int | None = None) -> list[Segment]:
        """Group small files and cut large ones, into about one chunk each where a format allows."""
        span_bytes = span_bytes or self.reader.block_bytes
        least_cut = min(span_bytes, self.reader.block_bytes)
        large = [n for n, each in self._files.items() if (each.size or 0) > least_cut]
        cuts = overlapped(
            partial(self._cut, span_bytes), large, (self.inputs[n].file for n in large)
        )
        segments: list[Segment] = []
        group: list[Span] = []
        room = 0
        for number, each in enumerate(self.inputs):
            if number not in self._files:
                segments += [self._local[number]] if number in self._local else []
                room = 0
            elif (size := each.size or 0) > least_cut:
                segments += [FileSegment([span]) for span in next(cuts)]
                room = 0
            else:
                if size >= room or group[-1].input.split != each.split:
                    group, room = [], least_cut * 3 // 4
                    segments.append(FileSegment(group))
                group.append(Span(each, number, 0, size))
                room -= size + FILE_OVERHEAD_BYTES
        return segments

    def start_hashing(self, numbers: Iterable[int] | None = None) -> None:
        """Hash files on a thread, beside the work on them. Call it after forking any workers."""

        def hash_ahead() -> None:
            with suppress(Error):  # `file_digests` tries again, and raises it there.
                self._hash(numbers)

        if self._hasher is None:
            self._hasher = threading.Thread(target=hash_ahead, daemon=True)
            self._hasher.start()

    def learn_digests(self, digests: dict[int, str]) -> None:
        """Take digests that another process has computed, instead of reading those files."""
        self._file_digests.update(digests)

    def file_digests(self, numbers: Iterable[int] | None = None) -> dict[int, str]:
        """SHA-256 of the regular files with these numbers, or of all."""
        if self._hasher:
            self._hasher.join()
        return self._hash(numbers)

    def digests(self) -> list[Digest]:
        """One for each input. Pipes and iterables that were not yet read are read for it."""
        found = {}
        for segment in self._local.values():
            if len(segment.digests) < len(segment.inputs):
                for _ in segment.chunks(self.reader):
                    pass
            for number, each in segment.inputs.items():
                whole = segment.limit is None and each.records is None
                # An input that broke off has no digest, and so equals no recorded one.
                found[number] = Digest(
                    segment.digests.get(number, ""), "bytes" if whole else "documents"
                )
        found |= {n: Digest(sha256, "bytes") for n, sha256 in self.file_digests().items()}
        require_unchanged(self.inputs)
        return [found[number] for number in range(len(self.inputs))]

    def _local_segments(self) -> dict[int, LocalSegment]:
        """The segments that only this process can read, by their first input.

        Under --limit, all training inputs form one.
        """
        segments, limited, limit = {}, {}, self.reader.options.limit
        for number, each in enumerate(self.inputs):
            if limit is not None and each.split == "train":
                limited[number] = each
            elif each.size is None:
                segments[number] = LocalSegment(self.reader, {number: each}, None)
        if limited:
            segments[min(limited)] = LocalSegment(self.reader, limited, limit)
        return segments

    def _file_bytes(self) -> int:
        return sum(each.size or 0 for each in self._files.values())

    def _cut(self, span_bytes: int, number: int) -> list[Span]:
        each = self.inputs[number]
        with system_errors(each.name), each.file.open("rb") as file:
            return self.reader.spans(file, Span(each, number, 0, each.size or 0), span_bytes)

    def _hash(self, numbers: Iterable[int] | None) -> dict[int, str]:
        wanted = list(self._files if numbers is None else numbers)
        if missing := [number for number in wanted if number not in self._file_digests]:
            digests = self._hash_with([self.inputs[n].file for n in missing], self._closed)
            if self._closed.is_set():
                return {}
            self._file_digests.update(zip(missing, digests, strict=True))
        return {number: self._file_digests[number] for number in wanted}
