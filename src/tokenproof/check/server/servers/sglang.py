"""SGLang."""

from collections import Counter
from functools import cached_property

from tokenproof.check.server.servers.openai import Server, Token


class Sglang(Server):
    kind = "SGLang"
    # It joins parts by a space.
    known_differences = ("text parts",)
    calls_hint = "Start SGLang with the tool-call-parser of this model."
    reasoning_hint = "Start SGLang with the reasoning-parser of this model."

    def _id_of(self, token: Token) -> int | None:
        """It decodes each id alone, so SentencePiece's "▁the" arrives as "the", another token."""
        number = super()._id_of(token)
        if token.id is not None or number is None or token.token.startswith(" "):
            return number
        return number if self._texts[token.token] == 1 else None

    @cached_property
    def _texts(self) -> Counter[str]:
        return Counter(self._rule.decode([n]) for n in range(self._rule.tokenizer.size))
