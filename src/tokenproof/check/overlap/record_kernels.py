"""The hot loops of the default rule of `check overlap`. Plain twin: `record_rule.py`.

Words are compared by 64-bit hashes. A match needs several words, so collisions do not matter.
"""

from typing import Any, NamedTuple

import numpy as np

from tokenproof.base.kernels import inlined, kernel
from tokenproof.check.overlap.kernels import Array, Words

_ZERO, _NINE = 48, 57
_MIX = np.uint64(0x9E3779B97F4A7C15)
_SHIFT = np.uint64(32)
NUMBER = np.uint64(0x5DEECE66D)


class Texts(NamedTuple):
    """A benchmark's text t is the words `hashes[bounds[t]:bounds[t + 1]]`."""

    hashes: Array
    bounds: Array
    is_number: Array
    substance: Array
    # For a question, whether it also matches with other numbers in it.
    may_vary: Array
    # Whether it may follow a question, and the range of the texts that may follow it.
    may_follow: Array
    first_neighbours: Array
    last_neighbours: Array


def is_number_of(words: Words) -> Array:
    initials = words.letters[words.bounds[:-1]]
    found: Array = (initials >= _ZERO) & (initials <= _NINE)
    return found


@kernel
def without_digits(
    letters: Array, bounds: Array, hashes: Array, texts: Array, keys: Array, places: Array
) -> int:
    """Fold consecutive numbers into one NUMBER. Fills in the keys and each key's first word."""
    count = 0
    for word in range(len(hashes)):
        is_number = _ZERO <= letters[bounds[word]] <= _NINE
        if is_number and count and keys[count - 1] == NUMBER and texts[word - 1] == texts[word]:
            continue
        keys[count], places[count] = NUMBER if is_number else hashes[word], word
        count += 1
    return count


@inlined
def _mark_of(digest: Any, size: int) -> int:
    return np.int64((digest * _MIX) >> _SHIFT) & (size - 1)  # type: ignore[return-value]


@kernel
def set_marks(digests: Array, marks: Array) -> None:
    for digest in digests:
        marks[_mark_of(digest, len(marks))] = True


@kernel
def marked_runs(keys: Array, length: int, marks: Array, starts: Array, digests: Array) -> int:
    """Fills in the start and the digest of each run of `length` keys whose digest has a mark."""
    count, digest, oldest_factor = 0, np.uint64(0), np.uint64(1)
    for _ in range(length):
        oldest_factor *= _MIX
    for last in range(len(keys)):
        digest = digest * _MIX + keys[last]
        if last >= length:
            digest -= keys[last - length] * oldest_factor
        if last >= length - 1 and marks[_mark_of(digest, len(marks))]:
            starts[count], digests[count] = last - length + 1, digest
            count += 1
    return count


@kernel
def span_digests(words: Words, starts: Array, lengths: Array, may_vary: Array, out: Array) -> None:
    """The digest of each span of words. Where `may_vary` is set, all numbers hash alike."""
    for number in range(len(starts)):
        digest = np.uint64(may_vary[number])
        if starts[number] >= 0 and starts[number] + lengths[number] <= len(words.hashes):
            for word in range(starts[number], starts[number] + lengths[number]):
                is_folded = may_vary[number] and _ZERO <= words.letters[words.bounds[word]] <= _NINE
                digest = digest * _MIX + (NUMBER if is_folded else words.hashes[word])
        out[number] = digest


@inlined
def _changed_numbers(known: Texts, text: int, words: Words, place: int, owner: int) -> int:
    """How many of a text's numbers differ at this place, or -1 if any other word differs."""
    first, length = known.bounds[text], known.bounds[text + 1] - known.bounds[text]
    if place < 0 or place + length > len(words.hashes):
        return -1
    changed = 0
    for step in range(length):
        if words.hashes[place + step] == known.hashes[first + step]:
            continue
        is_number = _ZERO <= words.letters[words.bounds[place + step]] <= _NINE
        if not (is_number and known.is_number[first + step]):
            return -1
        changed += 1
    return changed if words.texts[place] == owner == words.texts[place + length - 1] else -1


@kernel
def follow_questions(
    known: Texts, words: Words, candidates: Array, most_label: int, is_used: Array, out: Array
) -> None:
    """Match each candidate, a question and the word where it may begin, and its followers.

    A row of `out` gets the word after the last follower, the number of followers, their substance
    plus the question's, and how many numbers differ. It stays 0 if the question is not there.
    """
    for number in range(len(candidates)):
        question, start = candidates[number, 0], candidates[number, 1]
        owner = words.texts[max(0, start)]
        changed = _changed_numbers(known, question, words, start, owner)
        if changed < 0 or (changed and not known.may_vary[question]):
            continue
        first, last = known.first_neighbours[question], known.last_neighbours[question]
        for text in range(first, last + 1):
            is_used[text - first] = text == question or not known.may_follow[text]
        place = end = start + known.bounds[question + 1] - known.bounds[question]
        gap, followers, substance = 0, 0, known.substance[question]
        while place < len(words.hashes) and words.texts[place] == owner and gap <= most_label:
            best, longest = -1, 0
            for text in range(first, last + 1):
                length = known.bounds[text + 1] - known.bounds[text]
                is_better = length > longest and not is_used[text - first]
                if is_better and _changed_numbers(known, text, words, place, owner) == 0:
                    best, longest = text, length
            if best < 0:
                gap += words.weights[place]
                place += 1
                continue
            is_used[best - first] = True
            place = end = place + longest
            gap, followers, substance = 0, followers + 1, substance + known.substance[best]
        out[number, 0], out[number, 1] = end, followers
        out[number, 2], out[number, 3] = substance, changed
