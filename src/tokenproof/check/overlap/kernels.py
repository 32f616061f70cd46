"""The hot loops of `check overlap`, each linear in its input. Plain twin: `reference.py`.

A run is a sequence of consecutive words, identified by the index of its last word. `letters` holds
all words, each followed by a space, so two runs are equal exactly if their letters are.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenproof.base.kernels import inlined, kernel

Array = NDArray[Any]
_SPACE = 32
_MIX = np.uint64(0x9E3779B97F4A7C15)
_SHIFT = np.uint64(29)


class Folding(NamedTuple):
    """Character c is compared as `pool[starts[c]:][:lengths[c]]`."""

    starts: Array
    lengths: Array
    weights: Array
    pool: Array


class Words(NamedTuple):
    """Word w is `letters[bounds[w]:bounds[w + 1]]`, and was `text[starts[w]:stops[w]]`."""

    letters: Array
    bounds: Array
    hashes: Array
    weights: Array
    # The number of each word's text. A NUL ends a text.
    texts: Array
    starts: Array
    stops: Array


class Index(NamedTuple):
    """A benchmark's runs. `slots` is a hash table of run numbers plus one."""

    words: Words
    slots: Array
    # For each run: its first word, its hash, and the first run with the same words, or -1.
    firsts: Array
    hashes: Array
    same: Array
    # A bit filter on the hashes of each run's last `fewest` words, to rule out most places quickly.
    endings: Array
    fewest: int
    least_weight: int
    full_weight: int


@kernel
def spell(ids: Array, ends: Array, offsets: Array, spellings: Array, out: Array) -> int:
    """Write each token's bytes, and a NUL at each of the `ends`. Returns their length."""
    size = start = 0
    for end in ends:
        for place in range(start, end):
            for at in range(offsets[ids[place]], offsets[ids[place] + 1]):
                out[size] = spellings[at]
                size += 1
        out[size] = 0
        size, start = size + 1, end
    return size


@kernel
def split_words(characters: Array, folding: Folding, out: Words) -> int:
    """The text must end in a NUL. Returns the number of words."""
    word = size = begun = text = last = 0
    digest = np.uint64(0)
    out.bounds[0] = 0
    for place in range(len(characters)):
        character = characters[place]
        first, length = folding.starts[character], folding.lengths[character]
        for at in range(first, first + length):
            letter = folding.pool[at]
            if letter != _SPACE:
                if size == begun:
                    out.starts[word], out.weights[word] = place, folding.weights[letter]
                out.letters[size] = letter
                size, last, digest = size + 1, place, (digest + letter) * _MIX
            elif size > begun:
                out.letters[size] = _SPACE
                out.hashes[word] = digest ^ (digest >> _SHIFT)
                out.texts[word], out.stops[word] = text, last + 1
                word, size, digest = word + 1, size + 1, np.uint64(0)
                out.bounds[word] = begun = size
        if length == 0 and size > begun:  # An accent stays with its letter.
            last = place
        text += character == 0
    return word


@inlined
def _ending(hashes: Array, last: int, fewest: int, size: int) -> int:
    digest = np.uint64(0)
    for word in range(last - fewest + 1, last + 1):
        digest = (digest << np.uint64(5)) + hashes[word]
    return np.int64((digest * _MIX) >> _SHIFT) & (size - 1)  # type: ignore[return-value]


@inlined
def _extended(digest: Any, word: Any) -> Any:
    digest = (digest + word) * _MIX
    return digest ^ (digest >> _SHIFT)


@kernel
def _slot_of(index: Index, words: Words, first: int, last: int, digest: Any) -> int:
    """The slot of the run with these very words, or else the free slot that it would take."""
    known, mask = index.words, len(index.slots) - 1
    start, size = words.bounds[first], words.bounds[last + 1] - words.bounds[first]
    slot = np.int64(digest >> np.uint64(1)) & mask
    while index.slots[slot]:
        run = index.slots[slot] - 1
        other = known.bounds[index.firsts[run]]
        if index.hashes[run] == digest and known.bounds[run + 1] - other == size:
            at = 0
            while at < size and words.letters[start + at] == known.letters[other + at]:
                at += 1
            if at == size:
                break
        slot = (slot + 1) & mask
    return int(slot)


@kernel
def fill_index(index: Index) -> None:
    words = index.words
    for last in range(len(words.hashes)):
        first, weight, digest = last + 1, 0, np.uint64(0)
        while weight < index.full_weight and first and words.texts[first - 1] == words.texts[last]:
            first -= 1
            weight, digest = weight + words.weights[first], _extended(digest, words.hashes[first])
        ends_text = last + 1 == len(words.hashes) or words.texts[last + 1] != words.texts[last]
        index.same[last] = -1
        if weight >= index.full_weight or (ends_text and weight >= index.least_weight):
            index.firsts[last], index.hashes[last] = first, digest
            slot = _slot_of(index, words, first, last, digest)
            if not index.slots[slot]:
                index.slots[slot] = last + 1
            index.same[last] = index.slots[slot] - 1
            index.endings[_ending(words.hashes, last, index.fewest, len(index.endings))] = True


@kernel
def find_runs(index: Index, words: Words, start: int, stop: int, out: Array) -> int:
    """Find the index's runs in words `start` to `stop`. A row of `out` is a last word and its run.

    Returns how many there are, even if `out` has no room for all.
    """
    found = 0
    for last in range(start + index.fewest - 1, stop):
        if not index.endings[_ending(words.hashes, last, index.fewest, len(index.endings))]:
            continue
        first, weight, digest = last + 1, 0, np.uint64(0)
        while (
            weight < index.full_weight
            and first > start
            and words.texts[first - 1] == words.texts[last]
        ):
            first -= 1
            weight, digest = weight + words.weights[first], _extended(digest, words.hashes[first])
            if weight >= index.least_weight:
                run = index.slots[_slot_of(index, words, first, last, digest)] - 1
                if run >= 0 and found < len(out):
                    out[found, 0], out[found, 1] = last, run
                found += run >= 0
    return found
