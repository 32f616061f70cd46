"""From text to a checked ONNX model, in about a minute on a CPU.

Text becomes bytes, and a small model trains on them, stops and resumes. It then scores the text,
its entropies give patches, and its export is compared with it.

    pip install ".[entropy,model]"
    python examples/whole_way.py [TEXT] [--out DIR] [--steps N]
"""

import argparse
from itertools import islice
from pathlib import Path

import torch

import tokenproof
from tokenproof import testing
from tokenproof.compat.blt import new_entropy_model, save_entropy_model

SHAPE = {"dim": 64, "n_layers": 2, "n_heads": 4, "max_seqlen": 256, "sliding_window": 64}
READING = {"documents": "blank-line", "overwrite": True}


def blt_ids(ids):
    """Our bytes end a document with 255. BLT's ids are the bytes plus 4, with 2 at the end."""
    ids = torch.from_numpy(ids)
    return torch.where(ids == 255, 2, ids + 4)


class Training:
    def __init__(self, data):
        torch.manual_seed(0)
        self.model = new_entropy_model(**SHAPE, attn_bias_type="local_block_causal")
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=3e-3)
        self.loader = tokenproof.load(data, seq_len=128, batch_size=8)

    def loss(self, batch):
        logits = self.model(blt_ids(batch.x))
        return torch.nn.functional.cross_entropy(logits.flatten(0, 1), blt_ids(batch.y).flatten())

    def run(self, steps):
        for batch in islice(self.loader, steps):
            self.optimizer.zero_grad()
            self.loss(batch).backward()
            self.optimizer.step()
        return self

    def save(self, path):
        torch.save({name: part.state_dict() for name, part in vars(self).items()}, path)

    def restore(self, path):
        for name, state in torch.load(path, weights_only=True).items():
            getattr(self, name).load_state_dict(state)
        return self


def main(text, out, steps):
    data, checkpoint, shards = out / "bytes", out / "model", out / "shards"
    stats = tokenproof.prepare_tokens(text, data, val=0.1, **READING).stats
    tokenproof.verify(data).raise_if_failed()
    print(f"Prepared {stats['tokens']:,} bytes in {stats['documents']:,} documents.")

    first = Training(data).run(steps // 2)
    first.save(out / "training.pt")
    training = Training(data).restore(out / "training.pt").run(steps // 2)
    unbroken, model = first.run(steps // 2).model, training.model
    if not all(map(torch.equal, unbroken.parameters(), model.parameters())):
        raise SystemExit("The resumed run differs from the unbroken one.")
    held_out = next(tokenproof.load(data, seq_len=128, batch_size=4, split="val", shuffle=False))
    print(
        f"Stopped and resumed to the same weights. Validation loss: {training.loss(held_out):.2f}."
    )

    save_entropy_model(model, checkpoint)
    tokenproof.prepare_entropy(text, shards, checkpoint, limit=1000, **READING)
    testing.assert_matching_entropies(shards)
    found = tokenproof.patch_calibrate(shards, size=4.5).stats
    print(
        f"Threshold {found['threshold']:.4f} gives patches of {found['mean_patch_size']:.2f} bytes."
    )

    tokens, graph, free = blt_ids(held_out.x), out / "model.onnx", torch.export.Dim.AUTO
    shapes = [{0: free, 1: free}]
    torch.onnx.export(
        model.eval(), (tokens,), graph, dynamic_shapes=shapes, dynamo=True, verbose=False
    )
    other = {"tokens": blt_ids(next(training.loader).x[:, :100])}
    [engine] = testing.assert_matching_model(model, graph, inputs=other).stats["engines"]
    print(f"The ONNX export matches within {engine['smallest_tolerance']:g}.")
    print(
        f"See the patches with: tokenproof patch view {shards} --threshold {found['threshold']:.4f}"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("text", nargs="?", default=Path(__file__).with_name("stories.txt"))
    parser.add_argument("--out", type=Path, default=Path("whole-way"))
    parser.add_argument("--steps", type=int, default=100)
    main(**vars(parser.parse_args()))
