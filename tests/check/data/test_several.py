"""`verify`, `inspect` and `check overlap` on several datasets, and on a plan."""

import json

import pytest

import tokenproof
from tests.conversion.test_tokens import prepared
from tests.helpers import codes, command, jsonl, prose, write

QUESTION = "Which of the seven lanterns on the northern pier was lit first last winter?"
PLAN = "[[phase]]\ntokens = {}\nseq_len = 16\ndata = {{ web = 1, code = 1 }}\n"


@pytest.fixture(autouse=True)
def datasets(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    prepared(tmp_path / "web", prose(1, 200), val=0.1)
    prepared(tmp_path / "code", [*prose(2, 20), f"It asks: {QUESTION}"])
    write(tmp_path / "plan.toml", PLAN.format(4000))


@pytest.mark.parametrize("given", [["web", "code"], "plan.toml", {"web": 0.8, "code": 0.2}])
def test_verify_checks_each(given, tmp_path):
    report = tokenproof.verify(given, workers=1)
    assert (report.findings, [each["dataset"] for each in report.stats["datasets"]]) == (
        [],
        ["web", "code"],
    )
    data = tmp_path / "code" / "train.bin"
    data.write_bytes(data.read_bytes().replace(b"pier", b"pear"))
    report = tokenproof.verify(given, workers=1)
    assert (codes(report)[0], report.findings[0].where.file) == ("hash-mismatch", "code/train.bin")
    assert [each["ok"] for each in report.stats["datasets"]] == [True, False]


def test_verify_checks_them_together(tmp_path, bpe):
    held_out = tokenproof.open_dataset("web")["val"][0].text
    prepared(tmp_path / "leaking", ["Other text.", held_out])
    [finding] = tokenproof.verify(["web", "code", "leaking"], workers=1).findings
    assert (finding.code, "leaking" in finding.message) == ("val-in-train", True)
    prepared(tmp_path / "other", tokenizer=bpe)
    assert codes(tokenproof.verify(["web", "other"], workers=1)) == ["tokenizer-differs"]
    assert codes(tokenproof.verify(["web", "code"], eot=3, workers=1)) == ["flag-unused"]


def test_inspect_has_a_table_of_sources_and_warns_of_many_repeats(tmp_path):
    sources = json.loads(command("inspect", "web", "code", "--json").stdout)["stats"]["sources"]
    sizes = [(tmp_path / name / "train.bin").stat().st_size for name in ("web", "code")]
    assert [each["tokens"] for each in sources] == sizes
    assert sources[1]["share"] == sizes[1] / sum(sizes)
    assert tokenproof.inspect("plan.toml").findings == []
    write(tmp_path / "plan.toml", PLAN.format(12 * sizes[1]))
    tokenproof.convert("plan.toml", "mixed", workers=1)
    for name in ("plan.toml", "mixed"):
        [finding] = (report := tokenproof.inspect(name)).findings
        assert (finding.code, finding.where.file) == ("source-repeated", "code")
        assert "6.0 times" in finding.message and "Sources:" in str(report)


@pytest.mark.parametrize("rule", [{}, {"words": 8}])
def test_a_leak_is_listed_with_its_dataset_and_the_list_drops_it(rule, tmp_path):
    quiz = write(tmp_path / "quiz.jsonl", jsonl([QUESTION]))
    report = tokenproof.check_overlap("plan.toml", quiz, list="leaks.jsonl", workers=1, **rule)
    assert "document 20 of train of code" in report.findings[0].message
    entry = json.loads((tmp_path / "leaks.jsonl").read_text())
    assert (entry["dataset"], entry["document"], entry["line"]) == ("code", 20, 21)
    tokenproof.convert("plan.toml", "clean", exclude="leaks.jsonl", workers=1)
    assert tokenproof.check_overlap("clean", quiz, workers=1).ok


def test_copies_across_datasets(tmp_path):
    assert tokenproof.check_overlap(["web", "code"], workers=1).findings == []
    prepared(tmp_path / "more", ["New text.", f"It asks: {QUESTION}"])
    report = tokenproof.check_overlap(["web", "code", "more"], list="copies.jsonl", workers=1)
    entry = json.loads((tmp_path / "copies.jsonl").read_text())
    assert (codes(report), entry["dataset"], entry["document"]) == (
        ["documents-repeated"],
        "more",
        1,
    )
    assert entry["reason"] == "is a copy of document 20 of train of code"
