"""The rules of a SentencePiece-style BPE (Llama 2, Mistral, Gemma), from either of its files.

Each function gives None for a tokenizer that does anything beyond these rules.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

from tokenproof.tokenizer import word_kernels as kernels
from tokenproof.tokenizer.byte_level import USED_BY_UTF8
from tokenproof.tokenizer.spelling import WORD_MARK
from tokenproof.tokenizer.tokenizer import Tokenizer
from tokenproof.tokenizer.tokenizer_file import TokenizerFile, merges_of
from tokenproof.tokenizer.vocabulary import EDGE_RULES, tokens_with_rules

_PREPEND = {"type": "Prepend", "prepend": WORD_MARK}
_REPLACE = {"type": "Replace", "pattern": {"String": " "}, "content": WORD_MARK}
_SCHEMES = {
    "never": kernels.NEVER,
    "first": kernels.FIRST_IF_MISSING,
    "always": kernels.IF_MISSING,
}


class WordRules(NamedTuple):
    vocabulary: dict[str, int]
    # The two parts and the rank of each merge.
    merges: list[tuple[str, str, int]]
    # The tokens that are matched whole before any merge, with their ids.
    added: dict[str, int]
    doubtful_tokens: list[str]
    mark_rule: int
    # SentencePiece puts in the marks before it looks for added tokens; tokenizers does so after.
    marks_first: bool = False

    def byte_ids(self) -> list[int] | None:
        ids = [self.vocabulary.get(f"<0x{byte:02X}>", -1) for byte in range(256)]
        has_own_token = {byte for byte in range(128) if chr(byte) in self.vocabulary}
        return ids if all(ids[b] >= 0 or b in has_own_token for b in USED_BY_UTF8) else None


def rules_of_json(
    file: TokenizerFile, tokenizer: Tokenizer, parse_special: bool
) -> WordRules | None:
    model, mark_rule = file.section("model"), _mark_rule(file)
    others = ("continuing_subword_prefix", "end_of_word_suffix", "ignore_merges")
    if mark_rule is None or "merges" not in model or any(map(model.get, others)):
        return None
    merges = [(left, right, rank) for rank, (left, right) in enumerate(merges_of(model))]
    doubtful = tokens_with_rules(file, parse_special, [*EDGE_RULES, "normalized"])
    normalized = tokens_with_rules(file, parse_special, ["normalized"])
    # A token with a space or a mark could match after normalizing without standing in the text.
    if any(" " in token or WORD_MARK in token for token in normalized):
        return None
    if any(len(part) == 6 and part.startswith("<0x") for merge in merges for part in merge[:2]):
        return None
    added = {}
    for entry in file.section("added_tokens") or []:
        # The reference may number an added token otherwise than the file does.
        number = tokenizer.token_to_id(entry["content"])
        if number is not None and not entry.get("normalized"):
            is_text = entry.get("special") and not parse_special
            added[entry["content"]] = kernels.PLAIN_TEXT if is_text else number
    return WordRules(model["vocab"], merges, added, doubtful, mark_rule)


def _mark_rule(file: TokenizerFile) -> int | None:
    normalizers, splitters = file.stages("normalizer"), file.stages("pre_tokenizer")
    if normalizers in ([_REPLACE], [_PREPEND, _REPLACE]):
        # Gemma goes on to split at spaces, of which none are left.
        if all(s.get("pattern") == {"String": " "} and not s.get("invert") for s in splitters):
            return kernels.ALWAYS if _PREPEND in normalizers else kernels.NEVER
    elif not normalizers and [stage.get("type") for stage in splitters] == ["Metaspace"]:
        [stage] = splitters
        if stage.get("replacement") == WORD_MARK and stage.get("split") is False:
            return _SCHEMES.get(stage.get("prepend_scheme", ""))
    return None


def rules_of_sentencepiece(proto: Any) -> WordRules | None:
    spec, kinds = proto.normalizer_spec, proto.SentencePiece
    if spec.precompiled_charsmap or spec.remove_extra_whitespaces or not spec.escape_whitespaces:
        return None
    pieces = [(piece.piece, piece.score, piece.type) for piece in proto.pieces]
    if proto.trainer_spec.treat_whitespace_as_suffix or any(k == kinds.UNUSED for *_, k in pieces):
        return None
    vocabulary = {piece: number for number, (piece, _, _) in enumerate(pieces)}
    scores = {piece: score for piece, score, kind in pieces if kind == kinds.NORMAL}
    added = {piece: vocabulary[piece] for piece, _, kind in pieces if kind == kinds.USER_DEFINED}
    mark_rule = kernels.ALWAYS if spec.add_dummy_prefix else kernels.NEVER
    return WordRules(vocabulary, list(_merges(scores)), added, [], mark_rule, marks_first=True)


def _merges(scores: dict[str, float]) -> Iterator[tuple[str, str, int]]:
    """Any two neighbours that spell a piece can merge. Pieces of equal score have equal rank."""
    ranks = {score: rank for rank, score in enumerate(sorted(set(scores.values()), reverse=True))}
    for piece, score in scores.items():
        for cut in range(1, len(piece)):
            left, right = piece[:cut], piece[cut:]
            if (cut == 1 or left in scores) and (len(right) == 1 or right in scores):
                yield left, right, ranks[score]
