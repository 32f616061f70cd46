"""The inputs on which a model is tried: real text, in the shapes that expose faults."""

from dataclasses import dataclass
from importlib import resources
from itertools import chain, cycle, islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenproof.check.model.feeds import DECODER_IDS, IDS, MASK, TYPES, Arrays, Case
from tokenproof.check.model.original import Original
from tokenproof.tokenizer.pretrained import position_limit

PADDED = "a padded batch"
PAIRS = "sentence pairs"
LEFT_PADDED = "a left-padded batch"
_BATCH = 8
_LONGEST_ROW = 64
_LONGEST_BY_DEFAULT = 4_096
_WITHOUT_A_LIMIT = 512
_MOST_LOGITS = 64_000_000
# T5 treats all distances beyond 128 alike, so one length must be above that.
_LONG_DECODER = 160
# Kernels work in blocks. These lengths are just above the usual block sizes.
_ODD_LENGTHS = (67, 131, 259)


def built_in_texts() -> list[str]:
    return resources.files(__package__).joinpath("sentences.txt").read_text("utf-8").splitlines()


@dataclass(frozen=True)
class TokenizedTexts:
    """Tokenized texts. A pair is its ids and its type ids."""

    singles: list[list[int]]
    pairs: list[tuple[list[int], list[int]]]
    pad: int

    @classmethod
    def of_texts(cls, tokenizer: Any, texts: list[str]) -> "TokenizedTexts":
        options = {"truncation": True, "max_length": _LONGEST_ROW}
        texts = [text[: 40 * _LONGEST_ROW] for text in texts]
        singles = [ids for ids in tokenizer(texts, **options)["input_ids"] if ids]
        firsts = list(islice(cycle(texts), 4))
        paired = tokenizer(firsts, list(islice(cycle(texts), 4, 8)), **options)
        pairs = zip(paired["input_ids"], paired.get(TYPES, []), strict=False)
        pad = next(
            (n for n in (tokenizer.pad_token_id, tokenizer.eos_token_id) if n is not None), 0
        )
        return cls(singles, list(pairs), pad)

    @classmethod
    def at_random(cls, vocabulary_size: int, pad: int, has_types: bool) -> "TokenizedTexts":
        draw = np.random.default_rng(0)
        choices = np.setdiff1d(np.arange(vocabulary_size), [pad])
        singles = [draw.choice(choices, draw.integers(3, 24)).tolist() for _ in range(2 * _BATCH)]
        pairs = [(ids, [int(2 * n >= len(ids)) for n in range(len(ids))]) for ids in singles[:4]]
        return cls(singles, pairs if has_types else [], pad)


def longest_length(original: Original) -> tuple[int, int | None]:
    """The longest length to try by default, and the model's own limit if it has one."""
    limit = position_limit(original.config)
    if not original.config:
        tables = [
            m.num_embeddings for m in original.module.modules() if hasattr(m, "num_embeddings")
        ]
        return min([*tables[1:], _LONGEST_ROW]), None
    affordable = _MOST_LOGITS // original.config.get("vocab_size", 1)
    gives_logits = original.pretrained.get_output_embeddings() is not None
    most = min(_LONGEST_BY_DEFAULT, affordable if gives_logits else _LONGEST_BY_DEFAULT)
    return min(limit or _WITHOUT_A_LIMIT, most), limit


class TextCases:
    def __init__(self, original: Original, rows: TokenizedTexts, longest: int) -> None:
        self._original = original
        self._rows = rows
        self._longest = longest
        self._names = original.token_inputs(has_types=bool(rows.pairs))

    def cases(self) -> list[Case]:
        """Simple ones first, so that a fault is shown on the simplest that has it."""
        singles, can_pad = self._rows.singles, MASK in self._names
        found = [
            Case("one text", self._feed(singles[:1])),
            Case("a single token", self.of_shape(1, 1)),
            Case("an unpadded batch", self.of_shape(3, min(11, self._longest))),
        ]
        # Rows of one length would show no padding, so the second is cut.
        unequal = [
            singles[0],
            singles[1 % len(singles)][: max(1, len(singles[0]) // 2)],
            *singles[2:],
        ]
        for start in range(0, len(unequal), _BATCH):
            batch = unequal[start : start + _BATCH]
            if can_pad:
                found.append(Case(PADDED, self._feed(batch)))
            else:
                found += [Case("one text", self._feed([row])) for row in batch]
        if TYPES in self._names:
            ids, types = zip(*self._rows.pairs, strict=True)
            found.append(Case(PAIRS, self._feed(list(ids), list(types))))
        if can_pad and self._original.is_causal:
            found.append(Case(LEFT_PADDED, self._feed(unequal[:4], on_left=True)))
        odd = [length for length in _ODD_LENGTHS if length < self._longest] or [self._longest - 1]
        lengths = [("an odd length", length) for length in odd if length > 1]
        lengths.append(("the longest text", self._longest))
        found += [Case(name, self.of_shape(1, length)) for name, length in lengths]
        padded_lengths = lengths if can_pad else []
        for name, length in padded_lengths:
            third = [self._text_of(length // 3 + 1)]
            found.append(Case(f"{name}, padded", self._feed(third, length=length)))
            if self._original.is_causal:
                feed = self._feed(third, on_left=True, length=length)
                found.append(Case(f"{name}, padded on the left", feed))
        return found

    def of_ids(self, ids: NDArray[np.int64]) -> Arrays:
        """A feed of these ids. A model with a decoder gets them on both sides."""
        feed = {IDS: ids, MASK: np.ones_like(ids), TYPES: np.zeros_like(ids), DECODER_IDS: ids}
        return {name: feed[name] for name in self._names}

    @property
    def row_length(self) -> int:
        return min(self._longest, _LONGEST_ROW)

    def _text_of(self, length: int) -> list[int]:
        return list(islice(cycle(chain.from_iterable(self._rows.singles)), length))

    def of_shape(self, batch: int, length: int) -> Arrays:
        stream = cycle(chain.from_iterable(self._rows.singles))
        return self._feed([list(islice(stream, length)) for _ in range(batch)])

    def _feed(
        self,
        rows: list[list[int]],
        types: list[list[int]] | None = None,
        on_left: bool = False,
        length: int | None = None,
    ) -> Arrays:
        rows = [row[: self._longest] for row in rows]
        length = length or max(map(len, rows))
        feed = {name: np.zeros((len(rows), length), np.int64) for name in (IDS, MASK, TYPES)}
        feed[IDS] += self._rows.pad
        for number, row in enumerate(rows):
            real = slice(length - len(row), None) if on_left else slice(len(row))
            feed[IDS][number, real], feed[MASK][number, real] = row, 1
            feed[TYPES][number, real] = types[number][: len(row)] if types else 0
        if DECODER_IDS in self._names:
            feed[DECODER_IDS] = self._decoder_ids(
                len(rows), min(length * 2 // 3 + 1, _LONG_DECODER)
            )
        return {name: feed[name] for name in self._names}

    def _decoder_ids(self, batch: int, length: int) -> Any:
        stream = cycle(chain.from_iterable(reversed(self._rows.singles)))
        start = self._original.config.get("decoder_start_token_id") or 0
        return np.array([[start, *islice(stream, length - 1)] for _ in range(batch)], np.int64)
