"""From records to transcripts. This runs the template, so it runs in a confined process."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from tokenproof.core.confined import allow_more_time
from tokenproof.core.hints import Hint, Option
from tokenproof.kinds.chat.conversation import Conversation, read_conversation
from tokenproof.kinds.chat.markers import Markers
from tokenproof.kinds.chat.reference_text import Turn, turns_of
from tokenproof.kinds.chat.settings import ChatSettings
from tokenproof.kinds.chat.template import ChatTemplate
from tokenproof.kinds.chat.transcripts import Transcriber, Transcript
from tokenproof.records.batch import BadRecord
from tokenproof.records.json_lines import too_deep


class Rendered(NamedTuple):
    transcripts: list[Transcript]
    is_held_out: bool
    # A special token that the messages hold as text. If so, the transcripts have placeholders.
    marker: str
    # Whether messages follow the last trained reply, and so are in no transcript.
    has_loose_end: bool
    # The reference's own renderings, if they were asked for.
    turns: list[Turn]


@dataclass
class Renderer:
    settings: ChatSettings
    stops: list[str]
    markers: Markers

    def __call__(self, request: tuple[list[str], bool]) -> list[Rendered | BadRecord]:
        """Takes records, and whether the reference is to render them too."""
        records, with_reference = request
        outcomes: list[Rendered | BadRecord] = []
        is_first_bad = True
        for record in records:
            allow_more_time()
            try:
                outcomes.append(self._rendered(record, with_reference, is_first_bad))
            except BadRecord as bad:
                outcomes.append(bad.with_traceback(None))
                is_first_bad = False
            except RecursionError:
                outcomes.append(too_deep())
        return outcomes

    def _rendered(self, record: str, with_reference: bool, seeks_remedy: bool) -> Rendered:
        settings = self.settings
        conversation, marker = read_conversation(record, settings), ""
        is_held_out = settings.val is not None and _place_of(conversation) < settings.val
        if settings.turns == "last":
            conversation = conversation._replace(replies=conversation.replies[-1:])
        if settings.special_tokens == "text":
            conversation, marker = self.markers.hidden_in(conversation)
        try:
            transcripts = self._transcripts(conversation, settings.turns)
        except BadRecord as bad:
            if seeks_remedy and bad.code in ("prompt-differs", "content-dropped"):
                bad.remedy = next(self._remedies(conversation, bad), bad.remedy)
            raise
        is_loose = conversation.replies[-1] < len(conversation.messages) - 1
        if settings.turns == "rendered":
            return Rendered(transcripts, is_held_out, marker, False, [])
        turns = turns_of(conversation, self._template, self.stops) if with_reference else []
        return Rendered(transcripts, is_held_out, marker, is_loose, turns)

    def _transcripts(self, conversation: Conversation, turns: str) -> list[Transcript]:
        if turns == "rendered":
            return [self._transcriber.as_rendered(conversation)]
        return self._transcriber.by_turn(conversation)

    def _remedies(self, conversation: Conversation, bad: BadRecord) -> Iterator[str]:
        """Each is tried on this conversation before it is named."""
        for name, value in self._template.options_to_try():
            with suppress(BadRecord):
                changed = conversation._replace(options={name: value, **conversation.options})
                self._transcripts(changed, self.settings.turns)
                written = value if isinstance(value, str) else json.dumps(value)
                option = Option("--template-option", f"{name}={written}")
                yield Hint("pass {} and serve the model with it too", option)
        if bad.code == "prompt-differs":
            with suppress(BadRecord):
                self._transcripts(conversation, "rendered")
                yield Hint(
                    "pass {--turns rendered} to train on the conversation's text all the same"
                )

    @cached_property
    def _template(self) -> ChatTemplate:
        return ChatTemplate(self.settings)

    @cached_property
    def _transcriber(self) -> Transcriber:
        return Transcriber(self._template, self.stops, self.markers.pattern)


def _place_of(conversation: Conversation) -> float:
    """From 0 to 1, and the same for equal messages in any shape of record."""
    digest = hashlib.sha256(json.dumps(conversation.messages, sort_keys=True).encode()).digest()
    return int.from_bytes(digest[:8], "big") / 2**64
