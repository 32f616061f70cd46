"""Running checks over probes and documents, and keeping the shortest text for each cause."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

import msgspec

from tokenproof.base.findings import Finding
from tokenproof.base.wording import percent
from tokenproof.tokenizer.shrink import shrink

Cause = TypeVar("Cause", bound=Hashable)

_BATCH_CHARACTERS = 500_000
_STRETCH_CHARACTERS = 20_000
_EXAMPLES_SHRUNK = 4


class TextCheck(Protocol[Cause]):
    def causes(self, texts: list[str]) -> Sequence[Cause | None]:
        """What is wrong with each text, or None."""

    def finding(self, cause: Cause, text: str) -> Finding: ...


@dataclass
class _Seen:
    examples: list[str] = field(default_factory=list)
    documents: set[int] = field(default_factory=set)


class Survey:
    def __init__(self, is_slow: bool = False) -> None:
        self._is_slow = is_slow
        self._seen: dict[tuple[TextCheck[Any], Hashable], _Seen] = {}
        self._documents = 0

    def probe(self, checks: Sequence[TextCheck[Any]], texts: list[str]) -> None:
        self._run(checks, [(None, text) for text in texts])

    def read(self, checks: Sequence[TextCheck[Any]], documents: list[str]) -> None:
        self._documents = len(documents)
        stretches = [
            (number, text[start : start + _STRETCH_CHARACTERS])
            for number, text in enumerate(documents)
            for start in range(0, len(text), _STRETCH_CHARACTERS)
        ]
        self._run(checks, stretches)

    def findings(self) -> Iterator[tuple[Finding, int]]:
        """Each with the number of documents that it affects."""
        for (check, cause), seen in self._seen.items():
            examples = seen.examples[:1] if self._is_slow else seen.examples
            shortest = min((self._shrunk(check, cause, text) for text in examples), key=_effort)
            finding = check.finding(cause, shortest)
            if self._documents:
                message = f"{finding.message} {self._reach(seen.documents)}"
                finding = msgspec.structs.replace(finding, message=message)
            yield finding, len(seen.documents)

    def _shrunk(self, check: TextCheck[Cause], cause: Cause, text: str) -> str:
        def fails(shorter: str) -> bool:
            return bool(shorter) and check.causes([shorter])[0] == cause

        return shrink(text, fails, self._is_slow)

    def _reach(self, affected: set[int]) -> str:
        if not affected:
            return "It affects none of your documents."
        return (
            f"It affects {len(affected):,} of your {self._documents:,} documents "
            f"({percent(len(affected) / self._documents)}), the first being number {min(affected)}."
        )

    def _run(
        self, checks: Sequence[TextCheck[Any]], texts: Sequence[tuple[int | None, str]]
    ) -> None:
        for batch in batches(texts):
            for check in checks:
                causes = check.causes([text for _, text in batch])
                for (document, text), cause in zip(batch, causes, strict=True):
                    if cause is None:
                        continue
                    seen = self._seen.setdefault((check, cause), _Seen())
                    seen.examples = sorted([*seen.examples, text], key=_effort)[:_EXAMPLES_SHRUNK]
                    if document is not None:
                        seen.documents.add(document)


def batches(texts: Sequence[tuple[int | None, str]]) -> Iterator[list[tuple[int | None, str]]]:
    batch, size = [], 0
    for numbered in texts:
        batch.append(numbered)
        size += len(numbered[1])
        if size >= _BATCH_CHARACTERS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _effort(text: str) -> tuple[int, int]:
    """A sort key for examples: shorter first, and then those with plainer characters."""
    return len(text), len(ascii(text))
