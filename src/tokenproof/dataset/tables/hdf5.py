"""HDF5: each dataset is a field, and its first axis counts the records."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from tokenproof.dataset.tables.columns import Records, records_of_arrays, refused_value
from tokenproof.inputs.batch import damaged


def read(file: IO[bytes]) -> Iterator[Records]:
    import h5py

    fields: dict[str, Any] = {}

    def collect(name: str, node: Any) -> None:
        if not isinstance(node, h5py.Dataset):
            return
        if node.is_virtual or node.external:
            raise refused_value(f"The dataset {name!r} points to other files, which are not read.")
        fields[name] = node if node.shape else np.atleast_1d(node[()])

    try:
        with h5py.File(file, "r") as root:
            root.visititems(collect)  # This follows no link to another file.
            yield from records_of_arrays(fields)
    except (OSError, RuntimeError, KeyError, ValueError, TypeError, OverflowError) as error:
        raise damaged(f"The HDF5 file is cut or corrupt ({error}).") from None


def write(path: Path, count: int, batches: Iterable[Mapping[str, NDArray[Any]]]) -> None:
    """An array of arrays becomes a dataset of variable length. Nothing is compressed."""
    import h5py

    # Through a Python file, a full disk is an OSError; HDF5's own driver can crash on it.
    with path.open("w+b") as file, h5py.File(file, "w") as root:
        datasets: dict[str, Any] = {}  # Looking one up by name costs more than a write.
        start = 0
        for batch in batches:
            for name, rows in batch.items():
                dtype = h5py.vlen_dtype(rows[0].dtype) if rows.dtype == object else rows.dtype
                if name not in datasets:
                    shape = (count, *rows.shape[1:])
                    datasets[name] = root.create_dataset(name, shape, dtype, track_times=False)
                place = np.s_[start : start + len(rows)]
                datasets[name].write_direct(np.ascontiguousarray(rows, dtype), None, place)
            start += len(rows)
