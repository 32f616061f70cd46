"""NumPy's `.npy` and `.npz`. The first axis counts the records, and no pickle is ever loaded."""

from collections.abc import Iterator
from typing import IO, Any

import numpy as np

from tokenproof.base.arrays import npy_header, require_possible_shape
from tokenproof.base.files import raise_if_out_of_memory
from tokenproof.dataset.tables.columns import UNNAMED, Records, records_of_arrays, refused_value
from tokenproof.inputs.batch import Unreadable, damaged


def read(file: IO[bytes], kind: str) -> Iterator[Records]:
    try:
        arrays = _archive(file) if kind == "npz" else _mapped(file)
    except Unreadable:
        raise
    except Exception as error:  # zipfile and NumPy's header parser raise a dozen kinds.
        raise_if_out_of_memory(error)
        raise damaged(f"NumPy cannot read this file as plain arrays ({error}).") from None
    return records_of_arrays({name: np.atleast_1d(array) for name, array in arrays.items()})


def _archive(file: IO[bytes]) -> dict[str, Any]:
    with np.load(file, allow_pickle=False) as archive:
        arrays = dict(archive)
    if not all(isinstance(array, np.ndarray) for array in arrays.values()):
        raise refused_value("This zip archive holds other things than NumPy arrays.")
    for array in arrays.values():
        require_possible_shape(array.shape, array.dtype)
    return arrays


def _mapped(file: IO[bytes]) -> dict[str, Any]:
    shape, is_fortran, dtype = npy_header(file)
    if dtype.hasobject:
        raise refused_value("The array holds pickled objects, which are not loaded.")
    order: Any = "F" if is_fortran else "C"
    if 0 in shape:
        array = np.empty(shape, dtype)
    else:
        array = np.memmap(file, dtype, "r", file.tell(), shape, order)
    return {name: array[name] for name in dtype.names} if dtype.names else {UNNAMED: array}
