"""BLT's tokens: a document is BOS, each byte plus 4, and EOS."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from tokenproof.base.arrays import offsets_from

BOS, EOS, BPE_DELIMITER, FIRST_BYTE = 1, 2, 3, 4
VOCABULARY_SIZE = 260


def tokens_of(texts: Sequence[bytes]) -> tuple[NDArray[np.int16], NDArray[np.int64]]:
    """All documents' tokens end to end, and where each begins and the last ends."""
    offsets = offsets_from([len(text) + 2 for text in texts])
    spaced = b"\0" + b"\0\0".join(texts) + b"\0" if texts else b""
    tokens = np.frombuffer(spaced, np.uint8).astype(np.int16) + FIRST_BYTE
    tokens[offsets[:-1]], tokens[offsets[1:] - 1] = BOS, EOS
    return tokens, offsets
