"""Whether two implementations give the same ids, and which stage makes them differ."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from typing import Any, NamedTuple

from tokenproof.base.findings import Error, Finding
from tokenproof.base.wording import count, listing, quoted
from tokenproof.check.tokenizer.subject import Subject
from tokenproof.tokenizer.json_tokenizer import JsonTokenizer
from tokenproof.tokenizer.llama_cpp import FromGguf
from tokenproof.tokenizer.makers import FromSentencePiece
from tokenproof.tokenizer.tokenizer import Tokenizer

_STAGES = ("normalizer", "pre_tokenizer", "added_tokens")
_TIE, _NEXT_LINE, _UNKNOWN, _NEW_TOKEN = "tie", "next line", "unknown", "new token"
_LONG_TEXT_WORDS = 16
_NOTES = {
    _TIE: ("unigram-tie", "model", "two splits score the same, and Unigram leaves the choice open"),
    _NEXT_LINE: ("next-line-differs", "normalizer", "only SentencePiece reads U+0085 as a letter"),
    _UNKNOWN: (
        "unknown-text-differs",
        "normalizer",
        "SentencePiece has no token for it, so both lose it",
    ),
}
_AS_THE_FILE = (
    'Load it with PreTrainedTokenizerFast, or set "tokenizer_class" to that, if the model was '
    "trained with the file's ids. Do not save it again from this loader."
)
_FOR_GGUF = (
    "Convert the model again with the newest llama.cpp, which also chooses tokenizer.ggml.pre. "
    "If the difference stays, it is llama.cpp's own: send it ids in place of text."
)


@dataclass(eq=False)
class Agreement:
    """`expected` is the file when `actual` is a loader, else the reference that was asked for."""

    subject: Subject
    expected: Tokenizer
    actual: Tokenizer
    _differs_otherwise: bool = False

    def causes(self, texts: list[str]) -> list[str | None]:
        sides = (self.expected.encode_all(texts), self.actual.encode_all(texts))
        causes = [self._cause(*each) for each in zip(texts, *sides, strict=True)]
        self._differs_otherwise |= not {None, _NEW_TOKEN, *_NOTES}.issuperset(causes)
        return causes

    def finding(self, cause: str, text: str) -> Finding:
        sides = {"expected": self.expected.example(text), "actual": self.actual.example(text)}
        differ = f"{self._names[1]} and {self._names[0]} give other ids for {quoted(text)}"
        if cause in _NOTES:
            code, stage, reason = _NOTES[cause]
            return self.subject.finding(code, "note", stage, f"{differ}: {reason}.", **sides)
        if cause == _NEW_TOKEN:
            return self._added_tokens(sides)
        code, hint = self._code_and_hint("ids-differ", cause)
        message = f"{differ}. They first differ in the {cause}."
        return self.subject.finding(code, "fault", cause, message, hint=hint, **sides)

    def wrapping(self) -> list[Finding]:
        """Compare the tokens that each side puts around one text, and around a pair."""
        for expected, actual in zip(*map(_frames, (self.expected, self.actual)), strict=False):
            if expected.pattern != actual.pattern:
                code, hint = self._code_and_hint("wrapping-differs", "post_processor")
                message = f"{self._names[1]} and {self._names[0]} differ in {expected.what}."
                sides = {"expected": expected.example, "actual": actual.example}
                return [
                    self.subject.finding(
                        code, "fault", "post_processor", message, hint=hint, **sides
                    )
                ]
        return []

    def _added_tokens(self, sides: dict[str, Any]) -> Finding:
        new = sorted(self._new_tokens, key=lambda token: self.actual.vocabulary.get(token, -1))
        named = [f"{quoted(token)} ({self.actual.vocabulary.get(token)})" for token in new]
        message = (
            f"{self._names[1]} adds {count(len(new), 'token')} to {self._names[0]}: "
            f"{listing(named)}."
        )
        message += "" if self._differs_otherwise else " All other text gets the same ids."
        if self._is_loader or set(new) <= set(self.actual.special):
            hint = "That is right if each was added on purpose, with an embedding row."
            return self.subject.finding(
                "special-token-added", "warning", "added_tokens", message, hint=hint, **sides
            )
        hint = "If each was added on purpose, with an embedding row, waive token-added."
        return self.subject.finding(
            "token-added", "fault", "added_tokens", message, hint=hint, **sides
        )

    @cached_property
    def _new_tokens(self) -> set[str]:
        own = self.actual.special if self._is_loader else self.actual.added
        return set(own) - set(self.expected.added)

    @property
    def _is_loader(self) -> bool:
        return self.actual is not self.subject.tokenizer

    @property
    def _names(self) -> tuple[str, str]:
        if self._is_loader:
            return "tokenizer.json", self.actual.name
        return "the reference", "This tokenizer"

    def _code_and_hint(self, code: str, stage: str) -> tuple[str, str]:
        if self._is_loader:
            return f"loader-{code}", _AS_THE_FILE
        if isinstance(self.actual, FromGguf):
            return code, _FOR_GGUF
        return code, f"Use the {stage} that the model was trained with."

    def _cause(self, text: str, expected: list[int], actual: list[int]) -> str | None:
        if expected == actual:
            return None
        if self._one_sided_specials.search(text):
            return None if self._sentencepiece else _NEW_TOKEN
        if not self._new_words.isdisjoint(actual):
            return _NEW_TOKEN
        if self._is_tie(expected, actual):
            return _TIE
        if self._sentencepiece:
            if "\x85" in text:
                return self.causes([text.replace("\x85", "")])[0] or _NEXT_LINE
            if (known := self._sentencepiece.without_unknown_words(text)) != text:
                return self.causes([known])[0] or _UNKNOWN
            if self._agrees_by_word(text, expected, actual):
                return _TIE
        for stage, mended in self._mended:
            if (ids := mended.encode(text)) == expected or self._is_tie(expected, ids):
                return stage
        if self.expected.file and self.actual.file:
            return "model"
        if any(token in text for token in (*self.expected.added, *self.actual.added)):
            return "added_tokens"
        texts = self.expected.decode(expected).split(), self.actual.decode(actual).split()
        return "normalizer" if texts[0] != texts[1] else "pre_tokenizer or model"

    def _is_tie(self, expected: list[int], actual: list[int]) -> bool:
        if not (self.expected.is_unigram and self.actual.is_unigram):
            return False
        decode = self.expected.decode
        return sorted(expected) == sorted(actual) and decode(expected) == decode(actual)

    def _agrees_by_word(self, text: str, expected: list[int], actual: list[int]) -> bool:
        """Whether both agree on each word alone.

        SentencePiece sums scores in float32, so late in a long text it can break a near tie the
        other way.
        """
        words = text.split()
        if len(words) < _LONG_TEXT_WORDS:
            return False
        same_text = self.expected.decode(expected) == self.actual.decode(actual)
        return same_text and set(self.causes(words)) <= {None, *_NOTES}

    @cached_property
    def _sentencepiece(self) -> FromSentencePiece | None:
        sides = (self.expected, self.actual)
        return next((side for side in sides if isinstance(side, FromSentencePiece)), None)

    @cached_property
    def _one_sided_specials(self) -> re.Pattern[str]:
        tokens = set(self.actual.special) - set(self.expected.added)
        if self._sentencepiece:
            tokens = {*self.expected.special, *self.actual.special}
        return re.compile("|".join(map(re.escape, filter(None, tokens))) or "(?!)")

    @cached_property
    def _new_words(self) -> set[int]:
        """Added words get a finding of their own, so that waiving it hides no other difference."""
        if self._is_loader or self._sentencepiece:
            return set()
        return {self.actual.vocabulary.get(token, -1) for token in self._new_tokens}

    @cached_property
    def _mended(self) -> list[tuple[str, Tokenizer]]:
        """Variants of `actual`, each with one more of its stages replaced by that of `expected`."""
        theirs, file = self.expected.file, self.actual.file
        mended: list[tuple[str, Tokenizer]] = []
        for stage in _STAGES:
            if theirs and file and theirs.section(stage) != file.section(stage):
                file = file.with_sections(**{stage: theirs.section(stage)})
                try:
                    mended.append((stage, JsonTokenizer(file, name=stage).load()))
                except Error:
                    break
        return mended


class _Frame(NamedTuple):
    """`pattern` leaves out the texts' own ids, since a difference there is another finding."""

    what: str
    pattern: list[object]
    example: dict[str, Any]


def _frames(side: Tokenizer) -> Iterator[_Frame]:
    own = {*side.encode("a"), *side.encode("b")}

    def pattern(ids: list[int], types: list[int]) -> list[object]:
        marked = zip(["text" if number in own else number for number in ids], types, strict=True)
        runs = groupby(marked)
        return [(key, 1 if key[0] == "text" else len(list(run))) for key, run in runs]

    if (ids := side.wrapped("a")) is not None:
        yield _Frame("the tokens around 'a'", pattern(ids, [0] * len(ids)), side.example("a", ids))
    # Not for loaders: transformers makes up a template for pairs where the file has none.
    if isinstance(side, JsonTokenizer):
        ids, types = side.pair("a", "b")
        example = side.example("a, b", ids) | {"type_ids": types}
        yield _Frame("the tokens or type ids of the pair 'a', 'b'", pattern(ids, types), example)
