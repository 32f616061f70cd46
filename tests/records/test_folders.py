"""What a folder gives: no held-out file, side file or copy, and only what --include chooses."""

import gzip
import io
import lzma

import pyarrow as pa
import pytest
from pyarrow import parquet

import tokenproof
from tests.helpers import jsonl, manifest, prose, refusal, stored_texts, write
from tokenproof.storage.remote import RemotePath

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
    "a script": (
        {"a.jsonl": A, "make.py": "pass"},
        "formats-mixed",
        {"include": "*.jsonl"},
        ["a.jsonl"],
    ),
    "names that tell nothing": (
        {"part-0": A, "sources": "the web"},
        "formats-mixed",
        {"ignore": "sources"},
        ["part-0"],
    ),
    "a source tree": (
        {
            "a.py": "a",
            "doc/logo.png": PICTURE,
            "test/test_a.py": "b",
            "train.py": "c",
            "eval.py": "d",
        },
        "unsupported-input",
        {"include": "**/*.py"},
        ["a.py", "eval.py", "test_a.py", "train.py"],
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
    "longer words": ({"latest.jsonl": A, "testament.jsonl": B, "test_cases.jsonl": C}, []),
    "a source tree": ({"a.c": "a", "dev/b.c": "b", "dev/Makefile": "c"}, []),
    "a manual": ({"index.md": "a", "dev/index.md": "b", "test.md": "c"}, []),
    "logs": ({"a.txt": "a", "run.log.1": "b", "wget-log": "c"}, ["run.log.1", "wget-log"]),
    "nothing but logs": ({"a.log": "a", "b.log": "b"}, []),
    "leftovers": (
        {"a.jsonl": A, "b.jsonl.crdownload": B, "a.jsonl~": C, "_temporary/0.jsonl": B},
        ["b.jsonl.crdownload", "a.jsonl~", "0.jsonl"],
    ),
    "Spark": (
        {"part-0": A, "_started_1": "", "_committed_1": "{}"},
        ["_started_1", "_committed_1"],
    ),
    "modules named like licences": (
        {"license/license.rs": "a", "readme.ts": "b", "README.de": "c", "README.zh-CN.md": "d"},
        ["README.de", "README.zh-CN.md"],
    ),
    "a copy": ({"a.jsonl": A, "a (1).jsonl": A}, ["a (1).jsonl"]),
    "a copied book": ({"a.txt": BOOK, "old/book.txt": BOOK}, ["book.txt"]),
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
    assert (finding.code, "include" in finding.hint) == (code, True)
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


def test_a_glob_that_names_no_split_does_not_let_one_in(folder_of, out):
    folder = folder_of({"train.jsonl": A, "test.jsonl": B})
    assert refusal(folder, out, include="*.jsonl").code == "splits-mixed"


def test_side_files_are_read_only_if_a_glob_asks_for_their_kind(folder_of, out):
    folder = folder_of({"a.md": "a", "README.md": "b", "c.log": "c", ".notes/d.md": "d"})
    for include, expected in (
        ("*.md", ["a"]),
        (["*.md", "*.log"], ["a", "c"]),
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


def test_files_that_are_named_are_read_as_told(tmp_path, out):
    files = {"train.jsonl": A, "test.jsonl": B, "urls.txt": "a", "run.log": "b"}
    paths = [write(tmp_path / name, data) for name, data in files.items()]
    assert (tokenproof.prepare_tokens(paths, out).findings, read(out)) == ([], list(files))


def test_a_second_folder_of_nothing_but_held_out_files(tmp_path, out):
    web, quiz = write(tmp_path / "web/a.jsonl", A), write(tmp_path / "quiz/test.jsonl", B)
    assert refusal([web.parent, quiz.parent], out).code == "splits-mixed"
    assert is_quiet(tokenproof.prepare_tokens(web.parent, out, val_input=quiz.parent))
