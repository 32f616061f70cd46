"""The tokenizers that can be checked or compared with, behind one interface."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import cached_property
from typing import Any

from tokenproof.tokenizer import byte_level
from tokenproof.tokenizer.reference import IS_COMPILED, JsonReference
from tokenproof.tokenizer.tokenizer_file import TokenizerFile
from tokenproof.tokenizer.vocabulary import added_tokens

WORD_MARK = "▁"
# Put before a piece that only continues a word. Few vocabularies join it with what follows.
_STEM = "q"
_MOST_IDS_SHOWN = 64
_BYTE_TOKEN = re.compile("<0x([0-9A-F]{2})>")


class Implementation(ABC):
    """Text such as <|endoftext|> is read as that token, and nothing is added around a text."""

    # Its pipeline, where that can be described as a tokenizer.json.
    file: TokenizerFile | None = None
    is_unigram = False
    # Whether each call starts a program, so that trying many short texts in turn is slow.
    is_slow_to_start = False

    def __init__(self, name: str) -> None:
        self.name = name
        self._last: tuple[list[str], list[list[int]]] = ([], [])

    def encode_all(self, texts: list[str]) -> list[list[int]]:
        """Several checks ask for the same batch in turn, so the last is remembered."""
        if len(texts) == 1:
            return self._encode_all(texts)
        if texts != self._last[0]:
            self._last = texts, self._encode_all(texts)
        return self._last[1]

    def encode(self, text: str) -> list[int]:
        return self._encode_all([text])[0]

    def wrapped(self, text: str) -> list[int] | None:
        """With what it puts around a text by default, or None if that is left to the caller."""
        return None

    def example(self, text: str, ids: list[int] | None = None) -> dict[str, Any]:
        """A text and its tokens, as a finding shows them."""
        ids = (self.encode(text) if ids is None else ids)[:_MOST_IDS_SHOWN]
        return {"text": text, "ids": ids, "tokens": [self.tokens.get(number) for number in ids]}

    @cached_property
    def tokens(self) -> dict[int, str]:
        return {number: token for token, number in sorted(self.vocabulary.items())}

    @property
    def added(self) -> list[str]:
        """The tokens that are matched whole, before any other stage."""
        return added_tokens(self.file) if self.file else []

    @property
    def special(self) -> list[str]:
        return added_tokens(self.file, special_only=True) if self.file else self.added

    def spelling(self, token: str) -> str | None:
        """A text in which a token of the vocabulary is likely to be used."""
        if self.is_byte_level:
            return byte_level.text_around(byte_level.bytes_of(token.removesuffix("</w>")))
        if token.startswith("##") and len(token) > 2:
            return _STEM + token[2:]
        if self._marks_words and not token.startswith(WORD_MARK):
            token = _STEM + token
        return token.replace(WORD_MARK, " ").removesuffix("</w>")

    def spellings(self) -> Iterator[str]:
        added = set(self.added)
        return filter(None, (self.spelling(t) for t in self.tokens.values() if t not in added))

    @cached_property
    def is_byte_level(self) -> bool:
        if self.file is None:
            return byte_level.SYMBOLS[ord(" ")] in self.vocabulary
        stages = [*self.file.stages("normalizer"), *self.file.stages("pre_tokenizer")]
        return any(stage.get("type") == "ByteLevel" for stage in stages)

    @cached_property
    def _marks_words(self) -> bool:
        return WORD_MARK in self.vocabulary

    @cached_property
    @abstractmethod
    def vocabulary(self) -> dict[str, int]: ...

    @abstractmethod
    def decode(self, ids: list[int]) -> str: ...

    @abstractmethod
    def _encode_all(self, texts: list[str]) -> list[list[int]]: ...


class FromFile(Implementation):
    """A tokenizer.json in the `tokenizers` library."""

    file: TokenizerFile

    def __init__(self, name: str, file: TokenizerFile) -> None:
        super().__init__(name)
        self.file = file
        self.library = JsonReference(file, parse_special=True)
        self.is_unigram = _is_unigram(file)

    def wrapped(self, text: str) -> list[int]:
        return self.library.ids(text, template=True)

    @cached_property
    def vocabulary(self) -> dict[str, int]:
        return self.library.vocabulary()

    def decode(self, ids: list[int]) -> str:
        return self.decoder.decode(ids)

    @cached_property
    def decoder(self) -> JsonReference:
        """Version 1 ignores a byte-level model's decoder, which other readers of the file obey."""
        declared = [stage.get("type") for stage in self.file.stages("decoder")]
        if not (IS_COMPILED and self.is_byte_level) or declared == ["ByteLevel"]:
            return self.library
        words = {"type": "WordLevel", "vocab": self.vocabulary, "unk_token": min(self.vocabulary)}
        plain = self.file.with_sections(model=words, normalizer=None, pre_tokenizer=None)
        return JsonReference(plain, parse_special=True)

    def _encode_all(self, texts: list[str]) -> list[list[int]]:
        return [encoding.ids for encoding in self.library.encodings(texts)]


class FromTransformers(Implementation):
    def __init__(self, name: str, tokenizer: Any, file: TokenizerFile | None) -> None:
        super().__init__(name)
        self.tokenizer = tokenizer
        self.file = file
        self.is_unigram = file is not None and _is_unigram(file)

    def wrapped(self, text: str) -> list[int]:
        return list(self.tokenizer(text, verbose=False)["input_ids"])

    @property
    def added(self) -> list[str]:
        return list(self.tokenizer.get_added_vocab())

    @cached_property
    def vocabulary(self) -> dict[str, int]:
        return dict(self.tokenizer.get_vocab())

    def decode(self, ids: list[int]) -> str:
        return str(self.tokenizer.decode(ids))

    def _encode_all(self, texts: list[str]) -> list[list[int]]:
        options = {"add_special_tokens": False, "return_attention_mask": False, "verbose": False}
        return list(self.tokenizer(texts, **options)["input_ids"])


def spelt_text(tokens: list[str], is_byte_level: bool) -> str:
    """What tokens spell, whatever a decoder would make of them."""
    if is_byte_level:
        parts = [byte_level.bytes_of(token.removesuffix("</w>")) for token in tokens]
    else:
        parts = list(map(_plain_bytes, tokens))
    return b"".join(parts).decode(errors="replace")


def _plain_bytes(token: str) -> bytes:
    if found := _BYTE_TOKEN.fullmatch(token):
        return bytes.fromhex(found[1])
    return token.removeprefix("##").removesuffix("</w>").replace(WORD_MARK, " ").encode()


def _is_unigram(file: TokenizerFile) -> bool:
    # Older files name no type.
    return file.model_setting("type") == "Unigram" or file.model_setting("unk_id") is not None
