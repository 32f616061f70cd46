"""The list of checks on a split. Each check runs on every split that has what it needs."""

import math
import random
from collections.abc import Callable, Collection, Iterable
from typing import NamedTuple

import msgspec
import numpy as np

from tokenproof.base.findings import Damaged, Finding, Severity, Where
from tokenproof.base.hints import Hint
from tokenproof.check.data import conversations, ids
from tokenproof.check.data.frames import check_frames
from tokenproof.check.data.masks import EVERY, LAST, SOME, WHOLE
from tokenproof.check.data.own_messages import compare_with_messages
from tokenproof.check.data.subject import CheckContext, CheckedSplit
from tokenproof.dataset.fit import wrong_width
from tokenproof.dataset.leaks import leak_into_train
from tokenproof.dataset.split import Split
from tokenproof.dataset.stored import SLICE_ITEMS
from tokenproof.prepare.chat.suitability import beyond_embeddings, embedding_count

# About how many tokens are rendered again from a table's own messages, unless all are.
_TOKENS_RENDERED = 100_000
# With fewer groups of rows than this, starting workers costs more than it saves.
_FEWEST_GROUPS_FOR_WORKERS = 4


class Check(NamedTuple):
    name: str
    needs: Callable[[CheckedSplit], object]
    run: Callable[[CheckedSplit], list[Finding]]


class SplitFindings(NamedTuple):
    findings: list[Finding]
    # The names of the checks that ran.
    checked: list[str]
    # The splits that could be read.
    subjects: list[CheckedSplit]


def check_splits(
    splits: Iterable[Callable[[], Split]],
    context: CheckContext,
    only: Collection[str] | None = None,
) -> SplitFindings:
    """`splits` are functions that open a split, so that a damaged one does not block the others."""
    findings, checked, subjects = [], ["structure"], []
    for open_split in splits:
        try:
            split = open_split()
            faults = _structure(split)
        except Damaged as damage:
            faults = [damage.finding]
        if not faults and context.is_foreign and not split.layout.is_table:
            checked.append("width")
            faults = wrong_width(split.ids)
        findings += faults
        if not faults:  # Ids that are misread would fail every other check too.
            subjects.append(CheckedSplit(split, context))
            context.by_name[split.name] = subjects[-1]

    for subject in subjects:
        for check in CHECKS:
            if (only is None or check.name in only) and check.needs(subject):
                checked.append(check.name)
                findings += [_in_its_table(each, subject) for each in check.run(subject)]
    if subjects:
        findings += _not_checked(subjects[0], only)
    findings = [finding for finding in findings if finding.code not in context.excused]
    return SplitFindings(findings, list(dict.fromkeys(checked)), subjects)


def _structure(split: Split) -> list[Finding]:
    if split.ids.ends is not None:
        split.ids.ends.check()
    if len(split.ids) or split.counts:  # A manifest may list an empty split.
        return []
    return [Finding("no-tokens", "fault", "There are no ids.", Where(str(split.ids.file_at(0))))]


def _labels(subject: CheckedSplit) -> list[Finding]:
    split = subject.split
    findings = list(split.table.findings.values()) if split.table else []
    if split.mask is None or not subject.is_causal:
        return findings
    count, first = 0, None
    for documents in split.ids.document_groups(SLICE_ITEMS):
        rows = split.sequences(documents.start, documents.stop)
        trained = np.flatnonzero(rows.mask)
        # A first token is never a target, so it does not count. Packing may leave one-token pieces.
        first_target = trained.searchsorted(rows.offsets[:-1] + 1)
        is_idle = first_target >= trained.searchsorted(rows.offsets[1:])
        if split.row_ends is not None:
            is_idle &= np.diff(rows.offsets) > 1
        count += int(is_idle.sum())
        if first is None and count:
            first = documents.start + int(is_idle.argmax())
    if first is not None:
        message = f"{count:,} of {len(split):,} sequences have nothing to train."
        hint = "Look for a prompt that fills the length limit, or a mask that missed the reply."
        where = split.ids.where(first)
        findings.append(Finding("nothing-trained", "fault", message, where, hint=hint))
    return findings


def _vocabulary(subject: CheckedSplit) -> list[Finding]:
    size = subject.tokenizer.size if subject.tokenizer else None
    unfit = subject.context.unfit if _is_first(subject) else []
    findings = unfit + ids.id_faults(subject.documents, size)
    is_named = subject.context.is_tokenizer_named
    file = subject.tokenizer.file if subject.tokenizer and is_named else None
    if file and not findings and (embedding_count(file) or math.inf) < (size or 0):
        largest = max((int(own.max()) for _, own in subject.split.ids.slices()), default=0)
        findings += beyond_embeddings(file, largest, "fault")
    return findings


def _padding(subject: CheckedSplit) -> list[Finding]:
    tokenizer, delimiter = subject.tokenizer, subject.delimiter
    special = tokenizer.framing_ids if tokenizer and not subject.context.unfit else set()
    fillers = special | {delimiter.id} if delimiter else special
    return ids.padding(subject.documents, subject.split, fillers)


def _replies(subject: CheckedSplit) -> list[Finding]:
    split, context = subject.split, subject.context
    assert context.grammar
    longest = max(int(np.diff(bounds).max()) for _, bounds in split.ids.bound_slices())
    groups = split.ids.document_groups(conversations.GROUP_TOKENS)
    judge = conversations.RowJudge(split, context.grammar, longest)
    tally = conversations.RowVerdicts()
    with context.executor.pool(judge, len(groups) // _FEWEST_GROUPS_FOR_WORKERS or 1) as pool:
        for part in pool.map(groups):
            tally.add(part)
    findings = conversations.findings_of(tally, len(split), is_ours=not context.is_foreign)
    subject.replies = tally.replies
    subject.has_cut_rows = bool(tally.counts["replies-cut"])
    subject.styles.update({style: tally.counts[style] for style in (WHOLE, EVERY, LAST, SOME)})
    return findings


def _messages(subject: CheckedSplit) -> list[Finding]:
    split, grammar = subject.split, subject.context.grammar
    assert grammar
    lengths = np.diff(split.ids.bounds(0, len(split)))
    is_cut = (lengths == lengths.max()) & subject.has_cut_rows
    documents = np.flatnonzero(~is_cut).tolist()
    if not subject.full and len(split.ids) > _TOKENS_RENDERED:
        wanted = math.ceil(len(documents) * _TOKENS_RENDERED / len(split.ids))
        documents = sorted(random.Random(len(split)).sample(documents, wanted))
    render = subject.context.render_messages
    findings, compared = compare_with_messages(split, grammar, render, documents)
    subject.compared_with_messages = compared
    return findings


def _copies(subject: CheckedSplit) -> list[Finding]:
    subjects = subject.context.subjects
    return ids.repeated_files([file for each in subjects for file in each.split.ids.files])


def _overlap(subject: CheckedSplit) -> list[Finding]:
    train = _training_data(subject)
    assert train
    return leak_into_train(train.documents, subject.documents, subject.split.name)


def _is_first(subject: CheckedSplit) -> bool:
    return subject is subject.context.subjects[0]


def _training_data(subject: CheckedSplit) -> CheckedSplit | None:
    """The split that this one is held out from, if the documents of both are known."""
    for other in subject.context.subjects:
        if other.split.name == "train" and other is not subject:
            are_known = other.documents.ends is not None and subject.documents.ends is not None
            return other if are_known else None
    return None


def _has_messages(subject: CheckedSplit) -> bool:
    table = subject.split.table
    has_column = table is not None and bool(table.conversations)
    return has_column and subject.is_decodable and subject.context.grammar is not None


def _has_shifted_labels(subject: CheckedSplit) -> bool:
    """Shifted labels would be reported a second time, as a shifted mask."""
    table = subject.split.table
    return table is not None and "labels-shifted" in table.findings


def _is_foreign_text(subject: CheckedSplit) -> bool:
    return subject.is_foreign and subject.is_text


CHECKS = [
    Check("labels", lambda each: each.split.mask is not None or each.split.table, _labels),
    Check("vocabulary", lambda each: True, _vocabulary),
    Check("padding", _is_foreign_text, _padding),
    Check("delimiters", lambda each: each.is_text and each.delimiter, check_frames),
    Check(
        "lengths",
        lambda each: _is_foreign_text(each) and each.documents.ends,
        lambda each: ids.truncation(each.documents, each.spans),
    ),
    Check("replies", lambda each: each.is_chat and not _has_shifted_labels(each), _replies),
    Check("messages", _has_messages, _messages),
    Check("copies", lambda each: each.is_foreign and _is_first(each), _copies),
    Check("overlap", _training_data, _overlap),
]
# The codes of faults in data that was cut or padded, which may have been done on purpose.
CUTS = ("file-cut", "delimiters-missing", "documents-truncated", "ids-padded", "replies-cut")
NAMES = ["structure", *(check.name for check in CHECKS)]


def _not_checked(subject: CheckedSplit, only: Collection[str] | None) -> list[Finding]:
    """Findings that say which checks could not run. For chat data, that can be a fault."""
    tokenizer, where = subject.tokenizer, Where(str(subject.split.ids.file_at(0)))
    findings = []
    if not subject.is_causal:
        message = "The labels are not next tokens, so only the structure and the ids were checked."
        findings.append(Finding("not-checked", "note", message))
    checks_replies = only is None or "replies" in only
    wants_replies = subject.is_causal and subject.has_prompts and checks_replies
    if wants_replies and tokenizer is None:
        message = "Without a tokenizer, these rows were not compared with a chat template."
        hint = Hint(
            "Pass {--tokenizer} with the model's own, or name the other checks with {--only}."
        )
        # A folder's rows are compared with their sources instead.
        severity: Severity = "note" if subject.split.counts else "fault"
        findings.append(Finding("not-checked", severity, message, where, hint=hint))
    elif wants_replies and tokenizer and subject.context.grammar is None:
        message = "The tokenizer has no chat template, so the rows were checked as plain text."
        findings.append(Finding("not-checked", "warning", message, Where(tokenizer.name)))
    elif tokenizer is None and subject.split.ids.dtype.itemsize > 1 and only is None:
        message = "The ids were not checked against a vocabulary."
        findings.append(Finding("not-checked", "note", message, hint=Hint("Pass {--tokenizer}.")))
    is_sought = only is None or "delimiters" in only
    is_unknown = subject.is_text and subject.delimiter is None and subject.context.eot is None
    if is_sought and is_unknown and subject.is_foreign:
        message = "No id stands out as a delimiter: there may be none."
        hint = Hint("Pass {--tokenizer} or {--eot} to check.")
        findings.append(Finding("delimiter-unknown", "warning", message, where, hint=hint))
    return findings


def _in_its_table(finding: Finding, subject: CheckedSplit) -> Finding:
    """Point a finding at the table's row, not at the sequence, since a row may hold several."""
    split = subject.split
    where, table = finding.where, split.table
    if table is None or split.counts or finding in table.findings.values():
        return finding
    if where is None or where.record is None:
        return finding
    # If rows are fixed-length samples, the finding counts documents by their delimiters.
    position = subject.documents.start_of(where.record) + (where.position or 0)
    document = split.ids.where_at(position) if subject.documents is not split.ids else where
    [source] = split.sources([document.record or 0], [], lines=False)
    place = Where(source.file, record=source.record, position=document.position)
    return msgspec.structs.replace(finding, where=place)
