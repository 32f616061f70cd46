"""Expanding the paths, folders and globs that the user gave into files."""

import glob
import os
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from itertools import chain, islice
from pathlib import Path

from tokenproof.base.arguments import bad_argument
from tokenproof.base.files import system_errors
from tokenproof.base.findings import Error, Where
from tokenproof.base.hints import Hint
from tokenproof.base.storage.paths import AnyPath, as_path, is_url, name_within
from tokenproof.base.storage.remote import WEB, RemotePath
from tokenproof.base.wording import clip
from tokenproof.inputs.file_kinds import finished_name, is_side_name
from tokenproof.inputs.formats import format_by_name
from tokenproof.inputs.input import RECORDS, STDIN, Input, Inputs, file_input, printable
from tokenproof.inputs.local import rows_of
from tokenproof.inputs.selection import Selection, matches

_WILDCARD = re.compile(r"[*?\[]")
_HUB_NAME = re.compile(r"\w[\w.-]*/[\w.-]+")
# Where the hub's client keeps the files of a download that is under way.
_HUB_DOWNLOADS = ".cache/huggingface/download"
IGNORED, SIDE_FILE = "not chosen by --include or --ignore", "hidden, or a tool's own"


@dataclass
class Listing:
    """The files of one folder or glob, or else those that were named one after another."""

    split: str
    # The folder or the glob. None for named files.
    name: str | None = None
    files: list[Input] = field(default_factory=list)
    # Why each other file or folder was left out, by its path.
    left_out: dict[str, str] = field(default_factory=dict)
    # Temporary files of downloads, each with its path inside the folder.
    leftovers: dict[AnyPath, str] = field(default_factory=dict)


@dataclass
class _Folder:
    """A folder that the user named, or the one at which a glob begins."""

    name: str
    root: AnyPath
    selection: Selection
    # The part of the glob that follows `root`.
    pattern: str = ""

    def is_side(self, name: str) -> bool:
        """Whether this is a hidden or tool's file that no glob asks for, as '.config/*' would."""
        if not is_side_name(name):
            return False
        parts = "/".join([self.pattern, *self.selection.include]).split("/")
        return not any(is_side_name(part) and fnmatchcase(name, part) for part in parts)


class Discovery:
    """`is_output` says whether a file or folder is something that a run of ours wrote."""

    def __init__(
        self,
        output: AnyPath | None = None,
        is_output: Callable[[AnyPath], bool] = lambda _: False,
        selection: Selection | None = None,
    ) -> None:
        self.listings: list[Listing] = []
        self.selection = selection or Selection()
        self._output = output and output.resolve()
        self._is_output = is_output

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
        if not (first and isinstance(first[0], str | os.PathLike)):
            self._named(split).files.append(Input(RECORDS, split, records=chain(first, rest)))
            return
        before = len(self.listings)
        self.listings.append(Listing(split))
        for item in chain(first, rest):
            self._add_path(item, split)
        self._choose_among_named(self.listings[before:], split)

    def _named(self, split: str) -> Listing:
        if not self.listings or (self.listings[-1].name, self.listings[-1].split) != (None, split):
            self.listings.append(Listing(split))
        return self.listings[-1]

    def _add_path(self, item: object, split: str) -> None:
        if not isinstance(item, str | os.PathLike):
            raise bad_argument("The inputs mix paths and records.", "Pass one kind only.")
        name = os.fspath(item)
        if name == "-":
            if any(file.name == STDIN for each in self.listings for file in each.files):
                raise bad_argument("Standard input is named twice, but can be read only once.")
            self._named(split).files.append(Input(STDIN, split))
            return
        if not (is_url(name) or os.path.lexists(name) or "\0" in name):
            name = os.path.expanduser(name)
        path = as_path(name) if is_url(name) else Path(name)
        with system_errors(path):
            if folder := self._as_folder(name, path):
                self.listings.append(self._listing_of(folder, split))
                return
            is_web = isinstance(path, RemotePath) and path.scheme in WEB
            if not is_web and self._is_output(path):
                cause = "This file is part of the output."
                hint = "Leave it out, or write to another folder."
                raise Error("input-is-output", cause, Where(str(path)), hint)
            self._named(split).files.append(file_input(path, split))

    def _choose_among_named(self, listings: list[Listing], split: str) -> None:
        """A shell may have expanded a glob, so --ignore applies to named files too."""
        named = [listing for listing in listings if listing.name is None]
        names = [file.name for listing in named for file in listing.files]
        shared = os.path.commonprefix(names).rfind("/") + 1  # noqa: RUF071
        for listing in named:
            files = [replace(file, inner_path=file.name[shared:]) for file in listing.files]
            ignored = {file.name for file in files if self.selection.ignores_named(file)}
            if split != "train" and len(ignored) == len(names):
                ignored = set()  # The globs were written to keep these out of training.
            listing.files = [file for file in files if file.name not in ignored]
            listing.left_out = dict.fromkeys(sorted(ignored), IGNORED)
            listing.leftovers = self._leftovers_beside(listing.files)
        if names and not any(listing.files for listing in listings):
            raise _nothing_chosen(names[0], self.selection)

    def _leftovers_beside(self, files: list[Input]) -> dict[AnyPath, str]:
        """Find downloads' temporary files: a lone file's own, or any with these suffixes."""
        by_folder: dict[Path, list[Input]] = {}
        for file in files:
            if isinstance(file.path, Path) and file.size is not None:
                by_folder.setdefault(file.path.parent, []).append(file)
        found: dict[AnyPath, str] = {}
        for folder, own in by_folder.items():
            endings = {Path(file.name).suffix if len(own) > 1 else file.base_name for file in own}
            names = [f"{own[0].base_name}.aria2"] if len(own) == 1 else os.listdir(folder)
            for name in names:
                is_alike = (finished_name(name) or "").endswith(tuple(filter(None, endings)))
                if is_alike and (folder / name).exists() and not self.selection.ignores(name):
                    found[folder / name] = name
        return found

    def _as_folder(self, name: str, path: AnyPath) -> _Folder | None:
        """The folder or glob that `name` stands for, or None for a file."""
        if isinstance(path, RemotePath):
            if path.scheme in WEB or path.is_file():
                return None
            if path.is_dir() or not _WILDCARD.search(path.url):
                return _Folder(str(path), path, self.selection)
            base = RemotePath(_WILDCARD.split(path.url)[0]).parent
            return _Folder(str(path), base, self.selection, name_within(base, path))
        if os.path.isdir(name):
            return _Folder(name, path, self.selection)
        if os.path.exists(name):
            return None
        if not _WILDCARD.search(name):
            hint = "Check the path. From Python, pass text as [{'text': ...}]."
            if _HUB_NAME.fullmatch(name) and not path.parent.exists():
                hint = f"Check the path. For a dataset on the hub, write hf://datasets/{name}."
            raise Error("input-missing", "No such file or folder.", Where(_shown(name)), hint)
        fixed = next(n for n, part in enumerate(path.parts) if _WILDCARD.search(part))
        root = Path(*path.parts[:fixed])
        return _Folder(name, root, self.selection, "/".join(path.parts[fixed:]))

    def _listing_of(self, folder: _Folder, split: str) -> Listing:
        attempts = [folder]
        if split != "train":  # The globs may have been written to keep these out of training.
            attempts.append(replace(folder, selection=Selection()))
        for attempt in attempts:
            listing = Listing(split, printable(folder.name))
            for path in dict.fromkeys(self._files_in(attempt, listing)):
                self._add_found(path, attempt, listing)
            if attempt.pattern:
                listing.leftovers |= self._leftovers_beside(listing.files)
            elif isinstance(folder.root, Path) and not attempt.selection.ignores(_HUB_DOWNLOADS):
                for path in (folder.root / _HUB_DOWNLOADS).rglob("*.incomplete"):
                    listing.leftovers[path] = _HUB_DOWNLOADS
            if listing.files or listing.leftovers:
                return listing
        raise _nothing_chosen(folder.name, folder.selection)

    def _add_found(self, path: AnyPath, folder: _Folder, listing: Listing) -> None:
        inner, selection = name_within(folder.root, path), folder.selection
        finished = finished_name(inner)
        globs = (folder.pattern, *selection.include)
        if finished and not any(map(finished_name, globs)):
            if not selection.include or any(matches(each, finished) for each in selection.include):
                listing.leftovers[path] = printable(inner)
            return
        if selection.include and not selection.including(inner):
            listing.left_out[printable(path)] = IGNORED
            return
        # A glob that ends in a bare star chooses a folder, but no type of file.
        is_chosen = bool(selection.include or os.path.basename(folder.pattern).strip("*"))
        file = file_input(path, listing.split)
        listing.files.append(
            replace(file, inner_path=printable(inner), folder=listing.name, is_chosen=is_chosen)
        )

    def _files_in(self, folder: _Folder, listing: Listing) -> Iterator[AnyPath]:
        if isinstance(folder.root, RemotePath):
            yield from self._remote_files(folder, folder.root, listing)
        elif not folder.pattern:
            yield from self._walk(folder, folder.root, (), listing)
        else:
            matched = glob.glob(folder.name, recursive=True, include_hidden=True)
            for path in sorted(map(Path, matched)):
                depths = range(len(folder.root.parts) + 1, len(path.parts) + 1)
                if not any(self._skips(folder, Path(*path.parts[:n]), listing) for n in depths):
                    yield from self._walk(folder, path, (), listing) if path.is_dir() else [path]

    def _walk(
        self, folder: _Folder, inner: Path, above: tuple[Path, ...], listing: Listing
    ) -> Iterator[Path]:
        real = inner.resolve()
        if real in above:  # A link leads back to a folder that is being read.
            return
        for path in sorted(inner.iterdir(), key=lambda entry: entry.name):
            if self._skips(folder, path, listing):
                continue
            if path.is_dir():
                yield from self._walk(folder, path, (*above, real), listing)
            else:
                yield path

    def _skips(self, folder: _Folder, path: Path, listing: Listing) -> bool:
        is_folder = path.is_dir()
        if is_folder and self._output == path.resolve() and self._output != folder.root.resolve():
            return True
        if folder.selection.ignores(name_within(folder.root, path)):
            reason = IGNORED
        elif folder.is_side(path.name):
            reason = SIDE_FILE
        elif self._is_output(path):
            if not is_folder:  # This run's own output files are skipped without a note.
                return True
            reason = "an output of tokenproof"
        elif is_folder or path.is_file():
            return False
        elif not path.exists() and format_by_name(path.name):
            return False  # A broken link to a data file is an error, which reading reports.
        else:
            reason = "no regular file"
        if not path.name.startswith(".tokenproof"):
            slash = "/" if is_folder else ""
            listing.left_out[printable(path) + slash] = reason
        return True

    def _remote_files(
        self, folder: _Folder, root: RemotePath, listing: Listing
    ) -> Iterator[RemotePath]:
        tops = root.glob(folder.pattern) if folder.pattern else [root]
        found: set[RemotePath] = set()
        for top in tops:
            found.update([top] if top.known else top.files_below())
        with_manifest = [file.parent for file in found if file.name == "manifest.json"]
        outputs = [*filter(self._is_output, with_manifest), self._output]
        prefixes = tuple(f"{output}/" for output in outputs if output != root)
        for file in sorted(found, key=lambda file: file.url.split("/")):
            inner = name_within(root, file)
            if str(file).startswith(prefixes) or self._is_output(file):
                continue
            if folder.selection.ignores(inner):
                listing.left_out[str(file)] = IGNORED
            elif any(map(folder.is_side, inner.split("/"))):
                listing.left_out[str(file)] = SIDE_FILE
            else:
                yield file


def _nothing_chosen(name: str, selection: Selection) -> Error:
    hint = "Hidden files and a tool's own are read only when they are named."
    if selection.is_given:
        hint = Hint(
            "Check {--include} and {--ignore}, which match a file's path inside the folder."
        )
    return Error("input-missing", "There are no data files here.", Where(_shown(name)), hint)


def _can_iterate(value: object) -> bool:
    return hasattr(value, "__iter__") or hasattr(value, "__getitem__")


def _shown(name: str) -> str:
    return clip(printable(name), 300)
