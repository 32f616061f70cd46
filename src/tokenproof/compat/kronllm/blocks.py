"""kron-llm's dataset of token blocks."""

import operator
from collections.abc import Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from tokenproof.base.extras import require
from tokenproof.base.files import StrPath
from tokenproof.compat.kronllm.paths import dataset_paths
from tokenproof.dataset.stored import Positions
from tokenproof.loader.batch import Drawn, batch_of
from tokenproof.loader.token_samples import rows_at

torch = require("torch", "kronllm", "tokenproof.compat.kronllm")


class ByteDataset(torch.utils.data.Dataset):  # type: ignore[misc,name-defined]
    """Item i is the int64 tensors (x, y) that start at token `i * seq_len`."""

    def __init__(self, path: StrPath, seq_len: int, dtype: DTypeLike = np.uint8) -> None:
        self.path, self.seq_len, self.dtype = Path(path), int(seq_len), np.dtype(dtype)
        if not self.path.is_file():
            raise FileNotFoundError(f"{self.path} does not exist. Run prepare_tinystories first.")
        if self.seq_len < 1:
            raise ValueError(f"seq_len must be at least 1; got {seq_len}.")
        tokens, spare = divmod(self.path.stat().st_size, self.dtype.itemsize)
        if spare:
            raise ValueError(f"{self.path} is cut, or does not hold {self.dtype} ids.")
        if tokens <= self.seq_len:
            raise ValueError(
                f"{self.path} is too small: it has {tokens} tokens, and one block needs "
                f"{self.seq_len + 1}. Use a smaller seq_len, or prepare more text."
            )

    @cached_property
    def data(self) -> np.memmap[Any, Any]:
        return np.memmap(self.path, self.dtype, "r")

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the memmap, since pickling it would copy the whole file."""
        return {name: value for name, value in self.__dict__.items() if name != "data"}

    def __len__(self) -> int:
        return (len(self.data) - 1) // self.seq_len

    def __getitem__(self, i: int) -> tuple[Any, Any]:
        block = range(len(self))[operator.index(i)]
        x, y = self._tensors(np.array([block * self.seq_len]), "cpu")
        return x[0], y[0]

    def get_batch(
        self, batch_size: int, device: Any = "cpu", generator: Any = None
    ) -> tuple[Any, Any]:
        """Sample random starts with the same call as kron-llm, so that seeded runs match it."""
        bound = max(1, len(self.data) - self.seq_len - 1)
        starts = torch.randint(0, bound, (batch_size,), generator=generator)
        return self._tensors(starts.cpu().numpy(), device)

    def iter_blocks(self, batch_size: int, device: Any = "cpu") -> Iterator[tuple[Any, Any]]:
        """All items in order; the last batch may be short."""
        for first in range(0, len(self), batch_size):
            blocks = np.arange(first, min(first + batch_size, len(self)))
            yield self._tensors(blocks * self.seq_len, device)

    def _tensors(self, starts: Positions, device: Any) -> tuple[Any, Any]:
        rows = rows_at(self.data, starts, self.seq_len + 1)
        x, y = map(torch.from_numpy, batch_of(Drawn(rows, None)))
        return x.to(device), y.to(device)


def open_dataset(
    cfg: Mapping[str, Any],
    split: str = "train",
    data_dir: StrPath | None = None,
    seq_len: int | None = None,
) -> ByteDataset:
    paths = dataset_paths(cfg, data_dir)
    length = cfg["data"]["seq_len"] if seq_len is None else seq_len
    return ByteDataset(paths[split], length, paths["dtype"])


def make_synthetic_bin(path: StrPath, n_bytes: int = 1 << 20, seed: int = 0) -> Path:
    """Random printable bytes, of which about 60% are instead the byte before, plus one."""
    generator = np.random.default_rng(seed)
    drawn = generator.choice(np.arange(32, 127, dtype=np.uint8), size=n_bytes)
    follows = np.append(False, generator.random(max(0, n_bytes - 1)) < 0.6)[:n_bytes]
    places = np.arange(n_bytes)
    run_starts = np.maximum.accumulate(np.where(follows, 0, places))
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    np.minimum(255, drawn[run_starts] + places - run_starts).astype(np.uint8).tofile(path)
    return path
