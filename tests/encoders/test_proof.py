import pytest
from hypothesis import given
from hypothesis import strategies as st

import tokenproof
from tests.encoders.faulty import RARE, Faulty
from tests.helpers import codes, jsonl, library_ids, manifest, prose, stored_ids, write
from tokenproof.encoders import fastokens_engine
from tokenproof.encoders.characters import CharacterWatch
from tokenproof.encoders.shrink import shrink

TEXTS = prose(6, 4000)


@pytest.fixture
def plant(monkeypatch, chunk_bytes):
    chunk_bytes(100_000)
    return lambda *fault: monkeypatch.setattr(fastokens_engine, "load_fast_engine", Faulty(*fault))


def with_late(text):
    return [*TEXTS[:3500], f"somewhere in {text} the middle", *TEXTS[3500:]]


def assert_exact(out, bpe, texts):
    assert [ids[:-1] for ids in stored_ids(out)] == library_ids(bpe, texts)


def test_a_healthy_engine_is_kept_and_its_sample_is_not_called_all(out, bpe):
    report = tokenproof.prepare_tokens([{"text": text} for text in with_late(RARE)], out, bpe)
    assert (codes(report), report.stats["engine"]) == ([], "fastokens")
    assert report.stats["prove"] == "sample"
    assert 0 < report.stats["compared_share"] < 0.2
    assert_exact(out, bpe, with_late(RARE))


@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.parametrize("as_stream", [False, True])
def test_an_engine_wrong_on_one_rare_character(tmp_path, out, bpe, plant, as_stream, workers):
    plant(RARE)
    texts = with_late(RARE)
    once = ({"text": text} for text in texts)
    inputs = once if as_stream else write(tmp_path / "in.jsonl", jsonl(texts))

    report = tokenproof.prepare_tokens(inputs, out, bpe, workers=workers)

    [finding] = report.findings
    assert report.ok
    assert (finding.code, finding.severity) == ("engine-mismatch", "warning")
    assert f"differ on {RARE!a}," in finding.message
    assert [finding.expected, finding.actual] == library_ids(bpe, [RARE, "?"])
    assert manifest(out)["contents"]["engine"].startswith("tokenizers")
    assert_exact(out, bpe, texts)


def test_what_the_engine_wrote_before_the_mismatch_is_redone(
    tmp_path, out, bpe, monkeypatch, plant
):
    # A second fault spoils an earlier piece, in a document that the sample does not meet.
    plant(RARE)
    honest = Faulty.encode
    monkeypatch.setattr(
        Faulty,
        "encode",
        lambda self, texts: honest(self, [t.replace("Doc 2000 ", "unseen ") for t in texts]),
    )
    texts = with_late(RARE)
    report = tokenproof.prepare_tokens(
        write(tmp_path / "in.jsonl", jsonl(texts)), out, bpe, workers=1
    )
    assert ascii(RARE) in report.findings[0].message
    assert_exact(out, bpe, texts)


@pytest.mark.parametrize("fault", [("\t'sync", "\t 'sync"), ("a", None), ("<|endoftext|>", "")])
def test_the_probes_and_a_crash_also_lead_to_the_reference(out, bpe, plant, fault):
    plant(*fault)
    texts = with_late(RARE)
    report = tokenproof.prepare_tokens([{"text": text} for text in texts], out, bpe, workers=1)
    assert ascii(fault[0]) in report.findings[0].message
    assert_exact(out, bpe, texts)


def test_a_text_that_the_engine_refuses_is_left_to_the_reference(out, bpe, plant):
    plant(RARE, None)
    texts = with_late(RARE)
    report = tokenproof.prepare_tokens([{"text": text} for text in texts], out, bpe, workers=1)
    assert (codes(report), report.stats["engine"]) == ([], "faulty")
    assert_exact(out, bpe, texts)


def test_a_fault_that_the_sample_misses_is_found_by_prove_all_and_by_verify(
    tmp_path, out, bpe, plant
):
    plant("xylophone")
    texts = with_late("xylophone")
    path = write(tmp_path / "in.jsonl", jsonl(texts))
    assert codes(tokenproof.prepare_tokens(path, out, bpe, workers=1)) == []
    [finding] = tokenproof.verify(out, full=True, workers=1).findings
    assert (finding.code, finding.where.record) == ("ids-differ", 3500)

    report = tokenproof.prepare_tokens(path, out, bpe, prove="all", workers=1)
    assert "'xylophone'" in report.findings[0].message
    assert_exact(out, bpe, texts)


@given(st.lists(st.lists(st.text())))
def test_each_new_character_gets_an_excerpt_once(batches):
    watch, seen = CharacterWatch(), set(map(chr, range(128)))
    for texts in batches:
        shown = set("".join(watch.excerpts_with_new(texts)))
        new = set("".join(texts)) - seen
        assert new <= shown
        assert bool(new) == bool(shown)
        seen |= new
    assert watch.utf8_bytes == sum(len(text.encode()) for texts in batches for text in texts)


@given(st.text("abc"), st.text("abc"))
def test_shrinking_finds_the_least_text(before, after):
    assert shrink(f"{before}xy{after}z", lambda text: "xy" in text and "z" in text) == "xyz"
