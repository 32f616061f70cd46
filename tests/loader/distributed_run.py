"""Loops under DDP and under accelerate, as a script for torchrun. Each is stopped and resumed.

A rank with one step more than the other would wait here until the test's timeout.
"""

import json
import sys
from itertools import islice
from pathlib import Path

import pytest
import torch
from accelerate import Accelerator, DataLoaderConfiguration
from torch.utils.data import DataLoader

import tokenproof

path, folder = map(Path, sys.argv[1:])
accelerator = Accelerator(cpu=True)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Embedding(200, 200))


def load(batch_size, state=None, **options):
    options |= {"epochs": 1, "dtype": "uint32", "boundaries": True, "eot": 6}
    loader = tokenproof.load(path, 4, batch_size, **options)
    if state:
        loader.load_state_dict(json.loads(json.dumps(state)))
    return loader


def train(batches):
    """The first id of each row that was trained."""
    seen = []
    for batch in batches:
        x, y = map(torch.as_tensor, batch)
        torch.nn.functional.cross_entropy(model(x).flatten(0, 1), y.flatten()).backward()
        assert model.module.weight.grad.isfinite().all()
        assert batch.cu_seqlens[-1] == x.numel()
        seen += x[(y != -100).any(1), 0].tolist()
    return seen


def through_torch(loader, workers):
    return DataLoader(loader.torch_dataset(), batch_size=None, num_workers=workers)


results = {}
for size in (1, 3):
    results[f"plain {size}"] = train(load(size, rank="env"))

    first = load(size, rank="env")
    seen = train(islice(first, 2))
    results[f"resumed {size}"] = seen + train(load(2, first.state_dict(), rank="env"))

    batches = through_torch(load(size, rank="env"), workers=2)
    seen = train(islice(batches, 3))
    resumed = load(4, batches.dataset.state_after(3), rank="env")
    results[f"workers {size}"] = seen + train(through_torch(resumed, workers=0))

    batches = accelerator.prepare(through_torch(load(size), workers=size - 1))
    seen = train(islice(batches, 2))
    resumed = load(size, batches.dataset.state_after(2))
    results[f"accelerate {size}"] = seen + train(accelerator.prepare(through_torch(resumed, 0)))

stateful = Accelerator(
    cpu=True, dataloader_config=DataLoaderConfiguration(use_stateful_dataloader=True)
)
batches = stateful.prepare(through_torch(load(3), workers=0))
seen = train(islice(batches, 2))
resumed = load(3, batches.dataset.state_after(2))
results["stateful"] = seen + train(stateful.prepare(through_torch(resumed, workers=2)))

with pytest.raises(tokenproof.Error, match="knew no rank"):
    train(load(2))
with pytest.raises(tokenproof.Error, match="would be lost"):
    train(accelerator.prepare(through_torch(load(2, rank="env"), 0)))
(folder / f"{accelerator.process_index}.json").write_text(json.dumps(results))
torch.distributed.destroy_process_group()
