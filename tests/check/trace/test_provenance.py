"""Each text says on which line it stands, so its source can be checked from the ids alone."""

import csv
import gzip
import io
import json
import shutil

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import parquet

import tokenproof
from tests.helpers import codes, command, jsonl, leaking, manifest, stored_texts, write
from tests.prepare.chat.conversations import chat, lines, model_folder
from tests.promises.test_stored import STORED

COUNT = 40


def text(record, line):
    return f"{record} {line} {'and on ' * (record % 7)}."


def as_json_lines():
    found = []
    for record in range(COUNT):
        found += [""] * (record % 3)
        good = json.dumps({"id": f"n{record}", "title": "x", "text": text(record, len(found) + 1)})
        found.append("{bad" if record % 11 == 4 else good)
    return "\n".join(found).encode()


def as_json_array():
    records = [{"id": f"n{n}", "text": text(n, 2 + 4 * n)} for n in range(COUNT)]
    return json.dumps(records, indent=1)


def as_csv():
    rows = [(f"n{n}", text(n, 2 + 2 * n) + "\nmore") for n in range(COUNT)]
    csv.writer(file := io.StringIO()).writerows([("id", "text"), *rows])
    return file.getvalue()


def as_parquet():
    texts = [None if n == 5 else text(n, None) for n in range(COUNT)]
    table = pa.table({"text": texts, "id": [f"n{n}" for n in range(COUNT)]})
    parquet.write_table(table, file := io.BytesIO(), row_group_size=7)
    return file.getvalue()


def as_paragraphs():
    """Some are longer than a chunk, and one of those is bad."""
    paragraphs = [
        text(n, 1 + 2 * n).encode() + b" so long" * 200 * (n % 9 == 2) for n in range(COUNT)
    ]
    paragraphs[11] += b"\xff and then" + b" more" * 200
    return b"\n\n".join(paragraphs)


FILES = {
    "a.jsonl": as_json_lines(),
    "b.jsonl.gz": gzip.compress(as_json_lines().replace(b"and on", b"so on")),
    "c.json": as_json_array(),
    "d.csv": as_csv(),
    "e.parquet": as_parquet(),
    "f.txt": as_paragraphs(),
}
OPTIONS = {"on_error": "skip", "documents": "blank-line", "workers": 1, "include": "*"}


@pytest.fixture
def corpus(tmp_path, chunk_bytes):
    chunk_bytes(400)
    for name, data in FILES.items():
        write(tmp_path / "in" / name, data)
    return tmp_path / "in"


def all_sources(folder, split="train"):
    tokens = manifest(folder)["contents"]["splits"][split]["tokens"]
    loader = tokenproof.load(folder, tokens - 1, 1, shuffle=False, split=split, epochs=1)
    return loader.sources(0)


def as_release_0_2(folder):
    record = manifest(folder)
    record["outputs"] = [each for each in record["outputs"] if ".sources" not in each["name"]]
    write(folder / "manifest.json", json.dumps(record))
    for path in folder.glob("*.sources"):
        path.unlink()


def assert_true_sources(entries, texts):
    assert [entry["document"] for entry in entries] == list(range(len(texts)))
    for entry, stored in zip(entries, texts, strict=True):
        assert stored.split()[:2] == [str(entry["record"]), str(entry.get("line"))]
        assert entry.get("id") == (None if "f.txt" in entry["file"] else f"n{entry['record']}")


@pytest.mark.parametrize("is_old", [False, True])
@pytest.mark.parametrize("options", [{}, {"val": 0.3}, {"limit": 100}])
def test_every_format_gives_its_record_line_and_id(options, is_old, corpus, out):
    tokenproof.prepare_tokens(corpus, out, **OPTIONS, **options)
    if is_old:
        as_release_0_2(out)
        assert tokenproof.prepare_tokens(corpus, out, **OPTIONS, **options).stats["up_to_date"]
    for split in manifest(out)["contents"]["splits"]:
        assert_true_sources(entries := all_sources(out, split), stored_texts(out, split))
        files = {entry["file"] for entry in entries}
        assert "limit" in options or files == {str(corpus / name) for name in FILES}


@pytest.mark.parametrize(
    "options", [{"part_size": 1500}, {"layout": "megatron"}, {"layout": "llmc", "workers": 2}]
)
def test_parts_and_layouts_record_the_same(options, corpus, tmp_path, out):
    tokenproof.prepare_tokens(corpus, out, val=0.3, **OPTIONS)
    tokenproof.prepare_tokens(corpus, tmp_path / "other", val=0.3, **OPTIONS | options)
    for name in ("train.sources", "val.sources"):
        assert (tmp_path / "other" / name).read_bytes() == (out / name).read_bytes()
    assert (out / "val.sources").stat().st_size == 8 * len(stored_texts(out, "val"))


def test_later_questions_in_any_order_get_the_same_answers(corpus, out):
    tokenproof.prepare_tokens(corpus, out, **OPTIONS)
    loader, known = tokenproof.load(out, 30, 2), all_sources(out)
    for step in (50, 3, 17, 3, 0):
        for entry in loader.sources(step):
            assert entry | dict.fromkeys(["row", "start", "end"]) == known[
                entry["document"]
            ] | dict.fromkeys(["row", "start", "end"])


def test_folders_of_earlier_releases():
    for name in ("bin", "sets", "bytes"):
        entries = all_sources(STORED / name)
        assert [entry["line"] for entry in entries] == [1, 2, 3, 4, 5]
    assert (STORED / "val.jsonl").samefile(all_sources(STORED / "sets", "val")[0]["file"])


def test_an_input_that_changed_or_is_gone(tmp_path, out):
    source = write(tmp_path / "in.jsonl", jsonl(["one", "two"]))
    tokenproof.prepare_tokens(source, out)
    write(source, jsonl(["two", "one"]))
    with pytest.warns(UserWarning, match=r"in\.jsonl: This input has changed"):
        assert "line" not in all_sources(out)[1]
    report = tokenproof.inspect(out, document=1)
    assert (report.ok, codes(report)) == (True, ["input-changed"])
    source.unlink()
    entry = all_sources(out)[1]
    assert (entry["file"], entry["record"], "line" in entry) == (str(source), 1, False)


def test_an_old_folder_without_its_input_says_what_is_unknown(corpus, out):
    tokenproof.prepare_tokens(corpus, out, **OPTIONS)
    as_release_0_2(out)
    shutil.rmtree(corpus)
    assert "source-unknown" in codes(tokenproof.trace(out, 0, 8, 1))


def test_inspect_and_verify_name_the_source(tmp_path, out):
    source = write(tmp_path / "in.jsonl", b"\n" + jsonl(["one", "two", "a long held-out text"]))
    held_out = write(tmp_path / "val.jsonl", jsonl(["other", "a long held-out text"]))
    with leaking():
        tokenproof.prepare_tokens(source, out, val_input=held_out)
    assert f"from {source}, line 3, id '1'" in command("inspect", out, "--document", 1).stdout
    assert f"from {held_out}, line 2" in tokenproof.verify(out).findings[0].message
    write(out / "train.bin", (out / "train.bin").read_bytes().replace(b"two", b"too"))
    [fault] = [each for each in tokenproof.verify(out).findings if each.code == "ids-differ"]
    assert f"It came from {source}, line 3, id '1'." in fault.message


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_conversations(name, tmp_path, out):
    records = [{"id": n} | chat("a", "b" * n) for n in range(9)]  # The first has an empty reply.
    write(tmp_path / "a.jsonl", "\n" + lines(records))
    parquet.write_table(pa.Table.from_pylist(records), tmp_path / "a.parquet")
    options = {"pack": True, "max_length": 100, "on_error": "skip"}
    tokenproof.prepare_chat(tmp_path / name, out, model_folder(tmp_path / "model"), **options)
    loader = tokenproof.load(out, 99, 9, epochs=1)
    y = next(loader).y
    entries = loader.sources(0)
    assert len(entries) == 8
    for entry in entries:
        trained = np.sum(y[entry["row"], entry["start"] : entry["end"] - 1] != -100)
        assert (entry["record"], entry["id"]) == (trained - 1, str(trained - 1))
        assert entry.get("line") == (trained + 1 if name == "a.jsonl" else None)
