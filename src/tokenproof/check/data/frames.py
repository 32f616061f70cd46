"""Checks the frame of each token document: the delimiter, and special tokens such as BOS."""

from collections import Counter
from dataclasses import dataclass

import numpy as np

from tokenproof.base.findings import Finding, Severity, Where
from tokenproof.base.hints import Hint
from tokenproof.base.wording import quoted
from tokenproof.check.data.spelling import Speller
from tokenproof.check.data.subject import CheckedSplit
from tokenproof.dataset.delimiters import Delimiter, evident_delimiter
from tokenproof.dataset.stored import SLICE_ITEMS, Positions, StoredTokens

# Text about language models spells out a delimiter now and then, but not in this many documents.
_MOST_SPELT_SHARE = 0.05
_SLICES_SEARCHED = 16
_NO_TOKEN = -1
_CUT_ON_PURPOSE = Hint(
    "Make the data again, or pass {--eot none} if documents were cut on purpose."
)
# For each way in which a frame can be wrong: what such documents do, and the hint.
_DIFFERENCES = {
    "delimiters-missing": ("lack the delimiter", _CUT_ON_PURPOSE),
    "index-mismatch": (
        "lack the delimiter, which stands inside documents instead",
        _CUT_ON_PURPOSE,
    ),
    "stop-not-trained": (
        "do not train their delimiter, so the model does not learn to stop",
        "If it is also the pad token, mask padding by its place and not by its id.",
    ),
    "delimiter-doubled": (
        "have the delimiter twice",
        "Look for a script that adds it after the tokenizer has.",
    ),
    "double-bos": ("begin with BOS twice", "Encode the text with add_special_tokens=False."),
    "bos-missing": ("lack the BOS token that others have", "Encode all documents alike."),
}


def check_frames(subject: CheckedSplit) -> list[Finding]:
    delimiter, stored = subject.delimiter, subject.split.ids
    assert delimiter
    found = sum(int(np.count_nonzero(ids == delimiter.id)) for _, ids in stored.slices())
    if spelt := _spelt_out(subject, delimiter):
        return spelt
    if not found:
        return [_no_delimiters(subject, delimiter)]
    if subject.has_index:
        return _Frames(subject, delimiter).findings(found)
    return _in_stream(subject, delimiter, found)


def _no_delimiters(subject: CheckedSplit, delimiter: Delimiter) -> Finding:
    stored = subject.split.ids
    other = evident_delimiter(stored, delimiter.comes_first)
    message = f"The delimiter {delimiter.id} never occurs, so nothing shows where a document ends."
    if other not in (None, delimiter.id):
        message += f" The id {other} stands in its place."
    hint = Hint("Name another delimiter with {--eot}, or pass {--eot none} if that is intended.")
    # A few samples may all lie inside long documents.
    is_unsure = subject.is_excerpt and not subject.has_index
    severity: Severity = "warning" if is_unsure else "fault"
    return Finding("no-delimiters", severity, message, Where(str(stored.file_at(0))), hint=hint)


def _spelt_out(subject: CheckedSplit, delimiter: Delimiter) -> list[Finding]:
    """Find delimiters that were encoded as ordinary text. Without `full`, it searches a sample."""
    tokenizer, stored = subject.tokenizer, subject.split.ids
    if not (subject.is_foreign and subject.fits_tokenizer and tokenizer):
        return []
    if not (text := tokenizer.added_ids.get(delimiter.id, "").encode()):
        return []
    spell = Speller(tokenizer, [])
    starts = range(0, len(stored), SLICE_ITEMS)
    step = 1 if subject.full else max(1, len(starts) // _SLICES_SEARCHED)
    count, real, first = 0, 0, None
    for start in starts[::step]:
        ids = stored.read(start, start + SLICE_ITEMS)
        is_delimiter = ids == delimiter.id
        spelt = spell(ids[~is_delimiter])
        count, real = count + spelt.text.count(text), real + int(is_delimiter.sum())
        if first is None and count:
            token = spelt.offsets.searchsorted(spelt.text.find(text), "right") - 1
            first = start + int(np.flatnonzero(~is_delimiter)[token])
    if first is None or count < _MOST_SPELT_SHARE * real:
        return []
    message = (
        f"The delimiter {quoted(text.decode())} is spelt out in ordinary tokens {count:,} times, "
        f"and is its own token {real:,} times."
    )
    hint = "Add the delimiter as an id, after encoding each text."
    return [Finding("special-tokens-as-text", "fault", message, stored.where_at(first), hint=hint)]


def _in_stream(subject: CheckedSplit, delimiter: Delimiter, found: int) -> list[Finding]:
    """Without an index, only the delimiters show the documents."""
    stored = subject.split.ids
    findings = _Frames(subject, delimiter).findings(found)
    last = len(stored) - 1
    last_id = int(stored.read(last, last + 1)[0])
    if subject.may_end_inside or delimiter.comes_first or last_id == delimiter.id:
        return findings
    message = "The file ends inside a document: its last id is not the delimiter."
    hint = "Copy or make it again. If it is one shard of several, check them together."
    where = stored.where_at(last)
    return [*findings, Finding("file-cut", "fault", message, where, delimiter.id, last_id, hint)]


@dataclass
class _Frames:
    """Counts the documents whose first and last ids differ from the frame, in each way."""

    subject: CheckedSplit
    delimiter: Delimiter

    def __post_init__(self) -> None:
        self._stored: StoredTokens = self.subject.documents
        self._counts: Counter[str] = Counter()
        # For each difference, the position of the first id that shows it.
        self._firsts: dict[str, int] = {}
        tokenizer = self.subject.tokenizer if self.subject.fits_tokenizer else None
        own_frame = tokenizer.encode_in_template("") if tokenizer else []
        self._bos = own_frame[0] if own_frame and own_frame[0] != self.delimiter.id else _NO_TOKEN
        # Some tokenizers begin a text with the token that also ends one. In our own folders,
        # the text itself may end with it.
        self._may_be_doubled = self.delimiter.id in own_frame or not self.subject.is_foreign

    def findings(self, delimiters_found: int) -> list[Finding]:
        for starts, stops in self.subject.spans():
            self._count(starts, stops)
        counts, firsts = self._counts, self._firsts
        total = counts["texts"]
        if counts["delimiters-missing"] and delimiters_found > counts["marked"] + counts["padded"]:
            # Cut documents also lack their delimiter, but a shifted index leaves it inside others.
            counts["index-mismatch"] = counts.pop("delimiters-missing")
            firsts["index-mismatch"] = firsts["delimiters-missing"]
        # Missing BOS is no fault if all documents lack it, or if rows are cut from a stream.
        if counts["bos-missing"] == total - counts["partial"] or self.subject.is_in_samples:
            del counts["bos-missing"]
        if self._may_be_doubled:
            del counts["delimiter-doubled"]

        findings = []
        for code, (what, hint) in _DIFFERENCES.items():
            if counts[code]:
                message = f"{counts[code]:,} of {total:,} documents {what}. This is the first."
                severity: Severity = "fault"
                is_rare = 2 * counts[code] < total
                if code == "delimiter-doubled" and is_rare and not self.subject.has_index:
                    message += " An empty document would look the same."
                    severity = "warning"
                where = self._stored.where_at(firsts[code])
                findings.append(Finding(code, severity, message, where, hint=hint))
        return findings

    def _count(self, starts: Positions, stops: Positions) -> None:
        has_text, is_bare = stops - starts > 1, stops - starts == 1
        starts_of_bare, starts, stops = starts[is_bare], starts[has_text], stops[has_text]
        take, end_id = self._stored.take, self.delimiter.id
        self._counts["texts"] += len(starts)
        self._counts["marked"] += int((take(starts_of_bare) == end_id).sum())

        inwards = 1 if self.delimiter.comes_first else -1
        edges = starts if self.delimiter.comes_first else stops - 1
        is_marked = take(edges) == end_id
        self._counts["marked"] += int(is_marked.sum())
        if self.subject.has_index:
            is_untrained = self._is_followed_by_untrained_delimiter(stops) & ~is_marked
            self._note("stop-not-trained", stops[is_untrained])
            self._note("delimiters-missing", edges[~is_marked & ~is_untrained])
            is_doubled = take(edges + inwards) == end_id
            is_doubled |= take(starts + stops - 1 - edges) == end_id
            self._note("delimiter-doubled", edges[is_marked & is_doubled])
            if self.subject.split.mask is not None:
                self._counts["padded"] = len(self._stored)
        else:
            # Many in a row are padding, which another check reports.
            alone = starts_of_bare[~np.isin(starts_of_bare + 1, starts_of_bare)]
            self._note("delimiter-doubled", alone[~np.isin(alone - 1, starts_of_bare)])

        if self._bos != _NO_TOKEN:
            is_whole = np.ones(len(starts), bool)
            if not self.subject.has_index:
                is_whole = ~np.isin(starts, self._stored.starts)
            self._counts["partial"] += int((~is_whole).sum())
            firsts = starts + self.delimiter.comes_first
            has_bos = take(firsts) == self._bos
            self._note("bos-missing", firsts[~has_bos & is_whole])
            is_twice = take(np.minimum(firsts + 1, stops - 1)) == self._bos
            self._note("double-bos", firsts[has_bos & is_twice & (firsts + 1 < stops)])

    def _is_followed_by_untrained_delimiter(self, stops: Positions) -> np.ndarray:
        owners = self._stored.documents_at(stops - 1)
        has_more = self._stored.starts_of(owners + 1) > stops
        has_more[has_more] = self._stored.take(stops[has_more]) == self.delimiter.id
        return has_more

    def _note(self, code: str, positions: Positions) -> None:
        if len(positions):
            self._counts[code] += len(positions)
            self._firsts.setdefault(code, int(positions[0]))
