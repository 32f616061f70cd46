"""The tables that the compiled tokenizer needs, and its result."""

import sys
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenproof.prepare.bert import tokenizer_kernels as kernels
from tokenproof.prepare.bert.characters import IDEOGRAPHS, STRIPPED, unicode11
from tokenproof.prepare.bert.settings import BertSettings
from tokenproof.prepare.bert.vocabulary import is_unused_token


class Tokenized(NamedTuple):
    """Both lists of edges start at 0: sentences count tokens, and documents count sentences."""

    tokens: NDArray[np.int32]
    sentence_edges: NDArray[np.int64]
    document_edges: NDArray[np.int64]


def tokenize(text: bytes, ids: dict[str, int], settings: BertSettings) -> Tokenized:
    """`text` is valid UTF-8 without CR, and each line ends in LF."""
    data = np.frombuffer(text, np.uint8)
    line_ends = np.flatnonzero(data == 10)
    longest = int(np.diff(line_ends, prepend=-1).max(initial=0))
    # No character gives more tokens than it has bytes, even when it is decomposed.
    out = np.empty(len(text) + 1, np.int32)
    sentence_edges, document_edges = (np.zeros(len(line_ends) + 1, np.int64) for _ in range(2))
    keep = settings.preserve_unused_tokens
    sentences, documents = kernels.tokenize(
        data,
        _character_tables(),
        _trie(ids),
        np.array([keep and is_unused_token(entry) for entry in ids], bool),
        ids["[UNK]"],
        bool(settings.do_lower_case),
        np.empty(longest, np.int32),
        np.empty(kernels.MOST_CODES_FOR_ONE * (longest + 1), np.int32),
        out,
        sentence_edges,
        document_edges,
    )
    tokens = out[: sentence_edges[sentences]]
    return Tokenized(tokens, sentence_edges[: sentences + 1], document_edges[: documents + 1])


def _trie(ids: dict[str, int]) -> NDArray[np.int64]:
    codes = np.frombuffer("".join(f"{entry}\n" for entry in ids).encode("utf-32-le"), "<i4")
    trie = np.full((1 << len(codes).bit_length(), 3), -1, np.int64)
    kernels.fill_trie(codes, trie)
    return trie


@cache
def _character_tables() -> tuple[NDArray[Any], NDArray[Any], NDArray[Any], NDArray[Any]]:
    """Each code's flags, combining class, and row in the table of lowered, decomposed forms."""
    table = unicode11()
    flags, classes = (np.zeros(sys.maxunicode + 1, np.uint8) for _ in range(2))
    for flag, ranges in (
        (kernels.SEPARATOR, table.separators),
        (kernels.DELETED, table.deleted),
        (kernels.IDEOGRAPH, IDEOGRAPHS),
        (kernels.SPLIT_OFF, table.split_off),
        (kernels.MARK, table.mark),
        (kernels.CASED, table.cased),
        (kernels.CASE_IGNORABLE, table.case_ignorable),
        (kernels.STRIPPED, [(ord(space), ord(space)) for space in STRIPPED]),
    ):
        for first, last in ranges:
            flags[first : last + 1] |= flag
    for code, value in table.combining:
        classes[code] = value
    lower, decomposed = (
        {code: rest for code, *rest in rows} for rows in (table.lower, table.decomposed)
    )
    changed = sorted({*lower, *decomposed})
    folds = np.zeros((len(changed) + 1, kernels.MOST_CODES_FOR_ONE), np.int32)
    for row, code in enumerate(changed, 1):
        codes = [part for low in lower.get(code, [code]) for part in decomposed.get(low, [low])]
        folds[row, : len(codes)] = codes
    fold_rows = np.zeros(sys.maxunicode + 1, np.uint16)
    fold_rows[changed] = np.arange(1, len(folds))
    return flags, classes, fold_rows, folds
