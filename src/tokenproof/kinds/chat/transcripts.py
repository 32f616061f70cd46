"""The fast path's text, with the checks that refuse a record. Plain twin: `reference_text.py`."""

import re
from typing import NamedTuple

from tokenproof.core.hints import Hint, Option
from tokenproof.core.wording import quoted
from tokenproof.kinds.chat.conversation import Conversation, Message, too_large
from tokenproof.kinds.chat.dropped_content import context_parts, reply_parts, require_reached
from tokenproof.kinds.chat.markers import any_of
from tokenproof.kinds.chat.template import ChatTemplate
from tokenproof.records.batch import BadRecord

_MOST_CHARACTERS = 64_000_000
_BEFORE, _AFTER = "_9157302846_", "_6482037519_"
_UP_TO_MARKER_OR_SPACE = re.compile(r".*[>\]\s]|", re.DOTALL)


class Transcript(NamedTuple):
    """For each reply, `text[:start]` is its prompt and `text[start:end]` ends with a stop token."""

    text: str
    replies: list[tuple[int, int]]
    # Under --turns rendered: the replies that a server would prompt otherwise.
    prompted_otherwise: int = 0


class Transcriber:
    """`stops` are the tokens that end a reply, and `markers` all special ones."""

    def __init__(self, template: ChatTemplate, stops: list[str], markers: re.Pattern[str]) -> None:
        self._template, self._markers = template, markers
        self._stop = re.compile(any_of(stops))

    def by_turn(self, conversation: Conversation) -> list[Transcript]:
        """Replies share a transcript for as long as the template leaves the history as it was."""
        found: list[Transcript] = []
        messages, after_last, characters = conversation.messages, 0, 0
        for number in conversation.replies:
            prompt = self._template.render(conversation, messages[:number], True)
            full = self._template.render(conversation, messages[: number + 1], False)
            if not full.startswith(prompt):
                raise _prompt_differs(prompt, full, number)
            if not (found and prompt.startswith(found[-1].text)):
                characters += len(found[-1].text) if found else 0
                found.append(Transcript("", []))
                after_last = 0
            if characters + len(full) > _MOST_CHARACTERS:
                raise too_large("64 million rendered characters")
            earlier, replies, _ = found[-1]
            require_reached(
                context_parts(conversation, after_last, number),
                prompt[len(earlier) :],
                lambda: self._attempt(conversation, messages[:number], True),  # noqa: B023
            )
            text = self._up_to_stop(conversation, number, full, len(prompt))
            self._require_reply(conversation, number, text[len(prompt) :], number + 1)
            replies.append((len(prompt), len(text)))
            found[-1], after_last = Transcript(text, replies), number + 1
        return found

    def as_rendered(self, conversation: Conversation) -> Transcript:
        """One rendering of the whole conversation, and the place of each reply in it."""
        messages, replies, prompted_otherwise = conversation.messages, [], 0
        text = whole = self._template.render(conversation, messages, False)
        if len(whole) > _MOST_CHARACTERS:
            raise too_large("64 million rendered characters")
        parts = context_parts(conversation, 0, len(messages))
        require_reached(parts, whole, lambda: self._attempt(conversation, messages, False))
        for number in conversation.replies:
            prompt = self._template.render(conversation, messages[:number], True)
            start, limit = self._place_in(whole, conversation, number)
            start = len(prompt) if whole.startswith(prompt) else start
            prompted_otherwise += whole[:start] != prompt
            if number == len(messages) - 1:
                end = len(closed := self._up_to_stop(conversation, number, whole, start))
                text = max(whole, closed, key=len)
                self._require_reply(conversation, number, text[start:end], len(messages))
            elif stop := self._stop.search(whole, start, limit):
                end = stop.end()
                own = context_parts(conversation, number, number + 1)
                require_reached(own, whole[start:end], lambda: None)
            else:
                raise self._no_stop(whole[start:limit], conversation, number)
            replies.append((start, end))
        return Transcript(text, replies, prompted_otherwise)

    def _place_in(self, whole: str, conversation: Conversation, number: int) -> tuple[int, int]:
        """Where a reply begins, and where the next message does. Tags in its neighbours show it."""
        messages = list(conversation.messages)
        before = messages[number - 1]
        messages[number - 1] = before | {"content": before["content"] + _BEFORE}
        for after in messages[number + 1 : number + 2]:
            spaces = len(after["content"]) - len(rest := after["content"].lstrip())
            messages[number + 1] = after | {"content": after["content"][:spaces] + _AFTER + rest}
        opening = self._template.render(conversation, messages[:number], True).partition(_BEFORE)[2]
        tagged = self._template.render(conversation, messages, False).partition(_BEFORE)[2]
        own, _, later = tagged.partition(_AFTER)
        if not (own and whole.endswith(own + later)):
            cause = f"The rendering does not show where message {number} begins."
            raise BadRecord("template-refused", cause, remedy=Hint("pass {--turns all}"))
        if not own.startswith(opening):  # A server would go on, as into a block of reasoning.
            shared = _UP_TO_MARKER_OR_SPACE.match(own[: _shared_length(opening, own)])
            opening = shared[0] if shared else ""
        return len(whole) - len(own + later) + len(opening), len(whole) - len(later)

    def _up_to_stop(self, conversation: Conversation, number: int, full: str, start: int) -> str:
        if stop := self._stop.search(full, start):
            return full[: stop.end()]
        # In some templates, such as GLM's, the marker of the next role is what ends a reply.
        messages = conversation.messages[: number + 2]
        if len(messages) == number + 1 or messages[-1]["role"] == "assistant":
            role = "tool" if "tool_calls" in messages[number] else "user"
            messages[number + 1 :] = [{"role": role}]
        messages[-1] = messages[-1] | {"content": _AFTER}
        longer = (self._attempt(conversation, messages, False) or "").partition(_AFTER)[0]
        stops = list(self._stop.finditer(longer))
        if len(stops) == len(self._stop.findall(full)) + 1:
            before = longer[: stops[-1].start()]
            if before.rstrip()[-1:] == full.rstrip()[-1:]:
                return full.rstrip() + before[len(before.rstrip()) :] + stops[-1][0]
        raise self._no_stop(full[start:], conversation, number)

    def _require_reply(self, conversation: Conversation, number: int, text: str, stop: int) -> None:
        require_reached(
            reply_parts(conversation, number),
            text,
            lambda: self._attempt(conversation, conversation.messages[:stop], False),
        )

    def _attempt(
        self, conversation: Conversation, messages: list[Message], prompt: bool
    ) -> str | None:
        try:
            return self._template.render(conversation, messages, prompt)
        except BadRecord:
            return None

    def _no_stop(self, reply: str, conversation: Conversation, number: int) -> BadRecord:
        end = conversation.messages[number]["content"].strip()[-20:]
        closing = reply[reply.rfind(end) + len(end) :] if end and end in reply else reply[-40:]
        closer = self._markers.search(closing)
        return BadRecord(
            "no-stop-token",
            f"No stop token ends message {number}, so the model would not learn to stop. "
            f"The template closes it with {quoted(closing, 40)}.",
            remedy=Hint("pass {}", Option("--eot", f"'{closer[0]}'"))
            if closer
            else Hint("pass {--eot} with the token that ends a reply"),
        )


def _shared_length(one: str, other: str) -> int:
    differing = (place for place, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return next(differing, min(len(one), len(other)))


def _prompt_differs(prompt: str, full: str, number: int) -> BadRecord:
    shared = _shared_length(prompt, full)
    return BadRecord(
        "prompt-differs",
        f"The template renders message {number} after other text than a server would send. "
        f"After {quoted(prompt[max(0, shared - 30) : shared])}, the prompt has "
        f"{quoted(prompt[shared:], 40)} and the conversation {quoted(full[shared:], 40)}.",
        remedy=Hint("choose another template with {--template}"),
    )
