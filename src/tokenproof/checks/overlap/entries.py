"""The documents that were found, as entries of a document list."""

from collections.abc import Iterator, Sequence
from typing import Any

import msgspec

from tokenproof.core.report import Error, Report, Where
from tokenproof.core.source import Source
from tokenproof.datasets.documents import Documents

_AT_ONCE = 100_000


def entries_of(
    documents: Documents, numbers: Sequence[int], report: Report
) -> Iterator[dict[str, Any]]:
    """If an input has changed, there is a warning, and the entries have no lines and ids."""
    for first in range(0, len(numbers), _AT_ONCE):
        some = list(map(int, numbers[first : first + _AT_ONCE]))
        is_unchanged = all(finding.code != "input-changed" for finding in report.findings)
        try:
            yield from documents.entries(some, False, read_inputs=is_unchanged)
        except Error as error:
            if error.finding.code != "input-changed":
                raise
            report.findings.append(msgspec.structs.replace(error.finding, severity="warning"))
            yield from documents.entries(some, False, read_inputs=False)


def place_of(entry: dict[str, Any], dataset: str) -> Where:
    return Source.of(entry).where if "file" in entry else Where(dataset, record=entry["document"])
