"""Against a real S3 server."""

import itertools
import json
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

import tokenproof
from tests.helpers import codes, command, jsonl, prose, stored_texts, write
from tests.jobs.scale import seaweed as server
from tests.jobs.scale.conftest import only_tokens, outputs
from tests.jobs.test_faults import finish, start
from tests.jobs.test_interleavings import Corpora, interleave
from tokenproof.base.storage import paths, store
from tokenproof.base.storage.remote import RemotePath, store_for

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("s3")]


def failure(*arguments, **options):
    with pytest.raises(tokenproof.Error) as caught:
        tokenproof.prepare_tokens(*arguments, **options)
    return caught.value.finding


def test_from_bucket_to_bucket_gives_a_local_runs_bytes(job, bucket):
    inputs = bucket.upload(job.inputs, "in")
    job.run(inputs, bucket / "out")
    files = bucket.snapshot("out")
    assert outputs(files) == outputs(job.local)
    assert not any(key in files["manifest.json"].decode() for key in (server.KEY, server.SECRET))
    assert job.run(inputs, bucket / "out").stats["up_to_date"]
    if job.kind != "toy":
        assert codes(tokenproof.verify(bucket / "out", full=True, workers=1)) == []
        assert tokenproof.diff(job.local, bucket / "out").ok


@pytest.mark.parametrize("kind", ["joined", "parts"])
def test_runs_shards_stops_and_edits_in_any_order(kind, bucket, tmp_path, chunk_bytes, monkeypatch):
    chunk_bytes(600)
    monkeypatch.setattr(paths, "SETTLING_SECONDS", 0.03)
    corpora = Corpora(tmp_path, kind)
    for name, shard in (("a", "0/2"), ("b", "0/2"), ("a", "1/2")):
        corpora.prepare(name, bucket / "out", shard=shard)
    assert corpora.letter_of(bucket.snapshot("out")) == "a"
    interleave(corpora, bucket / "out", lambda: bucket.snapshot("out"), seed=1, steps=15)


def test_checking_and_converting_a_dataset_in_a_bucket(tmp_path, out, bucket):
    texts, data, drop = prose(1, 50), tmp_path / "data", tmp_path / "drop.jsonl"
    tokenproof.prepare_tokens([{"text": text} for text in texts + texts[:2]], data)
    url = bucket.upload(data, "data")
    assert tokenproof.check_overlap(url, workers=1).stats["documents_found"] == 2
    assert not tokenproof.check_overlap(url, [{"q": max(texts, key=len)}], list=drop, workers=1).ok
    for source, output in ((url, bucket / "out"), (data, out)):
        tokenproof.convert(source, output, layout="megatron", exclude=drop)
    assert bucket.snapshot("out")["train.bin"] == (out / "train.bin").read_bytes()
    assert codes(tokenproof.verify(bucket / "out", workers=1)) == []


@only_tokens
def test_reading_a_dataset_in_a_bucket(job, bucket):
    url = bucket.upload(job.local, "data")
    local, remote = (tokenproof.inspect(path, document=700).stats for path in (job.local, url))
    assert local | {"path": url} == remote
    loaders = (tokenproof.load(path, 32, 2, shuffle="block") for path in (job.local, url))
    assert np.array_equal(*(next(loader).x for loader in loaders))
    name = min(job.local.glob("train*.bin")).name
    bucket.put(f"data/{name}", (job.local / name).read_bytes()[::-1])
    assert codes(tokenproof.verify(url, workers=1))[:2] == ["hash-mismatch", "ids-differ"]


def test_other_tools_files_in_a_bucket(bucket, tmp_path, out, bpe):
    source = write(tmp_path / "in.jsonl", jsonl(prose(1, 300)))
    tokenproof.prepare_tokens(source, out, bpe, layout="megatron")
    (out / "manifest.json").unlink()
    np.save(tmp_path / "ids.npy", np.fromfile(out / "train.bin", np.uint16))
    url = bucket.upload(out, "pair")
    assert tokenproof.verify(f"{url}/train", tokenizer=bpe).ok
    assert tokenproof.diff(url, bucket.put("ids.npy", (tmp_path / "ids.npy").read_bytes())).ok


def test_more_than_a_thousand_objects_in_sorted_order(bucket, out):
    names = [f"{number:04}" for number in range(1_050)]
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda name: bucket.put(f"many/{name}.txt", name.encode()), names))
    tokenproof.prepare_tokens(bucket / "many/*.txt", out, workers=1)
    assert stored_texts(out) == names


@pytest.mark.parametrize("flags", [(), ("--part-size", "50kB")])
def test_shards_and_their_twins_at_once(flags, bucket, tmp_path):
    source = write(tmp_path / "in.jsonl", jsonl(prose(7, 1500)))
    finish(start(source, *flags, "-o", tmp_path / "local"))
    words = (bucket.put("in.jsonl", source.read_bytes()), *flags, "--workers", 1)
    running = [start(*words, "-o", bucket / "out", "--shard", f"{n % 2}/2") for n in range(4)]
    assert [finish(process)["ok"] for process in running] == [True] * 4
    assert outputs(bucket.snapshot("out")) == outputs(tmp_path / "local")


def test_a_manifest_never_stands_beside_another_jobs_files(bucket, tmp_path, chunk_bytes):
    chunk_bytes(2_000)
    old, new = (write(tmp_path / f"{n}.jsonl", jsonl(prose(n, 50))) for n in (1, 2))
    url = bucket / "out"
    tokenproof.prepare_tokens(old, url, val=0.5, workers=1)
    assert failure(new, url).code == "output-differs"

    calls = itertools.count()

    def intrude(_):
        if next(calls) == 0:
            tokenproof.prepare_tokens(old, url, eot=0, overwrite=True, workers=1)

    assert failure(new, url, overwrite=True, workers=1, progress=intrude).code in (
        "output-busy",
        "piece-damaged",
    )
    assert tokenproof.verify(url, full=True, workers=1).ok
    assert "val.bin" not in bucket.snapshot("out")


def test_a_run_that_failed_can_be_followed_by_one_with_other_flags(bucket, tmp_path):
    source = write(tmp_path / "in.jsonl", jsonl(["a"]) + b"bad\n")
    assert failure(source, bucket / "out").code == "bad-json"
    assert codes(tokenproof.verify(bucket / "out")) == ["manifest-missing"]
    assert tokenproof.prepare_tokens(source, bucket / "out", on_error="skip").ok


def test_what_is_not_there(bucket, tmp_path, out):
    assert failure(bucket / "nothing", out).code == "input-missing"
    assert "no such bucket" in failure(write(tmp_path / "a.txt", "a"), "s3://nobucket/out").message
    bucket.put("taken/train.bin", b"someone's")
    assert failure(tmp_path / "a.txt", bucket / "taken").code == "output-exists"


def test_wrong_keys_are_named_as_the_cause_and_never_shown(bucket, out):
    environment = os.environ | {"AWS_SECRET_ACCESS_KEY": "wrong-secret"}
    for url, code in (
        (bucket.put("a.txt", b"a"), "storage-denied"),
        ("s3://KEY:wrong-secret/x@tests/a.txt", "bad-argument"),
    ):
        result = command("prepare", "tokens", url, "-o", out, "--json", env=environment)
        assert (result.returncode, json.loads(result.stdout)["findings"][0]["code"]) == (2, code)
        assert not any(key in result.stdout + result.stderr for key in ("wrong-secret", server.KEY))


def test_a_store_that_does_not_answer(bucket, monkeypatch, out):
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{server.free_ports(1)[0]}")
    monkeypatch.setattr(paths, "FIRST_CONTACT_SECONDS", 0.5)
    store_for.cache_clear()
    assert failure(bucket / "a.txt", out).code == "storage-unreachable"


@pytest.mark.parametrize("job", ["tokens"], indirect=True)
def test_the_server_is_killed_and_restarted_during_a_run(job, bucket, monkeypatch):
    monkeypatch.setattr(store, "PATIENCE_SECONDS", 90)  # The test machine may be busy.
    restarts = []

    def restart(progress):
        if progress.fraction > 0.2 and not restarts:
            bucket.server.stop()
            restarts.append(threading.Timer(1, bucket.server.start))
            restarts[0].start()

    job.run(bucket.upload(job.inputs, "in"), bucket / "out", progress=restart)
    assert restarts
    assert outputs(bucket.snapshot("out")) == outputs(job.local)


def test_keys_that_are_limited_to_a_prefix(bucket, tmp_path, monkeypatch):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", server.LIMITED_KEY)
    store_for.cache_clear()
    source = write(tmp_path / "a.txt", "a")
    with pytest.raises(tokenproof.Error, match="refused"):
        RemotePath("s3://tests").is_dir()
    assert tokenproof.prepare_tokens(source, "s3://tests/limited/out").ok
    assert failure(source, bucket / "out").code == "storage-denied"


def test_keys_that_a_bulk_delete_reports_as_failed(bucket, monkeypatch):
    paths = [RemotePath(bucket.put(f"many/{name}", b"")) for name in ("a", "b*", "c")]
    files = store_for("s3")._files
    call = files.call_s3

    def keeping_the_last(method, **request):
        failed = request["Delete"]["Objects"].pop()
        return call(method, **request) | {"Errors": [failed | {"Code": "InternalError"}]}

    monkeypatch.setattr(files, "call_s3", keeping_the_last)
    paths[0].remove(paths)
    assert bucket.snapshot("many") == {}


def test_an_upload_that_fails_after_a_long_time_is_tried_again(bucket, monkeypatch):
    clock, files = [0], store_for("s3")._files
    pipe = files.pipe_file

    def slow_and_broken(*arguments):
        clock[0] += 1000
        return pipe(*arguments) if clock[0] > 2000 else 1 / 0

    monkeypatch.setattr(files, "pipe_file", slow_and_broken)
    monkeypatch.setattr(store, "time", SimpleNamespace(monotonic=lambda: clock[0], sleep=float))
    RemotePath(bucket / "up/a").write_bytes(b"whole")
    assert bucket.snapshot("up") == {"a": b"whole"}
