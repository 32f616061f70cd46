"""The engine for SentencePiece-style BPE. `word_kernels` explains the method."""

import sys
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from tokenproof.base.arrays import offsets_from
from tokenproof.tokenizer import word_kernels as kernels
from tokenproof.tokenizer.engine import Encoded
from tokenproof.tokenizer.json_tokenizer import tokenizer_of
from tokenproof.tokenizer.makers import FromSentencePiece
from tokenproof.tokenizer.spelling import WORD_MARK
from tokenproof.tokenizer.tokenizer_file import TokenizerFile
from tokenproof.tokenizer.word_rules import WordRules, rules_of_json, rules_of_sentencepiece

NAME = "word-by-word BPE"
_MOST_IDS_OF_A_CHARACTER = 4


class WordEngine:
    library = NAME
    has_own_unicode_tables = False

    def __init__(self, rules: WordRules, byte_ids: list[int]) -> None:
        self.doubtful_tokens = rules.doubtful_tokens
        self._marks_first = rules.marks_first
        self._opening = " " if rules.marks_first and rules.mark_rule == kernels.ALWAYS else ""
        self._model = kernels.Model(
            _symbols(rules.vocabulary),
            np.array(byte_ids, np.int32),
            *_merge_tables(rules),
            *_tree_tables(rules.added),
            kernels.NEVER if rules.marks_first else rules.mark_rule,
        )
        self._cache = kernels.empty_cache()
        self.encode_batch([])  # Load the kernel now, so that forked workers share it.

    def encode_batch(self, texts: list[str]) -> Encoded:
        if self._opening:
            texts = [text and self._opening + text for text in texts]
        codes = np.frombuffer(bytearray().join([t.encode("utf-32-le") for t in texts]), np.int32)
        if self._marks_first:
            codes += (codes == kernels.SPACE) * np.int32(kernels.MARK - kernels.SPACE)
        lengths = list(map(len, texts))
        # These are sized for the worst case. Pages that are never touched take no memory.
        room = max(lengths, default=0) + 1
        scratch, heap = np.empty((5, room), np.int32), np.empty(3 * room, np.int64)
        ids = np.empty(_MOST_IDS_OF_A_CHARACTER * len(codes) + len(texts), np.uint32)
        offsets = np.empty(len(texts) + 1, np.int64)
        kernels.encode_texts(
            self._model, self._cache, codes, offsets_from(lengths), scratch, heap, ids, offsets
        )
        return Encoded(ids[: offsets[-1]], offsets)


@lru_cache(maxsize=1)
def load(file: TokenizerFile, parse_special: bool) -> WordEngine | None:
    """Cached, so that forked workers find the one that their parent loaded."""
    tokenizer = tokenizer_of(file, parse_special)
    if isinstance(tokenizer, FromSentencePiece):
        rules = rules_of_sentencepiece(tokenizer.model_proto())
    else:
        rules = rules_of_json(file, tokenizer, parse_special)
    if rules is None or WORD_MARK not in rules.vocabulary or not (byte_ids := rules.byte_ids()):
        return None
    return WordEngine(rules, byte_ids)


def _symbols(vocabulary: dict[str, int]) -> kernels.Array:
    symbols = np.arange(sys.maxunicode + 1, dtype=np.int32) + kernels.FIRST_CHARACTER
    single = {ord(token): number for token, number in vocabulary.items() if len(token) == 1}
    symbols[list(single)] = list(single.values())
    return symbols


def _merge_tables(rules: WordRules) -> tuple[kernels.Array, kernels.Array]:
    ids = rules.vocabulary

    def symbol(token: str) -> int:
        return ids[token] if token in ids else kernels.FIRST_CHARACTER + ord(token)

    rows = [(symbol(a), symbol(b), rank, ids[a + b]) for a, b, rank in rules.merges]
    joined = np.zeros(1 << kernels.JOINED_BITS, np.bool_)
    edges = {(left[-1], right[0]) for left, right, _ in rules.merges}
    joined[[kernels.joined_index(ord(last), ord(first)) for last, first in edges]] = True
    return _table(rows), joined


def _tree_tables(added: dict[str, int]) -> tuple[kernels.Array, kernels.Array]:
    nodes = {"": 0}
    for token in added:
        for end in range(1, len(token) + 1):
            nodes.setdefault(token[:end], len(nodes))
    rows = [
        (nodes[text[:-1]], ord(text[-1]), node, added.get(text, kernels.NO_TOKEN))
        for text, node in nodes.items()
        if text
    ]
    opens_token = np.zeros(1 << 16, np.bool_)
    opens_token[[ord(text) & 0xFFFF for text in nodes if len(text) == 1]] = True
    return _table(rows), opens_token


def _table(rows: Sequence[tuple[int, int, int, int]]) -> kernels.Array:
    """A hash table of the rows. It is at most half full, and its length is a power of two."""
    table = np.full((2 << len(rows).bit_length(), 4), -1, np.int32)
    kernels.insert(table, np.array(rows, np.int32).reshape(-1, 4))
    return table
