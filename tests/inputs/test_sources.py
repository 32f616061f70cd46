import gzip
import os
import threading

import pytest

import tokenproof
from tests.helpers import codes, command, jsonl, prose, refusal, stored_texts, write


@pytest.fixture
def tree(tmp_path):
    root = tmp_path / "my corpus [é]"
    write(root / "b.txt", "b")
    write(root / "a" / "2.txt.gz", gzip.compress(b"a2"))
    write(root / "a" / "1.md", "a1")
    write(root / "readme_stories.txt", "r")
    for name in ("README.md", ".DS_Store", ".git/HEAD", "a/_SUCCESS"):
        write(root / name, "not data")
    return root


def test_a_folder_is_read_in_sorted_order_and_says_what_it_passed_over(tree, out):
    [note] = tokenproof.prepare_tokens(tree, out).findings
    assert stored_texts(out) == ["a1", "a2", "b", "r"]
    assert (note.code, note.severity) == ("passed-over", "note")
    assert "4 paths" in note.message
    assert "README.md" in note.message


@pytest.mark.parametrize(
    ("patterns", "expected"),
    [
        (["**/*"], ["a1", "a2", "b", "r"]),
        (["*"], ["a1", "a2", "b", "r"]),
        (["b.txt", "a/*.gz", "a/?.md"], ["b", "a2", "a1"]),
        (["README.md"], ["not data"]),
    ],
)
def test_globs_and_named_files(tree, out, monkeypatch, patterns, expected):
    monkeypatch.chdir(tree)
    tokenproof.prepare_tokens(patterns, out)
    assert stored_texts(out) == expected


@pytest.mark.parametrize("output", ["out", "."])
@pytest.mark.parametrize("pattern", [".", "**/*"])
def test_the_output_is_never_read_as_input(tree, monkeypatch, pattern, output):
    monkeypatch.chdir(tree)
    write(tree / "c.txt", b"broken\xff")
    tokenproof.prepare_tokens("b.txt", "earlier output")
    tokenproof.prepare_tokens(pattern, output, on_error="skip")
    assert tokenproof.prepare_tokens(pattern, output, on_error="skip").stats["up_to_date"]
    assert stored_texts(tree / output) == ["a1", "a2", "b", "r"]
    with pytest.raises(tokenproof.Error, match="part of the output"):
        tokenproof.prepare_tokens(f"{output}/rejected.jsonl", output, overwrite=True)


def test_links_are_followed_but_not_round_a_loop(tree, out):
    (tree / "a" / "up").symlink_to(tree)
    (tree / "c.txt").symlink_to(tree / "b.txt")
    tokenproof.prepare_tokens(tree, out)
    assert stored_texts(out) == ["a1", "a2", "b", "r"]


def test_a_broken_link_is_not_passed_over(tree, out):
    (tree / "c.txt").symlink_to(tree / "gone.txt")
    assert refusal(tree, out).where.file == str(tree / "c.txt")


def test_a_file_named_twice_is_read_twice(tree, out):
    report = tokenproof.prepare_tokens([tree / "b.txt"] * 2, out)
    assert (stored_texts(out), codes(report)) == (["b", "b"], [])


@pytest.mark.parametrize("name", ["missing.jsonl", "*.nothing", "empty"])
def test_an_input_that_leads_nowhere(tmp_path, out, name):
    (tmp_path / "empty").mkdir()
    finding = refusal(tmp_path / name, out)
    assert (finding.code, finding.where.file) == ("input-missing", str(tmp_path / name))
    assert not out.exists()


@pytest.mark.parametrize("inputs", [[], iter([])])
def test_no_inputs_at_all(out, inputs):
    assert refusal(inputs, out).code == "no-documents"


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_standard_input(out, pack):
    texts = prose(4, 20_000)
    result = command("prepare", "tokens", "-", "-o", out, input=pack(jsonl(texts)))
    assert result.returncode == 0
    assert stored_texts(out) == texts


def test_a_named_pipe(tmp_path, out):
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=pipe.write_bytes, args=(jsonl(["a", "b"]),), daemon=True).start()
    tokenproof.prepare_tokens(pipe, out)
    assert stored_texts(out) == ["a", "b"]


def test_an_endless_iterable_is_read_only_up_to_the_limit(out):
    def endless():
        while True:
            yield {"Text": "again"}

    tokenproof.prepare_tokens(endless(), out, limit=3)
    assert stored_texts(out) == ["again"] * 3


def test_a_failing_iterable_leaves_no_output(out):
    def failing():
        yield {"text": "a"}
        raise KeyError("the caller's own")

    with pytest.raises(KeyError, match="the caller's own"):
        tokenproof.prepare_tokens(failing(), out)
    assert not out.exists()
