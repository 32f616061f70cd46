"""Making inputs, and reading outputs without any of tokenproof's own readers."""

import json
import os
import random
import re
import shutil
import subprocess
import sys
from itertools import pairwise
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import tokenizers

import tokenproof

ROOT = Path(__file__).parent.parent
STORIES = ROOT / "examples" / "stories.txt"
WORDS = re.split(
    " ",
    "the of and a to in is it that was lamp harbour Snail ferry 7 42 1999 it's , . ? - "
    "café Zoë straße привет мир 東京 おやすみ 😀 \n \n\n \t",
)


def prose(seed, documents, words=60):
    draw = random.Random(seed)
    return [
        f"Doc {number} " + " ".join(draw.choices(WORDS, k=draw.randrange(words))) + " end"
        for number in range(documents)
    ]


def jsonl(texts, field="text"):
    records = ({"id": number, field: text} for number, text in enumerate(texts))
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records).encode()


def write(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data.encode() if isinstance(data, str) else data)
    return path


def manifest(folder):
    return json.loads((folder / "manifest.json").read_text())


def stored_ids(folder, split="train"):
    ids = np.fromfile(folder / f"{split}.bin", manifest(folder)["contents"]["dtype"])
    ends = [0, *np.fromfile(folder / f"{split}.bin.index", "<u8").tolist()]
    assert ends[-1] == len(ids)
    return [ids[start:stop].tolist() for start, stop in pairwise(ends)]


def stored_texts(folder, split="train"):
    *documents, rest = (folder / f"{split}.bin").read_bytes().split(b"\xff")
    assert rest == b""
    assert [len(document) + 1 for document in documents] == list(
        map(len, stored_ids(folder, split))
    )
    return [document.decode() for document in documents]


def snapshot(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def rejected(folder):
    return [json.loads(line) for line in (folder / "rejected.jsonl").read_bytes().splitlines()]


def codes(report):
    return [finding.code for finding in report.findings]


def refusal(inputs, output, **options):
    """The finding of a `prepare_tokens` that must fail and leave nothing that looks like output."""
    with pytest.raises(tokenproof.Error) as caught:
        tokenproof.prepare_tokens(inputs, output, **options)
    assert not list(output.glob("[!.]*"))
    return caught.value.finding


def library_ids(path, texts, parse_special=False):
    """What the tokenizers library gives, called as its own documentation shows."""
    tokenizer = tokenizers.Tokenizer.from_file(str(path))
    if hasattr(tokenizer, "compile"):
        options = {"encode_special_tokens": not parse_special, "padding": None, "truncation": None}
        compiled = tokenizer.compile()
        return [compiled.encode(text, **options).ids for text in texts]
    tokenizer.no_truncation()
    tokenizer.no_padding()
    tokenizer.encode_special_tokens = not parse_special
    return [tokenizer.encode(text).ids for text in texts]


def command(*arguments, **options):
    words = [sys.executable, "-m", "tokenproof", *map(str, arguments)]
    result = subprocess.run(words, capture_output=True, timeout=120, **options)
    result.stdout, result.stderr = result.stdout.decode(), result.stderr.decode()
    assert "Traceback" not in result.stderr, result.stderr
    return result


class Runs:
    """Unpickling this would make the call."""

    def __init__(self, *call):
        self.call = call

    def __reduce__(self):
        return self.call


def slow_except(cases, *quick):
    """Parameters of a test. Those that are not named in `quick` are left to the slow tests."""
    rows = (case if isinstance(case, tuple) else (case,) for case in cases)
    return [pytest.param(*row, marks=[pytest.mark.slow] * (row[0] not in quick)) for row in rows]


def leaking():
    """Prepares as release 0.4 did, which kept the documents of --val-input in training."""
    return mock.patch("tokenproof.inputs.corpus.Corpus.hold_out_validation_documents")


def require_program(name):
    """The path of an optional program. Without it the test is skipped, unless CI installed it."""
    found = shutil.which(name)
    if found is None:
        stop = pytest.fail if os.environ.get("TOKENPROOF_HAS_PROGRAMS") else pytest.skip
        stop(f"needs {name} on the PATH")
    return found
