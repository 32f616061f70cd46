"""One input, and whether it is still as it was found."""

import os
import stat
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from tokenproof.core.files import StrPath, system_errors
from tokenproof.core.report import Error, Where
from tokenproof.storage.paths import AnyPath, file_stamps, stamp_of
from tokenproof.storage.remote import RemotePath

Inputs: TypeAlias = StrPath | Iterable[StrPath] | Iterable[Mapping[str, Any]]

STDIN = "<stdin>"
RECORDS = "<records>"


@dataclass(frozen=True)
class Source:
    """One input. Only a regular file has a `size`, and only that can be read twice."""

    name: str
    split: str
    path: AnyPath | None = None
    size: int | None = None
    # Size, times and inode when it was found, to notice a change during the run.
    stamp: tuple[int, ...] = ()
    records: Iterable[object] | None = field(default=None, compare=False)
    # Whether its server can only give it from the start.
    is_sequential: bool = False

    @property
    def file(self) -> AnyPath:
        assert self.path is not None
        return self.path


def require_unchanged(sources: Iterable[Source]) -> None:
    files = [source for source in sources if source.size is not None]
    for source, stamp in zip(files, file_stamps([source.file for source in files]), strict=True):
        if stamp != source.stamp:
            raise Error(
                "input-changed",
                "The file changed while it was being read.",
                Where(source.name),
                "Wait until it is written, then run the same command again.",
            )


def file_source(path: AnyPath, split: str) -> Source:
    with system_errors(path):
        if isinstance(path, RemotePath):
            file = path.looked_up()
            known = file.stat()
            size = known.st_size if known.st_size >= 0 else None
            return Source(str(path), split, file, size, stamp_of(known), None, known.is_sequential)
        status = path.stat()
    size = status.st_size if stat.S_ISREG(status.st_mode) else None
    return Source(printable(path), split, path.absolute(), size, stamp_of(status))


def printable(path: object) -> str:
    """A name that is not UTF-8 would break every report that holds it."""
    return os.fsencode(str(path)).decode(errors="backslashreplace")
