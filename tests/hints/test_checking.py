"""The hints of `verify`, `inspect`, `diff`, `patch` and `check tokenizer`, each followed."""

import hashlib
import json
import re
import shutil
from pathlib import Path

import numpy as np

from tests import tiny_tokenizers
from tests.dataset.layouts import foreign
from tests.helpers import jsonl, leaking, manifest, prose, write
from tests.hints.following import Case, after, each_of, findings_of, take
from tests.hints.test_preparing import BERT, DOCUMENTS, SENTENCES, TOKENS, bpe
from tests.prepare.entropy.recorded_files import HUB

WITH_BPE = f"{TOKENS} --tokenizer tok"
ENTROPY = f"prepare entropy a.txt -o out --model {HUB}"
SCORED = [{"a.txt": "The lamp went out, and the ferry came in."}, ENTROPY]
MOVED = [DOCUMENTS, bpe, WITH_BPE, lambda: shutil.move("tok", "moved")]
REBUILD = "Delete manifest.json, then run the prepare command again with --overwrite"
HELD_OUT = {"b.jsonl": jsonl(prose(1, 3))}
STEP = "--step 0 --seq-len 8 --batch-size 1"
WITHOUT_ENDS = foreign.documents(1, size=269, end=None)


def ids(documents, dtype="<u2"):
    return lambda: foreign.bare(Path(), documents, dtype)


def real_ids(flags="", **options):
    """A bare file that the tokenizer `tok` has made."""

    def make():
        tiny_tokenizers.bpe(Path("tok"), **options)
        take([DOCUMENTS, f"{WITH_BPE} {flags}"])
        shutil.copy("out/train.bin", ".")

    return make


def delete(name):
    return lambda: Path(name).unlink()


def forge(prepare, other_input):
    """Steps that leave the outputs of another input under a manifest whose hashes all match."""

    def swap():
        record = manifest(Path("out"))
        record["outputs"] = manifest(Path("other"))["outputs"]
        shutil.copytree("other", "out", dirs_exist_ok=True)
        write(Path("out/manifest.json"), json.dumps(record))

    return [prepare, other_input, swap]


def forged_tokens():
    path, record = Path("out/train.bin"), manifest(Path("out"))
    write(path, b"X" + path.read_bytes()[1:])
    record["outputs"][0]["sha256"] = hashlib.sha256(path.read_bytes()).hexdigest()
    write(Path("out/manifest.json"), json.dumps(record))


def prepare_again(prepare, *steps):
    """A remedy: take the steps, and run the prepare command with the flags that the hint names."""

    def remedy(hint):
        flags = " ".join(re.findall("--overwrite|--prove all", hint))
        take([*steps, f"{prepare} {flags}"])
        return ""

    return remedy


def rebuilt(prepare):
    return [prepare_again(prepare, delete("out/manifest.json"))]


def full_names_the_first(hint):
    assert findings_of("verify out --full")[1][0]["where"]["record"] is not None
    return rebuilt(BERT)[0](hint)


def shard_of_blt():
    shutil.move(next(Path("out").glob("*/*")), "shards")


def cut_documents():
    foreign.megatron(
        Path(),
        [document[: 60 + n] for n, document in enumerate(foreign.documents(1, size=269, end=269))],
    )


AGAIN = ("--overwrite", "--prove", "--full")
OTHER_SAMPLES = f"{BERT} -o other --random-seed 1"


def prepare_with_a_leak():
    with leaking():
        take([f"{TOKENS} --val-input b.jsonl"])


CASES = [
    Case(
        " and --prove all.",
        [DOCUMENTS, TOKENS, forged_tokens],
        "verify out",
        rebuilt(TOKENS),
        untried=AGAIN,
    ),
    Case(
        REBUILD,
        [SENTENCES, *forge(BERT, OTHER_SAMPLES)],
        "verify out",
        rebuilt(BERT),
        untried=AGAIN,
    ),
    Case(
        "--full names the first",
        [SENTENCES, *forge(BERT, OTHER_SAMPLES)],
        "verify out",
        [full_names_the_first],
        {"prepare.bert.verify.SAMPLE_SIZE": 5},
        AGAIN,
    ),
    Case(
        REBUILD,
        [SCORED[0], *forge(ENTROPY, f"{ENTROPY} -o other --precision bf16")],
        "verify out",
        rebuilt(ENTROPY),
        untried=AGAIN,
    ),
    Case(
        "run the command that made it to rebuild it",
        [DOCUMENTS, TOKENS, delete("out/train.bin")],
        "verify out",
        [after(TOKENS)],
    ),
    Case(
        "Prepare it again with --overwrite",
        [DOCUMENTS, TOKENS, delete("out/manifest.json")],
        "verify out",
        [prepare_again(TOKENS), "verify out/train.bin"],
        untried=AGAIN,
    ),
    Case(
        "Copy it again, or prepare the data",
        [DOCUMENTS, TOKENS, {"out/manifest.json": '{"format": "tokenproof-manifest'}],
        "verify out",
        [prepare_again(TOKENS)],
        untried=AGAIN,
    ),
    Case(
        "or restore the input",
        [DOCUMENTS, TOKENS, {"a.jsonl": jsonl(["new"])}],
        "verify out",
        [prepare_again(TOKENS), after(DOCUMENTS)],
        untried=AGAIN,
    ),
    Case(
        "To check the rest alone, leave out --full",
        [DOCUMENTS, TOKENS, delete("a.jsonl")],
        "verify out --full",
        ["verify out", after(DOCUMENTS)],
    ),
    Case(
        "or leave out --split",
        [DOCUMENTS, f"{TOKENS} --val 0.5"],
        f"trace out/train.bin {STEP} --split val",
        [f"trace {path} {STEP}" for path in ("out/train.bin", "out --split val")],
    ),
    Case("with a copy of the one that made the data", MOVED, "verify out", ["--tokenizer moved"]),
    Case("with the one that made them", MOVED, "inspect out", ["--tokenizer moved"]),
    Case(
        "with a copy of it",
        [*MOVED, lambda: tiny_tokenizers.wordpiece(Path("wrong"))],
        "inspect out --tokenizer wrong",
        ["--tokenizer moved"],
    ),
    Case(
        "A validation split comes from",
        [DOCUMENTS, TOKENS, HELD_OUT],
        "inspect out --split val",
        [after(f"{TOKENS} {flag} --overwrite") for flag in ("--val 0.5", "--val-input b.jsonl")],
        untried=("--val", "--val-input"),
    ),
    Case("Leave out --dtype", [DOCUMENTS, TOKENS], "verify out --dtype uint32", ["verify out"]),
    Case(
        "Leave out --dtype",
        [lambda: foreign.llmc(Path(), foreign.documents(1))],
        "verify . --dtype uint32",
        ["verify ."],
    ),
    Case(
        "Correct --dtype",
        [ids(foreign.documents(1))],
        "verify train.bin --dtype uint8",
        ["--dtype uint16"],
    ),
    Case("uint8, uint16 or uint32", [ids([[7, 8]])], "inspect train.bin", ["--dtype uint16"]),
    Case(
        "If it is bare ids", [ids([[0xB528, 0xFD2F, 5]])], "inspect train.bin", ["--dtype uint16"]
    ),
    Case(
        "Pass --tokenizer.",
        [real_ids()],
        "verify train.bin",
        ["--tokenizer tok"],
    ),
    Case(
        "Pass --tokenizer with the one that made them",
        [ids(WITHOUT_ENDS), bpe],
        "inspect train.bin",
        ["--tokenizer tok"],
    ),
    Case(
        "Pass --tokenizer or --eot to check",
        [
            real_ids("--eot 0"),
            {"tok/config.json": '{"eos_token_id": 0}'},
        ],
        "verify train.bin",
        ["--eot 0", "--tokenizer tok"],
    ),
    Case(
        "Pass --tokenizer or --eot.",
        [ids(WITHOUT_ENDS), bpe],
        "inspect train.bin --document 0",
        ["--eot 1", "--tokenizer tok"],
    ),
    Case("Pass --eot with its id", [ids(WITHOUT_ENDS)], f"trace train.bin {STEP}", ["--eot 1"]),
    Case(
        "Give --list a new name",
        [DOCUMENTS, TOKENS],
        f"trace out {STEP} --list a.jsonl",
        ["--list new.jsonl"],
    ),
    Case(
        "Pass --tokenizer too",
        [real_ids()],
        f"verify train.bin --eot '{tiny_tokenizers.END}'",
        ["--tokenizer tok", "--eot 269"],
    ),
    Case(
        "Name another delimiter",
        [ids(foreign.documents(1))],
        "verify train.bin --eot 60000",
        ["--eot 50256", "--eot none"],
    ),
    Case("if documents were cut on purpose", [cut_documents], "verify . --eot 269", ["--eot none"]),
    Case(
        "Pass --tokenizer to tell",
        [real_ids(filler=65_231)],
        "verify train.bin",
        ["--tokenizer tok"],
    ),
    Case(
        "as --val does",
        [DOCUMENTS, HELD_OUT, prepare_with_a_leak],
        "verify out",
        [after(f"{TOKENS} --val 0.5 --overwrite")],
        untried=("--val",),
    ),
    Case(
        "recomputed only with --full",
        [SENTENCES, f"{BERT} --eval-pick 3"],
        "verify out",
        ["--full"],
        {"prepare.bert.verify.SAMPLE_SIZE": 5},
    ),
    Case("Pass --model", [*SCORED, shard_of_blt], "verify shards", [f"--model {HUB}"]),
    Case(
        "Run `prepare entropy` first",
        [SCORED[0], lambda: Path("out").mkdir()],
        "patch stats out",
        [after(ENTROPY)],
    ),
    Case(
        "allows that",
        [lambda: np.save("a.npy", [0.0, 1.0]), lambda: np.save("b.npy", [0.12349, 1.0])],
        "diff a.npy b.npy",
        [lambda hint: re.search(r"--atol \S+", hint)[0]],
    ),
    Case(
        "Pass --limit for more",
        [bpe, {"a.jsonl": jsonl(["a"] * 5001)}],
        "check tokenizer tok --text a.jsonl",
        ["--limit 6000"],
    ),
    Case(
        "or a --catalog with one",
        [bpe, {"list.txt": "tok"}],
        "check tokenizer",
        ["check tokenizer tok", "--catalog list.txt"],
    ),
    Case(
        "leave it out with --ignore",
        [bpe, {"bad/tokenizer.json": "{"}],
        "check tokenizer tok bad --workers 1",
        ["--ignore bad"],
    ),
]


@each_of(CASES)
def test_following(case, tmp_path, monkeypatch):
    case.follow(tmp_path, monkeypatch)
