import hashlib
import json

import pytest

import tokenproof
from tests import tiny_tokenizers
from tests.helpers import (
    codes,
    jsonl,
    library_ids,
    manifest,
    prose,
    refusal,
    snapshot,
    stored_ids,
    stored_texts,
    write,
)
from tests.tiny_tokenizers import END

TEXTS = prose(7, 400)
END_ID = 269


def records(*texts):
    return [{"text": text} for text in texts]


def test_bytes_and_their_manifest(tmp_path, out):
    path = write(tmp_path / "in.jsonl", jsonl(["hé", ""]))
    report = tokenproof.prepare_tokens(path, out)
    assert (out / "train.bin").read_bytes() == b"h\xc3\xa9\xff\xff"
    assert (report.ok, report.stats["documents"], report.stats["tokens"]) == (True, 2, 5)
    written = manifest(out)
    assert written["version"] == 1
    assert written["inputs"][0]["sha256"] == hashlib.sha256(path.read_bytes()).hexdigest()
    files = snapshot(out)
    del files["manifest.json"]
    hashes = {name: hashlib.sha256(data).hexdigest() for name, data in files.items()}
    assert {entry["name"]: entry["sha256"] for entry in written["outputs"]} == hashes


def test_the_same_files_for_any_number_of_workers_and_any_block_size(tmp_path, bpe, chunk_bytes):
    path = write(tmp_path / "in.jsonl", jsonl(TEXTS))
    outputs = []
    for workers, size in [(1, 10**6), (1, 3000), (2, 3000), (3, 7000)]:
        chunk_bytes(size)
        out = tmp_path / f"out-{workers}-{size}"
        tokenproof.prepare_tokens(path, out, bpe, val=0.2, workers=workers)
        outputs.append(snapshot(out))
    assert outputs[1:] == outputs[:1] * 3


def test_special_token_text_cannot_forge_a_boundary_unless_asked(tmp_path, bpe):
    tokenproof.prepare_tokens(records(f"a{END}b"), tmp_path / "text", bpe)
    tokenproof.prepare_tokens(records(f"a{END}b"), tmp_path / "parse", bpe, special_tokens="parse")
    assert stored_ids(tmp_path / "text")[0].count(END_ID) == 1
    assert stored_ids(tmp_path / "parse") == [[64, END_ID, 65, END_ID]]


@pytest.mark.parametrize(
    ("eot", "expected"),
    [(None, [1, 3, 2]), ("[SEP]", [1, 3, 2]), ("none", [1, 3, 2]), (0, [1, 3, 2, 0])],
)
def test_a_template_that_ends_the_document_gets_no_second_delimiter(tmp_path, out, eot, expected):
    tokenproof.prepare_tokens(records("The"), out, tiny_tokenizers.wordpiece(tmp_path), eot=eot)
    assert stored_ids(out) == [expected]


@pytest.mark.parametrize(
    ("eot", "expected"), [("none", b"a"), (0, b"a\0"), ("10", b"a\n"), ("|", b"a|")]
)
def test_delimiter_for_bytes(out, eot, expected):
    tokenproof.prepare_tokens(records("a"), out, eot=eot)
    assert (out / "train.bin").read_bytes() == expected


def test_where_the_end_token_comes_from(tmp_path):
    folder = tiny_tokenizers.bpe(tmp_path / "tokenizer", special=("<a>", "<b>", "<c>")).parent

    def end_id(**options):
        report = tokenproof.prepare_tokens(
            records(""), tmp_path / "o", folder, overwrite=True, **options
        )
        assert stored_ids(tmp_path / "o") == [[report.stats["end_id"]]]
        return report.stats["end_id"]

    finding = refusal(records("a"), tmp_path / "o", tokenizer=folder)
    assert finding.code == "no-end-token"
    assert "`eot`" in finding.hint
    assert "<a>, <b>, <c>" in finding.hint
    write(folder / "config.json", json.dumps({"eos_token_id": [270, 269]}))
    assert end_id() == 270
    write(folder / "tokenizer_config.json", json.dumps({"eos_token": {"content": "<c>"}}))
    assert end_id() == 271
    assert end_id(eot="<a>") == 269


@pytest.mark.parametrize(("size", "dtype"), [(65_536, "uint16"), (65_537, "uint32")])
def test_the_width_holds_the_largest_id(tmp_path, out, size, dtype):
    path = tiny_tokenizers.bpe(tmp_path, filler=size - END_ID - 1)
    assert tokenproof.prepare_tokens(records(""), out, path).stats["dtype"] == dtype
    assert stored_ids(out) == [[size - 1]]


def test_stored_truncation_and_dropout_are_not_applied(tmp_path, out, bpe):
    description = json.loads(bpe.read_text())
    description["truncation"] = {"max_length": 4, "strategy": "LongestFirst", "stride": 0}
    description["model"]["dropout"] = 0.5
    path = write(tmp_path / "tokenizer.json", json.dumps(description).encode("utf-8-sig"))
    assert codes(tokenproof.prepare_tokens(records(*TEXTS), out, path)) == [
        "stored-setting-ignored"
    ]
    assert [ids[:-1] for ids in stored_ids(out)] == library_ids(bpe, TEXTS)


def test_validation_holds_out_whole_documents_by_their_text(out):
    tokenproof.prepare_tokens(records(*TEXTS, *TEXTS), out, val=0.25)
    held = [text for text in TEXTS if hashlib.sha256(text.encode()).digest()[0] < 64]
    assert 70 < len(held) < 130
    assert stored_texts(out, "val") == held * 2
    assert stored_texts(out) == [text for text in TEXTS if text not in held] * 2


def test_an_empty_split_is_not_silent(tmp_path, out):
    assert refusal(records("a"), out, val=0.999).code == "no-documents"
    assert codes(tokenproof.prepare_tokens(records("a"), out, val=0.001)) == ["val-empty"]


@pytest.mark.parametrize("limit", [1, 200, 201, 399])
def test_the_limit_counts_across_files_and_spares_the_validation_input(
    tmp_path, out, chunk_bytes, limit
):
    chunk_bytes(5000)
    first = write(tmp_path / "1.jsonl", jsonl(TEXTS[:200]))
    second = write(tmp_path / "2.jsonl", jsonl(TEXTS[200:399]) + b"bad, but beyond the limit\n")
    held = write(tmp_path / "val.jsonl", jsonl(["v", "w"]))
    tokenproof.prepare_tokens([first, second], out, limit=limit, val_input=held, workers=1)
    assert (stored_texts(out), stored_texts(out, "val")) == (TEXTS[:limit], ["v", "w"])
    assert codes(tokenproof.verify(out, full=True, workers=1)) == []


@pytest.mark.parametrize(
    "options",
    [
        {"val": 1.5},
        {"val": float("nan")},
        {"val": 0.1, "val_input": "x"},
        {"workers": 0},
        {"limit": 0},
        {"documents": "page"},
        {"documents": "line", "separator": "x"},
        {"separator": ""},
        {"encoding": "hex"},
        {"layout": "other"},
    ],
)
def test_bad_arguments(out, options):
    assert refusal(records("a"), out, **options).code == "bad-argument"


@pytest.mark.parametrize("eot", ["<nothing>", 270, -1])
def test_an_end_token_outside_the_vocabulary(out, bpe, eot):
    assert refusal(records("a"), out, tokenizer=bpe, eot=eot).code == "bad-end-token"
    assert refusal(records("a"), out, eot=eot).code == "bad-end-token"


@pytest.mark.parametrize(
    "data", [b"", b"{}", b"[1]", b'{"model": {"type": "Other"}}', b"\x80\x02", b"[" * 10**5]
)
def test_a_broken_tokenizer_file(tmp_path, out, data):
    finding = refusal(records("a"), out, tokenizer=(path := write(tmp_path / "t.json", data)))
    assert (finding.code, finding.where.file) == ("bad-tokenizer", str(path))


def test_a_folder_without_a_tokenizer(tmp_path, out):
    assert refusal(records("a"), out, tokenizer=tmp_path).code == "tokenizer-missing"
