"""Whether ids fit the width and the tokenizer that were named.

A tokenizer's own ids, decoded and encoded again, come back the same. Another tokenizer's ids stand
for jumbled word pieces, which it would have cut differently.
"""

from itertools import pairwise

import numpy as np

from tokenproof.core.report import Error, Finding, Where
from tokenproof.core.wording import percent, quoted
from tokenproof.datasets.reading import Reading
from tokenproof.layouts.stored import StoredTokens
from tokenproof.layouts.width import evident_dtype

_WINDOWS, _WINDOW_IDS = 16, 256
_FEWEST_PAIRS = 200
# On real text the right tokenizer changes under 1%, and a wrong one mostly 10% or more.
_MOST_CHANGED = 0.05


def changed_share(stored: StoredTokens, reading: Reading) -> float | None:
    """Of neighbouring ids in a sample, the share that encoding their text again does not give."""
    if reading.tokenizer is None or reading.size is None:
        return None
    pairs = changed = 0
    for start in range(0, len(stored), max(_WINDOW_IDS, len(stored) // _WINDOWS)):
        ids = stored.read(start, start + _WINDOW_IDS).tolist()
        ids = [n for n in ids if 0 <= n < reading.size]
        again = set(pairwise(reading.tokenizer.ids(reading.tokenizer.decode(ids))))
        special = set(reading.delimiters or ())
        found = [pair in again for pair in pairwise(ids) if special.isdisjoint(pair)]
        pairs, changed = pairs + len(found), changed + found.count(False)
    return changed / pairs if pairs >= _FEWEST_PAIRS else None


def misfit(stored: StoredTokens, reading: Reading) -> list[Finding]:
    if (share := changed_share(stored, reading)) is None or share <= _MOST_CHANGED:
        return []
    start = reading.text(stored.read(0, 24))
    message = (
        f"These ids were probably made by another tokenizer: this one would encode "
        f"{percent(share)} of their text differently."
        + (f" They begin {quoted(start, 60)}." if start else "")
    )
    hint = "Pass --tokenizer with the one that made them."
    return [Finding("tokenizer-unfit", "fault", message, Where(str(stored.file_at(0))), hint=hint)]


def width_faults(stored: StoredTokens) -> list[Finding]:
    for file in stored.files:
        evident = evident_dtype(file.path, file.offset)
        if evident is not None and evident.itemsize != file.dtype.itemsize:
            message = f"The file is read as {file.dtype.name}, but its bytes have another width."
            hint = "Correct --dtype or the header; every id read this way is wrong."
            where = Where(str(file.path))
            return [
                Finding("wrong-width", "fault", message, where, file.dtype.name, evident.name, hint)
            ]
    return []


def document_at(stored: StoredTokens, position: int) -> Where:
    document = int(stored.documents_at(np.array([position]))[0])
    return Where(str(stored.file_at(position)), record=document)


def id_out_of_range(token: int, where: Where) -> Error:
    cause = f"This document holds the id {token}, which is not in the vocabulary."
    return Error("id-out-of-range", cause, where, "Check the tokenizer and the id width.")
