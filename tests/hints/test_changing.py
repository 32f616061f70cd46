"""The hints of `check overlap` and `convert`, each followed."""

import re
import shutil
from pathlib import Path

from tests.check.overlap.test_check import LEAK, LICENCE, QUESTION
from tests.conversion.test_tokens import forge
from tests.dataset.layouts import foreign
from tests.helpers import jsonl
from tests.hints.following import Case, after, each_of, findings_of, take
from tests.hints.test_chat import CHAT, LONG, given
from tests.hints.test_checking import ids
from tests.hints.test_preparing import DOCUMENTS, TOKENS, bpe

CONVERT = "convert out -o new"
BARE = "convert train.bin -o new"
QUIZ = {"quiz.jsonl": jsonl([QUESTION, LICENCE])}
DROP = "Write those documents down with --list"


def dropped(check):
    def remedy(_):
        findings_of(f"{check} --list drop.jsonl")
        take([f"{CONVERT} --exclude drop.jsonl"])
        return check.replace(" out", " new")

    return remedy


CASES = [
    *(
        Case(
            DROP,
            [{"a.jsonl": jsonl([LEAK, LEAK, "a"])}, QUIZ, TOKENS],
            check,
            [dropped(check)],
            untried=("--list", "--exclude"),
        )
        for check in ("check overlap out", "check overlap out --against quiz.jsonl")
    ),
    Case(
        "pass a smaller --words",
        [DOCUMENTS, TOKENS, {"quiz.jsonl": jsonl(["Is this too short?"])}],
        "check overlap out --against quiz.jsonl",
        ["--words 4"],
    ),
    Case(
        "To convert it as it is, pass --allow-cut",
        [ids([*foreign.documents(1), [7, 8]])],
        BARE,
        ["--allow-cut"],
    ),
    Case(
        "Pass a larger --max-length.",
        [*given(LONG), CHAT],
        f"{CONVERT} --pack --max-length 9",
        ["--max-length 999"],
    ),
    Case("Give -o another folder", [DOCUMENTS, TOKENS], "convert out -o out", ["-o new"]),
    Case(
        "Pass a wider --dtype",
        [ids(foreign.documents(1))],
        f"{BARE} --dtype uint8",
        ["--dtype uint16"],
    ),
    Case("Pass --input-dtype", [ids([[7, 8]])], f"{BARE} --eot 8", ["--input-dtype uint16"]),
    Case(
        "Pass --tokenizer, and --overwrite",
        [DOCUMENTS, bpe, f"{TOKENS} --tokenizer tok", lambda: shutil.copy("out/train.bin", ".")],
        f"{BARE} --eot 269",
        ["--tokenizer tok --overwrite"],
    ),
    Case(
        "run the convert command again with --overwrite",
        [DOCUMENTS, TOKENS, CONVERT, lambda: forge(Path("new"), "train.bin", 0, 7, "u1")],
        "verify new",
        [after(lambda: Path("new/manifest.json").unlink(), f"{CONVERT} --overwrite")],
        untried=("--overwrite",),
    ),
]


@each_of(CASES)
def test_following(case, tmp_path, monkeypatch):
    case.follow(tmp_path, monkeypatch)


def test_the_hint_on_boilerplate_turns_it_into_a_fault(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    take([{"a.jsonl": jsonl([LICENCE] * 12)}, QUIZ, TOKENS])
    status, [warning] = findings_of(check := "check overlap out --against quiz.jsonl --words 13")
    flag = re.search(r"--boilerplate \d+", warning["hint"])[0]
    assert (status, findings_of(f"{check} {flag}")[0]) == (0, 1)
