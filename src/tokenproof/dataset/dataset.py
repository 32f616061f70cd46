"""`Dataset`: stored data of any kind. `opening.find_dataset` makes one from a path."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

from tokenproof.base.arguments import bad_argument
from tokenproof.base.findings import Error, Where
from tokenproof.base.hints import Hint
from tokenproof.base.storage.paths import AnyPath
from tokenproof.dataset.folder import Folder
from tokenproof.dataset.lazy_tokenizer import LazyTokenizer, require_one_tokenizer
from tokenproof.dataset.listing import data_file, plain_split
from tokenproof.dataset.split import Split
from tokenproof.dataset.tables.files import TableFile
from tokenproof.jobs.manifest import Manifest
from tokenproof.tokenizer.tokenizer import Tokenizer

# The kinds of data without a manifest. If there is a manifest, its recipe names the kind.
TOKEN_FILES, TABLES = "token files", "tables"


class Splits(Mapping[str, Split]):
    """Opens each split on first use, so that a damaged split does not block the others."""

    def __init__(
        self, names: Iterable[str] = (), open_split: Callable[[str], Split] | None = None
    ) -> None:
        self._opened: dict[str, Split | None] = dict.fromkeys(names)
        self._open = open_split

    def __getitem__(self, name: str) -> Split:
        split = self._opened[name]
        if split is None:
            assert self._open
            split = self._opened[name] = self._open(name)
        return split

    def __contains__(self, name: object) -> bool:
        return name in self._opened

    def __iter__(self) -> Iterator[str]:
        return iter(self._opened)

    def __len__(self) -> int:
        return len(self._opened)


@dataclass(repr=False)
class Dataset:
    """Tokenized documents by split, and what is known about how they were made.

    Data that is not documents of ids, such as BERT samples, has `tables` but no splits.
    """

    path: AnyPath
    kind: str
    splits: Splits = field(default_factory=Splits)
    manifest: Manifest | None = None
    # Set if this is a folder of ids with a manifest.
    folder: Folder | None = None
    # Without a manifest: each split's files, and any prepared folders that contain them.
    files: dict[str, list[AnyPath]] = field(default_factory=dict)
    parents: list[Folder] = field(default_factory=list)
    # Files whose records have named fields, which `diff` compares field by field.
    tables: dict[str, list[TableFile]] = field(default_factory=dict)
    lazy_tokenizer: LazyTokenizer = field(default_factory=LazyTokenizer)

    @property
    def tokenizer(self) -> Tokenizer | None:
        return self.lazy_tokenizer.get()

    @property
    def folders(self) -> list[Folder]:
        """The prepared or converted folders that the dataset's files belong to."""
        return [self.folder] if self.folder else self.parents

    @property
    def all_tables(self) -> list[TableFile]:
        return [table for own in self.tables.values() for table in own]

    def require_ids(self) -> "Dataset":
        if self.splits:
            return self
        if self.manifest:
            cause = f"This folder was made by `{self.manifest.command}`, and holds no token files."
        else:
            cause = (
                "There are no token files here, only tables whose records are no documents of ids."
            )
        raise Error("not-a-dataset", cause, Where(str(self.path)), "verify and diff can read it.")

    def first_split(self) -> Split:
        return next(iter(self.require_ids().splits.values()))

    def split(self, name: str | None = None) -> Split:
        """The named split. The default is train, or the only split if `path` names files."""
        names = list(self.require_ids().splits)
        if len(names) == 1 and not self.path.is_dir():
            self._require_no_other_split(name, names[0])
            return self.splits[names[0]]
        name = name or "train"
        if name not in names:
            message = f"There is no split {name!r}, only {' and '.join(names)}."
            hint = Hint("A validation split comes from {--val} or {--val-input}.")
            raise Error("split-missing", message, Where(str(self.path)), hint)
        return self.splits[name]

    def _require_no_other_split(self, wanted: str | None, only: str) -> None:
        """Raise if `path` is a file or a glob whose names show a split other than `wanted`."""
        if wanted is None:
            return
        said = only if self.folder else plain_split(self.files[only][0])
        # Among the files of a glob, those whose names show no split are training data.
        if said is None and not data_file(self.path).is_file():
            said = only
        if said not in (None, wanted):
            cause = f"The split {wanted!r} was asked for, but this is {said} data."
            hint = Hint("Name the folder or that split's files, or leave out {--split}.")
            raise Error("split-missing", cause, Where(str(self.path)), hint)


def require_compatible(datasets: Sequence[Dataset]) -> None:
    """Raise unless all the datasets have the same tokenizer and the same delimiter."""
    folders = [folder for dataset in datasets for folder in dataset.require_ids().folders]
    require_one_tokenizer(LazyTokenizer(None, each.path, each.manifest) for each in folders)
    for ours, theirs in pairwise(folder for folder in folders if not folder.has_mask):
        if ours.end_id != theirs.end_id:
            cause = (
                f"{ours.path} and {theirs.path} have different delimiters: {ours.end_id} and "
                f"{theirs.end_id}."
            )
            raise Error("delimiter-differs", cause, hint="Prepare them all with one.")


def require_distinct(datasets: Sequence[Dataset]) -> None:
    [(path, times)] = Counter(dataset.path.resolve() for dataset in datasets).most_common(1)
    if times > 1:
        raise bad_argument(f"{path} is named twice, so all its documents would be repeated.")
