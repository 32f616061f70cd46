"""Checks that every BERT sample must pass, whichever tool made it."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenproof.base.findings import Finding, Where
from tokenproof.base.wording import count
from tokenproof.dataset.tables.columns import Records
from tokenproof.dataset.tables.files import TableFile
from tokenproof.prepare.bert.features import (
    BY_PREDICTION,
    BY_TOKEN,
    FEATURES,
    LABEL,
    lacks_padding,
    padded,
    read_samples,
)
from tokenproof.prepare.verification import TableFigures, read_to_the_end

Rows = NDArray[Any]
_MESSAGES = {
    "bad-shape": "A field is missing, is not numbers, or has another length than it should.",
    "bad-mask": "The mask is not five or more ones and then zeros.",
    "bad-padding": "Padding is not zero.",
    "bad-segments": "The segments are not zeros for A, ones for B, and zeros for padding.",
    "bad-special-token": "[CLS] or [SEP] is not where the segments put it.",
    "bad-weights": "The weights are not ones and then zeros.",
    "bad-position": "A masked position is out of order, in padding, or on [CLS] or [SEP].",
    "bad-masking": "[MASK] stands at a position that is not listed, or is the id to predict.",
    "bad-label": "The label is neither 0 nor 1.",
    "id-out-of-range": "An id is outside the vocabulary.",
}
_FEWEST_PREDICTIONS_TO_JUDGE = 50


@dataclass
class Rules:
    """Checks one file's batches in order.

    Without a vocabulary, the ids of [CLS], [SEP] and [MASK] are inferred from the first batch.
    """

    file: str
    ids: dict[str, int] | None
    is_unpadded: bool = False
    samples: int = 0
    _widths: dict[str, int] = field(default_factory=dict)
    _special: dict[str, int] = field(default_factory=dict)
    _firsts: dict[str, tuple[Where, Any]] = field(default_factory=dict)
    _counts: Counter[str] = field(default_factory=Counter)
    _predictions: int = 0
    _masks: int = 0

    def check(self, records: Records) -> None:
        if rows := self._as_rows(records):
            for code, name, wrong in self._violations(rows):
                self._note(code, name, wrong, rows[name])
        self.samples += records.count

    def findings(self) -> list[Finding]:
        hint = "Make the file again; a model would learn from these samples without complaint."
        found = [
            Finding(
                code,
                "fault",
                f"{_MESSAGES[code]} This is the first of {count(self._counts[code], 'case')}.",
                where,
                actual=value,
                hint=hint,
            )
            for code, (where, value) in self._firsts.items()
        ]
        has_enough = self._predictions >= _FEWEST_PREDICTIONS_TO_JUDGE
        if has_enough and self._masks < self._predictions / 2:
            share = self._masks / self._predictions
            message = f"Only {share:.0%} of the masked positions hold [MASK], instead of about 80%."
            found.append(Finding("bad-masking", "fault", message, Where(self.file), hint=hint))
        return found

    def _as_rows(self, records: Records) -> dict[str, Rows] | None:
        lengths = {name: np.diff(records.column(name).offsets) for name in FEATURES}
        leaders = {
            **dict.fromkeys(BY_TOKEN, BY_TOKEN[0]),
            **dict.fromkeys(BY_PREDICTION, BY_PREDICTION[0]),
        }
        if self.is_unpadded or not self._widths:
            typical = np.max if self.is_unpadded else np.median
            self._widths = {
                name: max(1, int(typical(lengths[lead]))) for name, lead in leaders.items()
            }
        is_whole = True
        for name in FEATURES:
            due: Rows | int = self._widths.get(name, 1)
            if self.is_unpadded and name != LABEL:
                due = lengths[leaders[name]]
            wrong = (lengths[name] != due) | (records.column(name).values.dtype == object)
            self._note("bad-shape", name, wrong, lengths[name])
            is_whole &= not wrong.any()
        if not is_whole:
            return None
        records = padded(records, self._widths) if self.is_unpadded else records
        return {name: records.columns[name].values.reshape(records.count, -1) for name in FEATURES}

    def _violations(self, rows: dict[str, Rows]) -> Iterator[tuple[str, str, Rows]]:
        ids, mask, segments, positions, targets, weights, labels = map(rows.__getitem__, FEATURES)
        places, each = np.arange(ids.shape[1]), np.arange(len(ids))[:, None]
        length = np.count_nonzero(mask, axis=1)[:, None]
        is_token = places < length
        bad_mask = mask != (is_token | (places < 5))
        yield "bad-mask", "input_mask", bad_mask
        # The remaining rules rely on the mask and the segments, so they skip samples where those
        # are wrong.
        sound = ~bad_mask.any(axis=1, keepdims=True)
        yield "bad-padding", "input_ids", sound & ~is_token & (ids != 0)
        second = np.clip((segments != 0).argmax(axis=1)[:, None], 3, np.maximum(length - 2, 0))
        bad_segments = sound & (segments != ((places >= second) & is_token))
        yield "bad-segments", "segment_ids", bad_segments
        sound &= ~bad_segments.any(axis=1, keepdims=True)

        is_used = np.arange(weights.shape[1]) < np.count_nonzero(weights, axis=1)[:, None]
        yield "bad-weights", "masked_lm_weights", weights != is_used
        yield "bad-padding", "masked_lm_positions", (weights == 0) & (positions != 0)
        yield "bad-padding", "masked_lm_ids", (weights == 0) & (targets != 0)
        is_used = weights != 0
        at = positions.clip(0, len(places) - 1).astype(np.int64)
        misplaced = (np.diff(at, prepend=0) <= 0) | (positions >= length - 1) | (at == second - 1)
        yield "bad-position", "masked_lm_positions", sound & is_used & misplaced

        is_sep = (places == second - 1) | (places == length - 1)
        shown = ids[each, at][is_used]
        cls, sep, masked = self._special_ids(ids[:, 0], ids[is_sep], shown)
        is_listed = np.zeros(ids.shape, bool)
        is_listed[each, at * is_used] = True
        is_listed[:, 0] = False
        bad_special = np.where(is_sep, ids != sep, (ids == sep) & is_token & ~is_listed)
        bad_special[:, 0] = ids[:, 0] != cls
        yield "bad-special-token", "input_ids", sound & bad_special
        self._predictions += len(shown)
        self._masks += int((shown == masked).sum())
        yield "bad-masking", "input_ids", (ids == masked) & is_token & ~is_listed
        yield "bad-masking", "masked_lm_ids", (targets == masked) & is_used
        yield "bad-label", LABEL, (labels != 0) & (labels != 1)
        size = len(self.ids) if self.ids else 1 << 24
        for name in ("input_ids", "masked_lm_ids"):
            yield "id-out-of-range", name, (rows[name] < 0) | (rows[name] >= size)

    def _special_ids(self, firsts: Rows, separators: Rows, shown: Rows) -> list[int]:
        if not self._special:
            for name, seen in (("[CLS]", firsts), ("[SEP]", separators), ("[MASK]", shown)):
                values, counts = np.unique(seen, return_counts=True)
                # If nothing was masked, the commonest id at the masked positions is a common word,
                # not [MASK].
                is_clear = len(seen) and (name != "[MASK]" or 2 * counts.max() > max(len(seen), 8))
                evident = int(values[counts.argmax()]) if is_clear else -1
                self._special[name] = self.ids[name] if self.ids else evident
        return list(self._special.values())

    def _note(self, code: str, name: str, wrong: Rows, values: Rows) -> None:
        if not wrong.any():
            return
        self._counts[code] += int(wrong.reshape(len(wrong), -1).any(axis=1).sum())
        record, *position = np.argwhere(wrong)[0].tolist()
        where = Where(self.file, None, self.samples + record, name, *position)
        value = values[record, *position].item()
        self._firsts.setdefault(code, (where, value if np.isfinite(value) else str(value)))


def check_records(
    tables: list[TableFile], ids: dict[str, int] | None, findings: list[Finding]
) -> TableFigures:
    """Read the tables to their end, and add a finding for each rule that is broken."""

    def checked_records(table: TableFile) -> Iterator[Records]:
        rules = Rules(str(table.path), ids, lacks_padding(table))
        for records in read_samples(table):
            rules.check(records)
            yield records
        findings.extend(rules.findings())

    figures = read_to_the_end(tables, checked_records, findings)
    if figures.checked and figures.records:
        figures.checked += ["BERT's rules", "vocabulary"] if ids else ["BERT's rules"]
    return figures
