import itertools
import json
import pickle

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import feather, parquet

import tokenproof
from tests.dataset.layouts.foreign import WRITERS, bare, documents, flat
from tests.dataset.tables.examples import framed, serialized
from tests.dataset.tables.test_readers import save_hdf5
from tests.helpers import codes, command, prose, write

COUNT = 1300


def arrays():
    draw = np.random.default_rng(0)
    return {
        "ids": draw.integers(0, 30_000, (COUNT, 12)),
        "weights": draw.random((COUNT, 3), np.float32),
        "label": draw.integers(0, 2, COUNT),
    }


def rows(data):
    return [
        {name: np.atleast_1d(a[n]) for name, a in data.items()} for n in range(len(data["ids"]))
    ]


def table(data):
    return pa.table({name: list(a) if a.ndim > 1 else a for name, a in data.items()})


def narrowed(data):
    return {name: a.astype(np.int16) if a.dtype.kind == "i" else a for name, a in data.items()}


def save_npz(path, data):
    with path.open("wb") as file:
        np.savez(file, **data)


SAVERS = {
    "tfrecord": lambda path, data: write(
        path, framed(serialized({n: v.tolist() for n, v in row.items()}) for row in rows(data))
    ),
    "pickle": lambda path, data: write(
        path, pickle.dumps([{n: v[None] for n, v in row.items()} for row in rows(data)])
    ),
    "hdf5": lambda path, data: save_hdf5(path, narrowed(data)),
    "parquet": lambda path, data: parquet.write_table(table(data), path, row_group_size=300),
    "arrow-file": lambda path, data: feather.write_feather(table(narrowed(data)), path),
    "npz": save_npz,
}


@pytest.fixture
def diff(tmp_path):
    """No file has a suffix, so each format has to be found from its content."""

    def run(a, b, kinds=("tfrecord", "hdf5"), **options):
        for name, data, kind in zip("ab", (a, b), kinds, strict=True):
            SAVERS[kind](tmp_path / name, data)
        return tokenproof.diff(tmp_path / "a", tmp_path / "b", **options)

    return run


@pytest.mark.parametrize(
    "kinds", list(itertools.combinations_with_replacement(SAVERS, 2)), ids="-".join
)
def test_any_two_formats_agree_until_one_value_changes(diff, kinds):
    same = diff(arrays(), arrays(), kinds)
    assert (same.findings, same.stats["records"], same.stats["formats"]) == (
        [],
        [COUNT] * 2,
        list(kinds),
    )
    changed = arrays()
    changed["ids"][[1100, 1200], 7] += 1
    changed["label"][1200] ^= 1
    report = diff(arrays(), changed, kinds)
    [finding] = report.findings
    assert finding.location.endswith("record 1100, field ids, position 7")
    assert (finding.expected, finding.actual) == (
        arrays()["ids"][1100, 3:].tolist(),
        changed["ids"][1100, 3:].tolist(),
    )
    assert report.stats["differing_by_field"] == {"ids": 2, "weights": 0, "label": 1}
    assert report.stats["records_differing"] == 2


def taken(numbers):
    return {name: array[numbers] for name, array in arrays().items()}


def test_the_same_records_in_another_order(diff):
    report = diff(arrays(), taken([*range(5), 900, *range(6, 900), 5, *range(901, COUNT)]))
    assert codes(report) == ["values-differ", "order-differs"]
    assert "record 5 is B's 900" in report.findings[1].message


@pytest.mark.parametrize("missing", [[0], [700], [3, 1000], [COUNT - 1]])
def test_shifted_by_missing_records(diff, missing):
    fewer = taken(np.delete(np.arange(COUNT), missing))
    for a, b, words in ((arrays(), fewer, "B is A"), (fewer, arrays(), "A is B")):
        report = diff(a, b)
        assert codes(report)[-2:] == ["count-differs", "records-missing"]
        assert report.findings[-1].where.record == missing[0]
        assert words in report.findings[-1].message


def test_a_repeated_record_is_not_called_another_order(diff):
    assert codes(diff(arrays(), taken([1, *range(1, COUNT)]))) == ["values-differ"]


def test_atol_is_for_floats_alone_and_nan_is_itself(diff):
    a, b = arrays(), arrays()
    a["weights"][0, 0] = b["weights"][0, 0] = np.nan
    b["weights"][9, 1] += 0.01
    assert "0.01 apart" in diff(a, b).findings[0].hint
    assert diff(a, b, atol=0.011).ok
    b["weights"][9, 1] = np.nan
    assert diff(a, b, atol=100).findings[0].where.record == 9
    json.dumps(diff(a, b).to_dict(), allow_nan=False)
    b = {**a, "label": a["label"] ^ 1}
    assert not diff(a, b, atol=100).ok


@pytest.mark.parametrize(
    ("a", "b", "same"),
    [
        (np.ones((1, 1, 4)), [1, 1, 1, 1], True),
        (3, np.array([3], np.uint8), True),
        ([[1, 2], [3, 4]], np.array([[1, 2], [3, 4]]), True),
        ("é", "é".encode(), True),
        (np.ones(4), 1, False),
        (np.ones((4, 1)), np.ones(4), False),
        (np.ones((2, 3)), np.ones((3, 2)), False),
        ([[1], [2, 3]], [[1, 2], [3]], False),
        (np.array([2**53 + 1]), np.array([2**53], np.uint64), False),
        (np.array([-1], np.int16), np.array([65_535], np.uint16), False),
        (None, [], False),
        ("1", 1, False),
    ],
)
def test_width_and_leading_axes_do_not_count_but_nothing_is_broadcast(tmp_path, a, b, same):
    paths = [
        write(tmp_path / name, pickle.dumps([{"x": value}])) for name, value in (("a", a), ("b", b))
    ]
    assert tokenproof.diff(*paths).ok == tokenproof.diff(*reversed(paths)).ok == same


def test_a_field_on_one_side_only(diff):
    report = diff(arrays(), {**arrays(), "extra": np.zeros(COUNT)})
    assert codes(report)[-1] == "fields-differ"
    assert "only B has extra" in report.findings[-1].message


def test_text_is_compared_to_the_byte(tmp_path):
    parquet.write_table(pa.table({"text": ["same", "the lamp went out"]}), tmp_path / "a")
    write(
        tmp_path / "b",
        framed(serialized({"text": [text]}) for text in (b"same", b"the lamb went out")),
    )
    [finding] = tokenproof.diff(tmp_path / "a", tmp_path / "b").findings
    assert (finding.where.record, finding.where.position, finding.actual) == (
        1,
        7,
        "the lamb went out",
    )


def test_a_folder_of_numbered_files_against_one_file(tmp_path):
    (tmp_path / "parts").mkdir()
    for number in range(13):
        SAVERS["pickle"](
            tmp_path / "parts" / f"{number}.pkl", taken(slice(100 * number, 100 * number + 100))
        )
    SAVERS["parquet"](tmp_path / "whole", arrays())
    assert tokenproof.diff(tmp_path / "whole", tmp_path / "parts").ok


@pytest.mark.parametrize("layout", WRITERS)
def test_token_layouts_against_each_other_and_against_tables(tmp_path, layout):
    docs = documents(6)
    path = WRITERS[layout](tmp_path, docs)
    parquet.write_table(pa.table({"input_ids": docs}), tmp_path / "table")
    assert tokenproof.diff(tmp_path / "table", path).ok
    docs[77][2] += 1
    [finding, *_] = tokenproof.diff(bare(tmp_path, docs, "<u4", "other"), path).findings
    assert (finding.where.record, finding.where.position) == (77, 2)


def test_our_folders_split_by_split(tmp_path):
    records = [{"text": text} for text in prose(30, 50)]
    for name, layout, val in (("a", "bin", 0.2), ("b", "llmc", 0.2), ("c", "megatron", None)):
        tokenproof.prepare_tokens(records, tmp_path / name, layout=layout, val=val)
    report = tokenproof.diff(tmp_path / "a", tmp_path / "b")
    assert (report.ok, report.stats["records_compared"]) == (True, 50)
    assert codes(report) == ["forms-matched"]
    assert "delimiter before each document" in report.findings[0].message
    assert codes(tokenproof.diff(tmp_path / "a", tmp_path / "a")) == []
    assert "split-missing" in codes(tokenproof.diff(tmp_path / "a", tmp_path / "c"))


def test_ids_without_documents_are_compared_one_by_one(tmp_path):
    ids = np.array(flat(docs := documents(7)))
    ids[5000] += 1
    np.save(tmp_path / "ids.npy", ids)
    assert (
        tokenproof.diff(bare(tmp_path, docs), tmp_path / "ids.npy").findings[0].where.record == 5000
    )


def test_exit_statuses_and_nothing_compared_is_not_ok(tmp_path):
    SAVERS["tfrecord"](a := tmp_path / "a", arrays())
    SAVERS["npz"](b := tmp_path / "b", taken(slice(1, None)))
    cut, empty = write(tmp_path / "cut", a.read_bytes()[:-1]), write(tmp_path / "e.tfrecord", "")
    assert [command("diff", a, other).returncode for other in (a, b, cut, tmp_path / "none")] == [
        0,
        1,
        2,
        2,
    ]
    assert command("verify", cut).returncode == 1
    assert codes(tokenproof.diff(empty, empty)) == ["no-records"]
