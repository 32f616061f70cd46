"""The texts on which a tokenizer is tried."""

import random
from collections.abc import Sequence
from itertools import product
from typing import Any

from tokenproof.tokenizer.probes import probe_texts
from tokenproof.tokenizer.spelling import spelling, spellings
from tokenproof.tokenizer.tokenizer import Tokenizer
from tokenproof.tokenizer.tokenizer_file import merges_of

SENTENCE = "Good morning! The ferry is done loading, so let me know what you need."

_SPELLINGS_IN_TEXT = 64
_RANDOM_JOINS = 4_000
_MOST_SUSPECTS = 40
_NEIGHBOURS = 300
# Longer than what the shared probes reach, for a loader that truncates by itself.
_LONG_TEXT = "word " * 9_000


def fixed_probes(sides: Sequence[Tokenizer]) -> list[str]:
    added = list(dict.fromkeys(token for side in sides for token in side.added))
    return list(dict.fromkeys([SENTENCE, *probe_texts(added), *added, _LONG_TEXT]))


def vocabulary_probes(sides: Sequence[Tokenizer]) -> list[str]:
    """Every token of every side, so that one lost merge shows, and tokens run together."""
    distinct = [side for n, side in enumerate(sides) if not _repeats(side, sides[:n])]
    spelt = list(dict.fromkeys(text for side in distinct for text in spellings(side)))
    if not spelt:
        return []
    draw = random.Random(0)
    joins = ["".join(draw.choices(spelt, k=3)) for _ in range(_RANDOM_JOINS)]
    # Texts are joined with line breaks, which would merge with white space at their edges.
    alone = [text for text in spelt if text[-1].isspace() or text[0] in "\r\n"]
    grouped = [text for text in spelt if not (text[-1].isspace() or text[0] in "\r\n")] + joins
    starts = range(0, len(grouped), _SPELLINGS_IN_TEXT)
    return alone + ["\n".join(grouped[start : start + _SPELLINGS_IN_TEXT]) for start in starts]


def contest_probes(one: Tokenizer, other: Tokenizer) -> list[str]:
    """Tokens whose rank or score differs, beside others that compete for their characters."""
    if (
        not (one.file and other.file)
        or one.file.sections()["model"] == other.file.sections()["model"]
    ):
        return []
    ranked = [_ranked(side.file.section("model")) for side in (one, other) if side.file]
    changed = [pair for pair in zip(*ranked, strict=False) if pair[0] != pair[1]]
    tokens = dict.fromkeys(entry[0] for pair in changed[:_MOST_SUSPECTS] for entry in pair)
    suspects = [text for token in tokens if (text := spelling(one, token))]
    common = [text for token, _ in ranked[0][:_NEIGHBOURS] if (text := spelling(one, token))]
    neighbours = [*suspects, *common, *map(chr, range(32, 127))]
    return [
        "\n".join(a + b for near in neighbours for a, b in product((suspect, near), repeat=2))
        for suspect in suspects
    ]


def _repeats(side: Tokenizer, earlier: Sequence[Tokenizer]) -> bool:
    return any(side.vocabulary == other.vocabulary for other in earlier)


def _ranked(model: dict[str, Any]) -> list[tuple[str, Any]]:
    """Each merge's token with its parts, or each Unigram piece with its score."""
    if isinstance(model.get("vocab"), list):
        return [(piece, round(score, 4)) for piece, score in model["vocab"]]
    return [("".join(parts), parts) for parts in merges_of(model)]
