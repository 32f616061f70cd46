"""Making sure that the files of --list and --html never overwrite data."""

import os
from collections.abc import Callable, Iterable
from contextlib import suppress

from tokenproof.base.files import system_errors
from tokenproof.base.findings import Error, Where
from tokenproof.base.hints import Hint, subject
from tokenproof.base.storage.paths import AnyPath, head_of
from tokenproof.jobs.manifest import FILENAME, is_manifest, read_manifest

_HEAD_BYTES = 1 << 16
_KINDS = {"--list": "a document list", "--html": "a page that tokenproof wrote"}


def require_replaceable(
    path: AnyPath, flag: str, is_ours: Callable[[bytes], bool], inputs: Iterable[object]
) -> None:
    """Raise unless `path` is new, empty, or what this flag wrote before, by its first bytes.

    `inputs` are the command's other arguments, of which only the paths count.
    """
    with system_errors(path):
        if not (path.is_file() or path.is_dir()):
            return
        if _is_among(path, inputs) or _is_listed(path):
            cause = "This is an input of the command, or part of a dataset."
        elif path.is_dir() or ((head := head_of(path, _HEAD_BYTES)) and not is_ours(head)):
            cause = f"This is there already, and is not {_KINDS[flag]}."
        else:
            return
    raise Error("bad-argument", cause, Where(str(path)), Hint("Give {} a new name.", subject(flag)))


def _is_among(path: AnyPath, inputs: Iterable[object]) -> bool:
    for each in inputs:
        if isinstance(each, list | tuple) and _is_among(path, each):
            return True
        if isinstance(each, str | os.PathLike):
            with suppress(OSError, ValueError):
                if str(each) == str(path) or os.path.samefile(each, str(path)):
                    return True
    return False


def _is_listed(path: AnyPath) -> bool:
    folder = path.resolve().parent
    if not is_manifest(folder / FILENAME):
        return False
    return any(entry.name == path.resolve().name for entry in read_manifest(folder).outputs)
