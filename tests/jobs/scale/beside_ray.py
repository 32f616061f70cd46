"""Run by `test_ray.py` under tools/with-ray. The last test kills a node."""

import json
import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import psutil
import pytest
import ray

import tokenproof
from tests.helpers import STORIES, codes, jsonl, manifest, prose, refusal, snapshot, write
from tests.jobs.scale.conftest import outputs
from tests.jobs.scale.test_job_arrays import plant_wrong_id
from tests.prepare.entropy.recorded_files import HUB
from tokenproof.jobs.workers import cluster
from tokenproof.jobs.workers.executor import Executor

if not os.environ.get("WITH_RAY_INSIDE"):
    pytest.skip("runs only under tools/with-ray", allow_module_level=True)
ON_RAY = {"executor": "ray", "workers": None}
opened = []
sys.addaudithook(lambda event, given: event == "open" and opened.append(str(given[0])))


@pytest.fixture(scope="module", autouse=True)
def connection():
    """One for all tests, so that the workers start once."""
    ray.init(os.environ["RAY_ADDRESS"], log_to_driver=False)
    yield
    ray.shutdown()


def test_each_recipe_gives_a_local_runs_bytes_and_verifies(job, out):
    opened.clear()
    job.run(job.inputs, out, **ON_RAY)
    # The driver reads the head of a large input to plan, and nothing of what is made.
    assert max(map(opened.count, map(str, job.inputs.rglob("*")))) <= 1
    assert not [name for name in opened if os.path.dirname(name).endswith("/results")]
    assert (outputs(out), manifest(out)) == (outputs(job.local), manifest(job.local))
    if job.kind == "toy":
        return
    local, spread = (tokenproof.verify(out, full=True, **how) for how in ({"workers": 1}, ON_RAY))
    assert (codes(spread), spread.stats.keys()) == ([], local.stats.keys())
    [figure] = local.stats.keys() & {"tokens_recomputed", "samples_recomputed", "rows_recomputed"}
    assert spread.stats[figure] == local.stats[figure]
    if job.kind == "tokens":
        plant_wrong_id(out)
        assert codes(tokenproof.verify(out, full=True, **ON_RAY)) == ["ids-differ"]


@pytest.mark.parametrize("job", ["tokens", "parts"], indirect=True)
def test_workers_read_and_write_the_bucket_themselves(job, bucket):
    job.run(bucket.upload(job.inputs, "in"), bucket / "out", **ON_RAY)
    assert outputs(bucket.snapshot("out")) == outputs(job.local)
    assert codes(tokenproof.verify(bucket / "out", **ON_RAY)) == []
    logs = Path(ray._private.worker.global_worker.node.get_logs_dir_path())
    secret = os.environ["AWS_SECRET_ACCESS_KEY"].encode()
    assert not [path for path in logs.rglob("*") if path.is_file() and secret in path.read_bytes()]


def test_overlap_and_convert_give_what_they_do_locally(tmp_path, out, bpe):
    texts, data = prose(1, 400), tmp_path / "data"
    tokenproof.prepare_tokens(write(tmp_path / "a.jsonl", jsonl(texts + texts[:9])), data, bpe)
    for against in (None, [{"q": text} for text in texts[::40]]):
        local, spread = (tokenproof.check_overlap(data, against, **how) for how in ({}, ON_RAY))
        assert local.stats["documents_found"] and spread == local
    options = {"layout": "llmc", "exclude": [{"document": 3}]}
    tokenproof.convert(data, tmp_path / "local", **options)
    tokenproof.convert(data, out, **options, **ON_RAY)
    assert snapshot(out) == snapshot(tmp_path / "local")
    assert codes(tokenproof.verify(out, **ON_RAY)) == []


@pytest.mark.parametrize("part_size", [None, "20kB"])
def test_a_shuffle_gives_what_it_does_locally(part_size, tmp_path, out, monkeypatch):
    monkeypatch.setattr("tokenproof.conversion.recipe.PILE_BYTES", 9000)
    monkeypatch.setattr("tokenproof.conversion.recipe._SLICE_BYTES", 0)
    tokenproof.prepare_tokens(write(tmp_path / "a.jsonl", jsonl(prose(1, 600))), tmp_path / "data")
    options = {"tokens": 1e5, "part_size": part_size}
    tokenproof.convert(tmp_path / "data", tmp_path / "local", **options)
    tokenproof.convert(tmp_path / "data", out, **options, **ON_RAY)
    assert snapshot(out) == snapshot(tmp_path / "local")


def test_a_bad_record_is_reported_as_it_is_locally(tmp_path, out, chunk_bytes):
    chunk_bytes(5_000)
    source = write(tmp_path / "in.jsonl", jsonl(prose(1, 200)) + b"bad\n" + jsonl(prose(1, 200)))
    assert refusal(source, out, **ON_RAY) == refusal(source, out)


def test_a_saved_hub_token_reaches_the_workers(monkeypatch):
    import huggingface_hub

    monkeypatch.delenv("HF_TOKEN", raising=False)
    monkeypatch.setattr(huggingface_hub, "get_token", lambda: "hf_made_up")
    with Executor("ray") as executor:
        assert executor.call(partial(os.getenv, "HF_TOKEN")) == "hf_made_up"


def test_a_gpu_is_asked_of_the_cluster(out):
    with pytest.raises(tokenproof.Error, match="cluster has no GPU"):
        tokenproof.prepare_entropy(STORIES, out, HUB, device="cuda", **ON_RAY)
    assert tokenproof.prepare_entropy(STORIES, out, HUB, device="cpu", limit=1, **ON_RAY).ok


def run(script, *arguments, **options):
    words = ["unshare", "--mount", "sh", "-c", script, sys.executable, *map(str, arguments)]
    result = subprocess.run(words, capture_output=True, text=True, timeout=60, **options)
    assert "Traceback" not in result.stderr, result.stderr
    return json.loads(result.stdout)


@pytest.mark.parametrize("words", ['"$1/a.txt" -o "$2"', '"$3" -o "$1/out"'])
def test_a_path_that_only_the_driver_sees(words, tmp_path, out):
    (private := tmp_path / "private").mkdir()
    mount = 'mount -t tmpfs none "$1" && echo a >"$1/a.txt"'
    script = f'{mount} && "$0" -m tokenproof prepare tokens {words} --executor ray --json'
    assert run(script, private, out, STORIES)["findings"][0]["code"] == "path-not-shared"


def test_a_wrong_token(out):
    script = '"$0" -m tokenproof prepare tokens "$1" -o "$2" --executor ray --json'
    report = run(script, STORIES, out, env=os.environ | {"RAY_AUTH_TOKEN": "0123456789abcdef"})
    assert report["findings"][0]["code"] == "cluster-unreachable"
    assert "0123456789abcdef" not in json.dumps(report)


@pytest.mark.parametrize("job", ["tokens"], indirect=True)
def test_assembling_starts_again_if_its_log_is_lost(job, out, monkeypatch):
    submit = cluster._RayPool.submit

    def killing(pool, task):
        if isinstance(task, ray.actor.ActorHandle):
            ray.kill(task)
        return submit(pool, task)

    monkeypatch.setattr(cluster._RayPool, "submit", killing)
    job.run(job.inputs, out, **ON_RAY)
    assert outputs(out) == outputs(job.local)


def test_a_node_is_killed_during_a_run(tmp_path, out, bpe, chunk_bytes):
    chunk_bytes(10_000)
    source = write(tmp_path / "in.jsonl", jsonl(prose(2, 20_000)))
    tokenproof.prepare_tokens(source, tmp_path / "local", bpe)
    raylets = [p for p in psutil.process_iter(["name", "cmdline"]) if p.info["name"] == "raylet"]
    doomed = [p for p in raylets if "--node_ip_address=127.0.0.3" in p.info["cmdline"]]
    assert len(doomed) == 1

    def kill(progress):
        while doomed and progress.fraction > 0.3:
            raylet = doomed.pop()
            for process in [raylet, *raylet.children(recursive=True)]:
                process.kill()

    tokenproof.prepare_tokens(source, out, bpe, **ON_RAY, progress=kill)
    assert not doomed
    assert snapshot(out) == snapshot(tmp_path / "local")
