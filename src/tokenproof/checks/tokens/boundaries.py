"""Are there delimiters, and do they agree with the index and with the end of the file?"""

import numpy as np

from tokenproof.checks.tokens.ids import place_of
from tokenproof.core.report import Finding, Where
from tokenproof.datasets.delimiters import Delimiter, evident_delimiter
from tokenproof.layouts.stored import StoredTokens


def boundary_findings(
    stored: StoredTokens, delimiter: Delimiter, may_end_inside: bool
) -> list[Finding]:
    """`stored` has ends only if its files have an index. A piece of a stream may end anywhere."""
    found = sum(int(np.count_nonzero(ids == delimiter.id)) for _, ids in stored.slices())
    if not found:
        other = evident_delimiter(stored)
        instead = "" if other in (None, delimiter.id) else f" The id {other} stands in its place."
        return [
            Finding(
                "no-delimiters",
                "fault",
                f"The delimiter {delimiter.id} never occurs, so documents run into each other."
                + instead,
                Where(str(stored.file_at(0))),
                hint="Name another delimiter with --eot, or pass --eot none if that is intended.",
            )
        ]
    if stored.ends is not None:
        return _against_index(stored, delimiter, found)
    last = len(stored) - 1
    if may_end_inside or delimiter.comes_first or delimiter.id in stored.read(last, last + 1):
        return []
    return [
        Finding(
            "file-cut",
            "fault",
            "The file ends inside a document: its last id is not the delimiter.",
            place_of(stored, last),
            delimiter.id,
            int(stored.read(last, last + 1)[0]),
            "Copy or make it again. If it is one shard of several, check them together.",
        )
    ]


def _against_index(stored: StoredTokens, delimiter: Delimiter, found: int) -> list[Finding]:
    marked, unmarked, first_unmarked = 0, 0, 0
    for _, bounds in stored.bound_slices():
        edges = (bounds[:-1] if delimiter.comes_first else bounds[1:] - 1)[np.diff(bounds) > 0]
        is_marked = stored.take(edges) == delimiter.id
        if not unmarked and not is_marked.all():
            first_unmarked = int(edges[is_marked.argmin()])
        marked, unmarked = marked + int(is_marked.sum()), unmarked + int((~is_marked).sum())
    if not unmarked:
        return []
    # Truncated documents also lack their delimiter. Only a shifted index leaves delimiters inside
    # documents.
    is_shifted = found > marked
    message = f"{unmarked:,} of the index's documents lack the delimiter; this is the first."
    return [
        Finding(
            "index-mismatch" if is_shifted else "delimiters-missing",
            "fault",
            message + (" Delimiters stand inside documents instead." if is_shifted else ""),
            place_of(stored, first_unmarked),
            delimiter.id,
            int(stored.read(first_unmarked, first_unmarked + 1)[0]),
            "Make the files again, or pass --eot none if documents were cut on purpose.",
        )
    ]
