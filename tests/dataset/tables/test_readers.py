import gzip
import os
import pickle
import random
from collections import OrderedDict

import h5py
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tokenproof
from tests.dataset.tables.examples import PACKED, UNPACKED, framed, parsed, serialized
from tests.helpers import Runs, write
from tokenproof.base.files import StagedFile
from tokenproof.dataset.tables import tfrecord
from tokenproof.dataset.tables.files import read_table, table_format
from tokenproof.dataset.tables.rows import FixedRows, RowShape

VALUES = st.one_of(
    st.lists(st.integers(-(2**63), 2**63 - 1), max_size=5),
    st.lists(st.floats(width=32, allow_nan=False), max_size=5),
    st.lists(st.binary(max_size=200), max_size=3),
)
RECORDS = st.lists(st.dictionaries(st.sampled_from(["a", "é", "", "x" * 200]), VALUES), min_size=1)


def rows_of(path):
    return [
        {name: c.of(n).tolist() for name, c in batch.columns.items() if c.form(n) != "absent"}
        for batch in read_table(path, table_format(path))
        for n in range(batch.count)
    ]


def refusal(path):
    with pytest.raises(tokenproof.Error) as caught:
        rows_of(path)
    assert caught.value.finding.where.file == str(path)
    return caught.value.finding


@given(RECORDS, st.sampled_from([PACKED, UNPACKED]), st.sampled_from([bytes, gzip.compress]))
def test_any_example_that_protobuf_writes(tmp_path, records, kind, pack):
    data = framed(serialized(record, kind) for record in records)
    assert rows_of(write(tmp_path / "any", pack(data))) == records


@given(
    st.lists(st.lists(st.integers(0, 2**31 - 1), min_size=3, max_size=3), min_size=1),
    st.integers(0, 31),
)
def test_protobuf_reads_what_we_write(tmp_path, rows, shift):
    values = np.array(rows, np.int32) >> shift
    values[:, 2] = np.float32(0.5).view(np.int32)
    file = StagedFile(tmp_path / "ours")
    tfrecord.write(file, FixedRows(RowShape({"i": 2, "f": 1}, frozenset("f")), len(rows), [values]))
    file.finish()
    assert parsed(file.path) == [{"i": row[:2], "f": [0.5]} for row in values.tolist()]


@given(RECORDS, st.randoms(use_true_random=False))
def test_a_payload_that_is_no_example_is_kept_whole_or_parsed_safely(tmp_path, records, draw):
    damaged = bytearray(serialized(records[0]) + b"\x0a\x00")
    for _ in range(3):
        damaged[draw.randrange(len(damaged))] = draw.choice([0, 8, 10, 18, 26, 127, 128, 255])
    good = {"a": [1, 2]}
    first, _, plain, last = rows_of(
        write(
            tmp_path / "any", framed([serialized(good), bytes(damaged), b"text", serialized(good)])
        )
    )
    assert (first, plain, last) == (good, {"payload": [b"text"]}, good)


def test_a_plain_tfrecord_that_begins_like_gzip(tmp_path):
    assert len(rows_of(write(tmp_path / "any", framed([bytes(0x088B1F)])))) == 1


def test_every_cut_and_every_flipped_bit_of_a_tfrecord_is_placed(tmp_path):
    one = framed([serialized({"a": [1, 2, 3]})])
    for place in range(len(one)):
        flipped = bytearray(one)
        flipped[place] ^= 4
        finding = refusal(write(tmp_path / "a.tfrecord", one * 2 + flipped + one))
        assert (finding.code, finding.where.record) == ("checksum-mismatch", 2)
        finding = refusal(write(tmp_path / "a.tfrecord", one * 2 + one[: place or 1]))
        assert (finding.code, finding.where.record) == ("file-cut", 2)


@pytest.mark.parametrize("protocol", range(6))
def test_pickles_of_every_protocol(tmp_path, protocol):
    shared = np.arange(6, dtype=">i2").reshape(2, 3).T
    record = OrderedDict(a=shared, b=np.float32(0.5), c="é", d={"e": (1, 2)}, f=np.empty(0))
    expected = {"a": [0, 3, 1, 4, 2, 5], "b": [0.5], "c": ["é".encode()], "d.e": [1, 2], "f": []}
    assert (
        rows_of(write(tmp_path / "a.pkl", pickle.dumps([record, record], protocol) * 2))
        == [expected] * 4
    )


def test_a_pickle_runs_nothing(tmp_path):
    marker = tmp_path / "ran"
    for content in [
        Runs(os.mkdir, (str(marker),)),
        Runs(np.save, (str(marker), 1)),
        Runs(np.ndarray, ((1,), "O", b"\x41" * 8)),
        np.array([{}], object),
        np.zeros(1, [("a", "O")]),
        {1, 2},
    ]:
        finding = refusal(write(tmp_path / "a.pkl", pickle.dumps([{"a": content}])))
        assert finding.code in ("pickle-refused", "unsupported-value", "damaged-input")
    assert [path.name for path in tmp_path.iterdir()] == ["a.pkl"]


def test_a_small_pickle_cannot_ask_for_much(tmp_path):
    laughs, loop = [1], []
    for _ in range(25):
        laughs = [laughs] * 10
    loop.append(loop)
    huge_memo_index = b"\x80\x02]r\xff\xff\xff\x7f."
    for data in (pickle.dumps([laughs]), pickle.dumps(loop), huge_memo_index):
        assert refusal(write(tmp_path / "a.pkl", data)).code in (
            "unsupported-value",
            "damaged-input",
        )


def save_hdf5(path, arrays):
    with h5py.File(path, "w") as file:
        file.update(arrays)


@pytest.mark.parametrize("name", ["a.pkl", "a.npz", "a.npy", "a.h5", "a.parquet"])
def test_no_damage_ends_in_a_traceback(tmp_path, name):
    import pyarrow.parquet

    path, rows = tmp_path / name, np.arange(40).reshape(10, 4)
    {
        "a.pkl": lambda: write(path, pickle.dumps([{"a": row} for row in rows])),
        "a.npz": lambda: np.savez_compressed(path, a=rows),
        "a.npy": lambda: np.save(path, rows),
        "a.h5": lambda: save_hdf5(path, {"a": rows}),
        "a.parquet": lambda: pyarrow.parquet.write_table(pyarrow.table({"a": rows.tolist()}), path),
    }[name]()
    healthy, draw = path.read_bytes(), random.Random(0)
    refusal(write(path, healthy[:-9]))
    for number in range(150):
        data = bytearray(healthy)
        data[draw.randrange(8, len(data))] = draw.randrange(256)
        assert tokenproof.verify(write(tmp_path / f"{number}{name}", bytes(data))).ok in (
            True,
            False,
        )


def test_hdf5_reads_no_other_file(tmp_path):
    save_hdf5(tmp_path / "other.h5", {"secret": [7]})
    save_hdf5(
        tmp_path / "a.h5", {"a": [1], "b": h5py.ExternalLink(str(tmp_path / "other.h5"), "secret")}
    )
    assert rows_of(tmp_path / "a.h5") == [{"a": [1]}]
    with h5py.File(tmp_path / "b.h5", "w") as file:
        file.create_dataset("a", (4,), "u1", external=[(str(tmp_path / "other.h5"), 0, 4)])
    assert refusal(tmp_path / "b.h5").code == "unsupported-value"


def test_fields_of_unequal_length(tmp_path):
    save_hdf5(path := tmp_path / "a.hdf5", {"ids": np.ones((3, 4)), "label": np.ones(2)})
    [finding] = tokenproof.verify(path).findings
    assert (finding.code, finding.where.file) == ("fields-uneven", str(path))
    assert "{'ids': 3, 'label': 2}" in finding.message
    save_hdf5(path, {"ids": np.ones((3, 4)), "label": np.ones(3)})
    assert tokenproof.verify(path).ok
