"""The job of `convert`. It has no tasks: `assemble` copies the ids, and checks them on the way.

Passing ids from a task to `assemble` through a temporary file would write them twice.
"""

from abc import abstractmethod
from collections.abc import Iterator
from typing import Any, ClassVar, NamedTuple

import msgspec
import numpy as np
from msgspec import UNSET, UnsetType

from tokenproof.base.findings import Error
from tokenproof.base.hints import Hint
from tokenproof.base.progress import OnProgress, Progress
from tokenproof.base.report.summary import pinned
from tokenproof.base.wording import listing, percent
from tokenproof.conversion.lineage import EXCLUDED, Excluded, Lineage
from tokenproof.conversion.parts import Part
from tokenproof.dataset.stored import StoredTokens, damaged, id_out_of_range
from tokenproof.jobs.figures import OutputFigures, by_split
from tokenproof.jobs.manifest import Artifact, InputEntry, Manifest
from tokenproof.jobs.recipe import Assembled, Recipe
from tokenproof.jobs.results import Result
from tokenproof.jobs.workspace import Staging
from tokenproof.tokenizer.tokenizer_file import FILENAME as TOKENIZER

# The documents are copied in groups of about this many tokens.
GROUP_TOKENS = 1 << 23


class RecordedTokenizer(NamedTuple):
    """`size` is None if the tokenizer is unknown. `copy` is a tokenizer.json to keep."""

    artifact: Artifact | None
    size: int | None
    copy: bytes | None = None


class ConvertFigures(OutputFigures, kw_only=True):
    done: ClassVar[str] = "Converted into"

    datasets: list[str]
    tokenizer: str
    layout: str
    dtype: str
    vocabulary_size: int
    splits: dict[str, dict[str, int]]
    tokens: int
    excluded: int
    # Token data has `end_id`, and chat data has `pad_id`.
    end_id: int | UnsetType | None = UNSET
    pad_id: int | UnsetType = UNSET
    fill: float | UnsetType = UNSET  # For packed rows.

    def own_rows(self) -> list[tuple[str, str]]:
        unit = "documents" if self.pad_id is UNSET else "sequences"
        dropped = f"; {self.excluded:,} excluded" if self.excluded else ""
        rows = [("from", listing(self.datasets)), (unit, by_split(self.splits, unit) + dropped)]
        if self.fill is not UNSET:
            rows.append(("rows", f"{by_split(self.splits, 'rows')}, {percent(self.fill)} full"))
        return [
            *rows,
            ("tokens", by_split(self.splits, "tokens")),
            ("tokenizer", pinned(self.tokenizer, self.commit)),
            ("layout", f"{self.layout}, {self.dtype}"),
        ]


class Conversion(Recipe):
    reads_records = False
    figures_type = ConvertFigures
    progress: OnProgress | None = None
    allow_cut = False

    def __init__(
        self, parts: list[Part], lineage: Lineage, tokenizer: RecordedTokenizer, dtype: str
    ) -> None:
        self.parts, self.tokenizer = parts, tokenizer.artifact
        self.dtype = np.dtype(dtype).newbyteorder("<")
        self.splits = list(dict.fromkeys(part.split.name for part in parts))
        self._lineage, self._size, self._copy = lineage, tokenizer.size, tokenizer.copy
        self._largest_id = 0

    @abstractmethod
    def holds_ids(self, name: str) -> bool:
        """Whether a file of that name is one of the layout's."""

    @abstractmethod
    def copy(self, groups: Iterator[tuple[Part, range]], out: Staging) -> Assembled:
        """Write these documents of each part's `kept`."""

    def owns(self, name: str) -> bool:
        return name == EXCLUDED or (name == TOKENIZER and bool(self._copy)) or self.holds_ids(name)

    def assemble(self, results: Iterator[Result], out: Staging) -> Assembled:
        contents, findings, _ = self.copy(self._checked_groups(), out)
        for number, entry in enumerate(self._lineage.parts):
            for document in self.parts[number].excluded.tolist():
                line = Excluded(document, entry.split, entry.dataset, number)
                out.file(EXCLUDED).write(msgspec.json.encode(line) + b"\n")
        if self._copy:
            out.file(TOKENIZER).write(self._copy)
        largest_id = max(self._largest_id, contents.get("end_id") or 0)
        shared = {
            "dtype": self.dtype.name,
            "vocabulary_size": self._size or largest_id + 1,
            "excluded": sum(len(part.excluded) for part in self.parts),
        }
        if self.allow_cut:
            shared["allow_cut"] = True
        return Assembled(shared | contents | msgspec.to_builtins(self._lineage), findings)

    def finish_inputs(self, entries: list[InputEntry]) -> None:
        for part, listed in zip(self.parts, self._lineage.parts, strict=True):
            if not listed.inputs:
                continue
            # A part's documents are counted under its first file of ids.
            own = entries[listed.inputs[0] + bool(part.folder) :]
            own[0].records = own[0].documents = len(part.split)
            # Check the source's hashes, or its damage would be hidden behind new, valid ones.
            for (path, recorded), entry in zip(part.split.listed.items(), own, strict=False):
                if entry.sha256 != recorded.sha256:
                    cause = "The file's SHA-256 is not the one in its manifest."
                    raise damaged(path, "hash-mismatch", cause)

    def describe(self, manifest: Manifest) -> dict[str, Any]:
        splits = manifest.contents["splits"].values()
        return manifest.contents | {
            "layout": manifest.settings["layout"],
            "datasets": list(dict.fromkeys(entry.dataset for entry in self._lineage.parts)),
            "documents": sum(each.get("sequences", each.get("documents")) for each in splits),
            "tokens": sum(each["tokens"] for each in splits),
        }

    def _checked_groups(self) -> Iterator[tuple[Part, range]]:
        total = sum(len(part.kept) for part in self.parts)
        done = 0
        for part in self.parts:
            for documents in part.kept.indexed.document_groups(GROUP_TOKENS):
                self._require_fitting_ids(part.kept.indexed, documents)
                yield part, documents
                done += len(documents)
                if self.progress:
                    self.progress(Progress(done / total, done))

    def _require_fitting_ids(self, stored: StoredTokens, documents: range) -> None:
        held = int(np.iinfo(self.dtype).max) + 1
        limit = min(held, self._size or held)
        edges = stored.start_of(documents.start), stored.start_of(documents.stop)
        for start, ids in stored.slices(*edges):
            largest = int(ids.max())
            self._largest_id = max(self._largest_id, largest)
            is_negative = ids.dtype.kind == "i" and ids.min() < 0
            if is_negative or (self._size and largest >= limit):
                raise id_out_of_range(stored, start, limit)
            if largest >= limit:
                cause = (
                    f"This document holds the id {largest}, which {self.dtype.name} cannot hold."
                )
                where = stored.where_at(start + int(ids.argmax()))
                raise Error("id-too-wide", cause, where, Hint("Pass a wider {--dtype}."))
