"""The packed files of lit-gpt and TinyLlama, which are read but never written.

The header is the magic, a uint64 version, a type code as in Megatron's index, and a uint64 count.
"""

import struct

import numpy as np

from tokenproof.base.storage.paths import AnyPath, head_of
from tokenproof.dataset.layouts.layout import Layout, Widths
from tokenproof.dataset.layouts.megatron import INTEGER_TYPES
from tokenproof.dataset.split import Split
from tokenproof.dataset.stored import FileArray, StoredTokens, damaged

_HEADER = struct.Struct("<7sQBQ")


class LitGpt(Layout):
    name = "litgpt"
    pads_last_file = True

    def recognises(self, path: AnyPath, head: bytes) -> bool:
        return head.startswith(b"LITPKDS")

    def read_file(self, path: AnyPath, widths: Widths) -> Split:
        head = head_of(path, _HEADER.size)
        _, version, code, tokens = _HEADER.unpack(head.ljust(_HEADER.size, b"\0"))
        if version != 1 or code not in INTEGER_TYPES or len(head) < _HEADER.size:
            cause = f"Version {version} and type {code} describe no packed file of lit-gpt's."
            raise damaged(path, "header-mismatch", cause)
        ids = FileArray.of(path, np.dtype(INTEGER_TYPES[code]), _HEADER.size)
        ids.require_length(tokens, "its header", "header-mismatch")
        return Split(self, StoredTokens([ids], None))
