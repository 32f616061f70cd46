"""TFRecord: a uint64 length, its checksum, the payload, and its checksum (masked CRC-32C)."""

import struct
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import IO, Any

import numpy as np
from google_crc32c import value as crc32c
from numpy.typing import NDArray

from tokenproof.base.arrays import offsets_from
from tokenproof.base.files import StagedFile
from tokenproof.dataset.tables.columns import ABSENT, Column, Records, column_of
from tokenproof.dataset.tables.rows import FixedRows
from tokenproof.inputs.batch import Unreadable
from tokenproof.inputs.options import MAX_RECORD_BYTES

# The field of a record whose payload is no tf.train.Example.
PAYLOAD = "payload"
_HEADER = struct.Struct("<QI")
_CHECK = struct.Struct("<I")
_BATCH_BYTES = 1 << 20
_MOST_ENTRIES = 1 << 20


def starts_tfrecord(head: bytes) -> bool:
    return len(head) >= _HEADER.size and _HEADER.unpack_from(head)[1] == _masked(crc32c(head[:8]))


def payloads(file: IO[bytes]) -> Iterator[bytes]:
    """Each record's payload, after verifying both of its checksums."""
    number = 0
    lengths: dict[bytes, int] = {}  # Headers repeat, so each is checked only once.
    while header := file.read(_HEADER.size):
        if (length := lengths.get(header)) is None:
            length = lengths[header] = _checked_length(header, number)
        payload, check = file.read(length), file.read(_CHECK.size)
        if len(check) < _CHECK.size:
            raise _damage("file-cut", "The file ends inside this record.", number)
        if _CHECK.unpack(check)[0] != _masked(crc32c(payload)):
            raise _damage("checksum-mismatch", "The checksum of this record is wrong.", number)
        yield payload
        number += 1


def read(file: IO[bytes]) -> Iterator[Records]:
    held: list[bytes] = []
    size = 0
    for payload in payloads(file):
        held.append(payload)
        size += len(payload) + _HEADER.size
        if size >= _BATCH_BYTES:
            yield parse_examples(held)
            held, size = [], 0
    if held:
        yield parse_examples(held)


def parse_examples(held: list[bytes]) -> Records:
    from tokenproof.dataset.tables import example_kernels

    data, edges = b"".join(held), offsets_from([len(payload) for payload in held])
    entries = np.empty((min(len(data) // 2, _MOST_ENTRIES), 7), np.int64)
    values, is_example = np.empty(len(data) + 1, np.int64), np.empty(len(held), bool)
    spans = np.stack([edges[:-1], edges[1:]], axis=1)
    buffer = np.frombuffer(data, np.uint8)
    entries = entries[: example_kernels.read_examples(buffer, spans, entries, values, is_example)]
    by_name = entries[np.argsort(entries[:, 1], kind="stable")]
    columns = {}
    name_starts = np.flatnonzero(np.diff(by_name[:, 1])) + 1
    groups = np.split(by_name, name_starts) if len(entries) else []
    for ours in groups:
        name = data[ours[0, 2] : ours[0, 3]].decode(errors="backslashreplace")
        columns[name] = _column(ours, len(held), values, data)
    if not is_example.all():
        others = [[] if ok else payload for payload, ok in zip(held, is_example, strict=True)]
        raw = column_of(others)
        columns[PAYLOAD] = raw._replace(forms=np.where(is_example, ABSENT, ""))
    return Records(len(held), dict(sorted(columns.items())))


def write(file: StagedFile, rows: FixedRows) -> None:
    """Features keep their order, so the bytes equal those of protobuf's pure-Python encoder."""
    from tokenproof.dataset.tables.example_kernels import AFTER, BEFORE, write_examples

    shape = rows.shape
    names = [name.encode() for name in shape.widths]
    is_float = np.array([name in shape.floats for name in shape.widths])
    layout = (np.array(shape.edges), is_float, np.frombuffer(b"".join(names), np.uint8))
    name_edges = offsets_from([len(name) for name in names])
    most_bytes = 5 * shape.edges[-1] + 64 * len(names) + int(name_edges[-1])
    for batch in rows.batches:
        out, ends = np.empty(len(batch) * most_bytes, np.uint8), np.empty(len(batch), np.int64)
        write_examples(batch, *layout, name_edges, np.empty(len(names), np.int64), out, ends)
        starts = np.append(0, ends[:-1])
        lengths = ends - starts - BEFORE - AFTER
        headers = b"".join(map(_header, lengths.tolist()))
        _scatter(out, starts, np.frombuffer(headers, f"V{_HEADER.size}"))
        data = out[: ends[-1]].tobytes()
        spans = zip((starts + BEFORE).tolist(), (ends - AFTER).tolist(), strict=True)
        crcs = np.array([crc32c(data[start:stop]) for start, stop in spans], np.int64)
        _scatter(out, ends - AFTER, _masked(crcs).astype("<u4"))
        file.write(out[: ends[-1]].data)


def write_payloads(file: StagedFile, held: Iterable[bytes]) -> None:
    for payload in held:
        file.write(_header(len(payload)) + payload + _CHECK.pack(_masked(crc32c(payload))))


def _checked_length(header: bytes, record: int) -> int:
    if len(header) < _HEADER.size:
        raise _damage("file-cut", "The file ends inside this record's header.", record)
    if not starts_tfrecord(header):
        raise _damage("checksum-mismatch", "The checksum of this record's length is wrong.", record)
    if (length := _HEADER.unpack(header)[0]) > MAX_RECORD_BYTES:
        raise _damage("record-too-large", f"The record claims {length:,} bytes.", record)
    return int(length)


def _column(
    entries: NDArray[np.int64], count: int, values: NDArray[np.int64], data: bytes
) -> Column:
    from tokenproof.dataset.tables.example_kernels import BYTES, FLOATS, gather

    # As in protobuf, the last entry of a name wins; -1 marks a record without one.
    latest = np.full(count, -1)
    latest[entries[:, 0]] = np.arange(len(entries))
    kinds, starts, stops = (np.where(latest < 0, 0, entries[latest, n]) for n in (4, 5, 6))
    forms = np.where(latest < 0, ABSENT, "") if (latest < 0).any() else None
    offsets = offsets_from(stops - starts)
    gather(values, starts, offsets, flat := np.empty(offsets[-1], np.int64))

    def typed(words: NDArray[np.int64], kind: int) -> Any:
        if kind == BYTES:
            return [data[start:stop] for start, stop in words.reshape(-1, 2).tolist()]
        return words.astype(np.uint32).view(np.float32) if kind == FLOATS else words

    used = set(kinds[stops > starts].tolist())
    if BYTES not in used and len(used) <= 1:
        return Column(typed(flat, max(used, default=0)), offsets, forms)
    each = [typed(flat[offsets[n] : offsets[n + 1]], kinds[n]) for n in range(count)]
    return column_of(each)._replace(forms=forms)


def _masked(crc: Any) -> Any:
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


@lru_cache(maxsize=4096)
def _header(length: int) -> bytes:
    return _HEADER.pack(length, _masked(crc32c(struct.pack("<Q", length))))


def _scatter(out: NDArray[np.uint8], places: NDArray[np.int64], words: NDArray[Any]) -> None:
    out[places[:, None] + np.arange(words.itemsize)] = words.view(np.uint8).reshape(len(places), -1)


def _damage(code: str, cause: str, record: int) -> Unreadable:
    return Unreadable(code, cause, "Copy or make the file again.", None, record)
