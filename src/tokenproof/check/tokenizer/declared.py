"""What a tokenizer's declared stages make of a text, before its vocabulary sees it.

Version 1 of `tokenizers` cannot run a stage by itself. So the stages are put in front of a model
that has one token for each byte, and the text is read off its ids.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

from tokenproof.tokenizer.byte_level import SYMBOLS
from tokenproof.tokenizer.json_tokenizer import JsonTokenizer
from tokenproof.tokenizer.spelling import WORD_MARK
from tokenproof.tokenizer.tokenizer_file import TokenizerFile

_SPELL_BYTES = {
    "type": "ByteLevel",
    "add_prefix_space": False,
    "trim_offsets": False,
    "use_regex": False,
}
_DROP_SPACING = ("BertPreTokenizer", "CharDelimiterSplit", "Whitespace", "WhitespaceSplit")


class Declared:
    """Runs the stages that change a text, except those that a decoder is meant to undo."""

    def __init__(self, file: TokenizerFile) -> None:
        self._file = file
        normalizers, splitters = file.stages("normalizer"), file.stages("pre_tokenizer")
        self._normalizers = [s for s in normalizers if s["type"] not in ("ByteLevel", "Prepend")]
        self._droppers = [
            s for s in splitters if s["type"] in _DROP_SPACING or s.get("behavior") == "Removed"
        ]
        self.drops_spacing = bool(self._droppers)
        self.adds_leading_space = any(map(_adds_leading_space, [*normalizers, *splitters]))
        marks = [
            stage.get("replacement") or stage.get("content") for stage in splitters + normalizers
        ]
        self._marks_words = WORD_MARK in marks

    def after_added_tokens(self, text: str) -> str:
        """Some added tokens swallow the spaces beside them."""
        return self._bare.text(text)

    def after_normalizer(self, text: str) -> str:
        text = self.with_normalized_tokens(self._normalizing.text(text))
        return text.replace(WORD_MARK, " ") if self._marks_words else text

    def after_pre_tokenizer(self, text: str) -> str:
        """The words that are left, run together."""
        text = self.with_normalized_tokens(self._splitting.text(text))
        return text.replace(WORD_MARK, " ") if self._marks_words else text

    def with_normalized_tokens(self, text: str) -> str:
        """An added word such as COVID19 is matched after normalizing, and may decode either way."""
        for token, normalized in self._changed_tokens.items():
            text = text.replace(token, normalized)
        return text

    @cached_property
    def _changed_tokens(self) -> dict[str, str]:
        added = self._file.section("added_tokens") or []
        tokens = [token["content"] for token in added if token.get("normalized")]
        if not (tokens and self._normalizers):
            return {}
        plain = _Reader(self._file.with_sections(added_tokens=[]), self._normalizers, [])
        forms = {token: plain.text(token) for token in sorted(tokens, key=len, reverse=True)}
        return {token: form for token, form in forms.items() if form.strip() not in ("", token)}

    @cached_property
    def _bare(self) -> "_Reader":
        return _Reader(self._file, [], [])

    @cached_property
    def _normalizing(self) -> "_Reader":
        return _Reader(self._file, self._normalizers, [])

    @cached_property
    def _splitting(self) -> "_Reader":
        return _Reader(self._file, self._normalizers, self._droppers)


def _adds_leading_space(stage: dict[str, Any]) -> bool:
    if stage["type"] == "Metaspace":
        return stage.get("prepend_scheme") != "never" and stage.get("add_prefix_space", True)
    return stage["type"] == "Prepend" or bool(stage.get("add_prefix_space"))


class _Reader:
    def __init__(
        self, file: TokenizerFile, normalizers: Sequence[object], splitters: Sequence[object]
    ) -> None:
        vocabulary = {symbol: byte for byte, symbol in enumerate(SYMBOLS)}
        added = file.section("added_tokens") or []
        added = [token for token in added if token["content"] not in vocabulary]
        vocabulary |= {token["content"]: number for number, token in enumerate(added, 256)}
        self._bytes = {number: token.encode() for token, number in vocabulary.items()}
        self._bytes |= {byte: bytes([byte]) for byte in range(256)}
        bytewise = file.with_sections(
            added_tokens=[token | {"id": vocabulary[token["content"]]} for token in added],
            normalizer={"type": "Sequence", "normalizers": normalizers} if normalizers else None,
            pre_tokenizer={"type": "Sequence", "pretokenizers": [*splitters, _SPELL_BYTES]},
            model={"type": "BPE", "vocab": vocabulary, "merges": []},
            post_processor=None,
            decoder=None,
        )
        self._tokenizer = JsonTokenizer(bytewise, parse_special=True)

    def text(self, text: str) -> str:
        [encoding] = self._tokenizer.encodings([text])
        return b"".join(map(self._bytes.__getitem__, encoding.ids)).decode(errors="replace")
