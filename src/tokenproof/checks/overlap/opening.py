"""A dataset of ids, opened as documents that can be decoded."""

from typing import TYPE_CHECKING

from numpy.typing import DTypeLike

from tokenproof.core.files import StrPath
from tokenproof.core.report import Error, Where
from tokenproof.datasets.chat import ChatFolder
from tokenproof.datasets.documents import Documents, documents_of
from tokenproof.datasets.fit import misfit
from tokenproof.datasets.ids import open_ids
from tokenproof.datasets.reading import Reading
from tokenproof.encoders.opening import given_tokenizer
from tokenproof.layouts.listing import require_clear_splits
from tokenproof.storage.paths import AnyPath

if TYPE_CHECKING:
    from tokenproof.checks.overlap.decoding import Decoder


class Opened:
    """`tokenizer`, `dtype` and `eot` describe files without a manifest."""

    def __init__(
        self,
        path: AnyPath,
        tokenizer: StrPath | None,
        dtype: DTypeLike | None,
        eot: str | int | None,
    ) -> None:
        dataset, self._tokenizer, self._reading = open_ids(path, dtype), tokenizer, Reading()
        if isinstance(dataset, ChatFolder):
            self.splits = list(dataset.contents.splits)
        else:
            require_clear_splits(dataset.files, "Name the files by a glob that leaves no doubt.")
            self._reading = Reading() if dataset.folder else Reading.of(tokenizer, eot)
            dataset, self.splits = dataset.suggesting(self._reading.size), dataset.splits
        self._dataset = dataset

    def documents(self, split: str) -> Documents:
        return documents_of(self._dataset, split, self._reading)

    def decoder(self, documents: Documents) -> "Decoder":
        """With the wrong tokenizer nothing would be found, so a doubt about it is an error."""
        from tokenproof.checks.overlap.decoding import Decoder  # Numba is slow to import.

        folder, hint = documents.folder, "Pass --tokenizer with the one that made them."
        if folder and folder.has_known_tokenizer:
            return Decoder(folder.tokenizer(self._tokenizer)).load()
        if self._tokenizer is None:
            cause = "These ids cannot be read as words without their tokenizer."
            raise Error("tokenizer-missing", cause, Where(documents.name), hint)
        file = given_tokenizer(self._tokenizer)
        if unfit := misfit(documents.tokens, Reading.of(file or "bytes", None)):
            raise Error("tokenizer-differs", unfit[0].message, unfit[0].where, hint)
        return Decoder(file).load()
