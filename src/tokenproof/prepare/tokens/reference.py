"""The plain reference for token files. `verify` compares stored ids with this."""

from dataclasses import dataclass
from functools import cached_property

from tokenproof.dataset.layouts.table import LAYOUTS
from tokenproof.prepare.tokens.settings import TokenSettings
from tokenproof.tokenizer.json_tokenizer import tokenizer_of
from tokenproof.tokenizer.tokenizer import Tokenizer
from tokenproof.tokenizer.tokenizer_file import TokenizerFile


@dataclass(frozen=True)
class PlainEncoder:
    """Bytes have no `file`. `dropped_prefix` is how many leading ids --no-bos leaves out."""

    file: TokenizerFile | None
    settings: TokenSettings
    dropped_prefix: int = 0

    @cached_property
    def _reference(self) -> Tokenizer:
        return tokenizer_of(self.file, self.settings.parse_special)

    def text_ids(self, text: str, template: bool) -> list[int]:
        tokenizer = self._reference
        return tokenizer.encode_in_template(text) if template else tokenizer.encode(text)

    def document_ids(self, text: str) -> list[int]:
        ids = self.text_ids(text, template=True)[self.dropped_prefix :]
        delimiter = [] if self.settings.eot is None else [self.settings.eot]
        return delimiter + ids if LAYOUTS[self.settings.layout].delimiter_first else ids + delimiter
