import hashlib
import pickle

import numpy as np
import pytest
import torch

import tokenproof
from tests import tiny_tokenizers
from tests.helpers import jsonl, library_ids, prose, write
from tokenproof.compat import kronllm

STORIES, HELD = prose(24, 100), prose(25, 10)


def stories_in(path):
    *stories, rest = path.read_bytes().split(kronllm.SEP)
    assert rest == b""
    return [story.decode() for story in stories]


@pytest.fixture
def cfg(tmp_path, monkeypatch):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    write(tmp_path / "stories" / "train.jsonl", jsonl(STORIES))
    return {
        "data": {"dataset": str(tmp_path / "stories"), "data_dir": tmp_path / "data", "seq_len": 8}
    }


def test_the_synthetic_file_is_kron_llms(tmp_path):
    path = kronllm.make_synthetic_bin(tmp_path / "new" / "a.bin")
    digest = "91b58cdc034214751f0590c844867812674b604971bb4af4c7f406cfeb3ec749"
    assert hashlib.sha256(path.read_bytes()).hexdigest() == digest


@pytest.mark.parametrize(("tokens", "blocks"), [(5, 1), (8, 1), (9, 2), (13, 3)])
def test_blocks_never_wrap_round(tmp_path, tokens, blocks):
    dataset = kronllm.ByteDataset(write(tmp_path / "a.bin", bytes(range(tokens))), 4)
    expected = torch.arange(blocks * 4).view(blocks, 4)
    assert len(dataset) == blocks
    assert [x.tolist() for x, _ in dataset] == expected.tolist()
    xs, ys = map(torch.cat, zip(*dataset.iter_blocks(2), strict=True))
    assert torch.equal(xs, expected)
    assert torch.equal(ys, expected + 1)
    assert dataset.get_batch(2)[0].shape == (2, 4)


def test_get_batch_makes_kron_llms_draw(tmp_path):
    np.arange(50_000, dtype=np.uint16).tofile(tmp_path / "train.bpe.bin")
    dataset = kronllm.open_dataset({"data": {"tokenizer": "BPE", "seq_len": 9}}, data_dir=tmp_path)
    x, y = dataset.get_batch(6, generator=torch.Generator().manual_seed(5))
    drawn = torch.randint(0, 50_000 - 10, (6,), generator=torch.Generator().manual_seed(5))
    assert torch.equal(x, drawn[:, None] + torch.arange(9))
    assert torch.equal(y, x + 1)
    assert isinstance(dataset.data, np.memmap)
    assert len(pickle.dumps(dataset)) < 1000


def test_paths_and_errors(tmp_path):
    paths = kronllm.dataset_paths({"data": {"tokenizer": "byte_level", "val_bin": "v.bin"}})
    assert (str(paths["train"]), str(paths["val"])) == ("data/train.bin", "data/v.bin")
    assert (paths["dtype"], paths["tokenizer"]) == (np.uint8, "byte")
    with pytest.raises(ValueError, match="word"):
        kronllm.dataset_paths({"data": {"tokenizer": "word"}})
    with pytest.raises(FileNotFoundError):
        kronllm.ByteDataset(tmp_path / "none.bin", 4)
    with pytest.raises(ValueError, match="too small"):
        kronllm.ByteDataset(write(tmp_path / "a.bin", b"abcd"), 4)


def test_prepare_caches_only_the_very_same_job(cfg, tmp_path):
    write(tmp_path / "stories" / "validation.jsonl", jsonl(HELD))
    cfg["data"].update(max_stories=60, max_val_stories=4)
    train, val = tmp_path / "data" / "train.bin", tmp_path / "data" / "val.bin"
    write(train, "left by something else")
    result = kronllm.prepare_tinystories(cfg)
    assert (stories_in(train), stories_in(val)) == (STORIES[:60], HELD[:4])
    sizes = {"train_bytes": train.stat().st_size, "val_bytes": val.stat().st_size}
    same = {"dataset": cfg["data"]["dataset"], "eot": 255, **sizes}
    assert result == {**same, "cached": False, "train_stories": 60}
    assert kronllm.prepare_tinystories(cfg) == {**same, "cached": True}
    assert tokenproof.verify(tmp_path / "data").ok

    write(train, "damaged")
    assert not kronllm.prepare_tinystories(cfg)["cached"]
    assert stories_in(train) == STORIES[:60]
    for change in ({"max_stories": 0}, {"eot_id": 0}, {"force": True}):
        cfg["data"].update(change)
        assert kronllm.prepare_tinystories(cfg)["train_stories"] == 100
    assert train.read_bytes() == "\0".join([*STORIES, ""]).encode()


@pytest.mark.parametrize("share", [0, 0.001, 0.2])
def test_without_a_validation_split_whole_stories_move(cfg, tmp_path, share):
    cfg["data"]["val_split"] = share
    result = kronllm.prepare_tinystories(cfg)
    train, val = (stories_in(tmp_path / "data" / f"{split}.bin") for split in ("train", "val"))
    assert train + val == STORIES
    assert bool(val) == bool(share)
    assert result["val_bytes"] / (result["val_bytes"] + result["train_bytes"]) == pytest.approx(
        share, abs=0.02
    )


@pytest.mark.parametrize("special", [(), ("</s>",)])
def test_the_bpe_files_beside_the_byte_files(cfg, tmp_path, special):
    tokenizer = tiny_tokenizers.bpe(tmp_path / "data", special=special)
    kronllm.prepare_tinystories(cfg)
    bpe = {"data": {**cfg["data"], "tokenizer": "bpe"}}
    assert kronllm.prepare_tinystories(bpe)["eot"] == 269
    stored = [
        token for split in ("train", "val") for token in kronllm.open_dataset(bpe, split).data
    ]
    assert stored == [token for ids in library_ids(tokenizer, STORIES) for token in (*ids, 269)]
    assert kronllm.prepare_tinystories(cfg)["cached"]
    assert kronllm.prepare_tinystories(bpe)["cached"]


def test_a_vocabulary_too_large_for_uint16_is_refused(cfg, tmp_path):
    cfg["data"].update(tokenizer="bpe", tokenizer_path=tiny_tokenizers.bpe(tmp_path, filler=70_000))
    with pytest.raises(tokenproof.Error, match="uint16"):
        kronllm.prepare_tinystories(cfg)
