"""A tokenizer and settings, resolved into everything that decides a document's stored ids."""

from dataclasses import dataclass, replace
from typing import Any

import msgspec
import numpy as np

from tokenproof.base.files import Stage
from tokenproof.base.findings import Error
from tokenproof.base.hints import Hint
from tokenproof.dataset.layouts.layout import Layout, Target, Writer
from tokenproof.dataset.layouts.table import LAYOUTS
from tokenproof.inputs.options import FindCut, cut_between_characters
from tokenproof.prepare.tokens.settings import TokenSettings
from tokenproof.tokenizer.cuts import TokenizerCuts
from tokenproof.tokenizer.end_of_text import end_of_text_instead
from tokenproof.tokenizer.json_tokenizer import tokenizer_of
from tokenproof.tokenizer.tokenizer_file import TokenizerFile, loadable_name
from tokenproof.tokenizer.vocabulary import Vocabulary, byte_vocabulary, tokenizer_vocabulary


@dataclass(frozen=True)
class DocumentFormat:
    """The tokenizer, id width and delimiters of a stored document. Bytes have no `file`."""

    file: TokenizerFile | None
    settings: TokenSettings
    vocabulary: Vocabulary
    # How many leading tokens, such as BOS, --no-bos leaves out.
    dropped_prefix: int = 0
    # The tokenizer's end token, if it was not used as the delimiter because it ends a chat turn.
    end_of_turn: str | None = None

    @classmethod
    def resolve(
        cls, file: TokenizerFile | None, settings: TokenSettings, eot: str | int | None
    ) -> "DocumentFormat":
        end_of_turn = None
        if file is None:
            vocabulary = byte_vocabulary(eot)
        else:
            tokenizer = tokenizer_of(file, settings.parse_special)
            vocabulary = tokenizer_vocabulary(file, tokenizer, eot)
            if eot is None and vocabulary.delimiter is not None:
                declared = tokenizer.id_to_token(vocabulary.delimiter) or ""
                if better := end_of_text_instead(file, tokenizer, declared):
                    vocabulary = tokenizer_vocabulary(file, tokenizer, better)
                    end_of_turn = declared
        dropped = len(vocabulary.prefix) if settings.no_bos else 0
        vocabulary = replace(vocabulary, prefix=vocabulary.prefix[dropped:])
        if LAYOUTS[settings.layout].delimiter_first:
            _require_leading_delimiter(vocabulary, settings.layout)
        usual = LAYOUTS[settings.layout].dtype_for(vocabulary.size, file is None).name
        settings = msgspec.structs.replace(
            settings,
            eot=vocabulary.delimiter,
            no_bos=True if dropped else msgspec.UNSET,
            dtype=msgspec.UNSET if settings.dtype == usual else settings.dtype,
        )
        if settings.dtype:
            require_fitting_dtype(settings.dtype, LAYOUTS[settings.layout], vocabulary.size, usual)
        return cls(file, settings, vocabulary, dropped, end_of_turn)

    @property
    def layout(self) -> Layout:
        return LAYOUTS[self.settings.layout]

    @property
    def dtype(self) -> np.dtype[Any]:
        if self.settings.dtype:
            return np.dtype(self.settings.dtype).newbyteorder("<")
        return self.layout.dtype_for(self.vocabulary.size, self.file is None)

    @property
    def reference_name(self) -> str:
        return tokenizer_of(self.file, self.settings.parse_special).library

    @property
    def find_cut(self) -> FindCut:
        if self.file is None:
            return cut_between_characters
        return TokenizerCuts(self.file, self.settings.parse_special)

    def writer(self, split: str, stage: Stage, part: int | None) -> Writer:
        name = "bytes" if self.file is None else loadable_name(self.file.name)
        return self.layout.writer(Target(split, self.dtype, name, stage, part))

    def token(self, number: int | None) -> str | None:
        if number is None:
            return None
        return tokenizer_of(self.file, self.settings.parse_special).id_to_token(number)

    def frame(self) -> tuple[list[int], list[int]]:
        """The ids before and after each document's text."""
        before, after = list(self.vocabulary.prefix), list(self.vocabulary.suffix)
        delimiter = [] if self.vocabulary.delimiter is None else [self.vocabulary.delimiter]
        if self.layout.delimiter_first:
            return delimiter + before, after
        return before, after + delimiter


def require_fitting_dtype(dtype: str, layout: Layout, vocabulary_size: int, usual: str) -> None:
    hint = Hint("Leave out {--dtype}, which gives {}.", usual)
    if dtype not in layout.dtypes:
        cause = f"The {layout.name} layout holds {' or '.join(layout.dtypes)} ids, not {dtype}."
        raise Error("layout-unsuited", cause, hint=hint)
    if vocabulary_size > np.iinfo(dtype).max + 1:
        cause = f"The tokenizer has {vocabulary_size:,} ids, which {dtype} cannot hold."
        raise Error("id-too-wide", cause, hint=hint)


def _require_leading_delimiter(vocabulary: Vocabulary, layout: str) -> None:
    if vocabulary.suffix:
        cause = "this tokenizer's template ends each with its own"
        hint = Hint("Choose another {--layout}.")
    elif vocabulary.prefix[:1] == (vocabulary.delimiter,):
        cause = "this tokenizer's template puts that token there already"
        hint = Hint("Pass {--eot none}.")
    elif vocabulary.delimiter is None and not vocabulary.prefix:
        cause, hint = "there is none", Hint("Leave out {--eot none}, or choose another {--layout}.")
    else:
        return
    message = f"The {layout} layout puts a delimiter before each document, but {cause}."
    raise Error("layout-unsuited", message, hint=hint)
