"""Passes and epochs, as training loops meet them."""

import copy
import json
import os
import shutil
from contextlib import nullcontext
from itertools import islice

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

import tokenproof
from tests import tiny_tokenizers
from tests.helpers import write
from tests.loader.test_loader import LENGTH, counting, load, starts

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:'set_vital'")
SAMPLES = 23
# What release 0.2.0 saved after two batches of `numbered` and an eval.bin, and what it gave next.
OLD_STATE = {
    "format": "tokenproof-loader",
    "version": 1,
    "position": 6,
    "seed": 0,
    "shuffle": True,
    "seq_len": 4,
    "data": [{"tokens": 111, "fingerprint": "7db70d8e887e339c2e4f1b2bf7d15e92", "sha256": None}],
    "slots": [262144],
}
OLD_REST = json.loads("[69,81,97,65,13,33,1008,57,73,61,1000,45,37,1004,101,9,21,49,41,85,29]")


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return counting(tmp_path_factory.mktemp("passes"), SAMPLES)


@pytest.fixture(scope="module")
def epochs(path):
    stream = starts(load(path, epochs=6))
    return [stream[start : start + SAMPLES] for start in range(0, len(stream), SAMPLES)]


def batches_of(loader, workers=None, **options):
    if workers is None:
        return loader
    return DataLoader(loader.torch_dataset(), batch_size=None, num_workers=workers, **options)


@pytest.mark.parametrize(
    "how",
    [
        {},
        {"workers": 0},
        {"workers": 3},
        {"workers": 2, "persistent_workers": True},
        {"workers": 1, "persistent_workers": True, "multiprocessing_context": "spawn"},
    ],
    ids=str,
)
def test_a_resumed_pass_is_finished_and_each_later_loop_is_the_next_epoch(how, path, epochs):
    stopped, resumed = load(path, epochs=1), load(path, epochs=1)
    assert starts(stopped) + starts(islice(stopped, 2)) == epochs[0] + epochs[1][:6]
    resumed.load_state_dict(json.loads(json.dumps(stopped.state_dict())))
    batches = batches_of(resumed, **how)
    assert [starts(batches) for _ in range(3)] == [epochs[1][6:], epochs[2], epochs[3]]
    assert len(batches) == 8


def test_a_pass_of_two_epochs(path, epochs):
    loader = load(path, epochs=2)
    assert [starts(loader), starts(loader)] == [epochs[0] + epochs[1], epochs[2] + epochs[3]]


@given(st.integers(1, 9), st.integers(1, 5), st.sampled_from([None, 0]))
def test_loops_that_stop_at_the_length_are_whole_on_every_rank(path, epochs, size, world, workers):
    ranks = [load(path, size, epochs=1, rank=rank, world_size=world) for rank in range(world)]
    ranks = [batches_of(loader, workers) for loader in ranks]
    for epoch in epochs[:3]:
        taken = [starts(islice(batches, len(batches))) for batches in ranks]
        assert sorted(start for own in taken for start in own) == sorted(epoch)
        assert taken[0][:1] == epoch[:1]


@given(st.integers(1, 9), st.integers(1, 30), st.sampled_from([None, 0]))
def test_every_rank_has_every_step(path, epochs, size, world, workers):
    ranks = [load(path, size, epochs=1, rank=rank, world_size=world) for rank in range(world)]
    taken = [list(batches_of(loader, workers)) for loader in ranks]
    assert {len(batches) for batches in taken} == {len(ranks[0])} == {-(-SAMPLES // (size * world))}
    assert starts(batch for step in zip(*taken, strict=True) for batch in step) == epochs[0]
    rows = [(len(batch.x), len(starts([batch]))) for batches in taken for batch in batches]
    assert all(1 <= held <= size for held, _ in rows)
    # A row that trains nothing is the last resort.
    assert all(held == trained for held, trained in rows) or size == 1 or world > SAMPLES


@given(st.integers(2, 5), st.integers(2, 5), st.integers(1, 5))
def test_a_state_from_the_last_steps_goes_on_under_other_ranks(path, epochs, size, world, other):
    ranks = [load(path, size, epochs=1, rank=rank, world_size=world) for rank in range(world)]
    before = [start for _ in range(len(ranks[0]) - 1) for start in starts(map(next, ranks))]
    rest = []
    for rank in range(other):
        resumed = load(path, 2, epochs=1, rank=rank, world_size=other)
        resumed.load_state_dict(ranks[-1].state_dict())
        rest += starts(resumed)
    assert sorted(before + rest) == sorted(epochs[0])


def test_trace_knows_the_ranks_of_the_last_steps(out):
    tokenproof.prepare_tokens([{"text": "abc"}] * 26, out)
    order = {"seq_len": 4, "batch_size": 3, "world_size": 4, "epochs": 1}
    traced = tokenproof.trace(out, "1:3", **order).stats["documents"]
    expected = [
        (step, rank, entry["row"], entry["document"])
        for step in (1, 2)
        for rank in range(4)
        for entry in tokenproof.load(out, rank=rank, **order).sources(step)
    ]
    assert [(e["step"], e["rank"], e["row"], e["document"]) for e in traced] == expected


def test_a_state_at_the_end_of_a_pass_goes_on_as_its_loader_would_have(path, epochs):
    loader = load(path, epochs=1)
    in_the_loop = [loader.state_dict() for _ in loader][-1]
    for state, expected in ((in_the_loop, [[], epochs[1]]), (loader.state_dict(), epochs[1:3])):
        (resumed := load(path, epochs=1)).load_state_dict(state)
        assert [starts(resumed), starts(resumed)] == expected


@pytest.mark.parametrize("workers", [0, 2])
def test_set_epoch_chooses_the_pass_but_never_drops_a_restored_one(workers, path, epochs):
    stopped, resumed = load(path, epochs=1), load(path, epochs=1)
    next(stopped)
    resumed.load_state_dict(stopped.state_dict())
    batches, seen = batches_of(resumed, workers), []
    for epoch in (0, 4, 1):
        batches.dataset.set_epoch(epoch)
        seen.append(starts(batches))
    assert seen == [epochs[0][3:], epochs[4], epochs[1]]


def test_short_loops_over_an_endless_dataset_do_not_repeat(path, epochs):
    batches = batches_of(load(path), 2)
    assert [starts(islice(batches, 2)) for _ in range(3)] == [epoch[:6] for epoch in epochs[:3]]


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("taken", [3, None])
def test_stateful_dataloader_across_passes(workers, taken, path, epochs):
    saving, restored = (
        StatefulDataLoader(load(path, epochs=1).torch_dataset(), None, num_workers=workers)
        for _ in range(2)
    )
    used = starts(saving) + starts(islice(saving, taken))
    restored.load_state_dict(copy.deepcopy(saving.state_dict()))
    used += starts(restored) + starts(restored)
    assert used == [start for epoch in epochs[: 3 if taken else 4] for start in epoch]


def test_state_after_counts_in_the_latest_loop_and_state_dict_says_so(path, epochs):
    loader, resumed = load(path, epochs=1), load(path, epochs=1)
    batches = batches_of(loader, 2)
    assert loader.state_dict()["position"] == 0
    starts(batches), starts(islice(batches, 2))
    resumed.load_state_dict(state := batches.dataset.state_after(2))
    assert starts(resumed) == epochs[1][6:]
    with pytest.raises(tokenproof.Error, match="state_after"):
        loader.state_dict()
    with pytest.raises(tokenproof.Error, match="latest loop"):
        batches.dataset.state_after(10)
    for change in (lambda: loader.load_state_dict(state), lambda: loader.seek(1)):
        with pytest.raises(tokenproof.Error, match="Call load"):
            change()


def test_state_after_a_count_of_several_short_loops(path):
    batches = batches_of(load(path), 0)
    starts(islice(batches, 2)), starts(islice(batches, 2))
    assert batches.dataset.state_after(2)["position"] == SAMPLES + 6
    with pytest.raises(tokenproof.Error, match="latest loop"):
        batches.dataset.state_after(4)


@pytest.mark.parametrize("workers", [0, 2])
def test_state_after_counts_from_where_a_stateful_dataloader_was_restored(workers, path, epochs):
    saving, restored = (
        StatefulDataLoader(load(path, epochs=1).torch_dataset(), None, num_workers=workers)
        for _ in range(2)
    )
    used = starts(islice(saving, 3))
    restored.load_state_dict(copy.deepcopy(saving.state_dict()))
    used += starts(islice(restored, 2))
    (last := load(path, epochs=1)).load_state_dict(restored.dataset.state_after(2))
    assert used + starts(last) == epochs[0]


@pytest.mark.parametrize("workers", [0, 2])
def test_a_dataset_that_has_not_begun_follows_its_loader(workers, path, epochs):
    loader = load(path, epochs=1)
    batches = batches_of(loader, workers)
    loader.seek(2)
    assert starts(batches) == epochs[0][6:]


@pytest.mark.parametrize(
    "variables",
    [
        "WORLD_SIZE=4",
        "RANK=0 WORLD_SIZE=4",
        "SLURM_PROCID=1 SLURM_NTASKS=4",
        "PMI_RANK=0 PMI_SIZE=4",
    ],
)
@pytest.mark.parametrize("workers", [None, 0])
def test_a_forgotten_rank(variables, workers, path, monkeypatch):
    early = load(path, rank="env")  # The processes are not yet set up.
    for pair in variables.split():
        monkeypatch.setenv(*pair.split("="))
    for loader in (early, load(path)):
        with pytest.raises(tokenproof.Error, match="one of 4 processes"):
            next(iter(batches_of(loader, workers)))
    assert starts(islice(batches_of(load(path, rank=0), workers), 1))


@pytest.mark.parametrize(
    "sizes", [{"seq_len": 2**31}, {"batch_size": 10**12}, {"world_size": 10**30}]
)
def test_absurd_sizes_are_refused(sizes, path):
    with pytest.raises(tokenproof.Error):
        next(tokenproof.load(path, **{"seq_len": 4, "dtype": "uint32", "rank": 0} | sizes))


@given(st.lists(st.tuples(st.integers(1, 30), st.integers(1, 9)), min_size=2, max_size=4))
@pytest.mark.slow
def test_a_validation_pass_over_a_mixture_has_every_sample_once(tmp_path_factory, datasets):
    folder, mixture, expected = tmp_path_factory.mktemp("mixed"), {}, []
    for number, (size, weight) in enumerate(datasets):
        mixture[counting(folder, size, 1000 * number, f"{number}.bin")] = weight
        expected += range(1000 * number, 1000 * number + size * LENGTH, LENGTH)
    for options in ({"shuffle": False}, {"split": "val"}):
        loader = load(mixture, epochs=1, **options)
        first, second = starts(loader), starts(loader)
        assert sorted(first) == sorted(second) == expected
    # It begins as the endless mixture does, which is all that an older state could stand for.
    assert first[:1] == starts(islice(load(mixture, 1), 1))


def numbered(folder):
    for number in range(1, 13):
        np.arange(8 * number, 8 * number + 8, dtype="<u4").tofile(folder / f"part_{number}.bin")


def test_numbers_in_names_sort_as_numbers(tmp_path):
    numbered(tmp_path)
    assert starts(load(tmp_path, epochs=1, shuffle=False)) == list(range(8, 100, 4))


def test_a_state_that_counts_a_held_out_file_goes_on_only_with_a_list(tmp_path):
    numbered(tmp_path)
    counting(tmp_path, 3, 1000, "eval.bin")
    with pytest.raises(tokenproof.Error, match=r"eval\.bin"):
        load(tmp_path, epochs=1).load_state_dict(OLD_STATE)
    (loader := load(sorted(map(str, tmp_path.iterdir())), epochs=1)).load_state_dict(OLD_STATE)
    assert starts(loader) == OLD_REST


def test_a_state_from_when_names_sorted_as_text_goes_on_in_that_order(tmp_path):
    numbered(tmp_path)
    old = load(sorted(map(str, tmp_path.iterdir())), epochs=1)
    next(old)
    (loader := load(tmp_path, epochs=1)).load_state_dict(old.state_dict())
    assert starts(loader) == starts(old)


@pytest.mark.parametrize(
    ("name", "split", "is_refused"),
    [
        ("train.bin", "val", True),
        ("owt_val.bin", "train", True),
        ("test.bin", "val", True),
        ("train/0.bin", "val", True),
        ("shard_*.bin", "val", True),
        ("val.bin", None, False),
        ("val.bin", "val", False),
        ("ids.bin", "val", False),
        ("valid/shard_*.bin", "val", False),
        ("train_dev_docs.bin", "train", False),
    ],
)
def test_a_name_that_contradicts_the_split(name, split, is_refused, tmp_path):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    counting(tmp_path, 5, 0, name.replace("*", "1"))
    with pytest.raises(tokenproof.Error, match="asked for") if is_refused else nullcontext():
        assert len(starts(load(tmp_path / name, epochs=1, split=split))) == 5


@pytest.mark.parametrize(
    ("name", "is_trained_on", "is_doubted"),
    [
        ("eval.bin", False, False),
        ("web_held-out_00.bin", False, False),
        ("val_web.bin", False, False),
        ("dev_docs.bin", False, True),
        ("blood_test.bin", False, True),
        ("train_val.bin", False, True),
        ("books_validation.bin", False, False),
        ("testament.bin", True, False),
        ("test_corpus_train.bin", True, False),
        ("web_train_indexmap_9ns_4sl_1s_doc_idx.npy", False, False),
    ],
)
def test_what_a_name_says(name, is_trained_on, is_doubted, tmp_path):
    counting(tmp_path, 5, 0, "train_web.bin")
    counting(tmp_path, 5, 1000, name)
    with pytest.raises(tokenproof.Error, match=name) if is_doubted else nullcontext():
        assert (max(starts(load(tmp_path, epochs=1))) >= 1000) == is_trained_on
    if is_doubted:
        assert max(starts(load([tmp_path / "train_web.bin", tmp_path / name], epochs=1))) >= 1000


def test_a_glob_over_folders_that_name_the_splits(tmp_path):
    for first, split in ((0, "train"), (1000, "validation")):
        (folder := tmp_path / "test" / split).mkdir(parents=True)
        counting(folder, 2, first, "0.bin")
    pattern = tmp_path / "test" / "*" / "*.bin"
    assert sorted(starts(load(pattern, epochs=1))) == [0, 4]
    assert sorted(starts(load(pattern, epochs=1, split="val"))) == [1000, 1004]


def test_tokenizers_are_compared_by_what_they_do(tmp_path, bpe):
    indented = write(tmp_path / "indented.json", json.dumps(json.loads(bpe.read_text()), indent=1))
    other = tiny_tokenizers.bpe(tmp_path / "other", filler=1)
    for name, tokenizer in {"a1": bpe, "a2": indented, "b1": other}.items():
        tokenproof.prepare_tokens([{"text": "the end " * 9}], tmp_path / name, tokenizer)
    for same in ({tmp_path / "a1": 1, tmp_path / "a2": 1}, tmp_path / "a*" / "train.bin"):
        assert next(tokenproof.load(same, 4, 2)).x.shape == (2, 4)
    with pytest.raises(tokenproof.Error, match="different tokenizers"):
        tokenproof.load(tmp_path / "*1" / "train.bin", 4)


@pytest.mark.parametrize("lost", [1, 9000])
def test_a_file_that_is_cut_under_the_loader(lost, tmp_path):
    loader = load(path := counting(tmp_path, 1000))
    next(loader)
    os.truncate(path, path.stat().st_size - lost)
    with pytest.raises(tokenproof.Error, match="was cut after"):
        next(loader)


def test_a_file_that_is_touched_or_replaced_under_the_loader_reads_on(tmp_path, epochs):
    loader = load(path := counting(tmp_path, SAMPLES), epochs=1)
    first = starts([next(loader)])
    path.touch()
    shutil.move(counting(tmp_path, 2, 500, "new"), path)
    assert first + starts(loader) == epochs[0]


@pytest.mark.parametrize("absurd", [2**63 + 5, 2**40])
@pytest.mark.parametrize("entry", [0, 49, 50, 98])
def test_a_damaged_index_under_the_loader(entry, absurd, out):
    tokenproof.prepare_tokens([{"text": "a short document"}] * 100, out)
    index = np.fromfile(out / "train.bin.index", "<u8")
    index[entry] = absurd
    index.tofile(out / "train.bin.index")
    with pytest.raises(tokenproof.Error, match="index of documents is damaged"):
        list(tokenproof.load(out, 8, 4, epochs=1, boundaries=True))


def test_a_mixture_must_end_its_documents_alike(tmp_path):
    for name, eot in {"a": 0, "b": 0, "c": "none"}.items():
        tokenproof.prepare_tokens([{"text": "the end " * 9}], tmp_path / name, eot=eot)
    assert len(next(tokenproof.load({tmp_path / "a": 1, tmp_path / "b": 1}, 4, 2)).x) == 2
    for paths in ({tmp_path / "a": 1, tmp_path / "c": 1}, tmp_path / "*" / "train.bin"):
        with pytest.raises(tokenproof.Error, match="different delimiters"):
            tokenproof.load(paths, 4)
