"""What a folder gives: no held-out file, side file or copy, and only what --include chooses."""

import ast
import gzip
import io
import json
import lzma
import re

import pyarrow as pa
import pytest
from pyarrow import parquet

import tokenproof
from tests.helpers import codes, jsonl, manifest, prose, refusal, stored_texts, write
from tokenproof.base.storage.remote import RemotePath

A, B, C = (jsonl(prose(seed, 3)) for seed in range(3))
BOOK = "It was a dark and stormy night, and the rain fell in torrents. " * 3
PICTURE = b"\x89PNG\r\n\x1a\n\0\0"


def as_parquet(texts):
    parquet.write_table(pa.table({"text": texts}), file := io.BytesIO())
    return file.getvalue()


# The files, the code of the refusal, one flag that leads out, and the inputs that are then read.
REFUSED = {
    "a hub dataset": (
        {"data/train-00000-of-00001.jsonl": A, "data/validation-0.jsonl": B, "test.jsonl": C},
        "splits-mixed",
        {"include": "train*"},
        ["train-00000-of-00001.jsonl"],
    ),
    "a held-out folder": (
        {"en/train/0.jsonl": A, "en/dev/1.jsonl": B},
        "splits-mixed",
        {"ignore": "dev"},
        ["0.jsonl"],
    ),
    "a held-out twin": (
        {"wiki.train.raw": "a", "wiki.valid.raw": "b"},
        "splits-mixed",
        {"ignore": "*.valid.*"},
        ["wiki.train.raw"],
    ),
    "a twin without a word": (
        {"poems.txt": "a", "poems-heldout.txt": "b"},
        "splits-mixed",
        {"include": "*"},
        ["poems-heldout.txt", "poems.txt"],
    ),
    "a benchmark": (
        {"web.jsonl": A, "gsm8k_test.jsonl": B},
        "splits-mixed",
        {"include": "web.jsonl"},
        ["web.jsonl"],
    ),
    "a held-out copy": (
        {"a.jsonl": A, "test.jsonl": A},
        "splits-mixed",
        {"ignore": "test*"},
        ["a.jsonl"],
    ),
    "splits of code": (
        {"train/a.py": "a", "testing/b.py": "b"},
        "splits-mixed",
        {"include": "train/"},
        ["a.py"],
    ),
    "an unfinished download": (
        {"a.jsonl": A, "b.jsonl.crdownload": B[:40]},
        "download-unfinished",
        {"ignore": "*.crdownload"},
        ["a.jsonl"],
    ),
    "a backup that differs": (
        {"a.jsonl": A, "a.jsonl~": C},
        "input-repeated",
        {"ignore": "*~"},
        ["a.jsonl"],
    ),
    "nanoGPT": (
        {"input.txt": "a", "val.txt": "b"},
        "splits-mixed",
        {"ignore": "val.txt"},
        ["input.txt"],
    ),
    "twins that differ": (
        {"a.jsonl": A, "a.jsonl.gz": gzip.compress(A + B)},
        "input-repeated",
        {"ignore": "*.gz"},
        ["a.jsonl"],
    ),
    "a second download": (
        {"a.jsonl": A, "a.jsonl.1": A + B},
        "input-repeated",
        {"include": "*.1"},
        ["a.jsonl.1"],
    ),
    "one table in two formats": (
        {"a.jsonl": A, "parquet/0.parquet": as_parquet(prose(0, 3))},
        "input-repeated",
        {"include": "parquet/*"},
        ["0.parquet"],
    ),
}
# The files, and those of them that are not read.
READ = {
    "only held-out files": ({"val-0.jsonl": A, "val-1.jsonl": B}, []),
    "topics": ({"blood_test.txt": "a", "dev_notes.txt": "b", "train_ride.txt": "c"}, []),
    "longer words": ({"latest.jsonl": A, "testament.jsonl": B}, []),
    "a source tree": ({"a.c": "a", "dev/b.c": "b", "dev/Makefile": "c"}, []),
    "a manual": ({"index.md": "a", "dev/index.md": "b", "test.md": "c"}, []),
    "a script beside records": ({"a.jsonl": A, "make.py": "pass"}, ["make.py"]),
    "names that tell nothing": ({"part-0": A, "sources": "the web"}, ["sources"]),
    "a repository": (
        {
            "README.md": "r",
            "LICENSE-MIT": "l",
            "a.py": BOOK,
            "package.json": "{}",
            "plots.ipynb": json.dumps({"cells": [{"source": [BOOK]}]}, indent=1),
            "prompt.py": "a = '''\nb\n<|endoftext|>\nc\n'''\n",
            "doc/README.rst": "d",
            "doc/logo.png": PICTURE,
            "test/test_a.py": "b",
            "train.py": "c",
            "eval.py": "d",
        },
        ["README.md", "LICENSE-MIT", "logo.png"],
    ),
    "nothing but logs": ({"a.log": "a", "b.log": "b"}, []),
    "leftovers": (
        {"a.jsonl": A, "a.jsonl.crdownload": A[:40], "_temporary/0.jsonl": B},
        ["a.jsonl.crdownload", "0.jsonl"],
    ),
    "Spark": (
        {"part-0": A, "_started_1": "", "_committed_1": "{}"},
        ["_started_1", "_committed_1"],
    ),
    "modules named like licences": (
        {"license/license.rs": "a", "readme.ts": "b", "README.zh-CN.md": "d"},
        ["README.zh-CN.md"],
    ),
    "a copy": ({"a.jsonl": A, "a (1).jsonl": A}, ["a (1).jsonl"]),
    "a copied book": ({"a.txt": BOOK, "old/book.txt": BOOK}, []),
    "two compressions": (
        {"a.jsonl.gz": gzip.compress(A), "small/a.jsonl.xz": lzma.compress(A)},
        ["a.jsonl.xz"],
    ),
    "namesakes": ({"de/0.jsonl": A, "en/0.jsonl.gz": gzip.compress(B)}, []),
    "pieces of a file": ({"a.jsonl.00": A, "a.jsonl.01": B}, []),
    "equal short notes": ({"a.txt": "Yes.", "b.txt": "Yes."}, []),
    "files that only begin alike": ({"a.txt": BOOK * 99 + "a", "b.txt": BOOK * 99 + "b"}, []),
}


@pytest.fixture(params=["disk", "glob", "bucket"])
def folder_of(request, tmp_path):
    """The folder is named like a split, which says nothing about any one file in it."""

    def make(files):
        root = RemotePath(f"memory://bucket/{tmp_path.name}/test")
        for name, data in files.items():
            if request.param == "bucket":
                (root / name).write_bytes(data.encode() if isinstance(data, str) else data)
            else:
                write(tmp_path / "test" / name, data)
        return {"disk": tmp_path / "test", "glob": tmp_path / "test/**/*", "bucket": root.url}[
            request.param
        ]

    return make


def read(out, split="train"):
    return [entry["name"] for entry in manifest(out)["inputs"] if entry["split"] == split]


def is_quiet(report):
    return all(finding.severity == "note" for finding in report.findings)


@pytest.mark.parametrize("case", REFUSED)
def test_a_doubtful_folder_is_refused_and_one_flag_leads_out(case, folder_of, out):
    files, code, options, expected = REFUSED[case]
    finding = refusal(folder := folder_of(files), out, workers=1)
    assert (finding.code, "ignore" in finding.hint) == (code, True)
    assert is_quiet(tokenproof.prepare_tokens(folder, out, workers=1, **options))
    assert read(out) == expected


@pytest.mark.parametrize("case", READ)
def test_a_sound_folder_is_read(case, folder_of, out):
    files, left_out = READ[case]
    report = tokenproof.prepare_tokens(folder_of(files), out, workers=1)
    assert is_quiet(report)
    names = [name.rpartition("/")[2] for name in files]
    assert sorted(read(out)) == sorted(name for name in names if name not in left_out)
    assert bool(report.findings) == bool(left_out)
    assert bool(manifest(out).get("left_out")) == bool(left_out)


def test_a_glob_that_names_no_split_does_not_let_one_in(folder_of, out):
    folder = folder_of({"train.jsonl": A, "test.jsonl": B})
    assert refusal(folder, out, include="*.jsonl").code == "splits-mixed"


def test_all_that_include_matches_is_read(folder_of, out):
    folder = folder_of({"a.md": "a", "README.md": "b", "c.log": "c", ".notes/d.md": "d"})
    for include, expected in (
        ("*.md", ["b", "a"]),
        (["*.md", "*.log"], ["b", "a", "c"]),
        (".notes/*", ["d"]),
    ):
        tokenproof.prepare_tokens(folder, out, include=include, overwrite=True)
        assert stored_texts(out) == expected


@pytest.mark.parametrize(
    ("inputs", "val_input", "options"),
    [
        ("in", "in/sub", {}),
        ("in", "link.jsonl", {}),
        ("in", "copy.jsonl", {}),
        (["in/a.jsonl", "in/sub/b.jsonl"], "in/sub/b.jsonl", {}),
        ("in/a.jsonl", "in", {}),
        ("in", "in/sub/*.jsonl", {"include": "a*"}),
    ],
)
def test_no_file_goes_into_both_splits(inputs, val_input, options, tmp_path, out, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "in/a.jsonl", A)
    write(tmp_path / "copy.jsonl", B)
    (tmp_path / "link.jsonl").symlink_to(write(tmp_path / "in/sub/b.jsonl", B))
    assert is_quiet(tokenproof.prepare_tokens(inputs, out, val_input=val_input, **options))
    assert (stored_texts(out), stored_texts(out, "val")) == (prose(0, 3), prose(1, 3))


@pytest.mark.parametrize(
    ("train", "cause"),
    [({"a.jsonl": A, "b.jsonl": B}, "b.jsonl"), ({"a.jsonl": A + B}, "Left 3 documents out")],
)
def test_what_was_given_for_both_splits_is_named(train, cause, tmp_path, out):
    for name, data in train.items():
        write(tmp_path / "in" / name, data)
    val = write(tmp_path / "other.jsonl", B)
    [finding] = tokenproof.prepare_tokens(tmp_path / "in", out, val_input=val, workers=1).findings
    assert (finding.code, cause in finding.message) == ("splits-separated", True)
    apart = {"val_input": write(val, C), "workers": 1, "overwrite": True}
    assert codes(tokenproof.prepare_tokens(tmp_path / "in", out, **apart)) == []


def test_much_text_beside_records(tmp_path, out):
    write(tmp_path / "in/a.jsonl", jsonl([BOOK] * 7000))
    write(tmp_path / "in/book.txt", BOOK * 6000)
    finding = refusal(tmp_path / "in", out, workers=1)
    assert (finding.code, finding.where.file) == ("formats-mixed", str(tmp_path / "in"))
    assert "book.txt" in finding.message


def test_files_that_are_named_are_read_as_told(tmp_path, out):
    files = {"train.jsonl": A, "more.jsonl": B, "urls.txt": "a", "run.log": "b"}
    paths = [write(tmp_path / name, data) for name, data in files.items()]
    assert (tokenproof.prepare_tokens(paths, out).findings, read(out)) == ([], list(files))


def test_a_second_folder_of_nothing_but_held_out_files(tmp_path, out):
    web, quiz = write(tmp_path / "web/a.jsonl", A), write(tmp_path / "quiz/test.jsonl", B)
    assert refusal([web.parent, quiz.parent], out).code == "splits-mixed"
    assert is_quiet(tokenproof.prepare_tokens(web.parent, out, val_input=quiz.parent))


def test_a_glob_that_the_shell_expanded_lets_no_held_out_file_in(tmp_path, out):
    names = ["c4-train.00000.json", "c4-train.00001.json", "c4-validation.00000.json"]
    paths = [write(tmp_path / name, data) for name, data in zip(names, (A, B, C), strict=True)]
    assert refusal(paths, out).code == "splits-mixed"
    tokenproof.prepare_tokens(paths, out, ignore="*validation*")
    assert read(out) == names[:2]


def test_one_hint_answers_all_that_is_unclear(tmp_path, out):
    files = {"train.jsonl": A, "test.jsonl": B, "train.jsonl.1": C, "more.jsonl.part": "{"}
    for name, data in files.items():
        write(tmp_path / "in" / name, data)
    globs = re.search(r"ignore=(\[.*?\])", refusal(tmp_path / "in", out).hint)[1]
    tokenproof.prepare_tokens(tmp_path / "in", out, ignore=ast.literal_eval(globs))
    assert read(out) == ["train.jsonl"]


def test_a_web_archive_is_refused_with_a_tool_that_reads_it(tmp_path, out):
    page = b"WARC/1.0\r\nWARC-Type: conversion\r\nContent-Length: 2\r\n\r\nHi\r\n\r\n"
    write(tmp_path / "in/0.warc.wet.gz", gzip.compress(page))
    assert "datatrove" in refusal(tmp_path / "in", out).hint


def test_a_hub_name_gets_its_url(out):
    assert (
        "hf://datasets/HuggingFaceFW/fineweb-edu" in refusal("HuggingFaceFW/fineweb-edu", out).hint
    )
