"""Writing encoded chunks, in order, into the files of a layout."""

from collections import Counter
from collections.abc import Iterable, Sequence

import msgspec
import numpy as np
from numpy.typing import NDArray

from tokenproof.base.files import Bytes, Stage
from tokenproof.dataset.stored import Positions
from tokenproof.inputs.batch import Fragment
from tokenproof.inputs.chunks import Tallied
from tokenproof.jobs.results import Counts
from tokenproof.prepare.tokens.document_format import DocumentFormat
from tokenproof.prepare.tokens.lost_text import Losses
from tokenproof.prepare.tokens.markers import MarkerCounts
from tokenproof.prepare.tokens.settings import SPLITS


class Totals(msgspec.Struct):
    """The counts of one chunk, or of many added up."""

    engines: list[str] = []
    text_bytes: int = 0
    # The bytes of text that the reference encoded, to compare or to store.
    compared_bytes: int = 0
    # The documents that a fast engine left to the reference.
    referred: int = 0
    losses: Losses = msgspec.field(default_factory=Losses)
    markers: MarkerCounts = msgspec.field(default_factory=MarkerCounts)
    # By split. They are known only once the chunks have been written.
    documents: dict[str, int] = {}
    tokens: dict[str, int] = {}

    def add(self, counts: Counts) -> None:
        other = msgspec.convert(counts, Totals)
        self.engines = sorted({*self.engines, *other.engines})
        self.text_bytes += other.text_bytes
        self.compared_bytes += other.compared_bytes
        self.referred += other.referred
        self.losses.add(other.losses)
        self.markers.add(other.markers)
        self.documents = dict(Counter(self.documents) + Counter(other.documents))
        self.tokens = dict(Counter(self.tokens) + Counter(other.tokens))


def write_chunks(
    chunks: Iterable[tuple[Fragment, Counts, Sequence[Bytes]]],
    document_format: DocumentFormat,
    stage: Stage,
    splits: Sequence[str] = (),
    part: int | None = None,
) -> Totals:
    """Takes what `ChunkEncoder` gives. `splits` get files even if they have no documents."""
    writers = {split: document_format.writer(split, stage, part) for split in splits}
    totals, last_split = Totals(), "train"
    for fragment, counts, data in chunks:
        totals.add(counts)
        for split, ids, lengths in zip(SPLITS, data[0:4:2], data[1:4:2], strict=True):
            if not lengths:
                continue
            # Only the first fragment of a long document knows its split.
            if fragment in ("middle", "last"):
                split = last_split
            last_split = split
            ends = totals.tokens.get(split, 0) + np.cumsum(np.frombuffer(lengths, "<i8"))
            totals.tokens[split] = int(ends[-1])
            ends = ends[:0] if fragment in ("first", "middle") else ends
            totals.documents[split] = totals.documents.get(split, 0) + len(ends)
            if split not in writers:
                writers[split] = document_format.writer(split, stage, part)
            writers[split].write(ids, ends)
    for writer in writers.values():
        writer.finish()
    return totals


class HeldOutFlags:
    """Carries a long document's split from its first fragment, which decides it, to its last."""

    def __init__(self) -> None:
        self._of_long_document = np.zeros(0, bool)

    def of_ending(self, fragment: Fragment, flags: Bytes | Sequence[bool]) -> NDArray[np.bool_]:
        """From the flags of a chunk's texts, those of the documents that end in the chunk."""
        own = np.frombuffer(bytes(flags), bool)
        if fragment == "first":
            self._of_long_document = own
        if fragment is None:
            return own
        return self._of_long_document[:1] if fragment == "last" else own[:0]

    def sources(self, counted: Tallied, flags: Bytes | Sequence[bool]) -> dict[str, Positions]:
        """For each split, the records of the documents that end in this chunk or part."""
        records, is_held_out = counted.document_records(), self.of_ending(counted.fragment, flags)
        return {"train": records[~is_held_out], "val": records[is_held_out]}
