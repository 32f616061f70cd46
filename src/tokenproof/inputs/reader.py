"""Reading an input, or a span of it, in whichever format it has."""

import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import IO

import xxhash

from tokenproof.base.hints import Hint
from tokenproof.inputs import columnar, delimited, json_lines, json_values, plain_text
from tokenproof.inputs.ambiguities import settled_by_options
from tokenproof.inputs.batch import Block, ParsedBlock, Unreadable
from tokenproof.inputs.compression import compression_of, decompressed
from tokenproof.inputs.formats import (
    binary_doubt,
    columnar_format,
    first_line_of,
    format_by_name,
    json_doubt,
    text_format,
    token_file_doubt,
)
from tokenproof.inputs.input import Input
from tokenproof.inputs.options import FindCut, ReadOptions, no_cut
from tokenproof.inputs.streams import (
    BUFFER_BYTES,
    as_file,
    as_utf8,
    buffers_of,
    encoding_of,
    peek,
    regrouped,
)

CHUNK_BYTES = 2_000_000
# A row group up to this many blocks is read by one worker; a larger one is read as a stream.
_BLOCKS_IN_ROW_GROUP = 4


@dataclass(frozen=True)
class Span:
    """A whole file, a range of its lines, or some of its row groups.

    `number` is the input's. `start` and `stop` are in bytes. For row groups they are estimates,
    used to show progress.
    """

    input: Input
    number: int
    start: int
    stop: int
    first_line_at: int | None = None
    row_groups: range | None = None
    # Whether it is long and cannot be split, so that it must be read from its start.
    is_stream: bool = False


class Reader:
    """Cuts inputs into blocks of text records. `scale` makes them smaller than a usual chunk.

    `settled` are the codes of the doubts that must not stop the run. See `ambiguities`.
    """

    # Flags for reading that the command which uses this reader does not have.
    missing_flags: tuple[str, ...] = ()

    def __init__(
        self,
        options: ReadOptions,
        find_cut: FindCut = no_cut,
        scale: float = 1,
        settled: frozenset[str] = frozenset(),
    ) -> None:
        self.settled = settled.union(settled_by_options(options))
        self.options = options
        self.find_cut = find_cut
        # The keys of the validation documents. A training document with one of them is left out.
        self.held_out: frozenset[bytes] = frozenset()
        self.block_bytes = int(CHUNK_BYTES * scale)

    def key_of(self, document: str) -> bytes:
        """The same for two documents only if they would be stored alike."""
        return xxhash.xxh3_128_digest(document.encode())

    def spans(self, file: IO[bytes], whole: Span, span_bytes: int) -> list[Span]:
        """Cut a large file into spans that can be read apart, as far as its format allows."""
        name, size, stream = whole.input.name, whole.stop, [replace(whole, is_stream=True)]
        head = file.read(BUFFER_BYTES)
        if whole.input.is_sequential or whole.input.is_text or compression_of(head):
            return stream
        try:
            kind = columnar_format(head, name, compressed=False)
            if kind == "parquet":
                return self._row_group_spans(file, whole, span_bytes)
            if kind:
                return stream
        except Unreadable:
            return stream  # Reading it reports the fault, in input order.
        encoding, mark = encoding_of(head, self.options.encoding)
        if encoding != "utf-8" or text_format(head[mark:], name, self.options) != "jsonl":
            return stream
        return [
            replace(whole, start=start, stop=min(size, start + span_bytes), first_line_at=mark)
            for start in range(0, size, span_bytes)
        ]

    def span_blocks(self, file: IO[bytes], span: Span) -> Iterator[Block]:
        if span.first_line_at is not None:
            edges = pairwise([*range(span.start, span.stop, self.block_bytes), span.stop])
            first = span.first_line_at
            return (b for edge in edges for b in json_lines.blocks_in_range(file, *edge, first))
        if span.row_groups is not None:
            return columnar.parquet_blocks(file, span.row_groups, self.options, self.block_bytes)
        return self.blocks(buffers_of(file), span.input, None if span.input.is_sequential else file)

    def blocks(
        self, buffers: Iterator[bytes], source: Input, file: IO[bytes] | None = None
    ) -> Iterator[Block]:
        """Read a whole input. `file` holds the same bytes, for the formats that need to seek."""
        head, buffers = peek(buffers)
        if compression := compression_of(head):
            head, buffers = peek(decompressed(buffers, compression))
            file = None
        kind = columnar_format(head, source.name, compressed=compression is not None)
        if kind is None:
            yield from self._text_blocks(head, buffers, source)
        elif file:
            yield from self._columnar_blocks(file, kind)
        else:
            with tempfile.TemporaryFile() as copy:
                copy.writelines(buffers)
                yield from self._columnar_blocks(copy, kind)

    def _text_blocks(self, head: bytes, buffers: Iterator[bytes], source: Input) -> Iterator[Block]:
        options, block_bytes, name = self.options, self.block_bytes, source.name
        raw_head = head
        head, buffers = peek(as_utf8(buffers, *encoding_of(head, self.options.encoding)))
        kind = "text" if source.is_text else text_format(head, name, options)
        # Fields may hold any character, so only the first line of records can show binary data.
        found = [token_file_doubt(raw_head, name), binary_doubt(first_line_of(head))]
        found += [json_doubt(head)] if kind == "text" else []
        # In a tree of texts, `kind_of` has already checked the files without a text suffix.
        if any(found) and not (source.is_text and format_by_name(name) != "text"):
            notice = ParsedBlock()
            notice.tally.findings += filter(None, found)
            yield notice
        if kind == "text" and (options.record_fields or options.where) and head.strip():
            hint = Hint("If it is JSON or CSV, name that with {--input-format}.")
            raise Unreadable("unsupported-input", "This is plain text, not records.", hint, None)
        if kind == "jsonl":
            yield from json_lines.blocks(as_file(buffers), block_bytes)
        elif kind == "json-values":
            yield from json_values.blocks(buffers, options, block_bytes)
        elif kind == "text" and not options.record_fields:
            if len(head) < min(BUFFER_BYTES, block_bytes):
                buffers = iter([head])  # Spares each small file a block-sized buffer.
            else:
                buffers = regrouped(buffers, block_bytes)
            yield from plain_text.blocks(buffers, options, block_bytes, self.find_cut)
        elif kind != "text":
            yield from delimited.blocks(buffers, kind, options, block_bytes)

    def _columnar_blocks(self, file: IO[bytes], kind: str) -> Iterator[Block]:
        file.seek(0)
        if kind == "parquet":
            return columnar.parquet_blocks(file, None, self.options, self.block_bytes)
        return columnar.arrow_blocks(file, kind == "arrow-stream", self.options, self.block_bytes)

    def _row_group_spans(self, file: IO[bytes], whole: Span, span_bytes: int) -> list[Span]:
        sizes = columnar.row_group_sizes(file)
        scale = whole.stop / max(1, sum(sizes))
        spans: list[Span] = []
        first = before = held = 0
        for group, group_bytes in enumerate(sizes):
            held += group_bytes
            if held >= span_bytes or group == len(sizes) - 1:
                start, stop = int(before * scale), int((before + held) * scale)
                is_stream = held > _BLOCKS_IN_ROW_GROUP * self.block_bytes
                groups = range(first, group + 1)
                span = Span(whole.input, whole.number, start, stop)
                spans.append(replace(span, row_groups=groups, is_stream=is_stream))
                first, before, held = group + 1, before + held, 0
        return spans
