"""kron-llm's `data.py`. See docs/moving.md for what differs."""

from tokenproof.compat.kronllm.blocks import ByteDataset, make_synthetic_bin, open_dataset
from tokenproof.compat.kronllm.paths import EOT, SEP, dataset_paths
from tokenproof.compat.kronllm.stories import prepare_tinystories

__all__ = [
    "EOT",
    "SEP",
    "ByteDataset",
    "dataset_paths",
    "make_synthetic_bin",
    "open_dataset",
    "prepare_tinystories",
]
