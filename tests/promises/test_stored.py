"""What a release has stored opens whole in every later one. See stored/README.md."""

import json
import shutil
from pathlib import Path

import pytest

import tokenproof
from tests.helpers import codes, manifest, rejected, snapshot
from tests.prepare.entropy.recorded_files import HUB

STORED = Path(__file__).with_name("stored")
TEXTS = ["The lamp went out.", "", "Zoë and the ferry 東京", "It is the end.", "And then some."]
TOKENS = ["bin", "megatron", "llmc", "datatrove", "sets"]


@pytest.mark.parametrize("name", TOKENS)
def test_token_folders(name):
    options = {"tokenizer": STORED / "tokenizer.json"}
    report = tokenproof.verify(STORED / name, full=True, **options)
    assert (codes(report), report.stats["documents_recomputed"]) == ([], len(TEXTS) + 1)
    shown = tokenproof.inspect(STORED / name, document=2, **options).stats["document"]["text"]
    assert shown.replace("<|endoftext|>", "") == TEXTS[2]
    assert len(tokenproof.load(STORED / name, 8, 1, epochs=1)) == 7


def test_bytes_with_a_rejected_record_are_still_up_to_date(tmp_path):
    assert [(line["line"], line["code"]) for line in rejected(STORED / "bytes")] == [
        (6, "bad-json")
    ]
    copy = shutil.copytree(STORED / "bytes", tmp_path / "bytes")
    assert tokenproof.prepare_tokens(STORED / "train.jsonl", copy, on_error="skip").stats[
        "up_to_date"
    ]


@pytest.mark.parametrize("name", ["tfrecord", "pickle", "hdf5", "hdf5-variable"])
def test_bert_folders(name):
    report = tokenproof.verify(STORED / name, full=True, tokenizer=STORED / "vocab.txt", workers=1)
    assert codes(report) == []
    assert report.stats["samples_recomputed"] == report.stats["records"] > 0
    assert tokenproof.diff(STORED / "tfrecord", STORED / name).ok


def test_an_entropy_folder():
    report = tokenproof.verify(STORED / "entropy", model=HUB, full=True)
    assert (codes(report), report.stats["rows_recomputed"]) == ([], len(TEXTS))
    assert tokenproof.patch_view(STORED / "entropy", document=2).stats["text"] == TEXTS[2]


def test_a_loader_state():
    saved = json.loads((STORED / "loader.json").read_text())
    loader = tokenproof.load(STORED / "bin", 4, 2)
    loader.load_state_dict(saved["state"])
    assert [next(loader).x.tolist() for _ in saved["next"]] == saved["next"]


def test_a_folder_with_its_own_tokenizer_and_a_chosen_width():
    report = tokenproof.verify(STORED / "wide", full=True)
    assert (codes(report), report.stats["dtype"]) == ([], "uint32")
    assert report.stats["documents_recomputed"] == len(TEXTS)


def test_a_loader_state_from_a_second_pass():
    saved = json.loads((STORED / "second-pass.json").read_text())
    loader = tokenproof.load(STORED / "bin", 8, 2, epochs=1)
    loader.load_state_dict(saved["state"])
    assert [batch.x.tolist() for batch in loader] == saved["rest"]


@pytest.mark.parametrize("name", ["chat-packed", "chat-parquet"])
def test_chat_folders(name):
    report = tokenproof.verify(STORED / name, full=True, tokenizer=STORED / "chat-model")
    assert (codes(report), report.stats["documents_recomputed"]) == ([], 3)
    assert sum((b.y != -100).sum() for b in tokenproof.load(STORED / name, 99, 1, epochs=1)) == 18


def test_a_folder_with_sources_and_a_list_of_its_documents():
    shown = tokenproof.inspect(STORED / "sourced", document=2).stats["document"]["source"]
    assert (Path(shown["file"]).name, shown["line"]) == ("train.jsonl", 3)
    loader = tokenproof.load(STORED / "sourced", 8, 1, shuffle=False, exclude=STORED / "list.jsonl")
    assert (next(loader).y == -100).all()


def test_the_state_of_a_plan():
    saved = json.loads((STORED / "plan.json").read_text())
    loader = tokenproof.load(STORED / "plan.toml", batch_size=2)
    loader.load_state_dict(saved["state"])
    assert [batch.x.tolist() for batch in loader] == saved["next"]


def test_a_folder_of_packed_documents():
    report = tokenproof.verify(STORED / "repacked", full=True)
    assert (codes(report), report.stats["documents_recomputed"]) == ([], len(TEXTS) + 1)


def test_a_chat_folder_with_the_files_to_serve_it_with():
    folder = STORED / "chat-served"
    assert codes(tokenproof.verify(folder, full=True, tokenizer=folder / "tokenizer")) == []


@pytest.mark.parametrize("name", ["blocks.json", "lanes.json"])
def test_a_loader_state_with_shuffled_blocks(name):
    saved = json.loads((STORED / name).read_text())
    loader = tokenproof.load(STORED / "sourced", 4, 2)
    loader.load_state_dict(saved["state"])
    assert [next(loader).x.tolist() for _ in saved["next"]] == saved["next"]


@pytest.mark.parametrize(
    ("name", "documents", "file"),
    [("converted", 5, "train.jsonl"), ("converted-chat", 2, "chats.jsonl")],
)
def test_converted_folders(name, documents, file):
    report = tokenproof.verify(STORED / name, full=True)
    assert (codes(report), report.stats["documents_recomputed"]) == ([], documents)
    source = tokenproof.inspect(STORED / name, document=0).stats["document"]["source"]
    assert (Path(source["file"]).name, source["line"]) == (file, 2)


def test_a_folder_that_older_rules_made_opens_and_gets_a_warning(tmp_path):
    """Release 0.3 guessed UTF-16, kept a lone CR, and only warned of what is refused today."""
    report = tokenproof.verify(STORED / "guessed", full=True)
    [warning] = report.findings
    assert (report.ok, warning.code) == (True, "reference-differs")
    assert "0.3.0" in warning.message
    tokenproof.convert(STORED / "guessed", tmp_path / "converted")
    for folder in (STORED / "guessed", tmp_path / "converted"):
        shown = tokenproof.inspect(folder, document=1).stats["document"]
        assert (shown["text"], shown["source"]["record"]) == ("Zoë lit it.", 1)


@pytest.mark.parametrize(
    ("name", "inputs", "options", "cause"),
    [
        ("lone-cr", "guessed-in/b.txt", {"documents": "line"}, "0.3.0 made it, and today's rules"),
        ("guessed", "guessed-in", {"documents": "line", "include": "*"}, "UTF-16"),
        (
            "datatrove",
            "train.jsonl",
            {"layout": "datatrove", "on_error": "skip", "val_input": STORED / "val.jsonl"},
            "would train on its val.ds",
        ),
    ],
)
def test_prepare_says_why_an_older_folder_is_out_of_date(name, inputs, options, cause, tmp_path):
    copy = shutil.copytree(STORED / name, tmp_path / name)
    tokenizer = STORED / "tokenizer.json" if name == "datatrove" else "bytes"
    with pytest.raises(tokenproof.Error, match=cause):
        tokenproof.prepare_tokens(STORED / inputs, copy, tokenizer, **options)


@pytest.mark.parametrize(("name", "is_same"), [("chat-packed", True), ("chat-shapes", False)])
def test_preparing_an_older_chat_folder_again_changes_no_ids_unasked(name, is_same, tmp_path):
    """`chat-shapes` has a passage, text parts and a flag, which release 0.3 read otherwise."""
    stored = shutil.copytree(STORED, tmp_path / "stored")
    before, settings = snapshot(stored / name), manifest(stored / name)["settings"]
    [source] = [stored / entry["name"] for entry in manifest(stored / name)["inputs"]]
    keywords = {key: settings[key] for key in ("val", "pack", "max_length")}
    report = tokenproof.verify(stored / name, full=True, tokenizer=stored / "chat-model")
    assert (report.ok, codes(report)) == (True, [] if is_same else ["reference-differs"])
    if is_same:
        tokenproof.prepare_chat(source, stored / name, stored / "chat-model", **keywords)
    else:
        with pytest.raises(tokenproof.Error, match="today's rules give another train"):
            tokenproof.prepare_chat(source, stored / name, stored / "chat-model", **keywords)
    assert (stored / name / "train.bin").read_bytes() == before["train.bin"]


def test_a_mixture_in_parts_and_a_state_of_version_4():
    report = tokenproof.verify(STORED / "mixed", full=True)
    assert (codes(report), report.stats["tokens_recomputed"]) == ([], report.stats["tokens"])
    saved = json.loads((STORED / "interleaved.json").read_text())
    plan = {"phase": [phase | {"data": STORED / "mixed"} for phase in saved["phases"]]}
    loader = tokenproof.load(plan, batch_size=2)
    loader.load_state_dict(saved["state"])
    assert [batch.x.tolist() for batch in loader] == saved["next"]
