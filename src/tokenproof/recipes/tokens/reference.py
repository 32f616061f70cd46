"""What a token file holds, said plainly. `verify` compares stored ids with this."""

import hashlib
from dataclasses import dataclass
from functools import cached_property

from tokenproof.encoders.reference import Reference, load_reference
from tokenproof.encoders.tokenizer_file import TokenizerFile
from tokenproof.layouts.registry import LAYOUTS
from tokenproof.recipes.tokens.settings import TokenSettings

# A long document is never in memory whole, so its start alone decides its split.
HASHED_CHARACTERS = 65_536


def is_held_out(text: str, fraction: float) -> bool:
    """Equal texts land in the same split, wherever and however often they occur."""
    digest = hashlib.sha256(text[:HASHED_CHARACTERS].encode()).digest()
    return int.from_bytes(digest[:8], "big") < fraction * 2**64


@dataclass(frozen=True)
class PlainEncoder:
    """Bytes have no `file`. `dropped_prefix` is how many leading ids --no-bos leaves out."""

    file: TokenizerFile | None
    settings: TokenSettings
    dropped_prefix: int = 0

    @cached_property
    def _reference(self) -> Reference:
        assert self.file
        return load_reference(self.file, self.settings.parse_special)

    def text_ids(self, text: str, template: bool) -> list[int]:
        if self.file is None:
            return list(text.encode())
        return self._reference.ids(text, template)

    def document_ids(self, text: str) -> list[int]:
        ids = self.text_ids(text, template=True)[self.dropped_prefix :]
        delimiter = [] if self.settings.eot is None else [self.settings.eot]
        return delimiter + ids if LAYOUTS[self.settings.layout].delimiter_first else ids + delimiter
