"""NumPy's `.npy` files of integers, which are read in row order and never written."""

import math

from tokenproof.base.arrays import npy_header
from tokenproof.base.findings import Error, Where
from tokenproof.base.storage.paths import AnyPath
from tokenproof.dataset.layouts.layout import Layout, Widths
from tokenproof.dataset.split import Split
from tokenproof.dataset.stored import FileArray, StoredTokens, damaged


class Npy(Layout):
    name = "npy"
    suffixes = (".npy",)

    def recognises(self, path: AnyPath, head: bytes) -> bool:
        return head.startswith(b"\x93NUMPY")

    def read_file(self, path: AnyPath, widths: Widths) -> Split:
        try:
            with path.open("rb") as file:
                shape, is_fortran, dtype = npy_header(file)
                offset, length = file.tell(), math.prod(shape)
            if offset + length * dtype.itemsize > path.stat().st_size:
                raise ValueError("it is shorter than its header says")
        except (ValueError, EOFError) as error:
            cause = f"NumPy cannot map this file ({error})."
            raise damaged(path, "header-mismatch", cause) from None
        if dtype.kind not in "iu" or (is_fortran and max(shape, default=0) != length):
            cause = "The array is not integers in row order."
            raise Error("not-a-dataset", cause, Where(str(path)))
        return Split(self, StoredTokens([FileArray.of(path, dtype, offset, length)], None))
