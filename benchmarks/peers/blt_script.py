"""BLT's own Patcher, a row at a time as its loader calls it. Usage: BLT_CHECKOUT SHARD

It prints the patches that it counted, and the seconds that the Patcher alone took.
"""

import sys
import time
from unittest.mock import Mock

import numpy as np
import pyarrow as pa
import torch

sys.path.insert(0, sys.argv[1])
# These need xformers and a GPU, and patching stored entropies does not use them.
sys.modules.update(dict.fromkeys(["bytelatent.distributed", "bytelatent.entropy_model"], Mock()))

from bytelatent.data.patcher import PatcherArgs  # noqa: E402

patcher = PatcherArgs(patching_mode="entropy", patching_device="cpu", device="cpu").build()
patches, seconds = 0, 0.0
for scores in pa.ipc.open_file(pa.memory_map(sys.argv[2])).read_all().column("entropies"):
    entropies = torch.from_numpy(scores.values.to_numpy().astype(np.float32))[None]
    tokens, started = torch.zeros(entropies.shape, dtype=torch.int64), time.perf_counter()
    lengths, _ = patcher.patch(tokens, entropies=entropies)
    seconds += time.perf_counter() - started
    patches += int((lengths > 0).sum())
print(patches, seconds)
