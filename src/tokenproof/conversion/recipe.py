"""The job of `convert`, which copies the ids and checks them on the way.

With --part-size, a task writes each part. Else `assemble` writes all, since passing ids to it from
tasks would write them twice.
"""

import math
import os
from abc import abstractmethod
from collections.abc import Iterator
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, TypeAlias

import msgspec
import numpy as np
from msgspec import UNSET, UnsetType

from tokenproof.base.findings import Error
from tokenproof.base.hints import Hint
from tokenproof.base.progress import OnProgress, Progress
from tokenproof.base.report.summary import pinned
from tokenproof.base.wording import listing, percent
from tokenproof.conversion.lineage import EXCLUDED, Excluded, Lineage, Share
from tokenproof.conversion.order import Mixture
from tokenproof.conversion.parts import Part
from tokenproof.conversion.piles import Piles, Stored
from tokenproof.conversion.sections import Section, sections_of
from tokenproof.conversion.shuffling import record_draws
from tokenproof.dataset.stored import StoredTokens, damaged, id_out_of_range
from tokenproof.inputs.corpus import Corpus
from tokenproof.jobs.figures import OutputFigures, by_split
from tokenproof.jobs.manifest import Artifact, InputEntry, Manifest
from tokenproof.jobs.recipe import Assembled, Recipe
from tokenproof.jobs.results import Result
from tokenproof.jobs.tasks import Assignment, Plan, PlanEntry
from tokenproof.jobs.workers.executor import Executor
from tokenproof.jobs.workspace import Staging, Workspace, short_digest
from tokenproof.tokenizer.tokenizer_file import FILENAME as TOKENIZER

# The documents are copied in groups of about this many tokens.
GROUP_TOKENS = 1 << 23
# The least size of a pile. It grows until each run's slice of it has at least _SLICE_BYTES.
PILE_BYTES, _SLICE_BYTES = 1 << 26, 1 << 17
Groups: TypeAlias = Iterator[tuple[Part, range]]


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
    mixture: list[Share] | UnsetType = UNSET

    def own_rows(self) -> list[tuple[str, str]]:
        unit = "documents" if self.pad_id is UNSET else "sequences"
        dropped = f"; {self.excluded:,} excluded" if self.excluded else ""
        rows = [("from", listing(self.datasets)), (unit, by_split(self.splits, unit) + dropped)]
        for each in self.mixture or []:
            taken = f"{each.epochs:.2f} epochs of {each.dataset}"
            rows.append(("shuffled", f"{taken}: {each.tokens:,} tokens, {percent(each.share)}"))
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
    # Each worker of a shuffle holds a few piles.
    workers = 2
    mixture: Mixture | None = None
    part_size: int | None = None
    _piles: Piles | None = None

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
    def write(self, results: Iterator[Result], out: Staging) -> Assembled:
        """Write the splits, or with --part-size, what the tasks have left to do."""

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"progress": None}

    @cached_property
    def sections(self) -> list[Section]:
        tokens = dict.fromkeys(self.splits, 0)
        for part in self.parts:
            tokens[part.split.name] += len(part.kept.ids)
        if self.mixture:
            tokens[self.splits[0]] = self.mixture.tokens
        return sections_of(tokens, (self.part_size or math.inf) / self.dtype.itemsize)

    def owns(self, name: str) -> bool:
        return name == EXCLUDED or (name == TOKENIZER and bool(self._copy)) or self.holds_ids(name)

    def plan(self, corpus: Corpus) -> Plan:
        tasks = [Assignment(len(each.tokens)) for each in self.sections if self.part_size]
        return [PlanEntry(number, task, is_one_task=True) for number, task in enumerate(tasks)]

    def most_workers(self, corpus: Corpus) -> int | None:
        return min(self.workers, len(self.sections)) if self.part_size else 1

    def get_ready(self, corpus: Corpus, workspace: Workspace, executor: Executor) -> None:
        # Only parts are kept for a later run, and those only if the sources' bytes are the same.
        content = corpus.digests() if self.part_size else os.urandom(16)
        self._content = short_digest([content, workspace.job])
        if self.mixture is None:
            return
        self._piles = piles = self._planned_piles(self.mixture, workspace, executor)
        record_draws(self.mixture, self._lineage)
        if piles.folder:
            total, done = sum(len(run.documents) for run in piles.runs), 0
            with executor.pool(piles.sort_run, self.workers) as pool:
                for documents in pool.map(piles.runs):
                    done += documents
                    self.report_progress(done / total - 1, done)

    def report_progress(self, written: float, documents: int) -> None:
        """`written` is the share so far. While the runs are sorted, it rises from -1 to 0."""
        is_sorted_first = self._piles and self._piles.folder
        if self.progress:
            self.progress(Progress((1 + written) / 2 if is_sorted_first else written, documents))

    def groups(self, section: Section) -> Groups:
        """Its documents in their final order, as ranges in each part's `kept`."""
        if self._piles and section.split == self.splits[0]:
            piles = self._piles_of(section)
            held = (part for pile in piles for part in self._piles.documents(pile))
            groups: Groups = ((part, range(len(part.kept))) for part in held)
        else:
            groups = section.groups(self.parts, GROUP_TOKENS)
        for part, documents in groups:
            largest = self._largest_fitting_id(part.kept.indexed, documents)
            self._largest_id = max(self._largest_id, largest)
            yield part, documents

    def all_groups(self) -> Groups:
        total, tokens, done = sum(len(each.tokens) for each in self.sections), 0, 0
        for section in self.sections:
            for part, documents in self.groups(section):
                yield part, documents
                tokens += int(np.ptp(part.kept.indexed.bounds(documents.start, documents.stop)))
                done += len(documents)
                self.report_progress(min(1, tokens / (total or 1)), done)

    def as_stored(self, part: Part, documents: range) -> Stored:
        """These documents as they are to be written."""
        split = part.kept
        bounds = split.indexed.bounds(documents.start, documents.stop)
        start, stop = int(bounds[0]), int(bounds[-1])
        columns = [split.ids.read(start, stop).astype(self.dtype, copy=False)]
        if split.mask is not None:
            columns.append(split.mask.read(start, stop).astype(np.uint8, copy=False))
        return Stored(columns, bounds - start)

    def assemble(self, results: Iterator[Result], out: Staging) -> Assembled:
        contents, findings, _ = self.write(results, out)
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

    def _planned_piles(self, mixture: Mixture, workspace: Workspace, executor: Executor) -> Piles:
        width = self.dtype.itemsize
        most = max(PILE_BYTES, math.isqrt(mixture.tokens * width * _SLICE_BYTES)) // width
        shuffled = [each for each in self.sections if each.split == self.splits[0]]
        self._pile_edges = mixture.cut_into_piles([each.tokens.start for each in shuffled], most)
        own = executor.own_of(self.sections, lambda section: len(section.tokens))
        piles = [
            pile for each in own if each.split == self.splits[0] for pile in self._piles_of(each)
        ]
        # Temporary files save nothing for one pile, or for sources that fit in memory.
        is_small = len(piles) < 2 or sum(feed.tokens for feed in mixture.feeds) <= most
        return Piles(
            mixture,
            read=self._checked_as_stored,
            dtypes=[self.dtype, np.dtype("u1")][: 1 + (self.parts[0].split.mask is not None)],
            run_tokens=most,
            own=range(piles[0], piles[-1] + 1) if piles else range(0),
            folder=None if is_small else workspace.root / "runs",
            salt=int(self._content[:16], 16),
        )

    def _piles_of(self, section: Section) -> range:
        return range(*self._pile_edges.searchsorted([section.tokens.start, section.tokens.stop]))

    def _checked_as_stored(self, part: Part, documents: range) -> Stored:
        self._largest_fitting_id(part.kept.indexed, documents)
        return self.as_stored(part, documents)

    def _largest_fitting_id(self, stored: StoredTokens, documents: range) -> int:
        """Raises if an id is outside the vocabulary, or too wide for the output."""
        held = int(np.iinfo(self.dtype).max) + 1
        limit, largest = min(held, self._size or held), 0
        edges = stored.start_of(documents.start), stored.start_of(documents.stop)
        for start, ids in stored.slices(*edges):
            largest = max(largest, int(ids.max()))
            is_negative = ids.dtype.kind == "i" and ids.min() < 0
            if is_negative or (self._size and largest >= limit):
                raise id_out_of_range(stored, start, limit)
            if largest >= limit:
                cause = (
                    f"This document holds the id {largest}, which {self.dtype.name} cannot hold."
                )
                where = stored.where_at(start + int(ids.argmax()))
                raise Error("id-too-wide", cause, where, Hint("Pass a wider {--dtype}."))
        return largest
