"""Noticing documents that hold special tokens as text, as rendered conversations do."""

import re
from collections import defaultdict

import msgspec

from tokenproof.base.findings import Error
from tokenproof.base.hints import Hint
from tokenproof.base.wording import count
from tokenproof.tokenizer.tokenizer_file import TokenizerFile

# Web pages sometimes quote special tokens, so only this share of documents or more is an error.
_LEAST_SHARE = 0.05
# A single document is an error only if it holds this many, as a whole file of chats does.
_LEAST_IN_ONE_DOCUMENT = 10


class MarkerCounts(msgspec.Struct):
    """The documents that hold a special token as text, how often they do, and one such token."""

    documents: int = 0
    occurrences: int = 0
    example: str = ""

    def add(self, other: "MarkerCounts") -> None:
        self.documents += other.documents
        self.occurrences += other.occurrences
        self.example = self.example or other.example

    def require_few(self, documents: int) -> None:
        is_repeated = self.documents > 1 or self.occurrences >= _LEAST_IN_ONE_DOCUMENT
        if is_repeated and self.documents >= _LEAST_SHARE * documents:
            share = f"{min(self.documents, documents):,} of {count(documents, 'document')}"
            raise Error(
                "special-tokens-as-text",
                f"Special tokens such as {self.example} stand in {share}, and would be spelt out "
                "as ordinary text.",
                hint=Hint(
                    "If they are meant as tokens, as in rendered chats, pass "
                    "{--special-tokens parse}. If they are text, pass {--special-tokens text}: "
                    "finished work is kept."
                ),
            )


class MarkerWatch:
    def __init__(self, file: TokenizerFile) -> None:
        by_start = defaultdict(list)
        for token in file.added_tokens(special_only=True):
            if token.strip():
                by_start[token[0]].append(token)
        # Looking for single characters is far quicker than any pattern, and rules out most texts.
        self._patterns = {
            _shared_start(own): re.compile("|".join(map(re.escape, own)))
            for own in by_start.values()
        }

    def count(self, texts: list[str]) -> MarkerCounts:
        markers, marked = MarkerCounts(), set()
        for start, pattern in self._patterns.items():
            for number, text in enumerate(texts):
                if start[0] in text and start[-1] in text and (found := pattern.findall(text)):
                    marked.add(number)
                    markers.add(MarkerCounts(0, len(found), found[0]))
        markers.documents = len(marked)
        return markers


def _shared_start(tokens: list[str]) -> str:
    """Their first character, and the second too if they all share it."""
    starts = {token[:2] for token in tokens}
    return starts.pop() if len(starts) == 1 else tokens[0][0]
