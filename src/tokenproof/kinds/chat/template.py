"""A model's chat template, applied to messages as transformers' `apply_chat_template` does."""

from functools import cached_property
from typing import Any

from tokenproof.core.hints import Hint
from tokenproof.kinds.chat.conversation import Conversation, Message
from tokenproof.kinds.chat.settings import OWN_VARIABLES, ChatSettings
from tokenproof.records.batch import BadRecord
from tokenproof.tokenizer.sandbox import Refused, Template

_PROBE = "Is there a ferry?"
_WORDS_OF_REASONING = ("think", "reason")


class ChatTemplate:
    def __init__(self, settings: ChatSettings) -> None:
        self._default = Template(settings.template, settings.date)
        self._for_tools = Template(settings.tool_template or settings.template, settings.date)
        self._variables = {
            "documents": None,
            **settings.template_tokens,
            **settings.template_option,
        }

    def render(self, conversation: Conversation, messages: list[Message], prompt: bool) -> str:
        """With `prompt`, the text ends where the model is to go on."""
        if self._wants_parts:
            messages = list(map(_with_parts, messages))
        try:
            return self._rendered(messages, prompt, conversation.tools, conversation.options)
        except Refused as refusal:
            raise BadRecord(
                "template-refused",
                f"The template refuses this conversation ({refusal}).",
                remedy=Hint("mend the record, or choose another template with {--template}"),
            ) from None

    def options_to_try(self) -> list[tuple[str, Any]]:
        """The switches for reasoning that the template reads, each with the values it may know."""
        names = [
            name
            for name in sorted(self._default.names - set(OWN_VARIABLES))
            if any(word in name for word in _WORDS_OF_REASONING)
        ]
        words = [text for text in self._default.texts if text.isidentifier() and text.islower()]
        return [(name, value) for value in (False, True, *words[:40]) for name in names[:12]]

    @cached_property
    def _wants_parts(self) -> bool:
        """Some templates of models that see images take content only as a list of parts."""
        message = {"role": "user", "content": _PROBE}
        return not self._shows_probe(message) and self._shows_probe(_with_parts(message))

    def _shows_probe(self, message: Message) -> bool:
        try:
            return _PROBE in self._rendered([message], True, None, {})
        except Refused:
            return False

    def _rendered(
        self, messages: list[Message], prompt: bool, tools: Any, options: dict[str, Any]
    ) -> str:
        own = {"messages": messages, "tools": tools, "add_generation_prompt": prompt}
        template = self._for_tools if tools else self._default
        return template.render({**self._variables, **options, **own})


def _with_parts(message: Message) -> Message:
    return message | {"content": [{"type": "text", "text": message["content"]}]}
