import json

import pytest

import tokenproof
from tests import tiny_tokenizers
from tests.helpers import codes, command, jsonl, write
from tokenproof.check.tokenizer.catalog import read_catalog

NAMES = ["org/one", "org/two"]
CARDS = {
    "one": {"layers": 2, "repo": {"MLX": "org/one", "Tinygrad": "org/two"}},
    "two": {"layers": 4, "pretty": "Not a name"},
}


@pytest.fixture
def models(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny_tokenizers.bpe(tmp_path / "good")
    tiny_tokenizers.bpe(tmp_path / "bad", decoder=None)
    write(tmp_path / "cut" / "tokenizer.json", '{"model": {"vo')


def verdicts(report):
    return {row["name"]: row["verdict"] for row in report.stats["models"]}


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("names.txt", "# ours\norg/one\n\n  org/two  # new\n"),
        ("names", "org/one\r\norg/two".encode("utf-16")),
        ("names.json", "\ufeff" + json.dumps(NAMES)),
        ("cards.json", json.dumps(CARDS)),
        ("cards.json", json.dumps({"model_cards": CARDS})),
        ("cards.json", json.dumps([{"model_id": name, "tasks": ["Text"]} for name in NAMES])),
    ],
)
def test_forms_of_a_catalogue(name, content, tmp_path):
    assert read_catalog(write(tmp_path / name, content)) == NAMES


def test_a_folder_of_toml_cards(tmp_path):
    write(tmp_path / "a" / "one.toml", 'model_id = "org/one"\n[vision]\nrepo = "org/eyes"\n')
    write(tmp_path / "b.toml", 'model_id = "org/two"\ntasks = ["TextGeneration"]\n')
    assert read_catalog(tmp_path) == NAMES


@pytest.mark.parametrize("content", ["", "{", '{"a": 1}', "[" * 100_000, b"\xff\xfeorg"])
def test_a_catalogue_that_names_nothing_is_refused(content, tmp_path):
    with pytest.raises(tokenproof.Error) as caught:
        tokenproof.check_tokenizer(catalog=write(tmp_path / "list", content))
    assert caught.value.finding.code == "bad-catalog"


def test_a_run_goes_on_after_a_failed_load_and_ends_with_a_table(models, tmp_path):
    write(tmp_path / "list.txt", "cut\ngood\n./good/\nbad\norg/Left-Out\n")
    result = command("check", "tokenizer", "--catalog", "list.txt", "--ignore", "*/left-*")
    assert result.returncode == 1
    assert [line.split() for line in result.stdout.splitlines()[-3:]] == [
        ["cut", "not", "loaded", "not-loaded"],
        ["good", "passed"],
        ["bad", "failed", "round-trip"],
    ]


def test_waivers_accept_a_finding_but_never_a_failed_load(models, tmp_path):
    entries = [("b*", "round-trip"), ("cut", "not-loaded"), ("good", "double-bos")]
    text = "".join(f'[[waiver]]\nmodel="{m}"\ncode="{c}"\nreason="Known."\n' for m, c in entries)
    waivers = write(tmp_path / "waivers.toml", text)
    report = tokenproof.check_tokenizer(["good", "bad", "cut"], waivers=waivers, workers=1)
    assert verdicts(report) == {"good": "passed", "bad": "passed", "cut": "not loaded"}
    assert not report.ok
    assert codes(report).count("waiver-unused") == 1
    assert any("Waived: Known." in finding.message for finding in report.findings)
    assert tokenproof.check_tokenizer("bad", waivers=waivers).ok


def test_a_waiver_needs_a_reason(models, tmp_path):
    waivers = write(tmp_path / "w.json", '[{"model": "bad", "code": "round-trip", "reason": " "}]')
    with pytest.raises(tokenproof.Error, match="reason"):
        tokenproof.check_tokenizer("bad", waivers=waivers)


@pytest.mark.parametrize(
    ("words", "code"),
    [
        (["cut"], "bad-tokenizer"),
        (["."], "tokenizer-missing"),
        (["./nowhere"], "tokenizer-missing"),
        (["good", "bad", "--against", "cut"], "bad-tokenizer"),
        (["good", "--ignore", "*"], "bad-argument"),
        (["good", "--text", "missing.jsonl"], "input-missing"),
        ([], "bad-argument"),
    ],
)
@pytest.mark.slow
def test_what_cannot_run_is_exit_2(models, words, code):
    result = command("check", "tokenizer", *words, "--json")
    assert (result.returncode, json.loads(result.stdout)["findings"][0]["code"]) == (2, code)


def test_verbose_shows_each_token_and_loses_no_letter_of_done(models):
    tokens = tokenproof.check_tokenizer("good", verbose=True).stats["tokens"]
    assert " done " in "".join(token["text"] for token in tokens)
    assert "'Ġ'" in command("check", "tokenizer", "good", "--verbose").stdout


def test_only_the_start_of_a_long_corpus_is_read_unless_asked(models, tmp_path):
    corpus = write(tmp_path / "corpus.jsonl", jsonl(["a"] * 5_000 + ["a b"]))
    report = tokenproof.check_tokenizer("bad", text=corpus)
    assert (report.stats["documents"], report.stats["affected"]) == (5_000, [])
    assert "text-limited" in codes(report)
    affected = tokenproof.check_tokenizer("bad", text=corpus, limit=6_000).stats["affected"][0]
    assert (affected["code"], affected["documents"]) == ("round-trip", 1)
