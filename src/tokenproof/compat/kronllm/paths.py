"""Where kron-llm's configuration puts its files."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from tokenproof.base.files import StrPath
from tokenproof.tokenizer.tokenizer import BYTE_DELIMITER

EOT = BYTE_DELIMITER
SEP = bytes([EOT])
_KINDS = {"byte": "byte", "bytes": "byte", "byte_level": "byte", "bpe": "bpe"}


def data_folder(cfg: Mapping[str, Any], data_dir: StrPath | None = None) -> Path:
    return Path(data_dir or cfg["data"].get("data_dir") or "data")


def dataset_paths(cfg: Mapping[str, Any], data_dir: StrPath | None = None) -> dict[str, Any]:
    """The `train` and `val` paths, their `dtype`, and the `tokenizer`: byte or bpe."""
    named = cfg["data"].get("tokenizer", "byte")
    if (kind := _KINDS.get(str(named).lower())) is None:
        raise ValueError(f"Unknown tokenizer {named!r}. Choose one of {', '.join(_KINDS)}.")
    suffix, dtype = (".bpe.bin", np.uint16) if kind == "bpe" else (".bin", np.uint8)
    folder = data_folder(cfg, data_dir)
    paths = {s: folder / (cfg["data"].get(f"{s}_bin") or s + suffix) for s in ("train", "val")}
    return {**paths, "dtype": dtype, "tokenizer": kind}
