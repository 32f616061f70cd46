"""Pickles of NumPy arrays in plain containers, read without running anything that they name.

NumPy's own functions are never handed to the unpickler: with a crafted dtype they can be made to
follow pointers. Stand-ins take their arguments and build only arrays of numbers and strings.
"""

import pickle
import re
import struct
from collections.abc import Iterator
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from tokenproof.base.files import StagedFile
from tokenproof.dataset.tables.columns import (
    UNNAMED,
    Records,
    records_of_arrays,
    records_of_rows,
    refused_value,
)
from tokenproof.dataset.tables.rows import FixedRows
from tokenproof.inputs.batch import Unreadable, damaged

_PLAIN_DTYPE = re.compile(r"[biufSU]\d{1,6}")
_LEAVES = (int, float, bool, str, bytes, bytearray, type(None), np.generic, np.ndarray)
_MOST_LEVELS = 32
_ITEMS_ALWAYS_READ = 1_000_000


def read(file: IO[bytes]) -> Iterator[Records]:
    """Each pickle in the file is a list of records, a dict of arrays, or one array."""
    from tokenproof.dataset.tables.pickle_kernels import first_bad_opcode

    size = file.seek(0, 2)
    if (offset := first_bad_opcode(np.asarray(np.memmap(file, np.uint8, "r")))) is not None:
        raise damaged(f"The pickle is cut or corrupt at byte {offset:,}.")
    file.seek(0)
    while file.tell() < size:
        content, items = _unwrapped(_load(file), 0, {})
        if items > _ITEMS_ALWAYS_READ + 100 * size:
            raise refused_value(f"By sharing its parts, the pickle stands for {items:.0e} items.")
        if isinstance(content, list | tuple):
            yield from records_of_rows(content)
        elif isinstance(content, np.ndarray):
            yield from records_of_arrays({UNNAMED: np.atleast_1d(content)})
        elif isinstance(content, dict) and _are_columns(content):
            yield from records_of_arrays({str(name): rows for name, rows in content.items()})
        else:
            yield from records_of_rows([content])


def write(file: StagedFile, rows: FixedRows) -> None:
    """A list of dicts of (1, width) arrays, written record by record so that it is never in memory.

    It names `numpy.core`, which NumPy 1 and 2 both load.
    """
    shape = rows.shape
    constants: dict[bytes, bytes] = {}

    def shared(opcodes: bytes) -> bytes:
        return pickle.BINGET + constants.setdefault(opcodes, bytes([len(constants)]))

    template, holes = bytearray(pickle.EMPTY_DICT + pickle.MARK), []
    for name, width in shape.widths.items():
        dtype = b"f4" if name in shape.floats else b"i4"
        template += shared(_string(name.encode()))
        template += shared(b"cnumpy.core.multiarray\n_reconstruct\n")
        template += shared(b"cnumpy\nndarray\nK\0\x85C\1b\x87") + pickle.REDUCE
        # The array's state: version 1, shape, dtype, not Fortran order, and the data.
        template += b"(K\1" + shared(b"K\1J" + struct.pack("<i", width) + pickle.TUPLE2)
        template += shared(_dtype_opcodes(dtype)) + pickle.NEWFALSE
        template += pickle.BINBYTES + struct.pack("<I", 4 * width)
        holes.append(slice(len(template), len(template) + 4 * width))
        template += bytes(4 * width) + pickle.TUPLE + pickle.BUILD
    template += pickle.SETITEMS + pickle.APPEND

    memo = (opcodes + pickle.BINPUT + slot + pickle.POP for opcodes, slot in constants.items())
    file.write(pickle.PROTO + b"\4" + b"".join(memo) + pickle.EMPTY_LIST)
    for batch in rows.batches:
        out = np.tile(np.frombuffer(template, np.uint8), (len(batch), 1))
        for hole, field in zip(holes, shape.fields(batch).values(), strict=True):
            out[:, hole] = field.view(np.uint8)
        file.write(out.reshape(-1).data)
    file.write(pickle.STOP)


def _string(data: bytes) -> bytes:
    return pickle.SHORT_BINUNICODE + bytes([len(data)]) + data


def _dtype_opcodes(code: bytes) -> bytes:
    """dtype(code, False, True), given the state (3, "<", None, None, None, -1, -1, 0)."""
    state = b"(K\3" + _string(b"<") + b"NNN" + 2 * b"J\xff\xff\xff\xff" + b"K\0t"
    return b"cnumpy\ndtype\n" + _string(code) + b"\x89\x88\x87R" + state + pickle.BUILD


class _Dtype:
    __slots__ = ("dtype",)

    def __init__(self, code: str) -> None:
        if not (isinstance(code, str) and _PLAIN_DTYPE.fullmatch(code)):
            raise refused_value(f"The pickle holds an array of type {str(code)[:20]!r}.")
        self.dtype = np.dtype(code)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.dtype = self.dtype.newbyteorder(">") if state[1] == ">" else self.dtype


class _Array:
    __slots__ = ("array",)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        shape, dtype, is_fortran, data = state[-4:]
        self.array = _from_buffer(data, dtype, shape, "F" if is_fortran else "C")


def _from_buffer(data: bytes, dtype: _Dtype, shape: tuple[int, ...], order: Any) -> NDArray[Any]:
    if not isinstance(dtype, _Dtype) or not isinstance(data, bytes | bytearray):
        raise ValueError("an array has no plain data")
    return np.frombuffer(data, dtype.dtype).reshape(shape, order=order)


def _wrapped(array: NDArray[Any]) -> _Array:
    """Hide an array from the unpickler, since a pickle could set any state on a real one."""
    wrapper = _Array()
    wrapper.array = array
    return wrapper


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        # New functions each time, since a pickle can set attributes on what it is given.
        stand_ins = {
            "numpy.core.multiarray._reconstruct": lambda *_: _Array(),
            "numpy.core.multiarray.scalar": lambda dtype, data: _wrapped(
                _from_buffer(data, dtype, (), "C")
            ),
            "numpy.core.numeric._frombuffer": lambda *given: _wrapped(_from_buffer(*given)),
            "numpy.dtype": lambda code, *_: _Dtype(code),
            "numpy.ndarray": None,
            "collections.OrderedDict": dict,
            "_codecs.encode": lambda text, _: str.encode(text, "latin-1"),
            "__builtin__.bytes": lambda: b"",
        }
        if (full_name := f"{module.replace('numpy._core', 'numpy.core')}.{name}") not in stand_ins:
            raise Unreadable(
                "pickle-refused",
                f"The pickle asks to run {full_name[:100]}. Nothing was run.",
                "Only NumPy arrays, numbers and strings in lists and dicts are read.",
                None,
            )
        return stand_ins[full_name]


def _load(file: IO[bytes]) -> object:
    try:
        return _Unpickler(file, encoding="bytes").load()
    except (Unreadable, OSError):
        raise
    except MemoryError:  # A damaged length looks just like a large array.
        cause = "Memory ran out: the pickle is too large to load, or a length in it is corrupt."
        raise damaged(cause, "Compare its size with the free memory, or copy it again.") from None
    except Exception as error:  # A damaged pickle can raise anything.
        raise damaged(f"The pickle is corrupt ({type(error).__name__}: {error}).") from None


def _unwrapped(value: Any, level: int, done: dict[int, tuple[Any, int]]) -> tuple[Any, int]:
    """The value with its arrays unwrapped, and its item count. Shared items count each time."""
    if isinstance(value, _Array) and hasattr(value, "array"):
        return value.array, 1
    if isinstance(value, _LEAVES):
        return value, 1
    if level > _MOST_LEVELS or not isinstance(value, list | tuple | dict):
        raise refused_value(f"The pickle is not plain data of at most {_MOST_LEVELS} levels.")
    if id(value) not in done:
        members = value.values() if isinstance(value, dict) else value
        inner = [_unwrapped(member, level + 1, done) for member in members]
        items = [item for item, _ in inner]
        container = dict(zip(value, items, strict=True)) if isinstance(value, dict) else items
        done[id(value)] = container, 1 + sum(count for _, count in inner)
    return done[id(value)]


def _are_columns(content: dict[Any, Any]) -> bool:
    values = content.values()
    if not all(isinstance(v, list) or (isinstance(v, np.ndarray) and v.ndim) for v in values):
        return False
    return len({len(value) for value in values}) == 1
