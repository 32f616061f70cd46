"""Which characters a stream of texts has used so far."""

import sys

import numpy as np
from numpy.typing import NDArray

_CONTEXT_CHARACTERS = 6


def codes_beyond_ascii(texts: list[str]) -> NDArray[np.unsignedinteger]:
    # UTF-16 is the form that Python's strings convert to fastest.
    encoded = b"".join([text.encode("utf-16-le") for text in texts if not text.isascii()])
    units = np.frombuffer(encoded, "<u2")
    codes = units[units > 127]
    if (codes >> 11 == 0xD800 >> 11).any():
        return np.frombuffer(codes.tobytes().decode("utf-16-le").encode("utf-32-le"), "<u4")
    return codes


class CharacterWatch:
    """Ignores ASCII, which the probes cover. It also adds up the texts' size in UTF-8."""

    def __init__(self) -> None:
        self.utf8_bytes = 0
        self._seen = np.zeros(sys.maxunicode + 1, bool)

    def excerpts_with_new(self, texts: list[str]) -> list[str]:
        """An excerpt around the first use of each character that earlier texts did not have."""
        others = [text for text in texts if not text.isascii()]
        codes = codes_beyond_ascii(others)
        longer = len(codes) + np.count_nonzero(codes > 0x7FF) + np.count_nonzero(codes > 0xFFFF)
        self.utf8_bytes += sum(map(len, texts)) + int(longer)
        is_new = ~self._seen.take(codes)
        if not is_new.any():
            return []
        new, first_uses = np.unique(codes[is_new], return_index=True)
        self._seen[new] = True
        return _excerpts("\n".join(others), new[first_uses.argsort()].tolist())


def _excerpts(text: str, codes: list[int]) -> list[str]:
    """`codes` are in the order of their first use, so one pass finds them all."""
    spans: list[list[int]] = []
    place = 0
    for code in codes:
        place = text.index(chr(code), place)
        start, stop = max(0, place - _CONTEXT_CHARACTERS), place + _CONTEXT_CHARACTERS + 1
        if spans and start <= spans[-1][1]:
            spans[-1][1] = stop
        else:
            spans.append([start, stop])
    return [text[start:stop] for start, stop in spans]
