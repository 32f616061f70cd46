"""--tokenizer with a maker's own file, against that maker's library."""

import base64
import hashlib
import json
import sys

import pytest
import sentencepiece
import tiktoken

import tokenproof
from tests.helpers import codes, command, jsonl, manifest, prose, refusal, stored_ids, write
from tokenproof.jobs.workers import pool
from tokenproof.tokenizer.byte_level import bytes_of
from tokenproof.tokenizer.hub import Repository

TEXTS = [*prose(3, 300), "", " two  spaces ", "a </s> b [INST] <|endoftext|>"]
R50K = "https://openaipublic.blob.core.windows.net/encodings/r50k_base.tiktoken"


@pytest.fixture
def source(tmp_path):
    return write(tmp_path / "in.jsonl", jsonl(TEXTS))


@pytest.fixture
def fresh_workers(monkeypatch, chunk_bytes):
    """Workers that are not forked get the tokenizer as a pickle, as Ray's do."""
    chunk_bytes(10_000)
    monkeypatch.setattr(pool, "can_fork", lambda: False)


def assert_verified(out, library):
    report = tokenproof.verify(out, full=True, workers=1)
    assert (codes(report), report.stats["documents_recomputed"]) == ([], len(TEXTS))
    assert manifest(out)["contents"]["reference"] == report.stats["reference"]
    assert report.stats["reference"].startswith(library)


@pytest.mark.xdist_group("word kernels")
def test_a_sentencepiece_bpe(real, source, out, fresh_workers):
    path = real("makers/mistral.model")
    report = tokenproof.prepare_tokens(source, out, path, workers=2)
    library = sentencepiece.SentencePieceProcessor(str(path))
    assert stored_ids(out) == library.encode(TEXTS, add_bos=True, add_eos=True)
    assert (codes(report), report.stats["engine"]) == ([], "word-by-word BPE")
    assert_verified(out, "sentencepiece")
    assert TEXTS[1] in tokenproof.inspect(out, document=1).stats["document"]["text"]


def test_a_sentencepiece_unigram(hub, source, out):
    hub("google-t5/t5-small")
    path = Repository("google-t5/t5-small").file("spiece.model")
    report = tokenproof.prepare_tokens(source, out, path)
    library = sentencepiece.SentencePieceProcessor(str(path))
    assert stored_ids(out) == library.encode(TEXTS, add_eos=True)
    assert "unknown-tokens" in codes(report)
    assert_verified(out, "sentencepiece")
    finding = refusal(source, out.with_name("other"), tokenizer=path, special_tokens="parse")
    assert "always reads special-token text as plain text" in finding.message
    assert tokenproof.prepare_tokens(source, out.with_name("other"), path).ok


@pytest.fixture(scope="module")
def small_tekken(modern, tmp_path_factory):
    """The real file with its first few thousand tokens, which loads much sooner."""
    content = json.loads((modern / "makers/tekken.json").read_bytes())
    content["vocab"] = content["vocab"][:4000]
    content["config"] |= {"num_vocab_tokens": 4000, "default_vocab_size": 5000}
    return write(tmp_path_factory.mktemp("tekken") / "tekken.json", json.dumps(content))


def test_tekken(small_tekken, source, out, fresh_workers):
    from mistral_common.tokens.tokenizers.tekken import Tekkenizer

    tokenproof.prepare_tokens(source, out, small_tekken, workers=2)
    library = Tekkenizer.from_file(small_tekken)
    assert stored_ids(out) == [library.encode(text, bos=True, eos=True) for text in TEXTS]
    assert_verified(out, "mistral-common")

    options = {"special_tokens": "parse", "no_bos": True, "overwrite": True}
    tokenproof.prepare_tokens([{"text": "a[INST]"}], out, small_tekken, **options)
    assert stored_ids(out) == [[*library.encode("a", bos=False, eos=False), 3, 2]]


def test_tiktoken(hub, tmp_path, source, out, monkeypatch, fresh_workers):
    # GPT-2's vocabulary is r50k_base, byte for byte, so tiktoken finds it in its cache.
    vocabulary = json.loads(hub("openai-community/gpt2").read_bytes())["model"]["vocab"]
    lines = [b"%s %d\n" % (base64.b64encode(bytes_of(t)), n) for t, n in vocabulary.items()]
    write(tmp_path / "cache" / hashlib.sha1(R50K.encode()).hexdigest(), b"".join(lines[:-1]))
    monkeypatch.setenv("TIKTOKEN_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr("tiktoken.load.read_file", lambda url: pytest.fail(f"asked for {url}"))

    tokenproof.prepare_tokens(source, out, "tiktoken:r50k_base", workers=2)
    library = tiktoken.get_encoding("r50k_base")
    assert stored_ids(out) == [[*library.encode_ordinary(text), 50256] for text in TEXTS]
    assert_verified(out, "tiktoken")


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (b"IQ== 0\nIg== 1\nIw== 2\nJA== 3\n", "a list of tiktoken ranks"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (b"GGUF\3\0\0\0", "only llama.cpp can run"),
        (b"\x80\x04\x95 a pickle", "no kind of tokenizer"),
        (b"\n\x0e\n\x05<unk>\x15\0\0", "not a SentencePiece model"),
        (b'{"vocab": [{"rank": 0, "token_bytes": "AA=="}]}', "cannot load this Tekken file"),
        (b"", "empty"),
    ],
)
def test_a_file_that_cannot_be_used_is_named_for_what_it_is(tmp_path, source, out, content, said):
    finding = refusal(source, out, tokenizer=write(tmp_path / "tokenizer.model", content))
    assert (finding.code, said in finding.message) == ("bad-tokenizer", True)


@pytest.mark.parametrize(
    ("name", "module", "said", "extra"),
    [
        ("makers/mistral.model", "sentencepiece", "SentencePiece model", "sentencepiece"),
        ("makers/mistral.model", "google.protobuf", "needs protobuf", "sentencepiece"),
        ("makers/tekken.json", "mistral_common.tokens.tokenizers.tekken", "Tekken", "tekken"),
        ("tiktoken:o200k_base", "tiktoken", "tiktoken:o200k_base", "tiktoken"),
    ],
)
def test_a_missing_library_is_named(modern, source, out, monkeypatch, name, module, said, extra):
    monkeypatch.setitem(sys.modules, module, None)
    finding = refusal(source, out, tokenizer=name if ":" in name else modern / name)
    assert (finding.code, said in finding.message) == ("extra-missing", True)
    assert f'pip install ".[{extra}]"' in finding.hint


def test_a_folder_with_only_a_makers_file_names_it(small_tekken, source, out):
    done = command("prepare", "tokens", source, "-o", out, "--tokenizer", small_tekken.parent)
    assert (done.returncode, str(small_tekken) in done.stderr) == (2, True)
