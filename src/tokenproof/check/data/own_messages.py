"""Comparing a table's rows with the conversations that it has beside them.

The message texts in a row must equal those in the rendered conversation. The text between them may
depend on the date and on template variables, so it is left to `conversations.py`.
"""

import os
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise, zip_longest

import msgspec
import numpy as np

from tokenproof.base.confined import Confined, Stopped
from tokenproof.base.findings import Finding
from tokenproof.check.data.conversations import rows_of
from tokenproof.check.data.grammar import Grammar
from tokenproof.check.data.masks import Row
from tokenproof.check.data.probing import IN_REPLY, REASONING, VARIABLE
from tokenproof.check.data.spelling import readable
from tokenproof.dataset.split import Split
from tokenproof.inputs.batch import BadRecord
from tokenproof.prepare.chat.conversation import Request
from tokenproof.prepare.chat.settings import ChatSettings
from tokenproof.prepare.chat.shapes.record import ConversationReader
from tokenproof.prepare.chat.shapes.values import parsed, without_nulls
from tokenproof.prepare.chat.template import ChatTemplate

_BYTES_AROUND = 40
_HINT = "Make the ids from that column. If it is not the row's source, drop it."


def compare_with_messages(
    split: Split, grammar: Grammar, render: Confined[bytes, list[str]], documents: list[int]
) -> tuple[list[Finding], int]:
    """Stops at the first row that differs. Also gives the number of rows that were compared."""
    assert split.table and split.table.conversations
    stored = split.table.conversations
    compared = 0
    for document in documents:
        record = stored.read(*stored.bounds(document, document + 1).tolist()).tobytes()
        if not record:
            continue
        [(_, row, _)] = rows_of(split, grammar, range(document, document + 1))
        renderings = []
        with suppress(Stopped):
            renderings = render(record)
        if not renderings:
            message = (
                "The model's template cannot render the conversation in this row's `messages`."
            )
            where = split.ids.where(document)
            return [Finding("template-refused", "fault", message, where, hint=_HINT)], compared
        differences = [_difference(row, text, grammar) for text in renderings]
        if all(differences) and differences[0]:
            place, expected = differences[0]
            message = "This row is not what the model's template renders for its own `messages`."
            where = split.ids.where(document, min(row.token_at(place), len(row.mask) - 1))
            shown = readable(expected), readable(_around(row.text, place))
            return [Finding("ids-differ", "fault", message, where, *shown, _HINT)], compared
        compared += 1
    return [], compared


def _difference(row: Row, rendering: str, grammar: Grammar) -> tuple[int, bytes] | None:
    """The byte at which the row first differs, and what the rendering has there."""
    expected = grammar.spell(np.array(grammar.chat.tokenizer.encode(rendering), np.int64)).text
    if expected == row.text:
        return None
    ours, theirs = _texts(expected, grammar), _texts(row.text, grammar)
    if ours is None or theirs is None:
        return None  # The check of the format reports such a row.
    # A trainer may keep the reasoning of earlier replies, which the template leaves out.
    spare = sum(slot == REASONING for slot, *_ in theirs) - sum(s == REASONING for s, *_ in ours)
    for _ in range(spare):
        theirs.remove(next(each for each in theirs if each[0] == REASONING))
    for own, other in zip_longest(ours, theirs):
        if own is None:
            return other[1], b""
        if other is None:
            # Messages after the last reply may be left out.
            if any(slot in IN_REPLY for slot, *_ in ours[len(theirs) :]):
                return len(row.text), _around(expected, own[1])
            return None
        if own[2] != other[2] or (own[0] in IN_REPLY) != (other[0] in IN_REPLY):
            shared = len(os.path.commonprefix([own[2], other[2]]))  # noqa: RUF071
            return other[1] + shared, _around(expected, own[1] + shared)
    return None


def _texts(text: bytes, grammar: Grammar) -> list[tuple[str, int, bytes]] | None:
    """Each free text that is not empty, with its slot and its place. None if it does not parse."""
    parse = grammar.parse(text)
    if parse.stuck:
        return None
    texts = []
    for (piece, place), (_, stop) in pairwise(parse.pieces):
        start = place + len(piece.text)
        if start < stop and not piece.after.startswith(VARIABLE):
            texts.append((piece.after, start, text[start:stop]))
    return texts


def _around(text: bytes, place: int) -> bytes:
    return text[max(0, place - _BYTES_AROUND) : place + _BYTES_AROUND]


@dataclass
class MessageRenderer:
    """Runs in the template's process."""

    settings: ChatSettings

    def __call__(self, record: bytes) -> list[str]:
        """The record as transformers would render it, and as a server would."""
        requests = []
        with suppress(BadRecord, TypeError, ValueError):
            fields = without_nulls(msgspec.json.decode(record))
            given = {name: parsed(value, name) for name, value in fields.items()}
            messages = [{"content": "", **parsed(each, "A message")} for each in given["messages"]]
            tools = [parsed(each, "A tool") for each in given.get("tools") or ()]
            options = dict(given.get("chat_template_kwargs", {}))
            requests.append(Request(messages, tools or None, options, [], {}))
        with suppress(BadRecord):
            conversation = ConversationReader(self.settings)(record.decode())
            requests.append(self._template.request(conversation))
        texts = (self._template.attempt(request, request.messages, False) for request in requests)
        return list(dict.fromkeys(filter(None, texts)))

    @cached_property
    def _template(self) -> ChatTemplate:
        return ChatTemplate(self.settings)
