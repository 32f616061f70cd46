import json
import pickle
import shutil
import subprocess
import sys
from collections import Counter
from itertools import accumulate, islice, pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tokenproof
from tests.dataset.layouts.foreign import WRITERS, documents, flat
from tests.helpers import prose, write
from tokenproof.loader.permutation import permuted

LENGTH = 4


def counting(folder, samples, first=0, name="train.bin"):
    """Token i is first + i, so a row shows where it came from. Two spare tokens follow."""
    np.arange(first, first + samples * LENGTH + 3, dtype="<u4").tofile(path := folder / name)
    return path


def load(path, batch_size=3, **options):
    return tokenproof.load(path, LENGTH, batch_size, **{"dtype": "uint32", **options})


def starts(batches):
    """The first id of each row that trains something."""
    rows = (row for batch in batches for row in zip(batch.x, batch.y, strict=True))
    return [int(x[0]) for x, y in rows if (y != -100).any()]


def taken_by_all_ranks(loaders, steps):
    return [
        start
        for _ in range(steps)
        for loader in loaders
        for start in starts(filter(None, [next(loader, None)]))
    ]


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixture")
    return {counting(folder, 23, 0, "a.bin"): 3, counting(folder, 5, 1000, "b.bin"): 1}


@pytest.fixture(scope="module")
def single(mixture):
    return next(iter(mixture))


def test_samples_in_order_with_a_short_last_batch(tmp_path):
    loader = load(counting(tmp_path, 3), 2, shuffle=False, epochs=1)
    assert [(x.tolist(), y.tolist()) for x, y in loader] == [
        ([[0, 1, 2, 3], [4, 5, 6, 7]], [[1, 2, 3, 4], [5, 6, 7, 8]]),
        ([[8, 9, 10, 11]], [[9, 10, 11, 12]]),
    ]
    assert len(loader) == len(list(loader)) == 2


def test_x_and_y_are_separate_contiguous_int64(single):
    x, y = next(load(single))
    assert (x.dtype, y.dtype, x.flags.c_contiguous, y.flags.c_contiguous) == (
        "int64",
        "int64",
        True,
        True,
    )
    assert not np.shares_memory(x, y)


def test_each_epoch_is_a_new_permutation(single):
    stream = starts(load(single, epochs=3))
    epochs = [stream[:23], stream[23:46], stream[46:]]
    assert [sorted(epoch) for epoch in epochs] == [list(range(0, 23 * LENGTH, LENGTH))] * 3
    assert len({tuple(epoch) for epoch in [*epochs, starts(load(single, epochs=1, seed=1))]}) == 4
    assert starts(islice(load(single), 23)) == stream


@given(st.integers(1, 3000), st.integers(0, 2**40), st.text())
def test_the_permutation_is_one(size, epoch, key):
    assert sorted(permuted(np.arange(size), size, np.full(size, epoch), key)) == list(range(size))


@pytest.mark.parametrize("size", [5, 100])
def test_the_shuffle_favours_no_pair_of_neighbours(size):
    epochs = np.arange(200_000)
    first, second = (permuted(np.full(len(epochs), n), size, epochs, "0") for n in (0, 1))
    counts = np.bincount(first * size + second, minlength=size * size)[
        ~np.eye(size, dtype=bool).ravel()
    ]
    chi_square = ((counts - counts.mean()) ** 2 / counts.mean()).sum()
    assert abs(chi_square - len(counts)) < 4 * np.sqrt(2 * len(counts))


@given(st.booleans(), st.integers(1, 9), st.integers(1, 5), st.booleans())
def test_ranks_share_one_stream_and_drop_nothing(
    single, mixture, mixed, batch_size, world, shuffle
):
    data, options = mixture if mixed else single, {"epochs": 2, "shuffle": shuffle}
    ranks = [load(data, batch_size, rank=r, world_size=world, **options) for r in range(world)]
    steps = len(ranks[0])
    assert taken_by_all_ranks(ranks, steps) == starts(load(data, 1, **options))
    assert len({json.dumps(rank.state_dict()) for rank in ranks}) == 1


@pytest.mark.parametrize("mixed", [False, True])
@pytest.mark.parametrize(("batch_size", "world"), [(3, 2), (5, 1), (1, 4)])
def test_restoring_at_every_step_under_any_geometry(single, mixture, mixed, batch_size, world):
    data = mixture if mixed else single
    whole = starts(load(data, epochs=3, seed=7))
    saving = [load(data, 3, rank=rank, world_size=2, epochs=3, seed=7) for rank in range(2)]
    for step in range(len(saving[0]) + 1):
        state = json.loads(json.dumps(saving[step % 2].state_dict()))
        ranks = [
            load(data, batch_size, rank=r, world_size=world, epochs=3, seed=7) for r in range(world)
        ]
        for rank in ranks:
            rank.load_state_dict(state)
        rest = [[starts([batch]) for batch in rank] for rank in ranks]
        in_turns = [rows for n in range(len(rest[0])) for rank in rest for rows in rank[n : n + 1]]
        assert flat(in_turns) == whole[step * 6 :]
        taken_by_all_ranks(saving, 1)


def test_a_state_far_ahead_in_a_huge_file_resumes_at_once(tmp_path):
    with (path := tmp_path / "sparse.bin").open("wb") as file:
        file.truncate(10**11)
    loader = load(path)
    loader.load_state_dict({**loader.state_dict(), "position": 10**15})
    assert next(loader).x.shape == (3, LENGTH)
    assert loader.state_dict()["position"] == 10**15 + 3


def test_a_mixture_keeps_its_weights_and_each_dataset_its_epochs(mixture):
    stream = starts(islice(load(mixture, 4), 200))
    assert {sum(start >= 1000 for start in stream[n : n + 8]) for n in range(700)} == {2}
    for first, size in ((0, 23), (1000, 5)):
        own = [start for start in stream if first <= start < first + 1000]
        for epoch in range(5):
            assert len(set(own[epoch * size : (epoch + 1) * size])) == size
    seen = Counter(starts(load(mixture, epochs=2)))
    assert max(seen.values()) == 2
    assert [seen[1000 + n * LENGTH] for n in range(5)] == [2] * 5


def test_a_mixture_repeats_nothing_across_its_period(tmp_path):
    data = {
        counting(tmp_path, 400_000, 0, "a.bin"): 0.7,
        counting(tmp_path, 200_000, 2**22, "b.bin"): 0.3,
    }
    stream = np.concatenate([batch.x[:, 0] for batch in load(data, 50_000, epochs=1)])
    assert len(np.unique(stream)) == len(stream)
    assert (stream < 2**22).sum() == 400_000
    assert (stream < 2**22).mean() == pytest.approx(0.7, abs=1e-4)


def assert_boundaries(loader, docs):
    firsts, ids = set(accumulate(map(len, docs), initial=0)), flat(docs)
    row = 0
    for batch in loader:
        edges = []
        for offset, (x, positions) in enumerate(zip(batch.x, batch.position_ids, strict=True)):
            assert x.tolist() == ids[row * 50 : row * 50 + 50]
            cuts = [0, *(n for n in range(1, 50) if row * 50 + n in firsts), 50]
            assert positions.tolist() == flat(range(b - a) for a, b in pairwise(cuts))
            edges += [offset * 50 + cut for cut in cuts[:-1]]
            row += 1
        assert batch.cu_seqlens.tolist() == [*edges, batch.x.size]
        assert (batch.cu_seqlens.dtype, batch.max_seqlen) == ("int32", batch.position_ids.max() + 1)
    assert row == (len(ids) - 1) // 50


@pytest.mark.parametrize("layout", WRITERS)
@pytest.mark.parametrize("ours", [True, False])
def test_every_layout_with_document_boundaries(tmp_path, layout, ours):
    if ours:
        texts = [*prose(22, 40, words=20), "", "", "x" * 130]
        docs, path = [[*text.encode(), 255] for text in texts], tmp_path
        tokenproof.prepare_tokens([{"text": text} for text in texts], path, layout=layout)
    else:
        path = WRITERS[layout](tmp_path, docs := documents(4, 60))
    docs = [[document[-1], *document[:-1]] for document in docs] if layout == "llmc" else docs
    options = {"shuffle": False, "epochs": 1, "boundaries": True}
    assert_boundaries(tokenproof.load(path, 50, 7, **options), docs)
    mixed = next(tokenproof.load([(path, 1), (path, 1)], 50, 4, **options))
    assert (
        mixed.position_ids[::2] == next(tokenproof.load(path, 50, 2, **options)).position_ids
    ).all()


def test_boundaries_come_from_the_index_and_not_from_the_delimiter(out):
    tokenproof.prepare_tokens([{"text": "a b c"}, {"text": "d"}], out, eot=" ")
    assert next(tokenproof.load(out, 7, 1, boundaries=True)).position_ids.tolist() == [
        [0, 1, 2, 3, 4, 5, 0]
    ]


def test_pickling_copies_no_data_and_keeps_the_place(tmp_path):
    loader = load({counting(tmp_path, 100_000): 1, counting(tmp_path, 9, name="b.bin"): 1})
    next(loader)
    assert len(pickled := pickle.dumps(loader)) < 5000
    assert starts(islice(pickle.loads(pickled), 5)) == starts(islice(loader, 5))


def test_a_state_follows_the_data_when_it_moves(tmp_path, out):
    tokenproof.prepare_tokens([{"text": text} for text in prose(23, 20)], out, val=0.5)
    loader = tokenproof.load(out, 16, 2, seed=3, split="val")
    next(loader)
    moved = tokenproof.load(shutil.copytree(out, tmp_path / "moved") / "val.bin", 16, 2)
    moved.load_state_dict(loader.state_dict())
    assert (next(moved).x == next(loader).x).all()


def test_a_state_from_anything_else_is_refused(tmp_path, single, mixture):
    loader = load(single)
    changed = write(tmp_path / "one-token.bin", single.read_bytes().replace(b"\x21\0", b"\x22\0"))
    for state, cause in [
        (load(changed).state_dict(), "other data"),
        (load(mixture).state_dict(), "other data"),
        (tokenproof.load(single, 5, dtype="uint32").state_dict(), "seq_len 5"),
        ({**loader.state_dict(), "version": 5}, "version 5"),
        ({**loader.state_dict(), "position": -1}, "damaged"),
        ({}, "not a tokenproof"),
    ]:
        with pytest.raises(tokenproof.Error, match=cause):
            loader.load_state_dict(state)
    with pytest.raises(tokenproof.Error, match="other weights"):
        load(mixture).load_state_dict(load(dict.fromkeys(mixture, 1)).state_dict())


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"seq_len": 95}, "one sample needs 96"),
        ({"rank": 2, "world_size": 2}, "outside a world"),
        ({"rank": -1}, "rank must be"),
        ({"batch_size": 0}, "batch_size must be"),
        ({"epochs": 0}, "epochs must be"),
        ({"dtype": "float32"}, "integer type"),
        ({"boundaries": True}, "`eot`"),
    ],
)
def test_bad_arguments(single, options, cause):
    with pytest.raises(tokenproof.Error, match=cause):
        tokenproof.load(single, **{"seq_len": 4, "dtype": "uint32", **options})


def test_bad_datasets(tmp_path, out, single, bpe):
    tokenproof.prepare_tokens([{"text": "some text"}], out)
    tokenproof.prepare_tokens([{"text": "some text"}], tmp_path / "bpe", bpe)
    for path, options, cause in [
        (out, {"split": "val"}, "no split 'val'"),
        (tmp_path / "nothing", {}, "No such file"),
        ({out: 1, tmp_path / "bpe": 1}, {}, "different tokenizers"),
        ({out: 1, single: 0}, {}, "must be positive"),
        ([out, out], {}, "named twice"),
        ([out, 1], {}, "weights"),
        ([], {}, "weights"),
        (out, {"shuffle": "blocks"}, "shuffle must be"),
    ]:
        with pytest.raises(tokenproof.Error, match=cause):
            tokenproof.load(path, 4, **options)


def test_the_loader_needs_no_torch_and_the_adapter_says_how_to_get_it(single):
    code = f"""
import sys, tokenproof
sys.modules["torch"] = None
loader = tokenproof.load({str(single)!r}, 4, 2, dtype="uint32")
print(next(loader).x.shape)
try:
    loader.torch_dataset()
except tokenproof.Error as error:
    print(error)
"""
    printed = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert printed.startswith("(2, 4)")
    assert 'pip install ".[torch]"' in printed
