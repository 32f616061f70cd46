"""Accounting for fields. What a shape does not take is either harmless, or refuses the record."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

from tokenproof.core.hints import Hint, Option
from tokenproof.core.wording import clip, quoted
from tokenproof.kinds.chat.conversation import Json, Message, bad_conversation
from tokenproof.kinds.chat.shapes import signs
from tokenproof.kinds.chat.shapes.values import is_absent, plain_values, truth_of
from tokenproof.records.batch import BadRecord

_FLAGS = ("weight", "loss", "train", "trainable", "loss_weight", "loss_mask", "loss_scale")
_OPPOSITE_FLAG = "masked"
_MEDIA = {"image", "images", "audio", "audios", "video", "videos"}
# What the APIs of OpenAI, Anthropic and Mistral add to a message.
_BOOKKEEPING = {"is_error", "prefix", "usage", "logprobs", "annotations", "citations"}
# Columns that belong in the conversation, however short they are.
_NEEDED = {"system", "system_prompt", "context", "input", "history", "completion"}
_NEEDED_BESIDE_A_PROMPT = {"choices", "options", "passage"}
_MOST_NAMED = 8


class Fields(dict[str, Any]):
    """The fields of one object that nothing has taken yet."""

    def take(self, *names: str) -> Any:
        """The first of these that is there, or None."""
        for name in names:
            if name in self:
                return self.pop(name)
        return None

    def take_flag(self, where: str) -> bool | None:
        """Whether its flags say to train. None if it has none."""
        says = []
        for name in (*_FLAGS, _OPPOSITE_FLAG):
            if (value := self.take(name)) is None:
                continue
            if (truth := truth_of(value)) is None:
                cause = f"The {name} of {where} must be 0 or 1; it is {quoted(str(value), 40)}."
                raise bad_conversation(cause, _ignoring([name], "to train it like any other"))
            says.append(truth != (name == _OPPOSITE_FLAG))
        return all(says) if says else None


class Account:
    """For one record. `keys_read` has, by role, the keys of a message that the template reads."""

    def __init__(self, ignored: Collection[str], keys_read: Mapping[str, Collection[str]]) -> None:
        self.left_out: set[str] = set()
        self._ignored, self._keys_read = ignored, keys_read
        # Why each field cannot be left out.
        self._objections: dict[str, str] = {}

    def open(self, given: Json, what: str) -> Fields:
        fields = Fields()
        for name, value in given.items():
            if is_absent(value):
                continue
            folded = name.strip().casefold()
            if folded in self._ignored:
                self.left_out.add(name)
            elif folded in _MEDIA:
                raise bad_conversation(f"{what} has {name!r}, but only text can be prepared.")
            else:
                fields[name] = value
        return fields

    def close_message(self, fields: Fields, message: Message, where: str) -> None:
        """The rest goes to the template, as it does in transformers."""
        message.other |= fields
        read = self._keys_read.get(message.role, ())
        self.close_part(Fields({k: v for k, v in fields.items() if k not in read}), message, where)

    def close_part(self, fields: Fields, message: Message, where: str) -> None:
        for name, value in fields.items():
            self.left_out.add(name)
            if name in _BOOKKEEPING:
                continue
            if signs.holds_false(name, value) or signs.is_verdict_against(name, value):
                self._object(name, value, f"of {where} may be a flag against training it")
            elif not signs.only_describes(name) and _has_own_text(value, [message]):
                self._object(name, value, f"of {where} holds text that would be lost")

    def close_record(self, fields: Fields, messages: list[Message], is_flat: bool) -> None:
        for name, value in fields.items():
            self.left_out.add(name)
            if signs.is_verdict_against(name, value):
                cause = f"The field {name!r} is {value}, which marks a bad example."
                remedy = _ignoring([name], "to train on such records all the same")
                raise BadRecord("bad-example", cause, remedy=remedy)
            if _would_be_missed(name, value, messages, is_flat):
                self._object(name, value, "holds text that is not in the conversation")
        if self._objections:
            raise self._refusal(is_flat and not fields.keys().isdisjoint(self._objections))

    def _object(self, name: str, value: Any, reason: str) -> None:
        shown = quoted(value, 40) if type(value) is str else clip(str(value), 40)
        self._objections.setdefault(name, f"The field {name!r} {reason}: {shown}.")

    def _refusal(self, may_be_prompt: bool) -> BadRecord:
        names = list(self._objections)[:_MOST_NAMED]
        cause = " ".join(self._objections[name] for name in names)
        remedy = _ignoring(names, "to leave that out")
        if may_be_prompt:
            remedy = Hint("name each part of the prompt with {--prompt-field}, {}", remedy)
        return BadRecord("field-unknown", cause, remedy=remedy)


def _ignoring(names: Iterable[str], purpose: str) -> Hint:
    return Hint("pass {} {}", Option.repeated("--ignore-field", names), purpose)


def _would_be_missed(name: str, value: Any, messages: list[Message], is_flat: bool) -> bool:
    folded = name.strip().casefold()
    if folded in _NEEDED or (is_flat and folded in _NEEDED_BESIDE_A_PROMPT):
        return bool(_own_texts(value, messages))
    if not is_flat or signs.only_describes(name) or "rejected" in signs.words_of(name):
        return False
    return _has_own_text(value, messages) and not _repeats_all(value, messages)


def _has_own_text(value: Any, messages: list[Message]) -> bool:
    return signs.is_running_text(" ".join(_own_texts(value, messages)))


def _own_texts(value: Any, messages: list[Message]) -> list[str]:
    """The texts in a value that are no copies of what the messages say."""
    said = "\n".join(text for each in messages for text in (*each.texts, *each.thoughts))
    texts = (
        text.strip()
        for key, text in plain_values(value)
        if type(text) is str and key not in ("role", "from") and not signs.only_describes(key)
    )
    return [text for text in texts if text not in said]


def _repeats_all(value: Any, messages: list[Message]) -> bool:
    """Some datasets also have each record as one text, in some model's format."""
    lines = [line.strip() for each in messages for text in each.texts for line in text.splitlines()]
    is_telling = signs.is_running_text(" ".join(lines))  # A few words may be there by chance.
    return is_telling and type(value) is str and all(line in value for line in lines)
