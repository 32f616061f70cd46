"""The default rule of `check overlap`, in its plain form. Fast twin: `record_index.py`.

A document holds a record if it has most of one of its main texts (`has_most_of`), or its whole
question with enough followers (`has_question`). A follower is another text of the record, such as a
choice or an answer, that comes right after the question. Lengths are weights, in which a word
counts as `WORD`.
"""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from itertools import groupby, pairwise

from tokenproof.check.overlap.reference import FEWEST_WORDS, WORD, weight_of, words_of

# `has_most_of` needs runs of RUN words, at most MOST_GAP apart, that cover this share of a text.
RUN, MOST_GAP, LEAST_SHARE = 4, 20, 0.6
# A text up to ALL_UP_TO must match in full. Of a long text, ENOUGH is sufficient.
ALL_UP_TO, ENOUGH = 12 * WORD, 200 * WORD
# The longest label between a question and a choice, such as "Option B:".
MOST_LABEL = 4 * WORD
# The `substance` that a question and its followers need, for 0, 1, 2, and 3 or more followers.
LEAST_SUBSTANCE = (8 * WORD, 6 * WORD, 6 * WORD, 3 * WORD)
# A follower is at most this many texts away from its question in the record.
NEIGHBOURS = 32
# `substance` looks only at this many words at the start of a text.
WORDS_WEIGHED = 64
MANY_RECORDS = 10
# The length that separates a short question from a passage, in `is_about_a_passage`.
_PASSAGE = 20 * WORD
_ANSWER_KEY = re.compile("answer|solution|code|explanation|rationale|output|target|response")
_QUESTION_KEYS = ("question", "stem", "problem", "query", "prompt", "input", "instruction", "text")


def many_of(records: int) -> int:
    """A text that this many distinct records share is boilerplate."""
    return min(MANY_RECORDS, max(2, records // 2 + 1))


def questions_among(keys: Sequence[str], texts: Sequence[str], own: Collection[int]) -> list[int]:
    """The indexes of a record's questions. `own` are its texts that are not boilerplate."""
    for name in _QUESTION_KEYS:
        if named := [n for n in own if keys[n].strip().casefold() == name]:
            return named
    # Skip ids: they are ASCII without spaces. Text in a script such as Chinese is not ASCII.
    phrases = (n for n in own if " " in texts[n].strip() or not texts[n].isascii())
    longest = max(own, key=lambda n: len(texts[n]), default=None)
    first = next(phrases, longest)
    asking = next((n for n in own if texts[n].rstrip().endswith(("?", "？"))), None)
    return sorted({n for n in (first, asking) if n is not None})


def is_about_a_passage(
    question: int, keys: Sequence[str], weights: Sequence[int], own: Collection[int]
) -> bool:
    """Whether this is a stock question: a short one beside a long text that is not an answer."""
    passages = (n for n in own if not _ANSWER_KEY.search(keys[n].casefold()))
    longest = max((weights[n] for n in passages if n != question), default=0)
    return weights[question] <= _PASSAGE <= longest and 2 * weights[question] <= longest


def substance(words: Sequence[str]) -> int:
    """The total weight of a text's distinct words.

    A number counts as half a word. A run such as 1, 2, 3 or a, b, c counts only as its first item.
    """
    start = words[:WORDS_WEIGHED]
    kept = {word for previous, word in pairwise(["", *start]) if not _counts_on(previous, word)}
    return sum(weight_of(word[0]) // (2 if _is_number(word) else 1) for word in kept)


def _counts_on(previous: str, word: str) -> bool:
    if previous.isdecimal() and word.isdecimal():
        return int(word[-9:]) == int(previous[-9:]) + 1
    return is_label([previous]) and is_label([word]) and ord(word) == ord(previous) + 1


def is_label(words: Sequence[str]) -> bool:
    return len(words) == 1 and len(words[0]) == 1 and words[0].isascii() and words[0].isalpha()


def records_held(document: str, records: Sequence[Sequence[tuple[str, str]]]) -> set[int]:
    """The indexes of the records that a document holds. A record is a list of (key, text)."""
    texts = [[tuple(words_of(text)) for _, text in record] for record in records]
    different = {tuple(own) for own in texts}
    many = many_of(len(different))
    sharing = Counter(text for own in different for text in set(own))
    runs = Counter(run for own in different for run in {r for text in own for r in _runs(text)})
    boilerplate = {run for run, holders in runs.items() if holders >= many}
    shapes = Counter(shape for own in different for shape in {tuple(_shape(t)) for t in own})
    words, held = words_of(document), set()
    for number, (record, own) in enumerate(zip(records, texts, strict=True)):
        unshared = [n for n, text in enumerate(own) if text and sharing[text] < many]
        keys, weights = [key for key, _ in record], list(map(_weight, own))
        questions = questions_among(keys, [text for _, text in record], unshared)
        stock = [n for n in questions if is_about_a_passage(n, keys, weights, unshared)]
        main = [n for n in unshared if n in questions or 3 * weights[n] >= sum(weights)]
        main = [n for n in main if n not in stock]
        if any(has_most_of(words, own[n], boilerplate) for n in main):
            held.add(number)
        for n in questions:
            others = own[max(0, n - NEIGHBOURS) : n] + own[n + 1 : n + 1 + NEIGHBOURS]
            followers = [text for text in others if text and not is_label(text)]
            is_template = shapes[tuple(_shape(own[n]))] >= MANY_RECORDS
            if has_question(words, own[n], followers, n in stock, is_template):
                held.add(number)
    return held


def has_most_of(
    document: Sequence[str], text: Sequence[str], boilerplate: Collection[tuple[str, ...]]
) -> bool:
    """Only distinct runs count that are not boilerplate and have at least two real words."""
    words, places = _without_digits(text), dict[tuple[str, ...], int]()
    for place, run in enumerate(_runs(text)):
        strong = {word for word in run if not _is_number(word) and not is_label([word])}
        if len(strong) >= 2 and run not in boilerplate:
            places.setdefault(run, place)

    def covered(starts: Collection[int]) -> list[str]:
        return [words[n] for n in {start + step for start in starts for step in range(RUN)}]

    telling = covered(places.values())
    own = _weight(telling)
    # Any number matches any other, so it is weaker evidence than a word.
    if own - sum(map(_is_number, telling)) * WORD // 2 < FEWEST_WORDS * WORD:
        return False
    matched, last = set[int](), 0
    for place, run in enumerate(_runs(document)):
        if run in places:
            matched = (matched if place - last <= MOST_GAP else set()) | {places[run]}
            last = place
            if _weight(covered(matched)) >= min(own, ENOUGH, max(ALL_UP_TO, LEAST_SHARE * own)):
                return True
    return False


def has_question(
    document: Sequence[str],
    question: Sequence[str],
    others: Sequence[Sequence[str]],
    needs_follower: bool,
    is_template: bool,
) -> bool:
    """Whether the document has the question, followed by enough of `others` in any order.

    At each place the longest follower that fits is taken. A question with RUN consecutive words
    that are not numbers also matches with other numbers, if it has a follower. That does not apply
    if many records share its wording (`is_template`).
    """

    def stands_at(text: Sequence[str], place: int) -> bool:
        return tuple(document[place : place + len(text)]) == tuple(text)

    may_vary = not is_template and any(
        not is_number and len(list(row)) >= RUN for is_number, row in groupby(question, _is_number)
    )
    for start in range(len(document)):
        place, is_same = start + len(question), stands_at(question, start)
        if not (is_same or (may_vary and _shape(document[start:place]) == _shape(question))):
            continue
        gap, left = 0, sorted(others, key=len, reverse=True)
        total, followers = substance(question), 0
        while place < len(document) and gap <= MOST_LABEL:
            if (text := next((each for each in left if stands_at(each, place)), None)) is None:
                place, gap = place + 1, gap + weight_of(document[place][0])
                continue
            left.remove(text)
            place, gap = place + len(text), 0
            total, followers = total + substance(text), followers + 1
        may_stand_alone = is_same and not needs_follower
        if total >= LEAST_SUBSTANCE[min(followers, 3)] and (followers or may_stand_alone):
            return True
    return False


def _shape(words: Sequence[str]) -> list[str]:
    return ["0" if _is_number(word) else word for word in words]


def _is_number(word: str) -> bool:
    return "0" <= word[0] <= "9"


def _without_digits(words: Sequence[str]) -> list[str]:
    """Replace each series of consecutive numbers by the one word "0"."""
    found = []
    for is_number, row in groupby(words, _is_number):
        found += ["0"] if is_number else list(row)
    return found


def _runs(text: Sequence[str]) -> list[tuple[str, ...]]:
    words = _without_digits(text)
    return [tuple(words[start : start + RUN]) for start in range(len(words) - RUN + 1)]


def _weight(words: Sequence[str]) -> int:
    return sum(weight_of(word[0]) for word in words)
