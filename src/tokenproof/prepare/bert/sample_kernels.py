"""MLPerf's random pairing and masking, compiled. Plain twin: `reference.py`.

A generator is a uint32 array: MT19937's 624 words, the 624 outputs made from them, and the place
of the next output. A sample is kept as two ranges of the text's tokens and a list of changes.
"""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tokenproof.base.kernels import inlined, kernel

Array: TypeAlias = NDArray[Any]

WORDS = 624
PLACE = 2 * WORDS
# The columns of a sample.
A_START, A_LENGTH, B_START, B_LENGTH, IS_RANDOM, MASKED, COLUMNS = range(7)
_FLOAT_ONE = 0x3F800000


@inlined
def _twisted(own: int, following: int, far: int) -> int:
    mixed = own & 0x80000000 | following & 0x7FFFFFFF
    return far ^ mixed >> 1 ^ (mixed & 1) * 0x9908B0DF


@kernel
def _refill(generator: Array) -> None:
    for i in range(227):
        generator[i] = _twisted(generator[i], generator[i + 1], generator[i + 397])
    for i in range(396):
        generator[i + 227] = _twisted(generator[i + 227], generator[i + 228], generator[i])
    generator[623] = _twisted(generator[623], generator[0], generator[396])
    for i in range(WORDS):
        word = generator[i]
        word = np.uint32(word ^ word >> 11)
        word = np.uint32(word ^ word << 7 & 0x9D2C5680)
        word = np.uint32(word ^ word << 15 & 0xEFC60000)
        generator[WORDS + i] = word ^ word >> 18
    generator[PLACE] = WORDS


@kernel
def _word(generator: Array) -> int:
    if generator[PLACE] == PLACE:
        _refill(generator)
    generator[PLACE] += 1
    return np.int64(generator[generator[PLACE] - 1])


@kernel
def _uniform(generator: Array) -> float:
    high = _word(generator) >> 5
    return (high * 67108864 + (_word(generator) >> 6)) / 9007199254740992.0


@kernel
def _bit_length(number: int) -> int:
    bits = 0
    while number >> bits:
        bits += 1
    return bits


@kernel
def _below(generator: Array, bound: int) -> int:
    shift = 32 - _bit_length(bound)
    drawn = bound
    while drawn >= bound:
        drawn = _word(generator) >> shift
    return drawn


@kernel
def shuffle(generator: Array, items: Array, count: int) -> None:
    """As `random.shuffle`. A rejected draw swaps an item with itself, which avoids a branch."""
    last, one = np.uint64(max(count - 1, 0)), np.uint64(1)
    place = np.uint64(generator[PLACE])
    while last >= one:
        bits = _bit_length(np.int64(last) + 1)
        lowest, shift = np.uint64((1 << bits - 1) - 1), np.uint64(32 - bits)
        while last >= lowest:
            if place == np.uint64(PLACE):
                _refill(generator)
                place = np.uint64(WORDS)
            drawn = np.uint64(generator[place]) >> shift
            place += one
            other = min(drawn, last)
            items[last], items[other] = items[other], items[last]
            last -= np.uint64(drawn <= last)
    generator[PLACE] = place


@inlined
def _reach(sentence_edges: Array, start: int, limit: int, tokens: int) -> int:
    stop = start + 1
    while stop < limit and sentence_edges[stop] - sentence_edges[start] < tokens:
        stop += 1
    return stop


@kernel
def pair_and_mask(
    generator: Array,
    text: tuple[Array, Array, Array],
    order: Array,
    short_probability: float,
    predictions_for: Array,
    whole_words: bool,
    continues_word: Array,
    mask_id: int,
    scratch: Array,
    samples: Array,
    changes: Array,
) -> tuple[int, int]:
    """One pass over the documents in `order`. Returns how many samples and changes it made.

    A change is a position and the id to put there, or -1 to keep it. `predictions_for` has an
    entry for each length up to the longest, and `scratch` three rows as long.
    """
    tokens, sentence_edges, document_edges = text
    room = len(predictions_for) - 4
    made, changed = 0, 0
    for own in range(len(order)):
        start, limit = document_edges[order[own]], document_edges[order[own] + 1]
        target = (
            2 + _below(generator, room - 1) if _uniform(generator) < short_probability else room
        )
        while start < limit:
            stop = _reach(sentence_edges, start, limit, target)
            middle = start + 1 + (_below(generator, stop - start - 1) if stop - start > 1 else 0)
            a_start, a_stop = sentence_edges[start], sentence_edges[middle]
            is_random = stop - start == 1 or _uniform(generator) < 0.5
            b_first, b_last, start = middle, stop, middle if is_random else stop
            if is_random:
                other, tries = own, 0
                while other == own and tries < 10:
                    other, tries = _below(generator, len(order)), tries + 1
                first, end = document_edges[order[other]], document_edges[order[other] + 1]
                b_first = first + _below(generator, end - first)
                b_last = _reach(sentence_edges, b_first, end, target - (a_stop - a_start))
            b_start, b_stop = sentence_edges[b_first], sentence_edges[b_last]
            for _ in range(a_stop - a_start + b_stop - b_start - room):
                front = _uniform(generator) < 0.5
                if a_stop - a_start > b_stop - b_start:
                    a_start, a_stop = a_start + front, a_stop - 1 + front
                else:
                    b_start, b_stop = b_start + front, b_stop - 1 + front
            a, b = tokens[a_start:a_stop], tokens[b_start:b_stop]
            wanted = predictions_for[len(a) + len(b) + 3]
            masked = _mask(
                generator,
                a,
                b,
                wanted,
                whole_words,
                continues_word,
                mask_id,
                scratch,
                changes[changed:],
            )
            sample = samples[made]
            sample[A_START], sample[A_LENGTH], sample[IS_RANDOM] = a_start, len(a), is_random
            sample[B_START], sample[B_LENGTH], sample[MASKED] = b_start, len(b), masked
            made, changed = made + 1, changed + masked
    return made, changed


@kernel
def _mask(
    generator: Array,
    a: Array,
    b: Array,
    wanted: int,
    whole_words: bool,
    continues_word: Array,
    mask_id: int,
    scratch: Array,
    changes: Array,
) -> int:
    """Choose the tokens to mask.

    A `place` counts only the tokens of A and B, while a position in the sample also counts [CLS]
    and the middle [SEP].
    """
    group_starts, group_order, new_ids = scratch[0], scratch[1], scratch[2]
    places = groups = len(a) + len(b)
    for place in range(places + 1):
        group_starts[place] = place
    _copy(group_starts, group_order[:places])
    _fill(new_ids[:places], -2)
    if whole_words:
        groups = 1
        for place in range(1, places):
            group_starts[groups] = place
            groups += not continues_word[a[place] if place < len(a) else b[place - len(a)]]
        group_starts[groups] = places
    shuffle(generator, group_order, groups)
    chosen, turn = 0, 0
    while chosen < wanted and turn < groups:
        first, stop = group_starts[group_order[turn]], group_starts[group_order[turn] + 1]
        turn += 1
        if chosen + stop - first <= wanted:
            chosen += stop - first
            for place in range(first, stop):
                if _uniform(generator) < 0.8:
                    new_ids[place] = mask_id
                else:
                    keep = _uniform(generator) < 0.5
                    new_ids[place] = -1 if keep else _below(generator, len(continues_word))
    found = np.uint64(0)
    for place in range(places):
        group_order[found] = place
        found += np.uint64(new_ids[place] != -2)
    for i in range(chosen):
        place = group_order[i]
        changes[i, 0], changes[i, 1] = place + 1 + (place >= len(a)), new_ids[place]
    return chosen


@kernel
def fill_rows(
    tokens: Array,
    samples: Array,
    changes: Array,
    change_starts: Array,
    numbers: Array,
    length: int,
    cls_id: int,
    sep_id: int,
    rows: Array,
) -> None:
    """Write the seven features of those samples side by side into `rows`, which are zeros."""
    predictions = (rows.shape[1] - 1) // 3 - length
    for n in range(len(numbers)):
        row, sample = rows[n], samples[numbers[n]]
        second = sample[A_LENGTH] + 2
        used = second + sample[B_LENGTH] + 1
        _copy(tokens[sample[A_START] :], row[1 : second - 1])
        _copy(tokens[sample[B_START] :], row[second : used - 1])
        row[0], row[second - 1], row[used - 1] = cls_id, sep_id, sep_id
        _fill(row[length : length + used], 1)
        _fill(row[2 * length + second : 2 * length + used], 1)
        ours, rest = changes[change_starts[numbers[n]] :], row[3 * length :]
        for i in range(sample[MASKED]):
            position, new_id = ours[i, 0], ours[i, 1]
            rest[i], rest[predictions + i], rest[2 * predictions + i] = (
                position,
                row[position],
                _FLOAT_ONE,
            )
            row[position] = new_id if new_id >= 0 else row[position]
        row[-1] = sample[IS_RANDOM]


@kernel
def _fill(target: Array, value: int) -> None:
    for i in range(len(target)):
        target[i] = value


@kernel
def _copy(source: Array, target: Array) -> None:
    for i in range(len(target)):
        target[i] = source[i]
