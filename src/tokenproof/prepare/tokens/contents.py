"""What the manifest of token data says about the result."""

from typing import Literal

import msgspec

from tokenproof.dataset.folder import Count


class SplitCounts(msgspec.Struct):
    documents: Count = 0
    tokens: Count = 0


class Contents(msgspec.Struct, kw_only=True):
    """`end_id` ends each document. It is the delimiter, or a token that the tokenizer adds."""

    dtype: Literal["uint8", "uint16", "uint32", "int32"]
    vocabulary_size: Count
    end_id: Count | None
    text_bytes: Count
    splits: dict[str, SplitCounts]
    engine: str
    prove: str
    # The library and version whose ids these are, if that is known.
    reference: str | None
