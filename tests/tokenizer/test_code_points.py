"""Every family of tokenizer, on characters that are first met in a harmless place."""

import itertools
import random
import sys
import unicodedata

import pytest

from tokenproof.tokenizer.choice import fast_engine_for
from tokenproof.tokenizer.json_tokenizer import tokenizer_of
from tokenproof.tokenizer.opening import find_tokenizer
from tokenproof.tokenizer.proof import Proof, proven_engine

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUICK = [SMOLLM2, "qwen", "mistral"]
OTHERS = ["openai-community/gpt2", "FacebookAI/roberta-base", "EleutherAI/pythia-70m"]
OTHERS += ["llama3", "tekken", "makers/mistral.model"]
ALL_CODES = [code for code in range(sys.maxunicode + 1) if not 0xD800 <= code < 0xE000]
# No version of Unicode gives a class to a character of the other planes, so a sample of them does.
USED_PLANES = (0, 1, 2, 3, 14)
USED_CODES = [code for code in ALL_CODES if code >> 16 in USED_PLANES or code % 61 == 0]
# The blocks to which Unicode has lately added marks, digits and spaces, and those of odd cases.
RECENT = [(0x80, 0x250), (0x870, 0x900), (0x1800, 0x1810), (0x1AB0, 0x1B00), (0x1DC0, 0x1E00)]
RECENT += [(0x2000, 0x2190), (0x10D40, 0x10D90), (0x11DB0, 0x11DF0), (0x16D40, 0x16D80)]
HARMFUL = "The _'s  _, 12_3 I'_ Ne_w\n_\u0323 e_\u0301"


def assert_exact(path, batches):
    file = find_tokenizer(path)
    engine, reference = (
        proven_engine(file, False, fast_engine_for(file)),
        tokenizer_of(file, False),
    )
    assert isinstance(engine, Proof)
    total = 0
    for texts in batches:
        ours, theirs = engine.encode_batch(texts), reference.encode_batch(texts)
        if ours.ids.tobytes() != theirs.ids.tobytes() or any(ours.offsets != theirs.offsets):
            wrong = [t for n, t in enumerate(texts) if list(ours.of(n)) != list(theirs.of(n))]
            pytest.fail(f"{len(wrong)} texts differ, such as {wrong[0]!a}")
        total += len(texts)
    # SmolLM2 has no tokens for the bytes of half of all code points, and the engine refuses those.
    assert engine.referred < total / 2, "the fast engine was hardly tried"


def swept(codes):
    for start in range(0, len(codes), 8192):
        characters = list(map(chr, codes[start : start + 8192]))
        yield [f"({character})" for character in characters]
        yield [HARMFUL.replace("_", character) for character in characters]


def compositions():
    """Each character that NFC builds, in parts, and then with a mark between the last two."""
    parts = {unicodedata.normalize("NFD", chr(code)) for code in range(0x1E000)}
    parts = sorted(text for text in parts if len(text) > 1)
    # Unicode 16 added these, and Python may not know them.
    parts += ["\U000105d2\u0307", "\U00011382\U000113c9", "\U000113c2\U000113c2"]
    parts += ["\U0001611e\U0001611f", "\U00016d63\U00016d67", "\U00011935\U00011930"]
    yield [" ".join(text) for text in parts]
    yield [f"{text} {text[:-1]}\u0334{text[-1]}" for text in parts]


@pytest.mark.parametrize("name", QUICK)
def test_recent_and_random_code_points(real, name):
    codes = [code for block in RECENT for code in range(*block)]
    codes += random.Random(0).sample(ALL_CODES[:0x20000], 2000)
    assert_exact(real(name), [*swept(codes), *(compositions() if name == "qwen" else [])])


@pytest.mark.slow
@pytest.mark.parametrize("name", QUICK + OTHERS)
def test_all_code_points(real, name):
    codes = ALL_CODES if name == "qwen" else USED_CODES
    assert_exact(real(name), itertools.chain(swept(codes), compositions()))


@pytest.mark.slow
@pytest.mark.parametrize("name", QUICK + OTHERS)
def test_every_token_alone_and_doubled(real, name):
    """An engine may take a word that is in the vocabulary for that token, without merging."""
    reference = tokenizer_of(find_tokenizer(real(name)), False)
    words = [reference.decode([number]) for number in range(reference.size)]
    assert_exact(real(name), [words, [word * 2 for word in words]])
