"""Word-by-word BPE against tokenizers and SentencePiece, on small random vocabularies."""

import json
import random

import pytest
import sentencepiece
from sentencepiece import sentencepiece_model_pb2

import tokenproof
from tests.helpers import codes, library_ids, prose, stored_ids, write
from tokenproof.tokenizer import word_engine
from tokenproof.tokenizer.opening import find_tokenizer
from tokenproof.tokenizer.probes import probe_texts

BYTES = [f"<0x{byte:02X}>" for byte in range(256)]
PREPEND = {"type": "Prepend", "prepend": "▁"}
REPLACE = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
AT_SPACES = {"type": "Split", "pattern": {"String": " "}, "behavior": "MergedWithPrevious"}
METASPACE = {"type": "Metaspace", "replacement": "▁", "split": False}
FORMS = {
    "Llama 2": ({"type": "Sequence", "normalizers": [PREPEND, REPLACE]}, None),
    "Gemma": (REPLACE, AT_SPACES | {"invert": False}),
    **{
        f"Metaspace {scheme}": (None, METASPACE | {"prepend_scheme": scheme})
        for scheme in ("first", "always", "never")
    },
}
ADDED = {"<s>": True, "</s>": True, "<s>a": False, "\n\n": False, "é<": False}
PARTS = [*"aaabbbc   ▁中é😀\n<", *ADDED]


def random_merges(draw):
    """Some tokens span a space, as in Gemma, so that a cut at every space would be wrong."""
    tokens, merges = list("▁abc中"), []
    while len(merges) < 40:
        pair = draw.choice(tokens), draw.choice(tokens[: draw.choice([5, None])])
        if pair not in merges and len(merged := "".join(pair)) < 7:
            merges.append(pair)
            tokens += [merged] * (merged not in tokens)
    return tokens, merges


def random_texts(draw):
    return ["".join(draw.choices(PARTS, k=draw.choice([0, 1, 2, 3, 8, 200]))) for _ in range(150)]


def json_tokenizer(folder, draw, form, **flags):
    tokens, merges = random_merges(draw)
    vocabulary = {token: n for n, token in enumerate(["<unk>", *BYTES, *tokens, *ADDED])}
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False) | flags
    model = {"vocab": vocabulary, "merges": merges, "unk_token": "<unk>", "byte_fallback": True}
    content = {
        "version": "1.0",
        "added_tokens": [
            {"id": vocabulary[token], "content": token, "special": special, **flags}
            for token, special in ADDED.items()
        ],
        "normalizer": FORMS[form][0],
        "pre_tokenizer": FORMS[form][1],
        "model": {"type": "BPE", "fuse_unk": True, **model},
    }
    return write(folder / "tokenizer.json", json.dumps(content))


def engine_ids(path, texts, parse_special=False):
    encoded = word_engine.load(find_tokenizer(path), parse_special).encode_batch(texts)
    return [encoded.of(number).tolist() for number in range(len(texts))]


pytestmark = pytest.mark.xdist_group("word kernels")  # Compile them once.


@pytest.mark.parametrize("parse_special", [False, True])
@pytest.mark.parametrize("form", FORMS)
def test_the_ids_are_those_of_tokenizers(tmp_path, form, parse_special):
    for seed in range(4):
        draw = random.Random(seed)
        path, texts = json_tokenizer(tmp_path, draw, form), random_texts(draw)
        assert engine_ids(path, texts, parse_special) == library_ids(path, texts, parse_special)


@pytest.mark.parametrize("flag", ["single_word", "lstrip", "rstrip", "normalized"])
def test_a_text_with_a_token_that_has_rules_of_its_own_goes_to_the_reference(tmp_path, out, flag):
    draw = random.Random(0)
    path, texts = json_tokenizer(tmp_path, draw, "Llama 2", **{flag: True}), random_texts(draw)
    records = [{"text": text} for text in texts]
    report = tokenproof.prepare_tokens(records, out, path, eot="none", special_tokens="parse")
    assert report.stats["engine"] == word_engine.NAME
    assert 0 < report.stats["referred_documents"] < len(texts)
    assert stored_ids(out) == library_ids(path, texts, parse_special=True)


@pytest.mark.parametrize("adds_mark", [False, True])
def test_the_ids_are_those_of_sentencepiece(tmp_path, adds_mark):
    for seed in range(8):
        draw = random.Random(seed)
        proto = sentencepiece_model_pb2.ModelProto()
        proto.trainer_spec.model_type, proto.trainer_spec.byte_fallback = 2, True
        proto.normalizer_spec.remove_extra_whitespaces = False
        proto.normalizer_spec.add_dummy_prefix = adds_mark
        kinds = proto.SentencePiece
        proto.pieces.add(piece="<unk>", type=kinds.UNKNOWN)
        for token, special in [*ADDED.items(), ("▁<", False)]:
            proto.pieces.add(piece=token, type=kinds.CONTROL if special else kinds.USER_DEFINED)
        for token in BYTES:
            proto.pieces.add(piece=token, type=kinds.BYTE)
        # Few scores, so that many pieces tie. "c" is a piece only together with others.
        for token in random_merges(draw)[0]:
            if token != "c":
                proto.pieces.add(piece=token, score=-draw.randrange(12))
        path, texts = write(tmp_path / "a.model", proto.SerializeToString()), random_texts(draw)
        assert engine_ids(path, texts) == sentencepiece.SentencePieceProcessor(str(path)).encode(
            texts
        )


def test_the_ids_stay_right_when_the_cache_is_full(tmp_path):
    draw = random.Random(0)
    path, texts = json_tokenizer(tmp_path, draw, "Gemma"), random_texts(draw)
    engine = word_engine.load(find_tokenizer(path), False)
    engine._cache = engine._cache._replace(items=engine._cache.items[:700].copy())
    assert engine_ids(path, texts * 2) == library_ids(path, texts * 2)


def test_a_form_that_the_engine_does_not_know_is_left_to_the_reference(tmp_path, out):
    path = json_tokenizer(tmp_path, random.Random(0), "Gemma")
    write(path, json.dumps(json.loads(path.read_text()) | {"normalizer": {"type": "Lowercase"}}))
    report = tokenproof.prepare_tokens([{"text": "AB c"}], out, path, eot="none")
    assert report.stats["engine"] == report.stats["reference"]
    assert stored_ids(out) == library_ids(path, ["AB c"])


def test_mistral(real, out):
    texts = [*probe_texts(["</s>"]), *prose(0, 200), "ab" * 100_000]
    report = tokenproof.prepare_tokens([{"text": text} for text in texts], out, real("mistral"))
    assert report.stats["engine"] == word_engine.NAME
    assert "engine-mismatch" not in codes(report)
    assert stored_ids(out) == [[*ids, 2] for ids in library_ids(real("mistral"), texts)]
