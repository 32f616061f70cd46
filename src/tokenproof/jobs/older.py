"""How the folders of earlier releases differ from today's, beyond their manifests' keys."""

import re
from array import array
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from tokenproof.base.splits import is_held_out
from tokenproof.base.storage.paths import AnyPath
from tokenproof.inputs.corpus import Corpus
from tokenproof.jobs.manifest import REJECTED, InputEntry, Manifest

_SPLIT_WORDS_OF_0_2 = {"train": "train", "test": "test"}
_SPLIT_WORDS_OF_0_2 |= dict.fromkeys(["val", "valid", "validation", "dev"], "val")


def outdated_files(manifest: Manifest) -> list[str]:
    """Why today's release would write other files, as phrases."""
    names = (entry.name for entry in manifest.outputs)
    exposed = [name for name in names if name.endswith(".ds") and not name.startswith("train")]
    return [f"datatrove's reader would train on its {name}" for name in exposed[:1]]


def may_differ_today(manifest: Manifest) -> bool:
    """Whether only making it again can show that today's rules give the same files."""
    if manifest.is_converted or not manifest.is_of_older_release:
        return False
    has_val_input = any(entry.split == "val" for entry in manifest.inputs)
    # Up to release 0.3, a lone CR ended no line.
    is_by_line = manifest.settings.get("documents", "file") != "file"
    is_by_line &= not manifest.written_by.startswith("tokenproof 0.4.")
    return manifest.recipe == "chat" or has_val_input or is_by_line


def changed_outputs(old: Manifest, new: Manifest) -> list[str]:
    """How an older release's folder differs from what today's rules give, as phrases."""
    if not may_differ_today(old):
        return []
    hashes = {entry.name: entry.sha256 for entry in new.outputs}
    # Messages in rejected.jsonl may change between releases, so it is not compared.
    outputs = (entry for entry in old.outputs if entry.name != REJECTED)
    changed = [entry.name for entry in outputs if entry.sha256 != hashes.get(entry.name)]
    return [f"{old.written_by} made it, and today's rules give another {n}" for n in changed[:1]]


def records_of_split(
    entries: list[InputEntry], split: str, val: float | None, inputs: Callable[[], Corpus | None]
) -> range | NDArray[np.int64] | None:
    """The record number of each document in a folder of release 0.2. None if an input is gone."""
    if val is None and not any(entry.rejected for entry in entries):
        train = sum(entry.records for entry in entries if entry.split == "train")
        total = sum(entry.records for entry in entries)
        return range(train) if split == "train" else range(train, total)
    if (corpus := inputs()) is None:
        return None
    found = array("q")
    with corpus:
        for chunk in corpus.read(corpus.ledger()):
            # Only the start of a long document decides its split.
            if chunk.fragment in ("middle", "last"):
                continue
            for record, text in zip(chunk.own_records(), chunk.records, strict=True):
                is_val = is_held_out(text, val) if val else chunk.split == "val"
                if is_val == (split == "val"):
                    found.append(record)
    return np.array(found, np.int64)


def files_of_split(files: list[AnyPath], split: str, is_folder: bool) -> list[AnyPath]:
    """The files that release 0.2 took for a split, in its order. Its loader states count them."""
    splits: dict[str, list[AnyPath]] = {}
    for file in sorted(files, key=str):
        words = re.split("[^a-z]+", file.name.lower())
        named = [_SPLIT_WORDS_OF_0_2[word] for word in words if word in _SPLIT_WORDS_OF_0_2]
        splits.setdefault(named[-1] if named else "train", []).append(file)
    if len(splits) == 1 and not is_folder:
        return next(iter(splits.values()))
    return splits.get(split, [])
