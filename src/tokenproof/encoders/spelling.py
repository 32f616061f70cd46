"""The text that each token stands for, for showing ids to people."""

from collections.abc import Callable, Iterator

# A character has at most four bytes, and so spans at most four tokens.
_MOST_TOKENS_OF_A_CHARACTER = 4


def spelt_tokens(ids: list[int], decode: Callable[[list[int]], str]) -> Iterator[tuple[str, int]]:
    """Each token's text, with a count of 1. Tokens that share a character come as one entry."""
    context = done = 0
    for stop in range(1, len(ids) + 1):
        # Alone, a token may lose its leading space, so it is decoded after the one before.
        before, text = decode(ids[context:done]), decode(ids[context:stop])
        is_open = text.endswith("\ufffd") and stop - done < 4 * _MOST_TOKENS_OF_A_CHARACTER
        if not is_open or stop == len(ids):
            yield (
                text[len(before) :] if text.startswith(before) else decode(ids[done:stop]),
                stop - done,
            )
            context, done = done, stop


def whole_characters(ids: list[int], decode: Callable[[list[int]], str]) -> list[int]:
    """The start of a longer text, without the tokens of a last character that was cut."""
    stops = range(len(ids), max(0, len(ids) - 4 * _MOST_TOKENS_OF_A_CHARACTER), -1)
    whole = (stop for stop in stops if not decode(ids[:stop]).endswith("\ufffd"))
    return ids[: next(whole, len(ids))]
