"""Train a small byte model for a minute, save it as BLT does, then score and patch text with it.

python examples/train_entropy_model.py [TEXT] [--out DIR] [--seconds N]
"""

import argparse
import time
from pathlib import Path

import torch

import tokenproof
from tokenproof.compat.blt import new_entropy_model, save_entropy_model

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("text", nargs="?", default=Path(__file__).with_name("stories.txt"))
parser.add_argument("--out", type=Path, default=Path("entropy-example"))
parser.add_argument("--seconds", type=float, default=60)
arguments = parser.parse_args()
data, checkpoint, shards = (arguments.out / name for name in ("bytes", "model", "shards"))
reading = {"documents": "blank-line", "overwrite": True}

tokenproof.prepare_tokens(arguments.text, data, val=0.1, **reading)
model = new_entropy_model(
    dim=64,
    n_layers=2,
    n_heads=4,
    max_seqlen=256,
    sliding_window=64,
    attn_bias_type="local_block_causal",
)


def loss_of(batch):
    """Our bytes end a document with 255. BLT's ids are the bytes plus 4, with 2 at the end."""
    x, y = (torch.from_numpy(ids) for ids in batch)
    x, y = (torch.where(ids == 255, 2, ids + 4) for ids in (x, y))
    return torch.nn.functional.cross_entropy(model(x).flatten(0, 1), y.flatten())


held_out = next(tokenproof.load(data, seq_len=128, batch_size=16, split="val", shuffle=False))
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
deadline, best = time.monotonic() + arguments.seconds, float("inf")
for step, batch in enumerate(tokenproof.load(data, seq_len=128, batch_size=16)):
    optimizer.zero_grad()
    loss_of(batch).backward()
    optimizer.step()
    # A short text is soon learnt by heart, so keep the model that does best on other text.
    if step % 10 == 0 and (loss := loss_of(held_out).item()) < best:
        best = loss
        save_entropy_model(model, checkpoint)
    if time.monotonic() > deadline:
        break
print(f"{step + 1} steps; the best validation loss was {best:.2f} nats a byte.")

tokenproof.prepare_entropy(arguments.text, shards, checkpoint, limit=1000, **reading)
tokenproof.verify(shards).raise_if_failed()
found = tokenproof.patch_calibrate(shards, size=4.5).stats
print(f"Threshold {found['threshold']:.4f} gives patches of {found['mean_patch_size']:.2f} bytes.")
print(f"See them with: tokenproof patch view {shards} --threshold {found['threshold']:.4f}")
