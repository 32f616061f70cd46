"""One pass over the ids: are they of the stated width, inside the vocabulary, and not wrapped?"""

import numpy as np

from tokenproof.core.report import Finding, Where
from tokenproof.layouts.stored import StoredTokens

_UINT16 = 1 << 16
_LARGER_THAN_ANY_VOCABULARY = 1 << 24
# So many ids in the last quarter below 65,536, and none above, do not happen by chance.
_HIGH_IDS_AS_EVIDENCE = 100


def id_findings(stored: StoredTokens, vocabulary_size: int | None) -> list[Finding]:
    limit = vocabulary_size or _LARGER_THAN_ANY_VOCABULARY
    outside, first_outside, largest, high = 0, 0, 0, 0
    for start, ids in stored.slices():
        largest = max(largest, top := int(ids.max()))
        if top >= limit or ids.min() < 0:
            wrong = (ids >= limit) | (ids < 0)
            first_outside = first_outside if outside else start + int(wrong.argmax())
            outside += int(wrong.sum())
        if high < _HIGH_IDS_AS_EVIDENCE:
            high += int(np.count_nonzero(ids >= _UINT16 * 3 // 4))
    findings = [_outside(stored, first_outside, outside, vocabulary_size)] if outside else []
    return findings + _wrapped(stored, vocabulary_size, largest, high)


def place_of(stored: StoredTokens, position: int) -> Where:
    """The document and the position in it, or else the position in the split."""
    file = str(stored.file_at(position))
    if not stored.ends:
        return Where(file, position=position)
    document = int(stored.documents_at(np.array([position]))[0])
    return Where(
        file, record=document, position=position - int(stored.bounds(document, document)[0])
    )


def _outside(stored: StoredTokens, position: int, count: int, size: int | None) -> Finding:
    return Finding(
        "id-out-of-range",
        "fault",
        f"{count:,} of the ids {'is' if count == 1 else 'are'} outside "
        f"{'the' if size else 'any'} vocabulary. The first is here.",
        place_of(stored, position),
        f"0 to {size - 1}" if size else None,
        int(stored.read(position, position + 1)[0]),
        "The file was made with another tokenizer, is read at the wrong width, or is corrupt.",
    )


def _wrapped(stored: StoredTokens, size: int | None, largest: int, high: int) -> list[Finding]:
    where = Where(str(stored.file_at(0)))
    if size is None:
        if not _UINT16 - 256 <= largest < _UINT16:
            return []
        message = f"The ids reach {largest:,} and stop, as they do when larger ones have wrapped."
        return [Finding("ids-wrapped", "warning", message, where, hint="Pass --tokenizer to tell.")]
    if size <= _UINT16 or largest >= _UINT16:
        return []
    if stored.dtype.itemsize <= 2:
        cause = f"{stored.dtype.name} cannot hold them"
    elif size > _UINT16 * 5 // 4 and high >= _HIGH_IDS_AS_EVIDENCE:
        cause = "none here is above 65,535"
    else:
        return []
    message = f"The tokenizer has {size:,} ids, but {cause}: the larger ones have wrapped."
    hint = "Make the files again, with 32-bit ids at every step."
    return [Finding("ids-wrapped", "fault", message, where, hint=hint)]
