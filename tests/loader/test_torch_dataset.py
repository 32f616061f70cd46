import copy
from itertools import islice

import pytest
import torch
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from tests.loader.test_loader import counting, load, starts

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")


@pytest.fixture
def path(tmp_path):
    return counting(tmp_path, 23)


@pytest.mark.parametrize(("workers", "context"), [(0, None), (3, "fork"), (2, "spawn")])
@pytest.mark.slow
def test_any_number_of_workers_gives_the_loaders_own_batches(path, workers, context):
    loader = load(path, epochs=2, rank=1, world_size=2, boundaries=True, eot=6)
    options = {"num_workers": workers, "multiprocessing_context": context}
    batches = list(DataLoader(loader.torch_dataset(), batch_size=None, **options))
    assert starts(batches) == starts(loader)
    moved = batches[0].to("cpu")
    assert (moved.x.dtype, moved.cu_seqlens.dtype) == (torch.int64, torch.int32)


@pytest.mark.parametrize("workers", [0, 2, 3])
def test_stateful_dataloader_restored_at_every_step(path, workers):
    def fresh():
        return StatefulDataLoader(
            load(path, 4, epochs=1).torch_dataset(), None, num_workers=workers
        )

    whole, saving = starts(load(path, epochs=1)), fresh()
    for step, _ in enumerate(saving, 1):
        restored = fresh()
        restored.load_state_dict(copy.deepcopy(saving.state_dict()))
        assert starts(restored) == whole[step * 4 :]
    assert step == 6


def test_another_batch_size_is_refused_by_workers_and_served_by_state_after(path):
    dataset = load(path).torch_dataset()
    saving = StatefulDataLoader(dataset, None, num_workers=2)
    used = starts(islice(saving, 5))
    restored = StatefulDataLoader(load(path, 2).torch_dataset(), None, num_workers=2)
    restored.load_state_dict(saving.state_dict())
    with pytest.raises(Exception, match="state_after"):
        next(iter(restored))

    loader = load(path, 2)
    loader.load_state_dict(dataset.state_after(5))
    rest = starts(islice(DataLoader(loader.torch_dataset(), None, num_workers=2), 15))
    assert used + rest == starts(islice(load(path), 15))
