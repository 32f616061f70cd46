"""The settings of `prepare chat`."""

import json
from collections.abc import Iterable, Mapping
from datetime import datetime
from typing import Any

import msgspec

from tokenproof.base.arguments import (
    bad_argument,
    require_choice,
    require_integer,
    require_text,
    require_text_settings,
)
from tokenproof.base.hints import Hint
from tokenproof.inputs.options import ReadOptions, names_in

RECIPE = "chat"
LIST_FIELDS = ("messages", "conversations", "conversation", "contents")
PROMPT_FIELDS = ("instruction", "prompt", "query", "question", "problem")
# Fields with a passage that the prompt refers to.
PASSAGE_FIELDS = ("input", "context")
# `answer` comes last, since it is often a short label beside a worked solution.
REPLY_FIELDS = ("output", "completion", "response", "solution", "answer")
REASONING_FIELDS = ("reasoning", "reasoning_content", "thinking")
SYSTEM_FIELDS = (
    "system",
    "system_prompt",
    "system_message",
    "systemInstruction",
    "system_instruction",
)
_OTHER_FIELDS = ("history", "tools", "functions", "toolConfig", "documents", "chat_template_kwargs")
_KNOWN_FIELDS: tuple[str, ...] = (*LIST_FIELDS, *PROMPT_FIELDS, *REPLY_FIELDS, "chosen", "rejected")
_KNOWN_FIELDS += (*PASSAGE_FIELDS, *SYSTEM_FIELDS, *REASONING_FIELDS, *_OTHER_FIELDS)
# Template variables that each rendering sets itself, so that no option may set them.
OWN_VARIABLES = ("messages", "tools", "add_generation_prompt")
_WORDS = {"True": True, "False": False, "None": None}


class ChatSettings(ReadOptions, frozen=True, kw_only=True):
    """These settings and the tokenizer fully determine the output."""

    layout: str = "bin"
    val: float | None = None
    turns: str = "all"
    max_length: int | None = None
    too_long: str = "fail"
    pack: bool = False
    # A list only if there are several.
    prompt_field: str | list[str] | None = None
    reply_field: str | None = None
    system_field: str | None = None
    reasoning_field: str | msgspec.UnsetType = msgspec.UNSET
    ignore_field: list[str] | None = None
    special_tokens: str = "text"
    # The ids that end a reply.
    eot: list[int] = msgspec.field(default_factory=list)
    # It includes `date` if the template reads today's date.
    template_option: dict[str, Any] = msgspec.field(default_factory=dict)
    # Named tokens that the template can read, such as `bos_token`.
    template_tokens: dict[str, str] = msgspec.field(default_factory=dict)
    template: str = ""
    # Some models have a second template for conversations with tools.
    tool_template: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        require_text_settings(self.special_tokens, self.val)
        require_choice("--layout", self.layout, ("bin", "parquet"))
        require_choice("--turns", self.turns, ("all", "last", "rendered"))
        require_choice("--too-long", self.too_long, ("fail", "skip", "truncate"))
        if self.max_length is not None:
            require_integer("--max-length", self.max_length, 2)
        elif self.pack:
            raise bad_argument(
                Hint("{--pack} needs the length of a row."), Hint("Pass {--max-length}.")
            )
        for name in self.prompt_fields:
            require_text("--prompt-field", name)
        for name in self.ignore_field or ():
            require_text("--ignore-field", name)
        require_text("--system-field", self.system_field)
        require_text("--reply-field", self.reply_field)
        require_text("--reasoning-field", self.reasoning_field or None)
        if own := [name for name in OWN_VARIABLES if name in self.template_option]:
            raise bad_argument(
                Hint("{--template-option} cannot set {}, which each record decides.", own[0])
            )
        _ = self.date

    @property
    def date(self) -> datetime | None:
        if (given := self.template_option.get("date")) is None:
            return None
        try:
            return datetime.fromisoformat(str(given))
        except ValueError:
            raise bad_argument(f"The date must look like 2025-01-31; got {given!r}.") from None

    @property
    def prompt_fields(self) -> list[str]:
        return names_in(self.prompt_field)

    @property
    def record_fields(self) -> tuple[str, ...]:
        named = filter(None, (*self.prompt_fields, self.reply_field, self.system_field))
        return (*named, *_KNOWN_FIELDS)


def parsed_options(given: Mapping[str, Any] | Iterable[str] | None) -> dict[str, Any]:
    """From a mapping, or from KEY=VALUE with JSON or plain text as the value."""
    options, pairs = {}, given or ()
    if isinstance(given, Mapping):
        options, pairs = dict(given), ()
    elif isinstance(given, str):
        pairs = [given]
    for pair in pairs:
        name, equals, text = str(pair).partition("=")
        if not (equals and name.isidentifier()):
            raise bad_argument(Hint("{--template-option} must be KEY=VALUE; got {!r}.", pair))
        try:
            options[name] = json.loads(text)
        except (ValueError, RecursionError):
            options[name] = _WORDS.get(text, text)
    try:
        return dict(sorted(msgspec.json.decode(msgspec.json.encode(options)).items()))
    except (TypeError, ValueError) as error:
        cause = Hint("{--template-option} must hold plain values ({}).", error)
        raise bad_argument(cause) from None
