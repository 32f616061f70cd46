"""Checks that each message, tool call and tool is rendered, since templates drop them silently."""

import json
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from tokenproof.base.hints import Hint
from tokenproof.base.wording import quoted
from tokenproof.inputs.batch import BadRecord
from tokenproof.prepare.chat.conversation import Request
from tokenproof.prepare.chat.markers import strings_in

# A shorter text could be in the rendering by chance.
_TELLING_LENGTH = 24
_TAG = "_8246051937_"
_TAGS = re.compile(rf"{_TAG}(\d+)_")
# Templates take these out of a message, or lay them out anew.
_REASONING_SIGNS = re.compile(r"</?think>|/no_?think\b|/think\b")


class ExpectedText(NamedTuple):
    """A text, `holder[key]`, that must be rendered. In `name`, {} is the message's number."""

    holder: dict[str, Any]
    key: str
    name: str
    message: int = 0
    # Only the end of an earlier reply is needed, since reasoning may stand before it.
    is_earlier_reply: bool = False


def context_parts(request: Request, first: int, stop: int) -> list[ExpectedText]:
    tools = request.tools if first == 0 else None
    parts = [ExpectedText(tool["function"], "name", "the tool") for tool in tools or ()]
    for number in range(first, stop):
        message = request.messages[number]
        is_reply = message["role"] == "assistant"
        name = f"message {{}} ({message['role']})"
        parts.append(ExpectedText(message, "content", name, number, is_reply))
        if "tool_calls" in message:
            parts += _call_parts(message, number)
    return parts


def reply_parts(request: Request, number: int) -> list[ExpectedText]:
    message = request.messages[number]
    parts = [ExpectedText(message, "content", "message {} (assistant)", number)]
    if "reasoning_content" in message:
        name = "the reasoning of message {}"
        parts.append(ExpectedText(message, "reasoning_content", name, number))
    return parts + list(_call_parts(message, number)) if "tool_calls" in message else parts


def require_reached(
    parts: list[ExpectedText], text: str, render_again: Callable[[], str | None]
) -> None:
    """Raise unless each part is in `text`.

    A short part could be there by chance, so it is tagged and looked for in a second rendering.
    `render_again` returns None if the template refuses.
    """
    short, position = [], 0
    for part in parts:
        wanted = part.holder[part.key]
        wanted = (wanted.rpartition("</think>")[2] if part.is_earlier_reply else wanted).strip()
        # Parts mostly come in order, so searching on from the last one takes linear time.
        if (found := _find(text, wanted, position)) >= 0:
            position = found
        elif wanted not in text and not _has_words(text, wanted):
            raise _dropped(part)
        may_be_chance = len(wanted) < _TELLING_LENGTH or part.key == "name"
        if wanted and part.key != "arguments" and may_be_chance:
            short.append(part)
    if short and (tagged := _tagged_rendering(short, render_again)) is not None:
        seen = set(map(int, _TAGS.findall(tagged)))
        for number, part in enumerate(short):
            if number not in seen:
                raise _dropped(part)


def _find(text: str, wanted: str, start: int) -> int:
    """Like `text.find`, which is slow for a long search text. So its start is tried first."""
    place = text.find(wanted[:_TELLING_LENGTH], start)
    return place if place < 0 or text.startswith(wanted, place) else text.find(wanted, place)


def _call_parts(message: dict[str, Any], number: int) -> Iterator[ExpectedText]:
    for call in message["tool_calls"]:
        yield ExpectedText(call["function"], "name", "the tool call of message {}", number)
        for text in strings_in(call["function"]["arguments"]):
            holder = {"arguments": text}
            yield ExpectedText(holder, "arguments", "an argument in message {}", number)


def _has_words(text: str, wanted: str) -> bool:
    """Whether `text` has all words of `wanted` in order, plain or escaped as in JSON or Python."""
    words = _REASONING_SIGNS.sub(" ", wanted).split()
    spellings: list[Callable[[str], str]] = [
        str,
        lambda word: json.dumps(word, ensure_ascii=False)[1:-1],
        lambda word: json.dumps(word)[1:-1],
        lambda word: repr(word)[1:-1],
    ]
    return any(_in_order(text, list(map(spelt, words))) for spelt in spellings)


def _in_order(text: str, words: list[str]) -> bool:
    position = 0
    for word in words:
        if (position := text.find(word, position)) < 0:
            return False
        position += len(word)
    return True


def _tagged_rendering(parts: list[ExpectedText], render: Callable[[], str | None]) -> str | None:
    before = [dict(part.holder) for part in parts]
    for number, part in enumerate(parts):
        part.holder[part.key] += f"{_TAG}{number}_"
        if part.key == "reasoning_content":
            part.holder.update(dict.fromkeys(("thinking", "reasoning"), part.holder[part.key]))
    try:
        return render()
    finally:
        for part, old in zip(parts, before, strict=True):
            part.holder.clear()
            part.holder.update(old)


def _dropped(part: ExpectedText) -> BadRecord:
    what, text = part.name.format(part.message), quoted(part.holder[part.key], 40)
    return BadRecord(
        "content-dropped",
        f"The template leaves out {what}, or a part of it: {text}.",
        remedy=Hint(
            "take that out of the record, or choose a template that renders it with {--template}"
        ),
    )
