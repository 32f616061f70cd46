"""Splits texts into words and indexes a benchmark's runs, by calling `kernels.py`."""

import sys
from functools import cache

import numpy as np

from tokenproof.check.overlap import kernels
from tokenproof.check.overlap.kernels import Array, Folding, Index, Words
from tokenproof.check.overlap.reference import FEWEST_WORDS, WORD, folded, weight_of

# Ends each text when several are joined into one string.
END = "\0"
_ASCII = 128


def joined(texts: list[str]) -> str:
    return "".join(text.replace(END, " ") + END for text in texts)


def split_words(texts: str) -> Words:
    characters = np.frombuffer(texts.encode("utf-32-le", "surrogatepass"), "<u4")
    others = characters[: 0 if texts.isascii() else None]
    others = others[others >= _ASCII]
    folding = _folder().knowing(others)
    letters = len(characters) + int(folding.lengths[others].sum())
    most = letters // 2 + 2
    kinds = ("i4", "u8", "u1", "i4", "i4", "i4")
    out = Words(np.empty(letters, "u4"), *(np.empty(most, kind) for kind in kinds))
    count = kernels.split_words(characters, folding, out)
    return Words(out.letters, out.bounds[: count + 1], *(array[:count] for array in out[2:]))


def as_strings(words: Words) -> list[str]:
    return words.letters[: words.bounds[-1]].tobytes().decode("utf-32-le").split()


def index_of(texts: str, length: float) -> Index:
    """An index of all runs of `length` words in the texts."""
    words, fewest = split_words(texts), min(FEWEST_WORDS, length)
    count = len(words.hashes)
    index = Index(
        words._replace(letters=words.letters[: words.bounds[-1]]),
        slots=np.zeros(2 << count.bit_length(), "i4"),
        firsts=np.zeros(count, "i4"),
        hashes=np.zeros(count, "u8"),
        same=np.zeros(count, "i4"),
        endings=np.zeros(16 << count.bit_length(), bool),
        fewest=max(1, int(fewest)),
        least_weight=round(WORD * fewest),
        full_weight=round(WORD * length),
    )
    kernels.fill_index(index)
    return index


def find_runs(index: Index, words: Words, start: int, stop: int) -> Array:
    """A row for each run among these words: its last word here, and its number in the index."""
    out = np.empty((1024, 2), np.int64)
    count = kernels.find_runs(index, words, start, stop, out)
    if count > len(out):
        out = np.empty((count, 2), np.int64)
        kernels.find_runs(index, words, start, stop, out)
    return out[:count]


class _CaseFolder:
    """Looks each character up when it is first met, since all of Unicode would take seconds."""

    def __init__(self) -> None:
        self._is_known = np.zeros(sys.maxunicode + 1, bool)
        tables = (np.zeros(sys.maxunicode + 1, kind) for kind in ("i4", "u1", "u1"))
        self._folding = Folding(next(tables), next(tables), next(tables), np.zeros(0, "u4"))
        self.knowing(np.arange(_ASCII))

    def knowing(self, characters: Array) -> Folding:
        starts, lengths, weights, pool = self._folding
        added: list[int] = []
        for character in np.unique(characters[~self._is_known[characters]]).tolist():
            letters = folded(chr(character))
            starts[character], lengths[character] = len(pool) + len(added), len(letters)
            added += map(ord, letters)
            for letter in letters:
                weights[ord(letter)] = weight_of(letter)
            self._is_known[character] = True
        if added:
            self._folding = self._folding._replace(pool=np.append(pool, np.array(added, "u4")))
        return self._folding


@cache
def _folder() -> _CaseFolder:
    return _CaseFolder()
