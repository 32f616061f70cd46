"""`seek`, `sources`, `trace` and `exclude`, against the batches that the loader really gives."""

import base64
import hashlib
import json
import random
import shutil
from itertools import islice

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tokenproof
from tests.helpers import STORIES, codes, command, jsonl, prose, stored_ids, write
from tests.prepare.chat.conversations import many, model_folder, stored
from tokenproof.loader import blocks, order

SEQ_LEN = 250


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """The folder, and the documents of each dataset in it."""
    folder = tmp_path_factory.mktemp("data")
    model, documents = model_folder(folder / "model"), {}
    for seed, name in enumerate(["a", "b"]):
        source = write(folder / f"{name}.jsonl", jsonl(prose(seed, 60, 90)))
        tokenproof.prepare_tokens(source, folder / name, model)
        documents[str(folder / name)] = stored_ids(folder / name)
    tokenproof.prepare_tokens(folder / "a.jsonl", folder / "parts", model, part_size=2000)
    documents[str(folder / "parts")] = documents[str(folder / "a")]
    documents[str(write(folder / "bare.bin", (folder / "b/train.bin").read_bytes()))] = stored_ids(
        folder / "b"
    )
    for name, options in (("chat", {}), ("packed", {"pack": True})):
        tokenproof.prepare_chat(many(30), folder / name, model, max_length=SEQ_LEN, **options)
        documents[str(folder / name)] = [ids for ids, _ in stored(folder / name)]
    return folder, documents


def paths(folder, names):
    if isinstance(names, dict):
        return {tuple(paths(folder, key)): weight for key, weight in names.items()}
    return [folder / name for name in names.split()]


DATASETS = st.sampled_from(
    ["a", "parts", "bare.bin", "packed", "chat packed", "parts bare.bin a", {"a b": 3, "packed": 1}]
)


@settings(max_examples=25)
@given(DATASETS, st.sampled_from([True, False, "block"]), st.integers(0, 30), st.integers(0, 2))
def test_sources_spell_the_batch_and_their_exclusion_masks_it(data, names, shuffle, step, rank):
    folder, documents = data
    path = paths(folder, names)
    options = {"rank": rank, "world_size": 3, "shuffle": shuffle, "seed": 5}
    *_, batch = islice(loader := tokenproof.load(path, SEQ_LEN, 2, **options), step + 1)
    entries, filled = loader.sources(step), np.zeros((2, SEQ_LEN + 1), int)
    for entry in entries:
        ids = documents[entry.get("dataset") or str(path[0])][entry["document"]]
        assert entry["sha256"] == hashlib.sha256(np.array(ids, "<u4")).hexdigest()
        place = entry["row"], slice(entry["start"], entry["end"])
        assert batch.x[place].astype("<u4").tobytes() in np.array(ids, "<u4").tobytes()
        filled[place] += 1
    assert filled.max() == 1 and (batch.y[filled[:, 1:] == 0] == -100).all()

    traced = tokenproof.trace(path, step, SEQ_LEN, 2, world_size=3, shuffle=shuffle, seed=5)
    own = [entry for entry in traced.stats["documents"] if entry["rank"] == rank]
    assert [{key: each[key] for key in e} for e, each in zip(entries, own, strict=True)] == entries

    dropped, expected = entries[::2], batch.y.copy()
    keys = {(entry.get("dataset"), entry["document"]) for entry in dropped}
    for entry in entries:
        if (entry.get("dataset"), entry["document"]) in keys:
            expected[entry["row"], max(0, entry["start"] - 1) : entry["end"] - 1] = -100
    without = tokenproof.load(path, SEQ_LEN, 2, exclude=dropped, **options)
    without.seek(step)
    masked = next(iter(without))
    assert np.array_equal(masked.x, batch.x) and np.array_equal(masked.y, expected)
    assert without.state_dict() == loader.state_dict()


def test_a_late_step_needs_none_of_those_before(data):
    loader = tokenproof.load(data[0] / "a", 16, 4)
    loader.load_state_dict(loader.state_dict() | {"position": 4 * 10**12})
    expected = next(loader).x
    loader.seek(10**12)
    assert np.array_equal(next(loader).x, expected) and loader.sources(10**12)


def test_a_step_beyond_a_finite_stream(data):
    loader = tokenproof.load(data[0] / "chat", SEQ_LEN, 4, epochs=1, rank=1, world_size=3)
    assert [len(loader.sources(step)) for step in range(3)] == [4, 4, 2]
    for call in (loader.seek, loader.sources):
        with pytest.raises(tokenproof.Error, match="no step 3: the stream has 3 steps"):
            call(3)
    with pytest.raises(tokenproof.Error, match="no step 8"):
        tokenproof.trace(data[0] / "chat", "6:9", SEQ_LEN, 4, epochs=1)
    for step in (-1, "5:5", "x", 1.5, "0:99999999999999999999999"):
        with pytest.raises(tokenproof.Error):
            tokenproof.trace(data[0] / "chat", step, SEQ_LEN, 4)


def test_steps_count_from_a_saved_state_under_new_sizes(data, tmp_path):
    folder = data[0]
    mixture = {str(folder / "a"): 3, str(folder / "b"): 1}
    list(islice(first := tokenproof.load(mixture, 32, 3, seed=9), 4))
    state = write(tmp_path / "state.json", json.dumps(first.state_dict()))
    flags = "--weights", 3, 1, "--seq-len", 32, "--batch-size", 6, "--state", state, "--json"
    traced = json.loads(command("trace", *mixture, "--step", 1, *flags).stdout)["stats"]
    expected = [entry["sha256"] for step in (6, 7) for entry in first.sources(step)]
    assert [entry["sha256"] for entry in traced["documents"]] == expected


def test_a_list_of_datasets_is_the_dataset_of_all_their_inputs(data, out):
    folder = data[0]
    tokenproof.prepare_tokens([folder / "a.jsonl", folder / "b.jsonl"], out, folder / "model")
    loaders = [
        tokenproof.load(path, 50, 7, epochs=2, boundaries=True)
        for path in (out, paths(folder, "parts b"), paths(folder, "a bare.bin"))
    ]
    for batches in zip(*loaders, strict=True):
        for name in ("x", "y", "position_ids"):
            assert all(np.array_equal(getattr(b, name), getattr(batches[0], name)) for b in batches)
    with pytest.raises(tokenproof.Error, match="other data"):
        tokenproof.load(paths(folder, "b parts"), 50).load_state_dict(loaders[1].state_dict())
    with pytest.raises(tokenproof.Error, match="only one is chat data"):
        tokenproof.load(paths(folder, "a chat"))
    tokenproof.prepare_tokens(STORIES, out, folder / "model", eot="<pad>", overwrite=True)
    with pytest.raises(tokenproof.Error, match="different delimiters"):
        tokenproof.load([folder / "a", out])


ODD = {
    "repeats itself for": "It begins well. " + "Buy now! " * 60 + "It ends well.",
    "encoded data": "A picture: " + base64.b64encode(random.Random(0).randbytes(600)).decode(),
    "letters": " ".join(str(n * 7919 % 10007) for n in range(200)),
    "broken characters": "".join(f"{word} \ufffd" for word in STORIES.read_text().split()[:150]),
    "the same as 1 other": STORIES.read_text()[:200],
}


@pytest.mark.parametrize("reason", [None, *ODD])
def test_the_odd_document_is_pointed_out_with_its_line(reason, tmp_path, out):
    texts = STORIES.read_text().split("\n\n")
    texts += [ODD[reason]] * (1 + ("same" in reason)) if reason else []
    tokenproof.prepare_tokens(write(tmp_path / "in.jsonl", jsonl([*texts, "The end."])), out)
    length = len((out / "train.bin").read_bytes()) - 1
    report = tokenproof.trace(out, 0, length, 1)
    assert report.ok and len(report.findings) == (0 if not reason else 1 + ("same" in reason))
    assert not reason or (reason in report.findings[-1].message)
    assert not reason or report.findings[-1].where.line == len(texts)


def test_from_a_spike_to_going_on_without_its_documents(data, tmp_path):
    folder, listed = data[0] / "a", tmp_path / "new" / "drop.jsonl"
    flags = "--step", "7:9", "--seq-len", 64, "--batch-size", 2, "--world-size", 2, "--list", listed
    shown = command("trace", folder, *flags).stdout
    assert shown.startswith("Steps 7 to 8: ") and "a.jsonl, line " in shown
    loader = tokenproof.load(folder, 64, 4, exclude=listed)
    loader.seek(7)
    assert [(batch.y == -100).all() for batch in islice(loader, 3)] == [True, True, False]
    assert command("trace", folder, *flags).returncode == 0
    refused = command("trace", folder, *flags[:-1], data[0] / "a.jsonl")
    assert refused.returncode == 2 and "is not a document list" in refused.stderr


@pytest.mark.parametrize(
    ("names", "line", "cause"),
    [
        ("a", '{"document": 60}', "no document 60: the train split has 60"),
        ("a", '{"document": 3, "sha256": "00"}', "the list is of other data"),
        ("a", '{"document": -1}', "no entry"),
        ("a", '{"line": 3}', "no entry"),
        ("a", "12", "no entry"),
        ("a", '{"document": 3, "split": "extra"}', "split must be"),
        ("a", '{"document": 3, "dataset": "elsewhere"}', "must name one"),
        ("a b", '{"document": 3}', "must name one"),
    ],
)
def test_a_list_that_does_not_fit(names, line, cause, data, tmp_path):
    good = json.dumps({"document": 1, "dataset": str(data[0] / "a")})
    listed = write(tmp_path / "drop.jsonl", f"{good}\n{line}\n")
    with pytest.raises(tokenproof.Error, match=f"drop.jsonl, line 2: .*{cause}"):
        tokenproof.load(paths(data[0], names), 16, exclude=listed)


def test_lists_by_hand_for_another_split_and_for_data_that_has_moved(data, tmp_path):
    def masked(names, exclude):
        loader = tokenproof.load(paths(data[0], names), 16, 9999, epochs=1, exclude=exclude)
        return int((next(loader).y == -100).sum())

    ids = data[1][str(data[0] / "b")][2]
    assert masked("b", write(tmp_path / "a.txt", '\ufeff{"document": 2}\r\n\r\n')) == len(ids)
    assert masked("b", write(tmp_path / "empty.jsonl", "")) == masked("b", []) == 0
    assert masked("b", [{"document": 2, "split": "val"}]) == 0
    digest = hashlib.sha256(np.array(ids, "<u4")).hexdigest()
    assert masked("a b", [{"document": 2, "dataset": "gone", "sha256": digest}]) == len(ids)


def test_other_tools_files_have_numbers_and_text_but_no_source(data):
    report = tokenproof.trace(data[0] / "bare.bin", 0, 64, 2, tokenizer=data[0] / "model")
    assert codes(report) == ["source-unknown"]
    assert any("Doc " in entry["excerpt"] for entry in report.stats["documents"])


def block_order(size, seed, unit_tokens, lanes):
    return order.Order((order.Member(0, size),), (order.PERIOD,), seed, "block", unit_tokens, lanes)


@given(st.integers(1, 900), st.integers(1, 9), st.integers(0, 9), st.sampled_from([0, 5, 64]))
def test_the_block_shuffle_has_each_sample_once_and_few_blocks_in_a_window(
    size, block, seed, lanes
):
    stream = block_order(size, seed, blocks.BLOCK_TOKENS // block, lanes)
    found = stream.samples(0, np.arange(2 * size))
    assert ((found.firsts <= found.samples) & (found.samples < found.stops)).all()
    # The stretches that are fetched hold each sample once.
    assert (
        sum(b - a for a, b in set(zip(found.firsts[:size], found.stops[:size], strict=True)))
        == size
    )
    epochs, most = found.samples.reshape(2, size), lanes or blocks.WINDOW_BLOCKS
    for samples in epochs:
        assert sorted(samples) == list(range(size))
        for start in range(0, size, block * most):
            assert len(set(samples[start : start + block * most] // block)) <= most
    assert size < 20 or not np.array_equal(*epochs)


def test_the_block_shuffle_mixes_far_and_near():
    samples = block_order(10**6, 0, 1024, blocks.LANES).at(np.arange(256))[1]
    assert len(set(samples // 256)) > 28 and np.ptp(samples) > 800_000
    assert np.mean(np.abs(np.diff(samples)) < 256) < 0.1


@pytest.mark.parametrize(
    "entry",
    [{"document": 3.0}, {"document": "3", "split": " Train "}, {"document": 3, "split": ""}],
)
def test_a_list_as_a_spreadsheet_saves_it(entry, data, tmp_path):
    listed = write(tmp_path / "drop.jsonl", json.dumps(entry))
    report = tokenproof.convert(data[0] / "a", tmp_path / "out", exclude=listed)
    assert report.stats["excluded"] == 1


def test_a_mixtures_list_applies_to_one_of_its_datasets_after_a_move(data, tmp_path):
    listed = tmp_path / "drop.jsonl"
    tokenproof.trace(paths(data[0], "a b"), "0:9", 16, 4, list=listed)
    entries = map(json.loads, listed.read_text().splitlines())
    own = [entry for entry in entries if entry["dataset"].endswith("b")]
    moved = shutil.copytree(data[0] / "b", tmp_path / "moved")
    assert tokenproof.convert(moved, tmp_path / "out", exclude=listed).stats["excluded"] == len(own)
    tokenproof.prepare_tokens([{"text": "other " * 9}] * 99, tmp_path / "other")
    with pytest.raises(tokenproof.Error, match="of other data"):
        tokenproof.load(tmp_path / "other", 16, exclude=listed)


@pytest.mark.parametrize("name", ["train.sources", "train.bin.index"])
def test_a_side_file_that_is_off_by_one_names_no_wrong_line(name, tmp_path, out):
    tokenproof.prepare_tokens(write(tmp_path / "a.jsonl", jsonl(["some words"] * 50)), out)
    values = np.fromfile(out / name, "<i8")
    values[:-1] += 1
    values.tofile(out / name)
    for ask in (
        lambda: tokenproof.trace(out, 0, 8, 2),
        lambda: tokenproof.inspect(out, document=3),
    ):
        with pytest.raises(tokenproof.Error, match=f"{name}: .*SHA-256"):
            ask()
