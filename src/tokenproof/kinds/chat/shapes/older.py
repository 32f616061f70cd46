"""Records as release 0.3 read them, so that `verify` can recompute the folders that it wrote."""

import json
from typing import Any

from tokenproof.kinds.chat.conversation import (
    MOST_MESSAGES,
    Conversation,
    Json,
    Message,
    bad_conversation,
)
from tokenproof.kinds.chat.settings import OWN_VARIABLES, ChatSettings
from tokenproof.records.batch import checked_text
from tokenproof.records.fields import field_value

_ROLES = {role: role for role in ("system", "developer", "user", "assistant", "tool")}
_ROLES |= {"human": "user", "gpt": "assistant", "function_call": "assistant"}
_ROLES |= dict.fromkeys(["observation", "function", "ipython"], "tool")
_LISTS = ("messages", "conversations", "conversation")
_MEDIA = ("image", "images", "audio", "audios", "video", "videos")


def conversation_of_0_3(source: str, settings: ChatSettings) -> Conversation:
    """A record that it refused is refused again. The cause does not matter here."""
    try:
        return _conversation(json.loads(source), settings)
    except (ValueError, LookupError, TypeError, AttributeError):
        raise bad_conversation("Release 0.3 did not read this record.") from None


def _conversation(record: Any, settings: ChatSettings) -> Conversation:
    record = {"messages": record} if type(record) is list else record
    fields = {name.strip().casefold(): value for name, value in record.items()} | record
    fields = {name: value for name, value in fields.items() if value is not None}
    _require(not any(map(fields.get, _MEDIA)))
    _require(settings.reply_field or not {"chosen", "rejected"} <= fields.keys())
    messages = list(map(_message, _entries(record, fields, settings)))
    _require(len(messages) <= MOST_MESSAGES and not messages[0].is_trained)
    _require(any(message.is_trained for message in messages))
    tools = _list(fields.get("tools") or fields.get("functions") or [])
    options = _object(fields.get("chat_template_kwargs") or {})
    _require(options.keys().isdisjoint(OWN_VARIABLES))
    return Conversation(messages, list(map(_function, tools)), options, set())


def _entries(record: Json, fields: Json, settings: ChatSettings) -> list[Any]:
    reply, prompt = _first(fields, "output", "completion"), _first(fields, "instruction", "prompt")
    listed = None if settings.reply_field and prompt else _first(fields, *_LISTS)
    if settings.reply_field:
        _require((reply := field_value(record, settings.reply_field)) is not None)
    for name in settings.prompt_fields:
        prompt, listed = field_value(record, name), None
        _require(prompt is not None)
    entries = _flat(prompt, fields, settings) if listed is None else _list(listed)
    replies = _as_entries(reply, "assistant")
    if replies and _role(replies[0]) in ("system", "user"):
        entries = replies
    elif settings.reply_field or not entries or _role(entries[-1]) != "assistant":
        entries = [*entries, *replies]
    _require(entries[1:] or fields.keys() & _LISTS)
    system = fields.get("system")
    if not system or (_role(entries[0]) == "system" and system in entries[0].values()):
        return entries
    return [{"role": "system", "content": system}, *entries]


def _flat(prompt: Any, fields: Json, settings: ChatSettings) -> list[Any]:
    is_instruction = isinstance(prompt, str) and prompt is fields.get("instruction")
    if is_instruction and fields.get("input") and settings.reply_field != "input":
        prompt = "\n".join(filter(None, [prompt, _text(fields["input"])]))
    entries = []
    for pair in _list(fields.get("history") or []):
        _require(type(pair) is list and len(pair) == 2)
        entries += [{"role": "user", "content": pair[0]}, {"role": "assistant", "content": pair[1]}]
    return entries + _as_entries(prompt, "user")


def _message(given: Any) -> Message:
    entry = _object(given)
    role = _role(entry)
    rest = {key: value for key, value in entry.items() if value not in (None, "", [])}
    content = rest.pop("content", rest.pop("value", None) if "from" in rest else None)
    calls = rest.pop("tool_calls", None) or rest.pop("function_call", None)
    if "function_call" in (rest.pop("from", None), rest.get("role")):
        calls, content = content, None
    _require(role)
    _require(content is not None or role == "assistant" or "" in entry.values() or len(rest) < 2)
    rest.pop("role", None)
    weight = rest.pop("weight", 1)
    message = Message(role, [_text(content)], other=rest)
    for call in map(_function, _list(calls or [])):
        call["function"]["arguments"] = _object(call["function"].get("arguments") or {})
        message.calls.append(call)
    if (thought := _first(rest, "reasoning_content", "thinking", "reasoning")) is not None:
        message.thoughts.append(_text(thought))
    message.is_trained = role == "assistant" and weight == 1
    _require(weight in (0, 1))
    _require(not message.is_trained or message.texts[0].strip() or message.calls)
    return message


def _text(value: Any) -> str:
    if value is None or type(value) in (str, int, float):
        return "" if value is None else str(value)
    _require(type(value) is list)
    parts = [part if type(part) is dict else {"text": part} for part in value]
    _require(all(p.get("type", "text") in ("text", "input_text", "output_text") for p in parts))
    return "".join(part["text"] for part in parts)


def _function(given: Any) -> Json:
    entry = {key: value for key, value in _object(given).items() if value is not None}
    if "function" not in entry:
        own = {"id": entry.pop("id")} if "id" in entry else {}
        entry.pop("type", None)
        entry = {**own, "type": "function", "function": entry}
    entry["function"] = _object(entry["function"])
    _require(type(entry["function"]["name"]) is str and entry["function"]["name"])
    return entry


def _role(entry: Any) -> str:
    given = entry.get("role") or entry.get("from") if type(entry) is dict else None
    return _ROLES.get(given.lower(), "") if type(given) is str else ""


def _first(fields: Json, *names: str) -> Any:
    return next((fields[name] for name in names if name in fields), None)


def _as_entries(value: Any, role: str) -> list[Any]:
    if value is None or type(value) is list:
        return value or []
    return [value] if type(value) is dict else [{"role": role, "content": value}]


def _list(value: Any) -> list[Any]:
    value = _parsed(value)
    return value if type(value) is list else [_object(value)]


def _object(value: Any) -> Json:
    found: Json = _parsed(value)
    _require(type(found) is dict)
    return found


def _parsed(value: Any) -> Any:
    if type(value) is str:
        value = json.loads(value)
        checked_text(json.dumps(value, ensure_ascii=False))
    return value


def _require(condition: object) -> None:
    if not condition:
        raise ValueError
