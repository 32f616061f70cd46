"""gigatoken, a byte-level BPE engine that is about twice as fast as tokenizers 1."""

from functools import lru_cache
from importlib import import_module
from typing import Any

from tokenproof.base.memory import release_freed_memory, resident_bytes
from tokenproof.tokenizer.byte_level import SYMBOLS, USED_BY_UTF8
from tokenproof.tokenizer.engine import Encoded, FastEngine
from tokenproof.tokenizer.tokenizer_file import TokenizerFile
from tokenproof.tokenizer.vocabulary import EDGE_RULES, tokens_with_rules

# gigatoken remembers every word that it sees. It is loaded anew once memory has grown by this much.
MOST_GROWTH_BYTES = 200_000_000
_IDS_BETWEEN_LOOKS = 1_000_000


class Gigatoken:
    library = "gigatoken"
    has_own_unicode_tables = True

    def __init__(self, file: TokenizerFile, parse_special: bool) -> None:
        self.doubtful_tokens = _doubtful_tokens(file, parse_special)
        vocabulary = file.model_setting("vocab")
        listed = file.section("added_tokens") or []
        # gigatoken parses every added token that it is given.
        added = [entry for entry in listed if parse_special or not entry.get("special")]
        sections: dict[str, Any] = {"added_tokens": added}
        stages = file.stages("pre_tokenizer")
        if stages[0]["type"] == "Digits":
            # It has no such stage, but added tokens split the text alike. `CharacterJudge` leaves
            # the digits of other scripts to the reference.
            added += [{"id": vocabulary[digit], "content": digit} for digit in "0123456789"]
        if stages[-1].get("use_regex", True):
            sections["pre_tokenizer"] = stages[-1]

        # It needs a token for each byte. SmolLM2 lacks some, which get ids beyond all others.
        self._first_stand_in: int | None = None
        if missing := [SYMBOLS[byte] for byte in USED_BY_UTF8 if SYMBOLS[byte] not in vocabulary]:
            self._first_stand_in = 1 + max([*vocabulary.values(), *(e["id"] for e in listed)])
            vocabulary |= {token: n for n, token in enumerate(missing, self._first_stand_in)}
            sections["model"] = file.section("model") | {"vocab": vocabulary}
        self._source = file.with_sections(**sections).source
        self._load()

    def encode_batch(self, texts: list[str]) -> Encoded:
        if self._ids_since_look >= _IDS_BETWEEN_LOOKS:
            self._limit_memory()
        # Its own `encode_batch` is no faster on one core, and takes 0.3 s to import awkward.
        encoded = Encoded.from_arrays(list(map(self._tokenizer.encode, texts)))
        self._ids_since_look += len(encoded.ids)
        if self._first_stand_in and encoded.ids.max(initial=0) >= self._first_stand_in:
            raise ValueError("A text has a byte that the vocabulary lacks.")
        return encoded

    def _load(self) -> None:
        self._tokenizer = import_module("gigatoken").Tokenizer.from_json(self._source)
        self._most_bytes: int | None = None
        self._ids_since_look = 0

    def _limit_memory(self) -> None:
        self._ids_since_look = 0
        if self._most_bytes is None:
            self._most_bytes = resident_bytes() + MOST_GROWTH_BYTES
        elif resident_bytes() > self._most_bytes:
            del self._tokenizer
            release_freed_memory()
            self._load()


def can_run(file: TokenizerFile) -> bool:
    """Whether gigatoken reads all of this file's rules. It passes over those that it lacks."""
    # `CharacterJudge` tests characters in fixed contexts, which is enough only under NFC.
    if any(stage.get("type") != "NFC" for stage in file.stages("normalizer")):
        return False
    if file.model_setting("continuing_subword_prefix") or file.model_setting("end_of_word_suffix"):
        return False
    *splits, last = file.stages("pre_tokenizer") or [{}]
    if last.get("type") != "ByteLevel":
        return False
    if not splits:
        return bool(last.get("use_regex", True))
    if last.get("add_prefix_space"):
        return False
    if last.get("use_regex", True):
        return splits == [{"type": "Digits", "individual_digits": True}]
    return all(map(_isolates_matches, splits))


@lru_cache(maxsize=2)
def load_gigatoken(file: TokenizerFile, parse_special: bool) -> FastEngine | None:
    """Cached, so that forked workers find the one that their parent loaded."""
    try:
        return Gigatoken(file, parse_special)
    except (KeyboardInterrupt, MemoryError):
        raise
    except BaseException:  # Such as a pattern that it does not know. The reference is used instead.
        return None


def _isolates_matches(stage: dict[str, Any]) -> bool:
    """The patterns that gigatoken knows match all text, so keeping only the matches is the same."""
    rule = stage.get("behavior"), bool(stage.get("invert"))
    is_pattern = stage.get("type") == "Split" and "Regex" in stage.get("pattern", {})
    return is_pattern and rule in (("Isolated", False), ("Removed", True))


def _doubtful_tokens(file: TokenizerFile, parse_special: bool) -> list[str]:
    doubtful = tokens_with_rules(file, parse_special, EDGE_RULES)
    if file.stages("normalizer"):
        # gigatoken looks for added tokens only before normalizing. NFC never changes spaces.
        normalized = tokens_with_rules(file, parse_special, ["normalized"])
        doubtful += [token for token in normalized if token.strip(" ")]
    return doubtful
