"""Decoding as a server does it, token by token, and as transformers does it."""

import re
from typing import Any, Literal

from tokenproof.base.findings import Finding
from tokenproof.base.wording import quoted
from tokenproof.check.tokenizer.subject import Subject
from tokenproof.check.tokenizer.texts import SENTENCE
from tokenproof.tokenizer.json_tokenizer import JsonTokenizer
from tokenproof.tokenizer.transformers_tokenizer import FromTransformers

_MOST_CHARACTERS_STREAMED = 1_000
_TIMESTAMP = re.compile(r"<\|\d+\.\d+\|>")


def token_by_token(subject: Subject) -> list[dict[str, Any]]:
    """Decode one sentence as a chat server streams it.

    Special tokens are removed by id, since stripping their characters would also strip letters of
    the text.
    """
    tokenizer = subject.tokenizer
    special = {tokenizer.vocabulary.get(token) for token in tokenizer.special}
    return [
        {
            "id": number,
            "token": tokenizer.tokens.get(number),
            "text": "" if number in special else tokenizer.decode([number]),
        }
        for number in tokenizer.wrapped(SENTENCE) or tokenizer.encode(SENTENCE)
    ]


class Streaming:
    def __init__(self, subject: Subject) -> None:
        self._subject = subject
        self._tokenizer = subject.tokenizer
        self._alone: dict[int, str] = {}

    def causes(self, texts: list[str]) -> list[Literal["stream", "join"] | None]:
        starts = [text[:_MOST_CHARACTERS_STREAMED] for text in texts]
        return [self._cause(self._tokenizer.encode(start)) for start in starts]

    def finding(self, cause: Literal["stream", "join"], text: str) -> Finding:
        ids = self._tokenizer.encode(text)
        whole = self._tokenizer.decode(ids)
        shown = self._streamed(ids) if cause == "stream" else self._joined(ids)
        sides = {
            "expected": self._tokenizer.example(whole, ids),
            "actual": self._tokenizer.example(shown, ids),
        }
        outcome = f"gives {quoted(shown)} where decoding at once gives {quoted(whole)}"
        if cause == "stream":
            message = f"An incremental decoder {outcome}."
            hint = "Remove the decoder's step that rewrites text which was already sent."
            return self._subject.finding(
                "stream-differs", "fault", "decoder", message, hint=hint, **sides
            )
        hint = (
            "To stream, use tokenizers.decoders.DecodeStream, and at the end send what a whole "
            "decode has beyond it: a final U+FFFD is held back."
        )
        message = f"Joining tokens that were decoded one by one {outcome}."
        return self._subject.finding(
            "needs-streaming-decoder", "note", "decoder", message, hint=hint, **sides
        )

    def _cause(self, ids: list[int]) -> Literal["stream", "join"] | None:
        whole, streamed = self._tokenizer.decode(ids), self._streamed(ids)
        is_held_back = whole.endswith("\ufffd") and whole.startswith(streamed)
        if streamed != whole and not is_held_back:
            return "stream"
        return None if self._joined(ids) == whole else "join"

    def _streamed(self, ids: list[int]) -> str:
        if isinstance(self._tokenizer, JsonTokenizer):
            return self._tokenizer.decoder.streamed(ids)
        return self._tokenizer.decode(ids)

    def _joined(self, ids: list[int]) -> str:
        for number in set(ids) - self._alone.keys():
            self._alone[number] = self._tokenizer.decode([number])
        return "".join(map(self._alone.__getitem__, ids))


class LoaderDecoding:
    """The file's ids, decoded by the file and by a loader."""

    def __init__(self, subject: Subject, loader: FromTransformers) -> None:
        self._subject = subject
        self._tokenizer = subject.tokenizer
        self._loader = loader

    def causes(self, texts: list[str]) -> list[Literal["tidied", "changed"] | None]:
        each = zip(self._tokenizer.encode_all(texts), self._loader.encode_all(texts), strict=True)
        # Where the ids differ, that is the finding.
        return [self._cause(ids) if ids == theirs else None for ids, theirs in each]

    def finding(self, cause: Literal["tidied", "changed"], text: str) -> Finding:
        ids = self._tokenizer.encode(text)
        ours, theirs = self._tokenizer.decode(ids), self._loader.decode(ids)
        return self._subject.finding(
            "decode-clean-up" if cause == "tidied" else "loader-decodes-differently",
            "note" if cause == "tidied" else "fault",
            "decoder",
            f"{self._loader.name} decodes to {quoted(theirs)} where the file gives {quoted(ours)}.",
            expected=self._tokenizer.example(ours, ids),
            actual=self._loader.example(theirs, ids),
            hint="transformers tidies spaces and timestamps; its backend_tokenizer does not."
            if cause == "tidied"
            else "Make tokenizer.json's decoder the one that the tokenizer_class builds.",
        )

    def _cause(self, ids: list[int]) -> Literal["tidied", "changed"] | None:
        ours, theirs = self._tokenizer.decode(ids), self._loader.decode(ids)
        if ours == theirs:
            return None
        bare = ["".join(_TIMESTAMP.sub("", text).split()) for text in (ours, theirs)]
        return "tidied" if bare[0] == bare[1] else "changed"
