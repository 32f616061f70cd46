"""Token files that another tool wrote: telling their layout by content."""

import math
import re
from dataclasses import dataclass
from typing import Any

import numpy as np

from tokenproof.core.arrays import npy_header
from tokenproof.core.report import Error, Where
from tokenproof.layouts import datatrove, litgpt, llmc, megatron
from tokenproof.layouts.bare import open_bare
from tokenproof.layouts.stored import FileArray, StoredTokens, damaged, joined
from tokenproof.layouts.width import evident_dtype
from tokenproof.storage.paths import AnyPath, head_of

_LLMC_NAME = re.compile(r".*_(train|val)_\d{6}\.bin")
_LITDATA_NAME = re.compile(r"chunk-\d+-\d+(\.\w+)?\.bin")
_OTHER_FORMATS = re.compile(
    rb"PK\x03\x04|\x1f\x8b\x08[\0-\x1f]|\x28\xb5\x2f\xfd|PAR1\x15|ARROW1\0|\x89HDF|\x80[\x04\x05]\x95"
)


@dataclass(frozen=True)
class Widths:
    """For files that do not record theirs: what the user said, and what a tokenizer suggests."""

    given: np.dtype[Any] | None = None
    suggested: np.dtype[Any] | None = None


def open_files(paths: list[AnyPath], widths: Widths) -> StoredTokens:
    """Files of one layout and width, read end to end."""
    parts = [_open_file(path, widths) for path in paths]
    for path, part in zip(paths, parts, strict=True):
        if (part.layout, part.dtype) != (parts[0].layout, parts[0].dtype):
            cause = (
                f"This file is {part.layout} with {part.dtype.name} ids, but {paths[0].name} is "
                f"{parts[0].layout} with {parts[0].dtype.name}."
            )
            raise damaged(path, "files-differ", cause, "Name the files of one dataset only.")
    return joined(parts)


def _open_file(path: AnyPath, widths: Widths) -> StoredTokens:
    index = path.with_suffix(".idx")
    if path.suffix == ".bin" and index.exists():
        return _as_given(megatron.open_megatron(path, index), widths)
    if not path.is_file():
        raise damaged(path, "file-missing", "Its index or metadata is there, but this file is not.")
    head = head_of(path)
    if head.startswith(llmc.MAGICS) or (_LLMC_NAME.fullmatch(path.name) and _is_header(head)):
        return _as_given(StoredTokens("llmc", [llmc.open_shard(path)], None), widths)
    if head.startswith(litgpt.MAGIC):
        return _as_given(StoredTokens("litgpt", [litgpt.open_packed(path, head)], None), widths)
    if _LITDATA_NAME.fullmatch(path.name) and path.with_name("index.json").exists():
        cause = "This is a file of litdata's, in which a table of offsets comes before the ids."
        hint = "Read it with litdata, and save its ids as bare .bin files."
        raise Error("not-a-dataset", cause, Where(str(path)), hint)
    if head.startswith(b"\x93NUMPY"):
        return _as_given(StoredTokens("npy", [_open_npy(path)], None), widths)
    if path.suffix in datatrove.SUFFIXES:
        recorded = datatrove.recorded_dtype(path)
        dtype = _bare_dtype(path, widths) if recorded is None else recorded
        return _as_given(datatrove.open_datatrove(path, dtype), widths)
    if not head:
        raise damaged(path, "file-cut", "The file is empty.")
    if widths.given is None and _OTHER_FORMATS.match(head):
        cause = "This is an archive, a pickle or a table, not a file of token ids."
        raise Error("not-a-dataset", cause, Where(str(path)), "If it is bare ids, pass --dtype.")
    return open_bare(path, _bare_dtype(path, widths))


def _bare_dtype(path: AnyPath, widths: Widths) -> np.dtype[Any]:
    if widths.given is not None:
        return widths.given
    for dtype in (evident_dtype(path), widths.suggested):
        if dtype is not None:
            return dtype
    raise Error(
        "dtype-unknown",
        "Nothing records the width of these ids, and their bytes do not make it clear.",
        Where(str(path)),
        "Pass --dtype: uint8, uint16 or uint32.",
    )


def _as_given(stored: StoredTokens, widths: Widths) -> StoredTokens:
    if widths.given is not None and widths.given.itemsize != stored.dtype.itemsize:
        cause = f"The files record {stored.dtype.name} ids, not {widths.given.name}."
        raise damaged(stored.file_at(0), "wrong-width", cause, "Leave out --dtype.")
    return stored


def _open_npy(path: AnyPath) -> FileArray:
    try:
        with path.open("rb") as file:
            shape, is_fortran, dtype = npy_header(file)
            offset, length = file.tell(), math.prod(shape)
        if offset + length * dtype.itemsize > path.stat().st_size:
            raise ValueError("it is shorter than its header says")
    except (ValueError, EOFError) as error:
        raise damaged(path, "header-mismatch", f"NumPy cannot map this file ({error}).") from None
    if dtype.kind not in "iu" or (is_fortran and max(shape, default=0) != length):
        raise Error("not-a-dataset", "The array is not integers in row order.", Where(str(path)))
    return FileArray.of(path, dtype, offset, length)


def _is_header(head: bytes) -> bool:
    """An llm.c header is mostly zeros, even when its magic is wrong."""
    return len(head) == 1024 and not any(head[12:])
