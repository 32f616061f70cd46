"""A tokenizer.json in the `tokenizers` library, under either of its two APIs."""

import os
import threading
from contextlib import suppress
from functools import cached_property, lru_cache, partial
from typing import Any, Self

import tokenizers

from tokenproof.tokenizer.engine import Encoded
from tokenproof.tokenizer.tokenizer import BYTES, Tokenizer
from tokenproof.tokenizer.tokenizer_file import TokenizerFile, bad_tokenizer

NAME = f"tokenizers {tokenizers.__version__}"
# Version 1 compiles a tokenizer before use, and is tens of times faster than version 0.
IS_COMPILED = hasattr(tokenizers.Tokenizer, "compile")
# Below this many ids a text, a Python list is cheaper than an array for each.
_SHORT_TEXT_IDS = 32
_LOADING = threading.RLock()


class JsonTokenizer(Tokenizer):
    """A tokenizer.json. It is loaded into the library on first use."""

    library = NAME
    file: TokenizerFile

    def __init__(self, file: TokenizerFile, parse_special: bool = True, name: str = "") -> None:
        super().__init__(name or file.name)
        self.file, self.parse_special = file, parse_special
        self._options = {"encode_special_tokens": not parse_special} if IS_COMPILED else {}
        self._loaded: Any = None

    def __reduce__(self) -> tuple[Any, ...]:
        return tokenizer_of, (self.file, self.parse_special)

    def load(self) -> Self:
        with _LOADING:  # Another thread may be loading this very one.
            if self._loaded is None:
                self._loaded = _loaded(self.file, self.parse_special)
        return self

    @property
    def _tokenizer(self) -> Any:
        return self.load()._loaded if self._loaded is None else self._loaded

    def encode(self, text: str) -> list[int]:
        return list(self._call(self._tokenizer.encode, text, False).ids)

    def encode_in_template(self, text: str) -> list[int]:
        return list(self._call(self._tokenizer.encode, text, True).ids)

    def _encode_all(self, texts: list[str]) -> list[list[int]]:
        return [encoding.ids for encoding in self.encodings(texts)]

    @property
    def decoder(self) -> "JsonTokenizer":
        return self._declared_decoder or self

    @cached_property
    def _declared_decoder(self) -> "JsonTokenizer | None":
        """Version 1 ignores a byte-level model's decoder, which other readers of the file obey."""
        declared = [stage.get("type") for stage in self.file.stages("decoder")]
        if not (IS_COMPILED and self.is_byte_level) or declared == ["ByteLevel"]:
            return None
        words = {"type": "WordLevel", "vocab": self.vocabulary, "unk_token": min(self.vocabulary)}
        plain = self.file.with_sections(model=words, normalizer=None, pre_tokenizer=None)
        return JsonTokenizer(plain)

    def pair(self, first: str, second: str) -> tuple[list[int], list[int]]:
        """The ids and the type ids of two texts in the template."""
        [encoding] = self._call(self._tokenizer.encode_batch, [(first, second)], True)
        return list(encoding.ids), list(encoding.type_ids)

    def encodings(self, texts: list[str]) -> list[Any]:
        """Many texts at once, without the template."""
        if not IS_COMPILED:
            return list(self._call(self._tokenizer.encode_batch_fast, texts, False))
        if os.environ.get("TOKENIZERS_PARALLELISM") == "false":
            tokenizers.set_max_threads(1)  # Version 1 no longer reads the variable.
        return list(self._call(self._tokenizer.encode_batch, texts, False))

    def encode_batch(self, texts: list[str]) -> Encoded:
        import numpy as np

        encodings = self.encodings(texts)
        if IS_COMPILED and sum(map(len, encodings)) > _SHORT_TEXT_IDS * len(texts):
            return Encoded.from_arrays([np.from_dlpack(each.ids_dlpack) for each in encodings])
        return Encoded.from_lists([each.ids for each in encodings])

    @cached_property
    def vocabulary(self) -> dict[str, int]:
        return dict(self._tokenizer.get_vocab(with_added_tokens=True))

    @cached_property
    def size(self) -> int:
        """One more than the largest id. This is five times faster than listing the vocabulary."""
        added = filter(None, map(self.token_to_id, self.added))
        return 1 + max([self.file.largest_listed_id, *added, *self.encode_in_template("")])

    def token_to_id(self, token: str) -> int | None:
        found: int | None = self._tokenizer.token_to_id(token)
        return found

    def id_to_token(self, number: int) -> str | None:
        found: str | None = self._tokenizer.id_to_token(number)
        return found

    def decode(self, ids: list[int]) -> str:
        return str(self.decoder._tokenizer.decode(ids, skip_special_tokens=False))

    def streamed(self, ids: list[int]) -> str:
        """What the library's incremental decoder gives, up to where it raises if it does."""
        if IS_COMPILED:
            step = self._tokenizer.decode_stream(skip_special_tokens=False).step
        else:
            stream = tokenizers.decoders.DecodeStream(skip_special_tokens=False)
            step = partial(stream.step, self._tokenizer)
        shown = []
        with suppress(Exception):
            for number in ids:
                shown.append(step(number) or "")
        return "".join(shown)

    def _call(self, encode: Any, inputs: object, template: bool) -> Any:
        try:
            return encode(inputs, add_special_tokens=template, **self._options)
        except (KeyboardInterrupt, MemoryError):
            raise
        except BaseException as error:  # Such as a missing unknown token, met only now.
            raise bad_tokenizer(
                self.file.path, f"{NAME} cannot encode with it ({error})."
            ) from None


def _loaded(file: TokenizerFile, parse_special: bool) -> Any:
    try:
        loaded: Any = tokenizers.Tokenizer.from_str(file.source)
        if IS_COMPILED:
            return loaded.compile()
    except (KeyboardInterrupt, MemoryError):
        raise
    except BaseException as error:  # A Rust panic is no Exception.
        raise bad_tokenizer(file.path, f"{NAME} cannot load this file ({error}).") from None
    loaded.encode_special_tokens = not parse_special
    return loaded


def tokenizer_of(file: TokenizerFile | None, parse_special: bool = False) -> Tokenizer:
    """Cached, so that forked workers find the one that their parent loaded. None means bytes."""
    return BYTES if file is None else _cached(file, parse_special)


@lru_cache(maxsize=2)
def _cached(file: TokenizerFile, parse_special: bool) -> Tokenizer:
    tokenizer: Tokenizer = (file.maker or JsonTokenizer)(file, parse_special)
    return tokenizer
