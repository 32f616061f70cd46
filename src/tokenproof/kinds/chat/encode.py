"""A chunk's records to the sequences that will be stored, by the fast path or the reference."""

import random
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import msgspec
import numpy as np

from tokenproof.core.arrays import first_difference
from tokenproof.core.confined import LIMITS, Confined, Stopped
from tokenproof.core.findings import Error, Finding, Mismatch
from tokenproof.core.hints import Hint
from tokenproof.core.wording import quoted
from tokenproof.kinds.chat.chat_format import ChatFormat
from tokenproof.kinds.chat.conversation import too_large
from tokenproof.kinds.chat.reference import PlainRule, Sequence
from tokenproof.kinds.chat.reference_text import Turn
from tokenproof.kinds.chat.rendering import Rendered, Renderer
from tokenproof.kinds.chat.settings import ChatSettings
from tokenproof.kinds.chat.splicing import Splicer, joining_tokens
from tokenproof.records.batch import BadRecord
from tokenproof.tokenizer.choice import fast_engine_for
from tokenproof.tokenizer.engine import Engine
from tokenproof.tokenizer.proof import proven_engine

_MOST_RECORD_CHARACTERS = 16_000_000
# How much the reference may encode for the proof: in a worker's first chunk, and in each later one.
_FIRST_PROVEN_CHARACTERS, _PROVEN_CHARACTERS = 100_000, 10_000


class Prepared(NamedTuple):
    """One conversation. `is_proven` says whether the reference gave these ids, or the same."""

    rendered: Rendered
    sequences: list[Sequence]
    replies_cut: int
    is_proven: bool


@dataclass
class ChatEncoder:
    """It starts a process on first use, so pickle it before that."""

    chat_format: ChatFormat
    is_fast: bool

    def __post_init__(self) -> None:
        self._allowance = _FIRST_PROVEN_CHARACTERS - _PROVEN_CHARACTERS

    def __call__(self, records: list[str]) -> list[Prepared | BadRecord]:
        rendered = self._rendered(records, with_reference=not self.is_fast)
        spliced = self._spliced(rendered) if self.is_fast and self._splicer else {}
        proven = self._prove(records, rendered, spliced)
        outcomes: list[Prepared | BadRecord] = []
        for number, each in enumerate(rendered):
            if isinstance(each, BadRecord):
                outcomes.append(each)
                continue
            try:
                sequences = spliced.get(number) or self._by_rule(each, self.is_fast)
                kept, cut = within_limit(sequences, self.chat_format.settings)
                outcomes.append(Prepared(each, kept, cut, number in proven or not self.is_fast))
            except BadRecord as bad:
                outcomes.append(bad.with_traceback(None))
        return outcomes

    @cached_property
    def engine(self) -> Engine:
        file = self.chat_format.file
        return proven_engine(file, True, fast_engine_for(file) if self.is_fast else None)

    def _rendered(self, records: list[str], with_reference: bool) -> list[Rendered | BadRecord]:
        fitting = [record for record in records if len(record) <= _MOST_RECORD_CHARACTERS]
        try:
            rendered = iter(self._renderer((fitting, with_reference)) if fitting else [])
        except Stopped:
            raise Error(
                "template-stopped",
                f"The chat template was stopped, since it took more than {LIMITS}.",
                hint=Hint(
                    "Look for a loop without an end in it, or pass another with {--template}."
                ),
            ) from None
        return [
            next(rendered)
            if len(record) <= _MOST_RECORD_CHARACTERS
            else too_large("16 million characters")
            for record in records
        ]

    def _spliced(self, rendered: list[Rendered | BadRecord]) -> dict[int, list[Sequence]]:
        assert self._splicer
        plain = {
            number: each.transcripts
            for number, each in enumerate(rendered)
            if isinstance(each, Rendered) and not each.marker
        }
        found = self._splicer.sequences(list(plain.values())) if plain else []
        return {number: each for number, each in zip(plain, found, strict=True) if each}

    def _by_rule(self, rendered: Rendered, with_engine: bool) -> list[Sequence]:
        rule: PlainRule = self.chat_format.rule(has_placeholders=bool(rendered.marker))
        if with_engine and not rendered.marker:
            rule = replace(rule, encode=lambda text: self.engine.encode([text]).ids.tolist())
        if self.chat_format.settings.turns == "rendered":
            return rule.as_rendered(rendered.transcripts)
        found = (
            Turn(text[:start], text[:end])
            for text, replies, _ in rendered.transcripts
            for start, end in replies
        )
        return rule.by_turn(rendered.turns or found)

    def _prove(
        self,
        records: list[str],
        rendered: list[Rendered | BadRecord],
        spliced: dict[int, list[Sequence]],
    ) -> set[int]:
        """Has the reference do a random few conversations, and returns their numbers."""
        self._allowance += _PROVEN_CHARACTERS
        chosen = []
        for number in random.Random(len(spliced)).sample(list(spliced), min(len(spliced), 64)):
            each = rendered[number]
            assert isinstance(each, Rendered)
            cost = sum(start + end for one in each.transcripts for start, end in one.replies)
            if cost <= self._allowance:
                self._allowance -= cost
                chosen.append(number)
        again = self._rendered([records[number] for number in chosen], with_reference=True)
        for number, each in zip(chosen, again, strict=True):
            expected: list[Sequence] = []
            with suppress(BadRecord):
                if isinstance(each, Rendered):
                    expected = self._by_rule(each, with_engine=False)
            _require_same(expected, spliced[number])
        return set(chosen)

    @cached_property
    def _renderer(self) -> Confined[tuple[list[str], bool], list[Rendered | BadRecord]]:
        chat = self.chat_format
        return Confined(Renderer(chat.settings, list(chat.stops.values()), chat.markers))

    @cached_property
    def _splicer(self) -> Splicer | None:
        chat = self.chat_format
        ids = {token: chat.tokenizer.token_to_id(token) for token in joining_tokens(chat.file)}
        joints = {token: number for token, number in ids.items() if number is not None}
        can_join = joints.keys() >= set(chat.stops.values())
        return Splicer(self.engine, joints, list(chat.stops)) if can_join else None


def _require_same(expected: list[Sequence], actual: list[Sequence]) -> None:
    if len(expected) == len(actual) and all(map(Sequence.is_same, expected, actual)):
        return
    ours, theirs = (np.concatenate([[], *(s.ids for s in side)]) for side in (expected, actual))
    message = (
        f"The fast path and the reference differ on the conversation that ends "
        f"{quoted(actual[-1].text[-60:])}, so the reference encoded everything."
    )
    finding = Finding(
        "engine-mismatch", "warning", message, hint="The output is right; only the speed was lower."
    )
    if found := first_difference(ours.astype(int), theirs.astype(int)):
        finding = msgspec.structs.replace(finding, expected=found.expected, actual=found.actual)
    raise Mismatch(finding)


def within_limit(sequences: list[Sequence], settings: ChatSettings) -> tuple[list[Sequence], int]:
    """Those that are stored, and how many replies lost their stop token. Raises BadRecord."""
    limit = settings.max_length
    if limit is None or (longest := max(len(each.ids) for each in sequences)) <= limit:
        return sequences, 0
    cause = Hint("A sequence has {:,} tokens, and {--max-length} is {:,}.", longest, limit)
    if settings.too_long != "truncate":
        remedy = Hint("pass a larger {--max-length} or {--too-long truncate}")
        raise BadRecord("too-long", cause, remedy=remedy, is_allowed=settings.too_long == "skip")
    cut = [_truncated(each, limit) for each in sequences]
    if not (kept := [each for each in cut if each.replies]):
        cause += " The prompt alone is that long, so nothing would be trained."
        raise BadRecord(
            "too-long", cause, remedy=Hint("pass a larger {--max-length}"), is_allowed=True
        )
    return kept, sum(end > limit for each in sequences for _, end in each.replies)


def _truncated(sequence: Sequence, limit: int) -> Sequence:
    replies = [(start, min(end, limit)) for start, end in sequence.replies if start < limit]
    return sequence._replace(ids=sequence.ids[:limit], replies=replies)
