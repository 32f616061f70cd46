import hashlib
import json
import shutil

import numpy as np
import pytest

import tokenproof
from tests import tiny_tokenizers
from tests.helpers import codes, command, jsonl, manifest, prose, stored_ids, write
from tokenproof.prepare import recomputing

TEXTS = prose(14, 300)


@pytest.fixture
def prepared(tmp_path, chunk_bytes):
    chunk_bytes(20_000)
    project = tmp_path / "project"
    tokenizer = tiny_tokenizers.bpe(project / "tokenizer")
    source = write(project / "in.jsonl", jsonl(TEXTS))
    tokenproof.prepare_tokens(source, project / "out", tokenizer, val=0.2, workers=1)
    return project / "out"


def verify(path, **options):
    return tokenproof.verify(path, **{"workers": 1, **options})


def change_token(folder, split, document, position):
    start = sum(map(len, stored_ids(folder, split)[:document]))
    ids = np.fromfile(folder / f"{split}.bin", "<u2")
    ids[start + position] ^= 1
    ids.tofile(folder / f"{split}.bin")


def edit_manifest(folder, edit):
    written = manifest(folder)
    edit(written)
    write(folder / "manifest.json", json.dumps(written))


def rehash(folder):
    def edit(written):
        for entry in written["outputs"]:
            data = (folder / entry["name"]).read_bytes()
            entry.update(sha256=hashlib.sha256(data).hexdigest(), bytes=len(data))

    edit_manifest(folder, edit)


def test_a_healthy_folder_and_how_much_was_covered(prepared, monkeypatch):
    monkeypatch.setattr(recomputing, "SAMPLE_CHARACTERS", 5000)
    sample, full = verify(prepared), verify(prepared, full=True, workers=2)
    assert sample.findings == full.findings == []
    assert 0 < sample.stats["documents_recomputed"] < 100
    assert full.stats["documents_recomputed"] == 300
    assert full.stats["tokens_recomputed"] == full.stats["tokens"]
    full.raise_if_failed()


@pytest.mark.parametrize(("split", "document"), [("train", 0), ("train", 201), ("val", 30)])
def test_one_changed_token_is_placed_even_outside_the_sample(
    prepared, monkeypatch, split, document
):
    monkeypatch.setattr(recomputing, "SAMPLE_CHARACTERS", 1)
    change_token(prepared, split, document, 5)
    report = verify(prepared)
    assert codes(report) == ["hash-mismatch", "ids-differ"]
    assert report.findings[1].location == f"{prepared / split}.bin, record {document}, position 5"
    with pytest.raises(tokenproof.Error, match=f"document {document} of {split}"):
        report.raise_if_failed()


def test_a_wrong_token_under_a_matching_hash(prepared):
    change_token(prepared, "train", 17, 2)
    rehash(prepared)
    assert codes(verify(prepared)) == ["ids-differ"]


def test_a_moved_boundary_under_a_matching_hash(prepared):
    ends = np.fromfile(prepared / "train.bin.index", "<u8")
    ends[9] += 1
    ends.tofile(prepared / "train.bin.index")
    rehash(prepared)
    found = [(f.code, f.where.record) for f in verify(prepared).findings]
    assert found[-2:] == [("ids-differ", 9), ("index-mismatch", 9)]


@pytest.mark.parametrize(
    ("damage", "code"),
    [
        (lambda out: (out / "val.bin").unlink(), "file-missing"),
        (
            lambda out: write(out / "train.bin", (out / "train.bin").read_bytes()[:-3]),
            "size-mismatch",
        ),
        (
            lambda out: write(out / "manifest.json", (out / "manifest.json").read_bytes()[:300]),
            "manifest-damaged",
        ),
        (lambda out: edit_manifest(out, lambda m: m.update(outputs=[])), "manifest-damaged"),
        (
            lambda out: edit_manifest(out, lambda m: m["settings"].update(val="x")),
            "manifest-damaged",
        ),
        (
            lambda out: edit_manifest(
                out, lambda m: m["contents"]["splits"]["val"].update(tokens=1)
            ),
            "count-mismatch",
        ),
        (lambda out: write(out.parent / "in.jsonl", jsonl(TEXTS[:-1])), "input-changed"),
        (lambda out: write(out.parent / "in.jsonl", "not JSON"), "input-changed"),
        (lambda out: tiny_tokenizers.bpe(out.parent / "tokenizer", filler=1), "tokenizer-differs"),
    ],
)
def test_damage_is_a_fault_and_not_an_exception(prepared, damage, code):
    damage(prepared)
    report = verify(prepared)
    assert (report.ok, codes(report)[0]) == (False, code)


def test_without_its_inputs_the_rest_is_still_checked(prepared):
    (prepared.parent / "in.jsonl").unlink()
    report = verify(prepared)
    assert (report.ok, codes(report)) == (True, ["inputs-missing"])
    assert report.stats["documents_recomputed"] == 0
    change_token(prepared, "train", 3, 0)
    assert codes(verify(prepared)) == ["hash-mismatch", "inputs-missing"]


def test_a_moved_project_finds_its_inputs_and_its_tokenizer(prepared, tmp_path):
    moved = shutil.move(prepared.parent, tmp_path / "moved")
    assert codes(verify(moved / "out")) == []
    shutil.move(moved / "tokenizer", moved / "renamed")
    assert codes(tokenproof.verify(moved / "out")) == ["tokenizer-missing"]
    with pytest.raises(tokenproof.Error, match="Nothing was recomputed"):
        tokenproof.verify(moved / "out", full=True)
    report = verify(moved / "out", tokenizer=moved / "renamed")
    assert (codes(report), report.stats["documents_recomputed"]) == ([], 300)


def test_what_cannot_be_checked_raises(prepared):
    with pytest.raises(tokenproof.Error, match="No such file"):
        verify(prepared / "nothing")
    edit_manifest(prepared, lambda written: written.update(version=2))
    with pytest.raises(tokenproof.Error, match="Upgrade") as caught:
        verify(prepared)
    assert caught.value.finding.code == "manifest-version"


def test_an_unfinished_folder_is_not_ok(tmp_path):
    (tmp_path / ".tokenproof").mkdir()
    assert codes(verify(tmp_path)) == ["manifest-missing"]


@pytest.mark.parametrize("kind", ["file", "stream", "converted", "bert"])
def test_a_full_verify_without_its_inputs_does_not_pass(kind, tmp_path, out):
    source = write(tmp_path / "a.txt", "a b\nb a\n\nb b\na a\n")
    if kind == "bert":
        vocab = write(tmp_path / "vocab.txt", "[UNK]\n[CLS]\n[SEP]\n[MASK]\na\nb\n")
        tokenproof.prepare_bert(source, out, vocab)
    elif kind == "converted":
        tokenproof.prepare_tokens(source, tmp_path / "first")
        tokenproof.convert(tmp_path / "first", out)
        shutil.rmtree(tmp_path / "first")
    else:
        tokenproof.prepare_tokens(source if kind == "file" else [{"text": "a"}], out)
    source.unlink()
    assert "Nothing was recomputed" in command("verify", out).stdout
    with pytest.raises(tokenproof.Error) as caught:
        tokenproof.verify(out, full=True)
    assert caught.value.finding.code == "inputs-missing"


def test_a_wrong_tokenizer_for_a_converted_folder(prepared, tmp_path):
    tokenproof.convert(prepared, converted := tmp_path / "converted")
    assert codes(tokenproof.verify(converted, tokenizer=prepared.parent / "tokenizer")) == []
    assert codes(tokenproof.verify(converted, tokenizer="bytes")) == ["tokenizer-differs"]


@pytest.mark.parametrize("shard", [None, "0/2", "1/2"])
@pytest.mark.parametrize("texts", [prose(1, 7), prose(1, 3), prose(2, 5)])
def test_only_a_changed_input_is_blamed(texts, shard, tmp_path, out):
    source = write(tmp_path / "a.jsonl", jsonl(prose(1, 5)))
    tokenproof.prepare_tokens([source, write(tmp_path / "b.jsonl", jsonl(prose(3, 9)))], out)
    write(source, jsonl(texts))
    found = codes(tokenproof.verify(out, full=True, shard=shard, workers=1))
    assert found == ["input-changed"] or (shard and not found)
