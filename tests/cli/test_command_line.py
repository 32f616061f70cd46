import argparse
import inspect
import io
import json
import subprocess
import sys

import pytest

import tokenproof
from tests.helpers import STORIES, command, stored_texts, write
from tests.hints.following import findings_of
from tokenproof.base.progress import Progress
from tokenproof.base.report.progress import ProgressLine
from tokenproof.cli.commands import build_parser

FINDING_KEYS = {"code", "severity", "message", "location", "where", "expected", "actual", "hint"}


def test_the_first_command_then_verify_then_a_fault(out):
    result = command(
        "prepare", "tokens", STORIES, "-o", out, "--documents", "blank-line", "--val", 0.1
    )
    assert result.returncode == 0
    assert "24 (train 21, val 3)" in result.stdout
    assert sorted(stored_texts(out) + stored_texts(out, "val")) == sorted(
        STORIES.read_text().strip().split("\n\n")
    )
    assert command("verify", out).returncode == 0
    write(out / "val.bin", (out / "val.bin").read_bytes().swapcase())
    result = command("verify", out)
    assert result.returncode == 1
    assert f"{out / 'val.bin'}, record 0" in result.stdout


def test_bad_input_is_exit_2_with_one_message_and_one_json_object(tmp_path, out):
    path = write(tmp_path / "in.jsonl", '{"text": "a"}\n{oops}\n')
    result = command("prepare", "tokens", path, "-o", out, "--json")
    report = json.loads(result.stdout)
    assert (result.returncode, report["version"], report["ok"], report["stats"]) == (
        2,
        1,
        False,
        {},
    )
    [finding] = report["findings"]
    assert set(finding) == FINDING_KEYS
    assert finding["where"] == {"file": str(path), "line": 2}
    assert f"{path}, line 2" in result.stderr


@pytest.mark.parametrize(
    "words",
    [
        ["nothing"],
        ["prepare"],
        ["verify"],
        ["verify", "a", "--ful"],
        ["verify", "a", "--workers", "x"],
    ],
)
def test_bad_usage(words):
    result = command(*words, "--json")
    assert result.returncode == 2
    assert json.loads(result.stdout)["findings"][0]["code"] == "bad-argument"
    assert "--help" in result.stderr


def test_inputs_may_stand_between_flags(tmp_path, out):
    first, second = write(tmp_path / "2.txt", "first"), write(tmp_path / "1.txt", "second")
    assert command("prepare", "tokens", first, "-o", out, second).returncode == 0
    assert stored_texts(out) == ["first", "second"]


def test_users_text_cannot_act_on_the_terminal(tmp_path, out):
    path = write(tmp_path / "in\x1b[2J.jsonl", json.dumps({"\x1b]0;title\x07\u202e": 1}))
    shown = command("prepare", "tokens", path, "-o", out).stderr
    assert r"\x1b]0;title\x07\u202e" in shown
    assert not set(shown) & set("\x1b\x07\u202e")


def test_help_imports_nothing_heavy():
    words = [sys.executable, "-X", "importtime", "-m", "tokenproof", "prepare", "tokens", "--help"]
    result = subprocess.run(words, capture_output=True, text=True, check=True)
    assert "--tokenizer" in result.stdout
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert not imported & {"numpy", "tokenizers", "pyarrow", "msgspec", "huggingface_hub"}


def commands(parser):
    if parser.get_default("function"):
        yield parser
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for child in action.choices.values():
                yield from commands(child)


@pytest.mark.parametrize("parser", list(commands(build_parser())), ids=lambda parser: parser.prog)
def test_flags_and_keywords_are_the_same(parser):
    keywords = inspect.signature(getattr(tokenproof, parser.get_default("function"))).parameters
    flags = {action.dest for action in parser._actions}
    assert flags - {"help", "json", "html"} == set(keywords) - {"progress"}


def test_progress_on_a_terminal_is_drawn_and_then_cleared():
    terminal = io.StringIO()
    terminal.isatty = lambda: True
    with ProgressLine(terminal) as show:
        show(Progress(0.5, 1234))
    assert "50%  1,234 documents" in terminal.getvalue()
    assert terminal.getvalue().endswith("\r\x1b[K")


@pytest.mark.parametrize(
    ("words", "train", "val"),
    [
        ("--val-input v.txt a.txt -o out", "a", "v"),
        ("-o out --val-input v.txt a.txt b.txt", "ab", "v"),
        ("a.txt --val-input v.txt -o out b.txt", "ab", "v"),
        ("a.txt -o out --val-input=v.txt b.txt", "ab", "v"),
        ("a.txt -o out --val-input v.txt --val-input w.txt", "a", "vw"),
        ("a.txt -o out --val-input v.txt w.txt", None, None),
        ("--val-input v.txt w.txt -o out a.txt", None, None),
        ("--val-input v.txt a.txt --val-input w.txt b.txt -o out", None, None),
    ],
)
def test_inputs_right_after_a_repeatable_flag(words, train, val, tmp_path, out, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for letter in "abvw":
        write(tmp_path / f"{letter}.txt", letter)
    status, findings = findings_of(f"prepare tokens {words}")
    if train:
        assert (stored_texts(out), stored_texts(out, "val")) == (list(train), list(val))
    else:
        assert (status, out.exists()) == (2, False)
        assert "--val-input v.txt --val-input" in findings[0]["hint"]


@pytest.mark.parametrize("check", ["tokenizer", "model"])
def test_an_expanded_glob_after_text_is_refused(check):
    status, [finding] = findings_of(f"check {check} ./name --text a.txt b.txt c.txt d.txt")
    assert status == 2
    assert "`--text a.txt --text b.txt --text c.txt ...`" in finding["hint"]


@pytest.mark.parametrize("kind", ["tokens", "chat"])
def test_the_tokenizer_can_begin_to_load_before_numpy_is_imported(kind):
    code = f"import sys, tokenproof.prepare.{kind}.prepare; sys.exit('numpy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_lack_of_memory_is_exit_2(out, monkeypatch):
    def exhausted(*_, **__):
        raise MemoryError

    monkeypatch.setattr("tokenproof.inputs.corpus.Corpus.ledger", exhausted)
    status, [finding] = findings_of(f"prepare tokens {STORIES} -o {out} --workers 1")
    assert (status, finding["code"]) == (2, "out-of-memory")
