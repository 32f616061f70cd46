"""A tokenizer and settings, resolved into everything that decides a document's stored ids."""

from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np

from tokenproof.core.files import Stage
from tokenproof.core.report import Error
from tokenproof.encoders.cuts import TokenizerCuts, cut_between_characters
from tokenproof.encoders.reference import load_reference
from tokenproof.encoders.tokenizer_file import TokenizerFile
from tokenproof.encoders.vocabulary import Vocabulary, byte_vocabulary, tokenizer_vocabulary
from tokenproof.layouts.layout import Layout, Target, Writer
from tokenproof.layouts.registry import LAYOUTS
from tokenproof.recipes.tokens.settings import TokenSettings
from tokenproof.records.options import FindCut


@dataclass(frozen=True)
class DocumentFormat:
    """The tokenizer, id width and delimiters of a stored document. Bytes have no `file`."""

    file: TokenizerFile | None
    settings: TokenSettings
    vocabulary: Vocabulary

    @classmethod
    def resolve(
        cls, file: TokenizerFile | None, settings: TokenSettings, eot: str | int | None
    ) -> "DocumentFormat":
        if file is None:
            vocabulary = byte_vocabulary(eot)
        else:
            tokenizer = load_reference(file, settings.parse_special)
            vocabulary = tokenizer_vocabulary(file, tokenizer, eot)
        if LAYOUTS[settings.layout].delimiter_first:
            _require_leading_delimiter(vocabulary, settings.layout)
        return cls(file, msgspec.structs.replace(settings, eot=vocabulary.delimiter), vocabulary)

    @property
    def layout(self) -> Layout:
        return LAYOUTS[self.settings.layout]

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.layout.dtype_for(self.vocabulary.size, self.file is None)

    @property
    def find_cut(self) -> FindCut:
        if self.file is None:
            return cut_between_characters
        return TokenizerCuts(self.file, self.settings.parse_special)

    def writer(self, split: str, stage: Stage, part: int | None) -> Writer:
        name = self.file.name if self.file else "bytes"
        return self.layout.writer(Target(split, self.dtype, name, stage, part))

    def frame(self) -> tuple[list[int], list[int]]:
        """The ids before and after each document's text."""
        before, after = list(self.vocabulary.prefix), list(self.vocabulary.suffix)
        delimiter = [] if self.vocabulary.delimiter is None else [self.vocabulary.delimiter]
        if self.layout.delimiter_first:
            return delimiter + before, after
        return before, after + delimiter


def _require_leading_delimiter(vocabulary: Vocabulary, layout: str) -> None:
    if vocabulary.suffix:
        cause, hint = "this tokenizer's template ends each with its own", "Choose another --layout."
    elif vocabulary.prefix[:1] == (vocabulary.delimiter,):
        cause, hint = "this tokenizer's template puts that token there already", "Pass --eot none."
    elif vocabulary.delimiter is None and not vocabulary.prefix:
        cause, hint = "there is none", "Leave out --eot none, or choose another --layout."
    else:
        return
    message = f"The {layout} layout puts a delimiter before each document, but {cause}."
    raise Error("layout-unsuited", message, hint=hint)
