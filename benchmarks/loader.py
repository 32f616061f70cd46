"""`tokenproof.load` beside a loader in the manner of nanoGPT's `get_batch`, and beside Zephon."""

import statistics
import subprocess
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch
from measure import peer, print_table, run
from setting import GPT2, Setting, main

import tokenproof
from tokenproof.dataset.layouts import llmc

BATCH_SIZE, SEQ_LEN, BATCHES = 32, 1024, 10_000
Step = Callable[[], object]


def row_by_row(path: Path) -> Step:
    """As nanoGPT does it: map the file anew, and convert and stack one slice for each row."""

    def step() -> object:
        ids = np.memmap(path, np.uint16, "r")
        starts = torch.randint(len(ids) - SEQ_LEN, (BATCH_SIZE,))
        return [
            torch.stack(
                [torch.from_numpy(ids[at : at + SEQ_LEN].astype(np.int64)) for at in firsts]
            )
            for firsts in (starts, starts + 1)
        ]

    return step


def ours(path: object, seq_len: int | None = SEQ_LEN, **options: bool) -> Step:
    """Opening is timed too, and the batches end as tensors, like the peer's."""
    loader = tokenproof.load(path, seq_len, BATCH_SIZE, **options)
    return lambda: [torch.from_numpy(array) for array in next(loader)]


def throughput(setting: Setting) -> None:
    torch.set_num_threads(1)
    data, shards = setting.scratch / "bin", setting.scratch / "llmc"
    tokenproof.prepare_tokens(setting.files, data, GPT2)
    llmc.SHARD_TOKENS //= 10
    tokenproof.prepare_tokens(setting.files, shards, GPT2, layout="llmc")
    parts = {count: setting.scratch / f"parts-{count}" for count in (200, 1000)}
    for count, folder in parts.items():
        size = sum(path.stat().st_size for path in setting.files) // count
        tokenproof.prepare_tokens(setting.files, folder, GPT2, part_size=size)
    tokens = BATCHES * BATCH_SIZE * SEQ_LEN // 4
    phases = [
        {"tokens": tokens, "seq_len": length, "batch_size": BATCH_SIZE * SEQ_LEN // length}
        | {"data": {data: weight, shards: 1}}
        for weight, length in ((2, SEQ_LEN), (1, SEQ_LEN), (3, SEQ_LEN), (2, 4 * SEQ_LEN))
    ]
    loaders: dict[str, Callable[[], Step]] = {
        "in the manner of nanoGPT's get_batch": lambda: row_by_row(data / "train.bin"),
        "tokenproof": lambda: ours(data),
        "tokenproof, several shards": lambda: ours(shards),
        "tokenproof, a mixture of two": lambda: ours({data: 2, shards: 1}),
        "tokenproof, a plan of four phases": lambda: ours({"phase": phases}, seq_len=None),
        "tokenproof, with boundaries": lambda: ours(data, boundaries=True),
    }
    for folder in parts.values():
        files = len(list(folder.glob("*.bin")))
        loaders[f"The same, on {files} files"] = partial(ours, folder, boundaries=True)
    rates: dict[str, list[float]] = {name: [] for name in loaders}
    for _ in range(setting.rounds):
        for name, open_loader in loaders.items():
            started = time.perf_counter()
            step = open_loader()
            for _ in range(BATCHES):
                step()
            rates[name].append(BATCHES * BATCH_SIZE * SEQ_LEN / (time.perf_counter() - started))
    medians = {name: statistics.median(rate) for name, rate in rates.items()}
    first = next(iter(medians.values()))
    rows: list[list[object]] = [
        [name, round(rate / 1e6), rate / first] for name, rate in medians.items()
    ]
    print_table("Batch 32, length 1,024", ["Loader", "Million tokens/s", "Ratio"], rows)


def zephon(setting: Setting) -> None:
    """One shuffled pass, opening included. It needs `pip install "zephon[litdata]"`."""
    data, chunks = setting.scratch / "ours", setting.scratch / "zephon"
    tokenproof.prepare_tokens(setting.files, data, GPT2)
    run(peer("zephon_script.py", "write", data / "train.bin", chunks))
    rates: dict[str, list[float]] = {"tokenproof": [], "inline": [], "threads": []}
    for _ in range(setting.rounds):
        started, tokens = time.perf_counter(), 0
        for batch in tokenproof.load(data, SEQ_LEN, BATCH_SIZE, epochs=1):
            x, _ = map(torch.from_numpy, batch)
            tokens += x.numel()
        rates["tokenproof"].append(tokens / (time.perf_counter() - started))
        for runner in ("inline", "threads"):
            script = peer("zephon_script.py", "read", chunks, runner)
            count, seconds = map(float, subprocess.check_output(list(map(str, script))).split())
            rates[runner].append(count / seconds)
    rows: list[list[object]] = []
    for name, own in rates.items():
        ratios = sorted(ours / rate for ours, rate in zip(rates["tokenproof"], own, strict=True))
        spread = f"{ratios[0]:.1f} to {ratios[-1]:.1f}"
        rows.append([name, round(statistics.median(own) / 1e6), statistics.median(ratios), spread])
    header = ["Loader, or Zephon's runner", "Million tokens/s", "Time ratio", "Range"]
    print_table("Beside Zephon", header, rows)


if __name__ == "__main__":
    main(__doc__, throughput, zephon)
