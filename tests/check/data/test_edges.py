"""`verify` at the edges: faults that are easy to miss, odd files that are sound, and limits."""

import json
import shutil
import struct
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest

import tokenproof
from tests.dataset.layouts.foreign import END, documents, flat
from tests.helpers import STORIES, codes, jsonl, library_ids, manifest, prose, write
from tokenproof.inputs import ledger

GPT2, SMOLLM2 = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"


def alarms(path, **options):
    findings = tokenproof.verify(path, **options).findings
    return [finding.code for finding in findings if finding.severity != "note"]


def save(path, ids):
    np.array(ids, "<u2").tofile(path)
    return path


def shell(line):
    line = line.replace("tokenproof", f"{sys.executable} -m tokenproof", 1)
    done = subprocess.run(["bash", "-c", line], capture_output=True, text=True, timeout=60)
    assert "Traceback" not in done.stderr, done.stderr
    return done.returncode


@pytest.mark.parametrize(
    ("inside", "at_end", "expected"),
    [
        ([], [], []),
        ([220] * 5000, [], []),
        ([0] * 5000, [], ["ids-padded"]),
        ([END] * 5000, [], ["ids-padded"]),
        ([], [7] * 300, ["ids-padded"]),
    ],
)
def test_padding(inside, at_end, expected, tmp_path):
    save(tmp_path / "train_0.bin", [*flat(documents(1)), *inside, *flat(documents(2)), *at_end])
    save(tmp_path / "train_1.bin", flat(documents(3)))
    assert alarms(tmp_path) == expected


@pytest.mark.parametrize("name", ["train_2.bin", "val.bin"])
def test_a_copied_file(name, tmp_path):
    ids = flat(documents(1))
    save(tmp_path / "train_0.bin", ids), save(tmp_path / "train_1.bin", [*ids[:-2], 5, END])
    assert alarms(tmp_path) == []
    shutil.copy(tmp_path / "train_1.bin", tmp_path / name)
    assert "file-repeated" in alarms(tmp_path)


@pytest.mark.parametrize("made_with", [GPT2, SMOLLM2])
@pytest.mark.parametrize("named", [GPT2, SMOLLM2])
def test_the_wrong_tokenizer_is_blamed_and_not_the_file(made_with, named, tmp_path, hub):
    texts, end = ["Hello! It is #1!", *STORIES.read_text().split("\n\n")], END * (made_with == GPT2)
    path = save(tmp_path / "a.bin", flat([*ids, end] for ids in library_ids(hub(made_with), texts)))
    found = alarms(path, tokenizer=named)
    assert ("tokenizer-unfit" in found, bool(found), "file-cut" in found) == (
        *[made_with != named] * 2,
        False,
    )


@pytest.mark.parametrize("suffix", ["npy", "bin"])
def test_one_stream_that_was_cut_into_files_of_one_size(suffix, tmp_path):
    ids = np.array(flat([END, *document[:-1]] for document in documents(1)), "<u2")
    for number, start in enumerate(range(0, len(ids), 10_000)):
        path = tmp_path / f"web_{'train' if number else 'val'}_{number:06}.{suffix}"
        (np.save if suffix == "npy" else save)(path, ids[start : start + 10_000])
    report = tokenproof.verify(tmp_path)
    assert (report.ok, report.stats["files_by_split"]["val"]) == (
        True,
        [f"web_val_000000.{suffix}"],
    )


def test_packed_files_of_litgpt_and_litdata(tmp_path):
    ids = np.array(flat(documents(1))[:8000], "<u2")
    packed = b"LITPKDS" + struct.pack("<QBQ", 1, 8, len(ids)) + ids.tobytes()
    path = write(tmp_path / "train_0.bin", packed)
    assert next(tokenproof.load(path, 9, 1, shuffle=False)).x.tolist() == [ids[:9].tolist()]
    assert alarms(path) == []
    assert alarms(write(path, packed[:-2])) == ["file-cut"]
    write(tmp_path / "index.json", "{}")
    assert alarms(save(tmp_path / "chunk-0-0.bin", ids)) == ["not-a-dataset"]


@pytest.mark.parametrize("layout", ["bin", "llmc"])
@pytest.mark.parametrize("end_id", [7, 70_000])
def test_a_manifest_with_the_wrong_end_id(end_id, layout, out):
    tokenproof.prepare_tokens([{"text": "a"}], out, layout=layout)
    assert "count-mismatch" not in alarms(out)
    record = manifest(out)
    record["contents"]["end_id"] = end_id
    write(out / "manifest.json", json.dumps(record))
    assert "count-mismatch" in alarms(out)


def test_flags_that_a_check_cannot_use(tmp_path, out):
    tokenproof.prepare_tokens(write(tmp_path / "a.txt", "a"), out)
    assert alarms(out, eot=1, max_error=1) == ["flag-unused"] * 2
    assert codes(tokenproof.inspect(out, eot=1)) == ["flag-unused"]
    np.savez(table := tmp_path / "a.npz", ids=[1])
    assert codes(tokenproof.diff(table, table, eot=1)) == ["flag-unused"]


def test_flags_for_text_when_none_is_given(bpe):
    def idle(**options):
        findings = tokenproof.check_tokenizer(bpe, limit=3, documents="line", **options).findings
        return [finding.message for finding in findings if finding.code == "flag-unused"]

    assert idle() == [f"`{name}` did nothing: it is for `text`." for name in ("documents", "limit")]
    assert idle(text=STORIES) == []


def test_a_delimiter_without_boundaries(tmp_path):
    with pytest.warns(UserWarning, match="eot= did nothing"):
        tokenproof.load(save(tmp_path / "a.bin", flat(documents(0))), 4, eot=END)


def test_a_long_document_is_not_held_whole_under_skip(tmp_path, out, chunk_bytes, monkeypatch):
    chunk_bytes(50_000)
    monkeypatch.setattr(ledger, "_HELD_IN_MEMORY_BYTES", 100_000)
    source = write(tmp_path / "in.txt", " ".join(prose(1, 300)) * 100)
    tokenproof.prepare_tokens(source, out, on_error="skip", workers=1)
    tokenproof.verify(out, workers=1)
    tracemalloc.start()
    try:
        assert tokenproof.verify(out, full=True, workers=1).ok
        assert tracemalloc.get_traced_memory()[1] < source.stat().st_size
    finally:
        tracemalloc.stop()


def test_more_files_than_may_be_open(tmp_path):
    (parts := tmp_path / "parts").mkdir()
    for number in range(200):
        save(parts / f"{number}.bin", flat(documents(number, 1)))
        write(tmp_path / "in" / f"{number}.jsonl", jsonl(prose(number, 2)))
    script = """
import os, resource, tokenproof
os.dup2(2, 99)  # As a shell may leave one open.
resource.setrlimit(resource.RLIMIT_NOFILE, (40, 40))
assert tokenproof.prepare_tokens("in", "out", part_size=300, workers=2).stats["pieces"] >= 200
for path, dtype in (("parts", "uint16"), ("out", None)):
    assert tokenproof.verify(path, dtype=dtype).ok and tokenproof.diff(path, path, dtype=dtype).ok
    tokenproof.inspect(path, dtype=dtype)
    list(tokenproof.load(path, 16, 300, epochs=1, dtype=dtype, boundaries=True))
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


@pytest.mark.parametrize(("redirect", "status"), [(">/dev/full", 2), (">&-", 0), ("2>&-", 0)])
def test_a_report_that_cannot_be_printed(redirect, status, tmp_path, out):
    tokenproof.prepare_tokens(write(tmp_path / "a.txt", "a"), out)
    assert shell(f"tokenproof verify {out} {redirect}") == status


@pytest.mark.parametrize("shape", [(-5,), (10**15, 0), (3, -1)])
@pytest.mark.parametrize("check", [tokenproof.inspect, lambda path: tokenproof.diff(path, path)])
def test_an_absurd_npy_header(check, shape, tmp_path):
    with (path := tmp_path / "a.npy").open("wb") as file:
        header = {"descr": "<u2", "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(file, header)
    with pytest.raises(tokenproof.Error, match="its shape is"):
        check(path)
