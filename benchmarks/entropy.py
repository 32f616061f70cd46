"""Scoring at the released size with random weights, beside dense, filled scoring; and patching."""

import os
import subprocess
import time
from collections.abc import Callable
from itertools import islice

import numpy as np
import torch
from measure import medians, peer, print_table, tokenproof
from setting import Setting, main

from tokenproof import patch_stats
from tokenproof.base.files import StagedFile
from tokenproof.compat.blt import entropy, new_entropy_model, save_entropy_model
from tokenproof.prepare.entropy import model as entropy_model
from tokenproof.prepare.entropy.scoring import score
from tokenproof.prepare.entropy.shard_files import ShardWriter
from tokenproof.prepare.entropy.tokens import tokens_of

CHUNK, WINDOW = 8192, 512
RELEASED = {
    "dim": 768,
    "n_layers": 14,
    "n_heads": 12,
    "ffn_dim_multiplier": 1.0,
    "max_seqlen": CHUNK,
}
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter() - started


def dense_and_filled(model: entropy_model.EntropyModel, tokens: np.ndarray) -> None:
    """As BLT does without xformers: each chunk filled to 8,192, under one full mask."""
    blocks = dict(entropy_model.QUERIES_AT_ONCE)
    entropy_model.QUERIES_AT_ONCE[DEVICE] = CHUNK
    filled = np.pad(tokens, (0, -len(tokens) % CHUNK)).astype(np.int64).reshape(-1, 1, CHUNK)
    with torch.inference_mode():
        for chunk in torch.from_numpy(filled):
            entropy(model(chunk)).cpu()
    entropy_model.QUERIES_AT_ONCE.update(blocks)


def matmul_rate(dtype: torch.dtype) -> float:
    a = torch.randn(2048 if DEVICE == "cpu" else 65_536, 768, dtype=dtype, device=DEVICE)
    b = torch.randn(2048, 768, dtype=dtype, device=DEVICE)
    best = min(seconds(lambda: [a @ b.T for _ in range(10)]) for _ in range(5))
    return 10 * 2 * a.numel() * len(b) / best


def scoring(setting: Setting) -> None:
    """The peer's time depends only on the number of chunks, so a few are timed and scaled up."""
    model = new_entropy_model(
        **RELEASED, sliding_window=WINDOW, attn_bias_type="local_block_causal"
    )
    save_entropy_model(model, checkpoint := setting.scratch / "model")
    documents, peer_chunks = (8, 1) if DEVICE == "cpu" else (5000, 100)
    texts = list(islice(setting.texts(), 0, None, 2000 if DEVICE == "cpu" else 1))[:documents]
    tokens, offsets = tokens_of([text.encode() for text in texts])
    chunks = int((-(-np.diff(offsets) // CHUNK)).sum())
    positions = np.concatenate([np.arange(length) % CHUNK for length in np.diff(offsets)])
    weights = sum(
        w.numel() for name, w in model.named_parameters() if w.dim() == 2 and "embed" not in name
    )
    flops = 2 * weights * len(tokens) + 4 * 768 * 14 * int(np.minimum(positions + 1, WINDOW).sum())
    source = setting.write_jsonl("in.jsonl", iter(texts))
    rows: list[list[object]] = []
    for precision in ("fp32",) if DEVICE == "cpu" else ("fp32", "bf16"):
        dtype = torch.float32 if precision == "fp32" else torch.bfloat16
        model.to(DEVICE, dtype)
        score(model, tokens[:600], np.array([0, 600]))
        limit = matmul_rate(dtype)
        ours = seconds(lambda: score(model, tokens, offsets))
        dense = (
            seconds(lambda: dense_and_filled(model, tokens[: peer_chunks * CHUNK]))
            * chunks
            / peer_chunks
        )
        flags = ("-o", setting.output, "--model", checkpoint, "--precision", precision)
        whole = medians({"": tokenproof("prepare", "entropy", source, *flags)}, setting.output, 1)[
            ""
        ].wall
        for name, taken in (
            ("dense, filled", dense),
            ("tokenproof", ours),
            ("the whole command", whole),
        ):
            rows.append(
                [
                    name,
                    precision,
                    round(len(tokens) / taken),
                    dense / taken,
                    f"{flops / taken / limit:.0%}",
                ]
            )
    header = ["Scoring", "Precision", "Bytes/s", "Ratio", "Of the matmul limit"]
    print_table(f"{len(tokens):,} bytes in {chunks:,} chunks, on {DEVICE}", header, rows)


def patching(setting: Setting) -> None:
    """Real text with drawn entropies, which give patches of about 4.5 bytes.

    BLT_CHECKOUT may name a clone of facebookresearch/blt, whose Patcher is then timed too.
    """
    (folder := setting.scratch / "shards").mkdir()
    writer = ShardWriter("a.chunk.00.jsonl.shard_", lambda name: StagedFile(folder / name))
    draw = np.random.default_rng(0)
    for text in map(str.encode, setting.texts()):
        writer.add("", text, draw.exponential(0.888, len(text) + 2).astype(np.float16))
    writer.finish()
    stats = patch_stats(folder).stats
    command = {"": tokenproof("patch", "stats", folder)}
    times = {
        "tokenproof patch stats": medians(command, setting.output, setting.rounds)[""].wall,
        "patch_stats": min(seconds(lambda: patch_stats(folder)) for _ in range(3)),
    }
    if checkout := os.environ.get("BLT_CHECKOUT"):
        script, started = peer("blt_script.py", checkout, *folder.glob("*.arrow")), time.time()
        patches, alone = subprocess.check_output(list(map(str, script))).split()
        times |= {"A script on BLT's Patcher": time.time() - started, "Its Patcher": float(alone)}
        if int(patches) != stats["patches"]:
            raise SystemExit(f"BLT made {int(patches):,} patches, not {stats['patches']:,}.")
    first = times["tokenproof patch stats"]
    rows = [[name, round(stats["tokens"] / 1e6 / t), t / first] for name, t in times.items()]
    print_table("Patching from shards", ["", "MB/s", "Time ratio"], rows)


if __name__ == "__main__":
    main(__doc__, scoring, patching)
