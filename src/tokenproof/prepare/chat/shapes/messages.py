"""Reads a list of turns as messages, whichever tool's keys and role names it uses."""

import re
from typing import Any

from tokenproof.base.wording import listing, quoted
from tokenproof.prepare.chat.conversation import (
    MOST_MESSAGES,
    Json,
    Message,
    bad_conversation,
    too_large,
)
from tokenproof.prepare.chat.shapes.fields import FieldAccount, Fields
from tokenproof.prepare.chat.shapes.parts import Draft
from tokenproof.prepare.chat.shapes.values import as_object

_OWN_ROLES = ("system", "developer", "user", "assistant", "tool")
_CALLING_ROLES = ("function_call", "tool_call")
_ROLES = {
    **{role: role for role in _OWN_ROLES},
    "human": "user",
    **dict.fromkeys(["gpt", "model", "bot", "chatbot", *_CALLING_ROLES], "assistant"),
    **dict.fromkeys(["observation", "function", "ipython", "tool_response"], "tool"),
}
# An entry without a role may hold a whole exchange: in ms-swift's keys, or in xtuner's.
_EXCHANGES = (("human", "assistant"), ("input", "output"))
_THOUGHT_AND_CALL = re.compile(r"\s*<think>(.*?)</think>(.*)", re.DOTALL)


def role_of(entry: Any) -> str | None:
    given = entry.get("role") or entry.get("from") if type(entry) is dict else None
    return _ROLES.get(given.lower()) if type(given) is str else None


class MessageReader:
    """Reads the turns of one record. Errors number the messages as the record does."""

    def __init__(self, account: FieldAccount) -> None:
        self._account, self._number = account, -1

    def read(self, entries: list[Any]) -> list[Message]:
        if len(entries) > MOST_MESSAGES:
            raise too_large(f"{MOST_MESSAGES:,} messages")
        messages: list[Message] = []
        # Whether the last message is only a piece of a reply, which the next one continues.
        is_open = False
        for entry in entries:
            self._number += 1
            if _is_plain(entry) and not is_open:
                messages.append(Message(entry["role"], [entry["content"]]))
                continue
            for turn in _turns_of(as_object(entry, f"Message {self._number}")):
                is_open = self._add(turn, messages, is_open)
        return messages

    def _add(self, turn: Json, messages: list[Message], is_open: bool) -> bool:
        where = f"message {self._number}"
        fields = self._account.open(turn, where.capitalize())
        speaker = str(fields.take("role", "from") or "")
        if (role := _ROLES.get(speaker.lower())) is None:
            cause = f"has the unknown role {quoted(speaker)}" if speaker else "has no role"
            cause = f"{where.capitalize()} {cause}. Its keys are {listing(turn)}."
            raise bad_conversation(cause, "use system, user, assistant or tool")
        message = Message(role)
        draft = Draft(message, self._account, where)
        is_piece = _read_body(fields, draft, speaker.lower() in _CALLING_ROLES)
        self._read_flags(fields, draft)
        if role == "user" and not (message.texts or draft.results):
            raise bad_conversation(f"Message {self._number} has no content: {listing(turn)}.")
        if role != "assistant" and (message.calls or message.thoughts):
            cause = f"Message {self._number} is no reply, but has calls or thoughts."
            raise bad_conversation(cause)
        self._account.close_message(fields, message, where)

        messages += draft.results
        follows_reply = role == "assistant" and bool(messages) and messages[-1].role == role
        if follows_reply and (is_open or speaker == "tool_call"):
            _continue_reply(messages[-1], message, where)
        elif message.texts or message.calls or not draft.results:
            messages.append(message)
        return is_piece

    def _read_flags(self, fields: Fields, draft: Draft) -> None:
        before, own = set(fields), fields.take_flag(draft.where)
        flags = {own if flag is None else flag for flag in draft.flags} or {own}
        if draft.message.role != "assistant":
            # Only replies are trained, so a flag that asks for more has no effect.
            if own:
                self._account.left_out |= before - set(fields)
        elif False in flags and len(flags) > 1:
            raise _partly_trained(draft.where)
        else:
            draft.message.is_trained = next((flag for flag in flags if flag is not None), None)


def _is_plain(entry: Any) -> bool:
    """Whether an entry is only a role and a text. Most are, and they take a fast path."""
    if type(entry) is not dict or len(entry) != 2 or entry.get("role") not in _OWN_ROLES:
        return False
    content = entry.get("content")
    return type(content) is str and content != ""


def _turns_of(entry: Json) -> list[Json]:
    if entry.get("role") or entry.get("from"):
        return [entry]
    for prompt, reply in _EXCHANGES:
        if prompt in entry:
            rest = Fields(entry)
            system = rest.take("system")
            turns = [{"role": "system", "content": system}] if system else []
            turns.append({"role": "user", "content": rest.take(prompt)})
            return [*turns, {"content": rest.take(reply), **rest, "role": "assistant"}]
    return [entry | {"role": "user"} if "parts" in entry else entry]  # Gemini's default role.


def _read_body(fields: Fields, draft: Draft, is_call: bool) -> bool:
    """Read a message's content. Returns whether the next turn continues it, as in harmony."""
    message, content = draft.message, fields.take("content", "value", "parts", "message")
    channel, recipient = fields.take("channel"), fields.get("recipient")
    if channel not in (None, "final", "commentary", "analysis"):
        cause = f"The channel of {draft.where} is {quoted(str(channel))}."
        raise bad_conversation(cause, "use analysis, commentary or final")
    draft.add_content(fields.take("reasoning_content", "thinking", "reasoning"), message.thoughts)
    if is_call:
        draft.add_calls(_after_thought(content, message))
    elif channel and message.role == "assistant" and recipient not in (None, "all"):
        name, arguments = str(fields.take("recipient")).removeprefix("functions."), list[str]()
        draft.add_content(content, arguments)
        draft.add_calls({"name": name, "arguments": "".join(arguments)})
    elif channel == "analysis" and message.role == "assistant":
        draft.add_content(content, message.thoughts)
    else:
        draft.add_content(content, message.texts)
    draft.add_calls(fields.take("tool_calls", "function_call") or [])
    is_before_answer = channel in ("analysis", "commentary") and not message.calls
    return message.role == "assistant" and is_before_answer


def _after_thought(content: Any, message: Message) -> Any:
    """Strip what LLaMA-Factory allows around a call: leading reasoning, and <tool_call> tags."""
    if type(content) is not str:
        return content
    if found := _THOUGHT_AND_CALL.match(content):
        thought, content = found.groups()
        message.thoughts += filter(None, [thought.strip()])
    return content.strip().removeprefix("<tool_call>").removesuffix("</tool_call>").strip()


def _continue_reply(reply: Message, piece: Message, where: str) -> None:
    # In ms-swift, the flag of a call also holds for the calls that follow it.
    inherits_flag = bool(reply.calls) and piece.is_trained is None
    if (reply.is_trained is False) != (piece.is_trained is False) and not inherits_flag:
        raise _partly_trained(where)
    reply.texts += piece.texts
    reply.thoughts += piece.thoughts
    reply.calls += piece.calls
    reply.other |= piece.other


def _partly_trained(where: str) -> Exception:
    cause = f"Flags such as train or loss differ within the reply in {where}."
    return bad_conversation(cause, "give the whole reply one flag")
