"""Job arrays on one file system."""

import json
import random
from hashlib import sha256

import pytest
from hypothesis import given
from hypothesis import strategies as st

import tokenproof
from tests.helpers import codes, command, jsonl, manifest, prose, refusal, snapshot, write
from tests.jobs.scale.conftest import only_tokens, outputs, verifiable
from tests.jobs.test_faults import finish, start
from tests.tokenizer.faulty import Faulty
from tokenproof.jobs.workers.executor import Shard


@given(st.lists(st.integers(0, 10**12), max_size=40), st.integers(1, 50))
def test_shards_cover_every_item_once_and_in_order(sizes, total):
    owned = [item for number in range(total) for item in Shard(number, total).of(sizes)]
    assert owned == list(range(len(sizes)))


def test_shards_in_any_order_and_twice_give_a_local_runs_bytes(job, out):
    *early, last = random.Random(job.kind).sample(range(4), 4)
    for number in [*early, early[0]]:
        report = job.run(job.inputs, out, shard=f"{number}/4")
        assert report.ok
        assert last in report.stats["waiting_for"]
        assert not list(out.glob("[!.]*"))
    assert report.stats["reused_pieces"] == report.stats["pieces"]
    assert job.run(job.inputs, out, shard=f"{last}/4").stats["waiting_for"] == []
    assert (outputs(out), manifest(out)) == (outputs(job.local), manifest(job.local))
    assert job.run(job.inputs, out, shard=(early[0], 4), overwrite=True).stats["up_to_date"]
    assert not (out / ".tokenproof").exists()


@pytest.mark.parametrize("flags", [(), ("--part-size", "50kB")])
@pytest.mark.slow
def test_shards_that_run_at_once(flags, tmp_path, out):
    source = write(tmp_path / "in.jsonl", jsonl(prose(7, 3000)))
    finish(start(source, *flags, "-o", tmp_path / "local"))
    running = [start(source, *flags, "-o", out, "--shard", f"{n}/5") for n in range(5)]
    assert all(finish(process)["ok"] for process in running)
    assert snapshot(out) == snapshot(tmp_path / "local")


def test_a_shard_says_whom_it_waits_for(tmp_path, out):
    result = command(
        "prepare", "tokens", write(tmp_path / "a.txt", "a"), "-o", out, "--shard", "1/3"
    )
    assert (result.returncode, "2 shards: 0, 2" in result.stdout) == (0, True)


@pytest.mark.parametrize("part_size", [None, 10_000])
def test_a_bad_record_in_a_later_shard_has_its_true_line(part_size, tmp_path, out, chunk_bytes):
    chunk_bytes(5_000)
    source = write(tmp_path / "in.jsonl", jsonl(prose(8, 400)) + b"bad\n")
    assert refusal(source, out, shard="2/3", part_size=part_size).where.line == 401


def test_work_on_an_input_that_has_since_changed_does_not_count(tmp_path, out, chunk_bytes):
    chunk_bytes(5_000)
    source = write(tmp_path / "in.jsonl", jsonl(prose(8, 200)))
    tokenproof.prepare_tokens(source, out, shard="0/2")
    write(source, jsonl(prose(9, 200)))
    assert tokenproof.prepare_tokens(source, out, shard="1/2").stats["waiting_for"] == [0]
    tokenproof.prepare_tokens(source, out, shard="0/2")
    assert tokenproof.verify(out, full=True).ok


def test_a_shard_with_other_flags_does_not_drop_the_others_work(tmp_path, out):
    source = write(tmp_path / "in.jsonl", jsonl(prose(8, 20)))
    tokenproof.prepare_tokens(source, out, shard="1/2")
    tokenproof.prepare_tokens(source, out, shard="1/3")
    assert refusal(source, out, shard="0/2", val=0.5).code == "output-busy"


@pytest.mark.parametrize("part_size", [None, 10_000])
@pytest.mark.slow
def test_when_one_shards_proof_fails_the_reference_redoes_all(
    part_size, tmp_path, out, bpe, chunk_bytes, monkeypatch
):
    chunk_bytes(5_000)
    source = write(tmp_path / "in.jsonl", jsonl(["a zebra", *prose(8, 200)]))
    tokenproof.prepare_tokens(source, tmp_path / "local", bpe, part_size=part_size)
    engine = Faulty("zebra")
    monkeypatch.setattr("tokenproof.prepare.tokens.recipe.fast_engine_for", lambda _: engine)
    for shard in ("0/2", "1/2"):
        report = tokenproof.prepare_tokens(
            source, out, bpe, shard=shard, part_size=part_size, workers=1
        )
        assert codes(report) == ["engine-mismatch"]
    assert "faulty" not in report.stats["engine"]
    assert outputs(out) == outputs(tmp_path / "local")


def test_a_sampled_shard_does_not_pass_for_a_proven_one(
    tmp_path, out, bpe, chunk_bytes, monkeypatch
):
    chunk_bytes(50_000)
    monkeypatch.setattr("tokenproof.base.storage.paths.SETTLING_SECONDS", 0)
    source = write(tmp_path / "in.jsonl", jsonl(prose(8, 2000)))
    tokenproof.prepare_tokens(source, out, bpe, shard="0/2", workers=1)
    stats = tokenproof.prepare_tokens(source, out, bpe, shard="1/2", prove="all", workers=1).stats
    assert (stats["prove"], stats["compared_share"]) == ("all", 1)


@pytest.mark.parametrize(
    "options", [{"shard": "2/2"}, {"shard": "1"}, {"shard": "0/2", "limit": 1}]
)
def test_shards_that_cannot_be(options, tmp_path, out):
    assert refusal(write(tmp_path / "a.txt", "a"), out, **options).code == "bad-argument"


@verifiable
@pytest.mark.slow
def test_verify_in_shards_covers_what_a_whole_one_does(job):
    whole = tokenproof.verify(job.local, full=True, workers=1).stats
    shards = [tokenproof.verify(job.local, full=True, workers=1, shard=f"{n}/3") for n in range(3)]
    assert all(report.ok for report in shards)
    [figure] = whole.keys() & {"tokens_recomputed", "samples_recomputed", "rows_recomputed"}
    assert sum(report.stats[figure] for report in shards) == whole[figure] > 0


@only_tokens
def test_a_shard_of_verify_finds_a_wrong_id_whose_hash_was_updated(job):
    plant_wrong_id(job.local)
    found = [tokenproof.verify(job.local, full=True, workers=1, shard=f"{n}/3") for n in range(3)]
    assert [codes(report) for report in found] == [[], [], ["ids-differ"]]
    assert found[2].findings == tokenproof.verify(job.local, full=True, workers=1).findings


def plant_wrong_id(folder):
    path = max(folder.glob("train*.bin"))
    write(path, path.read_bytes()[:-4] + b"\1\0" + path.read_bytes()[-2:])
    record = manifest(folder)
    entry = next(entry for entry in record["outputs"] if entry["name"] == path.name)
    entry["sha256"] = sha256(path.read_bytes()).hexdigest()
    write(folder / "manifest.json", json.dumps(record))
