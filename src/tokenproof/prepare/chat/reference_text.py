"""The plain reference for each reply's text. It runs in the template's process, without NumPy."""

from typing import NamedTuple

from tokenproof.prepare.chat.conversation import Request
from tokenproof.prepare.chat.template import ChatTemplate

_TAG = "_3071958264_"


class Turn(NamedTuple):
    """What a server sends for one reply, and that text with the reply and its stop token."""

    prompt: str
    whole: str


def turns_of(request: Request, template: ChatTemplate, stops: list[str]) -> list[Turn]:
    """Renders the conversation twice for each reply."""
    turns = []
    for number in request.replies:
        prompt = template.render(request, request.messages[:number], True)
        whole = template.render(request, request.messages[: number + 1], False)
        if not whole.startswith(prompt):
            whole = prompt + _reply_alone(request, number, template)
        found = [(whole.find(stop, len(prompt)), -len(stop)) for stop in stops]
        if places := [pair for pair in found if pair[0] >= 0]:
            start, minus_length = min(places)
            whole = whole[: start - minus_length]
        else:
            whole = whole.rstrip() + _next_marker(request, number, template, stops)
        if prefill := request.prefills.get(number):
            reply = whole.removeprefix(prompt)
            before, given, _ = reply.partition(prefill if prefill in reply else prefill.strip())
            prompt += before + given
        turns.append(Turn(prompt, whole))
    return turns


def _reply_alone(request: Request, number: int, template: ChatTemplate) -> str:
    """For a template that rewrites the history: what the reply adds after the last message."""
    *earlier, last, reply = request.messages[: number + 1]
    earlier.append(last | {"content": last["content"] + _TAG})
    opening = template.render(request, earlier, True).split(_TAG)[-1]
    return template.render(request, [*earlier, reply], False).split(_TAG)[-1].removeprefix(opening)


def _next_marker(request: Request, number: int, template: ChatTemplate, stops: list[str]) -> str:
    """The next role's marker, with the space before it. In some templates that ends a reply."""
    messages = request.messages[: number + 1]
    following = request.messages[number + 1 : number + 2]
    if not following or following[0]["role"] == "assistant":
        following = [{"role": "tool" if "tool_calls" in messages[-1] else "user"}]
    longer = [*messages, following[0] | {"content": _TAG}]
    text = template.render(request, longer, False).partition(_TAG)[0]
    stop = max(stops, key=lambda stop: (text.rfind(stop), len(stop)))
    before = text.rpartition(stop)[0]
    return before.removeprefix(before.rstrip()) + stop
