"""Document lists: JSON Lines that name documents of a dataset. See docs/formats.md."""

import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, TypeAlias

import msgspec
import numpy as np

from tokenproof.core.files import StrPath, system_errors
from tokenproof.core.report import Error, Where
from tokenproof.core.splits import SPLIT_ORDER
from tokenproof.core.wording import count, listing
from tokenproof.datasets.documents import Documents
from tokenproof.layouts.stored import Positions
from tokenproof.records.batch import BadRecord
from tokenproof.records.corpus import Corpus
from tokenproof.records.discovery import Discovery
from tokenproof.records.options import RecordOptions
from tokenproof.records.reader import Reader
from tokenproof.storage.paths import as_path, head_of, write_whole

# A file or several, or the entries themselves.
DocumentList: TypeAlias = StrPath | Iterable[StrPath] | Iterable[Mapping[str, Any]]

_OTHER_DATA = "use the list with the data that it was made for"


class _Entry(msgspec.Struct):
    document: Annotated[int, msgspec.Meta(ge=0)]
    split: str | None = None
    dataset: str | None = None
    sha256: str | None = None


def listed_in(given: DocumentList, datasets: Sequence[Documents]) -> list[Positions]:
    """For each of these, its listed documents in order. Entries of other splits are passed over."""
    found, listed = Discovery(), [set[int]() for _ in datasets]
    if isinstance(given, str | os.PathLike) or (given := list(given)):  # type: ignore[assignment]
        found.add(given, "train")
    reader = Reader(RecordOptions(input_format="json", fields=_Entry.__struct_fields__))
    reader.missing_flags = ("--on-error", "--encoding")

    def add(line: str) -> None:
        for owner in _owners(entry := _parsed(line), datasets):
            listed[owner].add(entry.document)

    with Corpus(found.inputs, reader) as corpus:
        ledger = corpus.ledger()
        for chunk in (chunk for segment in corpus.segments() for chunk in segment.chunks(reader)):
            (parsed := chunk.parse(reader.options)).converted(add)
            ledger.add(parsed)
    return [np.array(sorted(own), np.int64) for own in listed]


class ListFile:
    """The file that --list names. It is made early, so that a refusal comes before a long run."""

    def __init__(self, name: StrPath) -> None:
        self.path = path = as_path(name)
        with system_errors(path):
            if path.is_dir() or (path.is_file() and not _is_list(head_of(path, 1 << 16))):
                cause = "This is there already, and is not a document list."
                raise Error("bad-argument", cause, Where(str(path)), "Give --list a new name.")

    def write(self, entries: Iterable[Mapping[str, Any]]) -> None:
        lines = (msgspec.json.encode(entry) + b"\n" for entry in entries)
        with system_errors(path := self.path):
            if isinstance(path, Path):
                (path := path.resolve()).parent.mkdir(parents=True, exist_ok=True)
            write_whole(path, lines)


def _is_list(head: bytes) -> bool:
    with suppress(BadRecord):
        return not head or bool(_parsed(head.decode("utf-8-sig", "replace").partition("\n")[0]))
    return False


def _parsed(line: str) -> _Entry:
    try:
        return msgspec.json.decode(line, type=_Entry)
    except (msgspec.DecodeError, RecursionError) as error:
        cause = f"This is no entry of a document list ({error})."
        raise BadRecord("bad-list", cause, remedy='write it as {"document": 12}') from None


def _owners(entry: _Entry, datasets: Sequence[Documents]) -> list[int]:
    split = entry.split or "train"
    if split not in SPLIT_ORDER:
        raise BadRecord("bad-list", f"The split must be one of {listing(SPLIT_ORDER)}.")
    names = list(dict.fromkeys(each.name for each in datasets))
    named = [name for name in names if entry.dataset is None or _is_same(name, entry.dataset)]
    # A dataset may have moved since the list was made, and then the hash alone shows which it is.
    if not (entry.sha256 or len(named) == 1):
        cause = f"It must name one of these as its dataset: {listing(names)}."
        raise BadRecord("list-mismatch", cause, remedy='correct its "dataset"')
    places = [
        place
        for place, each in enumerate(datasets)
        if each.name in (named or names) and each.split == split
    ]
    inside = [place for place in places if entry.document < len(datasets[place])]
    if places and not inside:
        held = count(len(datasets[places[0]]), "document")
        cause = f"There is no document {entry.document}: the {split} split has {held}."
        raise BadRecord("list-mismatch", cause, remedy=_OTHER_DATA)
    wanted = entry.sha256 and entry.sha256.lower()
    same = [n for n in inside if not wanted or datasets[n].sha256(entry.document) == wanted]
    if places and not same:
        cause = f"Document {entry.document} has another SHA-256, so the list is of other data."
        raise BadRecord("list-mismatch", cause, remedy=_OTHER_DATA)
    return same


def _is_same(name: str, other: str) -> bool:
    return name == other.rstrip("/") or os.path.realpath(name) == os.path.realpath(other)
