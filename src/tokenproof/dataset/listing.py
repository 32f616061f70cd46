"""Which of another tool's files hold token ids, and to which split each belongs."""

import re
from collections.abc import Iterable

from tokenproof.base.findings import Error, Finding, Where
from tokenproof.base.splits import (
    SPLIT_ORDER,
    NamedSplit,
    numeric_order,
    split_named,
    splits_named,
    topic_of,
)
from tokenproof.base.storage.paths import AnyPath, head_of, members
from tokenproof.base.wording import listing
from tokenproof.dataset.layouts import megatron
from tokenproof.dataset.layouts.table import id_suffixes

# Megatron and GPT-NeoX cache the order of their samples beside the data.
_SAMPLE_MAP = re.compile(r"(_indexmap_.*_idx|_(doc|sample|shuffle)_idx|Dataset-.*_index)\.npy$")
_OFTEN_TOPICS = ("test", "dev", "eval")


def data_file(path: AnyPath) -> AnyPath:
    """The file of ids that `path` refers to. It may name an index, a metadata file or a prefix."""
    if path.suffix in (".index", ".metadata"):
        return path.with_suffix("")
    if path.suffix == ".idx" or (path.is_file() and head_of(path).startswith(megatron.MAGIC)):
        return path.with_suffix(".bin")
    return path.with_name(f"{path.name}.bin") if _is_prefix(path) else path


def files_by_split(files: list[AnyPath]) -> dict[str, list[AnyPath]]:
    """Group the files into splits by their names, each in numeric order."""
    files = [file for file in files if not _SAMPLE_MAP.search(file.name)] or files
    splits: dict[str, list[AnyPath]] = {split: [] for split in SPLIT_ORDER}
    for file, named in _named(sorted(files, key=numeric_order)).items():
        splits[named.split if named else "train"].append(file)
    return {split: own for split, own in splits.items() if own}


def doubtful_splits(splits: dict[str, list[AnyPath]]) -> list[Finding]:
    """Warn about names such as dev_docs.bin, where "dev" may be a topic and not a split."""
    if "train" not in splits or len(splits) == 1:
        return []
    named = _named(file for files in splits.values() for file in files)
    topics = {topic_of(file.name) for file, each in named.items() if each is None}
    topics |= {each.topic for each in named.values() if each and each.split == "train"}
    doubtful = [file.name for file, each in named.items() if each and _is_doubtful(each, topics)]
    if not doubtful:
        return []
    message = (
        f"It is not clear whether these are held out, or only about such a topic: "
        f"{listing(doubtful)}."
    )
    hint = "They were taken as held out. If they are training data, rename them."
    return [Finding("split-guessed", "warning", message, hint=hint)]


def require_clear_splits(splits: dict[str, list[AnyPath]], hint: str) -> None:
    for doubt in doubtful_splits(splits):
        raise Error(doubt.code, doubt.message, hint=hint)


def plain_split(file: AnyPath) -> str | None:
    """The split that the name of a file or its folder clearly states, if any."""
    own, folder = split_named(file.name), split_named(file.parent.name)
    if own and (own.split == "train" or own.is_last or not split_named("_".join(own.topic))):
        return own.split
    return folder.split if folder and not folder.topic else None


def _is_doubtful(named: NamedSplit, training_topics: set[tuple[str, ...]]) -> bool:
    if named.split == "train" or not named.topic or named.topic in training_topics:
        return False
    also_trained = split_named("_".join(named.topic))
    return bool(also_trained) or not named.is_last or named.word.startswith(_OFTEN_TOPICS)


def files_of_ids(path: AnyPath) -> list[AnyPath]:
    """The files of ids that a folder, a glob or a single name refers to."""
    if path.is_file() or _is_prefix(path):
        return [data_file(path)]
    if found := {data_file(file) for file in members(path) if file.name.endswith(id_suffixes())}:
        return list(found)
    if path.is_dir():
        hint = "A folder needs a manifest, or .bin, .ds or .npy files."
        raise Error("not-a-dataset", "There are no token files here.", Where(str(path)), hint)
    raise Error("input-missing", "No such file or folder.", Where(str(path)), "Check the path.")


def _named(files: Iterable[AnyPath]) -> dict[AnyPath, NamedSplit | None]:
    files = list(files)
    return dict(zip(files, splits_named(list(map(str, files))), strict=True))


def _is_prefix(path: AnyPath) -> bool:
    return not path.exists() and any(
        path.with_name(f"{path.name}.{end}").exists() for end in ("bin", "idx")
    )
