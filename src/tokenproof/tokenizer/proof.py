"""Checking, while encoding, that a fast engine gives the same ids as the reference tokenizer.

A text with a character or an added token on which the two may differ is encoded by the reference.
To catch unknown faults, the reference also encodes the probe texts, the first documents and a
random sample of the rest, and the ids are compared.
"""

import random
import re
from itertools import chain

import numpy as np

from tokenproof.base.arrays import first_difference
from tokenproof.base.findings import Finding, Mismatch
from tokenproof.tokenizer.disputed_characters import CharacterJudge, revealing_pair
from tokenproof.tokenizer.engine import Encoded, FastEngine, LoadEngine, try_encode
from tokenproof.tokenizer.json_tokenizer import tokenizer_of
from tokenproof.tokenizer.probes import probe_texts
from tokenproof.tokenizer.shrink import shrink
from tokenproof.tokenizer.tokenizer import Tokenizer
from tokenproof.tokenizer.tokenizer_file import TokenizerFile

_SAMPLED_SHARE = 0.001
_FIRST_CHARACTERS = 32_000
_MOST_IDS_SHOWN = 64
_ORDINARY_TEXT = "a"


def proven_engine(
    file: TokenizerFile, parse_special: bool, load_engine: LoadEngine | None
) -> "Proof | Tokenizer":
    """The fast engine, wrapped in a `Proof`, if it can run this tokenizer. Else the reference."""
    tokenizer = tokenizer_of(file, parse_special)
    if load_engine is None or (engine := load_engine(file, parse_special)) is None:
        return tokenizer
    judge = None
    if engine.has_own_unicode_tables:
        if (pair := revealing_pair(file, load_engine)) is None:
            return tokenizer
        judge = CharacterJudge(pair, normalizes=bool(file.stages("normalizer")))
    proof = Proof(engine, tokenizer, judge)
    proof.probe(probe_texts(file.added_tokens()))
    return proof


class Proof:
    """An engine that raises Mismatch instead of returning ids that were seen to be wrong."""

    def __init__(
        self, engine: FastEngine, tokenizer: Tokenizer, judge: CharacterJudge | None
    ) -> None:
        self.library = engine.library
        # UTF-8 bytes of users' text that the reference has encoded.
        self.compared_bytes = 0
        # The texts that were left to the reference.
        self.referred = 0
        self._engine, self._reference, self._judge = engine, tokenizer, judge
        self._allowance = float(_FIRST_CHARACTERS)
        self._random = random.Random(0)

    def restart_counts(self) -> None:
        self.compared_bytes = self.referred = 0

    def probe(self, texts: list[str]) -> None:
        """Compare the two on texts that are not to be stored, or counted."""
        counts = self.compared_bytes, self.referred
        self._compare(texts, self._encode(texts), list(range(len(texts))))
        self.compared_bytes, self.referred = counts

    def encode_batch(self, texts: list[str]) -> Encoded:
        encoded = self._encode(texts)
        whole, excerpts = self._sample(texts)
        self._compare(texts, encoded, whole)
        self.probe(excerpts)
        self.compared_bytes += sum(len(t.encode()) for t in [*excerpts, *(texts[n] for n in whole)])
        return encoded

    def _sample(self, texts: list[str]) -> tuple[list[int], list[str]]:
        """Choose what to compare: the indices of consecutive texts, and an excerpt of the next."""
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
        doubtful = self._doubtful(texts)
        safe = texts
        if doubtful:
            safe = ["" if n in doubtful else text for n, text in enumerate(texts)]
        encoded = self._try(safe)
        if encoded is not None and not doubtful:
            return encoded
        if encoded is None and self._try([_ORDINARY_TEXT]) is None:
            raise self._mismatch(_ORDINARY_TEXT)
        each = []
        for number, text in enumerate(texts):
            if number not in doubtful and encoded is not None:
                each.append(encoded.of(number))
            elif number not in doubtful and (alone := self._try([text])) is not None:
                each.append(alone.ids)
            else:  # An engine may refuse a text, such as one with a byte that has no token.
                each.append(self._reference.encode_batch([text]).ids)
                self.compared_bytes += len(text.encode())
                self.referred += 1
        return Encoded.from_arrays(each)

    def _doubtful(self, texts: list[str]) -> set[int]:
        options = list(map(re.escape, self._engine.doubtful_tokens))
        if self._judge and (characters := self._judge.doubtful_in(texts)):
            options.append(f"[{re.escape(characters)}]")
        if not options:
            return set()
        search = re.compile("|".join(options)).search
        return {number for number, text in enumerate(texts) if search(text)}

    def _try(self, texts: list[str]) -> Encoded | None:
        return try_encode(self._engine, texts) if texts else self._reference.encode_batch(texts)

    def _compare(self, texts: list[str], encoded: Encoded, numbers: list[int]) -> None:
        expected = self._reference.encode_batch([texts[number] for number in numbers])
        if len(numbers) == len(texts) and all(map(np.array_equal, expected, encoded)):
            return
        for position, number in enumerate(numbers):
            if first_difference(expected.of(position), encoded.of(number)):
                raise self._mismatch(texts[number])

    def _differs(self, text: str) -> bool:
        actual = self._try([text])
        return actual is None or not np.array_equal(
            actual.ids, self._reference.encode_batch([text]).ids
        )

    def _mismatch(self, text: str) -> Mismatch:
        is_wrong_alone = self._differs(text)
        text = shrink(text, self._differs) if is_wrong_alone else text
        actual = self._try([text])
        shown = ascii(text[:200]) + ("" if is_wrong_alone else " within a batch")
        return Mismatch(
            Finding(
                "engine-mismatch",
                "warning",
                f"{self.library} and {self._reference.library} differ on {shown}, "
                "so the reference encoded everything.",
                expected=self._reference.encode_batch([text]).ids[:_MOST_IDS_SHOWN].tolist(),
                actual=None if actual is None else actual.ids[:_MOST_IDS_SHOWN].tolist(),
                hint="The output is right; only the speed was lower.",
            )
        )
