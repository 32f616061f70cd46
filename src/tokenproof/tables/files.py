"""Telling a table's format from its content, and reading it."""

import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

from tokenproof.core.files import system_errors
from tokenproof.core.report import Damaged, Where
from tokenproof.records.batch import Unreadable
from tokenproof.records.compression import compression_of, decompressed
from tokenproof.records.formats import COLUMNAR
from tokenproof.records.streams import BUFFER_BYTES, as_file, buffers_of, peek
from tokenproof.storage.paths import AnyPath, local_path
from tokenproof.tables import arrow, hdf5, npy, pickles, tfrecord
from tokenproof.tables.columns import Records

_MAGIC = {
    **COLUMNAR,
    "hdf5": re.compile(rb"\x89HDF\r\n\x1a\n"),
    "npy": re.compile(rb"\x93NUMPY"),
    "npz": re.compile(rb"PK\x03\x04"),
    "pickle": re.compile(rb"\x80[\4\5]\x95.{3}\0{5}|\x80[\2-\5]([\]}]q\0|c[a-z_]{2})", re.S),
}
# When the content says nothing, the file is damaged or, for pickles, of an old protocol.
_BY_NAME = {
    "tfrecord": re.compile(r"\.tf_?records?\b"),
    "pickle": re.compile(r"\.(pkl|pickle)(\.\w+)?$"),
    "hdf5": re.compile(r"\.(h5|hdf5)$"),
    "parquet": re.compile(r"\.parquet$"),
    "arrow-file": re.compile(r"\.arrow$"),
}


def table_format(path: AnyPath) -> str | None:
    """None for anything else, token files among them."""
    with opened(path) as (head, _):
        if tfrecord.starts_tfrecord(head):
            return "tfrecord"
        by_content = (kind for kind, magic in _MAGIC.items() if magic.match(head))
        by_name = (kind for kind, name in _BY_NAME.items() if name.search(path.name.lower()))
        return next(by_content, None) or next(by_name, None)


def read_table(path: AnyPath, kind: str) -> Iterator[Records]:
    with opened(path) as (head, file):
        if kind == "tfrecord":
            yield from tfrecord.read(file)
        elif not head:
            raise Unreadable("file-cut", "The file is empty.", "Copy or make it again.", None)
        elif file.seekable() and (kind != "npy" or local_path(path)):
            yield from _read_seekable(file, kind)
        else:
            with tempfile.TemporaryFile() as copy:
                copy.writelines(buffers_of(file))
                copy.seek(0)
                yield from _read_seekable(copy, kind)


@contextmanager
def opened(path: AnyPath) -> Iterator[tuple[bytes, IO[bytes]]]:
    """The first bytes and all of them, decompressed. Damage met inside is given its place."""
    try:
        with system_errors(path), path.open("rb", buffering=1 << 20) as file:
            head = file.read(BUFFER_BYTES)
            file.seek(0)
            if _is_compressed(head) and (compression := compression_of(head)):
                head, buffers = peek(decompressed(buffers_of(file), compression), 64)
                yield head, as_file(buffers)
            else:
                yield head, file
    except Unreadable as failure:
        where = Where(str(path), record=failure.record)
        raise Damaged(failure.code, failure.cause, where, failure.hint) from None


def _is_compressed(head: bytes) -> bool:
    """A record's length or a token id can begin with gzip's two bytes."""
    is_false_gzip = head.startswith(b"\x1f\x8b") and not re.match(rb"..\x08[\0-\x1f]", head, re.S)
    return not (is_false_gzip or tfrecord.starts_tfrecord(head))


def _read_seekable(file: IO[bytes], kind: str) -> Iterator[Records]:
    if kind in ("npy", "npz"):
        return npy.read(file, kind)
    if kind in COLUMNAR:
        return arrow.read(file, kind)
    return pickles.read(file) if kind == "pickle" else hdf5.read(file)
