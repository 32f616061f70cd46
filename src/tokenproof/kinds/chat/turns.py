"""Finding the replies in a sequence of ids, by what the template puts before and after one."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenproof.core.arrays import first_difference
from tokenproof.kinds.chat.chat_format import ChatFormat, with_model_settings
from tokenproof.kinds.chat.settings import ChatSettings
from tokenproof.tokenizer import templates
from tokenproof.tokenizer.tokenizer_file import TokenizerFile
from tokenproof.tokenizer.vocabulary import added_tokens

_QUESTION, _REPLY = "is there a ferry", "there is one"
_TURNS = [
    {"role": "user", "content": _QUESTION},
    {"role": "assistant", "content": _REPLY},
    {"role": "user", "content": "when does it leave"},
    {"role": "assistant", "content": "at nine"},
]


class Reply(NamedTuple):
    """Its role marker begins at `marker`. `stop` is the place of its stop token, if it has one."""

    marker: int
    start: int
    stop: int | None
    end: int


@dataclass(frozen=True)
class TurnMarks:
    """`opening` is the role marker of a reply, and `spacing` the white space that follows it."""

    chat: ChatFormat
    stops: list[int]
    opening: list[int]
    spacing: list[int]
    added: frozenset[int | None] = frozenset()
    # The first id of a rendered conversation, and the text that a prompt has after `opening`.
    first_id: int | None = None
    prompt_end: str = ""

    @classmethod
    def of(cls, file: TokenizerFile, eot: str | int | None) -> "TurnMarks":
        """Without a template that renders, `opening` is empty."""
        chat = ChatFormat(file, with_model_settings(ChatSettings(), file, None, eot))
        shared = {"tools": None, "documents": None, **chat.settings.template_tokens}
        cases = [(_TURNS[:1], True), (_TURNS[:1], False), (_TURNS, False)]
        contexts = [{"messages": m, "add_generation_prompt": p, **shared} for m, p in cases]
        prompt, bare, whole = (
            each.text for each in templates.render(chat.settings.template, contexts)
        )
        if not (prompt and whole and _QUESTION in prompt and _REPLY in whole):
            return cls(chat, chat.settings.eot, [], [])
        ids, decode = chat.tokenizer.ids, chat.tokenizer.decode
        # Where the user's turn ends with the marker, as with [/INST], the prompt adds nothing.
        asked = prompt[: prompt.index(_QUESTION) + len(_QUESTION)]
        start = _shared(ids(bare if bare and bare != prompt else asked), ids(prompt))
        # What the history lacks, such as an open block of reasoning, is no part of the marker.
        marker = ids(prompt)[start : _shared(ids(prompt), ids(whole))] or ids(prompt)[start:]
        spaces = next((n for n, each in enumerate(marker[::-1]) if decode([each]).strip()), 0)
        added = frozenset(map(chat.tokenizer.token_to_id, added_tokens(file)))
        after = ids(whole.partition(_REPLY)[2].partition(_TURNS[2]["content"])[0])
        closers = [number for number in after if number in added and decode([number]).strip()]
        edge = len(marker) - spaces
        stops = [*chat.settings.eot, *closers[:1]]
        prompt_end = decode(ids(prompt)[start + edge :])
        return cls(chat, stops, marker[:edge], marker[edge:], added, ids(whole)[0], prompt_end)

    def replies(self, ids: NDArray[Any]) -> list[Reply]:
        markers = np.flatnonzero(ids[: max(0, len(ids) - len(self.opening) + 1)] == self.opening[0])
        for offset, number in enumerate(self.opening):
            markers = markers[ids[markers + offset] == number]
        stops, found = np.flatnonzero(np.isin(ids, self.stops)), []
        for marker, limit in zip(markers.tolist(), [*markers[1:].tolist(), len(ids)], strict=False):
            start = marker + len(self.opening)
            start += _shared(self.spacing, ids[start : start + len(self.spacing)].tolist())
            own = stops[slice(*np.searchsorted(stops, [start, limit]))]
            stop = int(own[0]) if len(own) else None
            found.append(Reply(marker, start, stop, limit if stop is None else stop + 1))
        return found


def _shared(one: list[int], other: list[int]) -> int:
    found = first_difference(np.array(one), np.array(other)) if one != other else None
    return found.position if found else len(one)
