"""How many tokens a tokenizer needs for the user's text."""

from typing import Any

from tokenproof.checks.tokenizer.survey import batches
from tokenproof.encoders.implementations import Implementation


def density(tokenizer: Implementation, documents: list[str]) -> dict[str, Any]:
    """Nothing is added around a document, and a word is whatever stands between spaces."""
    tokens = sum(
        len(ids)
        for batch in batches(list(enumerate(documents)))
        for ids in tokenizer.encode_all([text for _, text in batch])
    )
    words = sum(len(text.split()) for text in documents)
    size = sum(len(text.encode()) for text in documents)
    return {
        "tokens": tokens,
        "words": words,
        "bytes": size,
        "tokens_per_word": tokens / words if words else None,
        "tokens_per_byte": tokens / size if size else None,
    }
