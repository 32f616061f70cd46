"""Parts: the blocks that one worker handles in one go."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from tokenproof.core.files import system_errors
from tokenproof.records.batch import Block, Fragment, Tally, Unreadable
from tokenproof.records.options import ReadOptions
from tokenproof.records.reader import Reader, Span
from tokenproof.records.sources import Source

# What opening one more file costs, in bytes of reading. It bounds the files in a part.
FILE_OVERHEAD_BYTES = 1024


class Entry(NamedTuple):
    """A block, the number of its source, and the input bytes that were read for it."""

    source: int
    block: Block | Unreadable
    input_bytes: int = 0


@dataclass
class Part:
    """Consecutive blocks of one split. A fragment is always alone in its part."""

    split: str
    sources: list[int] = field(default_factory=list)
    blocks: list[Block] = field(default_factory=list)
    input_bytes: int = 0
    # Set when reading broke off after these blocks: the source, and why.
    failure: tuple[int, Unreadable] | None = None

    @property
    def fragment(self) -> Fragment:
        return self.blocks[0].fragment if self.blocks else None

    def stops_run(self, tallies: list[Tally], options: ReadOptions) -> bool:
        has_bad_record = any(tally.rejections for tally in tallies)
        return self.failure is not None or (has_bad_record and options.on_error == "fail")

    def parse(self, options: ReadOptions) -> tuple[list[str], list[Tally]]:
        """Every document's text, and a tally for each block."""
        batches = [block.parse(options) for block in self.blocks]
        return [text for batch in batches for text in batch.texts], [b.tally for b in batches]


@dataclass(frozen=True)
class FileUnit:
    """Spans of regular files. It is small to send, and any worker can read it."""

    spans: list[tuple[Source, Span]]

    @property
    def is_stream(self) -> bool:
        return self.spans[0][1].is_stream

    @property
    def split(self) -> str:
        return self.spans[0][0].split

    @property
    def size(self) -> int:
        return sum(span.stop - span.start for _, span in self.spans)

    def _entries(self, reader: Reader) -> Iterator[Entry]:
        for source, span in self.spans:
            with system_errors(source.name), source.file.open("rb") as file:
                done = span.start
                for entry in entries_of(span.source, reader.span_blocks(file, span, source)):
                    position = max(done, min(file.tell(), span.stop))
                    yield entry._replace(input_bytes=position - done)
                    done = position

    def parts(self, reader: Reader) -> Iterator[Part]:
        return parts_of(self._entries(reader), self.split, reader.block_bytes)


def entries_of(source: int, blocks: Iterator[Block]) -> Iterator[Entry]:
    """A break in reading travels as data, so that it is reported after what came before it."""
    try:
        for block in blocks:
            yield Entry(source, block)
    except Unreadable as failure:
        yield Entry(source, failure)


def parts_of(entries: Iterable[Entry], split: str, block_bytes: int) -> Iterator[Part]:
    part, size = Part(split), 0
    for source, block, input_bytes in entries:
        if isinstance(block, Unreadable):
            part.failure = source, block
            yield part
            return
        if block.fragment and part.blocks:
            yield part
            part, size = Part(split), 0
        part.sources.append(source)
        part.blocks.append(block)
        part.input_bytes += input_bytes
        size += block.size + FILE_OVERHEAD_BYTES
        # Readers aim at `block_bytes` and may fall a little short; such a block still stands alone.
        if block.fragment or size >= block_bytes * 3 // 4:
            yield part
            part, size = Part(split), 0
    if part.blocks:
        yield part
