"""llm.c's shards: 256 int32 (magic, version, token count, zeros), then ids.

The delimiter comes before each document, and a document may span shards. The format has no index,
so we write one beside the shards, under a name that llm.c's globs do not match.
"""

import re
import struct
import sys
from typing import Any

import numpy as np

from tokenproof.base.files import Bytes, StagedFile
from tokenproof.base.findings import Error
from tokenproof.base.hints import Hint
from tokenproof.base.storage.paths import AnyPath, head_of
from tokenproof.dataset.layouts.layout import Layout, Target, Widths, Writer
from tokenproof.dataset.split import Split
from tokenproof.dataset.stored import FileArray, Positions, StoredIndex, StoredTokens, damaged

SHARD_TOKENS = 100_000_000
_MOST_TOKENS = 2**31 - 1
_HEADER = struct.Struct("<iii1012x")
_KINDS: dict[np.dtype[Any], tuple[int, int]] = {
    np.dtype("<u2"): (20240520, 1),
    np.dtype("<u4"): (20240801, 7),
}
_SHARD_NAME = re.compile(r".*_(train|val)_\d{6}\.bin")
_MAGICS = tuple(struct.pack("<i", magic) for magic, _ in _KINDS.values())


class Llmc(Layout):
    name = "llmc"
    delimiter_first = True
    dtypes = ("uint16", "uint32")
    file_pattern = r"tokens_{stem}((_\d{{6}})?\.bin|\.index)"

    def recognises(self, path: AnyPath, head: bytes) -> bool:
        # A header is mostly zeros, even when its magic is wrong.
        has_header = len(head) == _HEADER.size and not any(head[12:])
        return head.startswith(_MAGICS) or (has_header and bool(_SHARD_NAME.fullmatch(path.name)))

    def read_file(self, path: AnyPath, widths: Widths) -> Split:
        return Split(self, StoredTokens([_open_shard(path)], None))

    def read_listed(self, paths: list[AnyPath], dtype: np.dtype[Any]) -> Split:
        shards = [_open_shard(path) for path in paths if path.suffix == ".bin"]
        index = next((StoredIndex.of(path) for path in paths if path.suffix == ".index"), None)
        if not shards:
            raise damaged(paths[0], "file-missing", "There is an index, but no shard.")
        return Split(self, StoredTokens(shards, index))

    def writer(self, target: Target) -> Writer:
        return LlmcWriter(target)


class LlmcWriter:
    """llm.c fails on a shard shorter than a batch, so a rest below 10% joins the previous shard."""

    def __init__(self, target: Target) -> None:
        self._target = target
        self._index = target.stage(f"tokens_{target.stem}.index")
        self._shard_bytes = SHARD_TOKENS * target.dtype.itemsize
        self._number = 0 if target.split == "val" else 1
        if target.part is not None:  # A part is one shard, however long.
            self._number, self._shard_bytes = target.part, sys.maxsize
        self._shard = self._start_shard()
        self._tail = bytearray()

    def write(self, ids: Bytes, ends: Positions) -> None:
        self._index.write(ends.astype("<u8").tobytes())
        rest = memoryview(ids)
        while rest:
            room = self._shard_bytes + _HEADER.size - self._shard.size
            self._shard.write(rest[:room])
            self._tail += rest[room:]
            if len(self._tail) * 10 < self._shard_bytes:
                return
            self._shard.finish()
            self._number += 1
            self._shard = self._start_shard()
            rest, self._tail = memoryview(self._tail), bytearray()

    def finish(self) -> None:
        self._shard.write(self._tail)
        tokens = (self._shard.size - _HEADER.size) // self._target.dtype.itemsize
        if tokens > _MOST_TOKENS:
            cause = f"An llm.c shard cannot hold {tokens:,} tokens."
            hint = Hint("Pass a smaller {--part-size}, or smaller files.")
            raise Error("layout-unsuited", cause, hint=hint)
        self._shard.replace_start(self._header(tokens))

    def _start_shard(self) -> StagedFile:
        shard = self._target.stage(f"tokens_{self._target.split}_{self._number:06}.bin")
        shard.write(self._header(SHARD_TOKENS))
        return shard

    def _header(self, tokens: int) -> bytes:
        return _HEADER.pack(*_KINDS[self._target.dtype], tokens)


def _open_shard(path: AnyPath) -> FileArray:
    header = head_of(path, _HEADER.size)
    if len(header) < _HEADER.size:
        raise damaged(path, "file-cut", "The file ends inside its header.")
    magic, version, tokens = _HEADER.unpack(header)
    dtype = next((dtype for dtype, kind in _KINDS.items() if kind == (magic, version)), None)
    if dtype is None:
        cause = f"Magic {magic} with version {version} is no header of llm.c's."
        raise damaged(path, "header-mismatch", cause)
    ids = FileArray.of(path, dtype, _HEADER.size)
    ids.require_length(tokens, "its header", "header-mismatch")
    return ids
