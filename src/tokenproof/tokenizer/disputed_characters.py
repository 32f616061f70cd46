"""Finding the characters that a fast engine splits or normalizes differently from the reference.

The two may use different Unicode versions, so one may see a digit or a mark where the other sees an
unknown character. A real vocabulary often hides that: a split changes the ids only where a merge
would have crossed it. So each new character is put into many contexts, and both encode those with a
test vocabulary in which any split beside the character changes the ids.
"""

import sys
from functools import lru_cache
from itertools import product

import numpy as np
from numpy.typing import NDArray

from tokenproof.tokenizer.byte_level import spelt
from tokenproof.tokenizer.characters import codes_beyond_ascii
from tokenproof.tokenizer.engine import Engine, LoadEngine, try_encode
from tokenproof.tokenizer.json_tokenizer import JsonTokenizer
from tokenproof.tokenizer.tokenizer_file import TokenizerFile

_UNTRIED, _DOUBTFUL, _AGREED = range(3)
# The character stands at each underscore: beside letters of both cases, digits, punctuation,
# spaces, line breaks and itself, and before and inside contractions.
_CONTEXTS = "aa_aa AA_AA aa_AA AA_aa 1_1 .._.. _'s aa'_a  _  \n_\n\n____"
# Marks of the lowest and the highest combining class, and an accent that composes with the letter.
_CONTEXTS_OF_MARKS = " _\u0334 \u0345_ a_\u0301"
# The basic Chinese characters and Hangul syllables are plain letters in every Unicode version, so
# one is tested for each block. They are most of the distinct characters in a large corpus.
_UNIFORM_BLOCKS = (range(0x4E00, 0x9FA6), range(0xAC00, 0xD7A4))
# Unicode puts new scripts here. Some have two characters that only a newer NFC joins, which no
# context of one character shows.
_BLOCKS_OF_NEW_SCRIPTS = (range(0x10000, 0x1D000), range(0x1E000, 0x1F000))
_TRIED_AT_ONCE = 4096


@lru_cache(maxsize=1)
def revealing_pair(file: TokenizerFile, load_engine: LoadEngine) -> tuple[Engine, Engine] | None:
    """The fast engine and the reference, for a `CharacterJudge`. Forked workers share them."""
    revealing = _with_revealing_vocabulary(file)
    engine = load_engine(revealing, False)
    return (engine, JsonTokenizer(revealing, False)) if engine else None


def _with_revealing_vocabulary(file: TokenizerFile) -> TokenizerFile:
    """The same normalizer and splitting, with merges that show where the text was cut."""
    neighbours = sorted(set(_CONTEXTS.encode()))
    leading, trailing = range(0xC2, 0xF5), range(0x80, 0xC0)
    pairs = [
        *product(neighbours, leading),
        *product(trailing, [*neighbours, *leading]),
        *product(neighbours, range(0x80)),
        *product(range(0x80), neighbours),
    ]
    merged = list(dict.fromkeys(spelt(bytes(pair)) for pair in pairs))
    vocabulary = {token: n for n, token in enumerate([*spelt(bytes(range(256))), *merged])}
    model = {"type": "BPE", "vocab": vocabulary, "merges": list(map(list, merged))}
    return file.with_sections(model=model, added_tokens=[], post_processor=None)


class CharacterJudge:
    def __init__(self, pair: tuple[Engine, Engine], normalizes: bool) -> None:
        self._sides = pair
        self._contexts = _CONTEXTS + _CONTEXTS_OF_MARKS if normalizes else _CONTEXTS
        self._verdicts = np.zeros(sys.maxunicode + 1, np.uint8)
        self._settle([*range(0x80), *(block[0] for block in _UNIFORM_BLOCKS)])
        for block in _UNIFORM_BLOCKS:
            self._verdicts[block.start : block.stop] = self._verdicts[block[0]]
        for block in _BLOCKS_OF_NEW_SCRIPTS if normalizes else ():
            self._verdicts[block.start : block.stop] = _DOUBTFUL
        self._ascii = _characters(np.flatnonzero(self._verdicts[:0x80] == _DOUBTFUL))

    def doubtful_in(self, texts: list[str]) -> str:
        """The characters of these texts on which the two differ, and any such in ASCII."""
        codes = codes_beyond_ascii(texts)
        codes = np.unique(codes[self._verdicts.take(codes) != _AGREED])
        new = codes[self._verdicts[codes] == _UNTRIED].tolist()
        for start in range(0, len(new), _TRIED_AT_ONCE):
            self._settle(new[start : start + _TRIED_AT_ONCE])
        return self._ascii + _characters(codes[self._verdicts[codes] == _DOUBTFUL])

    def _settle(self, codes: list[int]) -> None:
        texts = [self._contexts.replace("_", chr(code)) for code in codes]
        ours, theirs = (try_encode(side, texts) for side in self._sides)
        self._verdicts[codes] = _AGREED if ours and theirs else _DOUBTFUL
        if ours and theirs and not all(map(np.array_equal, ours, theirs)):
            differs = [not np.array_equal(ours.of(n), theirs.of(n)) for n in range(len(codes))]
            self._verdicts[np.compress(differs, codes)] = _DOUBTFUL


def _characters(codes: NDArray[np.integer]) -> str:
    return "".join(map(chr, codes.tolist()))
