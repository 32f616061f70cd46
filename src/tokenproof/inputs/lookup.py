"""Finding the line and the id of a record in its file, by the record's number."""

from bisect import bisect_right
from collections.abc import Iterator
from typing import ClassVar, NamedTuple

from tokenproof.inputs.batch import Block
from tokenproof.inputs.corpus import Corpus
from tokenproof.inputs.input import Input
from tokenproof.inputs.json_lines import record_id
from tokenproof.inputs.options import FindCut, ReadOptions, RecordOptions
from tokenproof.inputs.reader import Reader


class LineAndId(NamedTuple):
    line: int | None
    id: str | None


class _Describing(RecordOptions, frozen=True, kw_only=True):
    id_fields: ClassVar = ("id",)

    @property
    def wants_lines(self) -> bool:
        return True


class RecordLookup:
    """Remembers the first record and line of each segment, so that later lookups read little."""

    def __init__(self, file: Input, options: ReadOptions, find_cut: FindCut) -> None:
        fields = options.record_fields and (*options.record_fields, "id")
        on_error = "skip" if options.on_error == "fail" else options.on_error
        self._counting = RecordOptions.of(options, limit=None, fields=fields, on_error=on_error)
        self._describing = _Describing.of(self._counting)
        self._reader = Reader(self._describing, find_cut)
        self._segments = Corpus([file], self._reader).segments()
        # The records and the lines before each segment, as far as the file has been read.
        self._starts = [(0, 0)]
        # The records of the block that was parsed last.
        self.latest: dict[int, LineAndId] = {}

    def find(self, records: set[int]) -> dict[int, LineAndId]:
        found = {record: self.latest[record] for record in records if record in self.latest}
        wanted, number = sorted(records - found.keys(), reverse=True), -1
        while wanted and number + 1 < len(self._segments):
            number = max(number + 1, bisect_right(self._starts, (wanted[-1] + 1, -1)) - 1)
            for block, first, stop, lines in self._blocks(number):
                if wanted[-1] < stop:
                    own = self.latest = self._described(block, first, lines)
                    while wanted and wanted[-1] < stop:
                        record = wanted.pop()
                        found[record] = own.get(record, LineAndId(None, None))
                if not wanted:
                    break
        return found

    def _blocks(self, segment: int) -> Iterator[tuple[Block, int, int, int]]:
        """Yield each block, the start and stop of its records' numbers, and the lines before it."""
        records, lines = self._starts[segment]
        for chunk in self._segments[segment].chunks(self._reader):
            for _, block in chunk.blocks:
                tally = block.parse(self._counting).tally
                begun = tally.records if tally.fragment in (None, "first") else 0
                yield block, records, records + begun, lines
                records, lines = records + begun, lines + tally.lines
        self._starts[segment + 1 : segment + 2] = [(records, lines)]

    def _described(self, block: Block, first: int, lines: int) -> dict[int, LineAndId]:
        batch = block.parse(self._describing)
        tally, found = batch.tally, {}
        for place, record in enumerate(tally.document_records()):
            line = lines + tally.document_lines[place] if tally.document_lines else None
            own_id = tally.ids.get(place)
            if self._describing.record_fields:
                own_id = record_id(batch.records[place].encode(), ["id"])
            found[first + record] = LineAndId(line, own_id)
        return found
