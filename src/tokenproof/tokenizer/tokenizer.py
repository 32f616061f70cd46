"""The one interface of all tokenizers, whichever library runs them."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

from tokenproof.tokenizer import byte_level
from tokenproof.tokenizer.engine import Encoded
from tokenproof.tokenizer.probes import probe_texts
from tokenproof.tokenizer.shrink import shrink
from tokenproof.tokenizer.tokenizer_file import TokenizerFile

if TYPE_CHECKING:
    from numpy.typing import NDArray

BYTE_DELIMITER = 255
_MOST_IDS_SHOWN = 64
# A character has at most four bytes, and a few such characters may share their tokens.
_MOST_TOKENS_OF_A_PIECE = 16


class Tokenizer(ABC):
    """A tokenizer in its own library. It is the reference that a fast engine is compared with."""

    # The library that runs it, with its version.
    library: str
    # Its pipeline, where that can be described as a tokenizer.json.
    file: TokenizerFile | None = None
    # Whether text such as <|endoftext|> is encoded as that token.
    parse_special = True
    # False if its library leaves it to the caller to put BOS and its like around a text.
    has_template = True
    # Whether each call starts a program, so that trying many short texts in turn is slow.
    is_slow_to_start = False

    def __init__(self, name: str) -> None:
        self.name = name
        self._last: tuple[list[str], list[list[int]]] = ([], [])

    @cached_property
    @abstractmethod
    def vocabulary(self) -> dict[str, int]: ...

    @abstractmethod
    def decode(self, ids: list[int]) -> str: ...

    @abstractmethod
    def encode_in_template(self, text: str) -> list[int]:
        """With what is put around a text, such as BOS or [CLS]."""

    @abstractmethod
    def _encode_all(self, texts: list[str]) -> list[list[int]]: ...

    def load(self) -> Self:
        """Do now whatever the first use would have to wait for."""
        return self

    def encode(self, text: str) -> list[int]:
        return self._encode_all([text])[0]

    def encode_batch(self, texts: list[str]) -> Encoded:
        return Encoded.from_lists(self._encode_all(texts))

    def encode_all(self, texts: list[str]) -> list[list[int]]:
        """The ids of each text. The last batch is cached, since several checks ask for the same."""
        if len(texts) == 1:
            return self._encode_all(texts)
        if texts != self._last[0]:
            self._last = texts, self._encode_all(texts)
        return self._last[1]

    def wrapped(self, text: str) -> list[int] | None:
        """The ids with BOS and its like, as the library gives them. None without a template."""
        return self.encode_in_template(text) if self.has_template else None

    def token_to_id(self, token: str) -> int | None:
        return self.vocabulary.get(token)

    def id_to_token(self, number: int) -> str | None:
        return self.tokens.get(number)

    @cached_property
    def size(self) -> int:
        """One more than the largest id."""
        return max(self.vocabulary.values()) + 1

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
        return self.file.added_tokens() if self.file else []

    @property
    def special(self) -> list[str]:
        return self.file.added_tokens(special_only=True) if self.file else self.added

    @cached_property
    def added_ids(self) -> dict[int, str]:
        return self._ids_of(self.added)

    @cached_property
    def special_ids(self) -> dict[int, str]:
        return self._ids_of(self.special)

    @cached_property
    def framing_ids(self) -> set[int]:
        """The ids of the special tokens, except the unknown token, which stands for text."""
        return {number for number, token in self.special_ids.items() if "unk" not in token.lower()}

    @cached_property
    def is_unigram(self) -> bool:
        if self.file is None:
            return False
        # Older files name no type.
        has_unknown_id = self.file.model_setting("unk_id") is not None
        return has_unknown_id or self.file.model_setting("type") == "Unigram"

    @cached_property
    def is_byte_level(self) -> bool:
        if self.file is None:
            return byte_level.SYMBOLS[ord(" ")] in self.vocabulary
        stages = [*self.file.stages("normalizer"), *self.file.stages("pre_tokenizer")]
        return any(stage.get("type") == "ByteLevel" for stage in stages)

    def can_decode(self, ids: "NDArray[Any]") -> bool:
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

    def difference(self, other: "Tokenizer") -> tuple[str, list[int], list[int]] | None:
        """The shortest text found on which the two tokenizers differ, and the ids from each.

        The other may have more special tokens, as a checkpoint does that was given a pad token.
        """
        ours, theirs = self.encode_in_template, other.encode_in_template

        def differs(text: str) -> bool:
            return ours(text) != theirs(text)

        own, given = self.vocabulary, other.vocabulary
        tokens = [*own, *(token for token, n in given.items() if n not in other.special_ids)]
        moved = [token for token in tokens if own.get(token) != given.get(token)]
        if failing := list(filter(differs, probe_texts(self.added_ids.values()))):
            text = shrink(min(failing, key=len), differs)
            return text, ours(text), theirs(text)
        for token in sorted(moved, key=len)[:1]:
            expected, actual = ([side[token]] if token in side else [] for side in (own, given))
            return token, expected, actual
        return None

    def _ids_of(self, tokens: list[str]) -> dict[int, str]:
        numbered = ((self.token_to_id(token), token) for token in tokens)
        return {number: token for number, token in numbered if number is not None}


class ByteTokenizer(Tokenizer):
    """For `--tokenizer bytes`: a text's ids are its UTF-8."""

    library = "utf-8"

    def __init__(self) -> None:
        super().__init__("bytes")
        self.size, self.special_ids = 256, {BYTE_DELIMITER: ""}

    @cached_property
    def vocabulary(self) -> dict[str, int]:
        return {}

    def encode_in_template(self, text: str) -> list[int]:
        return self.encode(text)

    def encode_batch(self, texts: list[str]) -> Encoded:
        import numpy as np

        encoded = [text.encode() for text in texts]
        offsets = np.cumsum([0, *map(len, encoded)])
        return Encoded(np.frombuffer(b"".join(encoded), np.uint8), offsets)

    def decode(self, ids: list[int]) -> str:
        """The usual delimiter, which no UTF-8 holds, is left out."""
        return bytes(ids).replace(b"\xff", b"").decode(errors="replace")

    def _encode_all(self, texts: list[str]) -> list[list[int]]:
        return [list(text.encode()) for text in texts]


BYTES = ByteTokenizer()
