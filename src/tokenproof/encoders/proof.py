"""The proof that a fast engine gives the reference's ids.

The reference is too slow to see everything, so it sees what is most likely to show a fault:
the probes, the first documents, an excerpt around each character that has not yet appeared,
and a random share of the rest.
"""

import random
from itertools import chain

import numpy as np

from tokenproof.core.arrays import first_difference, offsets_from
from tokenproof.core.report import Finding, Mismatch
from tokenproof.encoders import reference
from tokenproof.encoders.batch_engines import ReferenceEngine
from tokenproof.encoders.characters import CharacterWatch
from tokenproof.encoders.engine import Encoded, Engine
from tokenproof.encoders.shrink import shrink

_SAMPLED_SHARE = 0.005 if reference.IS_COMPILED else 0.001
_FIRST_CHARACTERS = 32_000
_MOST_IDS_SHOWN = 64
_ORDINARY_TEXT = "a"


class Proof:
    """An engine that raises Mismatch instead of returning ids that were seen to be wrong."""

    def __init__(self, engine: Engine, tokenizer: reference.Reference, everything: bool) -> None:
        self.name = engine.name
        # UTF-8 bytes of users' text that both sides have encoded.
        self.compared_bytes = 0
        self._engine = engine
        self._reference = ReferenceEngine(tokenizer)
        self._everything = everything
        self._allowance = float(_FIRST_CHARACTERS)
        self._characters = CharacterWatch()
        self._random = random.Random(0)

    @property
    def text_bytes(self) -> int:
        return self._characters.utf8_bytes

    def restart_counts(self) -> None:
        self.compared_bytes = self._characters.utf8_bytes = 0

    def probe(self, texts: list[str]) -> None:
        self._compare(texts, self._encode(texts), list(range(len(texts))))

    def encode(self, texts: list[str]) -> Encoded:
        encoded = self._encode(texts)
        whole, excerpts = (list(range(len(texts))), []) if self._everything else self._sample(texts)
        with_new_characters = self._characters.excerpts_with_new(texts)
        if len(whole) < len(texts):
            excerpts += with_new_characters
            self.probe(excerpts)
        self._compare(texts, encoded, whole)
        self.compared_bytes += sum(len(t.encode()) for t in [*excerpts, *(texts[n] for n in whole)])
        return encoded

    def _sample(self, texts: list[str]) -> tuple[list[int], list[str]]:
        """A run of documents whose very ids are compared, and an excerpt of the next one."""
        characters = sum(map(len, texts))
        self._allowance += characters * _SAMPLED_SHARE
        if characters <= self._allowance:
            self._allowance -= characters
            return list(range(len(texts))), []
        whole, excerpts = [], []
        first = self._random.randrange(len(texts))
        for number in chain(range(first, len(texts)), range(first)):
            text, room = texts[number], int(self._allowance)
            self._allowance -= min(room, len(text))
            if len(text) > room:
                start = self._random.randrange(len(text) - room)
                excerpts.append(text[start : start + room])
                break
            whole.append(number)
        return whole, excerpts

    def _encode(self, texts: list[str]) -> Encoded:
        """A text that the engine refuses goes to the reference: a refusal is no wrong answer.

        fastokens refuses the few bytes that SmolLM2's vocabulary lacks.
        """
        if (encoded := self._try(texts)) is not None:
            return encoded
        if self._try([_ORDINARY_TEXT]) is None:
            raise self._mismatch(_ORDINARY_TEXT)
        each = [(self._try([text]) or self._reference.encode([text])).ids for text in texts]
        return Encoded(np.concatenate(each), offsets_from(list(map(len, each))))

    def _try(self, texts: list[str]) -> Encoded | None:
        if not texts:
            return self._reference.encode(texts)
        try:
            encoded = self._engine.encode(texts)
        except (KeyboardInterrupt, MemoryError):
            raise
        except BaseException:  # An error or a Rust panic counts as a wrong answer.
            return None
        is_whole = len(encoded.offsets) == len(texts) + 1 and encoded.offsets[-1] == len(
            encoded.ids
        )
        return encoded if is_whole else None

    def _compare(self, texts: list[str], encoded: Encoded, numbers: list[int]) -> None:
        expected = self._reference.encode([texts[number] for number in numbers])
        if len(numbers) == len(texts) and all(map(np.array_equal, expected, encoded)):
            return
        for position, number in enumerate(numbers):
            if first_difference(expected.of(position), encoded.of(number)):
                raise self._mismatch(texts[number])

    def _differs(self, text: str) -> bool:
        actual = self._try([text])
        return actual is None or not np.array_equal(actual.ids, self._reference.encode([text]).ids)

    def _mismatch(self, text: str) -> Mismatch:
        is_wrong_alone = self._differs(text)
        text = shrink(text, self._differs) if is_wrong_alone else text
        actual = self._try([text])
        shown = ascii(text[:200]) + ("" if is_wrong_alone else " within a batch")
        return Mismatch(
            Finding(
                "engine-mismatch",
                "warning",
                f"{self.name} and {reference.NAME} differ on {shown}, "
                "so the reference encoded everything.",
                expected=self._reference.encode([text]).ids[:_MOST_IDS_SHOWN].tolist(),
                actual=None if actual is None else actual.ids[:_MOST_IDS_SHOWN].tolist(),
                hint="The output is right; only the speed was lower.",
            )
        )
