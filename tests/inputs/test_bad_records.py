import gzip

import pytest
from hypothesis import given
from hypothesis import strategies as st

import tokenproof
from tests.helpers import codes, jsonl, manifest, prose, refusal, rejected, stored_texts, write

# The line, the code that it gets, and its text after a repair.
BAD_LINES = [
    (b'{"text": "cut', "bad-json", None),
    (b'{"text": "a"} {"text": "b"}', "bad-json", None),
    (b'{"text": "caf\xe9!"}', "bad-utf8", "caf\ufffd!"),
    (b'{"text": "a\\ud83db"}', "lone-surrogate", "a\ufffdb"),
    (b'{"text": null, "content": "no stand-in"}', "text-not-string", None),
    (b'{"text": ["a"]}', "text-not-string", None),
    (b'{"text": NaN}', "text-not-string", None),
    (b'{"title": "a"}', "missing-field", None),
    (b'"a bare string"', "not-a-record", None),
]


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize(("line", "code", "_"), BAD_LINES)
def test_the_error_names_file_line_and_cause(tmp_path, out, chunk_bytes, line, code, _, pack):
    chunk_bytes(2000)
    good = jsonl(prose(5, 50))
    path = write(tmp_path / "in.jsonl", pack(good + b"\n" + line + b"\n" + good + b"also bad\n"))
    finding = refusal(path, out, workers=1)
    assert (finding.code, finding.location) == (code, f"{path}, line 52")
    assert "on_error='skip'" in finding.hint


@given(
    st.lists(st.one_of(st.text(max_size=9), st.sampled_from(BAD_LINES), st.none())),
    st.sampled_from(["skip", "repair"]),
    st.integers(8, 300),
)
def test_records_in_equal_documents_out_plus_rejected(
    tmp_path_factory, chunk_bytes, items, on_error, size
):
    chunk_bytes(size)
    lines, kept, listed = [jsonl(["first"])], ["first"], []
    for number, item in enumerate(items, 2):
        if isinstance(item, tuple):
            repaired = item[2] if on_error == "repair" else None
            lines.append(item[0] + b"\n")
            kept += [repaired] if repaired else []
            listed.append((number, item[1], "repaired" if repaired else "skipped"))
        else:
            lines.append(b"\n" if item is None else jsonl([item]))
            kept += [] if item is None else [item]
    folder = tmp_path_factory.mktemp("ledger")
    path, out = write(folder / "in.jsonl", b"".join(lines)), folder / "out"

    report = tokenproof.prepare_tokens(path, out, on_error=on_error, workers=1)

    assert report.ok
    assert stored_texts(out) == kept
    [entry] = manifest(out)["inputs"]
    assert entry["records"] == len(lines) - items.count(None) == len(kept) + entry["rejected"]
    assert codes(report) == ["records-rejected"] * bool(listed)
    if listed:
        assert [(e["line"], e["code"], e["action"]) for e in rejected(out)] == listed


def test_bad_records_of_an_array_have_their_lines(tmp_path, out, chunk_bytes):
    chunk_bytes(4)
    lines = [b'{"text": "first"}', *(line for line, _, _ in BAD_LINES[2:])]
    path = write(tmp_path / "in.json", b"[\n" + b",\n".join(lines) + b"\n]")
    tokenproof.prepare_tokens(path, out, on_error="repair", workers=1)
    assert stored_texts(out) == ["first", "caf\ufffd!", "a\ufffdb"]
    expected = [(number, code) for number, (_, code, _) in enumerate(BAD_LINES[2:], 3)]
    assert [(entry["line"], entry["code"]) for entry in rejected(out)] == expected


def test_bad_records_of_an_iterable_have_their_numbers(out):
    records = [{"text": "a"}, {"text": "b\ud800"}, {"text": 3}, 7]
    assert refusal(records, out).location == "<records>, record 1"
    tokenproof.prepare_tokens(records, out, on_error="repair")
    assert stored_texts(out) == ["a", "b\ufffd"]
    assert [entry["record"] for entry in rejected(out)] == [1, 2, 3]


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("a.jsonl", ""),
        ("a.jsonl", "\n\n"),
        ("a.json", "[]"),
        ("a.txt", ""),
        ("a.csv", "text\n"),
        ("a.jsonl", "bad\n"),
    ],
)
def test_no_documents_is_an_error(tmp_path, out, name, data):
    assert refusal(write(tmp_path / name, data), out, on_error="skip").code == "no-documents"
