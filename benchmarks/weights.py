"""`check weights` beside reading both sides, for a model and for one with ten times the layers."""

import argparse
import sys
import tempfile
from pathlib import Path

import torch
from measure import medians, peak_megabytes, peer, print_table, tokenproof

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.check.weights import models
from tests.check.weights.converting import export, quantized

SIZES = {"vocab_size": 32_000, "hidden_size": 1024, "intermediate_size": 4096, "head_dim": 256}
LARGEST_MB = 4 * SIZES["vocab_size"] * SIZES["hidden_size"] / 1e6


def rows(folder, sizes, rounds):
    base, adapter = models.save_base(folder / "base", **sizes), folder / "adapter"
    tuned = models.save_adapter(adapter, base, steps=1, r=16)
    tuned.merge_and_unload().to(torch.float16).save_pretrained(merged := folder / "merged")
    del tuned
    for name, result in (("float16", merged), ("Q4_K_M", quantized(export(merged), "Q4_K_M"))):
        check = tokenproof("check", "weights", result, "--against", adapter)
        commands = {"read": peer("read_weights.py", result, base, adapter), "check": check}
        timings = medians(commands, folder / "unused", rounds)
        seconds = timings["check"].wall, timings["check"].wall / timings["read"].wall
        peak = peak_megabytes(check, folder / "unused")[1]
        yield [sizes["num_hidden_layers"], name, *seconds, round(peak)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    table = []
    # The first model is tiny, and shows what the libraries alone take.
    for sizes in (models.WIDE, SIZES | {"num_hidden_layers": 6}, SIZES | {"num_hidden_layers": 60}):
        with tempfile.TemporaryDirectory() as folder:
            table += rows(Path(folder), sizes, rounds)
    header = ["Layers", "Result", "Check, s", "Check / reading", "Peak MB"]
    print_table(f"The largest tensor has {LARGEST_MB:.0f} MB in float32", header, table)
