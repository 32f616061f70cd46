"""The plain reference for chat data. The fast path and `verify` are compared with this.

The text of each reply comes from `reference_text.py`, with none of the fast path's code.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenproof.base.arrays import offsets_from
from tokenproof.base.wording import quoted
from tokenproof.dataset.rows import Rows
from tokenproof.inputs.batch import BadRecord
from tokenproof.prepare.chat.reference_text import Turn
from tokenproof.prepare.chat.transcripts import Transcript


class Sequence(NamedTuple):
    """`ids[start:end]` is trained for each reply."""

    ids: NDArray[np.uint32]
    replies: list[tuple[int, int]]
    text: str
    # How many replies begin inside a token, if prompt and reply are encoded as one text.
    straddled: int = 0

    def is_same(self, other: "Sequence") -> bool:
        return self.replies == other.replies and np.array_equal(self.ids, other.ids)

    def holds(self, other: "Sequence") -> bool:
        """Whether the other's replies are trained here too, after the same ids."""
        end = other.replies[-1][1]
        is_trained = set(other.replies) <= set(self.replies)
        return is_trained and np.array_equal(self.ids[:end], other.ids[:end])


@dataclass(frozen=True)
class PlainRule:
    """`encode` adds no tokens of its own, so there is never a second BOS."""

    encode: Callable[[str], list[int]]
    decode: Callable[[list[int]], str]
    # The text of each stop id.
    stops: dict[int, str]

    def by_turn(self, turns: Iterable[Turn]) -> list[Sequence]:
        sequences: list[Sequence] = []
        for prompt, whole in turns:
            context, full = self.encode(prompt), self.encode(whole)
            straddles = full[: len(context)] != context
            if straddles:
                full = context + self._continuation(context, whole[len(prompt) :], full)
            ids = np.array(full[: self._end_of_reply(full, len(context))], np.uint32)
            new = Sequence(ids, [(len(context), len(ids))], whole, straddles)
            # A reply extends the previous sequence if its prompt begins with that sequence's ids.
            if sequences and context[: len(sequences[-1].ids)] == sequences[-1].ids.tolist():
                old = sequences.pop()
                new = Sequence(ids, old.replies + new.replies, whole, old.straddled + straddles)
            sequences.append(new)
        return sequences

    def as_rendered(self, transcripts: list[Transcript]) -> list[Sequence]:
        [(text, replies, _)] = transcripts
        ids, trained, straddled = self.encode(text), [], 0
        for start, _end in replies:
            context = self.encode(text[:start])
            pairs = enumerate(zip(context, ids, strict=False))
            first = next((place for place, (a, b) in pairs if a != b), len(context))
            trained.append((first, self._end_of_reply(ids, first)))
            straddled += first < len(context)
        return [Sequence(np.array(ids, np.uint32), trained, text, straddled)]

    def _end_of_reply(self, ids: list[int], start: int) -> int:
        if start == 0:
            raise BadRecord("bad-conversation", "The prompt of the first reply has no tokens.")
        for place in range(start, len(ids)):
            if ids[place] in self.stops:
                return place + 1
        cause = "The stop token is not one token where it ends this reply."
        raise BadRecord("no-stop-token", cause, remedy="add it to the tokenizer as a special token")

    def _continuation(self, context: list[int], reply: str, full: list[int]) -> list[int]:
        """Ids for the reply that can follow `context`, the ids that a server sends unchanged."""
        wanted = self.decode(full)
        for ids in self._encodings_alone(reply):
            if self.decode(context + ids) == wanted:
                return ids
        cause = f"No ids after the prompt's spell the reply {quoted(reply, 40)}."
        remedy = "take the spaces off the start of that reply"
        raise BadRecord("prompt-differs", cause, remedy=remedy)

    def _encodings_alone(self, reply: str) -> Iterator[list[int]]:
        """The reply encoded alone, then after other text, since some tokenizers prepend a space."""
        for lead in ("", *self.stops.values(), "\n"):
            before, both = self.encode(lead), self.encode(lead + reply)
            if both[: len(before)] == before:
                yield both[len(before) :]


def rows_of(sequences: list[Sequence]) -> Rows:
    """Each sequence as its own row, with all sources set to 0."""
    offsets = offsets_from([len(sequence.ids) for sequence in sequences])
    ids = np.concatenate([np.empty(0, "<u4"), *(sequence.ids for sequence in sequences)])
    mask = np.zeros(len(ids), bool)
    for first, sequence in zip(offsets.tolist(), sequences, strict=False):
        for start, end in sequence.replies:
            mask[first + start : first + end] = True
    return Rows.unpacked(ids, mask, offsets, np.zeros(len(sequences), np.int64))
