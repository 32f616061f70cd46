"""From what the user named to the list of things to read."""

import glob
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import chain, islice
from pathlib import Path

from tokenproof.core.arguments import bad_argument
from tokenproof.core.files import system_errors
from tokenproof.core.report import Error, Finding, Where
from tokenproof.core.wording import clip, count, listing
from tokenproof.records.doubts import held_out_names, repeated_files, side_files
from tokenproof.records.input import RECORDS, STDIN, Input, Inputs, file_input, printable
from tokenproof.records.iterables import rows_of
from tokenproof.storage.paths import AnyPath, as_path, is_url, name_within
from tokenproof.storage.remote import WEB, RemotePath

_WILDCARD = re.compile(r"[*?\[]")
_NOT_DATA = re.compile(
    r"""
    \..* | ~\$.* | __macosx | __pycache__ | thumbs\.db | desktop\.ini
    | (readme|licen[cs]e|dataset_card)([-_.][a-z]{2}([-_][a-z]{2})?)?(\.(md|txt|rst|html))?
    | citation\.cff
    | (dataset_infos?|dataset_dict|state|dataset-metadata|croissant)\.json
    | _success | _committed_.*
    | _(common_)?metadata | (md5|sha\d+)sums(\.txt)? | .*\.(md5|sha256|crc)
    | cache-[0-9a-f]{16}.*\.arrow
    """,
    re.IGNORECASE | re.VERBOSE | re.DOTALL,
)


def is_metadata(name: str) -> bool:
    return bool(_NOT_DATA.fullmatch(name))


class Discovery:
    """Expands folders and globs, and remembers what it passed over.

    `is_output` says whether a file or folder is something that a run of ours wrote.
    """

    def __init__(
        self, output: AnyPath | None = None, is_output: Callable[[AnyPath], bool] = lambda _: False
    ) -> None:
        self.inputs: list[Input] = []
        self._output = output and output.resolve()
        self._is_output = is_output
        # The inputs that a folder or a glob brought in, and that the user may never have seen.
        self._expanded: list[Input] = []
        self._passed_over: dict[AnyPath, None] = {}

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
        found = []
        if skipped := self._passed_over:
            message = f"Passed over {count(len(skipped), 'path')} that hold no documents: "
            message += f"{listing(dict.fromkeys(printable(path.name) for path in skipped))}."
            hint = "Name a file itself to read it."
            found.append(Finding("passed-over", "note", message, hint=hint))
        for path in skipped:
            if path.name == "dataset_dict.json":
                message = "This saved dataset has several splits, and all of them were read."
                hint = "To keep them apart, name the folder of each."
                where = Where(printable(path.parent))
                found.append(Finding("splits-mixed", "warning", message, where, hint=hint))
        doubts = (
            held_out_names(self.inputs),
            side_files(self._expanded),
            repeated_files(self.inputs),
        )
        has_said = any(finding.code == "splits-mixed" for finding in found)
        return found + list(chain(*doubts[has_said:]))

    def _add_named(self, item: object, split: str) -> None:
        if not isinstance(item, str | os.PathLike):
            raise bad_argument("The inputs mix paths and records.", "Pass one kind only.")
        name = os.fspath(item)
        if name == "-":
            if any(each.name == STDIN for each in self.inputs):
                raise bad_argument("Standard input is named twice, but can be read only once.")
            self.inputs.append(Input(STDIN, split))
            return
        place = as_path(name) if is_url(name) else name
        with system_errors(place):
            found = (
                self._expand_url(place)
                if isinstance(place, RemotePath)
                else self._expand(str(place))
            )
            inputs = [file_input(path, split) for path in found]
        self.inputs += inputs
        self._expanded += inputs if len(inputs) > 1 else []

    def _expand_url(self, url: RemotePath) -> Sequence[AnyPath]:
        if url.scheme in WEB or url.is_file():
            return [self._named(url)]
        is_pattern = bool(_WILDCARD.search(url.url)) and not url.is_dir()
        root = RemotePath(_WILDCARD.split(url.url)[0]).parent if is_pattern else url
        tops = url.matches() if is_pattern else [url]
        found = {file for top in tops for file in ([top] if top.known else top.files_below())}
        outputs = [
            f.parent for f in found if f.name == "manifest.json" and self._is_output(f.parent)
        ]
        skipped = tuple(f"{folder}/" for folder in (*outputs, self._output) if folder != root)
        files = []
        for file in sorted(found, key=lambda file: file.url.split("/")):
            is_data = not any(map(is_metadata, name_within(root, file).split("/")))
            if is_data and not str(file).startswith(skipped) and not self._is_output(file):
                files.append(file)
            else:
                self._passed_over[file] = None
        if not files:
            hint = "Check the URL. READMEs and metadata are read only when named one by one."
            raise Error("input-missing", "There are no data files here.", Where(str(url)), hint)
        return files

    def _named(self, path: AnyPath) -> AnyPath:
        if not (isinstance(path, RemotePath) and path.scheme in WEB) and self._is_output(path):
            hint = "Leave it out, or write to another folder."
            raise Error(
                "input-is-output", "This file is part of the output.", Where(str(path)), hint
            )
        return path

    def _expand(self, name: str) -> Sequence[AnyPath]:
        if not os.path.lexists(name):
            name = os.path.expanduser(name) if "\0" not in name else name
        path = Path(name)
        if os.path.isdir(name):
            files, kind = list(self._walk(path, path.resolve(), ())), "folder holds"
        elif os.path.exists(name):
            return [self._named(path)]
        elif _WILDCARD.search(name):
            files, kind = self._match(name), "pattern matches"
        else:
            hint = "Check the path. From Python, pass text as [{'text': ...}]."
            raise Error("input-missing", "No such file or folder.", Where(_shown(name)), hint)
        if not files:
            hint = "Hidden files, READMEs and metadata are read only when named one by one."
            raise Error("input-missing", f"This {kind} no data files.", Where(_shown(name)), hint)
        return files

    def _match(self, pattern: str) -> list[Path]:
        parts = Path(pattern).parts
        fixed = next(n for n, part in enumerate(parts) if _WILDCARD.search(part))
        root = Path(*parts[:fixed]).resolve()
        files: list[Path] = []
        hidden = any(part.startswith(".") for part in parts[fixed:])
        for path in sorted(map(Path, glob.glob(pattern, recursive=True, include_hidden=True))):
            above = (Path(*path.parts[:depth]) for depth in range(fixed + 1, len(path.parts) + 1))
            if any(self._passes_over(step, root, hidden) for step in above):
                continue
            files += self._walk(path, root, ()) if path.is_dir() else [path]
        return list(dict.fromkeys(files))

    def _walk(self, folder: Path, root: Path, above: tuple[Path, ...]) -> Iterator[Path]:
        real = folder.resolve()
        if real in above:
            return
        for path in sorted(folder.iterdir(), key=lambda entry: entry.name):
            if self._passes_over(path, root):
                continue
            yield from self._walk(path, root, (*above, real)) if path.is_dir() else [path]

    def _passes_over(self, path: Path, root: Path, keep_hidden: bool = False) -> bool:
        skip = is_metadata(path.name) and not (keep_hidden and path.name[0] == ".")
        if not (skip or path.is_file()):
            # What is neither a file nor a folder is a socket, a pipe or a device.
            skip = self._output == path.resolve() != root if path.is_dir() else path.exists()
        if skip := skip or self._is_output(path):
            self._passed_over[path] = None
        return skip


def _can_iterate(value: object) -> bool:
    return hasattr(value, "__iter__") or hasattr(value, "__getitem__")


def _shown(name: str) -> str:
    return clip(printable(name), 300)
