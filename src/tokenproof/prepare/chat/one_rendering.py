"""`--turns rendered`: one rendering of the whole conversation, and each reply's place in it.

Tags added to the messages before and after a reply show where it is. For a long conversation, one
rendering has the tags of all replies, and each prompt is rendered with a short history.
"""

import re
from typing import NamedTuple

from tokenproof.base.hints import Hint
from tokenproof.inputs.batch import BadRecord
from tokenproof.prepare.chat.conversation import FEW_REPLIES, Json, Request
from tokenproof.prepare.chat.dropped_content import context_parts, require_reached
from tokenproof.prepare.chat.replies import (
    AFTER,
    BEFORE,
    ReplyRenderer,
    after_prefill,
    shared_length,
)
from tokenproof.prepare.chat.template import ChatTemplate
from tokenproof.prepare.chat.transcripts import Transcript, require_small

_UP_TO_MARKER_OR_SPACE = re.compile(r".*[>\]\s]|", re.DOTALL)
_TAG = re.compile(f"({BEFORE}|{AFTER})")


class _Place(NamedTuple):
    """A reply begins at `start`, and the content of the next message at `limit`."""

    start: int
    limit: int
    is_prompted_otherwise: bool


def as_rendered(render: ReplyRenderer, request: Request, allows_windows: bool) -> Transcript:
    template, messages = render.template, request.messages
    text = whole = template.render(request, messages, False)
    require_small(len(whole))
    parts = context_parts(request, 0, len(messages))
    require_reached(parts, whole, lambda: template.attempt(request, messages, False))

    places = None
    if allows_windows and len(request.replies) > FEW_REPLIES and not template.may_count_messages:
        places = _all_places(template, request, whole)
    places = places or [_place_of(template, request, whole, number) for number in request.replies]

    replies = []
    for number, (start, limit, _) in zip(request.replies, places, strict=True):
        if number == len(messages) - 1:
            closed = render.up_to_stop(request, number, whole, start)
            text, end = max(whole, closed, key=len), len(closed)
            render.require_whole(request, number, text[start:end], len(messages))
        elif stop := render.stop.search(whole, start, limit):
            end = stop.end()
            own = context_parts(request, number, number + 1)
            require_reached(own, whole[start:end], lambda: None)
        else:
            raise render.no_stop(request, number, is_last=False)
        replies.append((after_prefill(request, number, text, start), end))
    return Transcript(text, replies, sum(place.is_prompted_otherwise for place in places))


def _place_of(template: ChatTemplate, request: Request, whole: str, number: int) -> _Place:
    messages = list(request.messages)
    before = messages[number - 1]
    messages[number - 1] = before | {"content": before["content"] + BEFORE}
    if number + 1 < len(messages):
        messages[number + 1] = _tagged_at_start(messages[number + 1])
    opening = template.render(request, messages[:number], True).partition(BEFORE)[2]
    tagged = template.render(request, messages, False).partition(BEFORE)[2]
    own, _, later = tagged.partition(AFTER)
    if not (own and whole.endswith(own + later)):
        cause = f"The rendering does not show where message {number} begins."
        raise BadRecord("template-refused", cause, remedy=Hint("pass {--turns all}"))
    start = len(whole) - len(own + later) + _opening_length(opening, own)
    prompt = template.render(request, request.messages[:number], True)
    start = len(prompt) if whole.startswith(prompt) else start
    return _Place(start, len(whole) - len(later), whole[:start] != prompt)


def _all_places(template: ChatTemplate, request: Request, whole: str) -> list[_Place] | None:
    """Locate all replies in one tagged rendering. None if the tags change the other text."""
    messages = list(request.messages)
    for number in request.replies:
        messages[number - 1] = _tagged_at_end(messages[number - 1])
        if number + 1 < len(messages):
            messages[number + 1] = _tagged_at_start(messages[number + 1])
    rendering = template.attempt(request, messages, False) or ""
    if request.replies[-1] == len(messages) - 1:
        rendering += AFTER
    first, *rest = _TAG.split(rendering)
    tags, texts = rest[::2], rest[1::2]
    if tags != [BEFORE, AFTER] * len(request.replies) or first + "".join(texts) != whole:
        return None

    places: list[_Place] = []
    position, window = len(first), request._replace(messages=messages)
    for number, own, between in zip(request.replies, texts[::2], texts[1::2], strict=True):
        if (prompt := template.attempt(request, window.before(number), True)) is None:
            return None
        start = position + _opening_length(prompt.rpartition(BEFORE)[2], own)
        # A shortened prompt can be compared only from the previous reply on.
        recent = whole[places[-1].start if places else 0 : start]
        is_otherwise = not _TAG.sub("", prompt).endswith(recent)
        places.append(_Place(start, position + len(own), is_otherwise))
        position += len(own) + len(between)
        window = window.from_reply(number)
    return places


def _opening_length(opening: str, own: str) -> int:
    """How much of `opening` (the prompt's end) also begins `own` (the same place in the whole)."""
    if own.startswith(opening):
        return len(opening)
    # The prompt has more, such as the start of a reasoning block. Cut at a marker or a space.
    shared = _UP_TO_MARKER_OR_SPACE.match(own[: shared_length(opening, own)])
    return shared.end() if shared else 0


def _tagged_at_start(message: Json) -> Json:
    """The tag goes inside any leading white space, so that a template can still trim that."""
    rest = message["content"].lstrip()
    return message | {"content": message["content"].removesuffix(rest) + AFTER + rest}


def _tagged_at_end(message: Json) -> Json:
    rest = message["content"].rstrip()
    return message | {"content": rest + BEFORE + message["content"].removeprefix(rest)}
