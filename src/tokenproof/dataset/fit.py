"""Checks that stored ids match the integer width and the tokenizer that the user named.

With the right tokenizer, decoding the ids and encoding the text again gives the same ids. With the
wrong one, they decode to jumbled word pieces, which it then splits differently.
"""

from itertools import groupby, pairwise

from tokenproof.base.findings import Finding, Where
from tokenproof.base.hints import Hint
from tokenproof.base.wording import percent, quoted
from tokenproof.dataset.stored import StoredTokens
from tokenproof.dataset.width import evident_dtype
from tokenproof.tokenizer.tokenizer import Tokenizer

_WINDOWS, _WINDOW_IDS = 16, 256
_FEWEST_PAIRS = 200
# On real text the right tokenizer changes under 1%, and a wrong one mostly 10% or more.
_MOST_CHANGED = 0.05


def unfit_tokenizer(stored: StoredTokens, tokenizer: Tokenizer | None) -> list[Finding]:
    if tokenizer is None or tokenizer.file is None:
        return []
    share = _changed_share(stored, tokenizer)
    if share <= _MOST_CHANGED:
        return []
    message = (
        f"These ids were probably made by another tokenizer: this one would encode "
        f"{percent(share)} of their text differently."
    )
    if tokenizer.can_decode(start := stored.read(0, 24)):
        message += f" They begin {quoted(tokenizer.decode(start.tolist()), 60)}."
    hint = Hint("Pass {--tokenizer} with the one that made them.")
    return [Finding("tokenizer-unfit", "fault", message, Where(str(stored.file_at(0))), hint=hint)]


def _changed_share(stored: StoredTokens, tokenizer: Tokenizer) -> float:
    """The share of adjacent id pairs in a sample that are lost by decoding and encoding again."""
    special = set(tokenizer.special_ids)
    pairs = changed = 0
    for start in range(0, len(stored), max(_WINDOW_IDS, len(stored) // _WINDOWS)):
        ids = stored.read(start, start + _WINDOW_IDS).tolist()
        ids = [number for number in ids if 0 <= number < tokenizer.size]
        for is_special, group in groupby(ids, special.__contains__):
            stretch = [] if is_special else list(group)
            encoded = tokenizer.encode(tokenizer.decode(stretch))
            if not special.isdisjoint(encoded):  # The text spells a special token.
                continue
            again = set(pairwise(encoded))
            # Some tokenizers put a space before a text, which changes its first id.
            found = [pair in again for pair in pairwise(stretch[1:])]
            pairs += len(found)
            changed += found.count(False)
    return changed / pairs if pairs >= _FEWEST_PAIRS else 0


def wrong_width(stored: StoredTokens) -> list[Finding]:
    for file in stored.files:
        evident = evident_dtype(file.path, file.offset)
        if evident is not None and evident.itemsize != file.dtype.itemsize:
            message = f"The file is read as {file.dtype.name}, but its bytes have another width."
            hint = Hint("Correct {--dtype} or the header; every id read this way is wrong.")
            where = Where(str(file.path))
            return [
                Finding("wrong-width", "fault", message, where, file.dtype.name, evident.name, hint)
            ]
    return []
