"""Read each tensor of these folders and GGUF files as float32, and do nothing with it."""

import sys
from pathlib import Path

import gguf
from safetensors import safe_open

for path in map(Path, sys.argv[1:]):
    if path.is_file():
        for tensor in gguf.GGUFReader(path).tensors:
            gguf.dequantize(tensor.data, tensor.tensor_type).sum()
    for shard in path.glob("*.safetensors"):
        with safe_open(shard, "pt") as file:
            for name in file.keys():  # noqa: SIM118
                file.get_tensor(name).float().sum()
