"""A record of any known shape, as the messages and tools that a chat template takes."""

import json
from typing import Any, NamedTuple, TypeAlias

from tokenproof.core.hints import Hint
from tokenproof.core.wording import listing, quoted
from tokenproof.kinds.chat.settings import (
    MEDIA_FIELDS,
    MESSAGE_FIELDS,
    OWN_VARIABLES,
    PROMPT_FIELDS,
    REPLY_FIELDS,
    ChatSettings,
)
from tokenproof.records.batch import BadRecord, checked_text, type_name
from tokenproof.records.fields import field_value
from tokenproof.records.json_lines import describe

Message: TypeAlias = dict[str, Any]

# Each reply is rendered with all that comes before it, so time grows with the square of this.
MOST_MESSAGES = 2_000
_ROLES = {role: role for role in ("system", "developer", "user", "assistant", "tool")} | {
    "human": "user",
    "gpt": "assistant",
    "function_call": "assistant",
    "observation": "tool",
    "function": "tool",
    "ipython": "tool",
}
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_TEXT_PARTS = ("text", "input_text", "output_text")
_NAME_FIELDS = Hint("choose its fields with {--prompt-field} and {--reply-field}")


class Conversation(NamedTuple):
    messages: list[Message]
    tools: list[dict[str, Any]] | None
    # The places of the replies that have a weight.
    replies: list[int]
    # The record's own template options.
    options: dict[str, Any]


def read_conversation(source: str, settings: ChatSettings) -> Conversation:
    """`source` is the record as JSON. Raises BadRecord."""
    try:
        record = json.loads(source)
    except json.JSONDecodeError as error:
        raise BadRecord("bad-json", describe(error)) from None
    except ValueError:
        raise BadRecord("bad-json", "A number has thousands of digits.") from None
    if type(record) is list:
        record = {"messages": record}
    if type(record) is not dict:
        raise _bad(f"The record is a {type_name(record)} value, not an object with fields.")
    fields = {name.strip().casefold(): value for name, value in record.items()} | record
    fields = {name: value for name, value in fields.items() if value is not None}
    if media := [name for name in MEDIA_FIELDS if fields.get(name)]:
        raise _bad(f"The record has {media[0]!r}, but only text can be prepared.")
    entries = _entries(record, fields, settings)
    if len(entries) > MOST_MESSAGES:
        raise too_large(f"{MOST_MESSAGES:,} messages")
    messages = [_message(entry, number) for number, entry in enumerate(entries)]
    replies = [number for number, message in enumerate(messages) if _is_trained(message, number)]
    if not replies:
        raise _bad("The conversation has no reply to train on.")
    if replies[0] == 0:
        cause = "The conversation begins with a reply, which no prompt could lead to."
        raise _bad(cause, 'give that message "weight": 0')
    return Conversation(messages, _tools(fields), replies, _options(fields))


def too_large(limit: str) -> BadRecord:
    cause = f"The conversation is past the limit of {limit}."
    return BadRecord("conversation-too-large", cause, remedy="split it")


def _entries(record: dict[str, Any], fields: dict[str, Any], settings: ChatSettings) -> list[Any]:
    """The messages in order, still in the record's own words."""
    if "chosen" in fields and "rejected" in fields and not settings.reply_field:
        cause = "This is a preference pair, with a chosen and a rejected reply."
        raise _bad(cause, Hint("pass {--reply-field chosen} to train on that one"))
    reply = _named(record, settings.reply_field) if settings.reply_field else None
    replies = _as_entries(_first(fields, REPLY_FIELDS) if reply is None else reply, "assistant")
    entries = _prompt_entries(record, fields, settings)
    if not entries and not replies:
        cause = f"This is no known shape of conversation. Fields found: {listing(record, 20)}."
        raise _bad(cause, _NAME_FIELDS)
    if replies and _role(replies[0]) in ("system", "user"):  # It repeats the prompt.
        entries = replies
    elif settings.reply_field or not entries or _role(entries[-1]) != "assistant":
        entries = [*entries, *replies]
    if not entries[1:] and not any(name in fields for name in MESSAGE_FIELDS):
        lacking = "prompt" if replies else "reply"
        raise _bad(
            f"The record has no {lacking}. Fields found: {listing(record, 20)}.", _NAME_FIELDS
        )
    system = {"role": "system", "content": fields.get("system")}
    is_there = _role(entries[0]) == "system" and system["content"] in entries[0].values()
    return [system, *entries] if system["content"] and not is_there else entries


def _prompt_entries(
    record: dict[str, Any], fields: dict[str, Any], settings: ChatSettings
) -> list[Any]:
    prompt = _first(fields, PROMPT_FIELDS)
    if settings.prompt_field:
        prompt = _named(record, settings.prompt_field)
    elif (listed := _first(fields, MESSAGE_FIELDS)) is not None and not (
        settings.reply_field and prompt
    ):
        return _as_list(listed, "list of messages")
    more = fields.get("input") if isinstance(prompt, str) else None
    if more and prompt is fields.get("instruction") and settings.reply_field != "input":
        prompt = "\n".join(filter(None, [prompt, _content(more, 0)]))
    history = []
    for pair in _as_list(fields.get("history") or [], "history"):
        if type(pair) is not list or len(pair) != 2:
            raise _bad("Each entry of the history must be a prompt and its reply.")
        history += [{"role": "user", "content": pair[0]}, {"role": "assistant", "content": pair[1]}]
    return [*history, *_as_entries(prompt, "user")]


def _first(fields: dict[str, Any], names: tuple[str, ...]) -> Any:
    return next((fields[name] for name in names if name in fields), None)


def _named(record: dict[str, Any], name: str) -> Any:
    try:
        value = field_value(record, name)
    except BadRecord as bad:
        raise _bad(bad.cause, _NAME_FIELDS) from None
    if value is None:
        raise _bad(f"The field {name!r} is null.")
    return value


def _as_entries(value: Any, role: str) -> list[Any]:
    if value is None or type(value) is list:
        return value or []
    return [value] if type(value) is dict else [{"role": role, "content": value}]


def _role(entry: Any) -> str | None:
    given = entry.get("role") or entry.get("from") if type(entry) is dict else None
    return _ROLES.get(given.lower()) if type(given) is str else None


def _message(entry: Any, number: int) -> Message:
    if type(entry) is not dict:
        entry = _as_object(entry, f"Message {number}")
    if (role := _role(entry)) is None:
        given = entry.get("role") or entry.get("from")
        cause = f"has the unknown role {quoted(str(given))}" if given else "has no role"
        raise _bad(f"Message {number} {cause}.", "use system, user, assistant or tool")
    if len(entry) == 2 and entry.get("role") == role and type(entry.get("content")) is str:
        return dict(entry)
    # Templates ask whether a key is there, so an empty one must go.
    message = {key: value for key, value in entry.items() if value not in (None, "", [])}
    content = message.pop("value", None) if "from" in message else None
    content = message.pop("content", content)
    calls = message.pop("tool_calls", None) or message.pop("function_call", None)
    if "function_call" in (message.pop("from", None), message.get("role")):
        calls, content = content, None
    if content is None and role != "assistant" and "" not in entry.values() and len(message) > 1:
        raise _bad(f"Message {number} has no content. Its keys are {listing(entry)}.")
    message |= {"role": role, "content": _content(content, number)}
    if calls and (calls := _as_list(calls, f"tool calls of message {number}")):
        message["tool_calls"] = [_tool_call(call, number) for call in calls]
    if (reasoning := _first(message, _REASONING_KEYS)) is not None:
        # As in transformers, since templates differ on its name.
        message["thinking"] = message["reasoning_content"] = _content(reasoning, number)
    return message


def _content(value: Any, number: int) -> str:
    if value is None or type(value) is str:
        return value or ""
    if type(value) in (int, float):
        return str(value)
    if type(value) is not list:
        raise _bad(f"The content of message {number} is a {type_name(value)}, not text.")
    texts = []
    for part in value:
        kind = part.get("type", "text") if type(part) is dict else "text"
        text = part.get("text") if type(part) is dict else part
        if kind not in _TEXT_PARTS or type(text) is not str:
            cause = f"Message {number} has a part of type {quoted(str(kind))} that is not text."
            raise _bad(f"{cause} Only text can be prepared.")
        texts.append(text)
    return "".join(texts)


def _is_trained(message: Message, number: int) -> bool:
    """Takes the weight out, which is not for the template."""
    weight = message.pop("weight", 1)
    if weight not in (0, 1):
        raise _bad(f"The weight of message {number} must be 0 or 1; it is {quoted(str(weight))}.")
    if message["role"] != "assistant" or not weight:
        return False
    if not (message["content"].strip() or "tool_calls" in message):
        raise _bad(
            f"Message {number} is an empty reply, which would teach the model to say nothing."
        )
    return True


def _tool_call(given: Any, number: int) -> dict[str, Any]:
    call = _function(given, f"A tool call of message {number}")
    # Given as a string, most templates would quote the arguments a second time.
    arguments = call["function"].get("arguments") or {}
    call["function"]["arguments"] = _as_object(arguments, f"The arguments in message {number}")
    return call


def _tools(fields: dict[str, Any]) -> list[dict[str, Any]] | None:
    """None for an empty list too, since some templates announce tools for one."""
    given = fields.get("tools") or fields.get("functions") or []
    return [_function(tool, "A tool") for tool in _as_list(given, "list of tools")] or None


def _function(given: Any, what: str) -> dict[str, Any]:
    """A tool or a call of one, wrapped as OpenAI has it."""
    entry = {key: value for key, value in _as_object(given, what).items() if value is not None}
    if "function" not in entry:
        own = {"id": entry.pop("id")} if "id" in entry else {}
        entry.pop("type", None)
        entry = {**own, "type": "function", "function": entry}
    entry["function"] = _as_object(entry["function"], what)
    if not (type(name := entry["function"].get("name")) is str and name):
        raise _bad(f"{what} has no name.")
    return entry


def _options(fields: dict[str, Any]) -> dict[str, Any]:
    if not (given := fields.get("chat_template_kwargs")):
        return {}
    options = _as_object(given, "chat_template_kwargs")
    if own := [name for name in OWN_VARIABLES if name in options]:
        raise _bad(f"chat_template_kwargs cannot set {own[0]}.")
    return options


def _as_list(value: Any, what: str) -> list[Any]:
    value = _parsed(value, f"The {what}")
    if type(value) not in (list, dict):
        raise _bad(f"The {what} is a {type_name(value)} value, not a list.")
    return value if type(value) is list else [value]


def _as_object(value: Any, what: str) -> dict[str, Any]:
    if type(value := _parsed(value, what)) is not dict:
        raise _bad(f"{what} must be an object, not a {type_name(value)} value.")
    return value


def _parsed(value: Any, what: str) -> Any:
    """Tables hold nested values as JSON strings."""
    if type(value) is not str:
        return value
    try:
        parsed = json.loads(value)
    except ValueError:
        raise _bad(f"{what} is a string that is not JSON: {quoted(value, 40)}.") from None
    if "\\u" in value:  # It may have spelt a lone surrogate.
        checked_text(json.dumps(parsed, ensure_ascii=False))
    return parsed


def _bad(cause: str, remedy: str | None = None) -> BadRecord:
    return BadRecord("bad-conversation", cause, remedy=remedy)
