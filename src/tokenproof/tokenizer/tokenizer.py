"""The tokenizer as the readers of stored ids need it: to encode, decode and spell tokens."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from numpy.typing import NDArray

from tokenproof.tokenizer.byte_level import bytes_of
from tokenproof.tokenizer.probes import probe_texts
from tokenproof.tokenizer.reference import Reference, load_reference
from tokenproof.tokenizer.shrink import shrink
from tokenproof.tokenizer.tokenizer_file import TokenizerFile
from tokenproof.tokenizer.vocabulary import (
    BYTE_DELIMITER,
    Vocabulary,
    added_tokens,
    byte_vocabulary,
    tokenizer_vocabulary,
)

_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
_PROBE = "Unbelievably, Zoë's 2 ferrymen left 東京 on Tuesday."
# A character has at most four bytes, and a few such characters may share their tokens.
_MOST_TOKENS_OF_A_PIECE = 16


@dataclass(frozen=True)
class Tokenizer:
    """Without a file, the ids are the bytes of UTF-8."""

    file: TokenizerFile | None
    # Whether text such as <|endoftext|> is encoded as that token.
    parse_special: bool = False

    @property
    def name(self) -> str:
        return self.file.name if self.file else "bytes"

    @property
    def reference(self) -> Reference:
        return load_reference(self.file, self.parse_special)

    @cached_property
    def size(self) -> int:
        """One more than the largest id."""
        return self.vocabulary("none").size

    @cached_property
    def added_ids(self) -> dict[int, str]:
        """The tokens that are matched whole, with their text."""
        return self._ids_of(added_tokens(self.file)) if self.file else {}

    @cached_property
    def special_ids(self) -> dict[int, str]:
        if self.file is None:
            return {BYTE_DELIMITER: ""}
        return self._ids_of(added_tokens(self.file, special_only=True))

    @cached_property
    def framing_ids(self) -> set[int]:
        """The special tokens that never stand for text, as the unknown one does."""
        return {number for number, token in self.special_ids.items() if "unk" not in token.lower()}

    def vocabulary(self, eot: str | int | None) -> Vocabulary:
        """What stands around each document, given the value of --eot."""
        if self.file is None:
            return byte_vocabulary(eot)
        return tokenizer_vocabulary(self.file, self.reference, eot)

    def encode(self, text: str) -> list[int]:
        return self.reference.ids(text)

    def decode(self, ids: list[int]) -> str:
        return self.reference.decode(ids)

    def can_decode(self, ids: NDArray[Any]) -> bool:
        return bool(ids.min(initial=0) >= 0 and int(ids.max(initial=0)) < self.size)

    def pieces(self, ids: list[int]) -> Iterator[tuple[str, slice]]:
        """Each token's text and place. Tokens that share a character make one piece."""
        context = done = 0
        for stop in range(1, len(ids) + 1):
            # Alone, a token may lose its leading space, so it is decoded after the one before.
            before = self.decode(ids[context:done])
            text = self.decode(ids[context:stop])
            is_open = text.endswith("\ufffd") and stop - done < _MOST_TOKENS_OF_A_PIECE
            if is_open and stop < len(ids):
                continue
            if text.startswith(before):
                yield text[len(before) :], slice(done, stop)
            else:
                yield self.decode(ids[done:stop]), slice(done, stop)
            context, done = done, stop

    def whole_characters(self, ids: list[int]) -> list[int]:
        """The start of a longer text, without the tokens of a last character that was cut."""
        for stop in range(len(ids), max(0, len(ids) - _MOST_TOKENS_OF_A_PIECE), -1):
            if not self.decode(ids[:stop]).endswith("\ufffd"):
                return ids[:stop]
        return ids

    def token_bytes(self) -> list[bytes] | None:
        """The bytes of each id. None if tokens are spelt in none of the usual ways."""
        if self.file is None:
            return [bytes([number]) for number in range(self.size)]
        probe = self.encode(_PROBE)
        tokens = [self.reference.id_to_token(number) or "" for number in probe]
        expected = re.findall(r"\w+", self.decode(probe))
        # Byte-level comes last, since it also reads SentencePiece's tokens right if they are ASCII.
        for spell in (_sentencepiece_bytes, _wordpiece_bytes, bytes_of):
            text = b"".join(map(spell, tokens)).decode(errors="replace")
            if re.findall(r"\w+", text) == expected:
                spelt = {n: spell(token) for token, n in self.reference.vocabulary().items()}
                spelt |= {number: token.encode() for number, token in self.added_ids.items()}
                return [spelt.get(number, b"") for number in range(self.size)]
        return None

    def difference(self, other: "Tokenizer") -> tuple[str, list[int], list[int]] | None:
        """The shortest text that was found to get other ids there, and the ids of both.

        The other may have more special tokens, as a checkpoint does that was given a pad token.
        """
        ours, theirs = self.reference, other.reference

        def differs(text: str) -> bool:
            return ours.ids(text, True) != theirs.ids(text, True)

        own, given = ours.vocabulary(), theirs.vocabulary()
        tokens = [*own, *(token for token, n in given.items() if n not in other.special_ids)]
        moved = [token for token in tokens if own.get(token) != given.get(token)]
        if failing := list(filter(differs, probe_texts(self.added_ids.values()))):
            text = shrink(min(failing, key=len), differs)
            return text, ours.ids(text, True), theirs.ids(text, True)
        for token in sorted(moved, key=len)[:1]:
            expected, actual = ([side[token]] if token in side else [] for side in (own, given))
            return token, expected, actual
        return None

    def _ids_of(self, tokens: list[str]) -> dict[int, str]:
        numbered = ((self.reference.token_to_id(token), token) for token in tokens)
        return {number: token for number, token in numbered if number is not None}


BYTES = Tokenizer(None)


def _sentencepiece_bytes(token: str) -> bytes:
    if found := _BYTE_TOKEN.fullmatch(token):
        return bytes.fromhex(found[1])
    return token.replace("▁", " ").encode()


def _wordpiece_bytes(token: str) -> bytes:
    return (token[2:] if token.startswith("##") else f" {token}").encode()
