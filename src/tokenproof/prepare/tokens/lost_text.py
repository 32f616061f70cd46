"""Noticing text that the tokenizer drops, or turns into its unknown token."""

import sys

import msgspec
import numpy as np

from tokenproof.base.findings import Finding, Where
from tokenproof.base.wording import count, listing, quoted
from tokenproof.tokenizer.byte_level import SYMBOLS, USED_BY_UTF8
from tokenproof.tokenizer.characters import codes_beyond_ascii
from tokenproof.tokenizer.engine import Encoded
from tokenproof.tokenizer.shrink import shrink
from tokenproof.tokenizer.tokenizer import Tokenizer
from tokenproof.tokenizer.tokenizer_file import TokenizerFile
from tokenproof.tokenizer.vocabulary import unknown_id

_UNTRIED, _KEPT, _DROPPED = range(3)
_MOST_CHARACTERS_SHOWN = 8
_HINT = "`tokenproof check tokenizer NAME --text INPUT` shows what is lost, and in which stage."


class LossWatch:
    """Each distinct character is tried once. Spacing and case are not counted as loss."""

    def __init__(self, file: TokenizerFile, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._is_lossless = _keeps_every_byte(file, tokenizer)
        if self._is_lossless:
            return
        self._unknown = unknown_id(file, tokenizer)
        self._fates = np.zeros(sys.maxunicode + 1, np.uint8)
        self._dropped_ascii = [c for c in map(chr, range(128)) if self._is_dropped(c)]

    def count(self, texts: list[str], encoded: Encoded) -> "Losses":
        if self._is_lossless:
            return Losses()
        return Losses(*self._dropped(texts), *self._unknowns(texts, encoded))

    def _dropped(self, texts: list[str]) -> tuple[int, str]:
        codes = codes_beyond_ascii(texts)
        for code in np.unique(codes[self._fates.take(codes) == _UNTRIED]).tolist():
            self._fates[code] = _DROPPED if self._is_dropped(chr(code)) else _KEPT
        lost = codes[self._fates.take(codes) == _DROPPED]
        characters, number = list(map(chr, np.unique(lost).tolist())), len(lost)
        joined = "".join(texts).encode() if self._dropped_ascii else b""
        for character in self._dropped_ascii:
            if character.encode() in joined:
                characters.append(character)
                number += joined.count(character.encode())
        return number, _first_kinds("".join(characters))

    def _unknowns(self, texts: list[str], encoded: Encoded) -> tuple[int, str]:
        if self._unknown is None:  # NumPy would compare each id with None, slowly.
            return 0, ""
        places = np.flatnonzero(encoded.ids == self._unknown)
        if not len(places):
            return 0, ""
        text = texts[np.searchsorted(encoded.offsets, places[0], side="right") - 1]
        example = shrink(text, lambda text: self._unknown in self._tokenizer.encode(text))
        return len(places), example[:200]

    def _is_dropped(self, character: str) -> bool:
        if character.isspace():
            return False
        ids = self._tokenizer.encode
        # Test it in a word too: some normalizers drop a lone mark, but keep it after a letter.
        return ids(f"1 a{character} 1") == ids("1 a 1") and ids(character) in (ids(""), ids(" "))


class Losses(msgspec.Struct):
    """How many characters were dropped and how many tokens are unknown, with examples."""

    dropped: int = 0
    dropped_kinds: str = ""
    unknown: int = 0
    unknown_example: str = ""

    def add(self, other: "Losses") -> None:
        self.dropped += other.dropped
        self.dropped_kinds = _first_kinds(self.dropped_kinds + other.dropped_kinds)
        self.unknown += other.unknown
        self.unknown_example = self.unknown_example or other.unknown_example

    def findings(self, file: TokenizerFile | None) -> list[Finding]:
        messages = {}
        if self.dropped:
            kinds = listing(f"U+{ord(character):04X}" for character in self.dropped_kinds)
            messages["text-dropped"] = (
                f"The tokenizer dropped {count(self.dropped, 'character')} of the text, "
                f"such as {kinds}."
            )
        if self.unknown:
            messages["unknown-tokens"] = (
                f"The output holds {count(self.unknown, 'unknown token')}, the first for "
                f"{quoted(self.unknown_example)}. That text is lost."
            )
        where = Where(file.name) if file else None
        return [
            Finding(code, "warning", text, where, hint=_HINT) for code, text in messages.items()
        ]


def _first_kinds(characters: str) -> str:
    return "".join(sorted(set(characters))[:_MOST_CHARACTERS_SHOWN])


def _keeps_every_byte(file: TokenizerFile, tokenizer: Tokenizer) -> bool:
    stages = file.stages("pre_tokenizer")
    return (
        any(stage.get("type") == "ByteLevel" for stage in stages)
        and all(stage.get("behavior") != "Removed" for stage in stages)
        and all(stage.get("type") == "NFC" for stage in file.stages("normalizer"))
        and all(tokenizer.token_to_id(SYMBOLS[byte]) is not None for byte in USED_BY_UTF8)
    )
