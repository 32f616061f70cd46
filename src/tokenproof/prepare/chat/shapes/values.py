"""Reads values from tables, which store nested values as text and missing ones as null or NaN."""

import ast
import json
import re
import warnings
from collections.abc import Iterator
from typing import Any

from tokenproof.base.wording import quoted
from tokenproof.inputs.batch import checked_text, type_name
from tokenproof.prepare.chat.conversation import Json, bad_conversation

DECODER = json.JSONDecoder(parse_constant=lambda word: None if word == "NaN" else float(word))
_SENTENCE_END = re.compile(r"[.!?:;。！？؟।][\"')”]?\s*\Z")
# Scripts without spaces: Thai to Myanmar, Khmer, kana and Han. A word has about two characters.
_UNSPACED = re.compile("[\u0e00-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff]")
_WORDS_BEFORE_A_FULL_STOP, _WORDS_OF_A_SENTENCE = 3, 6


def is_absent(value: Any) -> bool:
    return not value and type(value) not in (bool, int, float)


def is_sentence(text: str) -> bool:
    """Whether it is a sentence or more: six words, or three and a full stop."""
    start = text[:500]
    words = len(start.split()) + len(_UNSPACED.findall(start)) // 2
    if words >= _WORDS_OF_A_SENTENCE:
        return True
    return words >= _WORDS_BEFORE_A_FULL_STOP and bool(_SENTENCE_END.search(text[-20:]))


def as_list(value: Any, what: str) -> list[Any]:
    value = parsed(value, what)
    if type(value) not in (list, dict):
        raise bad_conversation(f"{what} is a {type_name(value)} value, not a list.")
    return value if type(value) is list else [value]


def as_object(value: Any, what: str) -> Json:
    value = parsed(value, what)
    if type(value) is not dict:
        raise bad_conversation(f"{what} must be an object, not a {type_name(value)} value.")
    return value


def parsed(value: Any, what: str) -> Any:
    """A table may hold a nested value as JSON. pandas writes it to CSV as Python prints it."""
    if type(value) is not str:
        return value
    try:
        found = DECODER.decode(value)
    except ValueError:
        found = _python_literal(value, what)
    if "\\" in value:  # It may have spelt a lone surrogate.
        checked_text(json.dumps(found, ensure_ascii=False))
    return found


def without_nulls(value: Any) -> Any:
    if type(value) is dict:
        return {key: without_nulls(each) for key, each in value.items() if each is not None}
    return list(map(without_nulls, value)) if type(value) is list else value


def plain_values(value: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    """Every leaf of a nested value, each with the key that it is stored under."""
    if type(value) is dict:
        for inner, each in value.items():
            yield from plain_values(each, inner)
    elif type(value) is list:
        for each in value:
            yield from plain_values(each, key)
    else:
        yield key, value


def _python_literal(text: str, what: str) -> Any:
    try:
        with warnings.catch_warnings(action="ignore"):
            return DECODER.decode(json.dumps(ast.literal_eval(text)))
    except (ValueError, SyntaxError, TypeError, MemoryError):
        cause = f"{what} is a string that is not JSON, nor a Python value: {quoted(text, 40)}."
        raise bad_conversation(cause) from None
