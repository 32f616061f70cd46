"""Encoding and decoding again: which loss a declared stage explains, and which none does."""

import re
from functools import cached_property
from typing import NamedTuple

from tokenproof.base.findings import Finding, Severity
from tokenproof.base.hints import Hint
from tokenproof.base.wording import listing, quoted
from tokenproof.check.tokenizer.declared import Declared
from tokenproof.check.tokenizer.subject import Subject
from tokenproof.tokenizer import byte_level
from tokenproof.tokenizer.json_tokenizer import JsonTokenizer
from tokenproof.tokenizer.spelling import spelt_text
from tokenproof.tokenizer.vocabulary import unknown_id

_LETTERS = re.compile("[A-Za-z]+")


class Loss(NamedTuple):
    code: str
    severity: Severity
    stage: str | None
    explanation: str
    hint: str | None = None


def _by_design(stage: str, explanation: str) -> Loss:
    return Loss("loss-by-design", "note", stage, f"That is by design: {explanation}.")


_NORMALIZED = _by_design("normalizer", "the normalizer changes the text")
_SPLIT = _by_design("pre_tokenizer", "the pre-tokenizer drops what stands between words")
_SWALLOWED = _by_design("added_tokens", "an added token swallows the spaces beside it")
LEADING_SPACE = _by_design("pre_tokenizer", "a space is assumed at the start of a text")
_UNKNOWN = Loss(
    "unknown-tokens", "note", "model", "That is by design: the vocabulary has an unknown token."
)
_BAD_DECODER = Loss(
    "round-trip",
    "fault",
    "decoder",
    "The tokens hold the text, but the decoder does not restore it.",
    "Give tokenizer.json the decoder that undoes its pre-tokenizer and model.",
)
_BAD_MODEL = Loss(
    "round-trip",
    "fault",
    "model",
    "The tokens do not hold the text, and no declared stage explains that.",
    "Restore the vocabulary, or give the model an unknown token or byte fallback.",
)
_UNDECLARED = Loss(
    "round-trip",
    "note",
    None,
    "This tokenizer declares no stages, so that may be by design.",
    Hint("Compare it with a reference, using {--against}."),
)


class RoundTrip:
    def __init__(self, subject: Subject) -> None:
        self._subject = subject
        self._tokenizer = tokenizer = subject.tokenizer
        self._declared = self._unknown = None
        self._missing_bytes: list[int] = []
        if isinstance(tokenizer, JsonTokenizer):
            self._declared = Declared(tokenizer.file)
            self._unknown = unknown_id(tokenizer.file, tokenizer)
            self._missing_bytes = _missing_bytes(tokenizer)
        self._missing = Loss(
            "bytes-missing",
            "fault",
            "model",
            f"These bytes have no token: {listing((f'{b:02X}' for b in self._missing_bytes), 32)}.",
            "Add their tokens and embedding rows, or keep such text away from this model.",
        )

    def probes(self) -> list[str]:
        return [byte_level.text_around(bytes([byte])) or "" for byte in self._missing_bytes]

    def causes(self, texts: list[str]) -> list[Loss | None]:
        each = zip(texts, self._tokenizer.encode_all(texts), strict=True)
        return [self._cause(text, ids) for text, ids in each]

    def finding(self, loss: Loss, text: str) -> Finding:
        ids = self._tokenizer.encode(text)
        decoded = self._tokenizer.decode(ids)
        return self._subject.finding(
            loss.code,
            loss.severity,
            loss.stage,
            f"{quoted(text)} comes back as {quoted(decoded)}. {loss.explanation}",
            expected=self._tokenizer.example(text, ids),
            actual=self._tokenizer.example(decoded, ids),
            hint=loss.hint,
        )

    def _cause(self, text: str, ids: list[int]) -> Loss | None:
        decoded = self._tokenizer.decode(ids)
        if decoded == text:
            return None
        if (declared := self._declared) is None:
            return _UNDECLARED
        normalized = declared.after_normalizer(text)
        if self._missing_bytes and not set(self._missing_bytes).isdisjoint(normalized.encode()):
            return self._missing
        if self._unknown in ids:
            return _UNKNOWN
        decoded = declared.with_normalized_tokens(decoded)
        if not self._is_explained(declared, text, normalized, decoded):
            return _BAD_DECODER if self._tokens_hold(declared, text, ids) else _BAD_MODEL
        bare = declared.after_added_tokens(text)
        if normalized != bare:
            return _NORMALIZED
        if bare != text:
            return _SWALLOWED
        return _SPLIT if declared.drops_spacing else LEADING_SPACE

    def _is_explained(self, declared: Declared, text: str, normalized: str, decoded: str) -> bool:
        if declared.drops_spacing:
            # Spacing may change, except that words must be neither cut apart nor run together.
            kept = declared.after_pre_tokenizer(text)
            if _unspaced(kept) != _unspaced(decoded):
                return False
            drops_more = _unspaced(kept) != _unspaced(normalized)
            return drops_more or self._words(normalized) == self._words(decoded)
        if declared.adds_leading_space:
            return self._leading_spaces.sub(r"\1", normalized) == self._leading_spaces.sub(
                r"\1", decoded
            )
        return decoded == normalized

    def _words(self, text: str) -> list[str]:
        return _LETTERS.findall(self._leading_spaces.sub(" ", text))

    @cached_property
    def _leading_spaces(self) -> re.Pattern[str]:
        """The start of the text or an added token, and the spaces that follow it."""
        added = self._tokenizer.added
        if self._declared:
            added = [*added, *map(self._declared.with_normalized_tokens, added)]
        added = sorted(set(added), key=len, reverse=True)
        return re.compile(f"({'|'.join([*map(re.escape, filter(None, added)), '^'])}) *")

    def _tokens_hold(self, declared: Declared, text: str, ids: list[int]) -> bool:
        tokens = [self._tokenizer.tokens.get(number, "") for number in ids]
        wanted = _unspaced(declared.after_pre_tokenizer(text))
        return any(_unspaced(spelt_text(tokens, way)) == wanted for way in (True, False))


def _unspaced(text: str) -> str:
    return "".join(text.split())


def _missing_bytes(tokenizer: JsonTokenizer) -> list[int]:
    """Of a vocabulary that means to cover all bytes, those that UTF-8 uses and it lacks."""
    known = tokenizer.vocabulary
    if tokenizer.is_byte_level:
        return [b for b in byte_level.USED_BY_UTF8 if byte_level.SYMBOLS[b] not in known]
    if not tokenizer.file.model_setting("byte_fallback"):
        return []
    own_token = {byte for byte in range(128) if chr(byte) in known} | {ord(" ")}
    return [
        b for b in byte_level.USED_BY_UTF8 if f"<0x{b:02X}>" not in known and b not in own_token
    ]
