"""The packed files of lit-gpt and TinyLlama, which are read but never written.

The header is the magic, a uint64 version, a type code as in Megatron's index, and a uint64 count.
"""

import struct

import numpy as np

from tokenproof.layouts.megatron import INTEGER_TYPES
from tokenproof.layouts.stored import FileArray, damaged
from tokenproof.storage.paths import AnyPath

MAGIC = b"LITPKDS"
_HEADER = struct.Struct("<7sQBQ")


def open_packed(path: AnyPath, head: bytes) -> FileArray:
    _, version, code, tokens = _HEADER.unpack_from(head.ljust(_HEADER.size, b"\0"))
    if version != 1 or code not in INTEGER_TYPES or len(head) < _HEADER.size:
        cause = f"Version {version} and type {code} describe no packed file of lit-gpt's."
        raise damaged(path, "header-mismatch", cause)
    ids = FileArray.of(path, np.dtype(INTEGER_TYPES[code]), _HEADER.size)
    ids.require_length(tokens, "its header", "header-mismatch")
    return ids
