"""What the manifest of a converted folder says about the datasets that it was made from."""

import msgspec

from tokenproof.datasets.delimiters import Delimiter
from tokenproof.jobs.manifest import InputEntry
from tokenproof.recipes.tokens.settings import Count
from tokenproof.records.options import RecordOptions

EXCLUDED = "excluded.jsonl"


class OriginEntry(msgspec.Struct):
    """The inputs of one `prepare`. Without `options`, the one input is a token dataset."""

    options: RecordOptions | None
    inputs: list[InputEntry]

    @property
    def records(self) -> int:
        return sum(entry.records for entry in self.inputs)


class PartEntry(msgspec.Struct):
    """One split of a source dataset."""

    dataset: str
    split: str
    # The numbers of the manifest's inputs that open it: its own manifest, or its files of ids.
    inputs: list[Count]
    dtype: str
    # The id that shows where documents end, in files without an index.
    boundary: int | None
    # The delimiter that these documents have, if it may be moved to suit the new layout.
    delimiter: Delimiter | None
    # Added to the number of a document's record or, if that is not known, to its own number.
    first_record: Count
    has_records: bool


class Lineage(msgspec.Struct):
    """Records are numbered through all the origins, from 0."""

    parts: list[PartEntry]
    origins: list[OriginEntry]


class Excluded(msgspec.Struct):
    """A line of excluded.jsonl, which is also a document list."""

    document: Count
    split: str
    dataset: str
    part: Count
