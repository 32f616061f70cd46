"""Usage: write TOKEN_FILE FOLDER, or read URL CACHE RANK WORLD_SIZE, which prints its counts."""

import os
import sys
import time

import numpy as np
import torch

BATCH_SIZE, SEQ_LEN = 32, 1024
os.environ["LITDATA_DISABLE_VERSION_CHECK"] = "1"


def write(source, folder):
    from litdata import TokensLoader
    from litdata.streaming import Cache

    ids, ends = np.fromfile(source, np.uint16), np.fromfile(f"{source}.index", np.int64)
    cache = Cache(folder, chunk_bytes="16MB", item_loader=TokensLoader())
    for number, document in enumerate(np.split(ids, ends[:-1])):
        cache[number] = document
    cache.done()
    cache.merge()


def read(url, cache, rank, world_size):
    started = time.perf_counter()
    from litdata import StreamingDataLoader, StreamingDataset, TokensLoader
    from litdata.streaming import downloader
    from litdata.utilities.env import _DistributedEnv

    downloader._OBSTORE_CLIENT_OPTIONS["allow_http"] = True  # Our server on loopback has no TLS.
    dataset = StreamingDataset(url, cache, TokensLoader(SEQ_LEN + 1), shuffle=True, drop_last=False)
    dataset.distributed_env = _DistributedEnv(int(world_size), int(rank), int(world_size))
    tokens = 0
    for rows in StreamingDataLoader(dataset, batch_size=BATCH_SIZE):
        x, _ = rows[:, :-1].to(torch.int64), rows[:, 1:].to(torch.int64)
        tokens += x.numel()
    print(tokens, time.perf_counter() - started)


if __name__ == "__main__":
    {"write": write, "read": read}[sys.argv[1]](*sys.argv[2:])
