"""`open_dataset`, the public view of a dataset. See docs/reading.md."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from tokenproof.base.files import StrPath
from tokenproof.base.report.keywords import errors_name_keywords, hints_name_keywords
from tokenproof.base.source import Source
from tokenproof.base.storage.paths import as_path
from tokenproof.base.wording import count, listing
from tokenproof.dataset.dataset import Dataset
from tokenproof.dataset.opening import open_dataset_of_ids
from tokenproof.dataset.split import Split

# Errors that are raised later, while reading, may name these keywords of `open_dataset`.
_KEYWORDS = dict.fromkeys(["tokenizer", "dtype", "eot"])
_NEAR, _MOST_AHEAD = 1024, 1 << 17


@hints_name_keywords
def open_dataset(
    path: StrPath,
    *,
    tokenizer: StrPath | None = None,
    dtype: DTypeLike | None = None,
    eot: str | int | None = None,
) -> "DocumentsBySplit":
    """Stored token or chat data, as splits of documents.

    `tokenizer`, `dtype` and `eot` describe another tool's files. For a folder of ours, `tokenizer`
    says where its tokenizer is now.
    """
    return DocumentsBySplit(open_dataset_of_ids(as_path(path), tokenizer, dtype, eot))


class _SourceReader:
    """Finding a line parses its input. So a loop's sources are found for many documents at once."""

    def __init__(self, split: Split) -> None:
        self._split = split
        self._held: dict[int, Source] = {}
        self._last = self._steps_in_turn = 0

    def __call__(self, number: int) -> Source:
        step, self._last = number - self._last, number
        if step:
            self._steps_in_turn = self._steps_in_turn + 1 if 0 < step <= _NEAR else 0
        if number not in self._held:
            ahead = min(_MOST_AHEAD, max(1, self._steps_in_turn**2))
            numbers = range(number, len(self._split), max(1, step))[:ahead]
            self._held = dict(zip(numbers, self._split.sources(numbers), strict=True))
        return self._held[number]


@dataclass(frozen=True)
class Document:
    """A document of token data, or a sequence of chat data. Each field is read when it is used."""

    _split: Split = field(repr=False)
    number: int
    _source_of: _SourceReader = field(repr=False, compare=False)

    @property
    def ids(self) -> NDArray[Any]:
        """The ids as they are stored, with the delimiter."""
        return np.array(self._split.ids.read(*self._split.span(self.number)))

    @property
    def mask(self) -> NDArray[np.bool_] | None:
        """Which ids are trained. None if the dataset has no mask."""
        if self._split.mask is None:
            return None
        return self._split.mask.read(*self._split.span(self.number)).astype(bool)

    @property
    def text(self) -> str:
        """The decoded text. For token data, the delimiter and tokens such as BOS are left out."""
        with errors_name_keywords(_KEYWORDS):
            return self._split.text(self.number)

    @property
    def source(self) -> dict[str, Any]:
        """Its `file`, `record`, `line` and `id`, as far as they are known."""
        return self._source_of(self.number).known()


class Documents(Sequence[Document]):
    """A split, or a slice of one."""

    def __init__(self, split: Split, numbers: range | None = None) -> None:
        self._split, self._numbers = split, numbers
        self._source_of = _SourceReader(split)

    def __repr__(self) -> str:
        return repr(self._split) if self._numbers is None else f"<{count(len(self), 'document')}>"

    def __len__(self) -> int:
        return len(self._split if self._numbers is None else self._numbers)

    def __getitem__(self, place: Any) -> Any:
        self._split.require_sound_index()
        numbers = range(len(self)) if self._numbers is None else self._numbers
        if isinstance(place, slice):
            return Documents(self._split, numbers[place])
        try:
            return Document(self._split, numbers[place], self._source_of)
        except IndexError:
            held = count(len(self), "document")
            raise IndexError(f"There is no document {place}: there are only {held}.") from None


class DocumentsBySplit(Mapping[str, Documents]):
    def __init__(self, dataset: Dataset) -> None:
        self._dataset = dataset

    def __repr__(self) -> str:
        return f"<Dataset {self._dataset.path}: {listing(self)}>"

    def __getitem__(self, name: str) -> Documents:
        with errors_name_keywords(_KEYWORDS):
            split = self._dataset.split(name)
            if split.ids.ends is None:
                split.require_delimiter()
        return Documents(split)

    def __contains__(self, name: object) -> bool:
        return name in self._dataset.splits

    def __iter__(self) -> Iterator[str]:
        return iter(self._dataset.splits)

    def __len__(self) -> int:
        return len(self._dataset.splits)

    @property
    def splits(self) -> Mapping[str, Documents]:
        return self
