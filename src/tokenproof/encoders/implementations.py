"""The tokenizers that can be checked or compared with, behind one interface."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import cached_property
from typing import Any

from tokenproof.encoders import byte_level
from tokenproof.encoders.reference import IS_COMPILED, Reference
from tokenproof.encoders.tokenizer_file import TokenizerFile
from tokenproof.encoders.vocabulary import added_tokens

WORD_MARK = "▁"
# Put before a piece that only continues a word. Few vocabularies join it with what follows.
_STEM = "q"
_MOST_IDS_SHOWN = 64


class Implementation(ABC):
    """Text such as <|endoftext|> is read as that token, and nothing is added around a text."""

    # Its pipeline, where that can be described as a tokenizer.json.
    file: TokenizerFile | None = None
    is_unigram = False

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
        self.library = Reference(file, parse_special=True)
        self.is_unigram = _is_unigram(file)

    def wrapped(self, text: str) -> list[int]:
        return self.library.ids(text, template=True)

    @cached_property
    def vocabulary(self) -> dict[str, int]:
        return self.library.vocabulary()

    def decode(self, ids: list[int]) -> str:
        return self.decoder.decode(ids)

    @cached_property
    def decoder(self) -> Reference:
        """Version 1 ignores a byte-level model's decoder, which other readers of the file obey."""
        declared = [stage.get("type") for stage in self.file.stages("decoder")]
        if not (IS_COMPILED and self.is_byte_level) or declared == ["ByteLevel"]:
            return self.library
        words = {"type": "WordLevel", "vocab": self.vocabulary, "unk_token": min(self.vocabulary)}
        plain = self.file.with_sections(model=words, normalizer=None, pre_tokenizer=None)
        return Reference(plain, parse_special=True)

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


class FromSentencePiece(Implementation):
    """It reads special-token text as plain text."""

    is_unigram = True

    def __init__(self, name: str, processor: Any) -> None:
        super().__init__(name)
        self.processor = processor
        # Its own ids to those of the tokenizer that it is compared with.
        self._renumbered: dict[int, int] = {}

    def follow_fairseq_numbering(self, other: Implementation) -> int | None:
        """fairseq puts its own specials first and moves every piece up. Returns by how much."""
        if not (other.tokens.get(0, "").startswith("<s>") and other.tokens.get(1) == "<pad>"):
            return None
        theirs, own = other.vocabulary, self.processor
        shifts = {
            theirs.get(token, -1) - number
            for token, number in self.vocabulary.items()
            if not (own.is_control(number) or own.is_unknown(number))
        }
        if len(shifts) != 1 or (shift := shifts.pop()) <= 0:
            return None
        self._renumbered = {n: theirs.get(token, -1) for token, n in self.vocabulary.items()}
        self.vocabulary = {token: self._renumbered[n] for token, n in self.vocabulary.items()}
        self.tokens = {number: token for token, number in self.vocabulary.items()}
        return shift

    def without_unknown_words(self, text: str) -> str:
        unknown, encode = self.processor.unk_id(), self.processor.encode
        return re.sub(r"[^ \n]+", lambda word: "a" if unknown in encode(word[0]) else word[0], text)

    @cached_property
    def vocabulary(self) -> dict[str, int]:
        numbers = range(self.processor.get_piece_size())
        return dict(zip(self.processor.id_to_piece(list(numbers)), numbers, strict=True))

    def decode(self, ids: list[int]) -> str:
        return str(self.processor.decode([self.tokens[number] for number in ids]))

    def _encode_all(self, texts: list[str]) -> list[list[int]]:
        each: list[list[int]] = self.processor.encode(texts, num_threads=1)
        return [[self._renumbered[n] for n in ids] for ids in each] if self._renumbered else each


class FromTiktoken(Implementation):
    def __init__(self, name: str, encoding: Any) -> None:
        super().__init__(name)
        self._encoding = encoding

    @property
    def added(self) -> list[str]:
        return sorted(self._encoding.special_tokens_set)

    @cached_property
    def vocabulary(self) -> dict[str, int]:
        number_of = self._encoding.encode_single_token
        spelt = {
            "".join([byte_level.SYMBOLS[byte] for byte in token]): number_of(token)
            for token in self._encoding.token_byte_values()
        }
        return spelt | {token: number_of(token) for token in self.added}

    def decode(self, ids: list[int]) -> str:
        return str(self._encoding.decode(ids))

    def _encode_all(self, texts: list[str]) -> list[list[int]]:
        return [self._encoding.encode(text, allowed_special="all") for text in texts]


def _is_unigram(file: TokenizerFile) -> bool:
    # Older files name no type.
    return file.model_setting("type") == "Unigram" or file.model_setting("unk_id") is not None
