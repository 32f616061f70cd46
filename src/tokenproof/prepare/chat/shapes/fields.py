"""Handles a record's unused fields. Each is either left out and reported, or makes it an error.

Names are exact, in any letter case. The manual lists them.
"""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

from tokenproof.base.hints import Hint, Option
from tokenproof.base.wording import clip, quoted
from tokenproof.inputs.ambiguities import BAD_EXAMPLE
from tokenproof.inputs.batch import BadRecord
from tokenproof.inputs.conditions import truth_of
from tokenproof.prepare.chat.conversation import Json, Message, bad_conversation
from tokenproof.prepare.chat.shapes.values import is_absent, is_sentence, plain_values

_FLAGS = ("weight", "loss", "train", "trainable", "loss_weight", "loss_mask", "loss_scale")
_OPPOSITE_FLAG = "masked"
_VERDICTS = ("label", "correct", "is_correct", "kto_tag")
_DESCRIPTIONS = (
    "id idx index uuid prompt_id category subject topic domain task type level difficulty tags "
    "source dataset subset split language lang license model url date timestamp meta metadata"
).split()
_MEDIA = re.compile(r"(image|img|audio|video)s?(_(path|url|file)s?)?")
_NUMBER = re.compile(r"[-+]?[\d.]+(e[-+]?\d+)?|true|false", re.IGNORECASE)
_MOST_SHOWN = 3


class Fields(dict[str, Any]):
    """The fields of one object that nothing has taken yet."""

    def take(self, *names: str) -> Any:
        """Remove and return the first of these fields that exists, or None."""
        for name in names:
            if name in self:
                return self.pop(name)
        return None

    def take_flag(self, where: str) -> bool | None:
        """Remove flags such as `weight`, and return whether to train. None if there are none."""
        says = []
        for name in (*_FLAGS, _OPPOSITE_FLAG):
            if (value := self.take(name)) is None:
                continue
            if (truth := truth_of(value)) is None:
                cause = f"The {name} of {where} must be 0 or 1; it is {quoted(str(value), 40)}."
                raise bad_conversation(cause, ignoring([name], "to train it like any other"))
            says.append(truth != (name == _OPPOSITE_FLAG))
        return all(says) if says else None


class FieldAccount:
    """Tracks a record's unused fields. `keys_read` has the keys that the template reads."""

    def __init__(self, ignored: Collection[str], keys_read: Mapping[str, Collection[str]]) -> None:
        self.left_out: set[str] = set()
        self.ignored, self._keys_read = ignored, keys_read
        # Why each field cannot be left out.
        self._objections: dict[str, str] = {}

    def open(self, given: Json, what: str) -> Fields:
        fields = Fields()
        for name, value in given.items():
            if is_absent(value):
                continue
            folded = name.strip().casefold()
            if folded in self.ignored:
                self.left_out.add(name)
            elif _MEDIA.fullmatch(folded):
                raise bad_conversation(f"{what} has {name!r}, but only text can be prepared.")
            else:
                fields[name] = value
        return fields

    def close_message(self, fields: Fields, message: Message, where: str) -> None:
        """Pass a message's remaining fields to the template, as transformers does."""
        message.other |= fields
        read = self._keys_read.get(message.role, ())
        self.close_part(Fields({k: v for k, v in fields.items() if k not in read}), message, where)

    def close_part(self, fields: Fields, message: Message, where: str) -> None:
        for name, value in fields.items():
            self.left_out.add(name)
            if any(map(is_sentence, _own_texts(value, [message]))):
                self.object(name, value, f"of {where} holds text that would be lost")

    def close_record(
        self, fields: Fields, messages: list[Message], prompt_names: list[str] | None
    ) -> None:
        """Raise if a field would be lost. `prompt_names` is None for a full list of messages."""
        unused = []
        for name, value in fields.items():
            self.left_out.add(name)
            folded = name.strip().casefold()
            if folded in _VERDICTS:
                _require_approval(name, value)
            elif prompt_names is not None and not _is_harmless(folded, value, messages):
                self.object(name, value, "holds text that is not in the conversation")
                unused.append(name)
        if not self._objections:
            return
        remedy = ignoring(self._objections, "to leave that out")
        if unused:
            reasoning = Option.repeated("--reasoning-field", unused[:1])
            remedy = Hint("pass {} if it is the reply's reasoning, or {}", reasoning, remedy)
        if unused and prompt_names:
            prompt = Option.repeated("--prompt-field", [*unused, *prompt_names])
            remedy = Hint("pass {} if the reply depends on it, {}", prompt, remedy)
        reasons = list(self._objections.values())
        cause = " ".join(reasons[:_MOST_SHOWN])
        if others := list(self._objections)[_MOST_SHOWN:]:
            cause += f" So do {', '.join(others)}."
        raise BadRecord("field-unknown", cause, remedy=remedy)

    def object(self, name: str, value: Any, reason: str) -> None:
        shown = quoted(value, 40) if type(value) is str else clip(str(value), 40)
        self._objections.setdefault(name, f"The field {name!r} {reason}: {shown}.")


def ignoring(names: Iterable[str], purpose: str) -> Hint:
    return Hint("pass {} {}", Option.repeated("--ignore-field", names), purpose)


def _require_approval(name: str, value: Any) -> None:
    if truth_of(value):
        return
    shown = clip(str(value), 40)
    condition = f"{name}=true" if truth_of(value) is False else f"{name}!={shown}"
    remedy = Hint(
        "pass {} to leave such records out, or {}",
        Option.repeated("--where", [condition]),
        ignoring([name], "if it is no verdict on the reply"),
    )
    cause = f"The field {name!r} is {shown}, which may mark a bad example."
    raise BadRecord(BAD_EXAMPLE, cause, remedy=remedy)


def _is_harmless(name: str, value: Any, messages: list[Message]) -> bool:
    """Whether a field beside a flat prompt and reply can be left out without losing text."""
    if type(value) not in (list, dict) and _NUMBER.fullmatch(str(value)):
        return True
    texts = list(_own_texts(value, messages))
    if name in _DESCRIPTIONS:
        return not any(map(is_sentence, texts))
    return not texts or _repeats_all(value, messages)


def _own_texts(value: Any, messages: list[Message]) -> Iterator[str]:
    """The texts in a value that the messages do not already contain."""
    said = "\n".join(text for each in messages for text in (*each.texts, *each.thoughts))
    for key, each in plain_values(value):
        # A list of numbers may be the choices of a question.
        is_text = type(each) is str or (type(value) is list and not key and each is not None)
        if is_text and key not in ("role", "from") and str(each).strip() not in said:
            yield str(each).strip()


def _repeats_all(value: Any, messages: list[Message]) -> bool:
    """Whether `value` is the whole conversation as one text, as some datasets also store it."""
    lines = [line.strip() for each in messages for text in each.texts for line in text.splitlines()]
    is_telling = is_sentence(" ".join(lines))  # A few words may be there by chance.
    return is_telling and type(value) is str and all(line in value for line in lines)
