"""The rule of --words, in its plain form. Fast twin: `kernels.py`.

A word is a sequence of letters and digits, ignoring case and accents. In scripts without spaces,
each character is a word, which weighs a half or a third of `WORD`.
"""

import unicodedata
from collections.abc import Iterator
from functools import cache

WORD = 6
# A text of fewer words than this is never looked for, since it would be found by chance.
FEWEST_WORDS = 8
RUN_WORDS = 13
_UNSPACED = {
    WORD // 2: ("CJK ", "IDEOGRAPHIC ", "HIRAGANA", "KATAKANA", "BOPOMOFO", "YI "),
    WORD // 3: ("THAI ", "LAO ", "KHMER ", "MYANMAR "),
}
# Characters of these planes may be too new to have a name in this Python.
_IDEOGRAPH_PLANES = range(0x20000, 0x40000)


@cache
def weight_of(character: str) -> int:
    """The weight of a word that begins with this character."""
    name = "CJK " if ord(character) in _IDEOGRAPH_PLANES else unicodedata.name(character, "")
    return next((weight for weight, names in _UNSPACED.items() if name.startswith(names)), WORD)


@cache
def folded(character: str) -> str:
    """What a character is compared as. Spaces in it end a word."""
    kept = ""
    for part in unicodedata.normalize("NFKD", unicodedata.normalize("NFKD", character).casefold()):
        category = unicodedata.category(part)
        if category[0] in "LN" or category == "Mc" or ord(part) in _IDEOGRAPH_PLANES:
            kept += part if weight_of(part) == WORD else f" {part} "
        elif category not in ("Mn", "Me", "Cf"):
            kept += " "
    return kept


def words_of(text: str) -> list[str]:
    return "".join(map(folded, text)).split()


def runs_of(text: str, length: int) -> Iterator[str]:
    """What is looked for: each run of `length` words, or the whole of a shorter text."""
    words = words_of(text)
    weights = [weight_of(word[0]) for word in words]
    if WORD * min(FEWEST_WORDS, length) <= sum(weights) < WORD * length:
        yield " ".join(words)
    for stop in range(1, len(words) + 1):
        starts = (n for n in reversed(range(stop)) if sum(weights[n:stop]) >= WORD * length)
        if (start := next(starts, None)) is not None:
            yield " ".join(words[start:stop])


def shared_runs(document: str, text: str, length: int) -> set[str]:
    """The runs of a benchmark's text that a document holds."""
    words = f" {' '.join(words_of(document))} "
    return {run for run in runs_of(text, length) if f" {run} " in words}
