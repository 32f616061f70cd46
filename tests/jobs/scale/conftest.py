import gzip
import uuid
from types import SimpleNamespace

import pyarrow as pa
import pytest
from pyarrow import parquet

import tokenproof
from tests.helpers import STORIES, jsonl, prose, require_program, write
from tests.jobs.scale.seaweed import Prefix, Seaweed
from tests.jobs.toy import prepare_shout
from tests.prepare.chat.conversations import lines, many, model_folder
from tests.prepare.entropy.recorded_files import HUB
from tokenproof.base.storage.remote import store_for
from tokenproof.inputs import reader


@pytest.fixture(scope="session")
def seaweed(tmp_path_factory):
    require_program("weed")
    server = Seaweed(tmp_path_factory.mktemp("seaweed"))
    server.start()
    try:
        server.make_bucket("tests")
        yield server
    finally:
        server.stop()


@pytest.fixture
def bucket(seaweed, monkeypatch):
    for name, value in seaweed.environment.items():
        monkeypatch.setenv(name, value)
    store_for.cache_clear()
    return Prefix(seaweed, "tests", uuid.uuid4().hex)


def outputs(files):
    """Of a folder or a bucket's snapshot. The manifest names places, so it is left out."""
    if not isinstance(files, dict):
        found = (path for path in files.rglob("*") if path.is_file())
        files = {str(path.relative_to(files)): path.read_bytes() for path in found}
    assert "manifest.json" in files
    return {
        name: data
        for name, data in files.items()
        if name not in ("manifest.json", "rejected.jsonl")
    }


@pytest.fixture(params=["tokens", "parts", "chat", "bert", "entropy", "toy"])
def job(request, tmp_path, bpe, monkeypatch):
    """A recipe on inputs of several tasks, and what a plain local run makes of them."""
    inputs = tmp_path / "in"
    if request.param == "bert":
        stories = STORIES.read_text().replace(". ", ".\n").split("\n\n")
        for number in range(3):
            write(inputs / f"part-{number}", "\n\n".join(stories[number::3]))
        words = sorted({*STORIES.read_text().lower().split()})
        vocab = write(
            tmp_path / "vocab.txt",
            "\n".join(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *words]),
        )
        prepare, options = tokenproof.prepare_bert, {"vocab": vocab, "dupe_factor": 2}
    elif request.param == "entropy":
        monkeypatch.setattr(reader, "CHUNK_BYTES", 200_000)
        write(inputs / "a.jsonl", jsonl(prose(1, 40, 20)))
        write(inputs / "b.jsonl", jsonl(prose(2, 5, 20)))
        prepare, options = tokenproof.prepare_entropy, {"model": HUB}
    elif request.param == "chat":
        monkeypatch.setattr(reader, "CHUNK_BYTES", 5_000)
        write(inputs / "a.jsonl", lines([*many(50), {}, *many(30, longest=20)]))
        prepare = tokenproof.prepare_chat
        options = {"tokenizer": model_folder(tmp_path / "model"), "val": 0.1, "on_error": "skip"}
        options |= {"pack": True, "max_length": 400}
    elif request.param == "toy":
        monkeypatch.setattr(reader, "CHUNK_BYTES", 5_000)
        write(inputs / "a.jsonl", jsonl([*prose(1, 150), ""]))
        prepare, options = prepare_shout, {"on_error": "skip"}
    else:
        monkeypatch.setattr(reader, "CHUNK_BYTES", 20_000)
        write(inputs / "a.jsonl", jsonl(prose(1, 700)) + b"bad\n" + jsonl(prose(2, 100)))
        write(inputs / "deep" / "b.jsonl.gz", gzip.compress(jsonl(prose(3, 400))))
        write(inputs / "long.txt", " ".join(prose(4, 400)))
        parquet.write_table(
            pa.table({"text": prose(5, 300)}), inputs / "p.parquet", row_group_size=100
        )
        prepare, options = (
            tokenproof.prepare_tokens,
            {"tokenizer": bpe, "val": 0.1, "on_error": "skip"},
        )
        options |= {"include": "*"}
        options |= {"part_size": "40kB"} if request.param == "parts" else {}

    def run(source, output, **more):
        return prepare(source, output, **options, **{"workers": 1, **more})

    run(inputs, tmp_path / "local")
    return SimpleNamespace(run=run, inputs=inputs, local=tmp_path / "local", kind=request.param)


verifiable = pytest.mark.parametrize(
    "job", ["tokens", "parts", "chat", "bert", "entropy"], indirect=True
)
only_tokens = pytest.mark.parametrize("job", ["tokens", "parts"], indirect=True)
