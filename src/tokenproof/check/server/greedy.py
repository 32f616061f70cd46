"""Whether greedy decoding of the original could have written a text.

Two sound engines part at the first near tie, so their replies cannot be compared as texts. The
original is run along the server's reply instead, and must find each token about as likely as its
own first choice. A server tells only text, so its tokens are searched for.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tokenproof.check.model.original import Original
from tokenproof.check.server.cases import Rule
from tokenproof.check.server.probabilities import logits_of

# After a mismatch, other tokenizations of this many bytes before it are tried.
_BYTES_TRIED_AGAIN = 16
_LIKELIEST = 200


class Parting(NamedTuple):
    """After `matched` bytes of the text, the original would have written the token `instead`."""

    matched: int
    instead: int
    # Whether the context holds that token already, so that a penalty would count against it.
    is_repeat: bool


@dataclass
class Follower:
    """A token may be less likely than the best by `margin`, in nats."""

    original: Original
    rule: Rule
    margin: float
    # A repetition penalty that the server may apply.
    penalty: float = 1.0

    def parting(self, prompt: list[int], text: str, has_ended: bool) -> Parting | None:
        """None if the original could have written the text and, if `has_ended`, stopped there."""
        furthest: Parting | None = None
        starts: list[tuple[list[int], int]] = [([], 0)]
        tried = set()
        while starts:
            written, matched = starts.pop()
            is_near = furthest is None or matched >= furthest.matched - _BYTES_TRIED_AGAIN
            if not is_near or (matched, *written[-1:]) in tried:
                continue
            tried.add((matched, *written[-1:]))
            parting = self._follow(prompt, text.encode(), has_ended, written, matched, starts)
            if parting is None:
                return None
            if furthest is None or parting.matched > furthest.matched:
                furthest = parting
        return furthest

    def _follow(
        self,
        prompt: list[int],
        wanted: bytes,
        has_ended: bool,
        written: list[int],
        matched: int,
        starts: list[tuple[list[int], int]],
    ) -> Parting | None:
        """Follows the usual tokens of the rest. Other tokens that fit are added to `starts`."""
        usual = self.rule.encode(wanted[matched:].decode(errors="ignore"))
        rows = logits_of(self.original, prompt + written + usual, len(usual) + 1)
        written = list(written)
        for logits, usual_token in zip(rows, [*usual, None], strict=True):
            rest = wanted[matched:]
            allowed = self._allowed(logits, prompt + written)
            if not rest.strip() and (not has_ended or self.rule.format.stops.keys() & allowed):
                return None
            fits = {
                token: self._length_in(rest, token, matched == 0) for token in reversed(allowed)
            }
            for token, length in fits.items():
                if length is not None and token != usual_token:
                    starts.append(([*written, token], matched + length))
            if usual_token is None or (length := fits.get(usual_token)) is None:
                break
            written.append(usual_token)
            matched += length
        best = int(logits.argmax())
        return Parting(matched, best, best in prompt + written)

    def _allowed(self, logits: Any, context: list[int]) -> list[int]:
        """The tokens that could have been chosen, the likeliest first."""
        penalized, seen = logits.copy(), logits[context]
        penalized[context] = np.minimum(seen / self.penalty, seen * self.penalty)
        near = np.flatnonzero(logits >= penalized.max() - self.margin)
        likeliest: list[int] = near[np.argsort(-logits[near])][:_LIKELIEST].tolist()
        return likeliest

    def _length_in(self, rest: bytes, token: int, is_first: bool) -> int | None:
        """How much of the text the token spells. Servers trim spaces, and hide special tokens."""
        if token in self.rule.format.stops or token >= len(self.rule.token_bytes):
            return None
        spelt = self.rule.token_bytes[token]
        for shown in (spelt, spelt.lstrip() if is_first else spelt):
            if rest.startswith(shown):
                return len(shown)
        if spelt.startswith(rest) and not spelt[len(rest) :].strip():
            return len(rest)
        return 0 if token in self.rule.tokenizer.special_ids else None
