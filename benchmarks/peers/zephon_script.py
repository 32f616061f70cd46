"""Zephon on rows that were cut beforehand. Usage: write TOKEN_FILE FOLDER, or read FOLDER RUNNER.

It reads litdata's chunks several times as fast as Parquet, so it gets those.
"""

import os
import sys
import time

import numpy as np
import torch
from zephon import Pipeline
from zephon.io import Dataset
from zephon.work import StaticMixtureWorkSource

BATCH_SIZE, SEQ_LEN = 32, 1024
os.environ["LITDATA_DISABLE_VERSION_CHECK"] = "1"


def write(source, folder):
    from litdata.streaming import Cache

    ids, cache = np.fromfile(source, np.uint16), Cache(folder, chunk_bytes="16MB")
    for number, start in enumerate(range(0, len(ids) - SEQ_LEN, SEQ_LEN)):
        cache[number] = {"ids": ids[start : start + SEQ_LEN + 1]}
    cache.done()
    cache.merge()


def read(folder, runner):
    """Print the tokens of one shuffled pass, and its seconds."""
    started, tokens = time.perf_counter(), 0
    dataset = Dataset.from_path("train", folder)
    source = StaticMixtureWorkSource([dataset], {"train": 1.0}, shuffle_within_shard=True)
    for batch in Pipeline(source).batch(BATCH_SIZE).options(runner=runner):
        tokens += batch.to_training(return_labels=True, dtype=torch.int64)["input_ids"].numel()
    print(tokens, time.perf_counter() - started)


if __name__ == "__main__":
    {"write": write, "read": read}[sys.argv[1]](*sys.argv[2:])
