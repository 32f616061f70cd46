"""An index for finding a benchmark's records in documents. Plain twin: `record_rule.py`."""

from collections import Counter
from collections.abc import Iterator
from itertools import combinations, pairwise
from typing import NamedTuple

import numpy as np

from tokenproof.base.arrays import offsets_from, spread_ranges
from tokenproof.check.overlap import record_kernels as kernels
from tokenproof.check.overlap import record_rule as rule
from tokenproof.check.overlap.benchmark import Benchmark
from tokenproof.check.overlap.kernels import Array, Words
from tokenproof.check.overlap.reference import FEWEST_WORDS, WORD
from tokenproof.check.overlap.words import joined, split_words

# A question is looked up by an anchor: its rarest run, of the longest of these lengths that fits.
# If the question's numbers may vary, its anchor contains no number.
_ANCHOR_LENGTHS = (1, 2, 4, 8)
_MARKS_FOR_A_RUN = 16
_STEPS = np.arange(rule.RUN)
HIT = np.dtype(
    [("document", "i8"), ("text", "i8"), ("share", "f8"), ("first", "i8"), ("last", "i8")]
)


class _Folded(NamedTuple):
    """Words, with consecutive numbers folded into one key. `places` has each key's first word."""

    keys: Array
    places: Array

    @classmethod
    def of(cls, words: Words) -> "_Folded":
        keys, places = np.empty_like(words.hashes), np.empty(len(words.hashes), np.int32)
        count = kernels.without_digits(
            words.letters, words.bounds, words.hashes, words.texts, keys, places
        )
        return cls(keys[:count], places[:count])


class _DigestTable:
    """A sorted table from digests to their origins in the benchmark."""

    def __init__(self, digests: Array, origins: Array) -> None:
        order = np.argsort(digests, kind="stable")
        self._digests, self._origins = digests[order], origins[order]

    def matches(self, digests: Array) -> tuple[Array, Array]:
        """Each match, as an index into `digests` and the origin that it matches."""
        firsts = np.searchsorted(self._digests, digests)
        places = np.flatnonzero(self._digests.take(firsts, mode="clip") == digests)
        counts = np.searchsorted(self._digests, digests[places], "right") - firsts[places]
        return places.repeat(counts), self._origins[spread_ranges(firsts[places], counts)]


class _RunTable(_DigestTable):
    """Finds runs of one length."""

    def __init__(self, length: int, digests: Array, origins: Array) -> None:
        super().__init__(digests, origins)
        self._length = length
        self._marks = np.zeros(_MARKS_FOR_A_RUN << max(10, len(digests).bit_length()), bool)
        kernels.set_marks(digests, self._marks)

    def find(self, keys: Array) -> tuple[Array, Array]:
        """Pairs of a run's start among these keys, and its origin."""
        starts, digests = _runs(keys, self._length, self._marks)
        places, origins = self.matches(digests)
        return starts[places], origins


class RecordIndex:
    def __init__(self, benchmark: Benchmark) -> None:
        words = split_words(joined(benchmark.texts))
        self.record_of = np.array(benchmark.owners, np.int64)
        bounds = np.searchsorted(words.texts, np.arange(len(benchmark.texts) + 1))
        roles = _Roles(benchmark, words, bounds)
        self._text_of_word, self._weights = words.texts.copy(), words.weights.copy()
        self._texts = _texts_of(words, bounds, self.record_of, roles.is_template)
        self._needs_follower = roles.is_stock
        self._index_runs(words, roles)
        self._anchors = list(self._anchor_tables(roles.is_question))
        questions = np.flatnonzero(roles.is_question)
        may_vary, lengths = self._texts.may_vary[questions], np.diff(bounds)[questions]
        digests = _span_digests(words, bounds[questions], lengths, may_vary)
        self._questions = _DigestTable(digests, questions)
        # Boilerplate, such as a licence, may follow a question, but a leak need not include it.
        self.can_find_any = self._can_be_found(roles, self._texts.may_follow).any()
        can_be_found = self._can_be_found(roles, self._texts.may_follow & roles.is_own)
        self.searched = np.unique(self.record_of[can_be_found])

    def hits(self, words: Words, start: int, stop: int) -> Array:
        """The hits in words `start` to `stop`. `document` counts the texts of `words`, from 0."""
        own = slice(start, stop)
        words = Words(words.letters, *(column[own] for column in words[1:]))
        found = np.concatenate([self._by_question(words), self._by_runs(words)])
        found["first"] += start
        found["last"] += start
        return found

    def _index_runs(self, words: Words, roles: "_Roles") -> None:
        self._folded = keys, places = _Folded.of(words)
        texts = words.texts[places]
        starts, digests = _runs(keys, rule.RUN)
        is_inside = texts[starts] == texts[starts + rule.RUN - 1]
        starts, digests = starts[is_inside], digests[is_inside]

        # Each run once for each text, sorted by digest and then by text.
        order = np.argsort(digests, kind="stable")
        starts, digests = starts[order], digests[order]
        is_new = _changes(digests, texts[starts])
        starts, digests = starts[is_new], digests[is_new]
        records = self.record_of[texts[starts]]
        numbers = np.cumsum(_changes(digests)) - 1
        holders = np.bincount(numbers, _changes(digests, records) & roles.is_first_copy[records])

        is_letter = (np.diff(words.bounds) == 2) & (words.letters[words.bounds[:-1]] < 128)
        is_strong = (keys != kernels.NUMBER) & ~is_letter[places]
        is_kept = np.zeros(len(starts), bool)
        for one, other in combinations(range(rule.RUN), 2):
            a, b = starts + one, starts + other
            is_kept |= is_strong[a] & is_strong[b] & (keys[a] != keys[b])
        is_kept &= (holders[numbers] < roles.many) & roles.is_main[texts[starts]]

        is_own = np.zeros(len(keys), bool)
        for step in range(rule.RUN):
            is_own[starts[is_kept] + step] = True
        self._own = np.bincount(texts, words.weights[places] * is_own, len(self.record_of))
        own_numbers = np.bincount(texts, is_own & (keys == kernels.NUMBER), len(self.record_of))
        self._has_runs = self._own - own_numbers * (WORD // 2) >= FEWEST_WORDS * WORD
        is_kept &= self._has_runs[texts[starts]]
        self._runs = _RunTable(rule.RUN, digests[is_kept], starts[is_kept])

    def _anchor_tables(self, is_question: Array) -> Iterator[_RunTable]:
        known, texts = self._texts, self._text_of_word
        is_left = is_question.copy()
        for length in reversed(_ANCHOR_LENGTHS):
            starts, digests = _runs(known.hashes, length)
            owners = texts[starts]
            is_own = is_left[owners] & (owners == texts[starts + length - 1])
            is_own &= ~known.may_vary[owners] | _has_no_number(known.is_number, length)
            starts, digests = starts[is_own], digests[is_own]
            if not len(starts):
                continue
            is_left[texts[starts]] = False
            _, numbers, counts = np.unique(digests, return_inverse=True, return_counts=True)
            order = np.lexsort((counts[numbers], texts[starts]))
            rarest = order[_changes(texts[starts[order]])]
            # Questions from one template share an anchor. Keep one entry for each anchor, offset
            # and length. The digest of the whole question tells them apart later.
            questions = texts[starts[rarest]]
            first, stop = known.bounds[questions], known.bounds[questions + 1]
            shapes = (
                numbers[rarest],
                starts[rarest] - first,
                stop - first,
                known.may_vary[questions],
            )
            rarest = rarest[np.unique(np.stack(shapes), axis=1, return_index=True)[1]]
            yield _RunTable(length, digests[rarest], starts[rarest])

    def _can_be_found(self, roles: "_Roles", may_follow: Array) -> Array:
        """For each text, whether it can match: by its runs, or as a question with its followers."""
        known = self._texts
        first, stop = known.first_neighbours, known.last_neighbours + 1
        counts, sums = map(offsets_from, (may_follow, known.substance * may_follow))
        followers = counts[stop] - counts[first] - may_follow
        substance = sums[stop] - sums[first] + known.substance * ~may_follow
        found: Array = self._has_runs | (roles.is_question & _is_enough(followers, substance))
        return found

    def _by_question(self, words: Words) -> Array:
        known, pairs = self._texts, [np.zeros((0, 2), np.int64)]
        for table in self._anchors:
            starts, origins = table.find(words.hashes)
            alike = self._text_of_word[origins]
            starts = starts - origins + known.bounds[alike]
            lengths = known.bounds[alike + 1] - known.bounds[alike]
            digests = _span_digests(words, starts, lengths, known.may_vary[alike])
            places, questions = self._questions.matches(digests)
            pairs.append(np.stack([questions, starts[places]], 1))
        candidates = np.concatenate(pairs)
        out = np.zeros((len(candidates), 4), np.int64)
        scratch = np.empty(2 * rule.NEIGHBOURS + 1, bool)
        kernels.follow_questions(self._texts, words, candidates, rule.MOST_LABEL, scratch, out)
        _, followers, substance, changed = out.T
        may_stand_alone = (changed == 0) & ~self._needs_follower[candidates[:, 0]]
        is_found = _is_enough(followers, substance) & (may_stand_alone | (followers > 0))
        questions, firsts = candidates[is_found].T
        ends, _, _, changed = out[is_found].T
        lengths = self._texts.bounds[questions + 1] - self._texts.bounds[questions]
        return _hits(words.texts[firsts], questions, 1 - changed / lengths, firsts, ends - 1)

    def _by_runs(self, words: Words) -> Array:
        keys, places = _Folded.of(words)
        starts, origins = self._runs.find(keys)
        documents = words.texts[places[starts]]
        is_inside = documents == words.texts[places[starts + rule.RUN - 1]]
        texts = self._text_of_word[self._folded.places[origins]]
        order = np.flatnonzero(is_inside)[np.argsort(texts[is_inside], kind="stable")]
        starts, origins, documents, texts = (
            each[order] for each in (starts, origins, documents, texts)
        )

        # A stretch is a series of nearby runs of one text. Most are too short to need weighing.
        is_first = _changes(texts, documents) | (np.diff(starts, prepend=0) > rule.MOST_GAP)
        firsts, stretches = np.flatnonzero(is_first), np.cumsum(is_first) - 1
        own, sizes = self._own[texts[firsts]], np.bincount(stretches, minlength=len(firsts))
        needed = np.clip(rule.LEAST_SHARE * own, rule.ALL_UP_TO, rule.ENOUGH).clip(max=own)
        is_weighed = (sizes * rule.RUN * WORD >= needed)[stretches]

        ours = places[(starts[is_weighed, None] + _STEPS).ravel()]
        theirs = self._folded.places[(origins[is_weighed, None] + _STEPS).ravel()]
        owners = stretches[is_weighed].repeat(rule.RUN)
        # A changed number matches, but adds nothing to the share.
        is_same = words.hashes[ours] == self._texts.hashes[theirs]
        matched = self._weight_covered(owners, theirs, len(firsts))
        same = self._weight_covered(owners[is_same], theirs[is_same], len(firsts))
        is_found = matched >= needed
        firsts, lasts = firsts[is_found], (firsts + sizes - 1)[is_found]
        edges = places[starts[firsts]], places[starts[lasts] + rule.RUN - 1]
        return _hits(documents[firsts], texts[firsts], (same / own)[is_found], *edges)

    def _weight_covered(self, stretches: Array, words: Array, count: int) -> Array:
        """For each stretch, the weight of the benchmark's words that it has, each counted once."""
        size = len(self._weights)
        stretches, words = np.divmod(np.unique(stretches * size + words), size)
        return np.bincount(stretches, self._weights[words], count)


class _Roles:
    """Which texts are questions, and which are looked for by their runs."""

    def __init__(self, benchmark: Benchmark, words: Words, bounds: Array) -> None:
        same = [
            hash(words.hashes[start:stop].tobytes()) for start, stop in pairwise(bounds.tolist())
        ]
        edges = np.searchsorted(benchmark.owners, np.arange(len(benchmark.records) + 1)).tolist()
        records = [range(*pair) for pair in pairwise(edges)]
        first_with: dict[tuple[int, ...], int] = {}
        for number, own in enumerate(records):
            first_with.setdefault(tuple(same[own.start : own.stop]), number)
        self.many = rule.many_of(len(first_with))
        self.is_first_copy = np.zeros(len(records), bool)
        self.is_first_copy[list(first_with.values())] = True
        sharing = Counter(text for texts in first_with for text in set(texts))

        weights = np.diff(offsets_from(words.weights)[bounds])
        self.is_own = np.array([sharing[text] < self.many for text in same], bool) & (weights > 0)
        self.is_question, self.is_stock = np.zeros((2, len(same)), bool)
        for own in records:
            part = slice(own.start, own.stop)
            keys, places = benchmark.keys[part], np.flatnonzero(self.is_own[part]).tolist()
            for place in rule.questions_among(keys, benchmark.texts[part], places):
                self.is_question[own[place]] = True
                is_stock = rule.is_about_a_passage(place, keys, weights[part].tolist(), places)
                self.is_stock[own[place]] = is_stock
        wholes = np.bincount(benchmark.owners, weights, len(records))[benchmark.owners]
        self.is_main = (self.is_question | (self.is_own & (3 * weights >= wholes))) & ~self.is_stock

        shapes = _span_digests(words, bounds[:-1], np.diff(bounds), np.ones(len(same), bool))
        owners = np.array(benchmark.owners, np.uint64)
        pairs = np.unique(np.stack([shapes, owners])[:, self.is_first_copy[owners]], axis=1)
        known, holders = np.unique(pairs[0], return_counts=True)
        # NumPy 2.0's other method, a lookup table, overflows on digests above 2**63.
        self.is_template = np.isin(shapes, known[holders >= rule.MANY_RECORDS], kind="sort")


def _texts_of(words: Words, bounds: Array, record_of: Array, is_template: Array) -> kernels.Texts:
    substance, may_follow = [], []
    for start, stop in pairwise(bounds.tolist()):
        edges = words.bounds[start], words.bounds[min(stop, start + rule.WORDS_WEIGHED)]
        own = words.letters[slice(*edges)].tobytes().decode("utf-32-le").split()
        substance.append(rule.substance(own))
        may_follow.append(bool(own) and not rule.is_label(own))
    numbers = np.arange(len(record_of))
    firsts = np.maximum(numbers - rule.NEIGHBOURS, np.searchsorted(record_of, record_of))
    lasts = np.minimum(
        numbers + rule.NEIGHBOURS, np.searchsorted(record_of, record_of, "right") - 1
    )
    is_number = kernels.is_number_of(words)
    starts = np.flatnonzero(_has_no_number(is_number, rule.RUN))
    starts = starts[words.texts[starts] == words.texts[starts + rule.RUN - 1]]
    return kernels.Texts(
        hashes=words.hashes.copy(),
        bounds=bounds,
        is_number=is_number,
        substance=np.array(substance, np.int64),
        may_vary=(np.bincount(words.texts[starts], minlength=len(record_of)) > 0) & ~is_template,
        may_follow=np.array(may_follow, bool),
        first_neighbours=firsts,
        last_neighbours=lasts,
    )


def _has_no_number(is_number: Array, length: int) -> Array:
    """For each run of `length` words, whether it contains no number."""
    before = offsets_from(is_number)
    found: Array = before[length:] == before[:-length]
    return found


def _runs(keys: Array, length: int, marks: Array | None = None) -> tuple[Array, Array]:
    """The start and the digest of each run. With `marks`, only of runs that pass that filter."""
    starts, digests = np.empty(len(keys), np.int32), np.empty_like(keys)
    marks = np.ones(1, bool) if marks is None else marks
    count = kernels.marked_runs(keys, length, marks, starts, digests)
    return starts[:count], digests[:count]


def _span_digests(words: Words, starts: Array, lengths: Array, may_vary: Array) -> Array:
    digests = np.empty(len(starts), np.uint64)
    kernels.span_digests(words, starts.astype(np.int64), lengths, may_vary, digests)
    return digests


def _changes(*columns: Array) -> Array:
    """For each place, whether any column differs from the place before."""
    is_new: Array = np.arange(len(columns[0])) == 0
    for column in columns:
        is_new[1:] |= column[1:] != column[:-1]
    return is_new


def _is_enough(followers: Array, substance: Array) -> Array:
    least = np.array(rule.LEAST_SUBSTANCE)
    enough: Array = substance >= least[followers.clip(0, len(least) - 1)]
    return enough


def _hits(documents: Array, *others: Array | float) -> Array:
    found = np.empty(len(documents), HIT)
    for name, column in zip(HIT.names or (), (documents, *others), strict=True):
        found[name] = column
    return found
