"""An output takes the place of no input, survives a failed overwrite, and names no private path."""

import shutil
from pathlib import Path

import pyarrow as pa
import pytest
from pyarrow import parquet

import tokenproof
from tests import tiny_tokenizers
from tests.helpers import codes, jsonl, prose, write
from tests.hints.following import findings_of, take
from tests.prepare.chat.conversations import lines, many, model_folder
from tests.prepare.entropy.recorded_files import HUB
from tokenproof.base.storage.remote import RemotePath

TOKENS = "prepare tokens a.jsonl -o out --workers 1"


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    write(tmp_path / "private-project" / "a.jsonl", jsonl(prose(1, 30)))
    monkeypatch.chdir(tmp_path / "private-project")


def everything():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def chats_as_parquet():
    model_folder(Path("model"))
    write(Path("in/more.jsonl"), lines(many(3)))
    parquet.write_table(pa.Table.from_pylist(many(5)), "in/train.parquet")


def with_own_tokenizer():
    from tokenizers import Tokenizer

    loaded = Tokenizer.from_file(str(tiny_tokenizers.bpe(Path("tok"))))
    tokenproof.prepare_tokens("a.jsonl", "out", loaded)


EXCLUDING = [TOKENS, {"drop.jsonl": '{"document": 1}'}, "convert out -o new --exclude drop.jsonl"]
OVERWRITING = [
    (
        [{"page.html": "<!doctype html><p>Mine."}],
        "prepare tokens page.html -o out --html page.html",
    ),
    ([{"in/a.html": "<p>Mine."}], "prepare tokens in -o out --html in/a.html"),
    ([f"{TOKENS} --html a.html"], "prepare tokens a.html -o new --html ./a.html"),
    ([f"{TOKENS} --val 0.0001"], "inspect out --html out/val.bin"),
    (
        [TOKENS, {"quiz/a.jsonl": '{"document": 3, "question": "When?"}'}],
        "check overlap out --against quiz --list quiz/a.jsonl",
    ),
    (EXCLUDING, "check overlap new --list new/excluded.jsonl"),
    (EXCLUDING, "convert out -o new --exclude new/excluded.jsonl --layout llmc --overwrite"),
    ([chats_as_parquet], "prepare chat in -o in --tokenizer model --layout parquet --overwrite"),
    ([with_own_tokenizer], f"{TOKENS} --tokenizer out --val 0.5 --overwrite"),
]


@pytest.mark.parametrize(("setup", "command"), OVERWRITING, ids=[each[1] for each in OVERWRITING])
def test_no_command_replaces_its_own_input(setup, command):
    take(setup)
    before = everything()
    status, [finding] = findings_of(command)
    assert (status, finding["code"] in ("bad-argument", "input-is-output")) == (2, True)
    assert everything() == before


def test_a_page_and_a_list_replace_those_of_an_earlier_run():
    take([TOKENS, *["trace out --step 0 --seq-len 8 --batch-size 2 --list l --html p.html"] * 2])
    assert Path("l").read_text().startswith('{"document"')


def test_nothing_names_the_folders_above_and_all_is_found_after_a_move(tmp_path, monkeypatch):
    model_folder(Path("model"))
    shutil.copytree(HUB, "scorer")
    files = {"chats.jsonl": lines(many(3)), "a.txt": "a b\nb\n\nb a\na\n"}
    commands = {
        "out": f"{TOKENS} --tokenizer model --layout datatrove",
        "chat": "prepare chat chats.jsonl -o chat --tokenizer model",
        "bert": "prepare bert a.txt -o bert --vocab vocab.txt",
        "scored": "prepare entropy a.txt -o scored --model scorer",
        "deep/joined": "convert out -o deep/joined --layout bin",
        "deep/chat": "convert chat -o deep/chat",
        "given": "convert given.bin -o given --tokenizer model",
    }
    take([files | {"vocab.txt": "[UNK]\n[CLS]\n[SEP]\n[MASK]\na\nb\n"}])
    for name, command in commands.items():
        take([f"{command} --html made.html", f"verify {name} --html verified.html"])
        shutil.copy("out/train.ds", "given.bin")
    take(
        [f"inspect {name} --document 0 --html {n}.html" for n, name in enumerate(["chat", "given"])]
    )
    assert [path for path, data in everything().items() if b"private-project" in data] == []
    assert Path("out/train.ds.metadata").read_text().startswith("model|2")

    monkeypatch.chdir(tmp_path)
    Path("private-project").rename("moved")
    for name in commands:
        assert codes(tokenproof.verify(f"moved/{name}", full=True, workers=1)) == [], name
    shown = tokenproof.inspect("moved/deep/joined", document=2).stats["document"]
    assert (shown["source"]["file"], shown["text"][:5]) == ("moved/a.jsonl", "Doc 2")


@pytest.mark.parametrize("options", [{}, {"part_size": 500}, {"layout": "megatron"}])
def test_an_old_output_in_a_bucket_stays_whole_until_the_new_one_is(options, tmp_path):
    url = f"memory://bucket/{tmp_path.name}"
    tokenproof.prepare_tokens("a.jsonl", url, workers=1, **options)
    write(Path("b.jsonl"), jsonl(prose(2, 20)) + b"{cut\n")
    with pytest.raises(tokenproof.Error, match="line 21"):
        tokenproof.prepare_tokens("b.jsonl", url, workers=1, overwrite=True, **options)
    assert tokenproof.verify(url, full=True, workers=1).stats["documents_recomputed"] == 30

    write(Path("b.jsonl"), jsonl(prose(2, 20)))
    report = tokenproof.prepare_tokens("b.jsonl", url, workers=1, overwrite=True, **options)
    assert tokenproof.verify(url, full=True, workers=1).stats["documents_recomputed"] == 20
    assert {file.name for file in RemotePath(url).files_below()} == {
        "manifest.json",
        *report.stats["files"],
    }


def test_an_output_that_is_a_file():
    write(Path("out"), "someone's")
    status, [finding] = findings_of(TOKENS)
    assert (status, finding["code"], finding["location"]) == (2, "output-not-folder", "out")
    assert Path("out").read_text() == "someone's"
