"""Training through a plan under torchrun, with a checkpoint at each step. It may kill itself."""

import os
import signal
import sys
from pathlib import Path

import torch
from torch import distributed

import tokenproof

plan, checkpoint, killed_at = sys.argv[1], Path(sys.argv[2]), int(sys.argv[3])
os.environ["GLOO_SOCKET_IFNAME"] = "lo"
distributed.init_process_group("gloo")
ranks = distributed.get_world_size()
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Embedding(270, 8), torch.nn.Linear(8, 270))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.05)
loader = tokenproof.load(plan, batch_size=4 // ranks, rank="env", shuffle="block")
parts = model, optimizer, loader
for part, state in zip(parts, torch.load(checkpoint) if checkpoint.exists() else (), strict=False):
    part.load_state_dict(state)

for step, batch in enumerate(loader):
    if step == killed_at:
        distributed.barrier()
        os.kill(os.getpid(), signal.SIGKILL)
    x, y = map(torch.from_numpy, batch)
    loss = torch.nn.functional.cross_entropy(model(x).flatten(0, 1), y.flatten(), reduction="sum")
    loss.backward()
    totals = torch.tensor([loss.item(), (y != -100).sum()])
    for values in (totals, *(weights.grad for weights in model.parameters())):
        distributed.all_reduce(values)
    optimizer.step()
    optimizer.zero_grad()
    if distributed.get_rank() == 0:
        torch.save([part.state_dict() for part in parts], checkpoint)
        with checkpoint.with_suffix(".losses").open("a") as losses:
            print(float(totals[0] / totals[1]), file=losses)
distributed.destroy_process_group()
