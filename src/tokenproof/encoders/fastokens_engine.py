"""fastokens: the fastest exact engine for byte-level BPE."""

from functools import lru_cache
from importlib import import_module

from tokenproof.encoders import reference
from tokenproof.encoders.engine import Encoded, Engine
from tokenproof.encoders.tokenizer_file import TokenizerFile

# Splitting off each digit and then applying GPT-2's pattern, as one pattern. fastokens runs the
# two stages (SmolLM2, StarCoder) more than three times slower than this.
_DIGITS_THEN_GPT2 = (
    r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+|\s+(?![^\s\p{N}])|\s+"
).replace(r"\s", r"\p{White_Space}")  # Its regex engine's \s also matches U+180E.


class Fastokens:
    def __init__(self, source: str, parse_special: bool) -> None:
        self.name = "fastokens"
        self._tokenizer = import_module("fastokens").Tokenizer.from_json_str(source)
        self._special_as_text = not parse_special

    def encode(self, texts: list[str]) -> Encoded:
        # Imported late, so that it can happen while the tokenizer loads on another core.
        import numpy as np

        ids, offsets = self._tokenizer.encode_batch_flat(
            texts, add_special_tokens=False, split_special_tokens=self._special_as_text
        )
        return Encoded(np.frombuffer(ids, "<u4"), np.frombuffer(offsets, "<i8"))


@lru_cache(maxsize=1)
def load_fast_engine(file: TokenizerFile, parse_special: bool) -> Engine | None:
    """fastokens where it loads the file and beats the installed reference, else None."""
    try:
        source = _source_for(file)
        return Fastokens(source, parse_special) if source else None
    except (KeyboardInterrupt, MemoryError):
        raise
    except BaseException:  # Unsupported or broken, by exception or by panic: the reference decides.
        return None


def _source_for(file: TokenizerFile) -> str | None:
    stages = file.stages("pre_tokenizer")
    kinds = [stage.get("type") for stage in stages]
    if "ByteLevel" not in kinds:
        return None
    if set(kinds) <= {"ByteLevel", "Split"}:
        return file.source
    if reference.IS_COMPILED:
        return None
    if kinds != ["Digits", "ByteLevel"]:
        return file.source
    digits, byte_level = stages
    is_plain = byte_level.get("use_regex", True) and not byte_level.get("add_prefix_space", True)
    if not (digits.get("individual_digits") and is_plain):
        return file.source
    pattern = {"Regex": _DIGITS_THEN_GPT2}
    split = {"type": "Split", "pattern": pattern, "behavior": "Isolated", "invert": False}
    merged = {"type": "Sequence", "pretokenizers": [split, {**byte_level, "use_regex": False}]}
    return file.with_sections(pre_tokenizer=merged).source
