"""Length limits, packing, the two layouts, and loading them."""

import pickle
import random
from itertools import chain

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import parquet

import tokenproof
from tests.helpers import codes, rejected, snapshot, write
from tests.prepare.chat.conversations import chat, lines, many, refused, shown, stored
from tokenproof.dataset import packing

SHORT, LONG_REPLY, LONG_PROMPT = chat("a", "b"), chat("a", "b" * 30), chat("x" * 30, "b")
PACKED = {"pack": True, "max_length": 400}


def test_a_sequence_past_the_limit(model, tmp_path, out):
    source = write(tmp_path / "a.jsonl", lines([SHORT, LONG_REPLY, LONG_PROMPT]))
    finding = refused(source, out, model, max_length=30)
    assert (finding.code, finding.where.line) == ("too-long", 2)

    report = tokenproof.prepare_chat(source, out, model, max_length=30, too_long="skip")
    assert (codes(report), len(stored(out))) == (["records-rejected"], 1)
    assert [each["line"] for each in rejected(out)] == [2, 3]

    options = {"max_length": 30, "too_long": "truncate", "overwrite": True}
    report = tokenproof.prepare_chat(source, out, model, **options)
    assert [text.partition("assistant\n")[2] for text in shown(out)] == [
        "[b<|im_end|>]",
        "[bbbbbbbbb]",
    ]
    assert (codes(report), report.stats["replies_cut"]) == (["records-rejected", "replies-cut"], 1)
    assert [each["line"] for each in rejected(out)] == [3]
    assert codes(tokenproof.verify(out, full=True)) == []


def test_skipping_long_sequences_skips_nothing_else(model, out):
    finding = refused([LONG_REPLY, {}, SHORT], out, model, max_length=30, too_long="skip")
    assert (finding.code, finding.where.record) == ("bad-conversation", 1)


@given(st.lists(st.integers(1, 50), max_size=60))
def test_packing_holds_each_sequence_once_and_leaves_no_two_rows_that_could_be_one(lengths):
    rows = packing.best_fit_decreasing(lengths, 50)
    assert sorted(chain(*rows)) == list(range(len(lengths)))
    sizes = sorted(sum(lengths[n] for n in row) for row in rows)
    assert max(sizes, default=0) <= 50 and (len(sizes) < 2 or sizes[0] + sizes[1] > 50)


def test_packed_rows_are_nearly_full():
    draw = random.Random(0)
    lengths = [min(2048, int(draw.lognormvariate(6, 0.8)) + 2) for _ in range(4000)]
    assert sum(lengths) / (2048 * len(packing.best_fit_decreasing(lengths, 2048))) > 0.98


@pytest.mark.parametrize("layout", ["bin", "parquet"])
def test_the_bytes_depend_on_neither_chunks_nor_workers(
    layout, model, tmp_path, out, chunk_bytes, monkeypatch
):
    monkeypatch.setattr(packing, "_PACKED_WINDOW_TOKENS", 3_000)
    monkeypatch.setattr(packing, "_LEAST_ROWS_IN_WINDOW", 1)
    source = write(tmp_path / "a.jsonl", lines(many(200)))
    options = {"layout": layout, "val": 0.1, **PACKED}
    tokenproof.prepare_chat(source, tmp_path / "one", model, workers=1, **options)
    chunk_bytes(3_000)
    tokenproof.prepare_chat(source, out, model, workers=2, **options)
    assert snapshot(out) == snapshot(tmp_path / "one")
    assert codes(tokenproof.verify(out, full=True, workers=1)) == []


def test_a_broken_run_goes_on(model, tmp_path, out, chunk_bytes):
    chunk_bytes(2_000)
    source = write(tmp_path / "a.jsonl", lines([*many(60), {}]))
    refused(source, out, model, workers=1)
    write(source, lines(many(61)))
    assert tokenproof.prepare_chat(source, out, model, workers=1).stats["reused_pieces"] > 3
    tokenproof.prepare_chat(source, tmp_path / "fresh", model, workers=1)
    assert snapshot(out) == snapshot(tmp_path / "fresh")
    other = write(tmp_path / "t.jinja", " " + (model / "chat_template.jinja").read_text())
    with pytest.raises(tokenproof.Error, match="template` has changed"):
        tokenproof.prepare_chat(source, out, model, template=other)


def test_equal_conversations_land_in_the_same_split(model, out):
    pairs = [{"prompt": f"a{n}", "completion": "b"} for n in range(40)]
    tokenproof.prepare_chat([*pairs, *(chat(f"a{n}", "b") for n in range(40))], out, model, val=0.3)
    train, val = set(shown(out)), set(shown(out, "val"))
    assert len(train | val) == 40 and not train & val and 5 < len(val) < 20


@pytest.fixture(scope="module")
def folders(model, tmp_path_factory):
    root = tmp_path_factory.mktemp("folders")
    for name, options in (
        ("plain", {}),
        ("packed", PACKED),
        ("table", {"layout": "parquet", **PACKED}),
    ):
        tokenproof.prepare_chat(many(50), root / name, model, **options)
    return root


def test_parquet_holds_the_same_rows(folders):
    rows = parquet.read_table(folders / "table/train.parquet").to_pylist()
    assert list(rows[0]) == ["input_ids", "attention_mask", "labels", "seq_lengths"]
    found = []
    for row in rows:
        assert row["attention_mask"] == [1] * sum(row["seq_lengths"]) and len(row["labels"]) <= 400
        edges = np.cumsum(row["seq_lengths"])[:-1]
        parts = (np.split(row[name], edges) for name in ("input_ids", "labels"))
        found += [(ids.tolist(), labels.tolist()) for ids, labels in zip(*parts, strict=True)]
    plain = stored(folders / "plain")
    assert sorted(found) == sorted((ids, np.where(mask, ids, -100).tolist()) for ids, mask in plain)
    assert tokenproof.diff(folders / "packed", folders / "table/train.parquet").ok
    assert not tokenproof.diff(folders / "packed", folders / "plain").ok


def test_a_batch_holds_whole_sequences_and_padding(model, out):
    tokenproof.prepare_chat([SHORT, chat("a", "bc")], out, model)
    [(short, _), (long, _)] = stored(out)
    [batch] = tokenproof.load(out, 23, 2, shuffle=False, epochs=1)
    assert (len(short), len(long), batch.position_ids) == (23, 24, None)
    assert batch.x.tolist() == [short, long[:-1]]
    assert batch.y.tolist() == [[-100] * 20 + short[-2:] + [-100], [-100] * 20 + long[-3:]]
    with pytest.raises(tokenproof.Error, match="seq_len=24") as caught:
        tokenproof.load(out, 22)
    assert caught.value.finding.code == "too-long"


@pytest.mark.parametrize("name", ["packed", "table"])
def test_packed_rows_come_with_boundaries(name, folders):
    found, loader = [], tokenproof.load(folders / name, 400, 3, epochs=1)
    for batch in pickle.loads(pickle.dumps(loader)):
        edges = batch.cu_seqlens[1:-1]
        for x, y, positions in zip(
            *(np.split(a.ravel(), edges) for a in (*batch, batch.position_ids)), strict=True
        ):
            assert positions.tolist() == list(range(len(x))) and y[-1] == -100
            if (y != -100).any():
                assert (y[:-1] == x[1:])[y[:-1] != -100].all()
                found.append((x.tolist(), [0, *(y[:-1] != -100).tolist()]))
    assert sorted(found) == sorted(stored(folders / "plain"))


def test_resuming_and_mixing_with_plain_text(folders, model, out):
    tokenproof.prepare_tokens([{"text": "some text " * 400}], out, model)
    mixture = {folders / "packed": 1, out: 1}
    loader = tokenproof.load(mixture, 400, 2)
    first, state = next(loader), loader.state_dict()
    assert sorted((first.y == -100).any(axis=1).tolist()) == [False, True]
    (resumed := tokenproof.load(mixture, 400, 2)).load_state_dict(state)
    assert next(resumed).y.tolist() == next(loader).y.tolist()
    with pytest.raises(tokenproof.Error, match="other data"):
        tokenproof.load({folders / "plain": 1, out: 1}, 400, 2).load_state_dict(state)


@pytest.mark.parametrize(
    ("layout", "length", "expected"),
    [("parquet", 1024, []), ("parquet", 1025, ["trainer-would-cut"]), ("bin", 1025, [])],
)
def test_rows_that_trl_would_cut(layout, length, expected, model, tmp_path, out):
    tokenproof.prepare_chat([SHORT], tmp_path / "short", model)
    [(ids, _)] = stored(tmp_path / "short")
    long = chat("a", "b" * (1 + length - len(ids)))
    assert codes(tokenproof.prepare_chat([long], out, model, layout=layout)) == expected
