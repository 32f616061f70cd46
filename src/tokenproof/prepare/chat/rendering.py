"""From records to transcripts. This runs the template, so it runs in a confined process."""

import hashlib
import json
import random
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple, TypeAlias

from tokenproof.base.confined import allow_more_time
from tokenproof.base.hints import Hint, Option, options_in
from tokenproof.inputs.batch import BadRecord
from tokenproof.inputs.fields import too_deep
from tokenproof.prepare.chat.conversation import FEW_REPLIES, Conversation, Request
from tokenproof.prepare.chat.markers import Markers
from tokenproof.prepare.chat.one_rendering import as_rendered
from tokenproof.prepare.chat.reference_text import Turn, turns_of
from tokenproof.prepare.chat.replies import ReplyRenderer
from tokenproof.prepare.chat.settings import ChatSettings
from tokenproof.prepare.chat.shapes.record import ConversationReader
from tokenproof.prepare.chat.template import ChatTemplate
from tokenproof.prepare.chat.transcripts import Transcript, by_turn

# "fast" may take shortcuts. "plain" takes none, and also renders with the reference. "sample" is
# like "plain", but renders only a few replies of a long conversation.
Method: TypeAlias = Literal["fast", "plain", "sample"]
# One answer of the template's process stops at about this size, to bound memory.
_CHARACTERS_IN_ANSWER = 8_000_000
_SAMPLED_REPLIES = 2


class RenderedRecord(NamedTuple):
    transcripts: list[Transcript]
    is_held_out: bool
    # A special token that the messages hold as text, or "". If set, transcripts have placeholders.
    marker: str
    # Whether messages follow the last trained reply, and so are in no transcript.
    has_loose_end: bool
    fields_left_out: set[str]
    # The reference's own renderings, if they were asked for.
    turns: list[Turn]
    is_sample: bool


@dataclass
class Renderer:
    settings: ChatSettings
    stops: list[str]
    markers: Markers

    def __call__(self, request: tuple[list[str], Method]) -> list[RenderedRecord | BadRecord]:
        """Render the records in order. It stops early once the answer is large."""
        records, method = request
        outcomes: list[RenderedRecord | BadRecord] = []
        is_first_bad, characters = True, 0
        for record in records:
            allow_more_time()
            try:
                rendered = self._rendered(record, method, is_first_bad)
            except BadRecord as bad:
                outcomes.append(bad.with_traceback(None))
                is_first_bad = False
            except RecursionError:
                outcomes.append(too_deep())
            else:
                outcomes.append(rendered)
                characters += sum(len(each.text) for each in rendered.transcripts)
                characters += sum(len(turn.whole) for turn in rendered.turns)
                if characters > _CHARACTERS_IN_ANSWER:
                    break
        return outcomes

    def _rendered(self, record: str, method: Method, seeks_remedy: bool) -> RenderedRecord:
        settings, conversation = self.settings, self._reader(record)
        is_held_out = settings.val is not None and _place_of(conversation) < settings.val
        request, marker = self._template.request(conversation), ""
        if settings.turns == "last":
            request = request._replace(replies=request.replies[-1:])
        is_sample = method == "sample" and len(request.replies) > FEW_REPLIES
        if is_sample:
            *earlier, last = request.replies
            chosen = random.Random(len(record)).sample(earlier, _SAMPLED_REPLIES - 1)
            request = request._replace(replies=[*sorted(chosen), last])
        if settings.special_tokens == "text":
            request, marker = self.markers.hidden_in(request)
        try:
            transcripts = _transcripts(self._replies, request, settings.turns, method == "fast")
        except BadRecord as bad:
            if seeks_remedy:
                bad.remedy = next(self._remedies(request, bad), bad.remedy)
            raise
        is_loose, turns = False, []
        if settings.turns != "rendered":
            is_loose = request.replies[-1] < len(request.messages) - 1
            turns = [] if method == "fast" else turns_of(request, self._template, self.stops)
        left_out = conversation.left_out
        return RenderedRecord(
            transcripts, is_held_out, marker, is_loose, left_out, turns, is_sample
        )

    def _remedies(self, request: Request, bad: BadRecord) -> Iterator[str]:
        """Suggest flags that would fix this record. Each is tried before it is suggested."""
        turns = self.settings.turns
        if bad.code in ("prompt-differs", "content-dropped"):
            for name, value in self._template.options_to_try():
                changed = request._replace(options={name: value, **request.options})
                if _works(self._replies, changed, turns):
                    written = value if isinstance(value, str) else json.dumps(value)
                    option = Option("--template-option", f"{name}={written}")
                    yield Hint("pass {} and serve the model with it too", option)
        if bad.code == "prompt-differs" and _works(self._replies, request, "rendered"):
            yield Hint("pass {--turns rendered} to train on the conversation's text all the same")
        if bad.code == "no-stop-token" and turns == "rendered":
            named = [option.value[1:-1] for option in options_in(bad.remedy) if option.value]
            helps = _works(self._reply_renderer([*self.stops, *named]), request, turns)
            if not helps and _works(self._replies, request, "all"):
                yield Hint("pass {--turns all}, since only the last reply gets its stop token")

    @cached_property
    def _template(self) -> ChatTemplate:
        return ChatTemplate(self.settings)

    @cached_property
    def _reader(self) -> ConversationReader:
        stops = tuple(stop for stop in self.stops if stop in self.markers.placeholders)
        return ConversationReader(
            self.settings, stops, self._template.keys_read, self._template.names
        )

    @cached_property
    def _replies(self) -> ReplyRenderer:
        return self._reply_renderer(self.stops)

    def _reply_renderer(self, stops: list[str]) -> ReplyRenderer:
        return ReplyRenderer(self._template, stops, self.markers.pattern)


def _transcripts(
    render: ReplyRenderer, request: Request, turns: str, allows_windows: bool
) -> list[Transcript]:
    if turns == "rendered":
        return [as_rendered(render, request, allows_windows)]
    return by_turn(render, request, allows_windows)


def _works(render: ReplyRenderer, request: Request, turns: str) -> bool:
    with suppress(BadRecord):
        return bool(_transcripts(render, request, turns, allows_windows=True))
    return False


def digest_of(conversation: Conversation) -> bytes:
    """A hash of the messages, which does not depend on the shape of the record."""
    messages = [message.as_json() for message in conversation.messages]
    return hashlib.sha256(json.dumps(messages, sort_keys=True).encode()).digest()


def _place_of(conversation: Conversation) -> float:
    """A number from 0 to 1 that the messages determine. --val holds out those below its share."""
    return int.from_bytes(digest_of(conversation)[:8], "big") / 2**64
