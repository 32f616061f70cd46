"""Data that earlier releases stored. All that knows how they differed from today's is here."""

import re
from array import array
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from tokenproof.core.splits import is_held_out
from tokenproof.records import ambiguities
from tokenproof.records.corpus import Corpus
from tokenproof.storage.paths import AnyPath

if TYPE_CHECKING:
    from tokenproof.jobs.manifest import InputEntry, Manifest

# The setting under which inputs are read as releases up to 0.3 read them.
OLD_READING = "old_reading"
_SPLIT_WORDS_OF_0_2 = {"train": "train", "test": "test"}
_SPLIT_WORDS_OF_0_2 |= dict.fromkeys(["val", "valid", "validation", "dev"], "val")


def upgrade(manifest: "Manifest") -> None:
    """Add what today's manifest would say."""
    if manifest.is_converted and re.match(r"tokenproof 0\.[34]\.", manifest.written_by):
        manifest.contents["allow_cut"] = True  # It may have been given, and was not recorded.
    if not re.match(r"tokenproof 0\.[123]\.", manifest.written_by):
        return
    manifest.settings[OLD_READING] = True
    origins = manifest.contents.get("origins")
    for origin in origins if isinstance(origins, list) else ():
        if isinstance(origin, dict) and isinstance(origin.get("options"), dict):
            origin["options"][OLD_READING] = True
    if manifest.recipe == "tokens":
        # Release 0.2 named the reference only if it was also the engine.
        engine = str(manifest.contents.get("engine"))
        manifest.contents.setdefault("reference", engine if "tokenizers " in engine else None)


def outdated_files(manifest: "Manifest") -> list[str]:
    """Why today's release would write other files, as phrases."""
    names = (entry.name for entry in manifest.outputs)
    exposed = [name for name in names if name.endswith(".ds") and not name.startswith("train")]
    return [f"datatrove's reader would train on its {name}" for name in exposed[:1]]


def changed_outputs(old: "Manifest", new: "Manifest") -> list[str]:
    """How a chat folder of release 0.3 differs from what today's rules give, as phrases."""
    if not (old.settings.get(OLD_READING) and old.recipe == "chat"):
        return []
    hashes = {entry.name: entry.sha256 for entry in new.outputs}
    # The causes in the list of bad records are worded anew.
    outputs = (entry for entry in old.outputs if entry.name != "rejected.jsonl")
    changed = [entry.name for entry in outputs if entry.sha256 != hashes.get(entry.name)]
    return [f"{old.written_by} made it, and today's rules give another {n}" for n in changed[:1]]


def outdated_reading(manifest: "Manifest", corpus: Corpus) -> list[str]:
    """Read an older folder's inputs by today's rules, which may refuse them or differ."""
    if not manifest.settings.get(OLD_READING) or manifest.is_converted:
        return []
    ledger = corpus.ledger()
    for _ in corpus.read(ledger):
        pass
    if any(finding.code == ambiguities.LONE_CR for finding in ledger.findings()):
        return [f"{manifest.written_by} made it, which did not take a lone CR for a line break"]
    return []


def records_of_split(
    entries: "list[InputEntry]", split: str, val: float | None, inputs: Callable[[], Corpus | None]
) -> range | NDArray[np.int64] | None:
    """The record of each document in a folder of 0.2. None if that takes an input which is gone."""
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
