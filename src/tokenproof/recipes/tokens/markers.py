"""Noticing documents that hold special tokens as text, as rendered conversations do."""

import re

from tokenproof.core.report import Finding
from tokenproof.core.wording import count
from tokenproof.encoders.tokenizer_file import TokenizerFile
from tokenproof.encoders.vocabulary import added_tokens

_DOCUMENTS_TRIED, _CHARACTERS_TRIED = 32, 1000
# Web pages quote such tokens now and then, and must not be able to forge a boundary.
_LEAST_SHARE = 0.05


class MarkerWatch:
    def __init__(self, file: TokenizerFile) -> None:
        tokens = [token for token in added_tokens(file, special_only=True) if token.strip()]
        self._pattern = re.compile("|".join(map(re.escape, tokens)) or "(?!)")

    def count(self, texts: list[str]) -> tuple[int, str]:
        """The documents with a marker, and one marker. It is 0 unless a quick look finds one."""
        tried, search = texts[:: max(1, len(texts) // _DOCUMENTS_TRIED)], self._pattern.search
        edges = (
            edge for text in tried for edge in (text[:_CHARACTERS_TRIED], text[-_CHARACTERS_TRIED:])
        )
        found = next(filter(None, map(search, edges)), None)
        return (sum(map(bool, map(search, texts))), found[0]) if found else (0, "")


def marker_findings(marked: int, example: str, documents: int) -> list[Finding]:
    if marked < max(2, _LEAST_SHARE * documents):
        return []
    message = (
        f"{count(marked, 'document')} or more hold special tokens such as {example}, which were "
        "encoded as ordinary text."
    )
    hint = "If they are meant as tokens, as in rendered chats, pass --special-tokens parse."
    return [Finding("special-tokens-as-text", "warning", message, hint=hint)]
