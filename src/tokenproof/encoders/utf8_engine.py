"""The engine for `--tokenizer bytes`: a text's ids are its UTF-8."""

import numpy as np

from tokenproof.core.arrays import offsets_from
from tokenproof.encoders.engine import Encoded


class Utf8Engine:
    name = "utf-8"

    def encode(self, texts: list[str]) -> Encoded:
        encoded = [text.encode() for text in texts]
        return Encoded(
            np.frombuffer(b"".join(encoded), np.uint8), offsets_from(list(map(len, encoded)))
        )
