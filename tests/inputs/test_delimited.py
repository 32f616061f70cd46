import csv
import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

import tokenproof
from tests.helpers import codes, refusal, rejected, stored_texts, write

TEXTS = ["plain", 'a "quoted", odd; cell\twith | all', "two\nlines", "", "é\r\n😀", "x" * 300_000]


def table(rows, **dialect):
    buffer = io.StringIO(newline="")
    csv.writer(buffer, **dialect).writerows(rows)
    return buffer.getvalue()


@pytest.mark.parametrize("name", ["in.csv", "in.TSV", "export"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("separator", ",;\t|")
def test_every_separator_and_encoding(read, separator, encoding, name):
    rows = [["id", "Text", "note"], *([n, text, "a,b"] for n, text in enumerate(TEXTS))]
    assert read(name, table(rows, delimiter=separator).encode(encoding)) == TEXTS


@given(st.lists(st.text(), min_size=1, max_size=8), st.booleans(), st.integers(4, 100))
def test_any_cell_survives(read, chunk_bytes, texts, alone, size):
    chunk_bytes(size)
    rows = [["text"], *([text] for text in texts)]
    rows = rows if alone else [[*row, number] for number, row in enumerate(rows)]
    assert read("in.csv", table(rows)) == texts


@pytest.mark.parametrize(
    "data",
    [
        "sep=;\r\nid;text\r\n1;a,b\r\n2;c\r\n",
        '\n,,\nid, text ,\n1,"a,b",\n,,\n\n2,c,\n,,\n',
        'id, text\n1, "a,b"\n2, c\n',
        'id,text\r1,"a,b"\r2,c',
    ],
)
def test_what_spreadsheets_add(read, data):
    assert read("in.csv", data) == ["a,b", "c"]


def test_a_title_above_the_header_is_passed_over_with_a_note(tmp_path, out):
    report = tokenproof.prepare_tokens(write(tmp_path / "in.csv", "Export,\nid,text\n1,a\n"), out)
    assert (stored_texts(out), codes(report)) == (["a"], ["title-lines"])


def test_an_empty_cell_is_an_empty_document_with_a_note(tmp_path, out):
    report = tokenproof.prepare_tokens(write(tmp_path / "in.csv", "id,text\n1,a\nTotal,\n"), out)
    assert (stored_texts(out), codes(report)) == (["a", ""], ["empty-cells"])


def test_an_unquoted_separator_does_not_cut_the_text_silently(tmp_path, out):
    path = write(tmp_path / "in.csv", 'id,text\n1,"two\nlines"\n2,oh, no\n3,"a"b\n4,fine\n')
    finding = refusal(path, out)
    assert (finding.code, finding.where.line) == ("bad-csv", 4)
    tokenproof.prepare_tokens(path, out, on_error="skip")
    assert stored_texts(out) == ["two\nlines", "fine"]
    assert [entry["line"] for entry in rejected(out)] == [4, 5]


def test_an_open_quote_that_swallows_rows_is_always_an_error(tmp_path, out):
    path = write(tmp_path / "in.csv", 'id,text\n1,a\n2,"open\n3,c\n')
    finding = refusal(path, out, on_error="skip")
    assert (finding.code, finding.where.line) == ("bad-csv", 3)


def test_tsv_whose_quotes_are_text(read, tmp_path, out):
    data = 'id\ttext\n1\t"Hello," she said\n2\t"Bye"\n'
    assert "tsv-unquoted" in refusal(write(tmp_path / "in.tsv", data), out).hint
    assert read("in.tsv", data, input_format="tsv-unquoted") == ['"Hello," she said', '"Bye"']


def test_a_missing_column_lists_those_found(tmp_path, out):
    finding = refusal(write(tmp_path / "in.csv", "id;title;body\n1;a, b, c, d;e\n"), out)
    assert finding.code == "missing-field"
    assert "id, title, body" in finding.message


def test_prose_with_the_word_text_is_not_a_table(read):
    prose = "Pictures, text, and sound\nare all welcome, here, too\n"
    assert read("notes", prose) == [prose]
