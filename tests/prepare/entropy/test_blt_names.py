import json
from itertools import islice

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tokenproof
from tests.prepare.entropy.recorded_files import (
    FP32,
    HUB,
    RECORDED,
    SAMPLE,
    SHARD,
    TEXTS,
    entropies_in,
)
from tokenproof.compat import blt
from tokenproof.prepare.entropy.patching import PatchRule

PATCHES, ITERATOR = (
    json.loads((RECORDED / f"{name}.json").read_text()) for name in ("patches", "iterator")
)
STORED = {"shard": entropies_in(SHARD), "fp32": FP32, None: None}
NUMBERS = {name: number for number, name in enumerate(TEXTS)}


def state(**fields):
    unset = dict.fromkeys(["file_path", "preprocess_dir", "entropy_model_name", "s3_profile"])
    defaults = {
        "dataset_files": [str(SHARD)],
        "row_num": 0,
        "num_workers": 1,
        "worker_id": 0,
        "file_format": "arrow",
    }
    return blt.ArrowFileIteratorState(**unset | defaults | fields)


def rows(iterator):
    return [NUMBERS[example.sample_id] for example in iterator]


@pytest.mark.parametrize("kind", ["plain", "bpe_delim"])
def test_recorded_tokens(kind):
    options = {"bpe_delim": kind != "plain", "bpe_tokenizer_path": RECORDED / "bpe.model"}
    tokenizer = blt.TokenizerArgs(name="blt", init_kwargs=options).build()
    assert {name: tokenizer.encode(text) for name, text in TEXTS.items()} == PATCHES["tokens"][kind]
    assert tokenizer.decode(PATCHES["tokens"][kind]["cjk"]) == TEXTS["cjk"]


@pytest.mark.parametrize(
    "case", [c for c in PATCHES["cases"] if c["name"] != "static_default"], ids=lambda c: c["name"]
)
def test_every_recorded_patch_length(case):
    patcher, tokens, stored = (
        blt.PatcherArgs(**case["args"]).build(),
        PATCHES["tokens"][case["tokens"]],
        STORED[case["entropies"]],
    )

    def patch(names, length=None):
        scores = stored and torch.tensor(np.array([stored[name][:length] for name in names]))
        ids = torch.tensor([tokens[name][:length] for name in names])
        return patcher.patch(ids, case["include_next_token"], entropies=scores)[0].tolist()

    for name, lengths in case["lengths"].items():
        [ours] = patch([name])
        assert sum(ours) == len(tokens[name]) + case["include_next_token"]
        if isinstance(lengths, list) and name not in case.get("near_ties", ()):
            assert ours == [length for length in lengths if length], name
    batch = patch(case["batch"]["ids"], 40)
    assert [[n for n in row if n] for row in batch] == [
        patch([name], 40)[0] for name in case["batch"]["ids"]
    ]
    if isinstance(case["batch"]["lengths"], list):
        assert [[n for n in row if n] for row in batch] == [
            [n for n in row if n] for row in case["batch"]["lengths"]
        ]


@given(
    st.floats(-1, 6, width=32),
    st.booleans(),
    st.sampled_from([{}, {"monotonicity": True}, {"threshold_add": 0.0, "max_patch_length": 3}]),
)
def test_many_rows_of_float16_patch_as_each_does_alone_in_float32(threshold, include_next, options):
    rule, each = PatchRule(threshold=threshold, **options), list(STORED["shard"].values())
    offsets = np.cumsum([0, *map(len, each)])
    lengths, firsts = rule.lengths(
        None, np.concatenate(each).astype(np.float16), offsets, include_next
    )
    alone = [
        rule.lengths(None, row, np.array([0, len(row)]), include_next)[0].tolist() for row in each
    ]
    assert [part.tolist() for part in np.split(lengths, firsts[1:-1])] == alone


def test_workers_split_rows_as_recorded():
    for case in ITERATOR["workers"]:
        files = [str(SHARD)] * case["shard_listed_times"]
        iterator = state(
            num_workers=case["num_workers"], worker_id=case["worker_id"], dataset_files=files
        ).build()
        seen = [
            (NUMBERS[example.sample_id], iterator.get_state().row_num)
            for example in iterator.create_iter()
        ]
        assert seen == list(zip(case["rows"], case["row_num_after_each"], strict=True))
        assert iterator.get_state().row_num == case["row_num_at_end"]
        assert rows(iterator.create_iter()) == case["rows"]


@pytest.mark.parametrize(
    "source", [{}, {"dataset_files": None, "file_path": str(SAMPLE), "file_format": "json"}]
)
def test_resuming_at_every_row(source):
    for case in ITERATOR["resume"]:
        fields = {
            name: case[name] for name in ("num_workers", "worker_id", "arrow_batch_size", "row_num")
        }
        assert rows(state(**fields, **source).build().create_iter()) == case["correct_rows"]
    for taken in range(11):
        iterator = state(num_workers=3, worker_id=1, **source).build()
        first = rows(islice(iterator.create_iter(), taken))
        assert first + rows(iterator.get_state().build().create_iter()) == list(range(1, 30, 3))
    assert rows(state(row_num=58, **source).build().create_iter()) == [28, 29]


def test_the_originals_test_on_our_shards_with_a_limit_that_can_fail(out):
    tokenproof.prepare_entropy(SAMPLE, out, HUB, device="cpu")
    source = state(
        dataset_files=None,
        file_path=f"any/{SAMPLE.name}",
        preprocess_dir=str(out),
        entropy_model_name="transformer_100m",
    )
    tokenizer_args = blt.TokenizerArgs(
        name="blt", init_kwargs={"bpe_tokenizer_path": blt.BLT_DATA / "absent"}
    )
    patcher_args = blt.PatcherArgs(patching_mode=blt.PatchingModeEnum.entropy)
    examples = blt.PreprocessIterator(
        source.build(), tokenizer_args=tokenizer_args, patcher_args=patcher_args, add_patches=False
    )
    model = blt.load_entropy_model(HUB, HUB / "model.safetensors")
    for example in islice(examples.create_iter(), 10):
        scores = blt.entropy(model(torch.tensor([example.tokens])))
        assert torch.allclose(scores, torch.tensor([example.entropies]), rtol=0, atol=0.002)
    next(out.rglob("*.complete")).unlink()
    for broken, cause in (
        (source, "complete"),
        (source.model_copy(update={"entropy_model_name": "x"}), "no entropy shards"),
    ):
        with pytest.raises(tokenproof.Error, match=cause):
            broken.build()


def test_the_first_example_and_its_state(monkeypatch):
    monkeypatch.chdir(RECORDED)
    source = state(dataset_files=[str(SHARD.relative_to(RECORDED))], arrow_batch_size=7).build()
    examples = blt.PreprocessIterator(
        source, tokenizer_args=blt.TokenizerArgs(name="blt"), patcher_args=blt.PatcherArgs()
    )
    assert next(examples.create_iter()).model_dump() == ITERATOR["first_example"]
    assert examples.get_state().model_dump(mode="json") == ITERATOR["state_after_first_example"]
    assert next(examples.get_state().build().create_iter()).sample_id == "empty"


def test_realtime_patching_keeps_rows_apart():
    patcher = blt.PatcherArgs(realtime_patching=True, entropy_model_checkpoint_dir=str(HUB)).build()
    _, scores = patcher.patch(torch.tensor([PATCHES["tokens"]["plain"]["code"][:30]] * 2))
    np.testing.assert_allclose(scores, [FP32["code"][:30]] * 2, atol=1e-4)


def test_bad_arguments():
    with pytest.raises(ValueError, match="treshold"):
        blt.PatcherArgs(treshold=2)
    with pytest.raises(tokenproof.Error, match="whole for static"):
        blt.PatcherArgs(patching_mode="static").build()
    for scores, cause in ((torch.ones(1, 4), "shape"), (torch.full((1, 5), torch.nan), "nan")):
        with pytest.raises(tokenproof.Error, match=cause):
            blt.PatcherArgs().build().patch(torch.ones(1, 5, dtype=torch.long), entropies=scores)
