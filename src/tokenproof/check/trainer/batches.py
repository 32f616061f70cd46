"""Checks a step's batches: with the checks of `verify`, and against the dataset's own rows."""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from tokenproof.base.findings import Error, Finding, Where
from tokenproof.base.hints import Hint
from tokenproof.check.data.verify import verify
from tokenproof.check.trainer.ranks import from_all_ranks, on_all_ranks
from tokenproof.check.trainer.sequences import BatchRow, SpecialIds, read_batch
from tokenproof.check.trainer.subject import CheckedStep
from tokenproof.dataset.rows import IGNORED

_KEEP = (
    "Put the mask into `labels` as -100, and use a collator that keeps them, such as "
    "DataCollatorForSeq2Seq. DataCollatorForLanguageModeling makes labels of all ids."
)


def check_batches(subject: CheckedStep, tokenizer: Any) -> list[Finding]:
    on_all_ranks(subject.require_rows)
    tokenizer = tokenizer or subject.tokenizer
    table: list[dict[str, Any]] = [
        {"input_ids": row.ids, "labels": row.labels, "attention_mask": row.numbers}
        for row in subject.rows
    ]
    if _has_other_labels(subject.step.batches[0].fields):
        table = [row | {"labels": 0} for row in table]
    report = verify(table, tokenizer=tokenizer)
    own = report.findings + _compare_with_dataset(subject)
    if tokenizer is None:
        message = "The trainer has no tokenizer, so its batches were not compared with a template."
        hint = Hint("Give it a processing_class, or pass {--tokenizer}.")
        own.insert(0, Finding("not-checked", "warning", message, hint=hint))
        subject.figures.not_compared.append("template")

    styles = from_all_ranks(Counter[str](report.stats.get("trained")))
    subject.figures.trained = dict(sum(styles, Counter[str]()))
    by_code: dict[str, Finding] = {}
    for findings in from_all_ranks([_in_the_step(finding, subject) for finding in own]):
        for finding in findings:
            by_code.setdefault(finding.code, finding)
    return list(by_code.values())


def _has_other_labels(batch: Mapping[str, Any]) -> bool:
    """Such as a classifier's, which are not one for each id."""
    return "labels" in batch and tuple(np.shape(batch["labels"])) != np.shape(batch["input_ids"])


def _in_the_step(finding: Finding, subject: CheckedStep) -> Finding:
    """Count a finding's row through the whole step."""
    where = finding.where
    if where and where.record is not None:
        where = Where(record=subject.first_row + where.record, position=where.position)
    elif where and (where.file or "").endswith("<train>"):
        where = None
    return msgspec.structs.replace(finding, where=where)


def _compare_with_dataset(subject: CheckedStep) -> list[Finding]:
    """What the collator changed. A sequence is matched with its stored row by its ids."""
    special = subject.special
    labels_of: dict[bytes, list[NDArray[np.int64]]] = {}
    packed = set()
    for row in _stored_rows(subject):
        sequences = list(row.sequences())
        for places in sequences:
            labels_of.setdefault(_key(row.ids[places], special), []).append(row.labels[places])
        if len(sequences) > 1:
            packed.add(_key(row.ids[row.numbers > 0], special))

    findings = []
    for number, row in enumerate(subject.rows):
        for places in row.sequences():
            key, labels = _key(row.ids[places], special), row.labels[places]
            # The dataset may hold these ids several times, with different masks.
            added = [_also_trained(labels, stored) for stored in labels_of.get(key, [])]
            if added and all(map(len, added)):
                message = "The batch trains this token, though the dataset's own mask does not."
                where = Where(record=number, position=int(places[added[0][0]]))
                findings.append(Finding("prompt-trained", "fault", message, where, hint=_KEEP))
            elif key in packed and not added:
                message = "The dataset packs several sequences here, but the batch does not say so."
                hint = "Use a collator that turns the dataset's boundaries into position_ids."
                where = Where(record=number)
                findings.append(Finding("sequences-leak", "fault", message, where, hint=hint))
    return findings


def _stored_rows(subject: CheckedStep) -> Iterator[BatchRow]:
    # With this setting of TRL's, the user has asked for the prompts to be trained.
    is_whole_meant = getattr(subject.trainer, "completion_only_loss", None) is False
    for fields in subject.step.rows:
        if is_whole_meant:
            fields.pop("completion_mask", None)
        if fields.get("input_ids") is not None:
            with suppress(Error):  # Only its collator knows what such a row means.
                yield from read_batch(fields, subject.special)


def _key(ids: NDArray[np.int64], special: SpecialIds) -> bytes:
    padding = int((ids[::-1] != special.pad).argmax())
    return ids[: len(ids) - padding].tobytes()


def _also_trained(labels: NDArray[np.int64], stored: NDArray[np.int64]) -> NDArray[np.intp]:
    """A collator may train less than the dataset allows, such as only the replies, but not more."""
    length = min(len(labels), len(stored))
    return np.flatnonzero((labels[1:length] != IGNORED) & (stored[1:length] == IGNORED)) + 1
