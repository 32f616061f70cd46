"""An output of many files, made without a join."""

import numpy as np
import pytest

import tokenproof
from tests.helpers import codes, jsonl, prose, refusal, slow_except, snapshot, write


@pytest.fixture
def source(tmp_path, chunk_bytes):
    chunk_bytes(4_000)
    return write(tmp_path / "in.jsonl", jsonl(prose(3, 500)))


@pytest.mark.parametrize("layout", slow_except(["bin", "megatron", "llmc", "datatrove"], "llmc"))
def test_many_files_are_the_same_dataset_as_one(layout, source, tmp_path, out, bpe):
    options = {"tokenizer": bpe, "layout": layout, "val": 0.01}
    tokenproof.prepare_tokens(source, tmp_path / "one", **options)
    report = tokenproof.prepare_tokens(source, out, **options, part_size="10kB")
    assert report.stats["pieces"] == 9
    assert codes(tokenproof.verify(out, full=True)) == []
    assert tokenproof.diff(tmp_path / "one", out).ok
    one, many = (
        tokenproof.load(path, 50, 4, epochs=1, boundaries=True) for path in (tmp_path / "one", out)
    )
    for ours, theirs in zip(one, many, strict=True):
        assert np.array_equal(ours.y, theirs.y)
        assert np.array_equal(ours.position_ids, theirs.position_ids)
    assert all(path.stat().st_size for path in out.iterdir())


def test_a_broken_run_keeps_the_parts_whose_input_is_the_same(source, tmp_path, out):
    good = source.read_bytes()
    write(source, good + b"bad\n")
    assert refusal(source, out, part_size=10_000, workers=1).where.line == 501
    write(source, good.replace(b"Doc 0", b"Doc X"))
    report = tokenproof.prepare_tokens(source, out, part_size=10_000)
    assert (report.stats["pieces"], report.stats["reused_pieces"]) == (9, 7)
    tokenproof.prepare_tokens(source, tmp_path / "fresh", part_size=10_000)
    assert snapshot(out) == snapshot(tmp_path / "fresh")


def test_an_empty_validation_split_still_has_files(source, out):
    assert codes(tokenproof.prepare_tokens(source, out, val=1e-9, part_size="1GiB")) == [
        "val-empty"
    ]
    assert tokenproof.verify(out).ok


@pytest.mark.parametrize("size", [0, "many", "-1GB", 1.5e400])
def test_sizes_that_cannot_be(size, source, out):
    assert refusal(source, out, part_size=size).code == "bad-argument"
