"""transformers' own Trainer, and ranks from the environment."""

import json
import os
from itertools import islice

import pytest
import torch
import transformers

import tokenproof
from tests.helpers import prose
from tests.loader.test_loader import counting, load, starts
from tests.loader.torchrun import under_torchrun
from tests.loader.trainer_run import SEQ_LEN, STEPS, tiny_llama, train
from tests.prepare.chat.conversations import many, model_folder


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    model = model_folder(folder / "model")
    tokenproof.prepare_tokens([{"text": text} for text in prose(1, 60)], folder / "text", model)
    tokenproof.prepare_chat(many(40), folder / "chat", model, pack=True, max_length=SEQ_LEN)
    return folder


def plain_losses(loader):
    model, losses = tiny_llama(), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for batch in islice(loader.torch_dataset(), STEPS):
        logits = model(batch.x, position_ids=batch.position_ids, use_cache=False).logits
        loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), batch.y.flatten())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("text", {}),
        ("text", {"boundaries": True, "exclude": [{"document": n} for n in range(0, 60, 3)]}),
        ("chat", {}),
    ],
)
def test_the_loss_is_a_plain_loops_and_a_resume_sees_the_same_rows(name, options, data, tmp_path):
    loader = tokenproof.load(data / name, SEQ_LEN, 2, **options)
    seen, losses = train(loader.trainer_dataset(), tmp_path)
    assert losses == pytest.approx(plain_losses(loader), rel=1e-4)
    dataset = tokenproof.load(data / name, SEQ_LEN, 2, **options).trainer_dataset()
    resumed, _ = train(dataset, tmp_path, str(tmp_path / "checkpoint-2"))
    assert resumed == seen[2:]


def test_rows_in_any_order(data):
    loader = tokenproof.load(data / "text", 20, 1, epochs=2, boundaries=True)
    dataset, batches = loader.trainer_dataset(), list(loader)
    assert len(dataset) == len(batches)
    for index in (7, 0, 1, 2, 3, 4, -1, len(batches) // 2):
        row, batch = dataset[index], batches[index]
        assert row["input_ids"][:-1].tolist() == batch.x[0].tolist()
        assert row["labels"][1:].tolist() == batch.y[0].tolist()
        assert row["position_ids"][:-1].tolist() == batch.position_ids[0].tolist()
    assert dataset.sources(7) == [entry | {"row": 7} for entry in loader.sources(7)]
    with pytest.raises(IndexError):
        dataset[len(batches)]


def test_the_rows_of_an_endless_mixture_cover_its_largest_dataset(tmp_path):
    large, small = counting(tmp_path, 90, 0, "a.bin"), counting(tmp_path, 7, 1000, "b.bin")
    firsts = [int(row["input_ids"][0]) for row in load({large: 3, small: 1}).trainer_dataset()]
    assert sorted(first for first in firsts if first < 1000) == list(range(0, 360, 4))
    assert sum(first >= 1000 for first in firsts) == pytest.approx(30, abs=1)


def test_the_rows_begin_at_a_loaded_state_and_not_after_a_peek(tmp_path):
    stopped, resumed = (load(counting(tmp_path, 20), epochs=1) for _ in "ab")
    next(stopped)
    assert len(stopped.trainer_dataset()) == 20
    rows = resumed.trainer_dataset()
    resumed.load_state_dict(stopped.state_dict())
    assert [int(row["input_ids"][0]) for row in rows] == starts(stopped)
    with pytest.raises(tokenproof.Error, match="resume_from_checkpoint"):
        resumed.state_dict()


def test_a_collator_that_would_join_packed_documents_is_refused(data):
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_file=str(data / "model" / "tokenizer.json"), pad_token="<|endoftext|>"
    )
    padding = transformers.DataCollatorWithPadding(tokenizer)
    assert "labels" in padding([tokenproof.load(data / "text", 20).trainer_dataset()[0]])
    packed = [tokenproof.load(data / "chat", SEQ_LEN).trainer_dataset()[0]]
    with pytest.raises(tokenproof.Error, match="default_data_collator"):
        padding(packed)
    positions = transformers.default_data_collator(packed)["position_ids"]
    assert (type(positions), positions.tolist()) == (
        torch.Tensor,
        [packed[0]["position_ids"].tolist()],
    )


def test_two_processes_end_together_and_resume_without_a_gap(tmp_path):
    under_torchrun("tests.loader.distributed_run", counting(tmp_path, 25), tmp_path)
    results = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in (0, 1)]
    assert len(results[0]) == 9
    for loop in results[0]:
        assert sorted(results[0][loop] + results[1][loop]) == list(range(0, 100, 4)), loop


@pytest.mark.slow
def test_trainer_on_two_processes(data, tmp_path):
    under_torchrun("tests.loader.trainer_run", data / "text", tmp_path)
    for rank in (0, 1):
        result = json.loads((tmp_path / f"{rank}.json").read_text())
        loader = tokenproof.load(data / "text", SEQ_LEN, 2, rank=rank, world_size=2)
        expected = [batch.x.tolist() for batch in islice(loader, STEPS)]
        assert result["own"] == [[row[:-1] for row in rows] for rows in result["seen"]] == expected
    whole = plain_losses(tokenproof.load(data / "text", SEQ_LEN, 4))
    assert result["losses"] == pytest.approx(whole, rel=1e-4)


SLURM = "SLURM_JOB_ID=7 SLURM_NTASKS=4"


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ("", (0, 1)),
        ("RANK=2 WORLD_SIZE=3 LOCAL_RANK=0", (2, 3)),
        ("SLURM_PROCID=3 SLURM_NTASKS=4", (3, 4)),
        (f"{SLURM} SLURM_PROCID=0", (0, 1)),
        (f"{SLURM} SLURM_PROCID=0 SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=2", (0, 2)),
        (f"{SLURM} SLURM_PROCID=1 SLURM_STEP_ID=0 RANK=5 WORLD_SIZE=8", (5, 8)),
        ("OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=2 SLURM_PROCID=0 SLURM_NTASKS=8", (1, 2)),
        ("MV2_COMM_WORLD_RANK=2 MV2_COMM_WORLD_SIZE=3", (2, 3)),
        ("PMI_RANK=1 PMI_SIZE=2 WORLD_SIZE=2", (1, 2)),
        ("SLURM_PROCID=1 SLURM_NTASKS=2 WORLD_SIZE=16", None),
        ("RANK=3 WORLD_SIZE=3", None),
        ("WORLD_SIZE=3", None),
    ],
)
def test_ranks_from_the_environment(variables, expected, data, monkeypatch):
    monkeypatch.setattr(os, "environ", dict(pair.split("=") for pair in variables.split()))
    if expected is None:
        with pytest.raises(tokenproof.Error, match="no rank and world size"):
            tokenproof.load(data / "text", rank="env")
        return
    ours = tokenproof.load(data / "text", 8, 2, rank="env")
    theirs = tokenproof.load(data / "text", 8, 2, rank=expected[0], world_size=expected[1])
    assert [next(ours).x.tolist() for _ in "ab"] == [next(theirs).x.tolist() for _ in "ab"]
