"""`verify` on a converted folder: its hashes, and its documents against those of its sources.

This is the plain reference of `convert`. It takes one document at a time.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import msgspec
import numpy as np

from tokenproof.checks.chat.folder import count_faults as chat_count_faults
from tokenproof.checks.chat.serving import serving_faults
from tokenproof.checks.hashes import check_hashes
from tokenproof.checks.inputs import changed_files, check_named_tokenizer, found_inputs
from tokenproof.checks.options import VerifyOptions
from tokenproof.checks.tokens.leaks import held_out_in_train
from tokenproof.core.arrays import first_difference
from tokenproof.core.progress import Progress
from tokenproof.core.report import Damaged, Finding, Report, Where
from tokenproof.datasets.chat import ChatFolder
from tokenproof.datasets.converted import EXCLUDED, Excluded, PartEntry
from tokenproof.datasets.documents import Documents
from tokenproof.datasets.ids import open_ids
from tokenproof.datasets.token_folder import TokenFolder
from tokenproof.datasets.tokens import TokenDataset
from tokenproof.jobs.manifest import FILENAME, damaged_manifest
from tokenproof.layouts.foreign import Widths
from tokenproof.layouts.stored import Positions, damaged
from tokenproof.layouts.width import as_dtype
from tokenproof.records.input import Input

SAMPLE_DOCUMENTS = 10_000
_DOCUMENTS_IN_A_TASK = 2_000
_AGAIN = "Delete manifest.json, then run the convert command again with --overwrite."


class _Batch(NamedTuple):
    """Documents of one part, and the number that each has in the output."""

    part: int
    documents: Positions
    places: Positions


def verify_converted(folder: TokenFolder | ChatFolder, options: VerifyOptions) -> Report:
    executor = options.executor
    report = check_hashes(folder, 0, executor)
    is_whole = report.ok
    try:
        dataset = open_ids(folder.path, None)
        stored = {split: Documents(dataset, split) for split in folder.contents.splits}
        report.stats["documents"] = sum(map(len, stored.values()))
        if is_whole:
            report.findings += _count_faults(folder, stored)
            report.findings += held_out_in_train({s: d.tokens for s, d in stored.items()}, executor)
        check_named_tokenizer(folder, options.tokenizer, report)
        if isinstance(folder, ChatFolder):
            report.findings += serving_faults(folder, options.tokenizer)
        if inputs := found_inputs(folder.manifest.inputs, folder.path, report):
            found = list(zip(folder.manifest.inputs, (each.file for each in inputs), strict=True))
            changed = changed_files(executor.own_of(found, lambda pair: pair[0].bytes), executor)
            report.findings += changed
            if not changed:
                # A wrong hash says that something changed; only a full pass can say what.
                _compare(folder, stored, inputs, options.full or not is_whole, options, report)
    except Damaged as damage:
        report.findings += [damage.finding] if report.ok else []
    return report


def _count_faults(folder: TokenFolder | ChatFolder, stored: dict[str, Documents]) -> list[Finding]:
    if isinstance(folder, ChatFolder):
        return list(chat_count_faults(folder, {s: d.chats for s, d in stored.items() if d.chats}))
    return [
        _miscounted(folder, f"The manifest is wrong about the {split} documents or tokens.", *pair)
        for split, own in folder.contents.splits.items()
        if (pair := ([own.documents, own.tokens], [len(stored[split]), len(stored[split].tokens)]))
        and pair[0] != pair[1]
    ]


def _miscounted(
    folder: TokenFolder | ChatFolder, message: str, expected: object, actual: object
) -> Finding:
    where = Where(str(folder.path / FILENAME))
    return Finding("count-mismatch", "fault", message, where, expected, actual)


def _compare(
    folder: TokenFolder | ChatFolder,
    stored: dict[str, Documents],
    inputs: list[Input],
    full: bool,
    options: VerifyOptions,
    report: Report,
) -> None:
    entries, excluded = folder.lineage.parts, _excluded(folder)
    sources = {n: _opened(folder, entry, inputs) for n, entry in enumerate(entries) if entry.inputs}
    step = 1 if full else max(1, report.stats["documents"] // SAMPLE_DOCUMENTS)
    batches, counted = [], Counter[str]()
    for number, source in sources.items():
        kept = np.setdiff1d(np.arange(len(source)), excluded.get(number, []), assume_unique=True)
        chosen = np.union1d(np.arange(0, len(kept), step), np.arange(len(kept))[-1:])
        for first in range(0, len(chosen), _DOCUMENTS_IN_A_TASK):
            some = chosen[first : first + _DOCUMENTS_IN_A_TASK]
            batches.append(_Batch(number, kept[some], counted[source.split] + some))
        counted[source.split] += len(kept)
    for split, output in stored.items():
        if counted[split] != len(output):
            message = f"The sources give another number of {split} documents than is stored."
            report.findings.append(_miscounted(folder, message, counted[split], len(output)))
            return
    own = options.executor.own_of(batches, lambda batch: len(batch.documents))
    report.stats["reference"] = "the sources"
    with options.executor.pool(_Comparer(entries, sources, stored), len(own)) as pool:
        for done, (documents, tokens, faults) in enumerate(pool.map(own), 1):
            report.stats["documents_recomputed"] += documents
            report.stats["tokens_recomputed"] += tokens
            report.findings += faults
            if faults:
                return
            if options.progress:
                options.progress(Progress(done / len(own), report.stats["documents_recomputed"]))


def _excluded(folder: TokenFolder | ChatFolder) -> dict[int, list[int]]:
    found: dict[int, list[int]] = {}
    for path in folder.paths_of([e for e in folder.manifest.outputs if e.name == EXCLUDED]):
        try:
            for line in msgspec.json.Decoder(Excluded).decode_lines(path.read_bytes()):
                found.setdefault(line.part, []).append(line.document)
        except msgspec.DecodeError as error:
            raise damaged(path, "bad-list", f"This is no list of documents ({error}).") from None
    return found


def _opened(folder: TokenFolder | ChatFolder, entry: PartEntry, inputs: list[Input]) -> Documents:
    if max(entry.inputs) >= len(inputs) or entry.split not in folder.contents.splits:
        raise damaged_manifest(folder.path, "one of its parts has no input or no split")
    files = [inputs[number].file for number in entry.inputs]
    if files[0].name == FILENAME:
        return Documents(open_ids(files[0].parent, None), entry.split)
    widths = Widths(as_dtype(entry.dtype))
    dataset = TokenDataset(files[0], [entry.split], None, {entry.split: files}, widths)
    return Documents(dataset, entry.split, entry.boundary)


@dataclass(frozen=True)
class _Comparer:
    entries: list[PartEntry]
    sources: dict[int, Documents]
    stored: dict[str, Documents]

    def __call__(self, batch: _Batch) -> tuple[int, int, list[Finding]]:
        """The documents and tokens that were compared, and the first fault."""
        entry, source = self.entries[batch.part], self.sources[batch.part]
        output, tokens = self.stored[entry.split], 0
        records = source.records(read_inputs=False) if entry.has_records else None
        ours = output.records(read_inputs=False)
        for document, place in zip(batch.documents.tolist(), batch.places.tolist(), strict=True):
            differences = _differences(source, document, entry, output, place)
            if fault := next(differences, None):
                return 0, 0, [_fault(entry, document, output, place, *fault)]
            start, stop = output.span(place)
            tokens += stop - start
        # The records of a folder of 0.2.0 are found from its inputs, which are not read here.
        if ours is not None and (records is not None or not entry.has_records):
            expected = batch.documents if records is None else records[batch.documents]
            if found := first_difference(entry.first_record + expected, ours[batch.places]):
                document, place = (int(each[found.position]) for each in batch[1:])
                fault = "source-differs", "record", found.expected, found.actual
                return 0, 0, [_fault(entry, document, output, place, *fault)]
        return len(batch.documents), tokens, []


def _differences(
    source: Documents, document: int, entry: PartEntry, output: Documents, place: int
) -> Iterator[tuple[str, str, object, object]]:
    """Each as its code, what differs, and both values."""
    (start, stop), (our_start, our_stop) = source.span(document), output.span(place)
    if delimiter := entry.delimiter:
        edge = start if delimiter.comes_first else stop - 1
        if start < stop and delimiter.id in source.tokens.read(edge, edge + 1):
            start, stop = (start + 1, stop) if delimiter.comes_first else (start, stop - 1)
        is_first = output.tokens.layout == "llmc"
        edge = our_start if is_first else our_stop - 1
        if (found := output.tokens.read(max(0, edge), edge + 1).tolist()) != [delimiter.id]:
            yield "ids-differ", "delimiter", [delimiter.id], found
        our_start, our_stop = (our_start + 1, our_stop) if is_first else (our_start, our_stop - 1)
    if stop - start != our_stop - our_start:
        yield "ids-differ", "length", stop - start, our_stop - our_start
    for at, ids in source.tokens.slices(start, stop):
        ours = our_start + at - start
        if difference := first_difference(ids, output.tokens.read(ours, ours + len(ids))):
            what = f"id at token {at - start + difference.position}"
            yield "ids-differ", what, difference.expected, difference.actual
    if source.chats and output.chats:
        masks = source.chats.mask.read(start, stop), output.chats.mask.read(our_start, our_stop)
        if difference := first_difference(*masks):
            what = f"mask at token {difference.position}"
            yield "mask-differs", what, difference.expected, difference.actual


def _fault(
    entry: PartEntry,
    document: int,
    output: Documents,
    place: int,
    code: str,
    what: str,
    *pair: object,
) -> Finding:
    message = (
        f"Document {place} of {entry.split} has another {what} than its source, document "
        f"{document} of {entry.dataset}."
    )
    file = output.name if output.chats else output.tokens.file_at(output.span(place)[0])
    return Finding(code, "fault", message, Where(str(file), record=place), pair[0], pair[1], _AGAIN)
