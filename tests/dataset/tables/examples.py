"""TFRecords without tokenproof: Google's protobuf library, and the framing from its definition."""

import gzip
import struct

import google_crc32c
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format

_LIST = 'message_type {{ name: "{}" field {{ name: "value" number: 1 label: 3 type: {} }} }}'
_MEMBER = 'field {{ name: "{}" number: {} label: {} type: 11 type_name: "{}" }}'
_KINDS = {bytes: ("Bytes", 12), float: ("Floats", 2), int: ("Integers", 3)}


def _example_class(syntax):
    """proto3 packs lists of numbers, and proto2 does not."""
    kinds = " ".join(_MEMBER.format(n, i, 1, n) for i, (n, _) in enumerate(_KINDS.values(), 1))
    source = f"""
        name: "example.proto" syntax: "{syntax}"
        {" ".join(_LIST.format(*kind) for kind in _KINDS.values())}
        message_type {{ name: "Feature" {kinds} }}
        message_type {{
            name: "Entry"
            field {{ name: "key" number: 1 label: 1 type: 9 }}
            {_MEMBER.format("value", 2, 1, "Feature")}
        }}
        message_type {{ name: "Features" {_MEMBER.format("entries", 1, 3, "Entry")} }}
        message_type {{ name: "Example" {_MEMBER.format("features", 1, 1, "Features")} }}
    """
    pool = descriptor_pool.DescriptorPool()
    pool.Add(text_format.Parse(source, descriptor_pb2.FileDescriptorProto()))
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Example"))


PACKED, UNPACKED = _example_class("proto3"), _example_class("proto2")


def serialized(record, kind=PACKED):
    example = kind()
    for name, values in record.items():
        feature = example.features.entries.add(key=name).value
        if values:
            getattr(feature, _KINDS[type(values[0])][0]).value.extend(values)
    return example.SerializeToString()


def _check(data):
    crc = google_crc32c.value(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)


def framed(payloads):
    parts = (part for payload in payloads for part in (struct.pack("<Q", len(payload)), payload))
    return b"".join(part + _check(part) for part in parts)


def parsed(path):
    data = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    payloads, at = [], 0
    while at < len(data):
        [length] = struct.unpack_from("<Q", data, at)
        payloads.append(data[at + 12 : at + 12 + length])
        at += length + 16
    assert framed(payloads) == data
    return [
        {
            entry.key: [v for _, kind in entry.value.ListFields() for v in kind.value]
            for entry in PACKED.FromString(payload).features.entries
        }
        for payload in payloads
    ]
