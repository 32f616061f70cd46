"""Inputs that could be misread: each is read rightly or refused, and its neighbours pass."""

import gzip
import zlib

import pandas as pd
import pyarrow as pa
import pytest
from pyarrow import parquet

import tokenproof
from tests.helpers import jsonl, prose, refusal, stored_texts, write
from tokenproof.inputs import columnar
from tokenproof.inputs.ambiguities import BINARY
from tokenproof.inputs.compression import decompressed

RUSSIAN = "Жили-были старик со старухой.\n" * 9
ROWS = 'id{0}text\n1{0}"Come here\n2{0}Second\n3{0}A nail of 2"\n'
RECORDS = '{"body": "one"}\n{"body": "two"}\n'
# A file's name and content, the code of its refusal, the option that settles it, and the documents.
MISREAD = {
    "UTF-16 LE": (
        "a.txt",
        RUSSIAN.encode("utf-16-le"),
        BINARY,
        {"encoding": "utf-16-le"},
        [RUSSIAN],
    ),
    "UTF-16 BE": ("a", "Plain.".encode("utf-16-be"), BINARY, {"encoding": "utf-16-be"}, ["Plain."]),
    "UTF-32": (
        "a.txt",
        "Plain.".encode("utf-32-le"),
        BINARY,
        {"encoding": "utf-32-le"},
        ["Plain."],
    ),
    "UTF-16 records": (
        "a.jsonl",
        '\n{"text": "a"}\n'.encode("utf-16-le"),
        BINARY,
        {"encoding": "utf-16-le"},
        ["a"],
    ),
    "a UTF-16 table": (
        "a.csv",
        "text\na\n".encode("utf-16-le"),
        BINARY,
        {"encoding": "utf-16-le"},
        ["a"],
    ),
    "zeros at the end": (
        "a.txt",
        RUSSIAN * 500 + "\0" * 9,
        BINARY,
        {"encoding": "utf-8"},
        [RUSSIAN * 500 + "\0" * 9],
    ),
    "JSON with another field": (
        "a.txt",
        RECORDS,
        "looks-like-json",
        {"input_format": "text"},
        [RECORDS],
    ),
    "an indented array": (
        "a.md",
        '[\n {\n  "text": "a"\n }\n]',
        "looks-like-json",
        {"input_format": "json"},
        ["a"],
    ),
    "a marker of Llama's": (
        "a.txt",
        "a\n<|end_of_text|>\nb",
        "separator-unused",
        {"separator": "<|end_of_text|>"},
        ["a", "b"],
    ),
    "markers after text": (
        "a.txt",
        "a<|endoftext|>\nb<|endoftext|>\n",
        "separator-unused",
        {"documents": "file"},
        ["a<|endoftext|>\nb<|endoftext|>\n"],
    ),
    "a stray quote in TSV": (
        "a.tsv",
        ROWS.format("\t"),
        "quote-joins-rows",
        {"input_format": "tsv-unquoted"},
        ['"Come here', "Second", 'A nail of 2"'],
    ),
    "a stray quote before labels": (
        "a.csv",
        'text,label\n"Come here,pos\nA nail of 2",neg\n',
        "quote-joins-rows",
        {"input_format": "csv"},
        ["Come here,pos\nA nail of 2"],
    ),
    "no header": ("a.tsv", "7\tnews\ta\n8\tContent\tb\n9\tblog\tc\n", "header-unclear", None, None),
    "a full title": (
        "a.csv",
        "Exported,today\nid,text\n1,a\n",
        "header-unclear",
        {"text_field": "text"},
        ["a"],
    ),
}
HEALTHY = {
    "a terminal's log": ("a.txt", "\x1b[1mdone\x1b[0m\a\f\n\x1a"),
    "a control character in a cell": ("a.csv", "id,text\n1,a\x01b\n"),
    "prose that opens with an object": ("a.txt", '{"a": 1} is an object.\nIt has one key.'),
    "a reference": ("a.txt", "[1] A footnote."),
    "struck-out HTML": ("a.txt", "<s>old</s>\n<s>older</s>\n"),
    "one marker at the end of a line": ("a.txt", "The delimiter is <|endoftext|>\n"),
    "quoted prose": ("a.csv", 'id,text\n1,"Released in\n2020, it sold"\n'),
    "quoted code": ("a.tsv", 'id\ttext\n1\t"def f():\n\treturn"\n'),
    "a padded title": ("a.csv", "Exported,today,\nid,text,label\n1,a,b\n"),
    "a comment": ("a.csv", "# from A, by B\nid,text\n1,a\n"),
}
IDLE = [
    ("a.jsonl", {"documents": "line"}),
    ("a.jsonl", {"separator": "the"}),
    ("a.txt", {"separator": r"\n\n"}),
    ("a.txt", {"text_field": "body"}),
    ("a.txt", {"no_bos": True}),
    ("a.txt", {"special_tokens": "parse"}),
    ("a.txt", {"ignore": "*.png"}),
]
A = jsonl(prose(0, 3))


def warnings_of(report):
    return [finding.code for finding in report.findings if finding.severity == "warning"]


@pytest.mark.parametrize("on_error", ["fail", "repair"])
@pytest.mark.parametrize("case", MISREAD)
def test_a_doubt_stops_the_run_until_an_option_settles_it(case, on_error, tmp_path, out):
    name, data, code, options, documents = MISREAD[case]
    path = write(tmp_path / name, data)
    assert refusal(path, out, on_error=on_error).code == code
    if options:
        assert warnings_of(tokenproof.prepare_tokens(path, out, **options)) == []
        assert stored_texts(out) == documents
        assert tokenproof.verify(out, full=True).findings == []


@pytest.mark.parametrize("case", HEALTHY)
def test_a_healthy_neighbour_passes(case, tmp_path, out):
    name, data = HEALTHY[case]
    assert warnings_of(tokenproof.prepare_tokens(write(tmp_path / name, data), out)) == []


@pytest.mark.parametrize(
    ("last", "options"),
    [("a\n<|endoftext|>\nb", {"documents": "file"}), (RECORDS, {"input_format": "text"})],
)
def test_a_late_refusal_keeps_the_finished_work(last, options, tmp_path, out, chunk_bytes):
    chunk_bytes(300)
    for number, text in enumerate([*prose(1, 8), last]):
        write(tmp_path / "in" / f"{number}.txt", text)
    assert refusal(tmp_path / "in", out, workers=1).where.file.endswith("8.txt")
    stats = tokenproof.prepare_tokens(tmp_path / "in", out, workers=1, **options).stats
    assert stats["reused_pieces"] == stats["pieces"] > 5


@pytest.mark.parametrize(("name", "options"), IDLE)
def test_a_flag_that_does_nothing(name, options, tmp_path, out):
    path = write(tmp_path / name, A if name == "a.jsonl" else "a\n\nb")
    assert warnings_of(tokenproof.prepare_tokens(path, out, **options)) == ["flag-unused"]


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
