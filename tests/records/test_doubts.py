"""Inputs that are read as they always were, but with a warning; and healthy ones, without."""

import gzip
import zlib

import pandas as pd
import pyarrow as pa
import pytest
from pyarrow import parquet

import tokenproof
from tests.helpers import jsonl, manifest, prose, refusal, stored_texts, write
from tokenproof.records import columnar
from tokenproof.records.compression import decompressed

A, B, C = (jsonl(prose(seed, 3)) for seed in range(3))
RUSSIAN = "Жили-были старик со старухой.\n" * 9
ROWS = 'id{0}text\n1{0}"Come here\n2{0}Second\n3{0}A nail of 2"\n'
FOLDERS = {
    "three splits": (
        {"train-00000-of-00001.jsonl": A, "validation-0.jsonl": B, "test.jsonl": C},
        {},
        "splits-mixed",
    ),
    "a held-out folder": ({"a/train/0.jsonl": A, "a/dev/0.jsonl": B}, {}, "splits-mixed"),
    "a held-out twin": ({"wiki.train.raw": "a", "wiki.valid.raw": "b"}, {}, "splits-mixed"),
    "only held-out files": ({"val-0.jsonl": A, "val-1.jsonl": B}, {}, None),
    "topics": ({"blood_test.txt": "a", "dev_notes.txt": "b", "train_ride.txt": "c"}, {}, None),
    "a log": ({"a.txt": "a", "download.log": "saved"}, {}, "side-files"),
    "a download": ({"a.jsonl": A, "b.jsonl.part": B}, {}, "side-files"),
    "a script": ({"a.jsonl": A, "make.py": "pass"}, {}, "side-files"),
    "Spark's start": ({"a.jsonl": A, "_started_1": ""}, {}, "side-files"),
    "Spark's commit": ({"a.jsonl": A, "_committed_1": '{"added": []}'}, {}, None),
    "nothing but logs": ({"a.log": "a", "b.log": "b"}, {}, None),
    "source code": ({"a.py": "a", "b.c": "b", "c.txt": "c"}, {}, None),
    "a copy": ({"a.jsonl": A, "a (1).jsonl": A}, {}, "input-repeated"),
    "a compressed copy": ({"a.jsonl": A, "a.jsonl.gz": gzip.compress(A)}, {}, "input-repeated"),
    "equal short notes": ({"a.txt": "Yes.", "b.txt": "Yes."}, {}, None),
    "UTF-16 LE": ({"a.txt": RUSSIAN.encode("utf-16-le")}, {}, "encoding-doubtful"),
    "UTF-16 BE": ({"a.txt": RUSSIAN.encode("utf-16-be")}, {}, "encoding-doubtful"),
    "UTF-16, named": ({"a.txt": RUSSIAN.encode("utf-16-be")}, {"encoding": "utf-16-be"}, None),
    "garbled": ({"a.txt": "Zoë"}, {"encoding": "cp1252"}, "encoding-doubtful"),
    "ASCII as cp1252": ({"a.txt": "Zoe"}, {"encoding": "cp1252"}, None),
    "UTF-8, named": ({"a.txt": RUSSIAN}, {"encoding": "utf8"}, None),
    "a stray quote in TSV": ({"a.tsv": ROWS.format("\t")}, {}, "quote-joins-rows"),
    "a stray quote in CSV": ({"a.csv": ROWS.format(",")}, {}, "quote-joins-rows"),
    "quoted prose": ({"a.csv": 'id,text\n1,"One\nthen, two"\n'}, {}, None),
    "quoted code": ({"a.tsv": 'id\ttext\n1\t"def f():\n\treturn"\n'}, {}, None),
    "lines of records": ({"a.jsonl": A}, {"documents": "line"}, "flag-unused"),
    "a separator in records": ({"a.jsonl": A}, {"separator": "the"}, "flag-unused"),
    "a separator that is not there": ({"a.txt": "a\n\nb"}, {"separator": r"\n\n"}, "flag-unused"),
    "a field of plain text": ({"a.txt": "a"}, {"text_field": "body"}, "flag-unused"),
    "each flag for one input": (
        {"a.txt": "a;b", "b.jsonl": A},
        {"separator": ";", "text_field": "text"},
        None,
    ),
    "bytes have no BOS": ({"a.txt": "a"}, {"no_bos": True}, "flag-unused"),
    "bytes have no specials": ({"a.txt": "a"}, {"special_tokens": "parse"}, "flag-unused"),
}


def warnings_of(report):
    return [finding.code for finding in report.findings if finding.severity == "warning"]


@pytest.mark.parametrize("case", FOLDERS)
def test_a_folder(case, tmp_path, out):
    files, options, expected = FOLDERS[case]
    for name, data in files.items():
        write(tmp_path / "test" / name, data)
    report = tokenproof.prepare_tokens(tmp_path / "test", out, **options)
    assert warnings_of(report) == [expected] * bool(expected)
    assert len(manifest(out)["inputs"]) == len(files) - (case == "Spark's commit")


def test_one_file_under_two_names_and_splits_that_were_swapped(tmp_path, out):
    train, val = write(tmp_path / "train.txt", "a"), write(tmp_path / "val.txt", "b")
    (link := tmp_path / "link.txt").symlink_to(train)
    assert warnings_of(tokenproof.prepare_tokens([train, link], out)) == ["input-repeated"]
    for inputs, expected in (((train, val), []), ((val, train), ["splits-mixed"] * 2)):
        report = tokenproof.prepare_tokens(inputs[0], out, val_input=inputs[1], overwrite=True)
        assert warnings_of(report) == expected


def test_a_folder_that_once_read_sparks_commit_file_is_still_up_to_date(tmp_path, out):
    files = [write(tmp_path / "in" / "_committed_1", '{"a": 1}'), write(tmp_path / "in/a.jsonl", A)]
    tokenproof.prepare_tokens(files, out, on_error="skip")
    assert tokenproof.prepare_tokens(tmp_path / "in", out, on_error="skip").stats["up_to_date"]


@pytest.mark.parametrize("make", [pd.DataFrame, pa.table])
def test_a_table_from_python(make, out):
    texts = prose(1, 5)
    report = tokenproof.prepare_tokens(
        make({"n": range(5), "the text": texts}), out, text_field="the text", encoding="cp1252"
    )
    assert (stored_texts(out), warnings_of(report)) == (texts, ["flag-unused"])


def test_a_gzip_header_may_be_cut_anywhere():
    extra, data = b"\x06\0RA\x02\0\x01\0", b"second"
    header = b"\x1f\x8b\x08\x1e\0\0\0\0\0\x03" + extra + b"name\0comment\0"
    header += zlib.crc32(header).to_bytes(4, "little")[:2]
    joined = gzip.compress(b"first") + header + gzip.compress(data)[10:]
    assert gzip.decompress(joined) == b"firstsecond"
    for size in range(1, len(joined)):
        buffers = (joined[start : start + size] for start in range(0, len(joined), size))
        assert b"".join(decompressed(buffers, "gzip")) == b"firstsecond"


@pytest.mark.parametrize("nested", [False, True])
def test_a_dictionary_in_parquet_is_not_unpacked_all_at_once(nested, tmp_path, out):
    text = pa.DictionaryArray.from_arrays([0] * 2000, ["hello world " * 10_000])
    column = pa.StructArray.from_arrays([text], ["text"]) if nested else text
    parquet.write_table(pa.table({"a": column}), path := tmp_path / "a.parquet", store_schema=False)
    with path.open("rb") as file:
        options = columnar.ReadOptions(text_field="a.text" if nested else "a")
        blocks = columnar.parquet_blocks(file, None, options, 1_000_000)
        before = pa.total_allocated_bytes()
        assert len(next(blocks).values) == 9
        assert pa.total_allocated_bytes() - before < 10_000_000


@pytest.mark.parametrize("rows_in_group", [1, 100])
@pytest.mark.parametrize("use_dictionary", [False, True])
def test_a_cell_past_the_limit_has_its_row(
    rows_in_group, use_dictionary, tmp_path, out, monkeypatch
):
    monkeypatch.setattr(columnar, "MAX_RECORD_BYTES", 100_000)
    table = pa.table({"text": ["a", None, "b", "c" * 500_000, "d"]})
    options = {"row_group_size": rows_in_group, "use_dictionary": use_dictionary}
    parquet.write_table(table, path := tmp_path / "a.parquet", **options)
    finding = refusal(path, out, on_error="skip", workers=1)
    assert (finding.code, finding.where.record) == ("record-too-large", 3)


def test_lack_of_memory_is_not_blamed_on_the_file(tmp_path, out, monkeypatch):
    parquet.write_table(pa.table({"text": ["a"]}), path := tmp_path / "a.parquet")
    monkeypatch.setattr(columnar, "_values", lambda *_: pa.allocate_buffer(2**60))
    with pytest.raises(MemoryError):
        tokenproof.prepare_tokens(path, out)
