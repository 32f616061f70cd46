"""The engines that need no proof: UTF-8 bytes, and the reference library given whole batches."""

from itertools import chain

import numpy as np

from tokenproof.core.arrays import offsets_from
from tokenproof.encoders import reference
from tokenproof.encoders.engine import Encoded

# Below this many ids a text, a Python list is cheaper than an array for each.
_SHORT_TEXT_IDS = 32


class Utf8Engine:
    name = "utf-8"

    def encode(self, texts: list[str]) -> Encoded:
        encoded = [text.encode() for text in texts]
        return Encoded(
            np.frombuffer(b"".join(encoded), np.uint8), offsets_from(list(map(len, encoded)))
        )


class ReferenceEngine:
    name = reference.NAME

    def __init__(self, tokenizer: reference.Reference) -> None:
        self._tokenizer = tokenizer

    def encode(self, texts: list[str]) -> Encoded:
        encodings = self._tokenizer.encodings(texts)
        offsets = offsets_from(list(map(len, encodings)))
        if reference.IS_COMPILED and offsets[-1] > _SHORT_TEXT_IDS * len(texts):
            arrays = [np.from_dlpack(encoding.ids_dlpack) for encoding in encodings]
            return Encoded(np.concatenate(arrays, dtype=np.uint32, casting="unsafe"), offsets)
        ids = chain.from_iterable(encoding.ids for encoding in encodings)
        return Encoded(np.fromiter(ids, np.uint32, int(offsets[-1])), offsets)
