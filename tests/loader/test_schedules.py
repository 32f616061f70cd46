"""Where a run is, how large its steps are, and how well a short phase is shuffled."""

import json
import pickle
import tracemalloc
from itertools import islice

import numpy as np
import pytest
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint._nested_dict import flatten_state_dict
from torch.utils.data import DataLoader

import tokenproof
from tests.helpers import ROOT, write
from tests.loader.torchrun import under_torchrun

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
FIRST = {"tokens": 200, "seq_len": 4, "data": {"a.bin": 1}}
SECOND = {"tokens": 400, "seq_len": 8, "data": {"a.bin": 1, "b.bin": 3}}
PLAN = {"phase": [FIRST, SECOND]}


@pytest.fixture(autouse=True)
def data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for number, name in enumerate("ab"):
        (np.arange(2001, dtype="<u4") + 10_000 * number).tofile(f"{name}.bin")


def load(path=PLAN, **options):
    return tokenproof.load(path, dtype="uint32", **options)


def rows(batches):
    return [row for batch in batches for row in batch.x.tolist()]


def test_step_tokens_and_phase():
    loader, tokens, places = load(batch_size=3, rank=0, world_size=2), 0, []
    assert (loader.step, loader.tokens, loader.phase) == (0, 0, 0)
    for step, batch in enumerate(loader, 1):
        tokens += 2 * batch.x.size
        assert (loader.step, loader.tokens) == (step, tokens)
        places.append(loader.phase)
    assert places == [0] * 7 + [1] * 9
    loader.seek(9)
    resumed = load(batch_size=6)
    resumed.load_state_dict(loader.state_dict())
    assert (resumed.step, resumed.tokens, resumed.phase) == (9, 8 * 24 + 48, 1)


@pytest.mark.parametrize("epochs", [None, 1])
def test_they_count_on_through_epochs(epochs):
    loader, step, tokens = load("a.bin", seq_len=100, batch_size=3, epochs=epochs), 0, 0
    for _ in range(3):
        for batch in islice(loader, 10):
            step, tokens = step + 1, tokens + batch.x.size
            assert (loader.step, loader.tokens, loader.phase) == (step, tokens, 0)


def test_tokens_per_step_gives_the_same_steps_on_any_ranks():
    def steps(ranks):
        loaders = [load(plan, rank=rank, world_size=ranks) for rank in range(ranks)]
        return [rows(step) for step in zip(*loaders, strict=True)]

    plan = {"phase": [phase | {"tokens_per_step": 32} for phase in PLAN["phase"]]}
    assert steps(1) == steps(2) == steps(4)
    assert {np.size(step) for step in steps(2)} == {32}
    with pytest.raises(tokenproof.Error, match="Phase 2, tokens_per_step: its 4 rows"):
        steps(8)
    for mistake in ({"tokens_per_step": 30}, {"tokens_per_step": 32, "batch_size": 8}):
        with pytest.raises(tokenproof.Error, match="Phase 1, tokens_per_step"):
            load({"phase": [FIRST | mistake]})


@pytest.mark.parametrize("seq_len", [4, 1024])
def test_a_seq_len_beside_a_plan_is_refused(seq_len):
    with pytest.raises(tokenproof.Error, match="seq_len"):
        load(seq_len=seq_len)


@pytest.mark.parametrize("key", ["tokens", "data"])
def test_an_absurd_number(key):
    with pytest.raises(tokenproof.Error, match="a huge number"):
        load({"phase": [FIRST | {key: 16**5000 if key == "tokens" else {"a.bin": 10**400}}]})


@pytest.mark.parametrize("shuffle", [True, "block"])
def test_a_long_phase_leaves_a_short_one_shuffled(shuffle):
    def stretches_in_a_batch(*phases):
        batches = islice(load({"phase": list(phases)}, batch_size=16, shuffle=shuffle), 30)
        return np.mean([len(set(batch.x[:, 0] // 256)) for batch in batches])

    np.arange(200_000, dtype="<u4").tofile("c.bin")
    short = {"tokens": 1e5, "seq_len": 8, "data": "c.bin"}
    assert stretches_in_a_batch(short, short | {"seq_len": 256}) >= 0.98 * stretches_in_a_batch(
        short
    )


def test_the_state_has_the_same_keys_everywhere():
    loader = load()
    states = [loader.state_dict() for _ in loader]
    states += [load(path, seq_len=4).state_dict() for path in ("a.bin", {"a.bin": 1, "b.bin": 1})]
    assert len({frozenset(flatten_state_dict(state)[0]) for state in states}) == 1


@pytest.mark.parametrize("steps", [0, 3, 9])
def test_torchs_distributed_checkpoint_restores_it(steps):
    saved, restored = load(seed=3), load()
    saved.seek(steps)
    dcp.save({"loader": saved}, checkpoint_id="saved", no_dist=True)
    dcp.load({"loader": restored}, checkpoint_id="saved", no_dist=True)
    assert rows(restored) == rows(saved)
    np.arange(2001, dtype="<u4").tofile("b.bin")
    if saved.seek(steps) or saved.phase:
        with pytest.raises(tokenproof.Error, match="other data"):
            dcp.load({"loader": load()}, checkpoint_id="saved", no_dist=True)


@pytest.mark.parametrize("name", ["plan", "mixture"])
def test_such_a_checkpoint_of_release_0_4_goes_on_as_it_did(name):
    """The file has that release's states, and the first id of each row that it went on with."""
    old = json.loads((ROOT / "tests/promises/stored/short-phases.json").read_text())[name]
    options = {} if name == "plan" else {"path": SECOND["data"], "seq_len": 8}
    dcp.save({"loader": old["state"]}, checkpoint_id="old", no_dist=True)
    restored, by_hand = load(**options), load(**options)
    dcp.load({"loader": restored}, checkpoint_id="old", no_dist=True)
    by_hand.load_state_dict(old["state"])
    (again := load(**options)).load_state_dict(by_hand.state_dict())
    for loader in (restored, by_hand, again):
        assert [row[0] for row in rows(islice(loader, 8))] == old["rows"]
    with pytest.raises(tokenproof.Error, match="The state was saved"):
        dcp.load({"loader": load("b.bin", seq_len=8)}, checkpoint_id="old", no_dist=True)


@pytest.mark.slow
def test_two_ranks_save_in_the_second_phase_and_one_resumes(tmp_path):
    plan = {"phase": [phase | {"tokens_per_step": 32} for phase in PLAN["phase"]]}
    for phase in plan["phase"]:
        phase["data"] = {str(tmp_path / name): weight for name, weight in phase["data"].items()}
    under_torchrun("tests.loader.checkpoint_run", write(tmp_path / "plan.json", json.dumps(plan)))
    restored = load(plan)
    dcp.load({"loader": restored}, checkpoint_id=tmp_path / "saved", no_dist=True)
    assert (restored.step, restored.phase) == (9, 1)
    assert rows(restored) == rows(islice(load(plan), 9, None))


def test_memory_does_not_grow_with_the_phases():
    phases = [FIRST | {"data": {"a.bin": 100, "b.bin": number}} for number in range(1, 21)]
    tracemalloc.start()
    loader = load({"phase": phases})
    assert sum(1 for _ in loader) == 120
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert held < 25e6


def test_model_inputs_on_a_device():
    batch = next(load("a.bin", seq_len=4, boundaries=True, eot=9))
    tensors = [
        each for each in batch.model_inputs(device="meta").values() if hasattr(each, "device")
    ]
    assert [each.device.type for each in tensors] == ["meta"] * 7


def test_an_object_that_is_replaced_in_a_bucket(tmp_path):
    place = f"memory://{tmp_path.name}/data"
    tokenproof.prepare_tokens([{"text": "a" * 99}] * 50, place, workers=1)
    loader = tokenproof.load(place, seq_len=8, shuffle="block")
    tokenproof.prepare_tokens([{"text": "b" * 99}] * 50, place, workers=1, overwrite=True)
    with pytest.raises(tokenproof.Error, match="replaced"):
        next(loader)


@pytest.mark.parametrize("workers", [0, 2])
def test_accelerates_stateful_dataloader(workers):
    from accelerate import Accelerator, DataLoaderConfiguration

    def prepared():
        settings = DataLoaderConfiguration(use_stateful_dataloader=True)
        batches = DataLoader(load().torch_dataset(), batch_size=None, num_workers=workers)
        return Accelerator(cpu=True, dataloader_config=settings).prepare(batches)

    seen = rows(islice(first := prepared(), 3))
    (resumed := prepared()).load_state_dict(first.state_dict())
    assert seen + rows(resumed) == rows(load())


def test_a_worker_that_is_not_forked_joins_rows_for_flash_attention(monkeypatch):
    from transformers import modeling_flash_attention_utils as flash

    dataset = load("a.bin", seq_len=4, boundaries=True, eot=9).trainer_dataset()
    assert len(pickle.loads(pickle.dumps(dataset)).__getitems__([0, 1])) == 2
    with monkeypatch.context() as patch:
        patch.setattr(flash, "_loaded_implementation", "flash_attention_2")
        sent = pickle.dumps(dataset)
    assert len(pickle.loads(sent).__getitems__([0, 1])) == 1
