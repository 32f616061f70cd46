"""A record as a conversation. It is either a list of turns, or flat: a prompt and a reply."""

import re
import shlex
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import msgspec

from tokenproof.base.hints import Hint, Option
from tokenproof.base.wording import listing
from tokenproof.inputs.batch import BadRecord, type_name
from tokenproof.inputs.fields import first_path, match_name, parsed_record
from tokenproof.prepare.chat.conversation import (
    MOST_MESSAGES,
    Conversation,
    Json,
    Message,
    bad_conversation,
    too_large,
)
from tokenproof.prepare.chat.settings import (
    LIST_FIELDS,
    OWN_VARIABLES,
    PASSAGE_FIELDS,
    PROMPT_FIELDS,
    REASONING_FIELDS,
    REPLY_FIELDS,
    SYSTEM_FIELDS,
    ChatSettings,
)
from tokenproof.prepare.chat.shapes.fields import FieldAccount, Fields, ignoring
from tokenproof.prepare.chat.shapes.messages import MessageReader, role_of
from tokenproof.prepare.chat.shapes.parts import Draft
from tokenproof.prepare.chat.shapes.tools import read_tools
from tokenproof.prepare.chat.shapes.values import (
    DECODER,
    as_list,
    as_object,
    is_sentence,
    parsed,
    without_nulls,
)

_NAME_FIELDS = Hint("choose its fields with {--prompt-field} and {--reply-field}")
_KNOWN = {name.casefold(): name for name in ChatSettings().record_fields}
_CALL_KEYS = ("tool_calls", "function_call", "functionCall", "input")
# LLaVA and ms-swift mark the place of a picture with such a tag.
_MEDIA_TAG = re.compile(
    r"(?m)^[^\S\n]*<(image|audio|video)>|<(image|audio|video)>\s*$|<img>[^<>]+</img>"
)
# Every such tag holds this, which is ten times as quick to look for.
_MEDIA_WORD = re.compile("<(?:image|audio|video|img)>")
# Some datasets put the system prompt or the tools in chat_template_kwargs, under these names.
_SYSTEM_VARIABLES = (*SYSTEM_FIELDS, "custom_instructions")
_TOOL_VARIABLES = ("tools", "xml_tools", "python_tools")
_LIST_AS_TEXT = re.compile(r"""\[\s*\{\s*["']""")


@dataclass(frozen=True)
class ConversationReader:
    """`stops` are the special tokens that end a reply. For `keys_read`, see `FieldAccount`.

    `variables` are those that the template reads, if it is known.
    """

    settings: ChatSettings
    stops: tuple[str, ...] = ()
    keys_read: Mapping[str, Collection[str]] = field(default_factory=dict)
    variables: Collection[str] | None = None

    def __call__(self, source: str) -> Conversation:
        """`source` is the record as JSON. Raises BadRecord."""
        account = FieldAccount(self._ignored, self.keys_read)
        record = _Record(_object_of(source), self.settings, account)
        options = record.options(self.variables)
        tools = record.tools()
        messages = record.messages(tools)
        for message in messages:
            if message.role == "assistant" and message.texts:
                message.texts[-1] = self._without_stop(message.texts[-1])
        account.close_record(record.fields, messages, record.prompt_names)
        _require_no_gap(messages, tools, account)
        _require_replies(messages)
        return Conversation(messages, tools, options, account.left_out)

    @cached_property
    def _ignored(self) -> set[str]:
        return {name.strip().casefold() for name in self.settings.ignore_field or ()}

    def _without_stop(self, text: str) -> str:
        """Strip stop tokens that the data spells out after a reply. The template adds its own."""
        while (bare := text.rstrip()).endswith(self.stops):
            text = bare.removesuffix(max(filter(bare.endswith, self.stops), key=len))
        return text


class _Record:
    def __init__(self, given: Json, settings: ChatSettings, account: FieldAccount) -> None:
        self._given, self._settings, self._account = given, settings, account
        self._reader = MessageReader(account)
        self.fields = account.open(given, "The record")
        # The fields that gave the prompt. It stays None if a list of messages gives everything.
        self.prompt_names: list[str] | None = None
        for name in [name for name in self.fields if name not in _KNOWN]:
            usual = _KNOWN.get(name.strip().casefold())
            if usual and usual not in self.fields:
                self.fields[usual] = self.fields.pop(name)

    def messages(self, tools: list[Json]) -> list[Message]:
        settings = self._settings
        if not settings.reply_field:
            self._require_no_preference()
        reply = self._named(settings.reply_field) if settings.reply_field else None
        if "chosen" in (settings.reply_field or ""):
            self._leave_out(str(settings.reply_field).replace("chosen", "rejected"))
        system = self._system()
        if (listed := self._list_of_turns()) is None:
            messages = self._flat(reply, tools)
        else:
            messages = self._listed(listed, reply, tools)
        self._add_reasoning(messages[-1])
        for condition in settings.conditions:  # A field that --where tests is accounted for.
            self._leave_out(condition.field.partition(".")[0])
        if system and messages[0].role not in ("system", "developer"):
            messages.insert(0, system)
        elif system and _text_of(system).strip() != _text_of(messages[0]).strip():
            cause = "The record has a system field and a system message, and they differ."
            remedy = Hint("pass {--ignore-field system} with that field's name to keep the message")
            raise bad_conversation(cause, remedy)
        if len(messages) > MOST_MESSAGES:
            raise too_large(f"{MOST_MESSAGES:,} messages")
        return messages

    def tools(self) -> list[Json]:
        given = self.fields.take("tools", "functions")
        if not given and type(config := self.fields.get("toolConfig")) is dict:
            given = config.pop("tools", None)
        return read_tools(given) if given else []

    def options(self, variables: Collection[str] | None) -> Json:
        """The template's variables. Call it first: it may add tools or a system field."""
        options = Fields()
        if given := self.fields.take("chat_template_kwargs"):
            options.update(as_object(given, "chat_template_kwargs"))
        for name, value in list(options.items()):
            is_read = name not in OWN_VARIABLES and (variables is None or name in variables)
            if is_read and name.casefold() not in self._account.ignored:
                continue
            del options[name]
            field = None
            if name in _TOOL_VARIABLES:
                field = "tools"
            elif name in _SYSTEM_VARIABLES:
                field = "system"
            if name.casefold() in self._account.ignored or not value or value is True:
                self._account.left_out.add(name)
            elif field and self.fields.setdefault(field, value) == value:
                continue
            else:
                reason = "of chat_template_kwargs is not read by the template"
                self._account.object(name, value, reason)
        if given := self.fields.take("documents"):
            documents = as_list(given, "The field 'documents'")
            options["documents"] = [{"text": d} if type(d) is str else d for d in documents]
        return dict(options)

    def _list_of_turns(self) -> list[Any] | None:
        name = next((name for name in LIST_FIELDS if name in self.fields), None)
        if name is None or self._settings.prompt_fields:
            return None
        turns = as_list(self.fields[name], "The list of messages")
        has_prompt = any(prompt in self.fields for prompt in PROMPT_FIELDS)
        is_answered = bool(turns) and role_of(turns[-1]) == "assistant"
        if self._settings.reply_field and has_prompt and is_answered:
            return None  # The list has another reply to that prompt.
        del self.fields[name]
        return turns or None

    def _listed(self, turns: list[Any], reply: Any, tools: list[Json]) -> list[Message]:
        messages = self._reader.read(turns)
        is_answered = messages[-1].role == "assistant"
        if reply is None and not is_answered:
            reply = self._reply(tools)
        if reply is None:
            return messages
        if not is_answered:
            self.prompt_names = []
        replies = self._reader.read(_as_turns(_unquoted(_as_calls(reply, tools)), "assistant"))
        if replies[0].role in ("system", "user"):  # It repeats the prompt.
            return replies
        if is_answered and replies != messages[-1:]:
            cause = "The messages end with a reply, and the reply field holds another."
            raise bad_conversation(cause, Hint("leave out {--reply-field}"))
        return messages if is_answered else messages + replies

    def _reply(self, tools: list[Json]) -> Any:
        if (reply := self.fields.take(*REPLY_FIELDS)) is not None:
            return reply
        for name, value in list(self.fields.items()):
            if _as_calls(value, tools) is not value:
                return self.fields.pop(name)
        return None

    def _add_reasoning(self, reply: Message) -> None:
        if name := self._settings.reasoning_field:
            given = self._named(name, is_needed=False)
        elif self.prompt_names is not None:
            # A single word such as "on" in a reasoning field is a setting, not reasoning.
            texts = (name for name in REASONING_FIELDS if type(self.fields.get(name)) is str)
            given = self.fields.take(*(name for name in texts if is_sentence(self.fields[name])))
        else:
            return
        if given is None:
            return
        thoughts = self._texts(given, "the reasoning field")
        if reply.role != "assistant" or reply.prefill or reply.thoughts not in ([], thoughts):
            raise bad_conversation("The reasoning field belongs to no reply that lacks reasoning.")
        reply.thoughts = thoughts

    def _leave_out(self, name: str) -> None:
        if (own := match_name(self.fields, name)) is not None:
            del self.fields[own]
            self._account.left_out.add(own)

    def _flat(self, reply: Any, tools: list[Json]) -> list[Message]:
        reply = self._reply(tools) if reply is None else reply
        prompt, reply = _lists_in_cells(self._prompt(), _as_calls(reply, tools))
        if reply is None:
            raise self._lacks("known shape" if prompt is None else "reply, or an empty one")
        turns = _as_turns(reply, "assistant")
        if role_of(turns[0]) in ("system", "user"):  # It repeats the prompt.
            if prompt is not None:
                self.fields["prompt"] = prompt
            return self._reader.read(turns)
        if prompt is None:
            raise self._lacks("prompt, or an empty one")
        history = self._reader.read(self._history())
        context = self._reader.read(_as_turns(prompt, "user"))
        for message in context:
            message.is_trained = bool(message.is_trained)
        replies = self._reader.read(turns)
        if context[-1].role == replies[0].role == "assistant" and not context[-1].calls:
            _continue_prefill(context.pop(), replies[0])
        return history + context + replies

    def _prompt(self) -> Any:
        """A text, with its passage if it has one, or a list of turns."""
        if names := self._settings.prompt_fields:
            values = [self._named(name, is_needed=len(names) == 1) for name in names]
            prompt = values[0] if len(names) == 1 else self._joined(values, "\n\n")
        else:
            names = [name for name in (*PROMPT_FIELDS, "input") if name in self.fields][:1]
            prompt = self.fields.take(*names)
        self.prompt_names, is_alpaca = names, names == ["instruction"]
        if type(_unquoted(prompt)) in (list, dict):
            return prompt
        texts = [self._joined([prompt], "")]
        for name in PASSAGE_FIELDS:
            passage = self._joined([self.fields.take(name)], "")
            # Alpaca's input is always joined, as the tools that define that shape do.
            if (is_alpaca and name == "input") or not _is_copy(passage, texts):
                texts.append(passage)
        return "\n".join(filter(None, texts)) or None

    def _history(self) -> list[Any]:
        turns = []
        for entry in as_list(self.fields.take("history") or [], "The history"):
            if type(entry) is dict:
                turns.append(entry)
            elif type(entry) is list and len(entry) == 2:
                turns.append({"human": entry[0], "assistant": entry[1]})
            else:
                raise bad_conversation("Each entry of the history must be a prompt and its reply.")
        return turns

    def _system(self) -> Message | None:
        name = self._settings.system_field
        given = self._named(name, is_needed=False) if name else self.fields.take(*SYSTEM_FIELDS)
        if given is None:
            return None
        if type(given) is dict and given.keys() & {"parts", "content"}:
            # Gemini's is a message, with any role or none.
            return self._reader.read([given | {"role": "system"}])[0]
        return Message("system", self._texts(given, "the system field"))

    def _joined(self, values: list[Any], separator: str) -> str:
        texts = ("\n".join(self._texts(value, "the prompt")) for value in values)
        return separator.join(filter(None, texts))

    def _texts(self, value: Any, where: str) -> list[str]:
        if type(value) is str:
            return [value]
        draft = Draft(Message("user"), self._account, where)
        draft.add_content(value, draft.message.texts)
        return draft.message.texts

    def _named(self, name: str, is_needed: bool = True) -> Any:
        """Remove and return the field that a flag names. A nested field's siblings are kept."""
        try:
            key, *inner = first_path(self._given, [name])
        except BadRecord as bad:
            if not is_needed:
                return None
            raise bad_conversation(bad.cause, _NAME_FIELDS) from None
        key = key if key in self.fields else _KNOWN.get(key.strip().casefold(), key)
        for step in inner:
            nested = {f"{key}.{own}": each for own, each in (self.fields.take(key) or {}).items()}
            self.fields |= self._account.open(nested, "The record")
            key = f"{key}.{step}"
        if is_needed and key not in self.fields:
            raise bad_conversation(f"The field {name!r} is null or empty.")
        return self.fields.take(key)

    def _require_no_preference(self) -> None:
        for name, value in self.fields.items():
            if "chosen" in name and name.replace("chosen", "rejected") in self.fields:
                # A pair of scores or of models' names is no pair of replies.
                is_text = type(value) is str and (name == "chosen" or " " in value)
                if not (is_text or type(value) in (list, dict)):
                    continue
                cause = "This is a preference pair, with a chosen and a rejected reply."
                option = Option("--reply-field", shlex.quote(name))
                raise bad_conversation(cause, Hint("pass {} to train on that one", option))

    def _lacks(self, what: str) -> BadRecord:
        cause = f"The record has no {what}. Fields found: {listing(self._given, 20)}."
        return bad_conversation(cause, _NAME_FIELDS)


def _object_of(source: str) -> Json:
    try:
        record = msgspec.json.decode(source)
    except ValueError:  # `json` is slower, but reads NaN and names the place of a fault.
        record = parsed_record(source, DECODER)
    if type(record) is list:
        record = {"messages": record}
    if type(record) is not dict:
        cause = f"The record is a {type_name(record)} value, not an object with fields."
        raise bad_conversation(cause)
    return without_nulls(record) if "null" in source and _is_padded(record) else record


def _is_padded(record: Json) -> bool:
    """Whether the record came from a table, which fills each row's missing keys with nulls.

    The sign is a null where none makes sense: as a user's tool calls, or a parameter's schema.
    """
    for key, value in record.items():
        if type(value) is not list:
            continue
        for entry in value:
            if type(entry) is not dict:
                break
            if key in ("tools", "functions"):
                if _has_null_parameter(entry):
                    return True
            elif role_of(entry) == "user" and _has_null_call(entry):
                return True
    return False


def _has_null_call(value: Any) -> bool:
    if type(value) is list:
        return any(map(_has_null_call, value))
    if type(value) is not dict:
        return False
    if any(value.get(key, "") is None for key in _CALL_KEYS):
        return True
    return any(_has_null_call(value.get(key)) for key in ("content", "parts"))


def _has_null_parameter(value: Any) -> bool:
    if type(value) is not dict:
        return False
    if type(parameters := value.get("properties")) is dict and None in parameters.values():
        return True
    return any(map(_has_null_parameter, value.values()))


def _as_calls(value: Any, tools: list[Json]) -> Any:
    """If a reply is only calls of these tools, wrap it as a message. Otherwise return it as is."""
    if not tools or (type(value) is str and not value.lstrip().startswith(("[", "{"))):
        return value
    names = [tool["function"]["name"] for tool in tools]
    with suppress(BadRecord):
        calls = as_list(value, "")
        functions = (call.get("function", call) if type(call) is dict else None for call in calls)
        if calls and all(type(each) is dict and each.get("name") in names for each in functions):
            return [{"role": "assistant", "tool_calls": calls}]
    return value


def _require_no_gap(messages: list[Message], tools: list[Json], account: FieldAccount) -> None:
    """Raise if the conversation refers to an image or a tool that it does not contain."""
    asked = [_text_of(message) for message in messages if message.role not in ("assistant", "tool")]
    if "image" not in account.ignored:
        for text in asked:
            if "<" in text and _MEDIA_WORD.search(text) and (tag := _MEDIA_TAG.search(text)):
                cause = f"A message has the tag {tag[0].strip()!r}, but only text can be prepared."
                raise bad_conversation(cause, ignoring(["image"], "if such tags are text"))
    if tools or "tools" in account.ignored:
        return
    for call in (call for message in messages for call in message.calls):
        name = call["function"]["name"]
        if not any(name in text for text in asked):
            cause = f"A reply calls {name!r}, but the record has no field tools to show it."
            remedy = ignoring(["tools"], "to train calls of tools that the model is not shown")
            raise BadRecord("field-unknown", cause, remedy=Hint("add that field, or {}", remedy))


def _as_turns(value: Any, role: str) -> list[Any]:
    entries = value if type(value) is list else [value]
    are_turns = type(entries[0]) is dict and entries[0].keys() & {"role", "from"}
    return entries if are_turns else [{"role": role, "content": value}]


def _unquoted(value: Any) -> Any:
    """Parse a list of turns stored as text, as in a CSV cell. Other values are unchanged."""
    if type(value) is str and _LIST_AS_TEXT.match(value):
        with suppress(BadRecord):
            turns = parsed(value, "")
            return turns if all(map(role_of, turns)) else value
    return value


def _lists_in_cells(prompt: Any, reply: Any) -> tuple[Any, Any]:
    """Parse lists of turns stored as text, unless the other field shows that it is just text."""
    asked, replied = _unquoted(prompt), _unquoted(reply)
    if type(asked) is list:
        is_whole = role_of(asked[-1]) == "assistant" and type(replied) is not list
        return (prompt, reply) if is_whole else (asked, replied)
    repeats_prompt = replied is not reply and any(prompt in turn.values() for turn in replied)
    return prompt, replied if repeats_prompt or prompt is None else reply


def _is_copy(passage: str, texts: list[str]) -> bool:
    """Whether the prompt already has the passage. A short passage must equal a whole text."""
    if is_sentence(passage):
        return any(passage.strip() in text for text in texts)
    return passage in texts


def _continue_prefill(start: Message, reply: Message) -> None:
    if start.thoughts or reply.thoughts:
        cause = "The prompt ends with the start of a reply, and one of the two has reasoning."
        raise bad_conversation(cause, "move that start into the reply")
    reply.prefill = _text_of(start)
    reply.texts = [reply.prefill + _text_of(reply)]


def _text_of(message: Message) -> str:
    return "\n".join(message.texts)


def _require_replies(messages: list[Message]) -> None:
    """Raise unless there is a valid reply to train. Also sets each message's `is_trained`."""
    for number, message in enumerate(messages):
        message.is_trained = message.role == "assistant" and message.is_trained is not False
        if not message.is_trained:
            continue
        if number == 0:
            cause = "The conversation begins with a reply, which no prompt could lead to."
            raise bad_conversation(cause, 'give that message "weight": 0')
        if not (message.calls or _text_of(message).removeprefix(message.prefill).strip()):
            cause = f"Message {number} is an empty reply, which teaches the model to say nothing."
            raise bad_conversation(cause)
    if not any(message.is_trained for message in messages):
        raise bad_conversation("The conversation has no reply to train on.")
