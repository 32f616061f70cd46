"""A conversation, independent of the record's shape, and the request that a template gets."""

from typing import Any, NamedTuple, TypeAlias

import msgspec

from tokenproof.inputs.batch import BadRecord

Json: TypeAlias = dict[str, Any]

# With some templates, rendering time grows with the square of the number of messages.
MOST_MESSAGES = 2_000
# Above this many replies, rendering each one with its whole history is too slow.
FEW_REPLIES = 16


class Message(msgspec.Struct, gc=False):
    """`role` is system, developer, user, assistant or tool."""

    role: str
    texts: list[str] = []
    thoughts: list[str] = []
    # Tool calls in OpenAI's form, but with the arguments as an object.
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
    # The names of the record's fields that were not used.
    left_out: set[str]


class Request(NamedTuple):
    """What a server would hand to the template."""

    messages: list[Json]
    # None if there are no tools, since some templates announce tools even for an empty list.
    tools: list[Json] | None
    options: Json
    # The indexes of the trained messages, and the prefills of those that have one.
    replies: list[int]
    prefills: dict[int, str]
    # The indexes of messages that are not rendered, to save time in a long conversation.
    skipped: range = range(0)

    def before(self, stop: int) -> list[Json]:
        """The messages before index `stop`, without the skipped ones."""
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
