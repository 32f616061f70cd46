"""Telling a file's split from its name. `prepare`, `load` and `verify` share these rules."""

import hashlib
import os
import re
from typing import NamedTuple

_SPLITS = {
    "train": re.compile("train(ing)?(set)?"),
    "val": re.compile("(val|valid|validation|dev|eval|evaluation|heldout|holdout)(set)?"),
    "test": re.compile("test(ing)?(set)?"),
}
# A long document is never in memory whole, so its start alone decides its split.
HASHED_CHARACTERS = 65_536
_HELD_OUT_SUFFIX = re.compile(r"^((?:val|test)(?:_\d+)?)\.heldout$")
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
    word: str
    # The name's other words, such as ("fineweb",) for fineweb_val_000000.bin.
    topic: tuple[str, ...]
    # Whether the split's word comes after all of those, as it does when a tool appends it.
    is_last: bool


def splits_named(paths: list[str]) -> list[NamedSplit | None]:
    """The split that each path names. Folders that all paths share are ignored."""
    shared = os.path.commonprefix(paths).rfind("/") + 1  # noqa: RUF071
    return [split_named(path[shared:]) for path in paths]


def split_named(path: str) -> NamedSplit | None:
    """Find the last split word in the file's name, or else in the nearest folder with one."""
    if not _ANY_SPLIT.search(path):  # A quick test first: there may be a million files.
        return None
    for name in reversed(path.split("/")):
        # In the datatrove layout, both our val and our test files end in .heldout.
        words = topic_of(_HELD_OUT_SUFFIX.sub(r"\1", name))
        for place, word in reversed(list(enumerate(words))):
            for split, pattern in _SPLITS.items():
                if pattern.fullmatch(word):
                    topic = (*words[:place], *words[place + 1 :])
                    return NamedSplit(split, word, topic, place == len(words) - 1)
    return None


def topic_of(name: str) -> tuple[str, ...]:
    """The words of a name, without numbers, hashes and filler."""
    name = _HASH.sub("", name.lower())
    name = re.sub("(held|hold)[-_ ]out", r"\1out", name)
    return tuple(word for word in re.split("[^a-z]+", name) if not _FILLER.fullmatch(word))


def numeric_order(path: object) -> tuple[list[str], str]:
    """A sort key that puts shard_2 before shard_10."""
    parts = re.split(r"(\d+)", str(path))
    return [part.zfill(30) if part.isdigit() else part for part in parts], str(path)


def is_held_out(text: str, fraction: float) -> bool:
    """Equal texts land in the same split, wherever and however often they occur."""
    digest = hashlib.sha256(text[:HASHED_CHARACTERS].encode()).digest()
    return int.from_bytes(digest[:8], "big") < fraction * 2**64
