import gzip
import json
import os
import subprocess
import sys

import pyarrow as pa
import pytest
from pyarrow import parquet

import tokenproof
from tests import tiny_tokenizers
from tests.helpers import codes, jsonl, manifest, prose, refusal, snapshot, stored_texts, write

TEXTS = prose(12, 300)


@pytest.fixture
def source(tmp_path):
    return write(tmp_path / "in.jsonl", jsonl(TEXTS))


def edit_in_place(path):
    """Same size, same times, same inode: only the content tells."""
    before = path.stat()
    with path.open("r+b") as file:
        file.write(path.read_bytes().replace(b"Doc 1 ", b"Dog 1 "))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def interrupt_at(documents):
    def progress(state):
        if state.documents >= documents:
            raise KeyboardInterrupt

    return progress


def conflict(out, *arguments, **options):
    before = snapshot(out)
    with pytest.raises(tokenproof.Error, match="overwrite=True") as caught:
        tokenproof.prepare_tokens(arguments[0], out, *arguments[1:], **options)
    assert snapshot(out) == before
    return caught.value.finding.message


@pytest.mark.parametrize("options", [{}, {"limit": 5}, {"overwrite": True}])
def test_a_finished_output_is_left_alone(source, out, options):
    tokenproof.prepare_tokens(source, out, **options)
    times = {path: path.stat().st_mtime_ns for path in out.iterdir()}
    source.touch()
    report = tokenproof.prepare_tokens(source, out, workers=3, **options)
    assert (codes(report), report.stats["up_to_date"]) == (["up-to-date"], True)
    assert {path: path.stat().st_mtime_ns for path in out.iterdir()} == times


@pytest.mark.parametrize("limit", [None, 5])
def test_a_changed_input_is_never_answered_with_old_output(source, out, limit):
    tokenproof.prepare_tokens(source, out, limit=limit)
    edit_in_place(source)
    assert f"content of {source}" in conflict(out, source, limit=limit)
    tokenproof.prepare_tokens(source, out, limit=limit, overwrite=True)
    assert stored_texts(out)[1].startswith("Dog 1")


def test_each_change_is_named(tmp_path, source, out):
    tokenizer = tiny_tokenizers.bpe(tmp_path / "tokenizer")
    tokenproof.prepare_tokens(source, out, tokenizer)
    assert "`val` was not set, is 0.1" in conflict(out, source, tokenizer, val=0.1)
    assert "`tokenizer` was" in conflict(out, source)
    assert "new inputs: b.txt" in conflict(out, [source, write(tmp_path / "b.txt", "b")], tokenizer)
    write(tokenizer.with_name("config.json"), '{"eos_token_id": 5}')
    assert "`eot` was 269, is 5" in conflict(out, source, tokenizer)
    tiny_tokenizers.bpe(tokenizer.parent, filler=1)
    assert "tokenizer.json has changed" in conflict(out, source, tokenizer)


def test_records_are_compared_by_their_text(out):
    tokenproof.prepare_tokens(iter([{"text": "a"}, {"text": "b"}]), out)
    assert tokenproof.prepare_tokens(iter([{"text": "a"}, {"text": "b"}]), out).stats["up_to_date"]
    assert "has changed" in conflict(out, iter([{"text": "ab"}]))
    tokenproof.prepare_tokens(iter([{"text": "ab"}]), out, overwrite=True)
    assert stored_texts(out) == ["ab"]


def test_a_damaged_output_is_rebuilt(source, out):
    tokenproof.prepare_tokens(source, out)
    edit_in_place(out / "train.bin")
    assert codes(tokenproof.prepare_tokens(source, out)) == ["output-rebuilt"]
    assert stored_texts(out) == TEXTS


def test_only_unchanged_and_whole_results_are_reused(source, out, chunk_bytes):
    chunk_bytes(4000)
    with pytest.raises(KeyboardInterrupt):
        tokenproof.prepare_tokens(source, out, workers=1, progress=interrupt_at(200))
    kept = sorted(out.glob(".tokenproof/*/results/*"))
    edit_in_place(source)
    kept[-1].write_bytes(kept[-1].read_bytes().replace(b"Doc", b"Rot"))
    kept[-2].write_bytes(b"")
    report = tokenproof.prepare_tokens(source, out, workers=1)
    assert report.stats["reused_pieces"] == len(kept) - 3 > 0
    assert stored_texts(out) == [text.replace("Doc 1 ", "Dog 1 ") for text in TEXTS]


def test_results_of_other_settings_are_not_reused(source, out, chunk_bytes):
    chunk_bytes(4000)
    with pytest.raises(KeyboardInterrupt):
        tokenproof.prepare_tokens(source, out, eot=0, workers=1, progress=interrupt_at(200))
    assert tokenproof.prepare_tokens(source, out, workers=1).stats["reused_pieces"] == 0
    assert stored_texts(out) == TEXTS


def test_an_input_that_changes_during_the_run(source, out):
    def append(_):
        with source.open("ab") as file:
            file.write(jsonl(["late"]))

    assert refusal(source, out, progress=append).code == "input-changed"


def test_a_failed_overwrite_leaves_the_old_output_whole(tmp_path, source, out):
    tokenproof.prepare_tokens(source, out)
    before = snapshot(out)
    with pytest.raises(tokenproof.Error, match="not valid JSON"):
        tokenproof.prepare_tokens(write(tmp_path / "bad.jsonl", "bad"), out, overwrite=True)
    assert snapshot(out) == before


@pytest.mark.parametrize("name", ["train.bin", "manifest.json"])
def test_other_peoples_files_are_not_replaced_unasked(source, out, name):
    write(out / name, "theirs")
    write(out / "notes.txt", "theirs")
    conflict(out, source)
    tokenproof.prepare_tokens(source, out, overwrite=True)
    assert (stored_texts(out), (out / "notes.txt").read_text()) == (TEXTS, "theirs")


def test_a_manifest_cannot_have_a_file_outside_its_folder_deleted(source, out):
    tokenproof.prepare_tokens(source, out)
    forged = manifest(out)
    forged["outputs"][0]["name"] = "../in.jsonl"
    write(out / "manifest.json", json.dumps(forged))
    tokenproof.prepare_tokens([{"text": "a"}], out, overwrite=True)
    assert source.exists()


def test_streams_give_the_same_output_whoever_reads_them(tmp_path, chunk_bytes):
    chunk_bytes(1000)
    for number in range(5):
        data = jsonl(TEXTS[number * 60 : number * 60 + 60]) + b"bad\n"
        write(tmp_path / "in" / f"{number}.jsonl.gz", gzip.compress(data))
    for workers in (1, 2):
        tokenproof.prepare_tokens(
            tmp_path / "in", tmp_path / str(workers), on_error="skip", workers=workers
        )
    assert stored_texts(tmp_path / "2") == TEXTS
    assert snapshot(tmp_path / "1") == snapshot(tmp_path / "2")


def test_a_script_needs_no_main_guard(tmp_path, out):
    source = write(tmp_path / "in.jsonl", jsonl(prose(13, 30_000)))
    call = f"tokenproof.prepare_tokens({str(source)!r}, {str(out)!r}, workers=2)"
    threaded = (
        "import threading; threading.Thread(target=threading.Event().wait, daemon=True).start()"
    )
    script = write(
        tmp_path / "s.py", f"{threaded}\nimport tokenproof\nprint({call}.stats['pieces'] > 1)"
    )
    assert subprocess.check_output([sys.executable, script], timeout=60) == b"True\n"


@pytest.mark.skipif(sys.platform != "linux", reason="workers are forked only on Linux")
def test_a_script_that_uses_numpy_forks_its_workers_even_for_parquet(tmp_path, out):
    source, table = tmp_path / "in.parquet", pa.table({"text": prose(1, 30_000)})
    parquet.write_table(table, source, row_group_size=1000, compression="none")
    script = """
import os, sys, numpy, tokenproof
del os.posix_spawn
tokenproof.prepare_tokens(*sys.argv[1:], workers=2)
print((numpy.ones((500, 500)) @ numpy.ones((500, 500))).min())
"""
    plain = {key: value for key, value in os.environ.items() if not key.endswith("_NUM_THREADS")}
    words = [sys.executable, "-c", script, source, out]
    assert subprocess.check_output(words, env=plain, timeout=60) == b"500.0\n"
