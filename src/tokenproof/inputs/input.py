"""One input: a file, URL or stream that the user named."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from tokenproof.base.files import StrPath, system_errors
from tokenproof.base.findings import Error, Where
from tokenproof.base.storage.paths import AnyPath, file_info, file_stamps

# What a public function takes as its inputs.
Inputs: TypeAlias = StrPath | Iterable[StrPath] | Iterable[Mapping[str, Any]]

STDIN = "<stdin>"
RECORDS = "<records>"


@dataclass(frozen=True)
class Input:
    """Only a regular file has a `size`, and only that can be read twice.

    `base.storage.paths.FileInfo` explains the fields from `path` to `is_sequential`.
    """

    name: str
    split: str
    path: AnyPath | None = None
    size: int | None = None
    stamp: tuple[int, ...] = ()
    identity: int | str | None = None
    is_sequential: bool = False
    records: Iterable[object] | None = field(default=None, compare=False)
    # Its path inside its folder, or inside the folder that all named files share.
    inner_path: str | None = None
    # The folder or glob that gave it, and whether --include or that glob chose this kind of file.
    folder: str | None = None
    is_chosen: bool = False
    # Set in a tree of texts, where a file is a document even if it looks like records.
    is_text: bool = False

    @property
    def file(self) -> AnyPath:
        assert self.path is not None
        return self.path

    @property
    def base_name(self) -> str:
        return os.path.basename(self.name)


def require_unchanged(inputs: Iterable[Input]) -> None:
    files = [each for each in inputs if each.size is not None]
    for each, stamp in zip(files, file_stamps([each.file for each in files]), strict=True):
        if stamp != each.stamp:
            raise Error(
                "input-changed",
                "The file changed while it was being read.",
                Where(each.name),
                "Wait until it is written, then run the same command again.",
            )


def file_input(path: AnyPath, split: str) -> Input:
    with system_errors(path):
        return Input(printable(path), split, *file_info(path))


def printable(path: object) -> str:
    """A name that is not UTF-8 would break every report that holds it."""
    return os.fsencode(str(path)).decode(errors="backslashreplace")
