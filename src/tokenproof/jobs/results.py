"""Results, and the files that keep them so that no task has to be done twice.

A result's file holds the length of its header (uint32), the header as JSON, the data, and an
XXH3-128 of all that. The file's name is the result's key. Once a part of the data has been
copied into an output, the header only says where it is, so that a run needs little extra disk.
"""

import struct
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import msgspec
import xxhash

from tokenproof.base.files import Bytes, system_errors
from tokenproof.base.findings import Error, Where
from tokenproof.base.storage.paths import AnyPath, read_if_there, remove, write_whole
from tokenproof.inputs.chunks import Tallied
from tokenproof.jobs.workspace import OUTPUTS, StagedOutput

Counts: TypeAlias = dict[str, Any]

_LENGTH = struct.Struct("<I")
_CHECKSUM_BYTES = 16


class Copy(NamedTuple):
    """Where a part of a result's data is, among the outputs that are being written."""

    file: str
    start: int
    checksum: str


class Result(Tallied):
    """The files that one task wrote, and its counts."""

    key: str = ""
    counts: Counts = msgspec.field(default_factory=dict)
    files: list[StagedOutput] = msgspec.field(default_factory=list)
    data_bytes: list[int] = msgspec.field(default_factory=list)
    copies: dict[int, Copy] = msgspec.field(default_factory=dict)
    # Filled in only for `Recipe.assemble`, so that the data does not travel between processes.
    data: list[memoryview] = msgspec.field(default_factory=list)
    is_reused: bool = False


def save_result(folder: AnyPath, result: Result, data: Sequence[Bytes]) -> None:
    result.data_bytes = list(map(len, data))
    header = msgspec.json.encode(msgspec.structs.replace(result, data=[]), enc_hook=str)
    kept = [part for number, part in enumerate(data) if number not in result.copies]
    buffers, checksum = [_LENGTH.pack(len(header)), header, *kept], xxhash.xxh3_128()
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
    for number, size in enumerate(result.data_bytes):
        if number not in result.copies:
            result.data.append(content[start : start + size])
            start += size
        elif (part := _read_copy(folder, result.copies[number], size)) is not None:
            result.data.append(memoryview(part))
        else:
            return None
    return result if result.key == key else None


def _read_copy(folder: AnyPath, copy: Copy, size: int) -> bytes | None:
    path = folder.with_name(OUTPUTS) / copy.file
    with system_errors(path), suppress(FileNotFoundError), path.open("rb") as file:
        file.seek(copy.start)
        if xxhash.xxh3_128_hexdigest(part := file.read(size)) == copy.checksum:
            return part
    return None


def drop_copied_data(folder: AnyPath, loaded: Result, places: dict[int, tuple[str, int]]) -> None:
    """`places` has the file and the start of each part that has been copied."""
    loaded.copies = {
        number: Copy(*place, xxhash.xxh3_128_hexdigest(loaded.data[number]))
        for number, place in places.items()
    }
    save_result(folder, loaded, loaded.data)


def take_back_copies(folder: AnyPath, loaded: Result | None) -> None:
    """Store the data again, before a run that may overwrite the outputs that hold it."""
    if loaded and loaded.copies:
        loaded.copies = {}
        save_result(folder, loaded, loaded.data)


def has_lost_data(folder: AnyPath, result: Result) -> bool:
    """Whether its file points to an output that no longer has that data."""
    return may_have_copies(folder, result) and load_result(folder, result.key) is None


def may_have_copies(folder: AnyPath, result: Result) -> bool:
    """A file that is larger than its data has dropped none, and need not be read."""
    size = sum(result.data_bytes)
    return isinstance(folder, Path) and (folder / result.key).stat().st_size <= size


def as_saved(folder: AnyPath, result: Result) -> Result:
    """What the file of a result holds, with its data."""
    if not result.data_bytes:
        return result
    if loaded := load_result(folder, result.key):
        return loaded
    remove(folder / result.key)  # The next run then sees that this task is not done.
    raise Error(
        "piece-damaged",
        "A temporary file was changed or removed during the run.",
        Where(str(folder / result.key)),
        "Run the same command again.",
    )
