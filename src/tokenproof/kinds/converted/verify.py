"""`verify` on a converted folder: its documents against those of its sources.

This is the plain reference of `convert`. It takes one document at a time.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import msgspec
import numpy as np

from tokenproof.core.arrays import first_difference
from tokenproof.core.findings import Finding, Where
from tokenproof.core.hints import Hint
from tokenproof.core.progress import Progress
from tokenproof.core.source import document_name
from tokenproof.dataset.folder import Folder, require_sizes
from tokenproof.dataset.layouts.layout import Widths
from tokenproof.dataset.layouts.table import read_files, read_tables
from tokenproof.dataset.split import Split
from tokenproof.dataset.stored import CountingIndex, Positions, damaged
from tokenproof.dataset.width import as_dtype
from tokenproof.jobs.manifest import FILENAME, checked, damaged_manifest
from tokenproof.kinds.chat.checkpoint import checkpoint_faults
from tokenproof.kinds.chat.settings import ChatSettings
from tokenproof.kinds.converted.lineage import EXCLUDED, Excluded, Lineage, PartEntry
from tokenproof.kinds.converted.packed import PackedSplit, pieces_expected
from tokenproof.kinds.opening import find_dataset
from tokenproof.kinds.verification import FolderFigures, Verification
from tokenproof.tables.files import TableFile, table_format

SAMPLE_DOCUMENTS = 10_000
_DOCUMENTS_IN_A_TASK = 2_000
_AGAIN = Hint("Delete manifest.json, then run the convert command again with {--overwrite}.")


class _Batch(NamedTuple):
    """Documents of one part, and the number that each has in the output."""

    part: int
    documents: Positions
    places: Positions


class _Difference(NamedTuple):
    code: str
    what: str
    expected: object
    actual: object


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
    sources = {n: _opened(run, entry) for n, entry in enumerate(entries) if entry.inputs}
    step = 1 if run.recomputes_all else max(1, (figures.documents or 0) // SAMPLE_DOCUMENTS)
    excluded = _excluded(folder)
    batches, counted = _sample(sources, excluded, step)
    compare = partial(_compare, entries, sources, run.splits)
    if run.manifest.settings.get("repacked"):
        length = settings.max_length or 1
        counted = pieces_expected(sources, excluded, length)
        packed = {name: PackedSplit(split, length) for name, split in run.splits.items()}
        compare = partial(_compare_packed, entries, sources, packed)
    for name, split in run.splits.items():
        if counted[name] != len(split):
            message = f"The sources give another number of {name} documents than is stored."
            where = Where(str(folder.path / FILENAME))
            return [Finding("count-mismatch", "fault", message, where, counted[name], len(split))]

    own = run.executor.own_of(batches, lambda batch: len(batch.documents))
    figures.reference = "the sources"
    with run.executor.pool(compare, len(own)) as pool:
        for done, (batch, outcome) in enumerate(zip(own, pool.map(own), strict=True), 1):
            if isinstance(outcome, Finding):
                return [outcome]
            figures.documents_recomputed += len(batch.documents)
            figures.tokens_recomputed += outcome
            if run.progress:
                run.progress(Progress(done / len(own), figures.documents_recomputed))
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


def _sample(
    sources: dict[int, Split], excluded: dict[int, list[int]], step: int
) -> tuple[list[_Batch], Counter[str]]:
    """Every `step`th document and the last of each part, and how many each split should have."""
    batches, counted = [], Counter[str]()
    for number, source in sources.items():
        kept = np.setdiff1d(np.arange(len(source)), excluded.get(number, []), assume_unique=True)
        chosen = np.union1d(np.arange(0, len(kept), step), np.arange(len(kept))[-1:])
        for first in range(0, len(chosen), _DOCUMENTS_IN_A_TASK):
            some = chosen[first : first + _DOCUMENTS_IN_A_TASK]
            batches.append(_Batch(number, kept[some], counted[source.name] + some))
        counted[source.name] += len(kept)
    return batches, counted


def _compare(
    entries: list[PartEntry], sources: dict[int, Split], stored: dict[str, Split], batch: _Batch
) -> Finding | int:
    """The first fault, or else the number of tokens that were compared."""
    entry, source = entries[batch.part], sources[batch.part]
    output = stored[entry.split]

    def fault(number: int, found: _Difference) -> Finding:
        place, document = int(batch.places[number]), int(batch.documents[number])
        message = (
            f"The {found.what} of {document_name(place, entry.split)} is not that of its source, "
            f"document {document} of {entry.dataset}."
        )
        pair = found.expected, found.actual
        return Finding(found.code, "fault", message, output.ids.where(place), *pair, _AGAIN)

    pairs = zip(batch.documents.tolist(), batch.places.tolist(), strict=True)
    for number, (document, place) in enumerate(pairs):
        if difference := next(_differences(source, document, entry, output, place), None):
            return fault(number, difference)
    # A source of release 0.2 may need its inputs to tell its records, and they may be gone.
    records = source.records if entry.has_records else CountingIndex(len(source), 0)
    if records is not None and output.records is not None:
        expected = entry.first_record + records.at(batch.documents)
        if found := first_difference(expected, output.records.at(batch.places)):
            difference = _Difference("source-differs", "record", found.expected, found.actual)
            return fault(found.position, difference)
    return int(output.ids.spans(batch.places)[1].sum())


def _compare_packed(
    entries: list[PartEntry],
    sources: dict[int, Split],
    stored: dict[str, PackedSplit],
    batch: _Batch,
) -> Finding | int:
    entry, source = entries[batch.part], sources[batch.part]
    records = source.records if entry.has_records else CountingIndex(len(source), 0)
    if records is None:  # A source of release 0.2 needs its inputs for that.
        return 0
    own = (entry.first_record + records.at(batch.documents)).tolist()
    for document, record in zip(batch.documents.tolist(), own, strict=True):
        if (token := stored[entry.split].first_missing(source, document, record)) is not None:
            message = (
                f"No row holds document {document} of {entry.dataset} as it is there, from its "
                f"token {token} on."
            )
            where = Where(str(stored[entry.split].split.ids.file_at(0)))
            return Finding("ids-differ", "fault", message, where, hint=_AGAIN)
    return int(source.indexed.spans(batch.documents)[1].sum())


def _differences(
    source: Split, document: int, entry: PartEntry, output: Split, place: int
) -> Iterator[_Difference]:
    start, stop = source.span(document)
    our_start, our_stop = output.span(place)
    if delimiter := entry.delimiter:
        edge = start if delimiter.comes_first else stop - 1
        if start < stop and delimiter.id in source.ids.read(edge, edge + 1):
            start, stop = (start + 1, stop) if delimiter.comes_first else (start, stop - 1)
        is_first = output.layout.delimiter_first
        edge = our_start if is_first else our_stop - 1
        stored = output.ids.read(max(0, edge), edge + 1).tolist()
        if stored != [delimiter.id]:
            yield _Difference("ids-differ", "delimiter", [delimiter.id], stored)
        our_start, our_stop = (our_start + 1, our_stop) if is_first else (our_start, our_stop - 1)
    if stop - start != our_stop - our_start:
        yield _Difference("ids-differ", "length", stop - start, our_stop - our_start)
    sides = [("ids-differ", "id", source.ids, output.ids)]
    if source.mask is not None and output.mask is not None:
        sides.append(("mask-differs", "mask", source.mask, output.mask))
    for code, what, theirs, ours in sides:
        for at, values in theirs.slices(start, stop):
            first = our_start + at - start
            if found := first_difference(values, ours.read(first, first + len(values))):
                token = at - start + found.position
                yield _Difference(code, f"{what} at token {token}", found.expected, found.actual)
