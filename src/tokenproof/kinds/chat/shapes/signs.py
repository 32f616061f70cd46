"""Signs that a field which no shape knows may matter: its name, and the kind of its value."""

import re
from functools import lru_cache
from typing import Any

from tokenproof.kinds.chat.shapes.values import plain_values, truth_of

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
# A name that ends in one of these words only identifies or describes.
_DESCRIBING = re.compile(
    r"(id|uuid|identifier|idx|index|number|num|turn|hash|signature|name|time|timestamp|date|at"
    r"|created|source|url|path|file|dataset|license|model|score|rating|count|token|level"
    r"|categor(y|ie)|topic|domain|subject|tag|keyword|type|lang|language|meta|metadata)s?"
)
# The words of a verdict, by their beginnings. `label` and `kto_tag` are the usual two.
_APPROVING = re.compile(
    r"label|kto|verdict|good|ok$|correct|right|valid|accept|approv|pass(e[sd])?$|succe|solved"
    r"|resolved|keep|use$|usable|useful|train|weight|loss|includ|select|chosen|prefer|desir"
    r"|verif|helpful|harmless|safe|quality|clean|thumb|upvot|like|positive|win$|sound|factual"
)
_REJECTING = re.compile(
    r"bad|wrong|incorrect|invalid|reject|fail|error|skip|drop|exclud|ignor|discard|flagged|toxic"
    r"|unsafe|harmful|spam|delet|remov|filtered|down(vot|$)|dislike|negative|undesir|hallucin"
    r"|mask|block|hidden|disabl|frozen|omit|broken|corrupt"
)
_NEGATIONS = {"no", "not", "non", "dont", "never"}
_COUNTING = {"num", "n", "count", "rate", "score", "id"}
_SENTENCE_END = re.compile(r"[.!?:;。！？؟।][\"')”]?\s*\Z")
# Scripts without spaces: Thai to Myanmar, Khmer, kana and Han. A word has about two characters.
_UNSPACED = re.compile("[\u0e00-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff]")
_WORDS_OF_A_SENTENCE, _WORDS_OF_RUNNING_TEXT = 3, 6


@lru_cache(maxsize=1024)
def words_of(name: str) -> tuple[str, ...]:
    return tuple(word.lower() for word in _WORD.findall(name))


def only_describes(name: str) -> bool:
    """An id, a name, a time, a source, a score or a category."""
    words = words_of(name)
    return bool(words and _DESCRIBING.fullmatch(words[-1]))


def is_running_text(text: str) -> bool:
    """A sentence or more."""
    start = text[:500]
    words = len(start.split()) + len(_UNSPACED.findall(start)) // 2
    if words >= _WORDS_OF_RUNNING_TEXT:
        return True
    return words >= _WORDS_OF_A_SENTENCE and bool(_SENTENCE_END.search(text[-20:]))


def is_verdict_against(name: str, value: Any) -> bool:
    """Such as `correct: false`, `toxic: true` or `do_not_train: 1`."""
    truth, words = truth_of(value), words_of(name)
    if truth is None or not _COUNTING.isdisjoint(words):
        return False
    if not _NEGATIONS.isdisjoint(words):
        truth = not truth
    if any(map(_REJECTING.match, words)):
        return truth
    return not truth and any(map(_APPROVING.match, words))


def holds_false(name: str, value: Any) -> bool:
    """Whether false or 0 stands anywhere in it, other than as an id or a count."""
    values = plain_values(value, name)
    return any(truth_of(each) is False and not only_describes(key) for key, each in values)
