"""Results give up the data that is in an output already, and a run still goes on from them."""

import random
from contextlib import suppress

import pytest

import tokenproof
from tests.helpers import jsonl, prose, snapshot, stored_texts, write
from tests.jobs.test_reruns import interrupt_at
from tests.prepare.chat.conversations import lines, many, model_folder
from tokenproof.jobs import assembling_stage
from tokenproof.jobs.disk_folder import DiskFolder

TEXTS = [" ".join(prose(number, 40)) for number in range(300)]


@pytest.fixture
def source(tmp_path, chunk_bytes, monkeypatch):
    chunk_bytes(50_000)
    monkeypatch.setattr(assembling_stage, "LEAST_DROPPED_BYTES", 1_000)
    return write(tmp_path / "in.jsonl", jsonl(TEXTS))


def size_of(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def stop_before_publishing(monkeypatch, prepare, published_files=0):
    def publish(_folder, _manifest, workspace, outputs):
        for each in outputs[:published_files]:
            workspace.path_of(each).unlink()
        raise KeyboardInterrupt

    with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):
        patched.setattr(DiskFolder, "publish", publish)
        prepare()


@pytest.mark.parametrize("kind", ["bin", "megatron", "llmc", "datatrove", "chat"])
def test_a_run_holds_little_more_than_its_output(kind, source, tmp_path, out, monkeypatch):
    if kind == "chat":
        chats, model = write(tmp_path / "c.jsonl", lines(many(2000))), model_folder(tmp_path / "m")

    def prepare(folder=out):
        if kind == "chat":
            return tokenproof.prepare_chat(chats, folder, model, val=0.3, workers=1)
        return tokenproof.prepare_tokens(source, folder, layout=kind, val=0.3, workers=1)

    stop_before_publishing(monkeypatch, prepare)
    held, stats = size_of(out), prepare().stats
    assert held < 1.25 * size_of(out)
    assert stats["reused_pieces"] == stats["pieces"] > 3
    prepare(tmp_path / "unbroken")
    assert snapshot(out) == snapshot(tmp_path / "unbroken")


@pytest.mark.parametrize("seed", range(8))
def test_whatever_happens_between_runs_the_output_is_right(seed, source, out):
    draw, texts = random.Random(seed), list(TEXTS)
    for _ in range(3):
        with suppress(KeyboardInterrupt):
            stop = interrupt_at(draw.randrange(30, 280))
            tokenproof.prepare_tokens(source, out, workers=draw.choice([1, 2]), progress=stop)
        largest = max(out.glob(".tokenproof/*/outputs/*"), key=lambda path: path.stat().st_size)
        match draw.randrange(4):
            case 0:
                largest.write_bytes(largest.read_bytes()[: draw.randrange(100_000)])
            case 1:
                largest.write_bytes(largest.read_bytes().replace(b"Doc 7", b"Rot 7"))
            case 2:
                # As many bytes of input give fewer ids, so all later ones move.
                number = draw.randrange(40)
                texts[number] = texts[number][:-2] + "\n"
            case 3:
                texts[draw.randrange(40)] += " and more"
        write(source, jsonl(texts))
    tokenproof.prepare_tokens(source, out, workers=2)
    assert stored_texts(out) == texts


def test_a_job_array_goes_on_after_a_kill_in_the_middle_of_publishing(source, out, monkeypatch):
    def shard(number):
        return tokenproof.prepare_tokens(source, out, shard=(number, 2), workers=1)

    shard(0)
    stop_before_publishing(monkeypatch, lambda: shard(1), published_files=1)
    assert shard(1).ok
    assert stored_texts(out) == TEXTS
