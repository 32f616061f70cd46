"""Checks chat rows: each must be in the template's format, with a mask that covers its replies."""

import difflib
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from tokenproof.base.findings import Finding, Severity
from tokenproof.base.hints import Hint
from tokenproof.base.wording import quoted
from tokenproof.check.data.grammar import Grammar, Parse
from tokenproof.check.data.masks import EVERY, LAST, SOME, WHOLE, Row, judge_mask, replies_in
from tokenproof.check.data.probing import IN_REPLY, START
from tokenproof.check.data.spelling import readable
from tokenproof.dataset.split import Split

GROUP_TOKENS = 1 << 19
_TOKENS_AROUND, _BYTES_AROUND = 6, 40
_MASK_IT = "Make the mask from the model's template, as `prepare chat` does."
_RENDER_IT = "Render each conversation once with the model's template, and encode that text whole."
# For each fault: what such rows do, and the hint.
_FAULTS = {
    "format-differs": (
        "are not in the format that the model's template renders",
        Hint(
            "{} If they have another format on purpose, save that template with the tokenizer, or "
            "name the other checks with {--only}.",
            _RENDER_IT,
        ),
    ),
    "ids-differ": ("have other ids for the template's own text than a server sends", _RENDER_IT),
    "double-bos": ("begin with BOS twice", "Encode the text with add_special_tokens=False."),
    "bos-missing": ("lack the BOS token that the template puts first", _RENDER_IT),
    "padding-trained": ("train their padding", "Set the labels of padding to -100."),
    "mask-off-by-one": ("have a mask that is off by one token", _MASK_IT),
    "mask-starts-late": ("leave the start of a reply untrained", _MASK_IT),
    "mask-differs": ("train only a part of a reply", _MASK_IT),
    "prompt-trained": ("train a user's turn or a role marker", _MASK_IT),
    "stop-not-trained": (
        "train a reply but no stop token after it, so the model does not learn to stop",
        "If the stop token is also the pad token, mask padding by its place and not by its id.",
    ),
    "replies-cut": (
        "end inside their conversation, at the greatest length of any",
        "Raise the length limit, or leave such conversations out.",
    ),
}
# Provisional outcomes. `findings_of` turns them into codes once all rows have been seen.
_OPEN_END, _TEMPLATE_HAS_NO_STOP = "open end", "no stop in the template"


@dataclass
class RowVerdicts:
    """How many rows had each outcome (a fault's code or a masking style), and the first of each."""

    counts: Counter[str] = field(default_factory=Counter)
    examples: dict[str, Finding] = field(default_factory=dict)
    replies: int = 0

    def add(self, other: "RowVerdicts") -> None:
        self.counts += other.counts
        self.examples = other.examples | self.examples
        self.replies += other.replies

    def rename(self, outcome: str, code: str) -> None:
        if self.counts[outcome]:
            self.counts[code] += self.counts.pop(outcome)
            self.examples.setdefault(code, self.examples[outcome])


@dataclass
class RowJudge:
    """Judges a group of a split's sequences. `longest` is the most tokens that any has."""

    split: Split
    grammar: Grammar
    longest: int

    def __call__(self, documents: range) -> RowVerdicts:
        tally = RowVerdicts()
        for document, row, padding in rows_of(self.split, self.grammar, documents):
            parse = self.grammar.parse(row.text)
            if parse.stuck and padding.is_stop:  # Retry with the last stop token as padding.
                shorter = _shortened(row)
                if not (other := self.grammar.parse(shorter.text)).stuck:
                    row, parse, padding = shorter, other, padding.with_one_more(row.mask, shorter)
            outcomes = dict(self._outcomes(row, parse, padding, tally))
            tally.counts.update(outcomes.keys())
            for outcome in outcomes.keys() - tally.examples.keys():
                example = self._example(document, row, parse, outcome, outcomes[outcome])
                tally.examples[outcome] = example
        return tally

    def _outcomes(
        self, row: Row, parse: Parse, padding: "Padding", tally: RowVerdicts
    ) -> Iterator[tuple[str, int]]:
        """The row's outcomes, each with the position of the token that shows it."""
        length = len(row.mask)
        if padding.trained > 1 or (padding.trained and not padding.is_stop):
            yield "padding-trained", length
        elif padding.count == 1 and padding.is_stop and not self._may_be_padding(padding, length):
            yield "format-differs", length - 1
        if row.mask.find(1, 1) < 0 and self.split.mask is not None:
            if parse.stuck and self._is_cut(row, parse):
                return  # The check of the labels reports it.
        elif parse.stuck and self._is_cut(row, parse):
            is_in_reply = parse.stuck[0].name in IN_REPLY and row.mask[-1]
            if length + padding.count == self.longest:
                yield "replies-cut", length - 1
            else:
                yield _OPEN_END if is_in_reply else "format-differs", length - 1
            return
        if parse.stuck:
            yield self._name_of_difference(row), row.token_at(self._place_of_difference(parse))
            return
        yield from self._other_ids(row, parse)

        replies = replies_in(parse, len(row.text))
        tally.replies += len(replies)
        if row.mask.find(1, 1) >= 0:
            verdict = judge_mask(row, replies)
            yield (verdict, 1) if isinstance(verdict, str) else verdict
            if not replies[-1].has_stop and row.mask[-1]:
                yield _TEMPLATE_HAS_NO_STOP, length - 1

    def _may_be_padding(self, padding: "Padding", length: int) -> bool:
        """An extra stop token is padding if it is untrained, and fills the row or is the pad id."""
        fills_row = length + 1 == self.longest or padding.id == self.grammar.pad
        return not padding.trained and fills_row

    def _is_cut(self, row: Row, parse: Parse) -> bool:
        """Whether the row is the start of one that the template renders."""
        assert parse.stuck
        slot, position, limit = parse.stuck
        if limit == len(row.text) and slot.name != START:
            return True
        starts = ((piece, limit - max(0, piece.anchor)) for piece in slot.pieces + slot.endings)
        return any(
            start >= position and piece.text.startswith(row.text[start:]) for piece, start in starts
        )

    def _name_of_difference(self, row: Row) -> str:
        if (bos := self.grammar.bos) is None:
            return "format-differs"
        token = self.grammar.spell.tokens[bos]
        if not all(piece.text.startswith(token) for piece in self.grammar.slots[START].pieces):
            return "format-differs"
        if row.text.startswith(token * 2):
            return "double-bos"
        return "format-differs" if self.grammar.parse(token + row.text).stuck else "bos-missing"

    @staticmethod
    def _place_of_difference(parse: Parse) -> int:
        assert parse.stuck
        _, position, limit = parse.stuck
        return position if limit - position < 2 * _BYTES_AROUND else limit

    @staticmethod
    def _other_ids(row: Row, parse: Parse) -> Iterator[tuple[str, int]]:
        for piece, place in parse.pieces:
            token = row.token_at(place + piece.ids_start)
            if row.ids.startswith(piece.ids, 4 * token):
                continue
            end = place + len(piece.text)
            is_firm = not piece.last_id_needs_letter or row.text[end : end + 1].isalpha()
            if is_firm or not row.ids.startswith(piece.ids[:-4], 4 * token):
                yield "ids-differ", token

    def _example(self, document: int, row: Row, parse: Parse, outcome: str, token: int) -> Finding:
        """A finding with the place and its content. `findings_of` adds the count later."""
        where = self.split.ids.where(document, token)
        if not (parse.stuck and outcome in ("format-differs", "double-bos", "bos-missing")):
            return Finding(outcome, "fault", "", where, actual=self._tokens_around(document, token))
        slot, position, limit = parse.stuck
        start = max(0, self._place_of_difference(parse) - _BYTES_AROUND // 2)
        start = max(start, position) if limit > position + _BYTES_AROUND else start
        actual = readable(row.text[start : limit + 2 * _BYTES_AROUND])
        choices = [
            readable(piece.text)[: 3 * _BYTES_AROUND] for piece in slot.pieces + slot.endings
        ]
        after = readable(row.text[limit : limit + 3 * _BYTES_AROUND])
        expected = next(iter(difflib.get_close_matches(after, choices, 1, 0)), None)
        message = f" In the first, the template cannot go on like this after {slot.name}."
        if slot.name == START:
            message = " The first begins as no rendering does."
        return Finding(outcome, "fault", message, where, expected, actual)

    def _tokens_around(self, document: int, token: int) -> str:
        """The tokens around a position, with the trained ones in brackets."""
        start, stop = self.split.span(document)
        first = max(start, start + token - _TOKENS_AROUND)
        around = first, min(stop, start + token + _TOKENS_AROUND)
        ids = self.split.ids.read(*around).tolist()
        flags = [1] * len(ids) if self.split.mask is None else self.split.mask.read(*around)
        names = (quoted(readable(self.grammar.spell.tokens[number])) for number in ids)
        return " ".join(f"⟦{n}⟧" if flag else n for n, flag in zip(names, flags, strict=True))


@dataclass(frozen=True)
class Padding:
    """The run of one pad or stop token that ends a row. Its first stop token is left in the row."""

    id: int | None = None
    count: int = 0
    trained: int = 0
    is_stop: bool = False

    def with_one_more(self, mask: bytes, shorter: Row) -> "Padding":
        return Padding(self.id, self.count + 1, self.trained + mask[len(shorter.mask)], True)


def rows_of(split: Split, grammar: Grammar, documents: range) -> Iterator[tuple[int, Row, Padding]]:
    bounds = split.ids.bounds(documents.start, documents.stop)
    first, last = int(bounds[0]), int(bounds[-1])
    ids = split.ids.read(first, last).astype("<u4")
    is_trained = (
        np.ones(len(ids), bool) if split.mask is None else split.mask.read(first, last) != 0
    )
    text, offsets = grammar.spell(ids)
    data, mask, numbers = ids.tobytes(), is_trained.tobytes(), ids.data
    pad = grammar.pad
    pads_left = pad is not None and pad != grammar.bos
    edges = (bounds - first).tolist()
    for document, start, stop in zip(documents, edges, edges[1:], strict=False):
        while pads_left and start < stop - 1 and numbers[start] == pad and not mask[start]:
            start += 1
        padding = Padding()
        if start < stop and ((filler := numbers[stop - 1]) == pad or filler in grammar.stops):
            end, is_stop = stop, filler in grammar.stops
            while stop > start + 1 and numbers[stop - 1 - is_stop] == filler:
                stop -= 1
            padding = Padding(filler, end - stop, mask.count(1, stop, end), is_stop)
        own = offsets[start : stop + 1]
        row_text = text[own[0] : own[-1]]
        row = Row(row_text, (own - own[0]).data, data[4 * start : 4 * stop], mask[start:stop])
        yield document, row, padding


def _shortened(row: Row) -> Row:
    return Row(row.text[: row.offsets[-2]], row.offsets[:-1], row.ids[:-4], row.mask[:-1])


def findings_of(tally: RowVerdicts, total: int, is_ours: bool) -> list[Finding]:
    """`is_ours` says that `prepare chat` made the mask, which may then leave out a prefill."""
    counts = tally.counts
    # If most rows that lack their end are shorter than the longest, no limit has cut any.
    if counts[_OPEN_END] >= counts["replies-cut"]:
        tally.rename("replies-cut", "stop-not-trained")
    tally.rename(_OPEN_END, "stop-not-trained")
    if counts[WHOLE] and any(counts[style] for style in (EVERY, LAST, SOME)):
        tally.rename(WHOLE, "prompt-trained")

    def finding(outcome: str, code: str, severity: Severity, what: str, hint: str) -> Finding:
        example = tally.examples[outcome]
        message = f"{counts[outcome]:,} of {total:,} sequences {what}.{example.message}"
        return Finding(
            code, severity, message, example.where, example.expected, example.actual, hint
        )

    findings = []
    for code, (what, hint) in _FAULTS.items():
        if counts[code]:
            may_be_prefill = is_ours and code == "mask-starts-late"
            severity: Severity = "warning" if may_be_prefill else "fault"
            findings.append(finding(code, code, severity, what, hint))
    if counts[_TEMPLATE_HAS_NO_STOP]:
        what = "end without a stop token, since the template puts none after the last reply"
        hint = "Add the token that ends a reply, as `prepare chat` does."
        findings.append(finding(_TEMPLATE_HAS_NO_STOP, "stop-not-trained", "warning", what, hint))
    if counts[SOME] and not is_ours:
        what = "train a reply, and leave out a later one"
        hint = "That is right only if those replies were marked as not to be trained."
        findings.append(finding(SOME, "replies-untrained", "warning", what, hint))
    if counts[WHOLE]:
        message = "Whole conversations are trained, the prompts too."
        findings.append(Finding("all-trained", "note", message, hint="That may be what you meant."))
    if counts[LAST] and not is_ours:
        message = (
            f"{counts[LAST]:,} of {total:,} sequences train only their last reply, or replies."
        )
        findings.append(Finding("replies-untrained", "note", message))
    return findings
