"""fastokens, a byte-level BPE engine. It replaces tokenizers 0.x, which is 40 times slower."""

from functools import lru_cache
from importlib import import_module

from tokenproof.tokenizer.engine import Encoded, FastEngine
from tokenproof.tokenizer.tokenizer_file import TokenizerFile
from tokenproof.tokenizer.vocabulary import EDGE_RULES, tokens_with_rules

# Splitting off each digit and then applying GPT-2's pattern, as one pattern. fastokens runs the
# two stages (SmolLM2, StarCoder) more than three times slower than this.
_DIGITS_THEN_GPT2 = (
    r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+|\s+(?![^\s\p{N}])|\s+"
).replace(r"\s", r"\p{White_Space}")  # Its regex engine's \s also matches U+180E.


class Fastokens:
    library = "fastokens"
    has_own_unicode_tables = True

    def __init__(self, file: TokenizerFile, parse_special: bool) -> None:
        # We add the template ourselves, and fastokens refuses some, such as RoBERTa's.
        bare = file.with_sections(pre_tokenizer=_pre_tokenizer(file), post_processor=None)
        self._tokenizer = import_module("fastokens").Tokenizer.from_json_str(bare.source)
        self._special_as_text = not parse_special
        self.doubtful_tokens = tokens_with_rules(file, parse_special, EDGE_RULES)

    def encode_batch(self, texts: list[str]) -> Encoded:
        import numpy as np

        ids, offsets = self._tokenizer.encode_batch_flat(
            texts, add_special_tokens=False, split_special_tokens=self._special_as_text
        )
        return Encoded(np.frombuffer(ids, "<u4"), np.frombuffer(offsets, "<i8"))


@lru_cache(maxsize=2)
def load_fastokens(file: TokenizerFile, parse_special: bool) -> FastEngine | None:
    """Cached, so that forked workers find the one that their parent loaded."""
    # `CharacterJudge` tests characters in fixed contexts, which is enough only under NFC.
    if any(stage.get("type") != "NFC" for stage in file.stages("normalizer")):
        return None
    try:
        return Fastokens(file, parse_special)
    except (KeyboardInterrupt, MemoryError):
        raise
    except BaseException:  # On any error or Rust panic, the reference is used instead.
        return None


def _pre_tokenizer(file: TokenizerFile) -> object:
    stages = file.stages("pre_tokenizer")
    if [stage.get("type") for stage in stages] == ["Digits", "ByteLevel"]:
        digits, level = stages
        is_plain = level.get("use_regex", True) and not level.get("add_prefix_space", True)
        if digits.get("individual_digits") and is_plain:
            pattern = {"Regex": _DIGITS_THEN_GPT2}
            split = {"type": "Split", "pattern": pattern, "behavior": "Isolated", "invert": False}
            return {"type": "Sequence", "pretokenizers": [split, {**level, "use_regex": False}]}
    return file.section("pre_tokenizer")
