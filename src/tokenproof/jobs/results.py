"""Results, and the files that keep them so that no task has to be done twice.

A result's file holds the length of its header (uint32), the header as JSON, the data, and an
XXH3-128 of all that. The file's name is the result's key.
"""

import struct
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any, TypeAlias

import msgspec
import xxhash

from tokenproof.core.files import Bytes, system_errors
from tokenproof.core.findings import Error, Where
from tokenproof.jobs.workspace import StagedOutput
from tokenproof.records.chunks import Tallied
from tokenproof.storage.paths import AnyPath, read_if_there, remove, write_whole

Counts: TypeAlias = dict[str, Any]

_LENGTH = struct.Struct("<I")
_CHECKSUM_BYTES = 16


class Result(Tallied):
    """The files that one task wrote, and its counts."""

    key: str = ""
    counts: Counts = msgspec.field(default_factory=dict)
    files: list[StagedOutput] = msgspec.field(default_factory=list)
    data_bytes: list[int] = msgspec.field(default_factory=list)
    # Filled in only for `Recipe.assemble`, so that the data does not travel between processes.
    data: list[memoryview] = msgspec.field(default_factory=list)
    is_reused: bool = False


def save_result(folder: AnyPath, result: Result, data: Sequence[Bytes]) -> None:
    result.data_bytes = list(map(len, data))
    header = msgspec.json.encode(result, enc_hook=str)
    buffers, checksum = [_LENGTH.pack(len(header)), header, *data], xxhash.xxh3_128()
    for buffer in buffers:
        checksum.update(buffer)
    with system_errors(folder / result.key):
        write_whole(folder / result.key, [*buffers, checksum.digest()])


def load_result(folder: AnyPath, key: str) -> Result | None:
    """With its data. None if it is missing or damaged."""
    with system_errors(folder / key):
        content = memoryview(read_if_there(folder / key) or b"")
    if xxhash.xxh3_128_digest(content[:-_CHECKSUM_BYTES]) != content[-_CHECKSUM_BYTES:]:
        return None
    start = _LENGTH.size + _LENGTH.unpack_from(content)[0]
    try:
        result = msgspec.json.decode(content[_LENGTH.size : start], type=Result)
    except msgspec.DecodeError:
        return None
    edges = accumulate(result.data_bytes, initial=start)
    result.data = [content[begin:end] for begin, end in pairwise(edges)]
    return result if result.key == key else None


def with_data(folder: AnyPath, result: Result) -> Result:
    if not result.data_bytes:
        return result
    if loaded := load_result(folder, result.key):
        return msgspec.structs.replace(result, data=loaded.data)
    remove(folder / result.key)  # The next run then sees that this task is not done.
    raise Error(
        "piece-damaged",
        "A temporary file was changed or removed during the run.",
        Where(str(folder / result.key)),
        "Run the same command again.",
    )
