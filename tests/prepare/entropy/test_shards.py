import json
import math
import shutil

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import csv, parquet

import tokenproof
from tests.helpers import codes, command, jsonl, manifest, write
from tests.prepare.entropy.recorded_files import (
    FP32,
    HUB,
    SAMPLE,
    SHARD,
    TEXTS,
    UNCHUNKED,
    entropies_in,
    table_of,
    write_shard,
)
from tests.prepare.entropy.test_model import DEVICES
from tokenproof.compat.blt import load_entropy_model
from tokenproof.prepare.entropy import recompute, shard_files
from tokenproof.prepare.entropy.reference import plain_entropies
from tokenproof.prepare.entropy.tokens import tokens_of

OURS = "sample/tiny_a/sample.chunk.00.jsonl.shard_00.arrow"


def prepare(inputs, out, **options):
    defaults = {"model": HUB, "model_name": "tiny_a", "device": "cpu", "workers": 1}
    return tokenproof.prepare_entropy(inputs, out, **defaults | options)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("precision", "carry", "error"),
    [("fp32", False, 0.002), ("fp32", True, 0.002), ("bf16", False, 0.2)],
)
def test_shards_are_as_blts_and_verify(out, device, precision, carry, error):
    prepare(SAMPLE, out, device=device, precision=precision, carry_context=carry)
    assert table_of(out / OURS).schema == table_of(SHARD).schema
    assert table_of(out / OURS)["text"] == table_of(SHARD)["text"]
    assert (out / f"{OURS}.complete").read_bytes() == b""
    expected = FP32 | (UNCHUNKED if carry else {})
    assert (
        max(np.abs(row - expected[name]).max() for name, row in entropies_in(out / OURS).items())
        <= error
    )
    report = tokenproof.verify(out)
    assert (report.findings, report.stats["rows_recomputed"]) == ([], 30)
    assert tokenproof.diff(out, SHARD, atol=0.25).ok != carry


@pytest.mark.slow
def test_any_workers_resuming_and_a_changed_model(tmp_path, out, chunk_bytes):
    def interrupt(progress):
        if progress.documents > 20:
            raise KeyboardInterrupt

    chunk_bytes(200_000)
    prepare(SAMPLE, tmp_path / "two", workers=2)
    with pytest.raises(KeyboardInterrupt):
        prepare(SAMPLE, out, progress=interrupt)
    assert codes(tokenproof.verify(out)) == ["manifest-missing"]
    assert prepare(SAMPLE, out).stats["reused_pieces"] > 0
    assert manifest(out) == manifest(tmp_path / "two")
    assert codes(prepare(SAMPLE, out)) == ["up-to-date"]
    other = shutil.copytree(HUB, tmp_path / "other")
    write(other / "config.json", (HUB / "config.json").read_text().replace("10000.0", "500.0"))
    assert codes(tokenproof.verify(out, model=other)) == ["model-differs"]
    with pytest.raises(tokenproof.Error, match="`model` was"):
        prepare(SAMPLE, out, model=other)
    prepare(SAMPLE, out, model=other, model_name="other", overwrite=True)
    assert [path.name for path in (out / "sample").iterdir()] == ["other"]


def test_ids_and_names_from_every_kind_of_input(tmp_path, out, monkeypatch):
    monkeypatch.setattr(shard_files, "SHARD_TEXT_BYTES", 3)
    rows = [{"id": 7, "url": "u", "text": "one"}, {"id": 8, "url": None, "text": "two"}]
    write(tmp_path / "in/a.jsonl", "bad\n" + "\n".join(map(json.dumps, [*rows, {"text": "three"}])))
    write(tmp_path / "in/a.json", json.dumps(rows))
    parquet.write_table(pa.Table.from_pylist(rows), tmp_path / "in/b.parquet")
    csv.write_csv(pa.Table.from_pylist(rows).drop(["url"]), tmp_path / "in/c.csv")
    write(tmp_path / "in/my notes.txt", "plain")
    prepare(tmp_path / "in", out, on_error="skip", include="*")
    found = [
        (path.name.replace(".jsonl.shard", ""), *entropies_in(path))
        for path in sorted(out.rglob("*.arrow"))
    ]
    assert [ids for _, *ids in found] == [
        [i] for i in ["u", "8", "u", "8", "a.jsonl#2", "u", "8", "7", "8", "my notes.txt#0"]
    ]
    assert (found[4][0], found[-1][0]) == ("a.chunk.01_02.arrow", "my_notes.chunk.00_00.arrow")
    prepare(rows, tmp_path / "records", limit=1)
    assert list(entropies_in(next((tmp_path / "records").rglob("*.arrow")))) == ["u"]


def test_blts_own_shard_passes():
    report = tokenproof.verify(SHARD.parents[2], model=HUB)
    assert (report.findings, report.stats["rows_recomputed"]) == ([], 30)
    assert codes(tokenproof.verify(SHARD)) == ["not-checked"]
    assert not tokenproof.verify(SHARD, model=HUB, max_error=0.01).ok


def without_window(name, _):
    return plain_entropies(
        load_entropy_model(HUB), tokens_of([TEXTS[name].encode()])[0], use_window=False
    )


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (lambda name, row: row / math.log(2), "bits"),
        (lambda name, row: np.roll(row, 1), "shifted by one, to later"),
        (lambda name, row: np.roll(row, -1), "shifted by one, to earlier"),
        (lambda name, row: np.full(len(row), 2), "constant"),
        (without_window, "window was ignored"),
        (lambda name, row: UNCHUNKED.get(name, row), "carried across"),
        (lambda name, row: np.sort(row), "another model"),
    ],
)
def test_each_fault_is_caught_by_a_small_sample_and_explained(tmp_path, monkeypatch, fault, cause):
    monkeypatch.setattr(recompute, "SAMPLE_FLOPS", 3e7)
    shard = write_shard(tmp_path / "shard", {name: fault(name, row) for name, row in FP32.items()})
    report = tokenproof.verify(shard, model=HUB)
    assert (report.findings[-1].code, report.stats["rows_recomputed"] < 15) == (
        "entropies-differ",
        True,
    )
    assert cause in report.findings[-1].hint


def test_one_wrong_value_is_placed(tmp_path):
    rows = {**FP32, "code": FP32["code"] + (np.arange(100) == 40) * 0.5}
    [finding] = tokenproof.verify(write_shard(tmp_path / "shard", rows), model=HUB).findings
    assert (finding.where.record, finding.where.position, "byte 39" in finding.message) == (
        16,
        40,
        True,
    )


@pytest.mark.parametrize(
    ("row", "marker", "code"),
    [
        (FP32["code"][1:], True, "entropies-length"),
        (np.where(np.arange(100) == 3, np.nan, FP32["code"]), True, "entropies-not-finite"),
        (FP32["code"], False, "marker-missing"),
    ],
)
def test_bad_shards_are_a_fault_for_verify_and_an_error_for_patch(tmp_path, row, marker, code):
    write_shard(tmp_path / "a.chunk.00.jsonl.shard_00.arrow", {**FP32, "code": row}, marker)
    assert codes(tokenproof.verify(tmp_path))[0] == code
    with pytest.raises(tokenproof.Error) as caught:
        tokenproof.patch_stats(tmp_path)
    assert (caught.value.finding.code, caught.value.finding.where.record) == (
        code,
        16 if marker else None,
    )


def test_no_shards_and_impossible_values(tmp_path):
    with pytest.raises(tokenproof.Error, match="no entropy shards") as caught:
        tokenproof.patch_stats(tmp_path)
    assert caught.value.finding.code == "no-shards"
    shard = write_shard(tmp_path / "shard", {name: row * 2 for name, row in FP32.items()})
    assert codes(tokenproof.verify(shard))[0] == "entropies-out-of-range"


@pytest.mark.parametrize("size", [2, 4.5, 8])
def test_calibrate_finds_the_threshold_for_a_mean(size):
    threshold = tokenproof.patch_calibrate(SHARD, size=size).stats["threshold"]
    rows = entropies_in(SHARD).values()
    patches = sum(2 + (row[1:-1] > threshold).sum() for row in rows)
    assert sum(map(len, rows)) / patches == pytest.approx(size, rel=0.02)
    assert tokenproof.patch_stats(SHARD, threshold=threshold).stats["patches"] == patches
    with pytest.raises(tokenproof.Error, match="No threshold"):
        tokenproof.patch_calibrate(SHARD, size=500)


def test_calibrate_warns_if_equal_entropies_leave_no_near_threshold(tmp_path):
    shard = write_shard(tmp_path / "shard", {n: np.ones_like(row) for n, row in FP32.items()})
    assert codes(tokenproof.patch_calibrate(shard)) == ["size-missed"]
    assert codes(tokenproof.patch_calibrate(SHARD)) == []


def test_view_shows_boundaries_and_keeps_text_as_text(tmp_path, out):
    assert "|H|e|l|l|o|, |wo|r|l|d|." in command("patch", "view", SHARD).stdout
    prepare([{"id": "<script>", "text": "<img src=x>\x1b[2J"}], out)
    shown = command("patch", "view", out, "--threshold", 9, "--html", tmp_path / "page.html").stdout
    assert "|<img src=x>\\x1b[2J" in shown
    page = (tmp_path / "page.html").read_text()
    assert ("&lt;script&gt;" in page, "<script" in page, "\x1b" in page) == (True, False, False)


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["a.chunk.00.jsonl"], []),
        (["a.jsonl"], ["blt-file-names"]),
        (["a.chunk.00.jsonl", "a.chunk.01.jsonl"], ["blt-world-size"]),
    ],
)
def test_notes_on_what_blts_trainer_would_not_find(names, expected, tmp_path, out):
    inputs = [write(tmp_path / name, jsonl([name])) for name in names]
    assert codes(tokenproof.prepare_entropy(inputs, out, HUB)) == expected


@pytest.mark.parametrize("patch", [tokenproof.patch_stats, tokenproof.patch_view])
@pytest.mark.parametrize(
    ("options", "idle"),
    [
        ({"patch_size": 6}, 1),
        ({"mode": "space", "threshold": 2, "monotonicity": True}, 2),
        ({"monotonicity": True, "threshold_add": 1}, 1),
        ({"mode": "static", "patch_size": 6}, 0),
        ({"threshold": 2, "threshold_add": 1}, 0),
    ],
)
def test_settings_that_the_rule_does_not_use(patch, options, idle):
    assert codes(patch(SHARD, **options)) == ["flag-unused"] * idle
