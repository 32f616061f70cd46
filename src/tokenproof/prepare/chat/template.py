"""A model's chat template, applied to a conversation as transformers and servers apply it."""

from collections import defaultdict
from contextlib import suppress
from functools import cached_property
from typing import Any

from tokenproof.base.hints import Hint
from tokenproof.inputs.batch import BadRecord
from tokenproof.prepare.chat.conversation import (
    Conversation,
    Json,
    Message,
    Request,
    bad_conversation,
)
from tokenproof.prepare.chat.settings import OWN_VARIABLES, ChatSettings
from tokenproof.tokenizer.sandbox import Refused, Template

_PROBE, _SECOND_PROBE = "Is there a ferry?", "And a bus?"
_WORDS_OF_REASONING = ("think", "reason")
# Separates a message's text parts until it is rendered, so that content is always one string.
# Python counts these characters as white space.
_PART_BREAK = "\x1c\x1f\x1d\x1e"


class ChatTemplate:
    def __init__(self, settings: ChatSettings) -> None:
        self._default = Template(settings.template, settings.date)
        self._for_tools = Template(settings.tool_template or settings.template, settings.date)
        self._variables = {
            "documents": None,
            **settings.template_tokens,
            **settings.template_option,
        }

    def request(self, conversation: Conversation) -> Request:
        """Raises BadRecord."""
        given, options = conversation.messages, conversation.options
        messages = list(map(self._as_served, given))
        if "documents" in options and "documents" not in self.names:
            cause = "The template does not read the record's documents."
            remedy = Hint("put them in a message, or pass {--ignore-field documents}")
            raise BadRecord("content-dropped", cause, remedy=remedy)
        replies = [number for number, message in enumerate(given) if message.is_trained]
        prefills = {number: given[number].prefill for number in replies if given[number].prefill}
        return Request(messages, conversation.tools or None, options, replies, prefills)

    def render(self, request: Request, messages: list[Json], prompt: bool) -> str:
        """With `prompt`, the text ends with the generation prompt, where the reply begins."""
        if self._roles_with_parts:
            messages = list(map(self._with_own_parts, messages))
        try:
            return self._rendered(messages, prompt, request.tools, request.options)
        except Refused as refusal:
            raise BadRecord(
                "template-refused",
                f"The template refuses this conversation ({refusal}).",
                remedy=Hint("mend the record, or choose another template with {--template}"),
            ) from None

    def attempt(self, request: Request, messages: list[Json], prompt: bool) -> str | None:
        """None if the template refuses."""
        try:
            return self.render(request, messages, prompt)
        except BadRecord:
            return None

    def variables(self) -> list[str]:
        """The variables that the template reads, and that a request may set."""
        names = (self._default.undeclared | self._for_tools.undeclared) - set(OWN_VARIABLES)
        return sorted(name for name in names if not name.endswith("_token"))

    def options_to_try(self) -> list[tuple[str, Any]]:
        """Values to try for the template's reasoning switches, such as `enable_thinking`."""
        names = [
            name
            for name in sorted(self._default.names - set(OWN_VARIABLES))
            if any(word in name for word in _WORDS_OF_REASONING)
        ]
        words = [text for text in self._default.texts if text.isidentifier() and text.islower()]
        return [(name, value) for value in (False, True, *words[:40]) for name in names[:12]]

    @cached_property
    def may_count_messages(self) -> bool:
        """Whether the template may render a message differently depending on its index."""
        return self._default.counts_far or self._for_tools.counts_far

    @cached_property
    def keys_read(self) -> dict[str, set[str]]:
        """For each role, the message keys that the template reads when it renders the probes."""
        read: dict[str, set[str]] = defaultdict(set)
        for probe in _probes(_PROBE):
            watched = [_Watched(each, read[each["role"]]) for each in self._as_wanted(probe)]
            with suppress(Refused):
                self._rendered(list(watched), False, None, {})
        return dict(read)

    def _as_served(self, message: Message) -> Json:
        if message.role == "developer" and not self._knows_developer:
            message.role = "system"
        if len(message.texts) > 1 and message.role in self._roles_with_parts:
            served = message.as_json(_PART_BREAK)
        else:
            served = message.as_json()
        if self._roles_with_parts and any(_PART_BREAK in text for text in message.texts):
            raise bad_conversation(f"A message may not hold {_PART_BREAK!r}, which is reserved.")
        if message.thoughts and "reasoning" in self.keys_read["assistant"]:
            served["reasoning"] = served["thinking"]
        return served

    def _with_own_parts(self, message: Json) -> Json:
        if not isinstance(message["content"], str):
            return message
        is_parted = self._wants_parts or _PART_BREAK in message["content"]
        return _with_parts(message) if is_parted else message

    def _as_wanted(self, messages: list[Json]) -> list[Json]:
        return list(map(_with_parts, messages)) if self._wants_parts else messages

    @cached_property
    def names(self) -> set[str]:
        """The variables and functions that the template reads."""
        return self._default.names | self._for_tools.names

    @cached_property
    def _knows_developer(self) -> bool:
        return "developer" in self._default.texts

    @cached_property
    def _wants_parts(self) -> bool:
        """Whether content must be a list of parts, as in the templates of some vision models."""
        message = {"role": "user", "content": _PROBE}
        if _PROBE in self._probed([message]):
            return False
        return _PROBE in self._probed([_with_parts(message)])

    @cached_property
    def _roles_with_parts(self) -> set[str]:
        """The roles whose text parts the template joins by itself."""
        roles = set()
        for *earlier, last in _probes("Hello."):
            parted = _with_parts(last | {"content": _PROBE + _PART_BREAK + _SECOND_PROBE})
            needs_user = not earlier and last["role"] != "user"
            after = [{"role": "user", "content": "Hello."}] if needs_user else []
            text = self._probed([*self._as_wanted(earlier), parted, *self._as_wanted(after)])
            # A template that prints the list as it is does not take parts.
            if _PROBE in text and _SECOND_PROBE in text and "type" not in _between_probes(text):
                roles.add(last["role"])
        return roles | {"user"} if self._wants_parts else roles

    def _probed(self, messages: list[Json]) -> str:
        try:
            return self._rendered(messages, False, None, {})
        except Refused:
            return ""

    def _rendered(self, messages: list[Json], prompt: bool, tools: Any, options: Json) -> str:
        own = {"messages": messages, "tools": tools, "add_generation_prompt": prompt}
        template = self._for_tools if tools else self._default
        return template.render({**self._variables, **options, **own})


class _Watched(dict[str, Any]):
    """A message that records in `read` every key that the template looks up."""

    def __init__(self, message: Json, read: set[str]) -> None:
        super().__init__(message)
        self._read = read

    def __missing__(self, key: str) -> Any:
        self._read.add(key)
        raise KeyError(key)

    def __contains__(self, key: object) -> bool:
        self._read.add(str(key))
        return super().__contains__(key)

    def get(self, key: str, default: Any = None, /) -> Any:
        self._read.add(key)
        return super().get(key, default)


def _probes(text: str) -> list[list[Json]]:
    """Short conversations, one ending in each role."""
    user, reply = {"role": "user", "content": text}, {"role": "assistant", "content": text}
    function = {"name": "timetable", "arguments": {"port": "Oslo"}}
    call = reply | {"tool_calls": [{"id": "call00001", "type": "function", "function": function}]}
    return [
        [{"role": "system", "content": text}],
        [{"role": "developer", "content": text}],
        [user],
        [user, reply],
        [user, call, {"role": "tool", "content": text}],
    ]


def _between_probes(text: str) -> str:
    return text.partition(_PROBE)[2].partition(_SECOND_PROBE)[0]


def _with_parts(message: Json) -> Json:
    texts = message["content"].split(_PART_BREAK)
    return message | {"content": [{"type": "text", "text": text} for text in texts]}
