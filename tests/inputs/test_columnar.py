import gzip
import io

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import feather, ipc, parquet

import tokenproof
from tests.helpers import codes, prose, refusal, rejected, stored_texts, write
from tokenproof.dataset.tables.arrow import numbers_of

TEXTS = [*prose(2, 200), "", "kept\r\nexactly"]
TABLE = pa.table({"id": range(len(TEXTS)), "Text": TEXTS})


def saved(save, table=TABLE, **options):
    buffer = io.BytesIO()
    save(table, buffer, **options)
    return buffer.getvalue()


def write_stream(table, file):
    with ipc.new_stream(file, table.schema) as writer:
        writer.write_table(table, max_chunksize=50)


FORMS = {
    "parquet": saved(parquet.write_table),
    "row-groups": saved(parquet.write_table, row_group_size=7, compression="zstd"),
    "arrow-file": saved(feather.write_feather, chunksize=30),
    "arrow-stream": saved(write_stream),
}


@pytest.mark.parametrize("size", [1500, 1_000_000])
@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("form", FORMS)
def test_found_by_content(read, chunk_bytes, form, pack, size):
    chunk_bytes(size)
    assert read("data", pack(FORMS[form])) == TEXTS


@pytest.mark.parametrize("save", [parquet.write_table, write_stream])
@pytest.mark.parametrize(
    "kind",
    [pa.large_string(), pa.string_view(), pa.binary(), pa.dictionary(pa.int32(), pa.string())],
)
def test_every_string_type(read, kind, save):
    if (kind, save) == (pa.string_view(), parquet.write_table) and pa.cpp_version_info.major < 21:
        pytest.skip("this pyarrow cannot write such a file")
    assert read("data", saved(save, pa.table({"text": pa.array(TEXTS).cast(kind)}))) == TEXTS


@pytest.mark.parametrize("save", [parquet.write_table, write_stream])
def test_nested_column(read, save):
    table = pa.table({"meta": [{"n": 1, "body": text} for text in TEXTS]})
    assert read("data", saved(save, table), text_field="meta.body") == TEXTS


def test_bad_rows_are_named_by_number(tmp_path, out, chunk_bytes):
    chunk_bytes(200)
    values = [b"fine"] * 300 + [None, b"caf\xe9", b"last"]
    table = pa.table({"text": pa.array(values).view(pa.string())})
    path = write(tmp_path / "in.parquet", saved(parquet.write_table, table, row_group_size=40))
    finding = refusal(path, out, workers=1)
    assert (finding.code, finding.where.record) == ("text-not-string", 300)
    tokenproof.prepare_tokens(path, out, on_error="repair", workers=1)
    assert stored_texts(out)[300:] == ["caf\ufffd", "last"]
    assert [(e["record"], e["action"]) for e in rejected(out)] == [
        (300, "skipped"),
        (301, "repaired"),
    ]


@pytest.mark.parametrize(
    ("columns", "code", "named"),
    [
        ({"title": ["a"], "n": [1]}, "missing-field", "title, n"),
        ({"text": [1]}, "text-not-string", "int64"),
    ],
)
def test_an_unusable_column(tmp_path, out, columns, code, named):
    finding = refusal(write(tmp_path / "in", saved(parquet.write_table, pa.table(columns))), out)
    assert finding.code == code
    assert named in finding.message


@pytest.mark.parametrize("size", [1500, 1_000_000])
@pytest.mark.parametrize("form", FORMS)
def test_a_cut_file_is_always_an_error(tmp_path, out, chunk_bytes, form, size):
    chunk_bytes(size)
    path = write(tmp_path / "in", FORMS[form][: len(FORMS[form]) * 2 // 3])
    finding = refusal(path, out, on_error="skip", workers=1)
    assert (finding.code, finding.where.file) == ("damaged-input", str(path))


def test_an_arrow_stream_that_stops_between_batches_or_goes_on(tmp_path, out):
    stream = FORMS["arrow-stream"]
    assert refusal(write(tmp_path / "two", stream * 2), out).code == "damaged-input"
    assert refusal(write(tmp_path / "open", stream[:-8]), out).code == "arrow-unterminated"
    assert codes(tokenproof.prepare_tokens(tmp_path / "open", out, allow_cut=True)) == []
    assert codes(tokenproof.verify(out, full=True)) == []


def test_a_real_dataset_in_memory_and_saved(tmp_path):
    import datasets

    dataset = datasets.Dataset.from_dict({"text": TEXTS})
    dataset.save_to_disk(tmp_path / "saved", num_shards=3)
    # This leaves a cache file beside the data, which must not be read as more documents.
    datasets.load_from_disk(tmp_path / "saved").map(lambda row: row)
    for number, inputs in enumerate([dataset, dataset.to_iterable_dataset(), tmp_path / "saved"]):
        report = tokenproof.prepare_tokens(inputs, tmp_path / str(number))
        assert stored_texts(tmp_path / str(number)) == TEXTS
    assert codes(report) == ["passed-over"]

    splits = datasets.DatasetDict(train=dataset, test=dataset)
    assert "dataset['train']" in refusal(splits, tmp_path / "refused").hint
    splits.save_to_disk(tmp_path / "splits")
    assert refusal(tmp_path / "splits", tmp_path / "both").code == "splits-mixed"
    datasets.DatasetDict(train=dataset, extra=dataset.select([0])).save_to_disk(tmp_path / "named")
    assert "extra" in refusal(tmp_path / "named", tmp_path / "both").message
    datasets.DatasetDict(all=dataset).save_to_disk(tmp_path / "one")
    assert codes(tokenproof.prepare_tokens(tmp_path / "one", tmp_path / "both")) == (
        ["passed-over"]
    )


@pytest.mark.parametrize("kind", ["i1", "u2", "i4", "u8", "f2", "f4", "f8"])
def test_numbers_equal_pyarrows_own(kind):
    values = np.arange(-4, 5).astype(kind)
    whole = pa.array(values)
    for array in (whole, whole[3:7], whole[:0], pa.array(values, mask=values == 2)):
        expected = array.to_numpy(zero_copy_only=False)
        np.testing.assert_array_equal(numbers_of(array), expected, strict=True)
