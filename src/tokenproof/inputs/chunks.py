"""Chunks: about 2 MB of records, made of consecutive blocks of one or more inputs."""

import zlib
from collections.abc import Callable, Iterable, Iterator
from copy import deepcopy
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, Generic, NamedTuple, TypeVar

import msgspec
import numpy as np
from numpy.typing import NDArray

from tokenproof.base.files import system_errors
from tokenproof.base.storage.paths import local_path
from tokenproof.inputs.batch import (
    BadRecord,
    Block,
    Fragment,
    Parsed,
    ParsedBlock,
    Tally,
    Unreadable,
)
from tokenproof.inputs.reader import Reader, Span

# The cost of opening a file, counted as bytes read. It limits the number of files in a chunk.
FILE_OVERHEAD_BYTES = 1024

Records = TypeVar("Records")
Other = TypeVar("Other")


class Tallied(msgspec.Struct, kw_only=True):
    """The counts of some input that was read. Inputs are named by their number in the corpus."""

    tallies: list[tuple[int, Tally]] = []
    input_bytes: int = 0
    # Set if reading broke off after these tallies.
    failure: tuple[int, Unreadable] | None = None
    # How many records of all inputs come before these. Only the ledger knows, and sets it.
    first_record: int = 0

    @property
    def fragment(self) -> Fragment:
        """Which fragment of a long document this is, if it is just one."""
        return self.tallies[0][1].fragment if len(self.tallies) == 1 else None

    @property
    def has_bad_record(self) -> bool:
        return any(not each.is_allowed for _, tally in self.tallies for each in tally.rejections)

    def document_records(self) -> NDArray[np.int64]:
        """The record number of each document that ends here. Skipped records are counted too."""
        found, first, is_dropped = [np.zeros(0, np.int64)], self.first_record, False
        for _, tally in self.tallies:
            skipped = tally.skipped()
            is_dropped = bool(skipped) or (is_dropped and tally.fragment in ("middle", "last"))
            if tally.fragment is None:
                numbers = np.arange(first, first + tally.records)
                found.append(np.delete(numbers, skipped) if skipped else numbers)
                first += tally.records
            elif tally.fragment == "last":
                found.append(np.arange(first, first + (not is_dropped)))
                first += 1
        return np.concatenate(found)

    @property
    def ended_records(self) -> int:
        """How many records end here, good or bad."""
        whole = sum(tally.records for _, tally in self.tallies if tally.fragment is None)
        return whole + sum(tally.fragment == "last" for _, tally in self.tallies)

    def own_records(self) -> NDArray[np.int64]:
        """The record number of each text in this chunk, whether it is whole or a fragment."""
        return np.array([self.first_record]) if self.fragment else self.document_records()

    def is_fatal(self, on_error: str) -> bool:
        return self.failure is not None or (on_error == "fail" and self.has_bad_record)


class ParsedChunk(Tallied, Generic[Records]):
    """A chunk's good records, in a list or in whatever form was made of that list."""

    split: str
    records: Records

    def with_records(self, records: Other) -> "ParsedChunk[Other]":
        return msgspec.structs.replace(self, records=records)  # type: ignore[arg-type]

    def converted(self: "ParsedChunk[list[Any]]", convert: Callable[[Any], Other]) -> list[Other]:
        """Convert each record. If that raises BadRecord, --on-error applies as to a bad line."""
        records, kept = iter(self.records), list[Other]()
        for _, tally in self.tallies:
            refused: dict[int, tuple[BadRecord, object]] = {}
            for place, record in enumerate(islice(records, tally.documents)):
                try:
                    kept.append(convert(record))
                except BadRecord as bad:
                    refused[place] = bad, record
            tally.reject_documents(refused)
        return kept


@dataclass
class Chunk:
    """Blocks of one split, each with its input's number. A fragment is alone in its chunk."""

    split: str
    blocks: list[tuple[int, Block]] = field(default_factory=list)
    input_bytes: int = 0
    failure: tuple[int, Unreadable] | None = None

    def parse(self, reader: Reader) -> ParsedChunk[list[Any]]:
        batches = [(number, block.parse(reader.options)) for number, block in self.blocks]
        for _, batch in batches:
            if isinstance(batch, ParsedBlock) and batch.records:
                batch.tally.size = batch.size
                batch.tally.first_digest = zlib.crc32(batch.records[0].encode())
        if reader.held_out and self.split == "train":
            batches = [(number, _without_held_out(batch, reader)) for number, batch in batches]
        return ParsedChunk(
            self.split,
            [record for _, batch in batches for record in batch.records],
            tallies=[(number, batch.tally) for number, batch in batches],
            input_bytes=self.input_bytes,
            failure=self.failure,
        )


def _without_held_out(batch: Parsed, reader: Reader) -> Parsed:
    is_held_out = [reader.key_of(document) in reader.held_out for document in batch.records]
    if batch.tally.fragment or not any(is_held_out):
        return batch
    # The block may be parsed again, so it is left as it is.
    kept = ParsedBlock(
        [each for each, flag in zip(batch.records, is_held_out, strict=True) if not flag]
    )
    kept.tally = deepcopy(batch.tally)
    kept.tally.leave_out_as_val([place for place, flag in enumerate(is_held_out) if flag])
    return kept


class Entry(NamedTuple):
    """A block, the number of its input, and the bytes of input that were read for it."""

    number: int
    block: Block | Unreadable
    input_bytes: int = 0


@dataclass(frozen=True)
class FileSegment:
    """Spans of regular files, of one split. It is small to send, and any worker can read it."""

    spans: list[Span]

    @property
    def is_stream(self) -> bool:
        return self.spans[0].is_stream

    @property
    def split(self) -> str:
        return self.spans[0].input.split

    @property
    def size(self) -> int:
        return sum(span.stop - span.start for span in self.spans)

    def chunks(self, reader: Reader) -> Iterator[Chunk]:
        return chunks_of(self._entries(reader), self.split, reader.block_bytes)

    def _entries(self, reader: Reader) -> Iterator[Entry]:
        for span in self.spans:
            # With a buffer of a block's size, a range of lines takes one request and not two.
            is_remote_range = span.first_line_at is not None and not local_path(span.input.file)
            buffering = reader.block_bytes if is_remote_range else -1
            with system_errors(span.input.name), span.input.file.open("rb", buffering) as file:
                done = span.start
                for entry in entries_of(span.number, reader.span_blocks(file, span)):
                    position = max(done, min(file.tell(), span.stop))
                    yield entry._replace(input_bytes=position - done)
                    done = position


def entries_of(number: int, blocks: Iterator[Block]) -> Iterator[Entry]:
    """Number the blocks. A read error becomes an entry, so that it is reported in input order."""
    try:
        for block in blocks:
            yield Entry(number, block)
    except Unreadable as failure:
        yield Entry(number, failure)


def chunks_of(entries: Iterable[Entry], split: str, chunk_bytes: int) -> Iterator[Chunk]:
    chunk, size = Chunk(split), 0
    for number, block, input_bytes in entries:
        if isinstance(block, Unreadable):
            chunk.failure = number, block
            yield chunk
            return
        if block.fragment and chunk.blocks:
            yield chunk
            chunk, size = Chunk(split), 0
        chunk.blocks.append((number, block))
        chunk.input_bytes += input_bytes
        size += block.size + FILE_OVERHEAD_BYTES
        # Readers aim at `chunk_bytes` and may fall a little short; such a block still stands alone.
        if block.fragment or size >= chunk_bytes * 3 // 4:
            yield chunk
            chunk, size = Chunk(split), 0
    if chunk.blocks:
        yield chunk
