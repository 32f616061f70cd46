import json

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

import tokenproof
from tests.helpers import codes, jsonl, library_ids, manifest, prose, stored_ids, write
from tests.tokenizer.faulty import RARE, Faulty
from tokenproof.prepare.tokens import recipe
from tokenproof.tokenizer.shrink import shrink

TEXTS = prose(6, 4000)


@pytest.fixture
def plant(monkeypatch, chunk_bytes):
    chunk_bytes(100_000)

    def with_fault(*fault):
        engine = Faulty(*fault)
        monkeypatch.setattr(recipe, "fast_engine_for", lambda file: engine)

    return with_fault


def with_late(text):
    return [*TEXTS[:3500], f"somewhere in {text} the middle", *TEXTS[3500:]]


def assert_exact(out, bpe, texts):
    assert [ids[:-1] for ids in stored_ids(out)] == library_ids(bpe, texts)


def test_a_healthy_engine_is_kept_and_its_sample_is_not_called_all(out, bpe):
    report = tokenproof.prepare_tokens([{"text": text} for text in with_late(RARE)], out, bpe)
    stats = report.stats
    assert (codes(report), stats["referred_documents"]) == ([], 0)
    assert manifest(out)["contents"]["reference"] == f"tokenizers {tokenizers.__version__}"
    assert (stats["engine"], stats["prove"]) == ("gigatoken", "sample")
    assert 0 < stats["compared_share"] < 0.2
    assert_exact(out, bpe, with_late(RARE))


@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.parametrize("fault", [(RARE,), (f"{RARE}'s", f"{RARE}' s")])
def test_a_document_with_a_doubtful_character_goes_to_the_reference(
    tmp_path, out, bpe, plant, fault, workers
):
    plant(*fault)
    texts = [f"harmless ({RARE})", *with_late(f"{RARE}'s")]
    path = write(tmp_path / "in.jsonl", jsonl(texts))
    report = tokenproof.prepare_tokens(path, out, bpe, workers=workers)
    assert (codes(report), report.stats["engine"]) == ([], "faulty")
    assert report.stats["referred_documents"] == 2
    assert_exact(out, bpe, texts)


@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.parametrize("as_stream", [False, True])
def test_after_a_mismatch_the_reference_does_everything_again(
    tmp_path, out, bpe, plant, as_stream, workers
):
    plant("xylophone")
    # The early one is spoilt unseen, and the sample meets one of the late ones.
    texts = [*TEXTS[:2000], "a xylophone", *TEXTS[2000:], *["xylophone " * 50] * 400]
    once = ({"text": text} for text in texts)
    inputs = once if as_stream else write(tmp_path / "in.jsonl", jsonl(texts))

    report = tokenproof.prepare_tokens(inputs, out, bpe, workers=workers)

    [finding] = report.findings
    assert report.ok
    assert (finding.code, finding.severity) == ("engine-mismatch", "warning")
    assert "differ on 'xylophone'," in finding.message
    assert [finding.expected, finding.actual] == library_ids(bpe, ["xylophone", "?"])
    assert manifest(out)["contents"]["engine"].startswith("tokenizers")
    assert_exact(out, bpe, texts)


@pytest.mark.parametrize("fault", [("\t'sync", "\t 'sync"), ("<|endoftext|>", "")])
@pytest.mark.slow
def test_the_probes_also_lead_to_the_reference(out, bpe, plant, fault):
    plant(*fault)
    texts = with_late(RARE)
    report = tokenproof.prepare_tokens([{"text": text} for text in texts], out, bpe, workers=1)
    assert ascii(fault[0]) in report.findings[0].message
    assert_exact(out, bpe, texts)


def test_a_text_that_the_engine_refuses_is_left_to_the_reference(out, bpe, plant):
    plant("xylophone", None)
    texts = with_late("xylophone")
    report = tokenproof.prepare_tokens([{"text": text} for text in texts], out, bpe, workers=1)
    assert (codes(report), report.stats["engine"]) == ([], "faulty")
    assert_exact(out, bpe, texts)


def test_a_fault_that_the_sample_misses_is_found_by_verify_and_mended_by_prove_all(
    tmp_path, out, bpe, plant
):
    plant("xylophone")
    texts = with_late("xylophone")
    path = write(tmp_path / "in.jsonl", jsonl(texts))
    assert codes(tokenproof.prepare_tokens(path, out, bpe, workers=1)) == []
    [finding] = tokenproof.verify(out, full=True, workers=1).findings
    assert (finding.code, finding.where.record) == ("ids-differ", 3500)

    report = tokenproof.prepare_tokens(path, out, bpe, prove="all", workers=1)
    assert report.stats["engine"] == report.stats["reference"]
    assert_exact(out, bpe, texts)


def test_an_engine_that_crashes_on_everything_is_given_up(out, bpe, plant):
    plant("", None)
    report = tokenproof.prepare_tokens([{"text": text} for text in TEXTS], out, bpe, workers=1)
    assert report.stats["engine"] == report.stats["reference"]
    assert_exact(out, bpe, TEXTS)


@pytest.mark.parametrize("shard", [None, "0/1"])
def test_verify_says_when_another_version_of_the_reference_is_the_cause(
    tmp_path, out, bpe, plant, shard
):
    # The planted engine stands in for a version that leaves out a new mark after the letter z.
    mark = "\u0898"
    plant(f"z{mark}", "z")
    texts = [*TEXTS[:2000], f"{TEXTS[7]} z{mark} on", *TEXTS[2000:], f"z{mark}", "end"]
    tokenproof.prepare_tokens(write(tmp_path / "in.jsonl", jsonl(texts)), out, bpe, workers=1)

    def verified():
        return tokenproof.verify(out, full=True, workers=1, shard=shard)

    assert codes(verified()) == ["ids-differ"]
    record_reference(out, "tokenizers 0.1.0")
    report = verified()
    [finding] = report.findings
    assert (report.ok, finding.code, finding.where.record) == (True, "reference-differs", 2000)
    assert all(part in finding.message for part in ("tokenizers 0.1.0", "2 documents", "U+0898"))
    assert report.stats["documents_recomputed"] == len(texts)


@pytest.mark.parametrize("rest", ["", " then" * 20 + " z\u0898"])
def test_another_version_is_no_excuse_away_from_a_recent_character(tmp_path, out, bpe, plant, rest):
    plant("xylophone")
    path = write(tmp_path / "in.jsonl", jsonl(with_late(f"😀 § xylophone{rest}")))
    tokenproof.prepare_tokens(path, out, bpe, workers=1)
    record_reference(out, "tokenizers 0.1.0")
    assert codes(tokenproof.verify(out, full=True, workers=1)) == ["ids-differ"]


def record_reference(folder, name):
    content = manifest(folder)
    content["contents"]["reference"] = name
    write(folder / "manifest.json", json.dumps(content))


@given(st.text("abc"), st.text("abc"))
def test_shrinking_finds_the_least_text(before, after):
    assert shrink(f"{before}xy{after}z", lambda text: "xy" in text and "z" in text) == "xyz"
