"""The fast path's text, with the checks that refuse a record. Plain twin: `reference_text.py`.

Rendering each reply with its whole history takes quadratic time. So in a long conversation a reply
is rendered in a window: the opening messages, and the last few replies. The text that it adds there
is appended to the transcript. Full renderings then check the end of each transcript and a few other
replies. If one differs, the conversation is rendered again without windows.
"""

import random
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from tokenproof.inputs.batch import BadRecord
from tokenproof.prepare.chat.conversation import FEW_REPLIES, Request, too_large
from tokenproof.prepare.chat.dropped_content import context_parts, require_reached
from tokenproof.prepare.chat.replies import RenderedReply, ReplyRenderer

_MOST_CHARACTERS = 64_000_000
_REPLIES_IN_WINDOW = 6
_SPOT_CHECKS = 2


class Transcript(NamedTuple):
    """For each reply, `text[:start]` is its prompt and `text[start:end]` ends with a stop token."""

    text: str
    replies: list[tuple[int, int]]
    # Under --turns rendered: how many replies would get a different prompt from a server.
    prompted_otherwise: int = 0


@dataclass(slots=True)
class _Draft:
    """A transcript that is being built. `numbers` are the message indexes of its replies."""

    pieces: list[str] = field(default_factory=list)
    replies: list[tuple[int, int]] = field(default_factory=list)
    numbers: list[int] = field(default_factory=list)
    length: int = 0
    has_used_window: bool = False

    def add(self, number: int, reply: RenderedReply, known: int) -> None:
        """Append a reply. The first `known` characters of its text are already in the draft."""
        shift = self.length - known
        self.pieces.append(reply.text[known:])
        self.length = shift + len(reply.text)
        self.replies.append((shift + reply.start, self.length))
        self.numbers.append(number)

    def text(self) -> str:
        self.pieces = ["".join(self.pieces)]
        return self.pieces[0]


def by_turn(render: ReplyRenderer, request: Request, allows_windows: bool) -> list[Transcript]:
    """Replies share a transcript for as long as the template leaves the history as it was."""
    is_long = len(request.replies) > FEW_REPLIES
    if allows_windows and is_long and not render.template.may_count_messages:
        # A template may refuse a window but accept the whole conversation, so retry below.
        with suppress(BadRecord):
            drafts = _drafts(render, request, _REPLIES_IN_WINDOW)
            if _agree_with_whole(render, request, drafts):
                return [Transcript(draft.text(), draft.replies) for draft in drafts]
    drafts = _drafts(render, request, len(request.replies))
    return [Transcript(draft.text(), draft.replies) for draft in drafts]


def require_small(characters: int) -> None:
    if characters > _MOST_CHARACTERS:
        raise too_large("64 million rendered characters")


def _drafts(render: ReplyRenderer, request: Request, replies_in_window: int) -> list[_Draft]:
    drafts, finished_characters = [_Draft()], 0
    # `earlier` is the text up to the end of the last reply, as the window has it.
    window, earlier = request, ""
    for place, number in enumerate(request.replies):
        if place and place % replies_in_window == 0:
            window = request.from_reply(request.replies[place - 1])
            earlier = render(window, request.replies[place - 1]).text
        in_window = render(window, number)
        shown, reply, known = window, in_window, len(earlier)
        if not in_window.prompt.startswith(earlier):
            shown, known = request, drafts[-1].length
            reply = render(request, number) if window.skipped else in_window
            if not reply.prompt.startswith(drafts[-1].text()):
                finished_characters += drafts[-1].length
                drafts.append(_Draft())
                known = 0
        draft, earlier = drafts[-1], in_window.text

        first_new = draft.numbers[-1] + 1 if draft.numbers else 0
        render_again = partial(render.template.attempt, shown, shown.before(number), True)
        parts = context_parts(request, first_new, number)
        require_reached(parts, reply.prompt[known:], render_again)
        render.require_whole(shown, number, reply.text[len(reply.prompt) :], number + 1)
        draft.add(number, reply, known)
        draft.has_used_window |= bool(shown.skipped)
        require_small(finished_characters + draft.length)
    return drafts


def _agree_with_whole(render: ReplyRenderer, request: Request, drafts: list[_Draft]) -> bool:
    windowed = [draft for draft in drafts if draft.has_used_window]
    between = [(draft, place) for draft in windowed for place in range(len(draft.numbers) - 1)]
    checked = random.Random(len(between)).sample(between, min(len(between), _SPOT_CHECKS))
    checked += [(draft, len(draft.numbers) - 1) for draft in windowed]
    for draft, place in checked:
        real = render(request, draft.numbers[place])
        is_in_place = (real.start, len(real.text)) == draft.replies[place]
        if not (is_in_place and draft.text().startswith(real.text)):
            return False
    return True
