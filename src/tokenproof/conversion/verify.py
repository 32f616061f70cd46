"""`verify` on a converted folder: its documents against those of its sources.

This is the plain reference of `convert`. It takes one document at a time.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from tokenproof.base.arrays import offsets_from
from tokenproof.base.findings import Finding, Where
from tokenproof.base.hints import Hint
from tokenproof.base.progress import Progress
from tokenproof.conversion.lineage import EXCLUDED, Excluded, Lineage, PartEntry
from tokenproof.conversion.order import keys_of
from tokenproof.dataset.folder import Folder, require_sizes
from tokenproof.dataset.layouts.layout import Widths
from tokenproof.dataset.layouts.table import read_files, read_tables
from tokenproof.dataset.opening import find_dataset
from tokenproof.dataset.split import Split
from tokenproof.dataset.stored import SLICE_ITEMS, CountingIndex, DocumentIndex, Positions, damaged
from tokenproof.dataset.tables.files import TableFile, table_format
from tokenproof.dataset.width import as_dtype
from tokenproof.inputs.batch import Fragment
from tokenproof.jobs.manifest import FILENAME, checked, damaged_manifest
from tokenproof.prepare.chat.checkpoint import checkpoint_faults
from tokenproof.prepare.chat.settings import ChatSettings
from tokenproof.prepare.comparer import Comparer, Comparison, DocumentsByRecord, Expected, Sample
from tokenproof.prepare.verification import FolderFigures, Verification

SAMPLE_DOCUMENTS = 10_000
_RECORDS_IN_A_TASK = 2_000
_AGAIN = Hint("Delete manifest.json, then run the convert command again with {--overwrite}.")


class _Stretch(NamedTuple):
    ids: NDArray[Any]
    mask: NDArray[np.bool_] | None


class _SourcePart(NamedTuple):
    """One source split, with what `convert` was told to do to it."""

    number: int
    entry: PartEntry
    source: Split
    excluded: Positions
    # Under --pack, the most tokens in a piece of a document.
    piece_length: int | None
    delimiter_first: bool


def verify_converted(run: Verification) -> list[Finding]:
    folder, figures = run.folder, run.figures
    assert isinstance(figures, FolderFigures)
    if folder.has_mask:
        settings = checked(folder.path, run.manifest.settings, ChatSettings)
        run.findings += checkpoint_faults(settings, run.dataset.lazy_tokenizer.path)
    else:
        run.check_manifest("width", folder.dtype, run.manifest.settings["dtype"])
    if not run.find_inputs("no document was recomputed"):
        return []

    entries = checked(folder.path, run.manifest.contents, Lineage).parts
    excluded = _excluded(folder)
    piece_length = settings.max_length if run.manifest.settings.get("repacked") else None
    parts = [
        _SourcePart(
            number,
            entry,
            _opened(run, entry),
            np.array(excluded.get(number, []), np.int64),
            piece_length,
            folder.layout.delimiter_first,
        )
        for number, entry in enumerate(entries)
        if entry.inputs
    ]
    for name, split in run.splits.items():
        counted = sum(_count(part) for part in parts if part.entry.split == name)
        if counted != len(split):
            message = f"The sources give another number of {name} documents than is stored."
            where = Where(str(folder.path / FILENAME))
            return [Finding("count-mismatch", "fault", message, where, counted, len(split))]

    step = 1 if run.recomputes_all else max(1, (figures.documents or 0) // SAMPLE_DOCUMENTS)
    tasks = [(n, records) for n, part in enumerate(parts) for records in _chosen(part, step)]
    tasks = list(run.executor.own_of(tasks, lambda task: len(task[1])))
    figures.reference = "the sources"
    compare = _PartComparer(parts, Comparer(run.splits, "Its source", _AGAIN))
    with run.executor.pool(compare, len(tasks)) as pool:
        for done, comparison in enumerate(pool.map(tasks), 1):
            if comparison.fault:
                return [comparison.fault]
            figures.documents_recomputed += comparison.matched.total()
            figures.tokens_recomputed += comparison.tokens
            if run.progress:
                run.progress(Progress(done / len(tasks), figures.documents_recomputed))
    return []


def _opened(run: Verification, entry: PartEntry) -> Split:
    if max(entry.inputs) >= len(run.inputs) or entry.split not in run.splits:
        raise damaged_manifest(run.path, "one of its parts has no input or no split")
    files = [run.inputs[number].file for number in entry.inputs]
    if files[0].name == FILENAME:
        return find_dataset(files[0].parent).split(entry.split)
    if entry.has_records:  # Of other tools' files, only tables have records.
        split = read_tables([TableFile(f, table_format(f) or "") for f in files])
    else:
        split = read_files(files, Widths(as_dtype(entry.dtype)))
    return replace(split, name=entry.split, dataset=entry.dataset, eot=entry.boundary)


def _excluded(folder: Folder) -> dict[int, list[int]]:
    """The excluded documents of each part."""
    found: dict[int, list[int]] = {}
    listed = {folder.path / e.name: e for e in folder.manifest.outputs if e.name == EXCLUDED}
    require_sizes(listed)
    for path in listed:
        try:
            for line in msgspec.json.Decoder(Excluded).decode_lines(path.read_bytes()):
                found.setdefault(line.part, []).append(line.document)
        except msgspec.DecodeError as error:
            raise damaged(path, "bad-list", f"This is no list of documents ({error}).") from None
    return found


def _count(part: _SourcePart) -> int:
    """How many documents the part must have given."""
    total = 0
    for first, bounds in part.source.indexed.bound_slices():
        copies = _copies(part, first + np.arange(len(bounds) - 1))
        pieces = -(-np.diff(bounds) // part.piece_length) if part.piece_length else 1
        total += int((copies * pieces).sum())
    return total


def _copies(part: _SourcePart, documents: Positions) -> Positions:
    """How often the output must hold each of these."""
    copies = np.ones(len(documents), np.int64)
    if drawn := part.entry.drawn:
        keys = keys_of(documents, drawn.seed, part.number, drawn.epochs)
        copies = drawn.epochs * copies + (keys < drawn.key)
    return np.where(np.isin(documents, part.excluded), 0, copies)


def _records_of(part: _SourcePart) -> DocumentIndex | None:
    """Each document's record. None for a source of release 0.2 whose inputs are gone."""
    return part.source.records if part.entry.has_records else CountingIndex(len(part.source), 0)


def _chosen(part: _SourcePart, step: int) -> Iterator[Positions]:
    """The records of every `step`th document and of the last one, in groups of one task."""
    if (index := _records_of(part)) is None:
        return
    documents = np.union1d(np.arange(0, len(index), step), [len(index) - 1])
    records = np.unique(index.at(documents))
    for first in range(0, len(records), _RECORDS_IN_A_TASK):
        yield records[first : first + _RECORDS_IN_A_TASK]


@dataclass
class _PartComparer:
    parts: list[_SourcePart]
    compare: Comparer
    _documents_of: dict[int, DocumentsByRecord] = field(default_factory=dict)

    def __call__(self, task: tuple[int, Positions]) -> Comparison:
        number, records = task
        part, index = self.parts[number], _records_of(self.parts[number])
        assert index is not None
        if number not in self._documents_of:
            self._documents_of[number] = DocumentsByRecord(index, part.source.is_reordered)
        documents = self._documents_of[number](records)
        documents = documents.repeat(_copies(part, documents))
        return self.compare(_samples(part, documents, index.at(documents)))


def _samples(part: _SourcePart, documents: Positions, records: Positions) -> Iterator[Sample]:
    """What must be stored for these documents, in samples of bounded size."""
    waiting: list[tuple[int, _Stretch]] = []
    tokens, documents_of = 0, Counter(records.tolist())
    for document, record in zip(documents.tolist(), records.tolist(), strict=True):
        if tokens >= SLICE_ITEMS and record != waiting[-1][0]:
            yield _sample(part, waiting)
            waiting, tokens = [], 0
        start, stop = part.source.span(document)
        if part.piece_length:
            waiting += [(record, piece) for piece in _pieces(part, start, stop)]
        elif (
            stop - start <= SLICE_ITEMS or part.source.mask is not None or documents_of[record] > 1
        ):
            stretches = _stretches(part, start, stop, stop - start + 1)
            waiting += [(record, whole) for whole in stretches]
        else:
            yield from _fragments(part, record, _stretches(part, start, stop, SLICE_ITEMS // 2))
            continue
        tokens += stop - start
    if waiting:
        yield _sample(part, waiting)


def _stretches(part: _SourcePart, start: int, stop: int, length: int) -> Iterator[_Stretch]:
    """A document in stretches of that length, with its delimiter where the output has it."""
    source, delimiter = part.source, part.entry.delimiter
    if delimiter and start < stop:
        edge = start if delimiter.comes_first else stop - 1
        if delimiter.id in source.ids.read(edge, edge + 1):
            start, stop = (start + 1, stop) if delimiter.comes_first else (start, stop - 1)
    for first in range(start, max(stop, start + 1), length):
        last = min(stop, first + length)
        ids = source.ids.read(first, last).astype(np.int64)
        if delimiter and part.delimiter_first and first == start:
            ids = np.insert(ids, 0, delimiter.id)
        if delimiter and not part.delimiter_first and last == stop:
            ids = np.append(ids, delimiter.id)
        mask = None if source.mask is None else source.mask.read(first, last) != 0
        yield _Stretch(ids, mask)


def _pieces(part: _SourcePart, start: int, stop: int) -> Iterator[_Stretch]:
    """Under --pack, a document is stored in pieces, whose first tokens are not trained."""
    assert part.piece_length
    for first in range(start, stop, part.piece_length):
        last = min(stop, first + part.piece_length)
        mask = np.ones(last - first, bool)
        if part.source.mask is not None:
            mask = part.source.mask.read(first, last) != 0
        mask[0] = False
        yield _Stretch(part.source.ids.read(first, last), mask)


def _fragments(part: _SourcePart, record: int, stretches: Iterator[_Stretch]) -> Iterator[Sample]:
    fragment: Fragment = "first"
    stretch = next(stretches)
    for following in stretches:
        yield _sample(part, [(record, stretch)])._replace(fragment=fragment)
        fragment, stretch = "middle", following
    yield _sample(part, [(record, stretch)])._replace(fragment="last")


def _sample(part: _SourcePart, stretches: list[tuple[int, _Stretch]]) -> Sample:
    records, owners = np.unique([record for record, _ in stretches], return_inverse=True)
    ids = [stretch.ids for _, stretch in stretches]
    masks = [stretch.mask for _, stretch in stretches if stretch.mask is not None]
    expected = Expected(
        ids=np.concatenate(ids),
        offsets=offsets_from(list(map(len, ids))),
        mask=np.concatenate(masks) if masks else None,
        owners=owners,
        held_out=np.zeros(len(owners), bool),
        recent={},
    )
    return Sample(part.entry.first_record + records, expected, part.entry.split)
