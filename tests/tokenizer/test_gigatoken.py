"""gigatoken gets only the files and texts for which it gives the library's ids."""

import json
import random

import pytest

import tokenproof
from tests import tiny_tokenizers
from tests.helpers import codes, library_ids, prose, stored_ids
from tokenproof.tokenizer import gigatoken_engine
from tokenproof.tokenizer.opening import find_tokenizer

PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
BYTES_ONLY = LEVEL | {"use_regex": False}
DIGITS = {"type": "Digits", "individual_digits": True}
SPLIT = {"type": "Split", "pattern": {"Regex": PATTERN}, "behavior": "Isolated", "invert": False}
TEXTS = [*prose(3, 40), "the 1234 and  7 then\n\n5th, x² ½ ٣٤ the's"]

STAGES = {
    "GPT-2's": ([LEVEL], True),
    "a space in front": ([LEVEL | {"add_prefix_space": True}], True),
    "a pattern": ([SPLIT, BYTES_ONLY], True),
    "only its matches": ([SPLIT | {"behavior": "Removed", "invert": True}, BYTES_ONLY], True),
    "each digit": ([DIGITS, LEVEL], True),
    "no splitting": ([BYTES_ONLY], False),
    "whole numbers": ([DIGITS | {"individual_digits": False}, LEVEL], False),
    "digits and a pattern": ([DIGITS, SPLIT, BYTES_ONLY], False),
    "two patterns": ([SPLIT, LEVEL], False),
    "matches that are joined": ([SPLIT | {"behavior": "Contiguous"}, BYTES_ONLY], False),
    "an unknown pattern": ([SPLIT | {"pattern": {"Regex": r"\w+"}}, BYTES_ONLY], False),
}


def prepared(texts, out, tokenizer, **options):
    records = [{"text": text} for text in texts]
    report = tokenproof.prepare_tokens(records, out, tokenizer, workers=1, **options)
    parses = options.get("special_tokens") == "parse"
    assert [ids[:-1] for ids in stored_ids(out)] == library_ids(tokenizer, texts, parses)
    assert "engine-mismatch" not in codes(report)
    return report.stats


@pytest.mark.parametrize("name", STAGES)
def test_it_runs_only_the_ways_of_splitting_that_it_knows(tmp_path, out, name):
    stages, is_known = STAGES[name]
    sequence = {"type": "Sequence", "pretokenizers": stages}
    stats = prepared(TEXTS, out, tiny_tokenizers.bpe(tmp_path, pre_tokenizer=sequence))
    assert (stats["engine"] == "gigatoken") == is_known
    assert stats["referred_documents"] == (name == "each digit")


def test_a_text_with_a_byte_that_has_no_token_goes_to_the_reference(real, out):
    tokenizer = find_tokenizer(real("HuggingFaceTB/SmolLM2-135M-Instruct")).path
    stats = prepared(["a\x04b", "In 2024, 17 of them.", "\U00040000"], out, tokenizer, eot=0)
    assert (stats["engine"], stats["referred_documents"]) == ("gigatoken", 2)


@pytest.mark.parametrize("special_tokens", ["text", "parse"])
def test_added_tokens_with_each_rule(tmp_path, out, special_tokens):
    rules = ["special", "normalized", "lstrip", "rstrip", "single_word"]
    names = [f"<{rule}>" for rule in rules]
    path = tiny_tokenizers.bpe(tmp_path, special=names, normalizer={"type": "NFC"})
    file = json.loads(path.read_text())
    for entry, own in zip(file["added_tokens"], rules, strict=True):
        entry |= {rule: rule == own for rule in rules}
    path.write_text(json.dumps(file))
    draw, pieces = random.Random(0), [*names, " ", "\n", "the", "1", "\u0338"]
    texts = ["".join(draw.choices(pieces, k=4)) for _ in range(2000)]
    stats = prepared(texts, out, path, special_tokens=special_tokens, eot=0)
    assert stats["engine"] == "gigatoken"


def test_new_words_do_not_pile_up(bpe, monkeypatch):
    monkeypatch.setattr(gigatoken_engine, "MOST_GROWTH_BYTES", 10_000_000)
    monkeypatch.setattr(gigatoken_engine, "_IDS_BETWEEN_LOOKS", 1)
    engine, draw = gigatoken_engine.Gigatoken(find_tokenizer(bpe), False), random.Random(0)
    letters = bytes(b"abcdefghijklmno "[byte % 16] for byte in range(256))
    before = gigatoken_engine.resident_bytes()
    for _ in range(100):
        text = draw.randbytes(300_000).translate(letters).decode()
        ids = engine.encode_batch([text]).ids
    assert gigatoken_engine.resident_bytes() - before < 60_000_000
    assert [ids.tolist()] == library_ids(bpe, [text])
