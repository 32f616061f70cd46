"""Reads the columns of a trainer's table or batch as sequences of ids with a loss mask.

A column that may affect what is trained, or where a sequence begins, is either read or refused.
Padding is removed.
"""

import re
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenproof.base.arrays import offsets_from, spread_ranges
from tokenproof.base.findings import Damaged, Finding, Where
from tokenproof.base.storage.paths import AnyPath
from tokenproof.base.wording import quoted
from tokenproof.dataset.rows import IGNORED, Rows
from tokenproof.dataset.stored import Positions, damaged
from tokenproof.dataset.tables.columns import ABSENT, NULL, Column, Records

# The usual names of a column that says for every id whether it is trained.
MASK_NAME = re.compile(
    r"(?:(?:loss|labels?|assistant(?:_tokens)?|completion|response|answer|output|target|train|action)_)?"
    r"masks?|loss_weights?"
)
# A list column with such a name describes the ids, even if its length differs from theirs.
_ABOUT_IDS = re.compile("mask|label|position")
_NUMBERINGS = ("attention_mask", "seq_idx")
_WITHOUT_EFFECT = ("token_type_ids", "special_tokens_mask", "input_mask", "word_ids")
# DPOTrainer's columns, under today's names and its earlier ones. RewardTrainer has no prompt.
_PAIR_SUFFIXES = ("_ids", "_input_ids")
# Labels below this are taken for a tagger's classes, since no vocabulary is so small.
_MOST_CLASSES = 200


class TableRows(NamedTuple):
    """A batch of a table's records as rows. A record gives one row, and a preference pair two."""

    rows: Rows
    has_mask: bool
    is_packed: bool
    # The findings for `verify`, and the reason, if any, why `load` and `convert` refuse the rows.
    findings: list[Finding]
    refusal: Finding | None = None
    # False for the data of a classifier, a tagger or a masked language model.
    is_causal: bool = True


def has_ids(records: Records) -> bool:
    ids = records.columns.get("input_ids")
    return (ids is not None and ids.values.dtype.kind in "iu") or bool(_pair_suffix(records))


def read_rows(path: AnyPath, records: Records, first: int) -> TableRows:
    """`first` is the number of the first record in its file. A sequence's source is its record."""
    if suffix := _pair_suffix(records):
        return _read_pairs(_Columns(path, records, first, f"chosen{suffix}"), suffix)
    columns = _Columns(path, records, first, "input_ids")
    ids = columns.ids.values
    labels = columns.take("labels") if columns.is_per_id("labels") else None
    masks = {name: columns.take(name) != 0 for name in columns.mask_names()}
    has_mask = labels is not None or bool(masks)
    mask = np.full(len(ids), has_mask) if labels is None else labels != IGNORED

    is_real = np.ones(len(ids), bool)
    if "attention_mask" in records.columns:
        is_real = columns.take("attention_mask") != 0
    is_start = _sequence_starts(columns, is_real)

    refusal = None if labels is None else _label_fault(columns, labels, masks)
    refusal = refusal or _unread_column(columns)
    for allowed in masks.values():
        mask &= allowed
    is_causal = not columns.is_scalar("labels") and not columns.is_scalar("label")
    is_causal = (is_causal or has_mask) and (labels is None or _are_next_tokens(ids, labels))
    findings = [refusal] if refusal and is_causal else []
    if not findings and is_causal and (mask & ~is_real).any():
        message = "This row trains its padding."
        hint = "Set the labels of padding to -100."
        findings.append(columns.fault("padding-trained", message, mask & ~is_real, hint))

    rows = _sequences(columns, mask, is_start, is_real)
    has_lengths = "seq_lengths" in records.columns
    is_packed = has_lengths or len(rows.sources) > records.count
    if has_mask and is_packed and not has_lengths:
        rows = _without_filler_sequences(rows)
    return TableRows(rows, has_mask, is_packed, findings, refusal, is_causal)


class _Columns:
    """Gives access to a batch's columns, and records which were read, to find the unread ones."""

    def __init__(self, path: AnyPath, records: Records, first: int, ids_name: str) -> None:
        self.path, self.records, self.first = path, records, first
        self.taken = {ids_name, "seq_lengths", *_WITHOUT_EFFECT}
        self.ids = self.flat_list(ids_name)
        self.lengths = np.diff(self.ids.offsets)

    def flat_list(self, name: str) -> Column:
        column = self.records.column(name)
        if column.forms is not None and any(column.forms):
            raise self.bad_shape(f"{name} must be a flat list in every record.", column.forms != "")
        if len(column.values) and column.values.dtype.kind not in "iu":
            raise self.bad_shape(f"{name} must hold one whole number for each id.")
        return column

    def is_per_id(self, name: str) -> bool:
        column = self.records.column(name)
        is_alike = np.diff(column.offsets) == self.lengths
        is_numeric = name in self.records.columns and column.values.dtype.kind in "biuf"
        return is_numeric and bool(is_alike.mean() > 0.5)

    def is_scalar(self, name: str) -> bool:
        """Whether the column has one value per record. A list that CSV stored as text does not."""
        column = self.records.columns.get(name)
        if column is None or np.diff(column.offsets).max() > 1:
            return False
        if column.forms is not None and not set(column.forms) <= {"", NULL, ABSENT}:
            return False
        return not any(type(each) is bytes and each.startswith(b"[") for each in column.values)

    def mask_names(self) -> list[str]:
        names = filter(MASK_NAME.fullmatch, self.records.columns)
        return list(filter(self.is_per_id, names))

    def take(self, name: str) -> NDArray[Any]:
        """A column that must have one whole number for each id."""
        self.taken.add(name)
        values, offsets, _ = self.records.column(name)
        is_uneven = np.diff(offsets) != self.lengths
        is_whole = not len(values) or values.dtype.kind in "biu"
        if name != "labels" and values.dtype.kind == "f":
            is_whole = bool(np.isin(values, (0, 1)).all())
        if is_uneven.any() or not is_whole:
            raise self.bad_shape(f"{name} must hold one whole number for each id.", is_uneven)
        return values

    def bad_shape(self, cause: str, is_wrong: NDArray[np.bool_] | None = None) -> Damaged:
        """`is_wrong` has a flag for each record."""
        record = self.first + (0 if is_wrong is None else int(is_wrong.argmax()))
        return damaged(self.path, "bad-shape", cause, record=record)

    def fault(self, code: str, message: str, is_wrong: NDArray[np.bool_], hint: str) -> Finding:
        """`is_wrong` has a flag for each id."""
        place = int(is_wrong.argmax())
        record = int(self.ids.offsets.searchsorted(place, "right")) - 1
        position = place - int(self.ids.offsets[record])
        where = Where(str(self.path), record=self.first + record, position=position)
        return Finding(code, "fault", message, where, hint=hint)


def _sequence_starts(columns: _Columns, is_real: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """For each id that is not padding, whether a new sequence starts there inside a row."""
    is_first = np.zeros(int(is_real.sum()) + 1, bool)
    is_first[_offsets_without_padding(columns.ids.offsets, is_real)] = True
    is_first = is_first[:-1]
    is_start = np.zeros(len(is_first), bool)

    if "seq_lengths" in columns.records.columns:
        is_start |= _starts_by_lengths(columns)[is_real]
    for name in _NUMBERINGS:
        if name in columns.records.columns:
            numbers = columns.take(name)[is_real]
            is_start[1:] |= numbers[1:] != numbers[:-1]
    if "position_ids" in columns.records.columns:
        positions = columns.take("position_ids")[is_real].astype(np.int64)
        restarts = (np.diff(positions, prepend=-1) != 1) & ~is_first
        if (positions[restarts] != 0).any():
            raise columns.bad_shape("position_ids must count up by one, and start again at 0.")
        is_start |= restarts
    is_start &= ~is_first
    return is_start


def _starts_by_lengths(columns: _Columns) -> NDArray[np.bool_]:
    lengths = columns.records.column("seq_lengths")
    is_whole = lengths.values.dtype.kind in "iu" and (lengths.values > 0).all()
    offsets = offsets_from(lengths.values if is_whole else np.zeros(len(lengths.values)))
    is_uneven = np.diff(offsets[lengths.offsets]) != columns.lengths
    if is_uneven.any():
        raise columns.bad_shape("seq_lengths do not add up to the length of the row.", is_uneven)
    is_start = np.zeros(len(columns.ids.values), bool)
    is_start[offsets[:-1]] = True
    return is_start


def _offsets_without_padding(offsets: Positions, is_real: NDArray[np.bool_]) -> Positions:
    padding = np.flatnonzero(~is_real)
    return offsets - padding.searchsorted(offsets)


def _sequences(
    columns: _Columns,
    mask: NDArray[np.bool_],
    is_start: NDArray[np.bool_],
    is_real: NDArray[np.bool_],
) -> Rows:
    row_edges = _offsets_without_padding(columns.ids.offsets, is_real)
    inner_starts = np.flatnonzero(is_start)
    offsets = np.sort(np.concatenate([row_edges, inner_starts]))
    row_offsets = np.arange(len(row_edges)) + inner_starts.searchsorted(row_edges)
    records = columns.first + np.arange(columns.records.count)
    sources = records.repeat(np.diff(row_offsets))
    return Rows(columns.ids.values[is_real], mask[is_real], offsets, row_offsets, sources)


def _without_filler_sequences(rows: Rows) -> Rows:
    """Drop the padding of packed rows: sequences that only repeat one untrained id."""
    is_filler = np.zeros(len(rows.sources), bool)
    trained = np.diff(np.flatnonzero(rows.mask).searchsorted(rows.offsets))
    for number in np.setdiff1d(np.flatnonzero(trained == 0), rows.row_offsets).tolist():
        ids = rows.ids[rows.offsets[number] : rows.offsets[number + 1]]
        is_filler[number] = (ids == ids[:1]).all()
    kept = np.flatnonzero(~is_filler)
    return rows.take(kept)._replace(row_offsets=kept.searchsorted(rows.row_offsets))


def _label_fault(
    columns: _Columns, labels: NDArray[Any], masks: dict[str, NDArray[np.bool_]]
) -> Finding | None:
    ids, is_trained = columns.ids.values, labels != IGNORED
    is_other = is_trained & (labels != ids)
    if is_other.any():
        hint = "Store the ids themselves as labels."
        record = columns.ids.offsets.searchsorted(is_other.argmax(), "right") - 1
        start, stop = columns.ids.offsets[record : record + 2]
        is_next = labels[start : stop - 1] == ids[start + 1 : stop]
        # The last label is not compared, since the token that it predicts may have been cut off.
        if is_next[is_trained[start : stop - 1]][:-1].all():
            message = "These labels are already moved on by one token, which trainers do again."
            return columns.fault("labels-shifted", message, is_other, hint)
        message = "These labels are not the ids themselves, so a mask cannot stand for them."
        return columns.fault("labels-differ", message, is_other, hint)
    for name, allowed in masks.items():
        if (is_trained & ~allowed).any():
            message = f"The labels train this token, but {name} says that it is not trained."
            hint = f"Set the labels to -100 wherever {name} is 0, or drop that column."
            return columns.fault("prompt-trained", message, is_trained & ~allowed, hint)
    return None


def _are_next_tokens(ids: NDArray[Any], labels: NDArray[Any]) -> bool:
    """False for the labels of a masked language model, and for classes such as a tagger's."""
    is_trained = labels != IGNORED
    is_other = is_trained & (labels != ids)
    half = np.count_nonzero(is_trained) / 2
    if np.count_nonzero(is_other) <= half or np.count_nonzero(labels[:-1] == ids[1:]) >= half:
        return True
    most_of_one_id = np.unique(ids[is_other], return_counts=True)[1].max()
    return bool(most_of_one_id < half and labels.max() >= _MOST_CLASSES)


def _unread_column(columns: _Columns) -> Finding | None:
    for name, column in columns.records.columns.items():
        if name in columns.taken or columns.is_scalar(name):
            continue
        if columns.is_per_id(name):
            # Fractions for each id, such as advantages, are neither a mask nor positions.
            is_unclear = column.values.dtype.kind != "f" or (column.values % 1 == 0).all()
            message = f"It is not clear what the column {quoted(name)} says about each id."
        else:
            is_unclear = False
            message = f"The column {quoted(name)} does not hold one number for each id."
        if is_unclear or _ABOUT_IDS.search(name):
            hint = (
                "If it says which ids are trained, store it as loss_mask, with 0 or 1 for each "
                "id. If it has no effect on training, drop it."
            )
            return Finding("labels-differ", "fault", message, Where(str(columns.path)), hint=hint)
    return None


def _pair_suffix(records: Records) -> str | None:
    for suffix in _PAIR_SUFFIXES:
        sides = (records.column(f"{side}{suffix}") for side in ("chosen", "rejected"))
        if all(side.values.dtype.kind in "iu" for side in sides):
            return suffix
    return None


def _read_pairs(columns: _Columns, suffix: str) -> TableRows:
    """Each pair gives the prompt with the chosen reply, and then with the rejected one."""
    count, has_prompt = columns.records.count, f"prompt{suffix}" in columns.records.columns
    no_prompt = Column(np.zeros(0, np.int64), np.zeros(count + 1, np.int64))
    prompt = columns.flat_list(f"prompt{suffix}") if has_prompt else no_prompt
    chosen, rejected = columns.ids, columns.flat_list(f"rejected{suffix}")

    parts = (prompt, chosen, prompt, rejected)
    values = np.concatenate([part.values.astype(np.int64) for part in parts])
    bases = offsets_from([len(part.values) for part in parts])[:-1]
    starts = (np.stack([part.offsets[:-1] for part in parts], axis=1) + bases).ravel()
    lengths = np.stack([np.diff(part.offsets) for part in parts], axis=1).ravel()
    ids = values[spread_ranges(starts, lengths)]
    mask = np.tile([False, True], 2 * count).repeat(lengths)
    sources = (columns.first + np.arange(count)).repeat(2)
    rows = Rows.unpacked(ids, mask, offsets_from(lengths)[::2], sources)

    findings = []
    for number in range(count):
        if np.array_equal(chosen.of(number), rejected.of(number)):
            message = (
                "The chosen and the rejected reply are the same, so this pair teaches nothing."
            )
            where = Where(str(columns.path), record=columns.first + number)
            findings.append(Finding("documents-repeated", "warning", message, where))
            break
    message = (
        "These are preference pairs. As plain rows, they would train the rejected replies too."
    )
    hint = "To train on the chosen replies, store them with their prompts as input_ids and labels."
    refusal = Finding("not-a-dataset", "fault", message, Where(str(columns.path)), hint=hint)
    return TableRows(rows, has_prompt, False, findings, refusal)
