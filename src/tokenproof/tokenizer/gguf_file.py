"""The header of a GGUF file, which holds the model's tokenizer and the places of its tensors.

The reader of the `gguf` package is not used, since it refuses a whole file for one kind of tensor
that it does not know.
"""

import os
import struct
from enum import IntEnum
from pathlib import Path
from typing import Annotated, Any, BinaryIO, NamedTuple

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
_WHOLE_COPY = "Get a whole copy. Of a model in several parts, name the first."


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


class StoredTensor(NamedTuple):
    # In numpy's order.
    shape: tuple[int, ...]
    # The number of its format, and the place of its data in the file.
    kind: int
    start: int


def is_gguf(path: Path) -> bool:
    with system_errors(path), path.open("rb") as file:
        return file.read(len(MAGIC)) == MAGIC


def read_header(path: Path, code: str) -> tuple[dict[str, Any], dict[str, StoredTensor]]:
    """The entries and the tensors. `code` is that of the error for a damaged header."""
    try:
        with system_errors(path), path.open("rb") as file:
            return _Header(file).read()
    except ValueError as error:
        cause = f"This GGUF file cannot be read: {error}."
        raise Error(code, cause, Where(str(path)), _WHOLE_COPY) from None


def read_gguf(path: Path) -> GgufTokenizer:
    entries, tensors = read_header(path, "bad-tokenizer")
    own = {
        key.removeprefix("tokenizer.").removeprefix("ggml."): value
        for key, value in entries.items()
        if key.startswith("tokenizer.")
    }
    rows = next(iter(tensors[_EMBEDDINGS].shape), None) if _EMBEDDINGS in tensors else None
    settings = {key: value for key, value in entries.items() if not key.startswith("tokenizer.")}
    try:
        return msgspec.convert(own | {"embedding_rows": rows, "settings": settings}, GgufTokenizer)
    except msgspec.ValidationError as error:
        cause = f"This GGUF file holds no whole tokenizer ({error})."
        raise Error("bad-tokenizer", cause, Where(str(path)), _WHOLE_COPY) from None


class _Header:
    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._left = min(os.fstat(file.fileno()).st_size, _MOST_HEADER_BYTES)
        self._items_left = _MOST_ITEMS

    def read(self) -> tuple[dict[str, Any], dict[str, StoredTensor]]:
        self._take(len(MAGIC))
        if self._number("I") not in (2, 3):
            raise ValueError("only versions 2 and 3 are known, in little-endian order")
        tensors, pairs = self._count(), self._count()
        entries = {self._string(): self._value(self._number("I")) for _ in range(pairs)}
        stored = {}
        for _ in range(tensors):
            name = self._string()
            shape = tuple(reversed(self._numbers("Q", self._count("I"))))
            stored[name] = StoredTensor(shape, self._number("I"), self._number("Q"))
        alignment = entries.get("general.alignment", 32)
        if not isinstance(alignment, int) or alignment < 1:
            raise ValueError("its alignment is no positive number")
        data = self._file.tell() + -self._file.tell() % alignment
        return entries, {n: each._replace(start=data + each.start) for n, each in stored.items()}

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
