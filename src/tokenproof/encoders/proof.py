"""The proof that a fast engine gives the reference's ids.

The reference is too slow to see everything, so it sees what is most likely to show a fault:
the probes, the first documents, an excerpt around each character that has not yet appeared,
and a random share of the rest.
"""

import random
import sys

import numpy as np

from tokenproof.core.arrays import first_difference
from tokenproof.core.report import Finding
from tokenproof.encoders import reference
from tokenproof.encoders.batch_engines import ReferenceEngine
from tokenproof.encoders.engine import Encoded, Engine
from tokenproof.encoders.shrink import shrink

_SAMPLED_SHARE = 0.01 if reference.IS_COMPILED else 0.001
_FIRST_CHARACTERS = 32_000
_CONTEXT_CHARACTERS = 6
_MOST_IDS_SHOWN = 64


class Mismatch(Exception):
    """The engine is not exact. `finding` has the shortest text that shows it."""

    def __init__(self, finding: Finding) -> None:
        super().__init__(finding)
        self.finding = finding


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
        self._seen = np.zeros(sys.maxunicode + 1, bool)
        self._random = random.Random(0)

    def probe(self, texts: list[str]) -> None:
        self._compare(texts, self._encode(texts), list(range(len(texts))))

    def encode(self, texts: list[str]) -> Encoded:
        encoded = self._encode(texts)
        whole, excerpts = (list(range(len(texts))), []) if self._everything else self._sample(texts)
        if len(whole) < len(texts):
            excerpts += self._new_characters(texts)
            self.probe(excerpts)
        self._compare(texts, encoded, whole)
        self.compared_bytes += sum(len(t.encode()) for t in [*excerpts, *(texts[n] for n in whole)])
        return encoded

    def _sample(self, texts: list[str]) -> tuple[list[int], list[str]]:
        """Documents whose very ids are compared, and an excerpt of one that is too long for it."""
        characters = sum(map(len, texts))
        self._allowance += characters * _SAMPLED_SHARE
        if characters <= self._allowance:
            self._allowance -= characters
            return list(range(len(texts))), []
        whole, excerpts = [], []
        for number in self._random.sample(range(len(texts)), min(len(texts), 2048)):
            text, room = texts[number], int(self._allowance)
            self._allowance -= min(room, len(text))
            if len(text) > room:
                start = self._random.randrange(len(text) - room)
                excerpts.append(text[start : start + room])
                break
            whole.append(number)
        return whole, excerpts

    def _new_characters(self, texts: list[str]) -> list[str]:
        """An excerpt around the first use of each. The probes cover ASCII."""
        excerpts = []
        for text in _in_long_strings([text for text in texts if not text.isascii()]):
            codes = np.frombuffer(text.encode("utf-32-le"), "<u4")
            places = np.flatnonzero(codes > 127)
            places = places[~self._seen.take(codes.take(places))]
            if not len(places):
                continue
            new_codes, first_uses = np.unique(codes[places], return_index=True)
            self._seen[new_codes] = True
            covered = 0
            for place in np.sort(places[first_uses]).tolist():
                if place >= covered:
                    excerpts.append(text[max(0, place - _CONTEXT_CHARACTERS) : place])
                    covered = place
                excerpts[-1] += text[covered : place + _CONTEXT_CHARACTERS + 1]
                covered = place + _CONTEXT_CHARACTERS + 1
        return excerpts

    def _encode(self, texts: list[str]) -> Encoded:
        encoded = self._try(texts)
        if encoded is None:
            raise self._mismatch(next((text for text in texts if self._differs(text)), texts[0]))
        return encoded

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


def _in_long_strings(texts: list[str]) -> list[str]:
    """Join short texts, since NumPy's cost for each call would outweigh its work on them."""
    return ["\n".join(texts)] if len(texts) > 64 else texts
