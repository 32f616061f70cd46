"""Turns ids into bytes quickly, and marks added tokens to tell them from the same plain text."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenproof.base.arrays import offsets_from
from tokenproof.tokenizer.spelling import token_bytes
from tokenproof.tokenizer.tokenizer import Tokenizer

# These bytes never occur in UTF-8. They prefix special tokens and other added tokens.
SPECIAL, ADDED = b"\xff", b"\xfe"


class Spelt(NamedTuple):
    """Token i is `text[offsets[i]:offsets[i + 1]]`."""

    text: bytes
    offsets: NDArray[np.int64]


class Speller:
    """`also_special` are ids that count as special, though the tokenizer does not call them so."""

    def __init__(self, tokenizer: Tokenizer, also_special: list[int]) -> None:
        name_of = tokenizer.id_to_token
        self.tokens = token_bytes(tokenizer) or [
            (name_of(number) or "").encode() for number in range(tokenizer.size)
        ]
        for number, token in tokenizer.added_ids.items():
            is_special = number in tokenizer.special_ids or number in also_special
            # Some tokenizers list runs of spaces as added tokens.
            if token.strip():
                self.tokens[number] = (SPECIAL if is_special else ADDED) + token.encode()
        self._table = b"".join(self.tokens), offsets_from(list(map(len, self.tokens)))

    def __call__(self, ids: NDArray[Any]) -> Spelt:
        import pyarrow

        text, offsets = map(pyarrow.py_buffer, self._table)
        kind, count = pyarrow.large_binary(), len(self.tokens)
        table = pyarrow.Array.from_buffers(kind, count, [None, offsets, text])
        numbers = pyarrow.py_buffer(ids.astype(np.int64))
        taken = table.take(pyarrow.Array.from_buffers(pyarrow.int64(), len(ids), [None, numbers]))
        _, offsets, text = taken.buffers()
        edges = np.frombuffer(offsets, np.int64, len(ids) + 1)
        return Spelt(text.to_pybytes()[: edges[-1]], edges)


def readable(text: bytes) -> str:
    return text.replace(SPECIAL, b"").replace(ADDED, b"").decode(errors="replace")
