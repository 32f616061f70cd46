"""From what the user named to the list of things to read."""

import glob
import os
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from itertools import chain, islice
from pathlib import Path

from tokenproof.core.arguments import bad_argument
from tokenproof.core.files import system_errors
from tokenproof.core.findings import Error, Finding, Where
from tokenproof.core.hints import Hint
from tokenproof.core.wording import clip, count, listing
from tokenproof.records.input import RECORDS, STDIN, Input, Inputs, file_input, printable
from tokenproof.records.local import rows_of
from tokenproof.records.selection import Selection
from tokenproof.records.side_files import is_log, is_side_file, is_side_folder
from tokenproof.storage.paths import AnyPath, as_path, is_url, name_within
from tokenproof.storage.remote import WEB, RemotePath

_WILDCARD = re.compile(r"[*?\[]")
# As the value of --include, it says that every file is meant, just as naming each would.
EVERY_FILE = "*"


@dataclass(frozen=True)
class _Folder:
    """A folder that the user named, or the one at which a glob begins."""

    name: str
    root: AnyPath
    selection: Selection
    # The part of the glob that follows `root`.
    pattern: str = ""
    takes_logs: bool = False

    def leaves_out(self, name: str, is_file: bool) -> bool:
        """A side file is read only if a glob asks for its kind, as '*.log' and '.config/*' do."""
        is_side = is_side_file if is_file else is_side_folder
        if not is_side(name) or (self.takes_logs and is_log(name)):
            return False
        parts = "/".join([self.pattern, *self.selection.include]).split("/")
        return not any(is_side(part) and fnmatchcase(name, part) for part in parts)


class Discovery:
    """Expands folders and globs, and remembers what it passed over.

    `is_output` says whether a file or folder is something that a run of ours wrote.
    """

    def __init__(
        self,
        output: AnyPath | None = None,
        is_output: Callable[[AnyPath], bool] = lambda _: False,
        selection: Selection | None = None,
    ) -> None:
        self.inputs: list[Input] = []
        self.passed_over: dict[AnyPath, None] = {}
        self._output = output and output.resolve()
        self._is_output = is_output
        self._selection = selection or Selection()

    def add(self, inputs: Inputs, split: str) -> None:
        if isinstance(inputs, str | os.PathLike):
            inputs = [inputs]
        inputs = rows_of(inputs)
        if isinstance(inputs, Mapping | bytes) or not _can_iterate(inputs):
            raise bad_argument(
                f"The inputs must be paths or records, not a {type(inputs).__name__}.",
                "Pass a list of dicts, or one split of a dataset, such as dataset['train'].",
            )
        rest = iter(inputs)
        first = list(islice(rest, 1))
        if first and isinstance(first[0], str | os.PathLike):
            for item in chain(first, rest):
                self._add_named(item, split)
        else:
            self.inputs.append(Input(RECORDS, split, records=chain(first, rest)))

    def findings(self) -> list[Finding]:
        found = list(self._selection.findings())
        if self.passed_over:
            names = listing(dict.fromkeys(printable(path.name) for path in self.passed_over))
            paths = count(len(self.passed_over), "path")
            message = f"Passed over {paths} without documents: {names}."
            hint = "Name a file itself to read it."
            found.append(Finding("passed-over", "note", message, hint=hint))
        return found

    def _add_named(self, item: object, split: str) -> None:
        if not isinstance(item, str | os.PathLike):
            raise bad_argument("The inputs mix paths and records.", "Pass one kind only.")
        name = os.fspath(item)
        if name == "-":
            if any(each.name == STDIN for each in self.inputs):
                raise bad_argument("Standard input is named twice, but can be read only once.")
            self.inputs.append(Input(STDIN, split))
            return
        if not (is_url(name) or os.path.lexists(name) or "\0" in name):
            name = os.path.expanduser(name)
        path = as_path(name) if is_url(name) else Path(name)
        with system_errors(path):
            if folder := self._as_folder(name, path):
                self.inputs += self._inputs_in(folder, split)
                return
            is_web = isinstance(path, RemotePath) and path.scheme in WEB
            if not is_web and self._is_output(path):
                cause = "This file is part of the output."
                hint = "Leave it out, or write to another folder."
                raise Error("input-is-output", cause, Where(str(path)), hint)
            self.inputs.append(file_input(path, split))

    def _as_folder(self, name: str, path: AnyPath) -> _Folder | None:
        """None for a file."""
        if isinstance(path, RemotePath):
            if path.scheme in WEB or path.is_file():
                return None
            if path.is_dir() or not _WILDCARD.search(path.url):
                return _Folder(str(path), path, self._selection)
            base = RemotePath(_WILDCARD.split(path.url)[0]).parent
            return _Folder(str(path), base, self._selection, name_within(base, path))
        if os.path.isdir(name):
            return _Folder(name, path, self._selection)
        if os.path.exists(name):
            return None
        if not _WILDCARD.search(name):
            hint = "Check the path. From Python, pass text as [{'text': ...}]."
            raise Error("input-missing", "No such file or folder.", Where(_shown(name)), hint)
        fixed = next(n for n, part in enumerate(path.parts) if _WILDCARD.search(part))
        root = Path(*path.parts[:fixed])
        return _Folder(name, root, self._selection, "/".join(path.parts[fixed:]))

    def _inputs_in(self, folder: _Folder, split: str) -> list[Input]:
        attempts = [folder, replace(folder, takes_logs=True)]  # A corpus may be nothing but logs.
        if split != "train":  # The globs may have been written to keep these out of training.
            attempts.append(replace(folder, selection=Selection()))
        for attempt in attempts:
            if inputs := list(self._chosen(attempt, split)):
                return inputs
        hint = "Hidden files, READMEs and metadata are read only when named one by one."
        if folder.selection.is_given:
            hint = Hint(
                "Check {--include} and {--ignore}, which match a file's path inside the folder."
            )
        cause = "There are no data files here."
        raise Error("input-missing", cause, Where(_shown(folder.name)), hint)

    def _chosen(self, folder: _Folder, split: str) -> Iterator[Input]:
        for path in dict.fromkeys(self._files_in(folder)):
            inner = name_within(folder.root, path)
            globs = folder.selection.including(inner)
            if folder.selection.include and not globs:
                continue
            self.passed_over.pop(path, None)
            is_meant = EVERY_FILE in globs or inner in globs
            found_by = None if is_meant else "/".join([printable(folder.name), *globs[:1]])
            yield replace(file_input(path, split), inner_path=printable(inner), found_by=found_by)

    def _files_in(self, folder: _Folder) -> Iterator[AnyPath]:
        if isinstance(folder.root, RemotePath):
            yield from self._remote_files(folder, folder.root)
        elif not folder.pattern:
            yield from self._walk(folder, folder.root, ())
        else:
            matched = glob.glob(folder.name, recursive=True, include_hidden=True)
            for path in sorted(map(Path, matched)):
                depths = range(len(folder.root.parts) + 1, len(path.parts) + 1)
                if not any(self._skips(folder, Path(*path.parts[:depth])) for depth in depths):
                    yield from self._walk(folder, path, ()) if path.is_dir() else [path]

    def _walk(self, folder: _Folder, inner: Path, above: tuple[Path, ...]) -> Iterator[Path]:
        real = inner.resolve()
        if real in above:  # A link leads back to a folder that is being read.
            return
        for path in sorted(inner.iterdir(), key=lambda entry: entry.name):
            if not self._skips(folder, path):
                yield from self._walk(folder, path, (*above, real)) if path.is_dir() else [path]

    def _skips(self, folder: _Folder, path: Path) -> bool:
        if folder.selection.ignores(name_within(folder.root, path)):
            return True
        is_folder = path.is_dir()
        if is_folder:
            is_no_input = self._output == path.resolve() != folder.root.resolve()
        else:  # A socket, a pipe or a device. A broken link is kept, to be reported.
            is_no_input = not path.is_file() and path.exists()
        if is_no_input or folder.leaves_out(path.name, not is_folder) or self._is_output(path):
            self.passed_over[path] = None
            return True
        return False

    def _remote_files(self, folder: _Folder, root: RemotePath) -> Iterator[RemotePath]:
        tops = root.glob(folder.pattern) if folder.pattern else [root]
        found = {file for top in tops for file in ([top] if top.known else top.files_below())}
        with_manifest = [file.parent for file in found if file.name == "manifest.json"]
        outputs = [*filter(self._is_output, with_manifest), self._output]
        prefixes = tuple(f"{output}/" for output in outputs if output != root)
        for file in sorted(found, key=lambda file: file.url.split("/")):
            inner = name_within(root, file)
            if folder.selection.ignores(inner):
                continue
            *above, name = inner.split("/")
            is_side = folder.leaves_out(name, True) or any(
                folder.leaves_out(each, False) for each in above
            )
            if is_side or str(file).startswith(prefixes) or self._is_output(file):
                self.passed_over[file] = None
            else:
                yield file


def _can_iterate(value: object) -> bool:
    return hasattr(value, "__iter__") or hasattr(value, "__getitem__")


def _shown(name: str) -> str:
    return clip(printable(name), 300)
