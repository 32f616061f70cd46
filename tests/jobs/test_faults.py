"""Real processes, really killed."""

import gzip
import itertools
import json
import os
import random
import resource
import signal
import subprocess
import sys
import time
from types import SimpleNamespace

import psutil
import pytest

import tokenproof
from tests.helpers import ROOT, jsonl, prose, slow_except, snapshot, stored_texts, write


def start(*arguments, **options):
    words = [sys.executable, "-m", "tests.jobs.driver", "prepare", "tokens", "--json", *arguments]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(
        list(map(str, words)), cwd=ROOT, start_new_session=True, **pipes, **options
    )


def finish(process):
    stdout, stderr = process.communicate(timeout=120)
    assert b"Traceback" not in stderr, stderr.decode()
    return json.loads(stdout)


def results(out):
    return [path for path in out.glob(".tokenproof/*/results/*") if path.suffix != ".tmp"]


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.fixture(scope="module")
def job(tmp_path_factory, bpe):
    folder = tmp_path_factory.mktemp("job")
    write(folder / "in" / "a.jsonl", jsonl(prose(10, 10_000)) + b"bad\n")
    write(folder / "in" / "b.jsonl.gz", gzip.compress(jsonl(prose(11, 10_000))))
    flags = [folder / "in", "--tokenizer", bpe, "--val", 0.1, "--on-error", "skip", "--workers", 2]
    unbroken = finish(start(*flags, "-o", folder / "whole"))
    assert unbroken["stats"]["pieces"] > 300
    outputs = (folder / f"out-{number}" for number in itertools.count())

    def resume(out):
        assert not list(out.glob("[!.]*"))
        kept = len(results(out))
        report = finish(start(*flags, "-o", out))
        assert snapshot(out) == snapshot(folder / "whole")
        assert report["stats"]["reused_pieces"] == kept > 0

    def begin(out=None, stop_at=None, **options):
        out = out or next(outputs)
        if stop_at is None:
            return start(*flags, "-o", out, **options), out
        process = start(*flags, "-o", out, env={**os.environ, "STOP_AT_RESULT": str(stop_at)})
        wait_until(lambda: psutil.Process(process.pid).status() == psutil.STATUS_STOPPED)
        return process, out

    return SimpleNamespace(begin=begin, resume=resume, whole=folder / "whole")


@pytest.mark.parametrize("seed", slow_except(range(4), 0))
def test_kill_9_twice_and_no_worker_outlives_its_parent(job, seed):
    out = None
    for count in sorted(random.Random(seed).sample(range(10, 250, 20), 2)):
        process, out = job.begin(out, stop_at=count)
        workers = psutil.Process(process.pid).children()
        assert len(workers) == 2
        process.kill()
        process.communicate(timeout=30)
        wait_until(lambda workers=workers: all(map(is_gone, workers)))
    job.resume(out)


def test_ctrl_c(job):
    process, out = job.begin(stop_at=50)
    os.killpg(process.pid, signal.SIGINT)
    process.send_signal(signal.SIGCONT)
    assert finish(process)["findings"][0]["code"] == "interrupted"
    assert process.returncode == 130
    job.resume(out)


def test_a_killed_worker(job):
    process, out = job.begin(stop_at=50)
    psutil.Process(process.pid).children()[0].kill()
    process.send_signal(signal.SIGCONT)
    assert finish(process)["findings"][0]["code"] == "worker-died"
    assert process.returncode == 2
    job.resume(out)


def test_a_write_that_the_disk_refuses(job):
    limit = (resource.RLIMIT_FSIZE, (500_000, 500_000))
    process, out = job.begin(preexec_fn=lambda: resource.setrlimit(*limit))
    [finding] = finish(process)["findings"]
    assert (process.returncode, finding["code"]) == (2, "system-error")
    assert str(out) in finding["location"]
    job.resume(out)


def test_a_second_run_is_turned_away_and_harms_nothing(job):
    first, out = job.begin(stop_at=10)
    second, _ = job.begin(out)
    assert finish(second)["findings"][0]["code"] == "output-busy"
    first.send_signal(signal.SIGCONT)
    assert finish(first)["ok"]
    assert snapshot(out) == snapshot(job.whole)


@pytest.mark.slow
def test_a_kill_at_every_step_of_replacing_an_output(tmp_path, out):
    old, new = write(tmp_path / "old.txt", "old"), write(tmp_path / "new.txt", "new")
    for step in itertools.count():
        tokenproof.prepare_tokens(old, out, val_input=[{"text": "held out"}], overwrite=True)
        process = start(new, "-o", out, "--overwrite", env={**os.environ, "DIE_AT_STEP": str(step)})
        process.communicate(timeout=60)
        if process.returncode == 0:
            break
        is_whole = (out / "manifest.json").exists()
        assert not is_whole or tokenproof.verify(out).ok
        # Once the old manifest is gone, what is left is ours, and needs no --overwrite.
        tokenproof.prepare_tokens(new, out, overwrite=is_whole)
        assert stored_texts(out) == ["new"]
        assert sorted(snapshot(out)) == [
            "manifest.json",
            "train.bin",
            "train.bin.index",
            "train.sources",
        ]
    assert step > 8


KILLED_BEFORE_RENAME = """
import os, runpy, sys
name = sys.argv.pop(1)
is_meant = lambda event, arguments: event == "os.rename" and name in str(arguments[1])
sys.addaudithook(lambda *call: is_meant(*call) and os._exit(9))
runpy.run_module("tokenproof", run_name="__main__")
"""


def kill_before_rename_to(name, source, out, *flags):
    words = ["prepare", "tokens", source, "-o", out, "--workers", "1", *flags]
    assert (
        subprocess.run([sys.executable, "-c", KILLED_BEFORE_RENAME, name, *words]).returncode == 9
    )


@pytest.mark.parametrize("name", ["out/train.bin", "out/train.sources", "out/manifest.json"])
def test_the_next_run_finishes_the_last_renames(name, tmp_path, out):
    tokenproof.prepare_tokens([{"text": "old"}], out, val_input=[{"text": "held out"}])
    kill_before_rename_to(name, new := write(tmp_path / "new.txt", "new"), out, "--overwrite")
    assert tokenproof.prepare_tokens(new, out).stats["up_to_date"]
    assert (stored_texts(out), len(snapshot(out))) == (["new"], 4)


@pytest.mark.parametrize("is_changed", [False, True])
def test_a_shard_that_is_run_again_needs_no_more_disk(is_changed, tmp_path, out):
    texts = [f"Document {number} has some words in it. " * 30 for number in range(8000)]
    source = write(tmp_path / "a.jsonl", jsonl(texts))
    tokenproof.prepare_tokens(source, out, workers=1, shard="0/2")
    kill_before_rename_to("claims.json", source, out, "--shard", "1/2")
    kill_before_rename_to("1-of-2", source, out, "--shard", "1/2")
    room = sum(path.stat().st_size for path in out.rglob("*") if path.is_file())
    assert room < 1.1 * source.stat().st_size
    if is_changed:  # The same bytes of input, but fewer ids, so all that follows moves.
        write(source, source.read_bytes().replace(b"Document", b"\\u0044oc", 1))
        texts[0] = texts[0].replace("Document", "Doc", 1)
        tokenproof.prepare_tokens(source, out, workers=1, shard="0/2")
    tokenproof.prepare_tokens(source, out, workers=1, shard="1/2")
    assert stored_texts(out) == texts
