"""The `bin` layout: bare ids, as nanoGPT reads them, with the documents' ends in `.bin.index`."""

from typing import Any

import numpy as np

from tokenproof.core.files import Bytes
from tokenproof.layouts.layout import Layout, Target, narrowest_dtype
from tokenproof.layouts.stored import FileArray, Positions, StoredEnds, StoredTokens
from tokenproof.storage.paths import AnyPath


class BareWriter:
    def __init__(self, target: Target, suffix: str = ".bin") -> None:
        self._ids = target.stage(f"{target.stem}{suffix}")
        self._index = target.stage(f"{target.stem}{suffix}.index")

    def write(self, ids: Bytes, ends: Positions) -> None:
        self._ids.write(ids)
        self._index.write(ends.astype("<u8").tobytes())

    def finish(self) -> None:
        pass


def open_bare(path: AnyPath, dtype: np.dtype[Any], layout: str = "bin") -> StoredTokens:
    ids, index = FileArray.of(path, dtype), path.with_name(path.name + ".index")
    ends = StoredEnds.of(index) if index.exists() else None
    if ends is not None:
        ids.require_length(ends.array.last(), index.name)
    return StoredTokens(layout, [ids], ends)


LAYOUT = Layout(
    name="bin",
    dtype_for=narrowest_dtype,
    file_pattern=r"{stem}\.bin(\.index)?",
    dtypes=("uint8", "uint16", "uint32", "int32"),
    writer=BareWriter,
    open=lambda paths, dtype: open_bare(paths[0], dtype),
)
