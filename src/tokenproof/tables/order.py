"""When two datasets differ record by record: are they the same records, moved?"""

from collections.abc import Iterable
from itertools import pairwise

import numpy as np
import xxhash
from numpy.typing import NDArray

from tokenproof.core.findings import Finding, Where
from tokenproof.core.wording import count, listing
from tokenproof.tables.columns import ABSENT, Records

# This takes a second pass, and eight bytes for each record.
MOST_RECORDS = 20_000_000


def record_hashes(batches: Iterable[Records], skip_floats: bool = False) -> NDArray[np.uint64]:
    """Equal values hash alike, whatever their width."""
    found = [np.empty(0, np.uint64)]
    for records in batches:
        hashes = [0] * records.count
        for name in sorted(records.columns):
            values, offsets, _ = column = records.columns[name]
            if values.dtype.kind == "f" and skip_floats:
                values = np.zeros(len(values))
            elif values.dtype != object:
                # Adding zero turns -0.0 into 0.0, so that both hash alike.
                values = values.astype(np.float64) + 0.0
            for number, (start, stop) in enumerate(pairwise(offsets.tolist())):
                if column.form(number) != ABSENT:
                    own = values[start:stop]
                    data = repr(own.tolist()).encode() if own.dtype == object else own.data
                    hashes[number] = xxhash.xxh3_64_intdigest(data, hashes[number])
        found.append(np.array(hashes, np.uint64))
    return np.concatenate(found)


def explain_order(
    a: NDArray[np.uint64], b: NDArray[np.uint64], names: tuple[str, str]
) -> list[Finding]:
    if len(a) == len(b):
        if np.array_equal(a, b) or not np.array_equal(np.sort(a), np.sort(b)):
            return []
        moved = np.flatnonzero(a != b)
        first, now = int(moved[0]), int(moved[b[moved] == a[moved[0]]][0])
        message = (
            f"The records are the same, but in another order: A's record {first} is B's {now}."
        )
        hint = "Look for a shuffle, another seed, or files read in another order."
        return [Finding("order-differs", "fault", message, hint=hint)]
    (longer, label, name), (shorter, other, _) = sorted(
        zip((a, b), "AB", names, strict=True), key=lambda side: -len(side[0])
    )
    if (missing := _missing(longer, shorter)) is None:
        return []
    shift = "after them nothing follows" if missing[0] == len(shorter) else "the rest is shifted"
    message = (
        f"{other} is {label} with {count(len(missing), 'record')} missing ({listing(missing)}); "
        f"{shift}, and otherwise they are the same."
    )
    return [Finding("records-missing", "fault", message, Where(name, record=missing[0]))]


def _missing(longer: NDArray[np.uint64], shorter: NDArray[np.uint64]) -> list[int] | None:
    """The records to drop from `longer` to leave `shorter`, if there are such."""
    missing, matched = [], 0
    for number, value in enumerate(longer):
        if matched < len(shorter) and value == shorter[matched]:
            matched += 1
        else:
            missing.append(number)
            if len(missing) > len(longer) - len(shorter):
                return None
    return missing
