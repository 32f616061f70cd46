"""A conversation, in no particular shape of record, and the request that a template gets for it."""

from typing import Any, NamedTuple, TypeAlias

import msgspec

from tokenproof.inputs.batch import BadRecord

Json: TypeAlias = dict[str, Any]

# For a template that allows no shortcut, time grows with the square of this.
MOST_MESSAGES = 2_000
# With more replies, rendering each with all that comes before it is too slow.
FEW_REPLIES = 16


class Message(msgspec.Struct, gc=False):
    """`role` is system, developer, user, assistant or tool."""

    role: str
    texts: list[str] = []
    thoughts: list[str] = []
    # As OpenAI has them, but with the arguments as an object.
    calls: list[Json] = []
    # Further keys for the template, such as `name`.
    other: Json = {}
    # None if the record does not say.
    is_trained: bool | None = None
    # The start of a reply that is given with the prompt, and so is not trained.
    prefill: str = ""

    def as_json(self, between_parts: str = "\n") -> Json:
        """Text parts are joined by a line break, as vLLM and llama.cpp join them."""
        message = {"role": self.role, "content": between_parts.join(self.texts), **self.other}
        if self.calls:
            message["tool_calls"] = self.calls
        if self.thoughts:
            # transformers gives both names, since templates differ.
            message["thinking"] = message["reasoning_content"] = "\n".join(self.thoughts)
        return message


class Conversation(NamedTuple):
    messages: list[Message]
    tools: list[Json]
    # The record's own variables for the template, such as `documents`.
    options: Json
    # The names of the fields that the record has, and that give nothing.
    left_out: set[str]


class Request(NamedTuple):
    """What a server would hand to the template."""

    messages: list[Json]
    # None and not an empty list, for which some templates announce tools.
    tools: list[Json] | None
    options: Json
    # The places of the messages that are trained, and the prefills of those that have one.
    replies: list[int]
    prefills: dict[int, str]
    # The places of messages that are not rendered, to save time in a long conversation.
    skipped: range = range(0)

    def before(self, stop: int) -> list[Json]:
        """The messages that are rendered, up to that place."""
        if not self.skipped:
            return self.messages[:stop]
        return self.messages[: self.skipped.start] + self.messages[self.skipped.stop : stop]

    def from_reply(self, number: int) -> "Request":
        """Keeps what comes before the first reply, and skips from there to message `number`."""
        roles = (message["role"] for message in self.messages)
        first = next(place for place, role in enumerate(roles) if role == "assistant")
        return self._replace(skipped=range(first, number))


def bad_conversation(cause: str, remedy: str | None = None) -> BadRecord:
    return BadRecord("bad-conversation", cause, remedy=remedy)


def too_large(limit: str) -> BadRecord:
    cause = f"The conversation is past the limit of {limit}."
    return BadRecord("conversation-too-large", cause, remedy="split it")
