"""Detects a table's format from its content, and reads it."""

import json
import re
import tempfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from itertools import islice
from typing import IO, NamedTuple

import msgspec

from tokenproof.base.files import system_errors
from tokenproof.base.findings import Damaged, Error, Where
from tokenproof.base.storage.paths import AnyPath, local_path
from tokenproof.base.storage.store import is_storage_error
from tokenproof.dataset.tables import arrow, hdf5, npy, pickles, tfrecord
from tokenproof.dataset.tables.columns import RECORDS_AT_ONCE, Records, records_of_rows
from tokenproof.inputs.batch import Unreadable
from tokenproof.inputs.compression import compression_of, decompressed
from tokenproof.inputs.corpus import Corpus
from tokenproof.inputs.fields import parsed_record
from tokenproof.inputs.formats import COLUMNAR
from tokenproof.inputs.input import file_input
from tokenproof.inputs.options import AnyRecordOptions
from tokenproof.inputs.reader import Reader
from tokenproof.inputs.streams import BUFFER_BYTES, as_file, buffers_of, peek

_MAGIC = {
    **COLUMNAR,
    "hdf5": re.compile(rb"\x89HDF\r\n\x1a\n"),
    "npy": re.compile(rb"\x93NUMPY"),
    "npz": re.compile(rb"PK\x03\x04"),
    "pickle": re.compile(rb"\x80[\4\5]\x95.{3}\0{5}|\x80[\2-\5]([\]}]q\0|c[a-z_]{2})", re.S),
}
# The fallback if no magic bytes match, as in a damaged file or a pickle of an old protocol.
_BY_NAME = {
    "tfrecord": re.compile(r"\.tf_?records?\b"),
    "pickle": re.compile(r"\.(pkl|pickle)(\.\w+)?$"),
    "hdf5": re.compile(r"\.(h5|hdf5)$"),
    "parquet": re.compile(r"\.parquet$"),
    "arrow-file": re.compile(r"\.arrow$"),
    "jsonl": re.compile(r"\.(jsonl?|ndjson)(\.(gz|zst|bz2|xz))?$"),
}
_JSON = json.JSONDecoder(strict=False)
_JSON_WITH_IDS = re.compile(rb'"(input|chosen|chosen_input)_ids"\s*:\s*\[')


class TableFile(NamedTuple):
    path: AnyPath
    format: str


def format_by_suffix(path: AnyPath) -> str | None:
    return next((kind for kind, name in _BY_NAME.items() if name.search(path.name.lower())), None)


def table_format(path: AnyPath, is_named: bool = True) -> str | None:
    """The format of a table. None for any other file, including token files.

    Folders hold all kinds of JSON, so a JSON file counts only if `is_named` or if it has ids.
    """
    with opened(path) as (head, _):
        if tfrecord.starts_tfrecord(head):
            return "tfrecord"
    by_content = next((kind for kind, magic in _MAGIC.items() if magic.match(head)), None)
    kind = by_content or format_by_suffix(path)
    if kind == "jsonl" and not is_named:
        with opened(path) as (_, file):
            return kind if _JSON_WITH_IDS.search(file.read(BUFFER_BYTES)) else None
    return kind


def read_table(path: AnyPath, kind: str, nested: Collection[str] = ()) -> Iterator[Records]:
    """In JSON, Parquet and Arrow, the fields in `nested` are left as they are."""
    return _read_json(path, nested) if kind == "jsonl" else _read_binary(path, kind, nested)


def first_records(tables: list[TableFile]) -> Records | None:
    """The first batch of records. If there is none and a table is damaged, that is raised."""
    damage = None
    for table in tables:
        try:
            if records := next(read_table(*table), None):
                return records
        except Damaged as error:
            damage = damage or error
    if damage:
        raise damage
    return None


def _read_json(path: AnyPath, nested: Collection[str]) -> Iterator[Records]:
    reader = Reader(AnyRecordOptions(input_format="json"))
    reader.missing_flags = ("--on-error", "--encoding", "--include")
    try:
        with Corpus([file_input(path, "train")], reader) as corpus:
            found = corpus.each_record(corpus.ledger(), lambda _, text: _parsed(text))
            while batch := [record for _, record in islice(found, RECORDS_AT_ONCE)]:
                yield from records_of_rows(batch, nested)
    except Error as error:
        if is_storage_error(error) or error.finding.code == "system-error":
            raise
        raise Damaged.of(error.finding) from None


def _parsed(text: str) -> object:
    try:
        return msgspec.json.decode(text)
    except (ValueError, RecursionError):  # `json` is slower, but reads NaN and names the fault.
        return parsed_record(text, _JSON)


def _read_binary(path: AnyPath, kind: str, nested: Collection[str]) -> Iterator[Records]:
    with opened(path) as (head, file):
        if kind == "tfrecord":
            yield from tfrecord.read(file)
        elif not head:
            raise Unreadable("file-cut", "The file is empty.", "Copy or make it again.", None)
        elif file.seekable() and (kind != "npy" or local_path(path)):
            yield from _read_seekable(file, kind, nested)
        else:
            with tempfile.TemporaryFile() as copy:
                copy.writelines(buffers_of(file))
                copy.seek(0)
                yield from _read_seekable(copy, kind, nested)


@contextmanager
def opened(path: AnyPath) -> Iterator[tuple[bytes, IO[bytes]]]:
    """Gives a file's first bytes and a decompressed stream. Read errors get the file's path."""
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


def _read_seekable(file: IO[bytes], kind: str, nested: Collection[str]) -> Iterator[Records]:
    if kind in ("npy", "npz"):
        return npy.read(file, kind)
    if kind in COLUMNAR:
        return arrow.read(file, kind, nested)
    return pickles.read(file) if kind == "pickle" else hdf5.read(file)
