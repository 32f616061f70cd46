"""The protocol buffer `tf.train.Example`, written and parsed in compiled loops.

Example { Features 1 }; Features { repeated entry 1 }; entry { name 1, Feature 2 };
Feature { BytesList 1 | FloatList 2 | Int64List 3 }; each list { repeated value 1 }.
"""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tokenproof.base.kernels import inlined, kernel

Array: TypeAlias = NDArray[Any]

EMPTY, BYTES, FLOATS, INTEGERS = 0, 1, 2, 3
# The bytes of TFRecord framing before and after a payload.
BEFORE, AFTER = 12, 4


@inlined
def _varint_size(value: int) -> int:
    return 1 + (value >= 1 << 7) + (value >= 1 << 14) + (value >= 1 << 21) + (value >= 1 << 28)


@inlined
def _extra_bytes(value: int) -> int:
    """`_varint_size(value) - 1`, computed in 32 bits so that it vectorizes well."""
    low = np.int32(np.int32(value >= np.int32(1 << 7)) + np.int32(value >= np.int32(1 << 14)))
    high = np.int32(np.int32(value >= np.int32(1 << 21)) + np.int32(value >= np.int32(1 << 28)))
    return np.int32(low + high)


@inlined
def _wrapped(size: int) -> int:
    return 1 + _varint_size(size) + size


@kernel
def _put_head(out: Array, at: int, tag: int, size: int) -> int:
    out[at] = tag
    at += 1
    while size >= 128:
        out[at] = size & 127 | 128
        size >>= 7
        at += 1
    out[at] = size
    return at + 1


@kernel
def write_examples(
    rows: Array,
    edges: Array,
    is_float: Array,
    names: Array,
    name_edges: Array,
    sizes: Array,
    out: Array,
    ends: Array,
) -> None:
    """Write each row of non-negative int32 with room for its framing, and note where each ends.

    Feature f is `row[edges[f]:edges[f + 1]]`; floats are given as their bits. `sizes` is scratch.
    """
    features = len(is_float)
    at = 0
    for record in range(len(rows)):
        total = 0
        for f in range(features):
            values = rows[record, edges[f] : edges[f + 1]]
            size = np.int32(0)
            for i in range(len(values)):
                size = np.int32(size + _extra_bytes(values[i]))
            sizes[f] = 4 * len(values) if is_float[f] else len(values) + size
            name_size = _wrapped(name_edges[f + 1] - name_edges[f])
            total += _wrapped(name_size + _wrapped(_wrapped(_wrapped(sizes[f]))))
        at = _put_head(out, at + BEFORE, 0x0A, total)
        for f in range(features):
            name, feature_size = (
                names[name_edges[f] : name_edges[f + 1]],
                _wrapped(_wrapped(sizes[f])),
            )
            at = _put_head(out, at, 0x0A, _wrapped(len(name)) + _wrapped(feature_size))
            at = _put_head(out, at, 0x0A, len(name))
            for i in range(len(name)):
                out[at + i] = name[i]
            at = _put_head(out, at + len(name), 0x12, feature_size)
            at = _put_head(out, at, 0x12 if is_float[f] else 0x1A, _wrapped(sizes[f]))
            at = _put_head(out, at, 0x0A, sizes[f])
            _put_values(out[at:], rows[record, edges[f] : edges[f + 1]], is_float[f], sizes[f])
            at += sizes[f]
        at += AFTER
        ends[record] = at


@kernel
def _put_values(out: Array, values: Array, is_float: bool, size: int) -> None:
    if is_float:
        for i in range(len(values)):
            for byte in range(4):
                out[4 * i + byte] = values[i] >> 8 * byte
    elif size == len(values):
        for i in range(len(values)):
            out[i] = values[i]
    else:
        at, filled = np.uint64(0), len(values)
        while values[filled - 1] == 0:
            filled -= 1
        for i in range(filled):
            value = np.uint32(values[i])
            while value >= 1 << 21:
                out[at] = value & 127 | 128
                value = np.uint32(value >> 7)
                at += np.uint64(1)
            # Write three bytes even if fewer are needed, to avoid an unpredictable branch.
            second, third = (value + 0xFFFFFF80) >> 32, (value + 0xFFFFC000) >> 32
            out[at] = value & 127 | second << 7
            out[at + np.uint64(1)] = value >> 7 & 127 | third << 7
            out[at + np.uint64(2)] = value >> 14
            at += np.uint64(1 + second + third)
        padding = out[size - (len(values) - filled) : size]
        for i in range(len(padding)):
            padding[i] = 0


@kernel
def _field(data: Array, at: int, end: int) -> tuple[int, int, int]:
    """The tag of the field at `at`, or -1 if it is malformed, and where its content lies."""
    tag = np.int64(data[at])
    at += 1
    if tag == 0x0D:
        return (tag if at + 4 <= end else -1), at, at + 4
    stop, value = at, 0
    while stop < end and stop - at < 10:
        value |= np.int64(data[stop] & 127) << 7 * (stop - at)
        stop += 1
        if data[stop - 1] < 128:
            if tag == 0x08:
                return tag, at, stop
            if tag & 0x87 == 2 and 0 <= value <= end - stop:
                return tag, stop, stop + value
            break
    return -1, end, end


@kernel
def _read_varints(packed: Array, out: Array) -> int:
    bits = np.uint8(0)
    for i in range(len(packed)):
        bits = np.uint8(bits | packed[i])
    if bits < 128:  # Masks and segments: one byte each.
        for i in range(len(packed)):
            out[i] = packed[i]
        return len(packed)
    count, value, shift = 0, 0, 0
    for i in range(len(packed)):
        goes_on = np.int64(packed[i] >> 7)
        value |= np.int64(packed[i] & 127) << (shift & 63)
        out[np.uint64(count)] = value
        count += 1 - goes_on
        value, shift = value & -goes_on, (shift + 7) & -goes_on
    return count


@kernel
def _read_list(data: Array, at: int, end: int, kind: int, values: Array, used: int) -> int:
    """Append a list's values, packed or not, and return how many there now are, or -1."""
    while at < end:
        tag, start, at = _field(data, at, end)
        if kind == BYTES and tag == 0x0A:
            values[used], values[used + 1] = start, at
            used += 2
        elif kind == FLOATS and tag in (0x0A, 0x0D) and (at - start) % 4 == 0:
            for i in range(start, at, 4):
                values[used] = data[i] | data[i + 1] << 8 | data[i + 2] << 16 | data[i + 3] << 24
                used += 1
        elif kind == INTEGERS and tag in (0x0A, 0x08) and (at == start or data[at - 1] < 128):
            used += _read_varints(data[start:at], values[used:])
        else:
            return -1
    return used


@kernel
def _read_entry(data: Array, at: int, end: int, entry: Array, values: Array, used: int) -> int:
    """Fill `entry[1:]` with the name's hash, start and stop, the kind, and the values' span."""
    name_start, name_stop, kind, first = 0, 0, EMPTY, used
    while at < end and used >= 0:
        tag, start, at = _field(data, at, end)
        if tag == 0x0A:
            name_start, name_stop = start, at
        elif tag != 0x12:
            return -1
        elif start < at:
            tag, list_start, list_stop = _field(data, start, at)
            if list_stop != at or tag not in (0x0A, 0x12, 0x1A) or kind != EMPTY:
                return -1
            kind = tag >> 3
            used = _read_list(data, list_start, list_stop, kind, values, used)
    name_hash = name_stop - name_start
    for i in range(name_start, name_stop):
        name_hash = (name_hash ^ np.int64(data[i])) * 0x100000001B3
    entry[1], entry[2], entry[3] = name_hash, name_start, name_stop
    entry[4], entry[5], entry[6] = kind, first, used
    return used


@kernel
def read_examples(
    data: Array, spans: Array, entries: Array, values: Array, is_example: Array
) -> int:
    """Parse each payload into rows of `entries`, which begin with its number. Returns their count.

    `values` gets integers as they are, floats as their bits, and bytes as their start and stop.
    """
    count, used = 0, 0
    for record in range(len(spans)):
        count_before, used_before = count, used
        at, end = spans[record, 0], spans[record, 1]
        while at < end and used >= 0:
            tag, inner, at = _field(data, at, end)
            used = used if tag == 0x0A else -1
            while inner < at and used >= 0:
                tag, start, inner = _field(data, inner, at)
                if tag != 0x0A or count == len(entries):
                    used = -1
                else:
                    entries[count, 0] = record
                    used = _read_entry(data, start, inner, entries[count], values, used)
                    count += 1
        is_example[record] = used >= 0
        if used < 0:
            count, used = count_before, used_before
    return count


@kernel
def gather(values: Array, starts: Array, offsets: Array, out: Array) -> None:
    for record in range(len(starts)):
        source, target = values[starts[record] :], out[offsets[record] : offsets[record + 1]]
        for i in range(len(target)):
            target[i] = source[i]
