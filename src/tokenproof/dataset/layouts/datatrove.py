"""datatrove's files: bare ids in `.ds`, uint64 ends in `.ds.index`, and `.ds.metadata`.

The metadata has three lines: `tokenizer|bytes per token`, the token count, and that count in short.
datatrove trains on every `.ds` file in a folder, so held-out splits end in `.heldout`.
"""

import re
from typing import Any

import numpy as np

from tokenproof.base.storage.paths import AnyPath
from tokenproof.dataset.layouts.bare import BareWriter, bare_dtype, indexed_ids
from tokenproof.dataset.layouts.layout import Layout, Target, Widths, Writer, beside
from tokenproof.dataset.split import Split
from tokenproof.dataset.stored import StoredIndex, damaged

HELD_OUT = ".heldout"
# Before version 0.3, datatrove recorded no width.
_METADATA = re.compile(r"\A[^|\n]*(?:.*\|([24]))?\r?\n(\d{1,20})\s")
_MOST_METADATA_BYTES = 65_536


class Datatrove(Layout):
    name = "datatrove"
    suffixes = (".ds", HELD_OUT)
    dtypes = ("uint16", "uint32")
    file_pattern = r"{stem}\.(ds|heldout)(\.index|\.metadata)?"

    def recognises(self, path: AnyPath, head: bytes) -> bool:
        return path.suffix in self.suffixes

    def read_file(self, path: AnyPath, widths: Widths) -> Split:
        recorded = _recorded_dtype(path)
        return self.read_listed([path], bare_dtype(path, widths) if recorded is None else recorded)

    def files_beside(self, path: AnyPath) -> list[AnyPath]:
        return [beside(path, ".index"), beside(path, ".metadata")]

    def read_listed(self, paths: list[AnyPath], dtype: np.dtype[Any]) -> Split:
        index = beside(paths[0], ".index")
        ids = indexed_ids(paths[0], dtype, index if index.exists() else None)
        if metadata := _metadata(paths[0]):
            ids.files[0].require_length(metadata[1], "its metadata", "header-mismatch")
        return Split(self, ids)

    def writer(self, target: Target) -> Writer:
        return DatatroveWriter(target)


class DatatroveWriter(BareWriter):
    def __init__(self, target: Target) -> None:
        self._suffix = ".ds" if target.split == "train" else HELD_OUT
        super().__init__(target, self._suffix)
        self._target = target

    def finish(self) -> None:
        target, width = self._target, self._target.dtype.itemsize
        tokens = self._ids.size // width
        text = f"{target.tokenizer_name}|{width}\n{tokens}\n{_in_short(tokens)}"
        target.stage(f"{target.stem}{self._suffix}.metadata").write(text.encode())


def _recorded_dtype(path: AnyPath) -> np.dtype[Any] | None:
    """The id type, from the metadata, or else from the file size and the index's token count."""
    if metadata := _metadata(path):
        width, tokens = metadata
        # Old metadata has no width. It is then 2 bytes, unless the file size shows that it is 4.
        is_wide = tokens > 0 and 4 * tokens == path.stat().st_size
        return np.dtype(f"<u{width or (4 if is_wide else 2)}")
    index = beside(path, ".index")
    if index.is_file() and len(ends := StoredIndex.of(index)):
        for width in (2, 4):
            if ends.array.last() * width == path.stat().st_size:
                return np.dtype(f"<u{width}")
    return None


def _metadata(path: AnyPath) -> tuple[int | None, int] | None:
    metadata = beside(path, ".metadata")
    if not metadata.is_file():
        return None
    with metadata.open("rb") as file:
        found = _METADATA.match(file.read(_MOST_METADATA_BYTES).decode(errors="replace") + "\n")
    if not found:
        cause = "This should be 'tokenizer|bytes per token', and the token count on the next line."
        raise damaged(metadata, "header-mismatch", cause)
    return int(found[1]) if found[1] else None, int(found[2])


def _in_short(tokens: int) -> str:
    """Three significant digits and a metric prefix, as in 31.1 kT."""
    digits, exponent = f"{tokens:.2e}".split("e")
    thousands, shift = divmod(int(exponent), 3)
    return f"{float(digits) * 10**shift:.{2 - shift}f} {' kMGTPE'[thousands].strip()}T"
