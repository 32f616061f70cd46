"""Encodes a chunk's records as the sequences to store, by the fast path or the reference."""

import random
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby
from operator import itemgetter
from typing import NamedTuple, TypeVar

import msgspec
import numpy as np

from tokenproof.base.arrays import first_difference
from tokenproof.base.findings import Finding, Mismatch
from tokenproof.base.hints import Hint
from tokenproof.base.wording import quoted
from tokenproof.inputs.batch import BadRecord
from tokenproof.prepare.chat.chat_format import ChatFormat
from tokenproof.prepare.chat.conversation import FEW_REPLIES
from tokenproof.prepare.chat.reference import PlainRule, Sequence
from tokenproof.prepare.chat.reference_text import Turn
from tokenproof.prepare.chat.rendering import Method, RenderedRecord, Renderer
from tokenproof.prepare.chat.settings import ChatSettings
from tokenproof.prepare.chat.splicing import Splicer, joining_tokens, merged
from tokenproof.prepare.chat.template_process import Outcomes, TemplateProcess
from tokenproof.prepare.chat.transcripts import Transcript
from tokenproof.tokenizer.choice import fast_engine_for
from tokenproof.tokenizer.engine import Engine
from tokenproof.tokenizer.proof import proven_engine

Outcome = TypeVar("Outcome")

# The characters that the reference may encode as proof, in a worker's first and later chunks.
_FIRST_PROVEN_CHARACTERS, _PROVEN_CHARACTERS = 100_000, 10_000


class Prepared(NamedTuple):
    """One encoded conversation. `is_proven` says that the reference made or confirmed its ids."""

    rendered: RenderedRecord
    sequences: list[Sequence]
    replies_cut: int
    is_proven: bool


@dataclass
class ChatEncoder:
    """Encodes records. It starts a process on first use, so pickle it before that.

    With the method "sample", the reference encodes short conversations. The fast path encodes long
    ones, and the reference checks a few of their replies.
    """

    chat_format: ChatFormat
    method: Method

    def __post_init__(self) -> None:
        self._allowance = _FIRST_PROVEN_CHARACTERS - _PROVEN_CHARACTERS

    def __call__(self, records: list[str]) -> list[Prepared | BadRecord]:
        self._allowance += _PROVEN_CHARACTERS
        outcomes: list[Prepared | BadRecord] = []
        for part in self._render.in_parts(records, self.method):
            own = records[len(outcomes) : len(outcomes) + len(part)]
            spliced = self._spliced(part) if self.method == "fast" else {}
            proven = self._prove(own, part, spliced)
            for number, each in enumerate(part):
                try:
                    rendered = accepted(each)
                    sequences = spliced.get(number) or self._sequences(own[number], rendered)
                    kept, cut = within_limit(sequences, self.chat_format.settings)
                except BadRecord as bad:
                    outcomes.append(bad.with_traceback(None))
                    continue
                is_proven = number in proven or self.method == "plain"
                outcomes.append(Prepared(rendered._replace(turns=[]), kept, cut, is_proven))
        return outcomes

    @cached_property
    def engine(self) -> Engine:
        file = self.chat_format.file
        return proven_engine(file, True, fast_engine_for(file) if self.method == "fast" else None)

    def _sequences(self, record: str, rendered: RenderedRecord) -> list[Sequence]:
        """Encode a conversation that could not be spliced in one piece."""
        if self.method == "fast":
            is_long = sum(len(each.replies) for each in rendered.transcripts) > FEW_REPLIES
            if is_long:
                return self._in_halves(rendered)
            return self._by_rule(rendered, with_engine=True)
        expected = self._by_rule(rendered, with_engine=False)
        if not rendered.is_sample:
            return expected
        [fast] = map(accepted, self._render([record], "fast"))
        sequences = self._spliced([fast]).get(0) or self._in_halves(fast)
        if all(any(each.holds(sampled) for each in sequences) for sampled in _by_reply(expected)):
            return sequences
        [plain] = map(accepted, self._render([record], "plain"))
        return self._by_rule(plain, with_engine=False)

    def _spliced(self, rendered: Outcomes) -> dict[int, list[Sequence]]:
        good = {
            number: each for number, each in enumerate(rendered) if isinstance(each, RenderedRecord)
        }
        found = self._splicer.sequences(list(good.values())) if good and self._splicer else []
        return {number: each for number, each in zip(good, found, strict=False) if each}

    def _in_halves(self, rendered: RenderedRecord) -> list[Sequence]:
        """Splice each half of the replies apart. The quadratic plain rule gets only what fails."""
        replies = [(each.text, span) for each in rendered.transcripts for span in each.replies]
        if len(replies) == 1 or not self._splicer:
            return self._by_rule(rendered, with_engine=True)
        is_one_text = self.chat_format.settings.turns == "rendered"
        sequences = []
        for half in (replies[: len(replies) // 2], replies[len(replies) // 2 :]):
            part = rendered._replace(transcripts=_transcripts_of(half, is_one_text))
            sequences += self._spliced([part]).get(0) or self._in_halves(part)
        return merged(sequences, is_one_text)

    def _by_rule(self, rendered: RenderedRecord, with_engine: bool) -> list[Sequence]:
        rule: PlainRule = self.chat_format.rule(has_placeholders=bool(rendered.marker))
        if with_engine and not rendered.marker:
            rule = replace(rule, encode=lambda text: self.engine.encode_batch([text]).ids.tolist())
        if self.chat_format.settings.turns == "rendered":
            return rule.as_rendered(rendered.transcripts)
        found = (
            Turn(text[:start], text[:end])
            for text, replies, _ in rendered.transcripts
            for start, end in replies
        )
        return rule.by_turn(rendered.turns or found)

    def _prove(
        self, records: list[str], rendered: Outcomes, spliced: dict[int, list[Sequence]]
    ) -> set[int]:
        """Compare a few random conversations with the reference, and return their numbers."""
        chosen = []
        for number in random.Random(len(spliced)).sample(list(spliced), min(len(spliced), 64)):
            transcripts = accepted(rendered[number]).transcripts
            cost = sum(start + end for each in transcripts for start, end in each.replies)
            if cost <= self._allowance:
                self._allowance -= cost
                chosen.append(number)
        again = self._render([records[number] for number in chosen], "plain")
        for number, each in zip(chosen, again, strict=True):
            expected: list[Sequence] = []
            with suppress(BadRecord):
                expected = self._by_rule(accepted(each), with_engine=False)
            _require_same(expected, spliced[number])
        return set(chosen)

    @cached_property
    def _render(self) -> TemplateProcess:
        chat = self.chat_format
        return TemplateProcess(Renderer(chat.settings, list(chat.stops.values()), chat.markers))

    @cached_property
    def _splicer(self) -> Splicer | None:
        chat = self.chat_format
        ids = {token: chat.tokenizer.token_to_id(token) for token in joining_tokens(chat.file)}
        joints = {token: number for token, number in ids.items() if number is not None}
        if not joints.keys() >= set(chat.stops.values()):
            return None
        return Splicer(self.engine, chat.rule(has_placeholders=True).encode, joints, [*chat.stops])


def accepted(outcome: Outcome | BadRecord) -> Outcome:
    if isinstance(outcome, BadRecord):
        raise outcome
    return outcome


def _by_reply(sequences: list[Sequence]) -> list[Sequence]:
    return [each._replace(replies=[span]) for each in sequences for span in each.replies]


def _transcripts_of(
    replies: list[tuple[str, tuple[int, int]]], is_one_text: bool
) -> list[Transcript]:
    transcripts = []
    for text, own in groupby(replies, itemgetter(0)):
        spans = [span for _, span in own]
        transcripts.append(Transcript(text if is_one_text else text[: spans[-1][1]], spans))
    return transcripts


def _require_same(expected: list[Sequence], actual: list[Sequence]) -> None:
    if len(expected) == len(actual) and all(map(Sequence.is_same, expected, actual)):
        return
    ours, theirs = (np.concatenate([[], *(s.ids for s in side)]) for side in (expected, actual))
    message = (
        f"The fast path and the reference differ on the conversation that ends "
        f"{quoted(actual[-1].text[-60:])}, so the reference encoded everything."
    )
    hint = "The output is right; only the speed was lower."
    finding = Finding("engine-mismatch", "warning", message, hint=hint)
    if found := first_difference(ours.astype(int), theirs.astype(int)):
        finding = msgspec.structs.replace(finding, expected=found.expected, actual=found.actual)
    raise Mismatch(finding)


def within_limit(sequences: list[Sequence], settings: ChatSettings) -> tuple[list[Sequence], int]:
    """Apply --max-length: the kept sequences, and how many replies were cut. Raises BadRecord."""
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
        remedy = Hint("pass a larger {--max-length}")
        raise BadRecord("too-long", cause, remedy=remedy, is_allowed=True)
    return kept, sum(end > limit for each in sequences for _, end in each.replies)


def _truncated(sequence: Sequence, limit: int) -> Sequence:
    replies = [(start, min(end, limit)) for start, end in sequence.replies if start < limit]
    return sequence._replace(ids=sequence.ids[:limit], replies=replies)
