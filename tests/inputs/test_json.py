import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

import tokenproof
from tests.helpers import jsonl, prose, refusal, stored_texts, write
from tokenproof.inputs import json_lines, json_values

TEXTS = [*prose(1, 30), "", "a\u2028b\x85c", "kept\r\nexactly\r", "\ufeffmark", " pad ", "\0"]
CLEAN = jsonl(TEXTS)
RECORDS = [{"id": number, "text": text} for number, text in enumerate(TEXTS)]
SAVED_FORMS = {
    "clean": CLEAN,
    "escaped": "".join(json.dumps(record) + "\n" for record in RECORDS).encode(),
    "bom": b"\xef\xbb\xbf" + CLEAN,
    "bom-on-each-line": b"".join(b"\xef\xbb\xbf" + jsonl([text]) for text in TEXTS),
    "crlf": CLEAN.replace(b"\n", b"\r\n"),
    "blank-lines": b"\n" + CLEAN.replace(b"\n", b"\n \t\r\n\n"),
    "cr": CLEAN.replace(b"\n", b"\r"),
    "no-last-newline": CLEAN[:-1],
    "utf-16": CLEAN.decode().replace("\n", "\r\n").encode("utf-16"),
    "utf-16-be": ("\ufeff" + CLEAN.decode()).encode("utf-16-be"),
    "utf-32": CLEAN.decode().encode("utf-32"),
    "upper-case-field": jsonl(TEXTS, "TEXT"),
    "content-field": jsonl(TEXTS, "Content"),
    "nan-elsewhere": CLEAN.replace(b'{"id"', b'{"score": NaN, "low": -Infinity, "id"'),
    "huge-number-elsewhere": CLEAN.replace(b'{"id"', b'{"a": NaN, "n": ' + b"9" * 5000 + b', "id"'),
    "bad-text-elsewhere": CLEAN.replace(b'{"id"', b'{"url": "\xe9", "s": "\\ud800", "id"'),
    "array": json.dumps(RECORDS).encode(),
    "indented-array": json.dumps(RECORDS, indent=2, ensure_ascii=False).encode("utf-8-sig"),
    "indented-objects": "\n".join(json.dumps(record, indent=1) for record in RECORDS).encode(),
}


@pytest.mark.parametrize("name", ["a b é.jsonl", "DATA.JSON", "no-suffix"])
@pytest.mark.parametrize("size", [300, 1_000_000])
@pytest.mark.parametrize("form", SAVED_FORMS)
def test_every_saved_form_gives_the_same_documents(read, chunk_bytes, form, size, name):
    chunk_bytes(size)
    assert read(name, SAVED_FORMS[form]) == TEXTS


@given(st.lists(st.text(), min_size=1, max_size=12), st.integers(4, 200), st.booleans())
def test_any_text_survives_any_block_size(read, chunk_bytes, texts, size, as_array):
    chunk_bytes(size)
    data = json.dumps([{"text": text} for text in texts]).encode() if as_array else jsonl(texts)
    assert read("in.json", data) == texts


@given(st.lists(st.text(), min_size=1, max_size=6), st.integers(1, 9), st.sampled_from([None, 1]))
def test_an_array_may_arrive_in_buffers_of_any_size(texts, size, indent):
    records = [{"a": -12.5e3, "text": text, "b": [True, None, 1234]} for text in texts]
    data = json.dumps(records, indent=indent, ensure_ascii=size % 2).encode()
    chunks = (data[start : start + size] for start in range(0, len(data), size))
    batches = json_values.blocks(chunks, json_values.ReadOptions(), 10)
    assert [text for batch in batches for text in batch.records] == texts


@pytest.mark.parametrize(
    ("record", "field"),
    [
        ({"meta": {"Body": "wanted"}, "text": "other"}, "meta.body"),
        ({"a.b": "wanted", "a": {"b": "other"}}, "a.b"),
        ({"content": "other", "text": "wanted"}, None),
        ({"Text": "other", "text": "wanted"}, None),
        ({'odd"name': "wanted"}, 'odd"name'),
    ],
)
def test_choice_of_field(read, record, field):
    assert read("in.jsonl", json.dumps(record), text_field=field) == ["wanted"]


def test_a_missing_field_lists_those_found(tmp_path, out):
    path = write(tmp_path / "in.jsonl", '{"title": "a", "meta": {"body": "b"}}\n')
    finding = refusal(path, out)
    assert (finding.code, finding.where.line) == ("missing-field", 1)
    assert "title, meta.body" in finding.message
    assert "`text_field`" in finding.hint


@pytest.mark.parametrize("on_error", ["fail", "skip"])
@pytest.mark.parametrize(
    ("data", "line"),
    [
        ('[\n{"text": "a"},\n{"text": "b"}\n{"text": "c"}]', 4),
        ('[\n{"text": "a"},\n{"text": "b"}\n', 4),
        ('[\n{"text": "a"},\n{"text": "b', 3),
    ],
)
def test_a_broken_array_is_always_an_error(tmp_path, out, chunk_bytes, data, line, on_error):
    chunk_bytes(1)
    finding = refusal(write(tmp_path / "in.json", data), out, on_error=on_error, workers=1)
    assert (finding.code, finding.where.line) == ("bad-json", line)


@pytest.mark.parametrize("wrap", ["{}\n", "[{}]"])
def test_nesting_is_read_to_500_levels_and_refused_far_beyond(read, tmp_path, out, wrap):
    def nested(depth):
        return wrap.format('{"deep": ' + "[" * depth + "]" * depth + ', "text": "a"}')

    assert read("in.json", nested(500)) == ["a"]
    assert "nested too deeply" in refusal(write(tmp_path / "in.json", nested(10**6)), out).message


@pytest.mark.parametrize("as_array", [False, True])
def test_a_record_past_the_limit_is_refused(tmp_path, out, monkeypatch, chunk_bytes, as_array):
    chunk_bytes(1000)
    for module in (json_lines, json_values):
        monkeypatch.setattr(module, "MAX_RECORD_BYTES", 100_000)
    lines = jsonl(["a", "b", "c" * 500_000]).splitlines()
    data = b"[" + b",\n".join(lines) + b"]" if as_array else b"\n".join(lines)
    finding = refusal(write(tmp_path / "in.json", data), out, workers=1)
    assert (finding.code, finding.where.line) == ("record-too-large", 3)


@pytest.mark.parametrize("indent", [None, 2])
def test_records_in_the_one_list_of_an_object(indent, tmp_path, out):
    def prepared(content):
        source = write(tmp_path / "a.json", json.dumps(content, indent=indent))
        tokenproof.prepare_tokens(source, out, overwrite=True)
        return stored_texts(out)

    records = [{"text": "a"}, {"text": "b"}]
    assert prepared({"tags": ["x"], "data": records, "version": 1}) == ["a", "b"]
    assert prepared({"comments": records, "text": "own"}) == ["own"]
    for unclear in (
        {"train": records, "test": records},
        {"chat": [{"role": "user", "content": "a"}]},
    ):
        with pytest.raises(tokenproof.Error, match="There is no field"):
            prepared(unclear)
