"""From records to transcripts. This runs the template, so it runs in a confined process."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from tokenproof.core.confined import allow_more_time
from tokenproof.recipes.chat.conversation import Conversation, read_conversation
from tokenproof.recipes.chat.markers import Markers
from tokenproof.recipes.chat.settings import ChatSettings
from tokenproof.recipes.chat.template import ChatTemplate
from tokenproof.recipes.chat.transcripts import Transcriber, Transcript
from tokenproof.records.batch import BadRecord
from tokenproof.records.json_lines import too_deep


class Rendered(NamedTuple):
    transcripts: list[Transcript]
    is_held_out: bool
    # A special token that the messages hold as text. If so, the transcripts have placeholders.
    marker: str
    # Whether messages follow the last trained reply, and so are in no transcript.
    has_loose_end: bool


@dataclass
class Renderer:
    settings: ChatSettings
    stops: list[str]
    markers: Markers

    def __call__(self, records: list[str]) -> list[Rendered | BadRecord]:
        outcomes: list[Rendered | BadRecord] = []
        is_first_bad = True
        for record in records:
            allow_more_time()
            try:
                outcomes.append(self.rendered(record, seeks_remedy=is_first_bad))
            except BadRecord as bad:
                outcomes.append(bad.with_traceback(None))
                is_first_bad = False
            except RecursionError:
                outcomes.append(too_deep())
        return outcomes

    def rendered(self, record: str, seeks_remedy: bool = True) -> Rendered:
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
        return Rendered(transcripts, is_held_out, marker, is_loose and settings.turns != "rendered")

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
                yield f"pass --template-option {name}={written} and serve the model with it too"
        if bad.code == "prompt-differs":
            with suppress(BadRecord):
                self._transcripts(conversation, "rendered")
                yield "pass --turns rendered to train on the conversation's text all the same"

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
