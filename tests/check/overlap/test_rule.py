"""The kernels against the plain rule, and the table of tokens against real decoders."""

import json
import random
import sys

import numpy as np
import pytest

import tokenproof
from tests import tiny_tokenizers
from tests.helpers import ROOT, jsonl, prose, slow_except, stored_ids, write
from tokenproof.check.overlap import decoding, kernels, reference
from tokenproof.check.overlap.words import as_strings, index_of, joined, split_words
from tokenproof.dataset.opening import find_dataset

THIRTEEN = "one two three four five six seven eight nine ten eleven twelve thirteen"
REAL = ["openai-community/gpt2", "google-bert/bert-base-uncased", "google-t5/t5-small", "llama3"]
REAL += ["qwen", "tekken", "makers/tekken.json", "mistral", "makers/mistral.model"]
CHINESE = "春眠不觉晓处处闻啼鸟夜来风雨声花落知多少床前明月光疑是地上霜"


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("It's 4,210—WELL, ﬁne!", "it s 4 210 well fine"),
        ("Zoë ZOE\u0308 Straße ＡＢＣ", "zoe zoe strasse abc"),
        ("hy\u00adphen\u200d a_b", "hyphen a b"),
        ("東京は3区", "東 京 は 3 区"),
    ],
)
def test_what_a_word_is(text, words):
    assert reference.words_of(text) == words.split()


def test_what_is_looked_for():
    def runs(text):
        return len(set(reference.runs_of(text, 13)))

    words = [*THIRTEEN.split(), "more"]
    assert [runs(" ".join(words[:n])) for n in (7, 8, 12, 13, 14)] == [0, 1, 1, 1, 2]
    assert [runs(CHINESE[:n]) for n in (15, 16, 26, 27)] == [0, 1, 1, 2]
    assert not reference.shared_runs(f"some{THIRTEEN}", THIRTEEN, 13)


def test_the_kernel_splits_all_of_unicode_as_the_reference_does():
    codes = [*range(1, 0x3400), *range(0x3400, sys.maxunicode + 1, 23)]
    text = "a".join(map(chr, codes)) + "".join(map(chr, codes[:13_000]))
    assert as_strings(split_words(joined([text]))) == reference.words_of(text)


def test_equal_hashes_are_not_enough():
    index = index_of(joined([THIRTEEN]), 13)
    other = split_words(joined([THIRTEEN.replace("six", "sex")]))
    for words, found in ((index.words, 1), (other._replace(hashes=index.words.hashes), 0)):
        assert kernels.find_runs(index, words, 0, 13, np.zeros((1, 2), "i8")) == found


@pytest.mark.parametrize("seed", range(12))
def test_the_documents_found_are_those_of_the_plain_rule(seed, tmp_path, bpe, monkeypatch):
    monkeypatch.setattr(decoding, "WINDOW_TOKENS", 500)
    monkeypatch.setattr(decoding, "SHARED_TOKENS", 250)
    monkeypatch.setattr("tokenproof.check.overlap.search.WINDOW_TOKENS", 500)
    draw = random.Random(seed)
    parts = ["a ", "A, ", "ab ", "b\n", "é ", "e", "東", "京", "ก", "?! ", "\0", "7 "]

    def text(most):
        return "".join(draw.choices(parts, k=draw.randrange(most)))

    documents, length = (
        [text(draw.choice([3, 60, 60, 1500])) for _ in range(30)],
        draw.choice([6, 9, 13]),
    )
    pieces = (
        each[(start := draw.randrange(len(each) + 1)) : start + draw.randrange(70)]
        for each in documents
    )
    texts = [*pieces, *(text(40) for _ in range(10)), THIRTEEN]
    tokenizer, layout = draw.choice([bpe, "bytes"]), draw.choice(["bin", "llmc"])
    tokenproof.prepare_tokens(
        [{"text": d} for d in documents], tmp_path / "d", tokenizer, layout=layout
    )
    listed = tmp_path / "list.jsonl"
    report = tokenproof.check_overlap(
        tmp_path / "d",
        [{"q": each} for each in texts],
        words=length,
        boilerplate=99,
        list=listed,
        workers=1,
    )
    hits = [
        (d, t)
        for d, one in enumerate(documents)
        for t, other in enumerate(texts)
        if reference.shared_runs(one, other, length)
    ]
    assert hits and report.stats["benchmarks"][0]["found"] == len({t for _, t in hits})
    assert [json.loads(line)["document"] for line in listed.read_bytes().splitlines()] == sorted(
        {d for d, _ in hits}
    )
    for example in report.stats["examples"]:
        sides = (example[side]["text"]["shared"] for side in ("document", "benchmark"))
        assert reference.words_of(next(sides)) == reference.words_of(next(sides))


@pytest.mark.parametrize(
    "name",
    slow_except(REAL, "openai-community/gpt2", "google-t5/t5-small"),
)
def test_real_tokenizers_are_decoded_by_table_and_to_the_same_words(name, real, tmp_path):
    texts = [(ROOT / "examples" / "stories.txt").read_text(), *prose(1, 20)]
    tokenproof.prepare_tokens(write(tmp_path / "a.jsonl", jsonl(texts)), tmp_path / "d", real(name))
    decoder = decoding.Decoder.of(find_dataset(tmp_path / "d").split())
    for ids in stored_ids(tmp_path / "d"):
        assert decoder._agrees(decoder.table, np.array(ids))
    report = tokenproof.check_overlap(tmp_path / "d", [{"q": texts[0][300:450].upper()}], workers=1)
    assert report.stats["documents_found"] == 1


def test_a_tokenizer_that_no_table_fits_is_decoded_by_its_library(tmp_path):
    rule = {"type": "Replace", "pattern": {"String": "x"}, "content": " "}
    swap = {"type": "Replace", "pattern": {"String": " "}, "content": "x"}
    decoder = {"type": "Sequence", "decoders": [rule, {"type": "Fuse"}]}
    tokenizer = tiny_tokenizers.bpe(
        tmp_path / "t", normalizer=swap, pre_tokenizer=None, decoder=decoder
    )
    text = THIRTEEN.replace("six", "sechs")
    tokenproof.prepare_tokens([{"text": text}], tmp_path / "d", tokenizer)
    assert not tokenproof.check_overlap(tmp_path / "d", [{"q": text}]).ok
