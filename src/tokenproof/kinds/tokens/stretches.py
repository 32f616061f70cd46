"""Cutting a long text for an engine, which may need a hundred times its size in memory."""

from tokenproof.core.hints import Hint
from tokenproof.core.wording import size
from tokenproof.records.batch import Unreadable
from tokenproof.records.options import MAX_UNCUT_BYTES, FindCut

STRETCH_CHARACTERS = 1_000_000


def stretches_of(text: str, find_cut: FindCut, length: int) -> list[str]:
    """Stretches of about `length` characters, or longer where no safe cut is found."""
    stretches, start = [], 0
    for mark in range(length, len(text) - length // 2, length):
        if cut := find_cut(text[mark : mark + length // 2]):
            stretches.append(text[start : mark + cut])
            start = mark + cut
    stretches.append(text[start:])
    if max(map(len, stretches)) > MAX_UNCUT_BYTES:
        raise Unreadable(
            "document-too-large",
            f"The document that begins {text[:60]!r} runs for more than "
            f"{size(MAX_UNCUT_BYTES)} with no place where this tokenizer allows a cut.",
            Hint(
                "Split it into several records, or save it as plain text and use {--documents} or "
                "{--separator}."
            ),
            line=None,
        )
    return stretches
