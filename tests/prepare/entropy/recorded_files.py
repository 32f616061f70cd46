import json
from pathlib import Path

import numpy as np
import pyarrow as pa

RECORDED = Path(__file__).parent / "recorded"
HUB, SAMPLE = RECORDED / "hub", RECORDED / "sample.chunk.00.jsonl"
SHARD = RECORDED / "preprocessed/sample/tiny_a/sample.chunk.00.jsonl.shard_00.arrow"
TEXTS = {r["sample_id"]: r["text"] for r in map(json.loads, SAMPLE.read_bytes().splitlines())}
FP32, UNCHUNKED = (
    dict(np.load(RECORDED / f"entropies_fp32{end}.npz")) for end in ("", "_unchunked")
)


def table_of(shard):
    return pa.ipc.open_file(shard.read_bytes()).read_all()


def entropies_in(shard):
    table = table_of(shard)
    rows = (row.values.to_numpy().astype(np.float32) for row in table["entropies"])
    return dict(zip(table["sample_id"].to_pylist(), rows, strict=True))


def write_shard(path, entropies, marker=True):
    rows = pa.array([np.asarray(row, np.float16) for row in entropies.values()])
    table = pa.table(
        {"sample_id": list(entropies), "text": [TEXTS[n] for n in entropies], "entropies": rows}
    )
    with pa.ipc.new_file(str(path), table.schema) as writer:
        writer.write_table(table, max_chunksize=7)
    if marker:
        Path(f"{path}.complete").touch()
    return path
