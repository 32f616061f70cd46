"""One split of a dataset: numbered documents, each with its ids, its mask and its source."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice, pairwise
from typing import Any, Protocol

import numpy as np

from tokenproof.base.arrays import offsets_from
from tokenproof.base.findings import Damaged, Error, Finding, Where
from tokenproof.base.hints import Hint
from tokenproof.base.source import Source
from tokenproof.base.storage.paths import AnyPath, hash_files
from tokenproof.base.wording import count
from tokenproof.dataset.delimiters import Delimiter, find_delimiter, with_documents, without_frame
from tokenproof.dataset.lazy_tokenizer import LazyTokenizer
from tokenproof.dataset.rows import Rows
from tokenproof.dataset.sources import History
from tokenproof.dataset.stored import (
    SLICE_ITEMS,
    ChainedIndex,
    CountingIndex,
    DocumentIndex,
    Positions,
    StoredTokens,
    bounds_in,
    damaged,
    id_out_of_range,
    joined,
)
from tokenproof.jobs.manifest import OutputEntry
from tokenproof.tokenizer.tokenizer import BYTES, Tokenizer
from tokenproof.tokenizer.vocabulary import Vocabulary, vocabulary_of

# A larger index is too slow to check before a single lookup, so only `verify` checks it.
MOST_CHECKED_BYTES = 256_000_000
_ENTRIES_AT_ONCE = 100_000
_INDEX_SUFFIXES = (".index", ".idx", ".rows", ".sources")


class LayoutFacts(Protocol):
    """What a split needs to know of the layout that it is stored in."""

    name: str
    is_table: bool
    delimiter_first: bool
    pads_last_file: bool
    writes_rows: bool

    @property
    def dtypes(self) -> tuple[str, ...]: ...

    def files_beside(self, path: AnyPath) -> list[AnyPath]: ...


@dataclass
class TableFacts:
    """What was learned while unpacking a table, apart from its ids and its mask."""

    # The temporary folder that it was unpacked into, which is removed with this object.
    scratch: object
    records: int = 0
    # Where each row ends, counted in documents. Unlike `Split.row_ends`, it is always set.
    row_ends: DocumentIndex | None = None
    # For each document, its row's conversation as JSON. It is empty if the row has none.
    conversations: StoredTokens | None = None
    # Findings about the columns, by code, and the reason why `load` and `convert` refuse it.
    findings: dict[str, Finding] = field(default_factory=dict)
    refusal: Finding | None = None
    # False for the data of a classifier, a tagger or a masked language model.
    is_causal: bool = True
    # Whether these are only the first rows of an iterable.
    is_excerpt: bool = False

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "scratch": None}


@dataclass(eq=False, repr=False)
class Split:
    """A layout fills in what the files hold, and the code that opens it adds the other fields.

    Pickling a split copies none of its data.
    """

    layout: LayoutFacts
    ids: StoredTokens
    # A flag for each id, which says whether it is trained.
    mask: StoredTokens | None = None
    # Where each row ends, counted in documents. Without it, no documents share a row.
    row_ends: DocumentIndex | None = None
    table: TableFacts | None = None

    name: str = "train"
    # The dataset's path, as the user gave it.
    dataset: str = ""
    tokenizer: LazyTokenizer = field(default_factory=LazyTokenizer)
    # The delimiter, as --eot gives it. None if it has to be found in the ids.
    eot: str | int | None = None
    history: History | None = None
    # The files and counts that a manifest lists for this split.
    listed: dict[AnyPath, OutputEntry] = field(default_factory=dict)
    counts: dict[str, int] = field(default_factory=dict)

    def __repr__(self) -> str:
        return f"<{self.name} of {self.dataset}: {count(len(self.ids), 'token')}>"

    def __len__(self) -> int:
        return len(self.indexed.ends or ())

    @property
    def parts(self) -> tuple["Split", ...]:
        """The splits that were concatenated to make this one, or else just this one."""
        return (self,)

    @cached_property
    def delimiter(self) -> Delimiter | None:
        return find_delimiter(self.ids, self.layout.delimiter_first, self.tokenizer, self.eot)

    @property
    def has_documents(self) -> bool:
        return self.ids.ends is not None or self.delimiter is not None

    @cached_property
    def indexed(self) -> StoredTokens:
        """The ids with their documents' ends. Without an index, this reads every id."""
        if self.ids.ends is not None:
            return self.ids
        return with_documents(self.ids, self.require_delimiter())

    def require_delimiter(self) -> Delimiter:
        if self.delimiter is None:
            raise self._no_documents()
        return self.delimiter

    def require_documents(self) -> None:
        """Raise unless a valid index, or a delimiter that occurs, separates the documents."""
        if self.ids.ends is not None:
            self.ids.ends.check()
            return
        delimiter = self.require_delimiter()
        if not any(delimiter.id in ids for _, ids in self.ids.slices()):
            raise self._no_documents()

    def require_sound_index(self) -> None:
        """Raise if an index file is damaged, since lookups would give wrong documents and lines."""
        if damage := self._index_damage:
            raise Damaged.of(damage)

    def require_trainable(self) -> None:
        if self.table and self.table.refusal:
            raise Error.of(self.table.refusal)

    def span(self, document: int) -> tuple[int, int]:
        start, stop = self.indexed.bounds(document, document + 1).tolist()
        return start, stop

    @property
    def row_index(self) -> DocumentIndex:
        """Where each row ends, counted in documents. Without packing, each document is a row."""
        return CountingIndex(len(self), 1) if self.row_ends is None else self.row_ends

    def row_bounds(self, first: int, stop: int) -> Positions:
        """The first document of row `first`, and then the end of each row up to `stop`."""
        return self._rising(bounds_in(self.row_index, first, stop), len(self))

    def rows(self, first: int, stop: int) -> Rows:
        edges = self.row_bounds(first, stop)
        documents = self.sequences(int(edges[0]), int(edges[-1]), exact=True)
        return documents._replace(row_offsets=edges - edges[0])

    def sequences(self, first: int, stop: int, exact: bool = False) -> Rows:
        """Documents `first` up to `stop`, one per row. `sources` holds the document numbers."""
        assert self.mask is not None
        edges = self._rising(self.ids.bounds(first, stop), len(self.ids))
        start, end = int(edges[0]), int(edges[-1])
        ids = self.ids.read(start, end, exact)
        mask = self.mask.read(start, end, exact) != 0
        return Rows.unpacked(ids, mask, edges - start, first + np.arange(len(edges) - 1))

    def trained_tokens(self) -> int:
        assert self.mask is not None
        return sum(int(np.count_nonzero(flags)) for _, flags in self.mask.slices())

    @cached_property
    def longest_row(self) -> int:
        if "longest_row" in self.counts:
            return self.counts["longest_row"]
        longest = 0
        for first in range(0, len(self.row_index), SLICE_ITEMS):
            edges = self.ids.starts_of(self.row_bounds(first, first + SLICE_ITEMS))
            longest = max(longest, int(np.diff(edges).max()))
        return longest

    def decoder(self, findings: list[Finding]) -> Tokenizer | None:
        """The tokenizer to show text with. If there is none, `findings` gets a note."""
        try:
            return self._decoder()
        except Error as error:
            if self.tokenizer.named is not None:
                raise
            note = not_decoded(f" {error.finding.message}" if self.tokenizer.is_known else "")
            if note not in findings:
                findings.append(note)
            return None

    def text(self, document: int) -> str:
        tokenizer = self._decoder()
        start, stop = self.span(document)
        ids = self.ids.read(start, stop)
        if not tokenizer.can_decode(ids):
            raise id_out_of_range(self.indexed, start, tokenizer.size)
        listed: list[int] = ids.tolist()
        if self.mask is None:
            listed = without_frame(listed, self.delimiter, self._frame)
        return tokenizer.decode(listed)

    @cached_property
    def records(self) -> DocumentIndex | None:
        """The number of each document's record among those of all inputs, if that is known."""
        return self.history.records(len(self)) if self.history else None

    @property
    def is_reordered(self) -> bool:
        """Whether packing or a shuffle has changed the order of the records."""
        return self.row_ends is not None or bool(self.history and self.history.is_reordered)

    def sources(
        self, documents: Sequence[int], findings: list[Finding] | None = None, lines: bool = True
    ) -> list[Source]:
        """Each document's source. A changed input gives no lines or ids, and adds a warning."""
        self.require_sound_index()
        # A folder of release 0.2 stores no record numbers, so finding them reads the inputs.
        is_at_hand = self.history is not None and (lines or self.history.is_stored)
        if not is_at_hand or self.history is None or self.records is None:
            return [Source()] * len(documents)
        records = self.records.at(np.array(documents, np.int64))
        return self.history.sources_of(records, findings, lines)

    def entries(
        self, documents: Iterable[int], findings: list[Finding] | None, names_dataset: bool = False
    ) -> Iterator[dict[str, Any]]:
        """The entries of a document list for these documents."""
        place = {"split": self.name} | ({"dataset": self.dataset} if names_dataset else {})
        remaining = map(int, documents)
        while some := list(islice(remaining, _ENTRIES_AT_ONCE)):
            for number, source in zip(some, self.sources(some, findings), strict=True):
                yield {"document": number, **place, "sha256": self.sha256(number), **source.known()}

    def sha256(self, document: int) -> str:
        """The hash of a document's ids as little-endian uint32, whatever their stored width."""
        start, stop = self.span(document)
        digest = hashlib.sha256()
        for first in range(start, stop, SLICE_ITEMS):
            ids = self.ids.read(first, min(stop, first + SLICE_ITEMS), exact=True)
            digest.update(ids.astype("<u4").data)
        return digest.hexdigest()

    def manifest_digest(self) -> str | None:
        """A hash of the ids, the index, the mask and the rows. None without a manifest."""
        # datatrove's metadata may hold a path, which is no part of the data.
        others = (".sources", ".metadata")
        hashes = [e.sha256 for e in self.listed.values() if not e.name.endswith(others)]
        if not hashes:
            return None
        return hashlib.sha256(" ".join(hashes).encode()).hexdigest()

    def _decoder(self) -> Tokenizer:
        if not self.tokenizer.is_known and self.ids.dtype.itemsize == 1:
            return BYTES
        return self.tokenizer.require(self.dataset)

    @cached_property
    def _frame(self) -> Vocabulary:
        return vocabulary_of(self._decoder(), "none")

    @cached_property
    def _index_damage(self) -> Finding | None:
        ends = self.ids.ends
        if ends is None or 8 * len(ends) > MOST_CHECKED_BYTES:
            return None
        ends.check()
        paths = [path for path in self.listed if path.name.endswith(_INDEX_SUFFIXES)]
        for path, digest in zip(paths, hash_files(paths), strict=True):
            if digest != self.listed[path].sha256:
                code = "hash-mismatch" if path.suffix == ".sources" else "index-mismatch"
                cause = "The file's SHA-256 is not the one in the manifest."
                return damaged(path, code, cause).finding
        return None

    def _rising(self, edges: Positions, most: int) -> Positions:
        least_step = 0 if self.layout.is_table else 1  # Another tool's table may have an empty row.
        if edges[0] < 0 or edges[-1] > most or (np.diff(edges) < least_step).any():
            cause = "The index of documents or rows is damaged."
            raise damaged(self.ids.file_at(0), "index-mismatch", cause)
        return edges

    def _no_documents(self) -> Error:
        message = "No index or evident delimiter says where documents begin."
        hint = Hint("Pass {--eot} with its id.")
        return Error("delimiter-unknown", message, Where(self.dataset), hint)


def end_to_end(splits: Sequence[Split]) -> Split:
    """Concatenate the ids, masks and rows of several splits. The result has no name or history."""
    if len(splits) == 1:
        return splits[0]
    require_alike(splits)
    masks = [split.mask for split in splits if split.mask is not None]
    whole = Split(splits[0].layout, joined([split.ids for split in splits]))
    whole.mask = joined(masks) if masks else None
    if any(split.row_ends is not None for split in splits):
        firsts = offsets_from(list(map(len, splits))).tolist()
        whole.row_ends = ChainedIndex([split.row_index for split in splits], firsts)
    return whole


def require_alike(splits: Sequence[Split]) -> None:
    for first, other in pairwise(splits):
        if (first.mask is None) != (other.mask is None):
            ours, theirs = (each.dataset or each.ids.file_at(0) for each in (first, other))
            cause = f"Of {ours} and {theirs}, only one is chat data."
            raise Error("files-differ", cause, hint="To train on both, load them with weights.")


def not_decoded(cause: str = "") -> Finding:
    hint = Hint("Pass {--tokenizer} with the one that made them.")
    return Finding("not-decoded", "note", f"The ids were not decoded.{cause}", hint=hint)
