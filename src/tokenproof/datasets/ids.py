"""Datasets of ids, be they token files or chat data, and whether several belong together."""

from collections import Counter
from itertools import pairwise
from typing import TypeAlias

from numpy.typing import DTypeLike

from tokenproof.core.arguments import bad_argument
from tokenproof.core.files import StrPath, system_errors
from tokenproof.core.report import Error
from tokenproof.datasets.chat import CHAT_RECIPES, ChatFolder
from tokenproof.datasets.prepared import PreparedFolder
from tokenproof.datasets.token_folder import TokenFolder
from tokenproof.datasets.tokens import TokenDataset
from tokenproof.jobs.manifest import FILENAME, is_manifest, read_manifest
from tokenproof.storage.paths import AnyPath, as_path

IdDataset: TypeAlias = TokenDataset | ChatFolder


def open_ids(name: StrPath | AnyPath, dtype: DTypeLike | None) -> IdDataset:
    path = as_path(name)
    with system_errors(path):
        manifest = read_manifest(path) if path.is_dir() and is_manifest(path / FILENAME) else None
    if manifest and manifest.recipe in CHAT_RECIPES:
        return ChatFolder.open(path, manifest)
    return TokenDataset.find(path, dtype)


def folders_with_tokenizer(datasets: list[IdDataset]) -> list[TokenFolder | ChatFolder]:
    """The folders of ours that these come from, if they record their tokenizer."""
    folders: list[TokenFolder | ChatFolder] = []
    for dataset in datasets:
        folders += [dataset] if isinstance(dataset, ChatFolder) else dataset.prepared_folders()
    return [folder for folder in folders if folder.has_known_tokenizer]


def require_one_tokenizer(datasets: list[IdDataset]) -> None:
    folders = folders_with_tokenizer(datasets)
    by_hash = {f.manifest.tokenizer and f.manifest.tokenizer.sha256: f for f in folders}
    for first, other in pairwise(by_hash.values()):
        if not _have_same_tokenizer(first, other):
            names = (
                f.manifest.tokenizer.name if f.manifest.tokenizer else "bytes"
                for f in (first, other)
            )
            raise Error(
                "tokenizer-differs",
                f"{first.path} and {other.path} were made with different tokenizers: "
                f"{' and '.join(names)}.",
                hint="Prepare them all with one.",
            )


def _have_same_tokenizer(first: PreparedFolder, other: PreparedFolder) -> bool:
    """Files with different hashes may be one tokenizer, saved twice. That needs both at hand."""
    from tokenproof.encoders.sameness import is_same_tokenizer

    try:
        ours, theirs = first.tokenizer(), other.tokenizer()
    except Error:
        return False
    return ours is not None and theirs is not None and is_same_tokenizer(ours, theirs)


def require_joinable(datasets: list[IdDataset]) -> None:
    """Datasets that are read as one must be of one kind."""
    names = Counter(dataset.path.resolve() for dataset in datasets)
    if (most := names.most_common(1)[0])[1] > 1:
        raise bad_argument(f"{most[0]} is named twice, so all its documents would be repeated.")
    for first, other in pairwise(datasets):
        if type(first) is not type(other):
            cause = f"Of {first.path} and {other.path}, only one is chat data."
            raise Error("files-differ", cause, hint="To train on both, load them with weights.")


def require_one_delimiter(datasets: list[IdDataset]) -> None:
    """A model that is trained on several datasets must learn one sign for a document's end."""
    of_tokens = (dataset for dataset in datasets if isinstance(dataset, TokenDataset))
    folders = [folder for dataset in of_tokens for folder in dataset.prepared_folders()]
    for ours, theirs in pairwise(folders):
        if (ids := (ours.contents.end_id, theirs.contents.end_id))[0] != ids[1]:
            cause = (
                f"{ours.path} and {theirs.path} have different delimiters: {ids[0]} and {ids[1]}."
            )
            raise Error("delimiter-differs", cause, hint="Prepare them all with one.")
