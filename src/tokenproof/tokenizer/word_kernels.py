"""SentencePiece-style BPE, word by word. Plain twin: the reference library itself.

Such a tokenizer merges over a whole text. But two characters end up in one token only if some
merge joins a token that ends with the first to a token that begins with the second. Between any
other two the text can be cut, and the words on each side merged alone. Most words repeat, so
their ids are kept in a cache. A word of n characters that is not there takes O(n log n).

A symbol is a token's id or, for a character without a token, `FIRST_CHARACTER` plus its code.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenproof.base.kernels import inlined, kernel

Array = NDArray[Any]

SPACE, MARK = 0x20, 0x2581
FIRST_CHARACTER = 1 << 30
# When to put the word mark (U+2581) before a stretch of text between added tokens.
NEVER, FIRST_IF_MISSING, IF_MISSING, ALWAYS = range(4)
# In the tree of added tokens: no token ends here, or one that is to be read as plain text.
NO_TOKEN, PLAIN_TEXT = -1, -2

JOINED_BITS = 22
_SLOT_BITS = 20
_CACHE_ITEMS = 1 << 23
_LONGEST_CACHED = 128
_NO_RANK = (1 << 31) - 1
_MIX = np.uint64(0x9E3779B97F4A7C15)


class Model(NamedTuple):
    """`merges` and `tree` are tables for `insert`."""

    # The symbol of each code point, and the id of each byte.
    symbols: Array
    byte_ids: Array
    # (left, right) to (rank, merged id). Among equal ranks, the leftmost merges first.
    merges: Array
    # By `joined_index`: whether a merge may join two characters. A false yes only loses a cut.
    joined: Array
    # A trie of the added tokens, from (node, code) to (child, id). `opens_token` says, by `code &
    # 0xFFFF`, whether one of them may begin with that code.
    tree: Array
    opens_token: Array
    mark_rule: int


class Cache(NamedTuple):
    """A slot points into `items`, at a word's length, its count of ids, its codes and its ids."""

    slots: Array
    # The first item is where the next word goes.
    items: Array


def empty_cache() -> Cache:
    cache = Cache(np.zeros(1 << _SLOT_BITS, np.int32), np.empty(_CACHE_ITEMS, np.int32))
    cache.items[0] = 1
    return cache


def joined_index(left: Any, right: Any) -> Any:
    return (left * 257 + right) & ((1 << JOINED_BITS) - 1)


_joined_index = inlined(joined_index)


@kernel
def _row(table: Array, first: int, second: int) -> int:
    """The row that holds this key, or the free one where it would go."""
    key = np.int64(first) << 32 | second
    last = len(table) - 1
    row = np.int64(np.uint64(key) * _MIX >> np.uint64(40)) & last
    while table[row, 0] >= 0 and (table[row, 0] != first or table[row, 1] != second):
        row = (row + 1) & last
    return row


@kernel
def insert(table: Array, rows: Array) -> None:
    """Fill a hash table of rows: two keys and two values. A free row is -1; a later row wins."""
    for entry in rows:
        row = _row(table, entry[0], entry[1])
        for column in range(4):
            table[row, column] = entry[column]


@kernel
def encode_texts(
    model: Model,
    cache: Cache,
    codes: Array,
    text_offsets: Array,
    scratch: Array,
    heap: Array,
    ids: Array,
    offsets: Array,
) -> None:
    """For a longest text of n codes, `scratch` is 5 by n + 1 and `heap` holds 3 (n + 1)."""
    count = offsets[0] = 0
    for number in range(len(text_offsets) - 1):
        text = codes[text_offsets[number] : text_offsets[number + 1]]
        start = 0
        while start < len(text):
            stop, after, token = _next_added_token(model, text, start)
            if start < stop:
                marked = _with_marks(text[start:stop], start == 0, model.mark_rule, scratch[0])
                count = _encode_words(model, cache, marked, scratch, heap, ids, count)
            if token >= 0:
                ids[count] = token
                count += 1
            start = after
        offsets[number + 1] = count


@kernel
def _next_added_token(model: Model, text: Array, start: int) -> tuple[int, int, int]:
    """The start, end and id of the next added token. Of those that start there, the longest."""
    while start < len(text):
        after, token = start + 1, NO_TOKEN
        if model.opens_token[text[start] & 0xFFFF]:
            node = 0
            for place in range(start, len(text)):
                row = _row(model.tree, node, text[place])
                node = model.tree[row, 2]
                if node < 0:
                    break
                if model.tree[row, 3] != NO_TOKEN:
                    after, token = place + 1, model.tree[row, 3]
            if token >= 0:
                return start, after, token
        start = after
    return len(text), len(text), NO_TOKEN


@inlined
def _with_marks(text: Array, is_first: bool, rule: int, out: Array) -> Array:
    out[0] = MARK
    for place in range(len(text)):
        out[place + 1] = MARK if text[place] == SPACE else text[place]
    is_due = rule == IF_MISSING or (rule == FIRST_IF_MISSING and is_first)
    adds_mark = rule == ALWAYS or (is_due and out[1] != MARK)
    return out[0 if adds_mark else 1 : len(text) + 1]


@kernel
def _encode_words(
    model: Model, cache: Cache, text: Array, scratch: Array, heap: Array, ids: Array, count: int
) -> int:
    slots, items, joined = cache.slots, cache.items, model.joined
    start = 0
    while start < len(text):
        digest, stop = np.uint64(text[start]) * _MIX, start + 1
        while stop < len(text) and joined[_joined_index(text[stop - 1], text[stop])]:
            digest = (digest + np.uint64(text[stop])) * _MIX
            stop += 1
        word, slot = text[start:stop], digest >> np.uint64(64 - _SLOT_BITS)
        start, entry = stop, slots[slot]
        if entry and _holds(items, entry, word):
            first = entry + 2 + len(word)
            for place in range(items[entry + 1]):
                ids[count + place] = items[first + place]
            count += items[entry + 1]
            continue
        end = _merge(model, word, scratch, heap, ids, count)
        if len(word) <= _LONGEST_CACHED:
            _remember(cache, slot, word, ids[count:end])
        count = end
    return count


@inlined
def _holds(items: Array, entry: int, word: Array) -> bool:
    if items[entry] != len(word):
        return False
    differs = 0
    for place in range(len(word)):
        differs |= items[entry + 2 + place] ^ word[place]
    return differs == 0


@inlined
def _remember(cache: Cache, slot: int, word: Array, ids: Array) -> None:
    items, size = cache.items, 2 + len(word) + len(ids)
    if items[0] + size > len(items):
        cache.slots[:] = 0
        items[0] = 1
    entry = cache.slots[slot] = items[0]
    items[0] += size
    items[entry], items[entry + 1] = len(word), len(ids)
    for place in range(len(word)):
        items[entry + 2 + place] = word[place]
    for place in range(len(ids)):
        items[entry + 2 + len(word) + place] = ids[place]


@kernel
def _merge(model: Model, word: Array, scratch: Array, heap: Array, ids: Array, count: int) -> int:
    """The symbols form a linked list, and the heap orders their pairs by rank, then by place."""
    symbols, before, after, ranks = scratch[1], scratch[2], scratch[3], scratch[4]
    merges, length, size = model.merges, len(word), 0
    for place in range(length):
        symbols[place], ranks[place] = model.symbols[word[place]], _NO_RANK
        before[place], after[place] = place - 1, place + 1
    for place in range(length - 1):
        size = _offer(merges, symbols, ranks, place, place + 1, heap, size)
    while size:
        rank, place = heap[0] >> 32, heap[0] & 0xFFFFFFFF
        size = _pop(heap, size)
        if ranks[place] != rank:  # One of the two has been merged since.
            continue
        gone = after[place]
        symbols[place] = merges[_row(merges, symbols[place], symbols[gone]), 3]
        ranks[place] = ranks[gone] = _NO_RANK
        after[place] = after[gone]
        if after[place] < length:
            before[after[place]] = place
            size = _offer(merges, symbols, ranks, place, after[place], heap, size)
        if before[place] >= 0:
            size = _offer(merges, symbols, ranks, before[place], place, heap, size)
    place = 0
    while place < length:
        if symbols[place] < FIRST_CHARACTER:
            ids[count] = symbols[place]
            count += 1
        else:
            count = _spell_bytes(symbols[place] - FIRST_CHARACTER, model.byte_ids, ids, count)
        place = after[place]
    return count


@kernel
def _offer(
    merges: Array, symbols: Array, ranks: Array, left: int, right: int, heap: Array, size: int
) -> int:
    """Put a pair on the heap, if it can merge."""
    rank = merges[_row(merges, symbols[left], symbols[right]), 2]
    ranks[left] = rank if rank >= 0 else _NO_RANK
    if rank < 0:
        return size
    item, place = np.int64(rank) << 32 | left, size
    while place and heap[(place - 1) >> 1] > item:
        heap[place] = heap[(place - 1) >> 1]
        place = (place - 1) >> 1
    heap[place] = item
    return size + 1


@kernel
def _pop(heap: Array, size: int) -> int:
    size -= 1
    item, place = heap[size], 0
    while 2 * place + 1 < size:
        child = 2 * place + 1
        if child + 1 < size and heap[child + 1] < heap[child]:
            child += 1
        if heap[child] >= item:
            break
        heap[place], place = heap[child], child
    heap[place] = item
    return size


@inlined
def _spell_bytes(code: int, byte_ids: Array, ids: Array, count: int) -> int:
    """The tokens of a character's bytes in UTF-8."""
    more = (code > 0x7F) + (code > 0x7FF) + (code > 0xFFFF)
    lead = (0xFF80 >> more) & 0xFF if more else 0
    ids[count] = byte_ids[lead | code >> 6 * more]
    for place in range(1, more + 1):
        ids[count + place] = byte_ids[0x80 | (code >> 6 * (more - place)) & 0x3F]
    return count + more + 1
