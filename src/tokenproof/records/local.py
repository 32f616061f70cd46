"""Inputs that only this process can read: pipes, iterables, and anything under --limit."""

import hashlib
import pickle
import sys
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from itertools import chain, islice
from pathlib import Path
from typing import IO

from tokenproof.core.files import system_errors
from tokenproof.records import iterables
from tokenproof.records.batch import Batch, Unreadable
from tokenproof.records.parts import Entry, Part, entries_of, parts_of
from tokenproof.records.reader import Reader
from tokenproof.records.sources import Source
from tokenproof.records.streams import buffers_of


class DocumentDigest:
    """SHA-256 of an input's documents, each followed by 0xFF, and then of its bad record count."""

    def __init__(self) -> None:
        self.documents = 0
        self._digest = self._before_document = hashlib.sha256()
        self._bad_records = 0
        self._is_bad = self._is_dropped = False

    def update(self, batch: Batch) -> None:
        tally = batch.tally
        if tally.fragment is None:
            named = (
                text.encode() + (b"\xfe" + tally.ids[n].encode() if n in tally.ids else b"")
                for n, text in enumerate(batch.texts)
            )
            self._digest.update(b"".join([document + b"\xff" for document in named]))
            self.documents += tally.documents
            self._bad_records += len(tally.rejections)
            return
        if tally.fragment == "first":
            self._before_document, self._is_bad, self._is_dropped = (
                self._digest.copy(),
                False,
                False,
            )
        self._is_bad |= bool(tally.rejections)
        self._is_dropped |= not batch.texts
        self._digest.update("".join(batch.texts).encode())
        if tally.fragment == "last":
            self._digest.update(b"\xff")
            self._digest = self._before_document if self._is_dropped else self._digest
            self.documents += not self._is_dropped
            self._bad_records += self._is_bad

    def hexdigest(self) -> str:
        digest = self._digest.copy()
        digest.update(str(self._bad_records).encode())
        return digest.hexdigest()


class LocalUnit:
    """Sources read here, in order, and hashed as they pass.

    It can be gone through again after a break: files are read anew, and what came from a pipe
    or an iterable is replayed from a copy, if `keep_copy_in` was called.
    """

    def __init__(self, reader: Reader, sources: dict[int, Source], limit: int | None) -> None:
        self.sources = sources
        self.limit = limit
        self.digests: dict[int, str] = {}
        self._reader = reader
        self._is_repeatable = all(source.size is not None for source in sources.values())
        self._unread = self._read()
        self._copy: IO[bytes] | None = None

    def keep_copy_in(self, folder: Path | None) -> None:
        if not self._is_repeatable:
            self._copy = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115

    def close(self) -> None:
        if self._copy:
            self._copy.close()

    def is_small(self) -> bool:
        ahead = list(islice(self._unread, 2))
        self._unread = chain(ahead, self._unread)
        return len(ahead) < 2

    def __iter__(self) -> Iterator[Part]:
        if self._is_repeatable:
            unread, self._unread = self._unread, self._read()
            yield from unread
            return
        if self._copy:
            self._copy.seek(0)
            # The copy has no name, so nothing but this process can have written it.
            while self._copy.read(1):
                yield pickle.load(self._copy)
        # Not `yield from`: that would close the source when a pass is abandoned.
        while (part := next(self._unread, None)) is not None:
            if self._copy:
                self._copy.write(b"+")
                pickle.dump(part, self._copy)
            yield part

    def _read(self) -> Iterator[Part]:
        split = next(iter(self.sources.values())).split
        return parts_of(self._entries(), split, self._reader.block_bytes)

    def _entries(self) -> Iterator[Entry]:
        wanted = self.limit
        for number, source in self.sources.items():
            if wanted is None and source.records is None:
                raw = hashlib.sha256()
                yield from self._source_entries(number, source, raw)
                self.digests[number] = raw.hexdigest()
                continue
            digest = DocumentDigest()
            if wanted != 0:
                yield from self._parsed(self._source_entries(number, source), digest, wanted)
            self.digests[number] = digest.hexdigest()
            wanted = None if wanted is None else wanted - digest.documents

    def _parsed(
        self, entries: Iterator[Entry], digest: DocumentDigest, wanted: int | None
    ) -> Iterator[Entry]:
        for entry in entries:
            if isinstance(entry.block, Unreadable):
                yield entry
                return
            batch = entry.block.parse(self._reader.options)
            if wanted and not batch.fragment and digest.documents + len(batch.texts) >= wanted:
                batch.keep_first(wanted - digest.documents)
            digest.update(batch)
            yield entry._replace(block=batch)
            if digest.documents == wanted:
                return

    def _source_entries(
        self, number: int, source: Source, raw: "hashlib._Hash | None" = None
    ) -> Iterator[Entry]:
        reader = self._reader
        if source.records is not None:
            blocks = iterables.blocks(source.records, reader.options, reader.block_bytes)
            with system_errors(source.name):
                yield from entries_of(number, blocks)
            return
        with system_errors(source.name), ExitStack() as stack:
            file = stack.enter_context(source.path.open("rb")) if source.path else sys.stdin.buffer
            buffers = _hashed(buffers_of(file), raw) if raw else buffers_of(file)
            seekable = None if source.size is None or source.is_sequential else file
            yield from entries_of(number, reader.blocks(buffers, source.name, seekable))


def _hashed(buffers: Iterable[bytes], digest: "hashlib._Hash") -> Iterator[bytes]:
    for buffer in buffers:
        digest.update(buffer)
        yield buffer
