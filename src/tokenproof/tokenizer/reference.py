"""The reference for ids. For a tokenizer.json it is `tokenizers`, under either of its two APIs."""

import os
import threading
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any, Protocol

import tokenizers

from tokenproof.tokenizer.engine import Encoded, Engine
from tokenproof.tokenizer.tokenizer_file import TokenizerFile, bad_tokenizer

NAME = f"tokenizers {tokenizers.__version__}"
# Version 1 compiles a tokenizer before use, and is tens of times faster than version 0.
IS_COMPILED = hasattr(tokenizers.Tokenizer, "compile")
# Below this many ids a text, a Python list is cheaper than an array for each.
_SHORT_TEXT_IDS = 32
_LOADING = threading.RLock()


class Reference(Engine, Protocol):
    """The library whose ids are right by definition. `name` has its version."""

    def ids(self, text: str, template: bool = False) -> list[int]:
        """One text, the plain way. `template` adds what is put around it, such as [CLS]."""

    def vocabulary(self) -> dict[str, int]: ...

    def largest_id(self) -> int: ...

    def token_to_id(self, token: str) -> int | None: ...

    def id_to_token(self, number: int) -> str | None: ...

    def decode(self, ids: list[int]) -> str: ...


class JsonReference:
    """With `parse_special`, text such as <|endoftext|> becomes that token."""

    name = NAME

    def __init__(self, file: TokenizerFile, parse_special: bool) -> None:
        self._options: dict[str, bool] = {}
        self._file = file
        try:
            loaded: Any = tokenizers.Tokenizer.from_str(file.source)
            self._tokenizer = loaded.compile() if IS_COMPILED else loaded
            if IS_COMPILED:
                self._options = {"encode_special_tokens": not parse_special}
            else:
                self._tokenizer.encode_special_tokens = not parse_special
        except (KeyboardInterrupt, MemoryError):
            raise
        except BaseException as error:  # A Rust panic is no Exception.
            raise bad_tokenizer(file.path, f"{NAME} cannot load this file ({error}).") from None

    def ids(self, text: str, template: bool = False) -> list[int]:
        encoding = self._call(self._tokenizer.encode, text, template)
        return list(encoding.ids)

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

    def encode(self, texts: list[str]) -> Encoded:
        import numpy as np

        encodings = self.encodings(texts)
        if IS_COMPILED and sum(map(len, encodings)) > _SHORT_TEXT_IDS * len(texts):
            return Encoded.from_arrays([np.from_dlpack(each.ids_dlpack) for each in encodings])
        return Encoded.from_lists([each.ids for each in encodings])

    def vocabulary(self) -> dict[str, int]:
        return dict(self._tokenizer.get_vocab(with_added_tokens=True))

    def largest_id(self) -> int:
        """Asking the library for its whole vocabulary would take five times as long."""
        added = [entry["content"] for entry in self._file.section("added_tokens") or []]
        return max([self._file.largest_listed_id, *filter(None, map(self.token_to_id, added))])

    def token_to_id(self, token: str) -> int | None:
        found: int | None = self._tokenizer.token_to_id(token)
        return found

    def id_to_token(self, number: int) -> str | None:
        found: str | None = self._tokenizer.id_to_token(number)
        return found

    def decode(self, ids: list[int]) -> str:
        return str(self._tokenizer.decode(ids, skip_special_tokens=False))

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
                self._file.path, f"{NAME} cannot encode with it ({error})."
            ) from None


class Utf8Reference:
    """For `--tokenizer bytes`: a text's ids are its UTF-8."""

    name = "utf-8"

    def ids(self, text: str, template: bool = False) -> list[int]:
        return list(text.encode())

    def encode(self, texts: list[str]) -> Encoded:
        import numpy as np

        encoded = [text.encode() for text in texts]
        offsets = np.cumsum([0, *map(len, encoded)])
        return Encoded(np.frombuffer(b"".join(encoded), np.uint8), offsets)

    def vocabulary(self) -> dict[str, int]:
        return {}

    def largest_id(self) -> int:
        return 255

    def token_to_id(self, token: str) -> int | None:
        return None

    def id_to_token(self, number: int) -> str | None:
        return None

    def decode(self, ids: list[int]) -> str:
        """The usual delimiter, which no UTF-8 holds, is left out."""
        return bytes(ids).replace(b"\xff", b"").decode(errors="replace")


def load_reference(file: TokenizerFile | None, parse_special: bool) -> Reference:
    """Cached, so that forked workers find the one that their parent loaded."""
    with _LOADING:  # Another thread may be loading this very one.
        return _loaded_reference(file, parse_special)


@lru_cache(maxsize=2)
def _loaded_reference(file: TokenizerFile | None, parse_special: bool) -> Reference:
    if file is None:
        return Utf8Reference()
    return file.maker(parse_special) if file.maker else JsonReference(file, parse_special)
