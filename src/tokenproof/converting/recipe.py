"""The job of `convert`: tasks check the ids of the sources, and `assemble` copies them.

Copying is quicker than passing ids from a task to `assemble` through a temporary file would be.
"""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import msgspec
import numpy as np
import xxhash

from tokenproof.converting.parts import Part
from tokenproof.core.report import Error, Report
from tokenproof.datasets.converted import EXCLUDED, Excluded, Lineage
from tokenproof.datasets.fit import document_at, id_out_of_range
from tokenproof.encoders.tokenizer_file import FILENAME as TOKENIZER
from tokenproof.jobs.manifest import Artifact, InputEntry, Manifest
from tokenproof.jobs.recipe import Method, Output, Recipe
from tokenproof.jobs.results import Result
from tokenproof.jobs.tasks import Plan, one_task_per_segment
from tokenproof.jobs.workspace import Staging
from tokenproof.layouts.stored import damaged
from tokenproof.records.batch import Tally
from tokenproof.records.chunks import Chunk, FileSegment, ParsedChunk
from tokenproof.records.corpus import Corpus
from tokenproof.records.options import ReadOptions
from tokenproof.records.reader import Reader, Span

TASK_TOKENS = 1 << 23


class Tokenizer(NamedTuple):
    """`size` is None if the tokenizer is unknown. `copy` is a tokenizer.json to keep."""

    artifact: Artifact | None
    size: int | None
    copy: bytes | None = None


class Checked(msgspec.Struct):
    """Some documents of a part, and what their ids were found to be."""

    part: int
    first: int
    stop: int
    smallest: int
    largest: int
    digest: str

    @property
    def documents(self) -> range:
        return range(self.first, self.stop)


class ConvertRecipe(Recipe):
    def __init__(
        self, parts: list[Part], lineage: Lineage, tokenizer: Tokenizer, dtype: np.dtype[Any]
    ) -> None:
        self.parts, self.dtype, self.tokenizer = parts, dtype, tokenizer.artifact
        self._lineage, self._size, self._copy = lineage, tokenizer.size, tokenizer.copy
        self._splits = list(dict.fromkeys(part.split for part in parts))

    @abstractmethod
    def holds_ids(self, name: str) -> bool:
        """Whether a file of that name is one of the layout's."""

    @abstractmethod
    def copy(
        self, groups: Iterator[tuple[Part, range]], out: Staging
    ) -> tuple[dict[str, Any], Report]:
        """Write these documents, but not the excluded ones. Returns what `assemble` does."""

    def owns(self, name: str) -> bool:
        return name == EXCLUDED or (name == TOKENIZER and bool(self._copy)) or self.holds_ids(name)

    def reader(self) -> Reader:
        return _PartReader(self.parts)

    def plan(self, corpus: Corpus) -> Plan:
        groups = []
        for number, (part, entry) in enumerate(zip(self.parts, self._lineage.parts, strict=True)):
            if not entry.inputs:
                continue
            # The manifest counts a part's documents under its first file of ids.
            first, stored = entry.inputs[0] + bool(part.documents.folder), part.documents.indexed
            for documents in stored.document_groups(TASK_TOKENS):
                edges = map(stored.start_of, (documents.start, documents.stop))
                start, stop = (edge * stored.dtype.itemsize for edge in edges)
                span = Span(corpus.inputs[first], first, start, stop)
                groups.append(_Group([span], number, documents))
        return one_task_per_segment(groups)

    def most_workers(self, corpus: Corpus) -> int | None:
        # Checking is much quicker than copying, so more workers would gain nothing.
        return 1

    def methods(self) -> list[Method]:
        return [_Checking()]

    def assemble(self, results: Iterator[Result], out: Staging) -> tuple[dict[str, Any], Report]:
        largest = 0

        def groups() -> Iterator[tuple[Part, range]]:
            nonlocal largest
            for result in results:
                checked = msgspec.convert(result.counts, Checked)
                self._require_fitting_ids(checked)
                largest = max(largest, checked.largest)
                yield self.parts[checked.part], checked.documents

        contents, report = self.copy(groups(), out)
        for number, (part, entry) in enumerate(zip(self.parts, self._lineage.parts, strict=True)):
            for document in part.excluded.tolist():
                line = Excluded(document, part.split, entry.dataset, number)
                out.file(EXCLUDED).write(msgspec.json.encode(line) + b"\n")
        if self._copy:
            out.file(TOKENIZER).write(self._copy)
        largest = max(largest, contents.get("end_id") or 0)
        figures = {
            "dtype": self.dtype.name,
            "vocabulary_size": self._size or largest + 1,
            "excluded": sum(len(part.excluded) for part in self.parts),
        }
        return figures | contents | msgspec.to_builtins(self._lineage), report

    def check_inputs(self, entries: list[InputEntry]) -> None:
        """A damaged source must not come out as a folder whose hashes all match."""
        for part, listed in zip(self.parts, self._lineage.parts, strict=True):
            if (folder := part.documents.folder) and listed.inputs:
                recorded = {output.name: output.sha256 for output in folder.manifest.outputs}
                for entry in entries[listed.inputs[0] + 1 :][: len(part.files()[1])]:
                    if entry.sha256 != recorded[entry.name]:
                        cause = "The file's SHA-256 is not the one in its manifest."
                        raise damaged(folder.path / entry.name, "hash-mismatch", cause)

    def describe(self, manifest: Manifest) -> dict[str, Any]:
        contents = {k: v for k, v in manifest.contents.items() if k not in ("parts", "origins")}
        splits = contents["splits"].values()
        return contents | {
            "layout": manifest.settings["layout"],
            "datasets": list(dict.fromkeys(entry.dataset for entry in self._lineage.parts)),
            "documents": sum(each.get("sequences", each.get("documents")) for each in splits),
            "tokens": sum(each["tokens"] for each in splits),
        }

    def _require_fitting_ids(self, checked: Checked) -> None:
        held = int(np.iinfo(self.dtype).max) + 1
        limit = min(held, self._size or held)
        if checked.smallest >= 0 and checked.largest < limit:
            return
        stored = self.parts[checked.part].documents.indexed
        start = stored.start_of(checked.first)
        token = checked.smallest if checked.smallest < 0 else checked.largest
        place = next(
            at + int(np.argmax(ids == token)) for at, ids in stored.slices(start) if token in ids
        )
        where = document_at(stored, place)
        if token < 0 or self._size:
            raise id_out_of_range(token, where)
        cause = f"This document holds the id {token}, which {self.dtype.name} cannot hold."
        raise Error("id-too-wide", cause, where, "Pass a wider --dtype.")


class _PartReader(Reader):
    def __init__(self, parts: list[Part]) -> None:
        super().__init__(ReadOptions())
        self.parts = parts


@dataclass(frozen=True)
class _Group(FileSegment):
    """Consecutive documents of one part. The one span gives their size in bytes."""

    part: int
    documents: range

    def chunks(self, reader: Reader) -> Iterator[Chunk]:
        assert isinstance(reader, _PartReader)
        stored, documents = reader.parts[self.part].documents.indexed, self.documents
        start, stop = stored.start_of(documents.start), stored.start_of(documents.stop)
        smallest, largest, digest = 0, 0, xxhash.xxh3_128()
        for _, ids in stored.slices(start, stop):
            digest.update(ids.data)
            smallest = min(smallest, int(ids.min())) if ids.dtype.kind == "i" else 0
            largest = max(largest, int(ids.max()))
        edges = documents.start, documents.stop
        checked = Checked(self.part, *edges, smallest, largest, digest.hexdigest())
        block = _Block([checked], Tally(len(documents), len(documents)))
        yield Chunk(self.split, [(self.spans[0].number, block)], self.size)


class _Block(NamedTuple):
    records: list[Checked]
    tally: Tally
    fragment: None = None
    size: int = 0

    def content(self) -> bytes:
        return msgspec.json.encode(self.records)

    def parse(self, options: ReadOptions) -> "_Block":
        return self


class _Checking:
    name = "checked ids"

    def __call__(self, chunks: Iterator[ParsedChunk[Any]], out: Staging, number: int) -> Output:
        return Output(msgspec.to_builtins(next(chunks).records[0]))
