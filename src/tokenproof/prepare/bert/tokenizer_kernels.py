"""BERT's tokenizer as one compiled pass over UTF-8. Plain twin: `reference_tokenizer.py`.

The vocabulary is a trie in a hash table: the key `node << 21 | code` leads to the next node.
Node 0 starts a word and node 1 continues one.
"""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tokenproof.base.kernels import inlined, kernel

Array: TypeAlias = NDArray[Any]

SEPARATOR, DELETED, IDEOGRAPH, SPLIT_OFF, MARK, CASED, CASE_IGNORABLE, STRIPPED = (
    1 << bit for bit in range(8)
)
_LONGEST_WORD = 200
_SIGMA, _FINAL_SIGMA = 0x3A3, 0x3C2
_FIRST_SYLLABLE, _LAST_SYLLABLE = 0xAC00, 0xD7A3
MOST_CODES_FOR_ONE = 4


@inlined
def _slot(trie: Array, node: int, code: int) -> int:
    """The row of the hash table for this edge.

    A row holds its key, the next node, and that node's token.
    """
    key = np.int64(node) << 21 | code
    last = np.uint64(len(trie) - 1)
    slot = np.uint64(key * 0x2545F4914F6CDD1D >> 32) & last
    while trie[slot, 0] != key and trie[slot, 0] >= 0:
        slot = (slot + np.uint64(1)) & last
    return slot


@kernel
def fill_trie(codes: Array, trie: Array) -> None:
    """`codes` are the entries, each closed by a line feed. `trie` starts as all -1."""
    nodes, token, start = 2, 0, 0
    for stop in range(len(codes)):
        if codes[stop] != 10:
            continue
        continues = stop - start > 2 and codes[start] == 35 and codes[start + 1] == 35
        node = 1 if continues else 0
        for i in range(start + 2 * continues, stop):
            slot = _slot(trie, node, codes[i])
            if trie[slot, 0] < 0:
                trie[slot, 0], trie[slot, 1] = np.int64(node) << 21 | codes[i], nodes
                nodes += 1
            node = trie[slot, 1]
            if i == stop - 1:
                trie[slot, 2] = token
        token, start = token + 1, stop + 1


@inlined
def _longest_piece(trie: Array, node: int, word: Array, start: int, stop: int) -> tuple[int, int]:
    token, end = -1, start
    for i in range(start, stop):
        slot = _slot(trie, node, word[i])
        node = trie[slot, 1]
        if node < 0:
            break
        if trie[slot, 2] >= 0:
            token, end = trie[slot, 2], i + 1
    return token, end


@inlined
def _word_pieces(
    trie: Array, word: Array, start: int, stop: int, unknown: int, out: Array, used: int
) -> int:
    first, at, token = used, start, 0 if stop - start <= _LONGEST_WORD else -1
    while at < stop and token >= 0:
        token, at = _longest_piece(trie, 0 if at == start else 1, word, at, stop)
        out[used] = token
        used += 1
    if token < 0:
        out[first] = unknown
        used = first + 1
    return used


@kernel
def _is_final_sigma(word: Array, length: int, at: int, flags: Array) -> bool:
    before, after = at - 1, at + 1
    while before >= 0 and flags[word[before]] & CASE_IGNORABLE:
        before -= 1
    while after < length and flags[word[after]] & CASE_IGNORABLE:
        after += 1
    follows_letter = before >= 0 and flags[word[before]] & CASED != 0
    return follows_letter and not (after < length and flags[word[after]] & CASED != 0)


@kernel
def _fold(
    word: Array,
    length: int,
    flags: Array,
    classes: Array,
    fold_rows: Array,
    folds: Array,
    out: Array,
) -> int:
    """Lowercase, apply NFD, and drop combining marks. `word` is overwritten."""
    used = 0
    for at in range(length):
        code = word[at]
        if code == _SIGMA and _is_final_sigma(word, length, at, flags):
            code = _FINAL_SIGMA
        if _FIRST_SYLLABLE <= code <= _LAST_SYLLABLE:
            rest, tail = divmod(code - _FIRST_SYLLABLE, 28)
            out[used], out[used + 1], out[used + 2] = (
                0x1100 + rest // 21,
                0x1161 + rest % 21,
                0x11A7 + tail,
            )
            used += 3 if tail else 2
        elif fold_rows[code]:
            for folded in folds[fold_rows[code]]:
                out[used] = folded
                used += folded != 0
        else:
            out[used] = code
            used += 1
    # Dropping marks before the sort gives the same result. A mark of class 0 still ends a run.
    kept, run = 0, 0
    for at in range(used + 1):
        code = out[at] if at < used else 0
        if classes[code] == 0:
            if kept - run > 1:
                _sort_by_class(out[run:kept], classes, word)
            run = kept + (flags[code] & MARK == 0)
        out[kept] = code
        kept += at < used and flags[code] & MARK == 0
    return kept


@kernel
def _sort_by_class(codes: Array, classes: Array, scratch: Array) -> None:
    """A stable sort with one pass for each combining class, so it is linear in the run's length."""
    done, lowest = 0, 0
    while done < len(codes):
        following = 256
        for code in codes:
            if classes[code] == lowest:
                scratch[done] = code
                done += 1
            elif classes[code] > lowest:
                following = min(following, classes[code])
        lowest = following
    for i in range(len(codes)):
        codes[i] = scratch[i]


@inlined
def _decode(text: Array, at: int) -> tuple[int, int]:
    code = np.int64(text[at])
    extra = (code >= 0xC0) + (code >= 0xE0) + (code >= 0xF0) if code >= 0x80 else 0
    if extra:
        code &= 0x3F >> extra
        for i in range(1, extra + 1):
            code = code << 6 | text[at + i] & 0x3F
    return code, at + 1 + extra


@kernel
def tokenize(
    text: Array,
    characters: tuple[Array, Array, Array, Array],
    trie: Array,
    is_preserved: Array,
    unknown: int,
    lower: bool,
    word: Array,
    folded: Array,
    out: Array,
    sentence_ends: Array,
    document_ends: Array,
) -> tuple[int, int]:
    """Fill `out` and both arrays of ends, and return the numbers of sentences and documents.

    `text` is valid and ends in a line feed. `word` and `folded` are scratch for the longest line.
    """
    flags, classes, fold_rows, folds = characters
    used, sentences, documents, length, at = 0, 0, 0, 0, 0
    is_blank, is_ascii, ends_word = True, True, False
    while at < len(text):
        code, following = _decode(text, at)
        kind = flags[code]
        # An ideograph first ends the word before it, and is then read again as a word.
        if not ends_word and not (kind & IDEOGRAPH and length):
            at = following
            is_blank = is_blank and kind & STRIPPED != 0
            if kind & SEPARATOR == 0:
                if kind & DELETED == 0:
                    word[length] = code
                    length += 1
                    is_ascii = is_ascii and code < 128
                    ends_word = kind & IDEOGRAPH != 0
                continue
        else:
            code = 0
        token, end = _longest_piece(trie, 0, word, 0, length if length and word[0] == 91 else 0)
        if token >= 0 and end == length and is_preserved[token]:
            out[used] = token
            used += 1
            length = 0
        if lower and not is_ascii:
            length = _fold(word, length, flags, classes, fold_rows, folds, folded)
        else:
            for i in range(length):
                folded[i] = word[i] + 32 * (lower and 65 <= word[i] <= 90)
        start = 0
        while start < length:
            stop = start + 1
            if flags[folded[start]] & SPLIT_OFF == 0:
                while stop < length and flags[folded[stop]] & SPLIT_OFF == 0:
                    stop += 1
            used = _word_pieces(trie, folded, start, stop, unknown, out, used)
            start = stop
        length, is_ascii, ends_word = 0, True, False
        if code == 10:
            if used > sentence_ends[sentences]:
                sentences += 1
                sentence_ends[sentences] = used
            if (is_blank or at == len(text)) and sentences > document_ends[documents]:
                documents += 1
                document_ends[documents] = sentences
            is_blank = True
    return sentences, documents
