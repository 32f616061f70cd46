"""The content of a message: a text, or parts as OpenAI, Anthropic, Gemini and others write them."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from tokenproof.base.wording import listing, quoted
from tokenproof.inputs.batch import BadRecord, type_name
from tokenproof.prepare.chat.conversation import Message, bad_conversation
from tokenproof.prepare.chat.shapes.fields import FieldAccount, Fields
from tokenproof.prepare.chat.shapes.tools import add_call
from tokenproof.prepare.chat.shapes.values import as_list, as_object, is_absent

# In Gemini's and Bedrock's parts, the one key says what the part is.
_CALL_KEYS = ("functionCall", "function_call", "toolUse")
_RESULT_KEYS = ("functionResponse", "function_response", "toolResult")
_KEYS = (*_CALL_KEYS, *_RESULT_KEYS, "reasoningContent", "json")


@dataclass
class Draft:
    """A message that is being read. `where` names it in errors."""

    message: Message
    account: FieldAccount
    where: str
    # Anthropic and Gemini put the results of tools inside a user's message.
    results: list[Message] = field(default_factory=list)
    # For each part, whether its flags say to train it, or None if it has none.
    flags: set[bool | None] = field(default_factory=set)

    def open(self, given: Any, what: str) -> Fields:
        what = f"{what} of {self.where}"
        return self.account.open(as_object(given, what), what)

    def add_content(self, value: Any, texts: list[str]) -> None:
        """Append text parts to `texts`. Thoughts, calls and results go to their own lists."""
        if is_absent(value):
            return
        if self.message.role == "tool" and not _is_text_or_parts(value):
            texts.append(json.dumps(value, ensure_ascii=False))
            return
        parts = value if type(value) is list else [value]
        for part in parts:
            if type(part) is dict:
                self._add_part(self.open(part, "A part"), texts)
            elif not is_absent(part):
                texts.append(self.as_text(part))
                self.flags.add(None)

    def add_calls(self, value: Any) -> None:
        for given in as_list(value, f"The list of tool calls of {self.where}"):
            fields = self.open(given, "A tool call")
            self.flags.add(fields.take_flag(self.where))
            add_call(fields, self.message, self.account, self.where)

    def as_text(self, value: Any) -> str:
        if type(value) not in (str, int, float):
            cause = f"The content of {self.where} is a {type_name(value)}, not text."
            raise bad_conversation(cause)
        return str(value)

    def _add_part(self, part: Fields, texts: list[str]) -> None:
        kind = part.take("type")
        if kind is None:
            kind = next((key for key in _KEYS if key in part), "text")
        if (read := _PARTS.get(str(kind))) is None:
            raise _not_text(self.where, f"of type {quoted(str(kind))}")
        self.flags.add(part.take_flag(self.where))
        read(self, part, texts)
        self.account.close_part(part, self.message, self.where)


def _text(draft: Draft, part: Fields, texts: list[str]) -> None:
    is_thought = part.take("thought")
    if (text := part.take("text", "value")) is not None:
        (draft.message.thoughts if is_thought else texts).append(draft.as_text(text))
    elif unknown := [key for key, value in part.items() if type(value) in (list, dict)]:
        raise _not_text(draft.where, f"with {listing(unknown)}")


def _thought(draft: Draft, part: Fields, _texts: list[str]) -> None:
    thought = part.take("thinking", "reasoning", "text", "value", "reasoningContent")
    if type(thought) is dict:
        thought = thought.get("reasoningText", thought)
    draft.add_content(thought, draft.message.thoughts)


def _json(_draft: Draft, part: Fields, texts: list[str]) -> None:
    texts.append(json.dumps(part.take("json"), ensure_ascii=False))


def _call(draft: Draft, part: Fields, _texts: list[str]) -> None:
    if (inner := part.take("value", "tool_call", *_CALL_KEYS)) is not None:
        part |= draft.open(inner, "A tool call")
    add_call(part, draft.message, draft.account, draft.where)
    part.clear()


def _result(draft: Draft, part: Fields, _texts: list[str]) -> None:
    if (inner := part.take(*_RESULT_KEYS)) is not None:
        part |= draft.open(inner, "A tool's result")
    result = Draft(Message("tool"), draft.account, draft.where)
    result.add_content(part.take("content", "response"), result.message.texts)
    known = {"name": part.take("name"), "tool_call_id": part.take("tool_use_id", "toolUseId", "id")}
    result.message.other = {key: value for key, value in known.items() if value is not None}
    draft.results.append(result.message)


_PARTS: dict[str, Callable[[Draft, Fields, list[str]], None]] = {
    **dict.fromkeys(["text", "input_text", "output_text"], _text),
    **dict.fromkeys(["thinking", "reasoning", "reasoning_text", "reasoningContent"], _thought),
    "json": _json,
    **dict.fromkeys(["tool_use", "tool_call", *_CALL_KEYS], _call),
    **dict.fromkeys(["tool_result", *_RESULT_KEYS], _result),
}


def _is_text_or_parts(value: Any) -> bool:
    """Whether a tool's result is text or a list of parts. It may also be any other JSON value."""
    if type(value) is not list:
        return type(value) is str
    marks = {"type", *_RESULT_KEYS}
    return all(
        type(part) is dict and (marks & part.keys() or [*part] in (["text"], ["json"]))
        for part in value
    )


def _not_text(where: str, what: str) -> BadRecord:
    return bad_conversation(f"A part of {where}, {what}, is not text. Only text can be prepared.")
