"""Guesses the integer width of headerless ids from their bytes."""

import re
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from tokenproof.base.arguments import bad_argument
from tokenproof.base.hints import Hint
from tokenproof.base.storage.paths import AnyPath

_WINDOWS, _WINDOW_BYTES = 8, 32_768
_FEWEST_IDS = 16
_NOT_TEXT = re.compile("[\0-\x08\x0e-\x1a\x1c-\x1f\ufffd]")


def as_dtype(value: DTypeLike) -> np.dtype[Any]:
    try:
        dtype = np.dtype(value)
    except (TypeError, ValueError, SyntaxError):
        dtype = None
    if dtype is None or dtype.kind not in "iu":
        raise bad_argument(
            Hint("{--dtype} must be an integer type such as uint16; got {!r}.", value)
        )
    return dtype


def evident_dtype(path: AnyPath, offset: int = 0) -> np.dtype[Any] | None:
    """The id type, or None if unclear. High bytes of wide ids are small, and low bytes vary."""
    data = _sample(path, offset)
    for width, name in ((8, "<i8"), (4, "<u4")):
        lanes = _lanes(data, width)
        is_small = (lanes[:, 2] < 16) & ~lanes[:, 3:].any(axis=1)
        is_varied = lanes[:, 0] >= 16
        if len(lanes) >= _FEWEST_IDS and is_small.mean() >= 0.99 and is_varied.mean() > 0.3:
            return np.dtype(name)
    text = data.replace(b"\xff", b"\n").decode(errors="replace")
    if len(text) >= _FEWEST_IDS and len(_NOT_TEXT.findall(text)) <= 0.02 * len(text):
        return np.dtype("u1")
    lanes = _lanes(data, 2)
    if len(lanes) >= _FEWEST_IDS and _differ(lanes[:, 0], lanes[:, 1]):
        # Narrow ids stored as uint32 would pass that test too, so compare alternate uint16s.
        pairs = _lanes(data, 4)
        if not _differ(pairs[:, 0], pairs[:, 2]):
            return np.dtype("<u2")
    return None


def _differ(low: NDArray[np.uint8], high: NDArray[np.uint8]) -> bool:
    """Whether the low and the high bytes have different distributions, by more than chance."""
    if not high.any():
        return bool((low > 0).mean() > 0.5)
    counts = [np.bincount(lane, minlength=256) for lane in (low, high)]
    distance = np.abs(counts[0] - counts[1]).sum() / (2 * len(low))
    return bool(distance > 0.25 + 9 / np.sqrt(len(low)))


def _lanes(data: bytes, width: int) -> NDArray[np.uint8]:
    return np.frombuffer(data, np.uint8, len(data) - len(data) % width).reshape(-1, width)


def _sample(path: AnyPath, offset: int) -> bytes:
    size = path.stat().st_size - offset
    is_small = size <= _WINDOWS * _WINDOW_BYTES
    stride, windows = size // _WINDOWS // 8 * 8, []
    with path.open("rb") as file:
        for number in range(1 if is_small else _WINDOWS):
            file.seek(offset + number * stride)
            windows.append(file.read(-1 if is_small else _WINDOW_BYTES))
    return b"".join(windows)
