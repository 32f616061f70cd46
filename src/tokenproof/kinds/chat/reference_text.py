"""The rule, as far as text goes, said plainly. It runs in the template's process, without NumPy."""

from typing import NamedTuple

from tokenproof.kinds.chat.conversation import Conversation
from tokenproof.kinds.chat.template import ChatTemplate

_NEXT_MESSAGE = "_3071958264_"


class Turn(NamedTuple):
    """What a server sends for one reply, and that text with the reply and its stop token."""

    prompt: str
    whole: str


def turns_of(conversation: Conversation, template: ChatTemplate, stops: list[str]) -> list[Turn]:
    """Renders the conversation twice for each reply."""
    turns = []
    for number in conversation.replies:
        prompt = template.render(conversation, conversation.messages[:number], True)
        whole = template.render(conversation, conversation.messages[: number + 1], False)
        found = [(whole.find(stop, len(prompt)), -len(stop)) for stop in stops]
        if places := [pair for pair in found if pair[0] >= 0]:
            start, minus_length = min(places)
            whole = whole[: start - minus_length]
        else:
            whole = whole.rstrip() + _next_marker(conversation, number, template, stops)
        turns.append(Turn(prompt, whole))
    return turns


def _next_marker(
    conversation: Conversation, number: int, template: ChatTemplate, stops: list[str]
) -> str:
    """In some templates the next role's marker ends a reply. The space before it comes with it."""
    messages = conversation.messages[: number + 1]
    following = conversation.messages[number + 1 : number + 2]
    if not following or following[0]["role"] == "assistant":
        following = [{"role": "tool" if "tool_calls" in messages[-1] else "user"}]
    longer = [*messages, following[0] | {"content": _NEXT_MESSAGE}]
    text = template.render(conversation, longer, False).partition(_NEXT_MESSAGE)[0]
    stop = max(stops, key=lambda stop: (text.rfind(stop), len(stop)))
    before = text.rpartition(stop)[0]
    return before.removeprefix(before.rstrip()) + stop
