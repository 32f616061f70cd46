"""What a vocabulary's tokens spell, under each of the usual conventions."""

import re
from collections.abc import Iterator

from tokenproof.tokenizer import byte_level
from tokenproof.tokenizer.tokenizer import Tokenizer

WORD_MARK = "▁"
# Put before a piece that only continues a word. Few vocabularies join it with what follows.
_STEM = "q"
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
_PROBE = "Unbelievably, Zoë's 2 ferrymen left 東京 on Tuesday."


def token_bytes(tokenizer: Tokenizer) -> list[bytes] | None:
    """The bytes of each id. None if tokens are spelt in none of the usual ways."""
    if tokenizer.file is None:
        return [bytes([number]) for number in range(tokenizer.size)]
    probe = tokenizer.encode(_PROBE)
    tokens = [tokenizer.id_to_token(number) or "" for number in probe]
    expected = re.findall(r"\w+", tokenizer.decode(probe))
    # Byte-level comes last, since it also reads SentencePiece's tokens right if they are ASCII.
    for spell in (sentencepiece_bytes, _wordpiece_bytes, byte_level.bytes_of):
        text = b"".join(map(spell, tokens)).decode(errors="replace")
        if re.findall(r"\w+", text) == expected:
            spelt = {n: spell(token) for token, n in tokenizer.vocabulary.items()}
            spelt |= {number: token.encode() for number, token in tokenizer.added_ids.items()}
            return [spelt.get(number, b"") for number in range(tokenizer.size)]
    return None


def spelling(tokenizer: Tokenizer, token: str) -> str | None:
    """A text in which a token of the vocabulary is likely to be used."""
    if tokenizer.is_byte_level:
        return byte_level.text_around(byte_level.bytes_of(token.removesuffix("</w>")))
    if token.startswith("##") and len(token) > 2:
        return _STEM + token[2:]
    if WORD_MARK in tokenizer.vocabulary and not token.startswith(WORD_MARK):
        token = _STEM + token
    return token.replace(WORD_MARK, " ").removesuffix("</w>")


def spellings(tokenizer: Tokenizer) -> Iterator[str]:
    added = set(tokenizer.added)
    return filter(
        None, (spelling(tokenizer, t) for t in tokenizer.tokens.values() if t not in added)
    )


def spelt_text(tokens: list[str], is_byte_level: bool) -> str:
    """What tokens spell, whatever a decoder would make of them."""
    if is_byte_level:
        parts = [byte_level.bytes_of(token.removesuffix("</w>")) for token in tokens]
    else:
        parts = list(map(_plain_bytes, tokens))
    return b"".join(parts).decode(errors="replace")


def _plain_bytes(token: str) -> bytes:
    return sentencepiece_bytes(token.removeprefix("##").removesuffix("</w>"))


def sentencepiece_bytes(token: str) -> bytes:
    if found := _BYTE_TOKEN.fullmatch(token):
        return bytes.fromhex(found[1])
    return token.replace("▁", " ").encode()


def _wordpiece_bytes(token: str) -> bytes:
    return (token[2:] if token.startswith("##") else f" {token}").encode()
