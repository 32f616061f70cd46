"""Any token dataset by its path, be it a folder of ours or another tool's files."""

from dataclasses import dataclass, field, replace

from numpy.typing import DTypeLike

from tokenproof.core.files import StrPath, system_errors
from tokenproof.core.report import Error, Where
from tokenproof.core.splits import split_named
from tokenproof.datasets.token_folder import TokenFolder
from tokenproof.jobs.manifest import FILENAME, is_manifest
from tokenproof.jobs.workspace import WORK
from tokenproof.layouts.foreign import Widths, open_files
from tokenproof.layouts.layout import narrowest_dtype
from tokenproof.layouts.listing import data_file, files_as_in_0_2, find_splits
from tokenproof.layouts.stored import StoredTokens, damaged
from tokenproof.layouts.width import as_dtype
from tokenproof.storage.paths import AnyPath, as_path


@dataclass(frozen=True)
class TokenDataset:
    """Token files by split. `folder` is set if they are ours, and `files` if they are not.

    No file is opened until its split is, so one damaged split does not hide the others.
    """

    path: AnyPath
    splits: list[str]
    folder: TokenFolder | None = None
    files: dict[str, list[AnyPath]] = field(default_factory=dict)
    widths: Widths = field(default_factory=Widths)

    @classmethod
    def find(cls, name: StrPath | AnyPath, dtype: DTypeLike | None = None) -> "TokenDataset":
        path = as_path(name)
        given = None if dtype is None else as_dtype(dtype)
        with system_errors(path):
            if ours := _ours(path):
                folder, splits = ours
                if given is not None and given.itemsize != as_dtype(folder.contents.dtype).itemsize:
                    cause = f"The manifest records {folder.contents.dtype} ids, not {given.name}."
                    raise damaged(path, "wrong-width", cause, "Leave out --dtype.")
                return cls(path, splits, folder)
            files = find_splits(path)
            dataset = cls(path, list(files), None, files, Widths(given))
            recorded = {folder.contents.dtype for folder in dataset.prepared_folders()}
        if len(recorded) != 1:
            return dataset
        return replace(dataset, widths=Widths(given, as_dtype(recorded.pop())))

    def as_tokens(self, dtype: DTypeLike | None) -> "TokenDataset":
        return self

    def suggesting(self, vocabulary_size: int | None) -> "TokenDataset":
        """Fall back on the width that a vocabulary needs, where the bytes do not show one."""
        if vocabulary_size is None:
            return self
        suggested = narrowest_dtype(vocabulary_size, is_bytes=vocabulary_size == 256)
        return replace(self, widths=Widths(self.widths.given, suggested))

    def as_in_0_2(self, split: str) -> "TokenDataset":
        """With the files that release 0.2 read for this split, in its order."""
        files = [] if self.folder else files_as_in_0_2(self.path, split)
        return replace(self, splits=[split], files={split: files}) if files else self

    def prepared_folders(self) -> list[TokenFolder]:
        """The folders of ours that its files come from."""
        if self.folder:
            return [self.folder]
        files = [file for own in self.files.values() for file in own]
        parents = [each for each in {f.parent: 0 for f in files} if is_manifest(each / FILENAME)]
        return list(map(TokenFolder.open, parents))

    def split_name(self, wanted: str) -> str:
        """Files that were named one by one are what is wanted, whatever they are called."""
        if len(self.splits) == 1 and not self.path.is_dir():
            return self.splits[0]
        if wanted not in self.splits:
            message = f"There is no split {wanted!r}, only {' and '.join(self.splits)}."
            hint = "A validation split comes from --val or --val-input."
            raise Error("split-missing", message, Where(str(self.path)), hint)
        return wanted

    def require_split(self, wanted: str | None) -> None:
        """Raise if a file or a glob was named, and its names contradict the split asked for."""
        if wanted is None or self.path.is_dir() or len(self.splits) > 1:
            return
        said = self.splits[0] if self.folder else _plain_split(self.files[self.splits[0]])
        # A glob stands for a dataset, whose files without a split word are its training data.
        said = said or (None if data_file(self.path).is_file() else self.splits[0])
        if said not in (None, wanted):
            cause = f"The split {wanted!r} was asked for, but this is {said} data."
            hint = "Name the folder or that split's files, or leave out --split."
            raise Error("split-missing", cause, Where(str(self.path)), hint)

    def open(self, split: str) -> StoredTokens:
        with system_errors(self.path):
            if self.folder:
                return self.folder.split(split)
            return open_files(self.files[split], self.widths)


def _plain_split(files: list[AnyPath]) -> str | None:
    """The split that the name of the first file or its folder leaves no doubt about."""
    own, folder = split_named(files[0].name), split_named(files[0].parent.name)
    if own and (own.split == "train" or own.is_last or not split_named("_".join(own.topic))):
        return own.split
    return folder.split if folder and not folder.topic else None


def _ours(path: AnyPath) -> tuple[TokenFolder, list[str]] | None:
    """Our folder, or one of its splits if `path` is a file that its manifest lists."""
    if path.is_dir():
        # Only tokenproof writes these, so without a manifest the output is unfinished.
        signs = (path / WORK, path / "train.bin.index", path / "tokens_train.index")
        if is_manifest(path / FILENAME) or any(sign.exists() for sign in signs):
            if not (path / FILENAME).exists():
                cause = "There is no manifest, so this is not a whole output."
                hint = "Prepare it again with --overwrite, or name a file to check it alone."
                raise damaged(path, "manifest-missing", cause, hint)
            folder = TokenFolder.open(path)
            return folder, list(folder.contents.splits)
    elif is_manifest(path.parent / FILENAME):
        folder, name = TokenFolder.open(path.parent), data_file(path).name
        for split in folder.contents.splits:
            names = [entry.name for entry in folder.outputs(split)]
            # One shard of several is not the split.
            if [other for other in names if other.endswith((".bin", ".ds", ".heldout"))] == [name]:
                return folder, [split]
    return None
