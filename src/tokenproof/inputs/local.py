"""Inputs that only this process can read: pipes, iterables, and anything under --limit."""

import hashlib
import pickle
import sys
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any

from tokenproof.base.files import system_errors
from tokenproof.inputs import whole
from tokenproof.inputs.batch import BadRecord, ParsedBlock, Unreadable
from tokenproof.inputs.chunks import Chunk, Entry, chunks_of, entries_of
from tokenproof.inputs.fields import id_of
from tokenproof.inputs.input import Input
from tokenproof.inputs.options import ReadOptions
from tokenproof.inputs.reader import Reader
from tokenproof.inputs.streams import buffers_of


class DocumentDigest:
    """SHA-256 of an input's documents, each followed by 0xFF, and then of its bad record count."""

    def __init__(self) -> None:
        self.documents = 0
        self._digest = self._before_document = hashlib.sha256()
        self._bad_records = 0
        self._is_bad = self._is_dropped = False

    def update(self, batch: ParsedBlock) -> None:
        tally = batch.tally
        if tally.fragment is None:
            named = (
                text.encode() + (b"\xfe" + tally.ids[n].encode() if n in tally.ids else b"")
                for n, text in enumerate(batch.records)
            )
            self._digest.update(b"".join([document + b"\xff" for document in named]))
            self.documents += tally.documents
            self._bad_records += len(tally.rejections)
            return
        if tally.fragment == "first":
            self._before_document = self._digest.copy()
            self._is_bad = self._is_dropped = False
        self._is_bad |= bool(tally.rejections)
        self._is_dropped |= not batch.records
        self._digest.update("".join(batch.records).encode())
        if tally.fragment == "last":
            self._digest.update(b"\xff")
            self._digest = self._before_document if self._is_dropped else self._digest
            self.documents += not self._is_dropped
            self._bad_records += self._is_bad

    def hexdigest(self) -> str:
        digest = self._digest.copy()
        digest.update(str(self._bad_records).encode())
        return digest.hexdigest()


class LocalSegment:
    """Inputs that this process reads in order, and hashes as it reads.

    A second pass is possible: files are read again, and what came from a pipe or an iterable is
    replayed from a copy, if `keep_copy_in` was called.
    """

    size = 0
    is_stream = False

    def __init__(self, reader: Reader, inputs: dict[int, Input], limit: int | None) -> None:
        self.inputs = inputs
        self.limit = limit
        self.digests: dict[int, str] = {}
        self._reader = reader
        self._is_repeatable = all(each.size is not None for each in inputs.values())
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

    def chunks(self, _: Reader) -> Iterator[Chunk]:
        if self._is_repeatable:
            unread, self._unread = self._unread, self._read()
            yield from unread
            return
        if self._copy:
            self._copy.seek(0)
            # The copy has no name, so nothing but this process can have written it.
            while self._copy.read(1):
                yield pickle.load(self._copy)
        # Not `yield from`: that would close the input when a pass is abandoned.
        while (chunk := next(self._unread, None)) is not None:
            if self._copy:
                self._copy.write(b"+")
                pickle.dump(chunk, self._copy)
            yield chunk

    def _read(self) -> Iterator[Chunk]:
        split = next(iter(self.inputs.values())).split
        return chunks_of(self._entries(), split, self._reader.block_bytes)

    def _entries(self) -> Iterator[Entry]:
        wanted = self.limit
        for number, each in self.inputs.items():
            if wanted is None and each.records is None:
                raw = hashlib.sha256()
                yield from self._input_entries(number, each, raw)
                self.digests[number] = raw.hexdigest()
                continue
            digest = DocumentDigest()
            if wanted != 0:
                yield from self._parsed(self._input_entries(number, each), digest, wanted)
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
            assert isinstance(batch, ParsedBlock)
            if wanted and not batch.fragment and digest.documents + len(batch.records) >= wanted:
                batch.keep_first(wanted - digest.documents)
            digest.update(batch)
            yield entry._replace(block=batch)
            if digest.documents == wanted:
                return

    def _input_entries(
        self, number: int, each: Input, raw: "hashlib._Hash | None" = None
    ) -> Iterator[Entry]:
        reader = self._reader
        if each.records is not None:
            blocks = _blocks_of(each.records, reader.options, reader.block_bytes)
            with system_errors(each.name):
                yield from entries_of(number, blocks)
            return
        with system_errors(each.name), ExitStack() as stack:
            file = stack.enter_context(each.path.open("rb")) if each.path else sys.stdin.buffer
            buffers = _hashed(buffers_of(file), raw) if raw else buffers_of(file)
            seekable = None if each.size is None or each.is_sequential else file
            yield from entries_of(number, reader.blocks(buffers, each, seekable))


def _hashed(buffers: Iterable[bytes], digest: "hashlib._Hash") -> Iterator[bytes]:
    for buffer in buffers:
        digest.update(buffer)
        yield buffer


def _blocks_of(
    records: Iterable[object], options: ReadOptions, block_bytes: int
) -> Iterator[ParsedBlock]:
    batch = ParsedBlock()
    for record in records:
        try:
            batch.add(whole.of_value(record, options))
        except BadRecord as bad:
            batch.reject(bad, None, record, options)
        if options.id_fields:
            batch.name_last(id_of, record, options.id_fields)
        # With a limit, take no more from the caller than is needed to reach it.
        if batch.size >= block_bytes or len(batch.records) == options.limit:
            yield batch
            batch = ParsedBlock()
    yield batch


def rows_of(inputs: Any) -> Any:
    """Iterating over a table of pandas, Polars or Arrow gives its columns. This gives its rows."""
    if hasattr(inputs, "itertuples"):
        rows = inputs.itertuples(index=False, name=None)
        return map(whole.TableRow, map(partial(zip, list(inputs.columns)), rows))
    if hasattr(inputs, "iter_rows"):
        return map(whole.TableRow, inputs.iter_rows(named=True))
    if hasattr(inputs, "to_batches"):
        with_json = list(filter(whole.holds_json, inputs.schema))
        rows = (row for batch in inputs.to_batches() for row in batch.to_pylist())
        return (whole.table_row(row, with_json) for row in rows)
    # The `datasets` library keeps its rows in Arrow.
    return map(whole.TableRow, inputs) if hasattr(inputs, "features") else inputs
