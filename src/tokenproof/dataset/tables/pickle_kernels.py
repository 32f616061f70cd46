"""A pass over a pickle's opcodes before it is loaded.

Python's unpickler trusts the numbers in a file: one damaged memo index makes it allocate many
gigabytes. This pass first finds such an index, a truncation or an unknown opcode.
"""

import pickletools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenproof.base.kernels import kernel

_UNKNOWN, _TWO_LINES = -100, -50
_STOP, _PUT, _LONG_BINPUT = ord("."), ord("p"), ord("r")


def first_bad_opcode(data: NDArray[np.uint8]) -> int | None:
    """The offset of the first unknown, truncated or implausible opcode in a file of pickles."""
    sizes = np.full(256, _UNKNOWN, np.int64)
    for opcode in pickletools.opcodes:
        size = opcode.arg.n if opcode.arg else 0
        if opcode.arg and opcode.arg.name == "stringnl_noescape_pair":
            size = _TWO_LINES
        sizes[ord(opcode.code)] = size
    return None if (offset := _scan(data, sizes)) < 0 else offset


@kernel
def _scan(data: NDArray[Any], sizes: NDArray[Any]) -> int:
    """`sizes` is as in pickletools: a byte count, -1 for a line, or -2 to -5 for a length first."""
    at, opcode = 0, _STOP
    while at < len(data):
        start, opcode = at, data[at]
        size = sizes[opcode]
        at += 1
        if size == _UNKNOWN:
            return start
        if size in (-1, _TWO_LINES):
            for _ in range(1 if size == -1 else 2):
                while at < len(data) and data[at] != 10:
                    at += 1
                at += 1
            if opcode == _PUT and 10 ** min(at - start - 3, 18) > len(data):
                return start
        elif size < 0 or opcode == _LONG_BINPUT:
            width = 4
            if size == -2:
                width = 1
            elif size == -5:
                width = 8
            number = 0
            for byte in range(min(width, len(data) - at)):
                number |= np.int64(data[at + byte]) << 8 * byte
            if not 0 <= number <= len(data):
                return start
            at += width + (number if size < 0 else 0)
        else:
            at += size
        if at > len(data):
            return start
    return -1 if opcode == _STOP else len(data)
