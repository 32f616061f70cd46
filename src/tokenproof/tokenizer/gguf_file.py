"""The header of a GGUF file, which holds the model's tokenizer. No weights are read.

The `gguf` package is not used, since it refuses a whole file for one kind of tensor that it does
not know.
"""

import os
import struct
from enum import IntEnum
from pathlib import Path
from typing import Annotated, Any, BinaryIO

import msgspec

from tokenproof.base.files import system_errors
from tokenproof.base.findings import Error, Where

MAGIC = b"GGUF"
_MOST_HEADER_BYTES = 256_000_000
_MOST_ITEMS = 4_000_000
# By the number of each type: its code for `struct`, or none for a string or an array.
_NUMBERS = dict(enumerate("BbHhIif?")) | {10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_EMBEDDINGS = "token_embd.weight"


class TokenType(IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


class GgufTokenizer(msgspec.Struct):
    """The entries under `tokenizer.ggml`, and some others. `model` is "gpt2" for byte-level BPE."""

    model: str
    tokens: Annotated[list[str], msgspec.Meta(min_length=1)]
    token_type: list[int] = []
    merges: list[str] = []
    # The name of the pattern by which llama.cpp splits text into words.
    pre: str | None = None
    bos_token_id: int | None = None
    eot_token_id: int | None = None
    eom_token_id: int | None = None
    eos_token_id: int | None = None
    padding_token_id: int | None = None
    add_bos_token: bool | None = None
    add_eos_token: bool | None = None
    chat_template: str | None = None
    embedding_rows: int | None = None
    # The entries that are not the tokenizer's.
    settings: dict[str, Any] = {}


def is_gguf(path: Path) -> bool:
    with system_errors(path), path.open("rb") as file:
        return file.read(len(MAGIC)) == MAGIC


def read_gguf(path: Path) -> GgufTokenizer:
    hint = "Get a whole copy. Of a model in several parts, name the first."
    try:
        with system_errors(path), path.open("rb") as file:
            entries, shapes = _Header(file).read()
    except ValueError as error:
        cause = f"This GGUF file cannot be read: {error}."
        raise Error("bad-tokenizer", cause, Where(str(path)), hint) from None
    own = {
        key.removeprefix("tokenizer.").removeprefix("ggml."): value
        for key, value in entries.items()
        if key.startswith("tokenizer.")
    }
    rows = shapes[_EMBEDDINGS][-1] if shapes.get(_EMBEDDINGS) else None
    settings = {key: value for key, value in entries.items() if not key.startswith("tokenizer.")}
    try:
        return msgspec.convert(own | {"embedding_rows": rows, "settings": settings}, GgufTokenizer)
    except msgspec.ValidationError as error:
        cause = f"This GGUF file holds no whole tokenizer ({error})."
        raise Error("bad-tokenizer", cause, Where(str(path)), hint) from None


class _Header:
    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._left = min(os.fstat(file.fileno()).st_size, _MOST_HEADER_BYTES)
        self._items_left = _MOST_ITEMS

    def read(self) -> tuple[dict[str, Any], dict[str, list[int]]]:
        """The entries, and the shape of each tensor."""
        self._take(len(MAGIC))
        if self._number("I") not in (2, 3):
            raise ValueError("only versions 2 and 3 are known, in little-endian order")
        tensors, pairs = self._count(), self._count()
        entries = {self._string(): self._value(self._number("I")) for _ in range(pairs)}
        shapes = {}
        for _ in range(tensors):
            name = self._string()
            shapes[name] = self._numbers("Q", self._count("I"))
            self._numbers("I", 3)  # Its type, and its place in the file.
        return entries, shapes

    def _value(self, kind: int) -> Any:
        if kind != _ARRAY:
            return self._values(kind, 1)[0]
        return self._values(self._number("I"), self._count())

    def _values(self, kind: int, count: int) -> list[Any]:
        if kind == _STRING:
            return [self._string() for _ in range(count)]
        if kind not in _NUMBERS:
            raise ValueError(f"an entry has type {kind}, which llama.cpp does not read there")
        return self._numbers(_NUMBERS[kind], count)

    def _string(self) -> str:
        return self._take(self._number("Q")).decode(errors="backslashreplace")

    def _count(self, code: str = "Q") -> int:
        self._items_left -= (count := int(self._number(code)))
        if self._items_left < 0:
            raise ValueError(f"its header lists more than {_MOST_ITEMS:,} items")
        return count

    def _number(self, code: str) -> Any:
        return self._numbers(code, 1)[0]

    def _numbers(self, code: str, count: int) -> list[Any]:
        layout = f"<{count}{code}"
        return list(struct.unpack(layout, self._take(struct.calcsize(layout))))

    def _take(self, size: int) -> bytes:
        if size > self._left:
            raise ValueError("its header is cut short, or is longer than 256 MB")
        self._left -= size
        return self._file.read(size)
