"""The splits of the datasets that are converted: their files, delimiters and provenance."""

import os
from dataclasses import dataclass, field
from pathlib import Path

import msgspec
import numpy as np

from tokenproof.core.files import system_errors
from tokenproof.core.report import Error
from tokenproof.datasets.chat import ChatFolder
from tokenproof.datasets.converted import Lineage, OriginEntry, PartEntry
from tokenproof.datasets.delimiters import Delimiter
from tokenproof.datasets.documents import Documents, documents_of
from tokenproof.datasets.ids import IdDataset
from tokenproof.datasets.provenance import origins_of
from tokenproof.datasets.reading import Reading
from tokenproof.datasets.token_folder import TokenFolder
from tokenproof.jobs.manifest import FILENAME, InputEntry
from tokenproof.layouts.registry import LAYOUTS
from tokenproof.layouts.stored import Positions
from tokenproof.recipes.tokens.sources import sources_name
from tokenproof.records.input import Input, file_input, printable
from tokenproof.storage.paths import AnyPath, local_path, path_from

_DOCUMENTS_SAMPLED = 2_000


@dataclass
class Part:
    """One split of one dataset."""

    documents: Documents
    # The delimiter that these documents have, if it may be moved to suit the new layout.
    delimiter: Delimiter | None
    # The id that ends each document, be it a delimiter or a token of the tokenizer's template.
    end_id: int | None
    excluded: Positions = field(default_factory=lambda: np.zeros(0, np.int64))
    # The number of the output's first record that belongs to this part's dataset.
    first_record: int = 0
    # False if the records are not known, so that a document stands for itself.
    has_records: bool = False

    @property
    def split(self) -> str:
        return self.documents.split

    def kept(self, documents: range) -> Positions:
        low, high = np.searchsorted(self.excluded, [documents.start, documents.stop])
        numbers = np.arange(documents.start, documents.stop)
        return np.delete(numbers, self.excluded[low:high] - documents.start)

    def records(self, documents: Positions) -> Positions:
        own = self.documents.records(read_inputs=True) if self.has_records else None
        return self.first_record + (documents if own is None else own[documents])

    def files(self) -> tuple[list[AnyPath], list[AnyPath]]:
        """Its manifest or else its files of ids, and then all its other files."""
        if folder := self.documents.folder:
            names = {entry.name: None for entry in folder.outputs(self.split)}
            names |= {
                e.name: None for e in folder.manifest.outputs if e.name == sources_name(self.split)
            }
            return [folder.path / FILENAME], [folder.path / name for name in names]
        data = [file.path for file in self.documents.tokens.files]
        beside = (
            path.with_name(name)
            for path in data
            for name in (
                path.with_suffix(".idx").name,
                f"{path.name}.index",
                f"{path.name}.metadata",
            )
        )
        with system_errors(self.documents.name):
            return data, [path for path in beside if path.exists()]


def parts_of(dataset: IdDataset, reading: Reading, is_eot_given: bool) -> list[Part]:
    if isinstance(dataset, ChatFolder):
        return [
            Part(documents_of(dataset, s, reading), None, None) for s in dataset.contents.splits
        ]
    splits = [documents_of(dataset, split, reading) for split in dataset.splits]
    if folder := dataset.folder:
        eot, is_first = folder.settings.eot, LAYOUTS[folder.settings.layout].delimiter_first
        delimiter = None if eot is None else Delimiter(eot, is_first)
        return [Part(each, delimiter, folder.contents.end_id) for each in splits]
    return [_foreign_part(each, reading, is_eot_given) for each in splits]


def _foreign_part(documents: Documents, reading: Reading, is_eot_given: bool) -> Part:
    if (delimiter := reading.delimiter(documents.tokens)) is None:
        return Part(documents, None, None)
    if documents.eot is None:  # An index shows the documents, which may have no delimiter at all.
        at_start, at_end = (
            edge_share(documents, Delimiter(delimiter.id, b)) for b in (True, False)
        )
        if max(at_start, at_end) <= 0.5 and not is_eot_given:
            return Part(documents, None, None)
        delimiter = Delimiter(delimiter.id, comes_first=at_start > at_end)
    # A token that the tokenizer itself puts around a text, such as BOS, stays where it is.
    if reading.tokenizer and delimiter.id in reading.tokenizer.ids("", template=True):
        return Part(documents, None, None if delimiter.comes_first else delimiter.id)
    return Part(documents, delimiter, delimiter.id)


def edge_share(documents: Documents, delimiter: Delimiter) -> float:
    """The share of the first documents that begin, or end, with it."""
    bounds = documents.indexed.bounds(0, _DOCUMENTS_SAMPLED)
    return float(delimiter.found_at(documents.tokens, bounds).sum() / max(1, len(bounds) - 1))


def inputs_and_lineage(parts: list[Part], output: AnyPath) -> tuple[list[Input], Lineage]:
    """Lists the parts' files, and gives each part its place among the output's records."""
    inputs: list[Input] = []
    lineage, records = Lineage([], []), 0
    placed: dict[object, int] = {}
    for part in parts:
        documents = part.documents
        opening, others = part.files() if len(documents) else ([], [])
        part.has_records = _has_records(documents)
        # The splits of a folder of ours share one numbering of records.
        key = documents.name if part.has_records else (documents.name, part.split)
        if key not in placed:
            placed[key] = records
            origins = _origins(part, output)
            lineage.origins += origins
            records += sum(origin.records for origin in origins)
        part.first_record = placed[key]
        lineage.parts.append(
            PartEntry(
                dataset=printable(documents.name),
                split=part.split,
                inputs=list(range(len(inputs), len(inputs) + len(opening))),
                dtype=documents.tokens.dtype.name,
                boundary=documents.eot,
                delimiter=part.delimiter,
                first_record=part.first_record,
                has_records=part.has_records,
            )
        )
        inputs += [file_input(_as_given(p, documents), part.split) for p in (*opening, *others)]
    return inputs, lineage


def _has_records(documents: Documents) -> bool:
    """Other tools' files have none, and a folder of 0.2.0 may need its inputs to find them."""
    try:
        return documents.records(read_inputs=True) is not None
    except Error as error:
        if error.finding.code != "input-changed":
            raise
        return False


def _origins(part: Part, output: AnyPath) -> list[OriginEntry]:
    documents = part.documents
    if (folder := documents.folder) and part.has_records:
        return [
            OriginEntry(origin.options, [_seen_from(output, e, folder) for e in origin.inputs])
            for origin in origins_of(folder)
        ]
    files, number = documents.tokens.files, len(documents)
    place = files[0].path if len(files) == 1 and not documents.chats else documents.dataset.path
    name, path = printable(place.name), printable(_as_given(place, documents))
    entry = InputEntry(name, part.split, path, None, None, "", "bytes", number, number, 0, 0)
    return [OriginEntry(None, [entry])]


def _as_given(path: AnyPath, documents: Documents) -> AnyPath:
    """Opening makes a path absolute. If the user gave a relative one, the manifest gets that."""
    if isinstance(path, Path) and not os.path.isabs(documents.name):
        return Path(os.path.relpath(path))
    return path


def _seen_from(output: AnyPath, entry: InputEntry, folder: TokenFolder | ChatFolder) -> InputEntry:
    relative = moved_path(entry.relative_path, folder.path, output)
    return msgspec.structs.replace(entry, relative_path=relative)


def moved_path(relative: str | None, folder: AnyPath, output: AnyPath) -> str | None:
    """A path from a source's folder, as a path from the output."""
    return path_from(output, f"{folder}/{relative}") if relative and local_path(folder) else None
