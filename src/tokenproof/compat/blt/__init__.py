"""The Byte Latent Transformer's data path. See docs/moving.md for what differs."""

import os
from pathlib import Path
from typing import Any

from tokenproof.base.files import StrPath
from tokenproof.compat.blt.iterators import ArrowFileIteratorState, BltExample, PreprocessIterator
from tokenproof.compat.blt.patcher import Patcher, PatcherArgs, PatchingModeEnum
from tokenproof.compat.blt.tokenizer import TokenizerArgs
from tokenproof.prepare.entropy.checkpoint import find_checkpoint, save_checkpoint
from tokenproof.prepare.entropy.model import EntropyModel, entropy, load_model
from tokenproof.prepare.entropy.shape import shape_from

__all__ = [
    "BLT_DATA",
    "ArrowFileIteratorState",
    "BltExample",
    "Patcher",
    "PatcherArgs",
    "PatchingModeEnum",
    "PreprocessIterator",
    "TokenizerArgs",
    "entropy",
    "load_entropy_model",
    "new_entropy_model",
    "save_entropy_model",
]

BLT_DATA = Path(os.environ.get("BLT_DATA", "data"))


def load_entropy_model(
    checkpoint_dir: StrPath, state_dict_path: StrPath | None = None, device: Any = "cpu"
) -> EntropyModel:
    """The model alone: frozen, in eval mode, and in float32 whatever the checkpoint's type."""
    return load_model(find_checkpoint(checkpoint_dir, state_dict_path), device)


def new_entropy_model(**settings: Any) -> EntropyModel:
    """An untrained model, from the settings that BLT has under `entropy_model`."""
    return EntropyModel(shape_from({"entropy_model": settings}, Path("settings")))


def save_entropy_model(model: EntropyModel, checkpoint_dir: StrPath) -> None:
    save_checkpoint(model, checkpoint_dir)
