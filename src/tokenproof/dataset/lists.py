"""Document lists: JSON Lines that name documents of a dataset. See docs/formats.md."""

import os
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, TypeAlias

import msgspec
import numpy as np

from tokenproof.base.files import StrPath, system_errors
from tokenproof.base.findings import Error, Where
from tokenproof.base.splits import SPLIT_ORDER, split_named
from tokenproof.base.storage.paths import as_path, is_url, write_whole
from tokenproof.base.wording import count, listing
from tokenproof.dataset.split import Split
from tokenproof.dataset.stored import Positions
from tokenproof.inputs.batch import BadRecord
from tokenproof.inputs.corpus import Corpus
from tokenproof.inputs.discovery import Discovery
from tokenproof.inputs.folders import every_file
from tokenproof.inputs.input import Input
from tokenproof.inputs.options import RecordOptions
from tokenproof.inputs.reader import Reader
from tokenproof.jobs.report_files import require_replaceable

# A file or several, or the entries themselves.
DocumentList: TypeAlias = StrPath | Iterable[StrPath] | Iterable[Mapping[str, Any]]

_OTHER_DATA = "use the list with the data that it was made for"


class _Entry(msgspec.Struct):
    document: Annotated[int, msgspec.Meta(ge=0)]
    split: str | None = None
    dataset: str | None = None
    sha256: str | None = None


def listed_in(given: DocumentList, datasets: Sequence[Split]) -> list[Positions]:
    """For each of `datasets`, the sorted numbers of its documents that the list names.

    Entries for other splits, or for other datasets of a mixture, are ignored.
    """
    found, listed = Discovery(), [set[int]() for _ in datasets]
    if isinstance(given, str | os.PathLike):
        found.add(given, "train")
    elif items := list(given):
        found.add(items, "train")  # type: ignore[arg-type]
    for file in every_file(found).inputs:
        for place, document in _ListReader(datasets).read(file):
            listed[place].add(document)
    return [np.array(sorted(own), np.int64) for own in listed]


class _ListReader:
    """Finds the dataset of each entry in one list."""

    def __init__(self, datasets: Sequence[Split]) -> None:
        self._datasets = datasets
        self._by_path: dict[str, list[int]] = defaultdict(list)
        for place, each in enumerate(datasets):
            self._by_path[real_name(each.dataset)].append(place)
        # From a dataset and split that the list names to the matching indexes in `_datasets`.
        self._owners: dict[tuple[str | None, str], list[int]] = {}
        self._strangers: set[str] = set()

    def read(self, file: Input) -> list[tuple[int, int]]:
        """For each listed document, the index of its dataset and its number in that dataset."""
        reader = Reader(RecordOptions(input_format="json", fields=_Entry.__struct_fields__))
        reader.missing_flags = ("--on-error", "--encoding", "--include")
        with Corpus([file], reader) as corpus:
            entries = corpus.each_record(corpus.ledger(), lambda _, line: self._documents_of(line))
            found = [document for _, documents in entries for document in documents]
        if self._strangers and not found:
            cause = f"The list is of other data: {listing(sorted(self._strangers))}."
            raise Error("list-mismatch", cause, Where(file.name), f"{_OTHER_DATA.capitalize()}.")
        return found

    def _documents_of(self, line: str) -> list[tuple[int, int]]:
        entry = _parsed(line)
        named = split_named((entry.split or "").strip() or "train")
        if named is None or named.topic:
            raise BadRecord("bad-list", f"The split must be one of {listing(SPLIT_ORDER)}.")
        key = entry.dataset, named.split
        if key not in self._owners:
            self._owners[key] = self._find_owners(entry, named.split)
        places = self._owners[key]
        same = [place for place in places if _holds(self._datasets[place], entry)]
        if places and not same:
            raise _mismatch(entry, self._datasets[places[0]])
        return [(place, entry.document) for place in same]

    def _find_owners(self, entry: _Entry, split: str) -> list[int]:
        """The indexes of the datasets that an entry refers to. The caller caches the result."""
        in_split = [n for n, each in enumerate(self._datasets) if each.name == split]
        if entry.dataset is None:
            if entry.sha256 or len(self._by_path) == 1:
                return in_split
        elif named := self._by_path.get(real_name(entry.dataset)):
            return [place for place in named if place in in_split]
        elif entry.sha256 or os.path.exists(entry.dataset):
            # The dataset may have moved since the list was made. Then the hash identifies it.
            moved = [n for n in in_split if entry.sha256 and _holds(self._datasets[n], entry)]
            if in_split and not moved:
                self._strangers.add(entry.dataset)
            return moved
        names = listing(dict.fromkeys(each.dataset for each in self._datasets))
        cause = f"It must name one of these as its dataset: {names}."
        raise BadRecord("list-mismatch", cause, remedy='correct its "dataset"')


class ListFile:
    """The file that --list names. Create it first, so that a bad path fails before a long run."""

    def __init__(self, name: StrPath, *inputs: object) -> None:
        self.path = as_path(name)
        require_replaceable(self.path, "--list", _is_list, inputs)

    def write(self, entries: Iterable[Mapping[str, Any]]) -> None:
        lines = (msgspec.json.encode(entry) + b"\n" for entry in entries)
        path = self.path
        with system_errors(path):
            if isinstance(path, Path):
                path = path.resolve()
                path.parent.mkdir(parents=True, exist_ok=True)
            write_whole(path, lines)


def _is_list(head: bytes) -> bool:
    """Whether a file begins like a document list. A field `document` alone does not show that."""
    line = head.decode("utf-8-sig", "replace").partition("\n")[0]
    try:
        entry = _parsed(line)
    except BadRecord:
        return False
    is_written = entry.sha256 is not None and entry.split is not None
    return is_written or msgspec.json.decode(line).keys() <= {*entry.__struct_fields__, "reason"}


def _parsed(line: str) -> _Entry:
    try:
        # Spreadsheets and pandas write a number as 1.0 or "1".
        return msgspec.json.decode(line, type=_Entry, strict=False)
    except (msgspec.DecodeError, RecursionError) as error:
        cause = f"This is no entry of a document list ({error})."
        raise BadRecord("bad-list", cause, remedy='write it as {"document": 12}') from None


def _holds(documents: Split, entry: _Entry) -> bool:
    if entry.document >= len(documents):
        return False
    return not entry.sha256 or documents.sha256(entry.document) == entry.sha256.lower()


def _mismatch(entry: _Entry, documents: Split) -> BadRecord:
    if entry.document >= len(documents):
        held = count(len(documents), "document")
        cause = f"There is no document {entry.document}: the {documents.name} split has {held}."
    else:
        cause = f"Document {entry.document} has another SHA-256, so the list is of other data."
    return BadRecord("list-mismatch", cause, remedy=_OTHER_DATA)


def real_name(name: str) -> str:
    return name.rstrip("/") if is_url(name) or "\0" in name else os.path.realpath(name)
