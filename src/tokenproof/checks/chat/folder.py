"""`verify` on a chat folder of ours: the hashes, the counts, and the records against the rule."""

import random
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import msgspec
import numpy as np

from tokenproof.checks.chat.serving import serving_faults
from tokenproof.checks.hashes import check_hashes
from tokenproof.checks.inputs import (
    REBUILD,
    artifact_unusable,
    check_named_tokenizer,
    found_inputs,
    inputs_changed,
)
from tokenproof.checks.options import VerifyOptions
from tokenproof.checks.tokens.leaks import held_out_in_train
from tokenproof.checks.tokens.recompute import SAMPLE_CHARACTERS
from tokenproof.core.arrays import first_difference
from tokenproof.core.report import Damaged, Error, Finding, Report, Where
from tokenproof.core.wording import count, quoted
from tokenproof.datasets.chat import ChatFolder
from tokenproof.datasets.provenance import Origin
from tokenproof.encoders.characters import first_recent
from tokenproof.jobs.manifest import FILENAME
from tokenproof.jobs.tasks import Task, one_task_per_chunk, start_workers, with_progress
from tokenproof.layouts.chat import StoredChats
from tokenproof.layouts.chat_rows import Rows
from tokenproof.recipes.chat.chat_format import ChatFormat
from tokenproof.recipes.chat.encode import ChatEncoder, Prepared
from tokenproof.recipes.chat.reference import rows_of
from tokenproof.recipes.chat.settings import SplitCounts
from tokenproof.records import doubts
from tokenproof.records.chunks import ParsedChunk
from tokenproof.records.corpus import Corpus
from tokenproof.records.reader import Reader
from tokenproof.storage.store import is_storage_error

# The plain rule encodes a conversation about this many times over.
_ENCODINGS_OF_A_TEXT = 4
_ROWS_AT_ONCE = 1024
_IDS_OF_A_WORD = 16


class Expected(NamedTuple):
    """`record` counts in its chunk. A bad record has no sequences."""

    record: int
    split: str
    sequences: Rows


def verify_chat_folder(folder: ChatFolder, options: VerifyOptions) -> Report:
    splits = folder.contents.splits
    conversations = sum(split.conversations for split in splits.values())
    report = check_hashes(folder, conversations, options.executor)
    full = options.full or not report.ok  # Only a full pass can say what has changed.
    try:
        stored = {name: folder.split(name) for name in splits}
        if report.ok:
            report.findings += count_faults(folder, stored)
            if folder.settings.val is None:
                splits_ids = {name: own.tokens for name, own in stored.items()}
                report.findings += held_out_in_train(splits_ids, options.executor)
        _recompute(folder, stored, full, options, report)
        report.findings += serving_faults(folder, options.tokenizer)
    except Damaged as damage:
        report.findings += [damage.finding] if report.ok else []
    return report


def count_faults(folder: ChatFolder, stored: dict[str, StoredChats]) -> Iterator[Finding]:
    for name, own in stored.items():
        counts = SplitCounts(conversations=len(np.unique(own.sources.values[:])))
        for first in range(0, own.row_count, _ROWS_AT_ONCE):
            counts.add(own.rows(first, first + _ROWS_AT_ONCE))
        for key in counts.__struct_fields__:
            pair = getattr(folder.contents.splits[name], key), getattr(counts, key)
            if pair[0] != pair[1]:
                message = f"The manifest is wrong about the {name} {key.replace('_', ' ')}."
                where = Where(str(folder.path / FILENAME))
                yield Finding("count-mismatch", "fault", message, where, *pair)


def _recompute(
    folder: ChatFolder,
    stored: dict[str, StoredChats],
    full: bool,
    options: VerifyOptions,
    report: Report,
) -> None:
    entries, executor = folder.manifest.inputs, options.executor
    if not (inputs := found_inputs(entries, folder.path, report)):
        check_named_tokenizer(folder, options.tokenizer, report)
        return
    try:
        file = folder.tokenizer(options.tokenizer)
    except Error as error:
        report.findings.append(artifact_unusable(error, was_named=options.tokenizer is not None))
        return
    assert file
    executor.require_visible([each.file for each in inputs])
    chat, reader = ChatFormat(file, folder.settings), Reader(folder.settings, settled=doubts.ALL)
    size = _ENCODINGS_OF_A_TEXT * 4 * report.stats["tokens"]  # A token has about four characters.
    share = 1 if full else SAMPLE_CHARACTERS / max(1, size)
    recomputer = _Recomputer(ChatEncoder(chat, is_fast=False), reader, share, executor.shard)
    comparer = _Comparer(folder, stored, chat)
    with Corpus(inputs, reader, executor.hash_files) as corpus:
        failure, ledger = None, corpus.ledger()
        try:
            most = 1 if corpus.is_small() else None
            with start_workers(recomputer, reader, executor, most, large_answers=True) as do:
                plan = one_task_per_chunk(corpus.segments())
                corpus.start_hashing()
                chunks = with_progress(do(plan), corpus.total_bytes, options.progress)
                faults = comparer.run(map(ledger.add, chunks))
        except Error as error:
            failure, faults = error, []
        digests = zip(entries, corpus.inputs, corpus.digests(), strict=True)
        changed = inputs_changed((entry, each.name, now.sha256) for entry, each, now in digests)
    if failure and (is_storage_error(failure) or not changed):
        raise failure
    if share >= 1 and not (executor.shard or faults or changed):
        faults = comparer.unmatched()
    origin = Origin(folder.path, entries, folder.settings)
    # A changed input explains every difference.
    report.findings += changed or [_placed(f, origin) for f in faults + comparer.version_warning()]
    report.stats["reference"] = chat.tokenizer.name
    report.stats["documents_recomputed"] = comparer.conversations
    report.stats["tokens_recomputed"] = comparer.tokens


def _placed(finding: Finding, origin: Origin) -> Finding:
    """From the number of a record among those of all inputs, to its file and line."""
    if finding.where is None or finding.where.record is None:
        return finding
    [source] = origin.sources([finding.where.record])
    own_id = "" if source.id is None else f" The record's id is {quoted(source.id, 60)}."
    where = Where(source.file, source.line, source.record)
    return msgspec.structs.replace(finding, where=where, message=finding.message + own_id)


@dataclass
class _Recomputer:
    """Every shard reads all chunks, since a record's number depends on those before it."""

    encode: ChatEncoder
    reader: Reader
    share: float
    shard: tuple[int, int] | None

    def __call__(self, task: Task) -> ParsedChunk[list[Expected]]:
        chunk = next(task.chunks(self.reader)).parse(self.reader.options)
        number, total = self.shard or (0, 1)
        is_own = (task.number + task.position) % total == number
        draw = random.Random(task.name).random
        records = chunk.document_records().tolist()
        pairs = zip(records, chunk.records, strict=True) if is_own else ()
        is_first = task.number == task.position == 0
        chosen = {n: text for n, text in pairs if draw() < self.share or (is_first and n == 0)}
        expected = []
        for record, each in zip(chosen, self.encode([*chosen.values()]), strict=True):
            sequences = each.sequences if isinstance(each, Prepared) else []
            is_held_out = isinstance(each, Prepared) and each.rendered.is_held_out
            split = "val" if is_held_out else chunk.split
            expected.append(Expected(record, split, rows_of(sequences)))
        for _, tally in chunk.tallies:
            tally.document_lines = []
        return chunk.with_records(expected)


class _Comparer:
    def __init__(
        self, folder: ChatFolder, stored: dict[str, StoredChats], chat: ChatFormat
    ) -> None:
        self._folder, self._stored, self._chat = folder, stored, chat
        sources = {name: np.asarray(own.sources.values[:]) for name, own in stored.items()}
        self._order = {name: np.argsort(each, kind="stable") for name, each in sources.items()}
        self._sorted = {name: each[self._order[name]] for name, each in sources.items()}
        self._matched: Counter[str] = Counter()
        self._by_version: dict[Where, None] = {}
        self.conversations = self.tokens = 0

    def run(self, chunks: Iterator[ParsedChunk[list[Expected]]]) -> list[Finding]:
        for chunk in chunks:
            for expected in chunk.records:
                if fault := self._fault(chunk.first_record + expected.record, expected):
                    return [fault]
                self.conversations += len(expected.sequences.sources) > 0
                self.tokens += len(expected.sequences.ids)
        return []

    def unmatched(self) -> list[Finding]:
        return [
            Finding(
                "count-mismatch",
                "fault",
                f"The {name} split holds sequences that no record gives.",
                Where(str(self._folder.path)),
                self._matched[name],
                len(order),
            )
            for name, order in self._order.items()
            if self._matched[name] != len(order)
        ]

    def version_warning(self) -> list[Finding]:
        message = (
            f"{self._folder.contents.reference} gave these ids, and {self._chat.tokenizer.name} "
            f"gives others for {count(len(self._by_version), 'conversation')} with a character "
            "that Unicode added lately."
        )
        first = list(self._by_version)[:1]
        return [Finding("reference-differs", "warning", message, where) for where in first]

    def _fault(self, source: int, expected: Expected) -> Finding | None:
        where, faults = Where(record=source), []
        for name, own in self._stored.items():
            numbers = self._order[name][
                slice(*np.searchsorted(self._sorted[name], [source, source + 1]))
            ]
            self._matched[name] += len(numbers)
            ours = expected.sequences
            wanted = [
                ours.part(n, n + 1) for n in range(len(ours.sources)) if name == expected.split
            ]
            if len(wanted) != len(numbers):
                message = f"The {name} split holds another number of sequences of this record."
                counts = len(wanted), len(numbers)
                faults.append(
                    Finding("count-mismatch", "fault", message, where, *counts, f"{REBUILD}.")
                )
                continue
            found = [(n, own.sequences(n, n + 1)) for n in numbers.tolist()]
            if self._folder.settings.pack:  # Packing changes the order of a record's sequences.
                wanted.sort(key=_sort_key)
                found.sort(key=lambda pair: _sort_key(pair[1]))
            for one, (number, other) in zip(wanted, found, strict=True):
                faults += self._difference(one, other, f"Sequence {number} of {name}", where)
        return faults[0] if faults else None

    def _difference(self, expected: Rows, actual: Rows, name: str, where: Where) -> list[Finding]:
        sides = [("ids", "ids-differ", 0), ("trained tokens", "mask-differs", 1)]
        for what, code, field in sides:
            if found := first_difference(expected[field].astype(int), actual[field].astype(int)):
                if code == "ids-differ" and self._is_by_version(expected, found.position):
                    self._by_version[where] = None
                    return []
                before = expected.ids[max(0, found.position - 8) : found.position].tolist()
                message = (
                    f"{name} has other {what} than this record gives, from token {found.position} "
                    f"on, after {quoted(self._chat.tokenizer.decode(before))}."
                )
                pair = found.expected, found.actual
                return [Finding(code, "fault", message, where, *pair, f"{REBUILD}.")]
        return []

    def _is_by_version(self, expected: Rows, position: int) -> bool:
        """Whether another version made the data, and the ids part beside a new character."""
        near = expected.ids[max(0, position - 4) : position + _IDS_OF_A_WORD].tolist()
        is_other = self._folder.contents.reference != self._chat.tokenizer.name
        return is_other and first_recent(self._chat.tokenizer.decode(near)) is not None


def _sort_key(sequence: Rows) -> tuple[int, list[int]]:
    return len(sequence.ids), sequence.ids.tolist()
