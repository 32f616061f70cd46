"""The text of one reply: its prompt, and where it ends. Plain twin: `reference_text.py`."""

import re
from typing import NamedTuple

from tokenproof.base.hints import Hint, Option
from tokenproof.base.wording import quoted
from tokenproof.inputs.batch import BadRecord
from tokenproof.prepare.chat.conversation import Json, Request
from tokenproof.prepare.chat.dropped_content import reply_parts, require_reached
from tokenproof.prepare.chat.markers import any_of
from tokenproof.prepare.chat.template import ChatTemplate

# Tags that are added to a message's content, to find that message in the rendered text.
BEFORE, AFTER = "_9157302846_", "_6482037519_"


class RenderedReply(NamedTuple):
    """`text` is the prompt, and then the reply with its stop token. Training begins at `start`."""

    prompt: str
    text: str
    start: int


class ReplyRenderer:
    """`stops` are the tokens that end a reply, and `markers` all special ones."""

    def __init__(self, template: ChatTemplate, stops: list[str], markers: re.Pattern[str]) -> None:
        self.template, self.stop = template, re.compile(any_of(stops))
        self._markers = markers

    def __call__(self, request: Request, number: int) -> RenderedReply:
        prompt = self.template.render(request, request.before(number), True)
        full = self.template.render(request, request.before(number + 1), False)
        if not full.startswith(prompt):
            full = prompt + self._reply_alone(request, number, prompt, full)
        text = self.up_to_stop(request, number, full, len(prompt))
        return RenderedReply(prompt, text, after_prefill(request, number, text, len(prompt)))

    def require_whole(self, request: Request, number: int, reply: str, stop: int) -> None:
        """Raise if `reply`, from a rendering of `messages[:stop]`, lacks part of the message."""
        require_reached(
            reply_parts(request, number),
            reply,
            lambda: self.template.attempt(request, request.before(stop), False),
        )

    def up_to_stop(self, request: Request, number: int, full: str, start: int) -> str:
        if stop := self.stop.search(full, start):
            return full[: stop.end()]
        # In some templates, such as GLM's, the marker of the next role is what ends a reply.
        messages = [*request.before(number + 1), _following(request, number)]
        longer = (self.template.attempt(request, messages, False) or "").partition(AFTER)[0]
        stops = list(self.stop.finditer(longer))
        if len(stops) == len(self.stop.findall(full)) + 1:
            before = longer[: stops[-1].start()]
            if before.rstrip()[-1:] == full.rstrip()[-1:]:
                return full.rstrip() + before[len(before.rstrip()) :] + stops[-1][0]
        raise self.no_stop(request, number, is_last=True)

    def no_stop(self, request: Request, number: int, is_last: bool) -> BadRecord:
        """The error for a missing stop token. It renders a dummy reply to see what ends a turn."""
        messages = [*request.before(number), {"role": "assistant", "content": BEFORE}]
        if not is_last:
            messages.append({"role": "user", "content": AFTER})
        text = self.template.attempt(request, messages, False) or ""
        closing = text.partition(BEFORE)[2].partition(AFTER)[0]
        remedy = Hint("pass {--eot} with the token that ends a reply")
        if (closer := self._markers.search(closing)) and not self.stop.fullmatch(closer[0]):
            remedy = Hint("pass {}", Option("--eot", f"'{closer[0]}'"))
        return BadRecord(
            "no-stop-token",
            f"No stop token ends message {number}, so the model would not learn to stop. "
            f"The template closes a plain reply with {quoted(closing, 40)}.",
            remedy=remedy,
        )

    def _reply_alone(self, request: Request, number: int, prompt: str, full: str) -> str:
        """The reply's own text, for templates that rewrite the history once a reply is added.

        gpt-oss, for example, drops earlier reasoning. The reply is all that follows the last
        message.
        """
        *earlier, last = request.before(number)
        tagged = [*earlier, last | {"content": last["content"] + BEFORE}]
        asked = self.template.attempt(request, tagged, True) or ""
        answered = self.template.attempt(request, [*tagged, request.messages[number]], False) or ""
        opening, own = asked.rpartition(BEFORE)[2], answered.rpartition(BEFORE)[2]
        is_found = BEFORE in asked and BEFORE in answered and full.endswith(own)
        if not (is_found and own.startswith(opening)):
            raise _prompt_differs(prompt, full, number)
        return own[len(opening) :]


def after_prefill(request: Request, number: int, text: str, start: int) -> int:
    """Where training begins, in a reply whose text begins at `start`."""
    if not (prefill := request.prefills.get(number)):
        return start
    for spelling in (prefill, prefill.strip()):  # The template may have trimmed it.
        if (found := text.find(spelling, start)) >= 0:
            return found + len(spelling)
    cause = f"The prompt ends with the prefill {quoted(prefill, 40)}, which the template rewrites."
    raise BadRecord("prompt-differs", cause, remedy="move that start into the reply")


def shared_length(one: str, other: str) -> int:
    differing = (place for place, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return next(differing, min(len(one), len(other)))


def _following(request: Request, number: int) -> Json:
    """The message after a reply, or one that could be, with a tag as its content."""
    for message in request.messages[number + 1 : number + 2]:
        if message["role"] != "assistant":
            return message | {"content": AFTER}
    role = "tool" if "tool_calls" in request.messages[number] else "user"
    return {"role": role, "content": AFTER}


def _prompt_differs(prompt: str, full: str, number: int) -> BadRecord:
    shared = shared_length(prompt, full)
    return BadRecord(
        "prompt-differs",
        f"The template renders message {number} after other text than a server would send. "
        f"After {quoted(prompt[max(0, shared - 30) : shared])}, the prompt has "
        f"{quoted(prompt[shared:], 40)} and the conversation {quoted(full[shared:], 40)}.",
        remedy=Hint("choose another template with {--template}"),
    )
