"""The splits that are converted: their delimiters, their files and their records."""

import os
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain
from pathlib import Path

import msgspec
import numpy as np

from tokenproof.base.files import system_errors
from tokenproof.base.storage.paths import AnyPath, as_path, local_path, path_from
from tokenproof.conversion.lineage import Lineage, PartEntry
from tokenproof.dataset.delimiters import Delimiter
from tokenproof.dataset.folder import Folder
from tokenproof.dataset.sources import OriginEntry
from tokenproof.dataset.split import Split
from tokenproof.dataset.stored import Positions
from tokenproof.dataset.views import Selected, without
from tokenproof.inputs.input import Input, file_input, printable
from tokenproof.jobs.manifest import FILENAME


@dataclass
class Part:
    """One split of one source dataset. `folder` is set if the dataset has a manifest."""

    split: Split
    folder: Folder | None
    # The delimiter that these documents have, if it may be moved to suit the new layout.
    delimiter: Delimiter | None = None
    # The id that ends each document: a delimiter, or a token that the tokenizer itself adds.
    end_id: int | None = None
    # The number, in the output, of the first record of this part's dataset.
    first_record: int = 0
    # The sorted numbers of the documents to leave out.
    excluded: Positions = field(default_factory=lambda: np.zeros(0, np.int64))

    @classmethod
    def of(cls, split: Split, folder: Folder | None) -> "Part":
        split.require_trainable()
        split.require_documents()
        delimiter = split.delimiter
        if folder:
            return cls(split, folder, delimiter, folder.end_id)
        if delimiter and split.ids.ends is not None:
            # With an index, the documents need not have a delimiter at all.
            at_start = Delimiter(delimiter.id, comes_first=True).share_in(split.ids)
            at_end = Delimiter(delimiter.id, comes_first=False).share_in(split.ids)
            is_there = max(at_start, at_end) > 0.5 or split.eot is not None
            delimiter = Delimiter(delimiter.id, at_start > at_end) if is_there else None
        if delimiter is None:
            return cls(split, None)
        # A token that the tokenizer itself puts around a text, such as BOS, stays where it is.
        tokenizer = split.tokenizer.get()
        if tokenizer and delimiter.id in tokenizer.encode_in_template(""):
            return cls(split, None, None, None if delimiter.comes_first else delimiter.id)
        return cls(split, None, delimiter, delimiter.id)

    @property
    def boundary(self) -> int | None:
        """The id that shows where documents end, if no index does."""
        return self.split.require_delimiter().id if self.split.ids.ends is None else None

    @cached_property
    def kept(self) -> Split:
        return without(self.split, self.excluded)

    def records(self, documents: Positions) -> Positions:
        """The output's record numbers for documents of `kept`.

        A document whose record is not known counts as a record of its own.
        """
        if (index := self.kept.records) is not None:
            return self.first_record + index.at(documents)
        return self.first_record + self.in_source(documents)

    def in_source(self, documents: Positions) -> Positions:
        """The numbers that documents of `kept` have in `split`."""
        return self.kept.documents[documents] if isinstance(self.kept, Selected) else documents

    def files(self) -> tuple[list[AnyPath], list[AnyPath]]:
        """The files that open it (its manifest, or its files of ids), and all its other files."""
        if self.folder:
            return [self.folder.path / FILENAME], list(self.split.listed)
        data = [file.known_as for file in self.split.ids.files]
        others = chain.from_iterable(map(self.split.layout.files_beside, data))
        with system_errors(self.split.dataset):
            return data, [path for path in others if path.exists()]


def inputs_and_lineage(parts: list[Part], output: AnyPath) -> tuple[list[Input], Lineage]:
    """Lists the parts' files, and gives each part its place among the output's records."""
    inputs: list[Input] = []
    lineage = Lineage([], [], any(part.folder and part.folder.is_reordered for part in parts))
    first_records: dict[object, int] = {}
    for part in parts:
        split = part.split
        has_records = split.records is not None
        # The splits of a folder of ours share one numbering of records.
        key = split.dataset if part.folder and has_records else (split.dataset, split.name)
        if key not in first_records:
            first_records[key] = sum(origin.records for origin in lineage.origins)
            lineage.origins += _origins(part, output)
        part.first_record = first_records[key]
        opening, others = part.files() if len(split) else ([], [])
        entry = PartEntry(
            dataset=printable(split.dataset),
            split=split.name,
            inputs=list(range(len(inputs), len(inputs) + len(opening))),
            dtype=split.ids.dtype.name,
            boundary=part.boundary,
            delimiter=part.delimiter,
            first_record=part.first_record,
            has_records=has_records,
        )
        lineage.parts.append(entry)
        inputs += [file_input(_as_given(path, split), split.name) for path in (*opening, *others)]
    return inputs, lineage


def moved_path(relative: str | None, folder: AnyPath, output: AnyPath) -> str | None:
    """Rebase a path that is relative to a source's folder, so that it is relative to `output`."""
    return path_from(output, f"{folder}/{relative}") if relative and local_path(folder) else None


def _origins(part: Part, output: AnyPath) -> list[OriginEntry]:
    split, history = part.split, part.split.history
    if history is None or split.records is None:
        files = split.ids.files
        place = files[0].path if len(files) == 1 else as_path(split.dataset)
        return [OriginEntry.of_files(split.name, {_as_given(place, split): len(split)})]
    origins = []
    for origin in history.origins:
        paths = (moved_path(each.relative_path, history.folder, output) for each in origin.inputs)
        inputs = [
            msgspec.structs.replace(entry, relative_path=path)
            for entry, path in zip(origin.inputs, paths, strict=True)
        ]
        origins.append(OriginEntry(origin.options, inputs))
    return origins


def _as_given(path: AnyPath, split: Split) -> AnyPath:
    """Opening makes a path absolute. If the user gave a relative one, the manifest gets that."""
    if isinstance(path, Path) and not os.path.isabs(split.dataset):
        return Path(os.path.relpath(path))
    return path
