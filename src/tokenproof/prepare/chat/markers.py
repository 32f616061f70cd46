"""Keeping a special token inside a message as text, so that a message cannot forge a turn.

Each marker has a placeholder, and `Markers.swapped` exchanges the two. Messages are swapped before
rendering, so only the template's own markers are left. The rendered text is swapped again, and
goes to a tokenizer whose special tokens are the placeholders.
"""

import re
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import groupby
from typing import Any

from tokenproof.inputs.batch import BadRecord
from tokenproof.prepare.chat.conversation import Request

# A placeholder is digits, which template filters such as `upper` and `tojson` do not change.
_PLACEHOLDER = "_7305918264"


class Markers:
    def __init__(self, tokens: Iterable[str]) -> None:
        self.placeholders = {
            token: f"{_PLACEHOLDER}{number:06}_" for number, token in enumerate(sorted(set(tokens)))
        }

    def hidden_in(self, request: Request) -> tuple[Request, str]:
        """The request with placeholders, and its first marker or "" if it has none."""
        texts = [message["content"] for message in request.messages]
        others = [message for message in request.messages if len(message) > 2]
        if others or request.tools or request.options:
            texts += strings_in([others, request.tools, request.options])
        if not (found := next(filter(None, map(self.pattern.search, texts)), None)):
            return request, ""
        if any(map(has_placeholder, texts)):
            cause = f"A text with special tokens may not hold {_PLACEHOLDER}, which is reserved."
            raise BadRecord("bad-conversation", cause)
        return Request(*map(self._swapped_inside, request)), found[0]

    def swapped(self, text: str) -> str:
        return self._either.sub(lambda found: self._opposites.get(found[0], found[0]), text)

    @cached_property
    def pattern(self) -> re.Pattern[str]:
        return re.compile(any_of(self.placeholders))

    @cached_property
    def _either(self) -> re.Pattern[str]:
        return re.compile(rf"{self.pattern.pattern}|{_PLACEHOLDER}\d{{6}}_")

    @cached_property
    def _opposites(self) -> dict[str, str]:
        return self.placeholders | {other: token for token, other in self.placeholders.items()}

    def _swapped_inside(self, value: Any) -> Any:
        if type(value) is dict:
            swap = self._swapped_inside
            return {swap(key): swap(each) for key, each in value.items()}
        if type(value) is list:
            return list(map(self._swapped_inside, value))
        return self.swapped(value) if type(value) is str else value


def has_placeholder(text: str) -> bool:
    return _PLACEHOLDER in text


def strings_in(value: Any) -> Iterator[str]:
    """Every string in a nested value, including the keys of dicts."""
    if type(value) is str:
        yield value
    elif type(value) in (list, dict):
        members = [*value, *value.values()] if type(value) is dict else value
        for each in members:
            yield from strings_in(each)


def any_of(tokens: Iterable[str], depth: int = 3) -> str:
    """A regex for the longest matching token. Shared prefixes are factored out, for speed."""
    longest_first = sorted(set(tokens), reverse=True)
    if not depth:
        return f"(?:{'|'.join(map(re.escape, longest_first))})"
    options = [
        first and re.escape(first) + any_of((token[1:] for token in group), depth - 1)
        for first, group in groupby(longest_first, lambda token: token[:1])
    ]
    return f"(?:{'|'.join(options)})" if options else "(?!)"
