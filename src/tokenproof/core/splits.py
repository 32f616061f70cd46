"""What a file's name says about its split. `prepare`, `load` and `verify` all ask here."""

import re
from itertools import takewhile
from typing import NamedTuple

_SPLITS = {
    "train": re.compile("train(ing)?(set)?"),
    "val": re.compile("(val|valid|validation|dev|eval|evaluation|heldout|holdout)(set)?"),
    "test": re.compile("test(set)?"),
}
_ANY_SPLIT = re.compile("train|val|dev|h[eo]ld|test", re.IGNORECASE)
SPLIT_ORDER = list(_SPLITS)
# Words that tools add to any name, and that say nothing about what the file holds.
_FILLER = re.compile(
    "of|part|shard|chunk|split|set|data|text|content|document|sentence|tokens|ids|bpe|raw"
    "|bin|idx|ds|npy|jsonl?|ndjson|parquet|arrow|csv|tsv|txt|gz|zstd?|bz|xz|"
)
_HASH = re.compile(r"\b(?=[a-f]*\d)[0-9a-f]{8,}\b")


class NamedSplit(NamedTuple):
    split: str
    # The name's other words, such as ("fineweb",) for fineweb_val_000000.bin.
    topic: tuple[str, ...]
    # Whether the split's word comes after all of those, as it does when a tool appends it.
    is_last: bool


def splits_named(paths: list[str]) -> list[NamedSplit | None]:
    """What each path says. Folders that all of them share say nothing about any one."""
    folders = (
        zip(*(path.split("/")[:-1] for path in (min(paths), max(paths))), strict=False)
        if paths
        else ()
    )
    shared = sum(len(ours) + 1 for ours, _ in takewhile(lambda pair: pair[0] == pair[1], folders))
    return [_split_named(path[shared:]) for path in paths]


def _split_named(path: str) -> NamedSplit | None:
    """The last split word in the file's name decides, or else in the nearest folder's of `path`."""
    if not _ANY_SPLIT.search(path):  # A corpus may have a million files.
        return None
    for name in reversed(path.lower().split("/")):
        name = re.sub("(held|hold)[-_ ]out", r"\1out", _HASH.sub("", name))
        words = [word for word in re.split("[^a-z]+", name) if not _FILLER.fullmatch(word)]
        for place in reversed(range(len(words))):
            for split, pattern in _SPLITS.items():
                if pattern.fullmatch(words[place]):
                    topic = (*words[:place], *words[place + 1 :])
                    return NamedSplit(split, topic, place == len(words) - 1)
    return None


def numeric_order(path: object) -> tuple[list[str], str]:
    """A sort key that puts shard_2 before shard_10."""
    parts = re.split(r"(\d+)", str(path))
    return [part.zfill(30) if part.isdigit() else part for part in parts], str(path)
