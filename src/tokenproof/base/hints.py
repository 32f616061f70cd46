"""Sentences that name options, which a shell spells as flags and Python as keywords."""

import shlex
import string
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple


class Option(NamedTuple):
    """A flag, and its value as it would be typed in a shell."""

    flag: str
    value: str | None = None
    # Whether the sentence is about the option, and does not tell the reader to pass it.
    is_subject: bool = False
    # For a flag that is given several times: the values that it gets, unquoted.
    values: tuple[str, ...] = ()

    @classmethod
    def repeated(cls, flag: str, values: Iterable[str]) -> "Option":
        first, *others = values
        if not others:
            return cls(flag, shlex.quote(first))
        return cls(flag, values=(first, *others))

    def __str__(self) -> str:
        if self.values:
            return " ".join(f"{self.flag} {shlex.quote(value)}" for value in self.values)
        return self.flag if self.value is None else f"{self.flag} {self.value}"

    @property
    def keyword(self) -> str:
        return "output" if self.flag == "-o" else self.flag.lstrip("-").replace("-", "_")


class Hint(str):
    """A message that names options. Its string value spells them as shell flags.

    `parts` keeps the text and the options apart, so that they can be respelled for Python. In the
    template, `{--limit 10}` is an option, and `{}` stands for the next of `values`. A value is an
    `Option`, another `Hint`, or plain text that is never taken for an option.
    """

    __slots__ = ("parts",)
    parts: tuple[str | Option, ...]

    def __new__(cls, template: str, *values: object) -> "Hint":
        parts: list[object] = []
        remaining = iter(values)
        for text, field, spec, conversion in string.Formatter().parse(template):
            parts.append(text)
            if field:
                flag, _, typed = field.partition(" ")
                parts.append(Option(flag, typed or None))
            elif field is not None:
                value = repr(next(remaining)) if conversion else next(remaining)
                parts.append(format(value, spec) if spec else value)
        return cls.of(parts)

    @classmethod
    def of(cls, parts: Iterable[object]) -> "Hint":
        flat: list[str | Option] = []
        for part in parts:
            if isinstance(part, Hint):
                flat += part.parts
            else:
                flat.append(part if isinstance(part, Option) else str(part))
        hint = super().__new__(cls, "".join(map(str, flat)))
        hint.parts = tuple(flat)
        return hint

    def __reduce__(self) -> tuple[Any, ...]:
        return Hint.of, (self.parts,)

    def __add__(self, other: str) -> "Hint":
        return Hint.of([self, other])

    def __radd__(self, other: str) -> "Hint":
        return Hint.of([other, self])


def subject(name: str) -> Option | str:
    """A flag that a sentence is about. Any other name, such as `seq_len`, stays text."""
    return Option(name, is_subject=True) if name.startswith("-") else name


def options_in(text: str | None) -> list[Option]:
    parts = text.parts if isinstance(text, Hint) else ()
    return [part for part in parts if isinstance(part, Option)]


def joined_hints(separator: str, texts: Iterable[str]) -> Hint:
    parts = [part for text in texts for part in (separator, text)]
    return Hint.of(parts[1:])


def capitalized(text: str) -> Hint:
    first, *rest = [part for part in Hint.of([text]).parts if part]
    return Hint.of([first[0].upper() + first[1:] if isinstance(first, str) else first, *rest])


def reworded(text: str, word: Callable[[Option], object]) -> str:
    """With each option replaced by what `word` gives for it."""
    if not isinstance(text, Hint):
        return text
    return Hint.of(word(part) if isinstance(part, Option) else part for part in text.parts)
