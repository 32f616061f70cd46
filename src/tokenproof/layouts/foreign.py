"""Token files that another tool wrote: finding them, and telling their layout by content."""

import math
import re
from dataclasses import dataclass
from typing import Any

import numpy as np

from tokenproof.core.arrays import npy_header
from tokenproof.core.report import Error, Where
from tokenproof.layouts import datatrove, llmc, megatron
from tokenproof.layouts.bare import open_bare
from tokenproof.layouts.stored import FileArray, StoredTokens, damaged, joined
from tokenproof.layouts.width import evident_dtype
from tokenproof.storage.paths import AnyPath, members

_SUFFIXES = (".bin", ".idx", ".ds", ".ds.index", ".npy")
_SPLIT_WORDS = {"train": "train", "val": "val|valid|validation|dev", "test": "test"}
_LLMC_NAME = re.compile(r".*_(train|val)_\d{6}\.bin")
_OTHER_FORMATS = re.compile(
    rb"PK\x03\x04|\x1f\x8b\x08[\0-\x1f]|\x28\xb5\x2f\xfd|PAR1\x15|ARROW1\0|\x89HDF|\x80[\x04\x05]\x95"
)


@dataclass(frozen=True)
class Widths:
    """For files that do not record theirs: what the user said, and what a tokenizer suggests."""

    given: np.dtype[Any] | None = None
    suggested: np.dtype[Any] | None = None


def data_file(path: AnyPath) -> AnyPath:
    """The file of ids that a name stands for: an index, a metadata file or a prefix will do."""
    if path.suffix in (".index", ".metadata"):
        return path.with_suffix("")
    if path.suffix == ".idx" or (path.is_file() and _head(path).startswith(megatron.MAGIC)):
        return path.with_suffix(".bin")
    return path.with_name(f"{path.name}.bin") if _is_prefix(path) else path


def find_splits(path: AnyPath) -> dict[str, list[AnyPath]]:
    """A folder's or a pattern's files, in splits by their names. One file is one split."""
    if path.is_file() or _is_prefix(path):
        named = [path]
    else:
        named = [file for file in members(path) if file.name.endswith(_SUFFIXES)]
    if not named:
        if path.is_dir():
            hint = "A folder needs a manifest, or .bin, .ds or .npy files."
            raise Error("not-a-dataset", "There are no token files here.", Where(str(path)), hint)
        raise Error("input-missing", "No such file or folder.", Where(str(path)), "Check the path.")
    splits: dict[str, list[AnyPath]] = {}
    for file in sorted(set(map(data_file, named)), key=str):
        splits.setdefault(_split_of(file), []).append(file)
    return dict(sorted(splits.items(), key=lambda item: list(_SPLIT_WORDS).index(item[0])))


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
    head = _head(path)
    if head.startswith(llmc.MAGICS) or (_LLMC_NAME.fullmatch(path.name) and _is_header(head)):
        return _as_given(StoredTokens("llmc", [llmc.open_shard(path)], None), widths)
    if head.startswith(b"\x93NUMPY"):
        return _as_given(StoredTokens("npy", [_open_npy(path)], None), widths)
    if path.suffix == ".ds":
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
        "Pass --dtype (dtype= in Python): uint8, uint16 or uint32.",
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


def _is_prefix(path: AnyPath) -> bool:
    return not path.exists() and any(
        path.with_name(f"{path.name}.{end}").exists() for end in ("bin", "idx")
    )


def _is_header(head: bytes) -> bool:
    """An llm.c header is mostly zeros, even when its magic is wrong."""
    return len(head) == 1024 and not any(head[12:])


def _split_of(path: AnyPath) -> str:
    """The last split word in the name decides: `test_corpus_train.bin` is for training."""
    for word in reversed(re.split("[^a-z]+", path.name.lower())):
        for split, words in _SPLIT_WORDS.items():
            if word in words.split("|"):
                return split
    return "train"


def _head(path: AnyPath) -> bytes:
    with path.open("rb") as file:
        return file.read(1024)
