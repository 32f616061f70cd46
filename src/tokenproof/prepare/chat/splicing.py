"""The fast path, which encodes each stretch of a conversation once. Plain twin: `reference.py`.

A tokenizer cuts a text at its added tokens before it does anything else. So the ids from such a
token on do not depend on what comes before it, and ids can be joined there. Three texts are
encoded for each reply:

    context   from the stop token of the reply before, to the end of the prompt
    opening   from the last added token of the prompt, to the end of the prompt
    reply     the opening, and the reply with its stop token

Each join is checked on the ids. If one does not fit, the plain rule encodes that conversation.
"""

import re
from collections.abc import Callable, Iterator
from itertools import chain, pairwise

import numpy as np

from tokenproof.prepare.chat.markers import any_of, has_placeholder
from tokenproof.prepare.chat.reference import Sequence
from tokenproof.prepare.chat.rendering import RenderedRecord
from tokenproof.prepare.chat.transcripts import Transcript
from tokenproof.tokenizer.engine import Engine
from tokenproof.tokenizer.tokenizer_file import TokenizerFile

_ID_BYTES = 4
_LONGEST_KEPT_OPENING = 200


def joining_tokens(file: TokenizerFile) -> list[str]:
    """The added tokens that always encode as themselves, whatever text surrounds them."""
    entries = file.section("added_tokens") or []
    listed = "\0".join(entry["content"] for entry in entries)
    return [
        entry["content"]
        for entry in entries
        if not (entry.get("normalized") or entry.get("single_word"))
        and entry["content"].strip()
        and listed.count(entry["content"]) == 1
    ]


class Splicer:
    """`joints` maps the text of each joining token to its id. The stop tokens are among them.

    `encode_marked` is the slower way to encode a text that has placeholders.
    """

    def __init__(
        self,
        engine: Engine,
        encode_marked: Callable[[str], list[int]],
        joints: dict[str, int],
        stop_ids: list[int],
    ) -> None:
        self._engine, self._encode_marked = engine, encode_marked
        self._joint = re.compile(any_of(joints))
        self._joint_ids = {_as_bytes(number) for number in joints.values()}
        self._stop_ids = set(map(_as_bytes, stop_ids))
        self._opening = ""

    def sequences(self, conversations: list[RenderedRecord]) -> list[list[Sequence] | None]:
        texts = [
            [text for transcript in each.transcripts for text in self._texts(transcript)]
            for each in conversations
        ]
        ids_of = self._encoded(list(dict.fromkeys(chain.from_iterable(texts))))
        found = []
        for conversation, own in zip(conversations, texts, strict=True):
            ids: Iterator[bytes] = map(ids_of.__getitem__, own)
            if conversation.marker:
                ids = map(self._with_placeholders_read, own, ids)
            sequences = [self._joined(each, ids) for each in conversation.transcripts]
            found.append(_unless_joinable(sequences))
        return found

    def _encoded(self, texts: list[str]) -> dict[str, bytes]:
        encoded = self._engine.encode_batch(texts)
        data = encoded.ids.astype("<u4", copy=False).tobytes()
        edges = (encoded.offsets * _ID_BYTES).tolist()
        return dict(zip(texts, (data[a:b] for a, b in pairwise(edges)), strict=True))

    def _with_placeholders_read(self, text: str, ids: bytes) -> bytes:
        """The ids of a text with placeholders. Only the pieces with one are encoded slowly."""
        if not has_placeholder(text):
            return ids
        spans = [(0, 0), *(found.span() for found in self._joint.finditer(text)), (0, len(text))]
        pieces = [text[start:end] for (start, _), (_, end) in pairwise(spans)]
        ids_of, joined = self._encoded(list(dict.fromkeys(pieces))), bytearray()
        for piece in pieces:
            own = self._marked_ids(piece) if has_placeholder(piece) else ids_of[piece]
            if not own.startswith(joined[-_ID_BYTES:]):
                return self._marked_ids(text)
            joined[-_ID_BYTES:] = own
        return bytes(joined)

    def _marked_ids(self, text: str) -> bytes:
        return np.array(self._encode_marked(text), "<u4").tobytes()

    def _texts(self, transcript: Transcript) -> Iterator[str]:
        """The context, opening and reply of each reply, and then the text from the last stop on."""
        text, first = transcript.text, 0
        for start, end in transcript.replies:
            opening = self._opening_of(text, first, start)
            yield from (text[first:start], text[opening:start], text[opening:end])
            first = self._last_joint(text, max(start, end - _LONGEST_KEPT_OPENING), end)
        yield text[first:]

    def _opening_of(self, text: str, first: int, start: int) -> int:
        # Nearly every reply has the same opening as the one before.
        if self._opening and text.endswith(self._opening, first, start):
            return start - len(self._opening)
        opening = self._last_joint(text, first, start)
        if start - opening <= _LONGEST_KEPT_OPENING and self._joint.match(text, opening, start):
            self._opening = text[opening:start]
        return opening

    def _last_joint(self, text: str, first: int, stop: int) -> int:
        for found in self._joint.finditer(text, first, stop):
            first = found.start()
        return first

    def _joined(self, transcript: Transcript, ids: Iterator[bytes]) -> Sequence | None:
        """Join the ids of this transcript's `_texts`. It consumes all, even if a join fails."""
        joined, replies, fits = bytearray(), [], True
        for _ in transcript.replies:
            context, opening, reply = next(ids), next(ids), next(ids)
            fits &= context.startswith(joined[-_ID_BYTES:]) and len(context) > 0
            fits &= opening == context or opening[:_ID_BYTES] in self._joint_ids
            fits &= context.endswith(opening) and reply.startswith(opening)
            fits &= len(reply) > len(opening) and reply[-_ID_BYTES:] in self._stop_ids
            joined[-_ID_BYTES:] = context
            start = len(joined)
            joined += reply[len(opening) :]
            replies.append((start // _ID_BYTES, len(joined) // _ID_BYTES))
        fits &= (rest := next(ids)).startswith(joined[-_ID_BYTES:])
        joined[-_ID_BYTES:] = rest
        return Sequence(np.frombuffer(joined, "<u4"), replies, transcript.text) if fits else None


def merged(sequences: list[Sequence], is_one_text: bool) -> list[Sequence]:
    """Join the sequences of a conversation whose replies were encoded in several groups."""
    found = sequences[:1]
    for later in sequences[1:]:
        earlier, prompt = found[-1], later.ids[: later.replies[0][0]]
        if is_one_text or np.array_equal(prompt[: len(earlier.ids)], earlier.ids):
            straddled = earlier.straddled + later.straddled
            found[-1] = Sequence(later.ids, earlier.replies + later.replies, later.text, straddled)
        else:
            found.append(later)
    return found


def _unless_joinable(sequences: list[Sequence | None]) -> list[Sequence] | None:
    """None if a join failed, or if two sequences should be one, as when a token strips spaces."""
    whole = list(filter(None, sequences))
    for earlier, later in pairwise(whole):
        if later.ids[: len(earlier.ids)].tobytes() == earlier.ids.tobytes():
            return None
    return whole if len(whole) == len(sequences) else None


def _as_bytes(number: int) -> bytes:
    return number.to_bytes(_ID_BYTES, "little")
