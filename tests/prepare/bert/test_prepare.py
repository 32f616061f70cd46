import gzip
import hashlib
import pickle

import h5py
import numpy as np
import pytest

import tokenproof
from tests.check.data.test_verify import rehash
from tests.dataset.tables.examples import framed, parsed, serialized
from tests.helpers import codes, command, rejected, snapshot, write
from tests.prepare.bert.cases import CASES, RECORDED, digest
from tokenproof.prepare.bert import verify as folder
from tokenproof.prepare.bert.features import FEATURES

KJV, HOSTILE, SHORT = (
    RECORDED / "inputs" / f"{name}.txt" for name in ("kjv_a", "hostile", "kjv_b")
)
FORMS = {
    "tfrecord": {},
    "pkl": {"format": "pickle"},
    "hdf5": {"format": "hdf5"},
    "ragged": {"format": "hdf5", "variable_length": True},
}


def refusal(inputs, out, vocab, **options):
    with pytest.raises(tokenproof.Error) as caught:
        tokenproof.prepare_bert(inputs, out, vocab, **options)
    assert not list(out.glob("[!.]*"))
    return caught.value.finding


def test_the_command_gives_the_references_very_bytes(out, vocab):
    result = command(
        "prepare", "bert", KJV, HOSTILE, "-o", out, "--vocab", vocab, "--preset", "mlperf"
    )
    assert (result.returncode, "818, length 512" in result.stdout) == (0, True)
    written = hashlib.sha256((out / "kjv_a.txt.tfrecord").read_bytes()).hexdigest()
    assert written == CASES["mlperf_512"]["file_sha256_fixed_feature_order"]
    assert digest(parsed(out / "hostile.txt.tfrecord")) == CASES["hostile"]["digest"]


def test_pickles_load_as_tinygrads_do(out, vocab):
    tokenproof.prepare_bert(KJV, out, vocab, preset="mlperf", format="pickle")
    samples = pickle.loads((out / "kjv_a.txt.pkl").read_bytes())
    assert digest(samples) == CASES["mlperf_512"]["digest"]
    theirs = pickle.loads(gzip.decompress((RECORDED / "tinygrad/train/1.pkl.gz").read_bytes()))
    ours, theirs = (
        [(n, a.shape, a.dtype, a.flags.writeable) for n, a in s[0].items()]
        for s in (samples, theirs)
    )
    assert ours == theirs


def test_hdf5_has_nvidias_types_in_both_forms(tmp_path, vocab):
    for form in ("hdf5", "ragged"):
        tokenproof.prepare_bert(KJV, tmp_path / form, vocab, preset="mlperf", **FORMS[form])
    with (
        h5py.File(tmp_path / "hdf5/kjv_a.txt.hdf5") as fixed,
        h5py.File(tmp_path / "ragged/kjv_a.txt.hdf5") as ragged,
    ):
        arrays = {name: dataset[()] for name, dataset in fixed.items()}
        assert {name: (a.dtype.name, a.shape[1:]) for name, a in arrays.items()} == {
            "input_ids": ("int16", (512,)),
            "input_mask": ("int8", (512,)),
            "segment_ids": ("int8", (512,)),
            "masked_lm_positions": ("int16", (76,)),
            "masked_lm_ids": ("int16", (76,)),
            "next_sentence_labels": ("int8", ()),
        }
        assert set(ragged) == set(fixed) - {"input_mask"}
        arrays["masked_lm_weights"] = arrays["masked_lm_positions"] != 0
        for name, used in (
            ("input_ids", "input_mask"),
            ("segment_ids", "input_mask"),
            ("masked_lm_ids", "masked_lm_weights"),
        ):
            assert h5py.check_vlen_dtype(ragged[name].dtype) == arrays[name].dtype
            unpadded = [
                row[mask > 0].tolist() for row, mask in zip(arrays[name], arrays[used], strict=True)
            ]
            assert [row.tolist() for row in ragged[name]] == unpadded
    assert (
        digest({name: arrays[name][n] for name in FEATURES} for n in range(685))
        == CASES["mlperf_512"]["digest"]
    )


@pytest.mark.parametrize("form", FORMS)
def test_every_form_diffs_as_the_reference_and_verifies(out, vocab, form):
    tokenproof.prepare_bert(HOSTILE, out, vocab, preset="mlperf", **FORMS[form])
    assert tokenproof.diff(RECORDED / "expected/hostile.tfrecord.gz", out).ok
    assert not tokenproof.diff(RECORDED / "tinygrad/train/1.pkl.gz", out).ok
    report = tokenproof.verify(out)
    assert (report.findings, report.stats["samples_recomputed"]) == ([], 133)
    [alone] = out.glob("hostile*")
    assert (
        tokenproof.verify(alone).findings
        == tokenproof.verify(alone, tokenizer=vocab).findings
        == []
    )


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.slow
def test_the_same_bytes_for_any_workers_and_after_a_break(tmp_path, vocab, form):
    def interrupt(_):
        raise KeyboardInterrupt

    inputs, options = [SHORT, HOSTILE], {"max_seq_length": 5, **FORMS[form]}
    tokenproof.prepare_bert(inputs, tmp_path / "a", vocab, workers=2, **options)
    with pytest.raises(KeyboardInterrupt):
        tokenproof.prepare_bert(
            inputs, tmp_path / "b", vocab, workers=1, progress=interrupt, **options
        )
    assert not list((tmp_path / "b").glob("[!.]*"))
    assert (
        tokenproof.prepare_bert(inputs, tmp_path / "b", vocab, workers=1, **options).stats[
            "reused_pieces"
        ]
        == 1
    )
    assert snapshot(tmp_path / "a") == snapshot(tmp_path / "b")
    assert codes(tokenproof.prepare_bert(inputs, tmp_path / "b", vocab, **options)) == [
        "up-to-date"
    ]
    with pytest.raises(tokenproof.Error, match="`random_seed` was 12345, is 1"):
        tokenproof.prepare_bert(inputs, tmp_path / "b", vocab, random_seed=1, **options)


def test_a_piece_of_a_changed_input_is_not_reused(tmp_path, out, vocab):
    first, second = write(tmp_path / "1", "one\n\nsix\n"), write(tmp_path / "2", b"\xff")
    refusal([first, second], out, vocab, workers=1)
    write(first, "two\n\nsix\n"), write(second, "three\n\nten\n")
    assert (
        tokenproof.prepare_bert([first, second], out, vocab, workers=1).stats["reused_pieces"] == 0
    )
    assert tokenproof.verify(out, workers=1).ok


def test_text_as_people_save_it(tmp_path, out, vocab):
    text = SHORT.read_text()
    forms = [
        text.encode(),
        text.replace("\n", "\r\n").encode("utf-8-sig"),
        text.encode("utf-16"),
        gzip.compress(text.encode()),
    ]
    inputs = [write(tmp_path / "in" / str(number), data) for number, data in enumerate(forms)]
    windows = write(
        tmp_path / "vocab.txt",
        vocab.read_bytes().replace(b"\n", b"\r\n").decode().encode("utf-8-sig"),
    )
    tokenproof.prepare_bert(inputs, out, windows, workers=1)
    command("prepare", "bert", "-", "-o", tmp_path / "piped", "--vocab", vocab, input=forms[0])
    assert {path.read_bytes() for path in out.glob("*.tfrecord")} == {
        (tmp_path / "piped/stdin.tfrecord").read_bytes()
    }


def test_bad_utf8_is_placed_or_skipped_without_ending_its_document(tmp_path, out, vocab):
    bad = write(tmp_path / "bad", b"one fish\ncaf\xe9\ntwo fish\n\nred fish\n")
    assert refusal(bad, out, vocab).location == f"{bad}, line 2"
    clean = write(tmp_path / "clean", "one fish\ntwo fish\n\nred fish\n")
    tokenproof.prepare_bert([bad, clean], out, vocab, on_error="skip", workers=1)
    assert (out / "bad.tfrecord").read_bytes() == (out / "clean.tfrecord").read_bytes()
    assert [entry["line"] for entry in rejected(out)] == [2]
    assert tokenproof.verify(out, workers=1).ok


@pytest.mark.parametrize(
    ("name", "text", "code"),
    [
        ("in", "one\rtwo\r", "cr-line-ends"),
        ("in", '{"text": "a"}\n', "looks-like-records"),
        ("in.txt", '[\n {"sentence": "a"}\n]', "looks-like-records"),
        ("in.tsv", "id\ttext\n1\ta\n", "looks-like-records"),
        ("in.txt", "One.\nTwo.\n".encode("utf-16-le"), "unsupported-input"),
    ],
)
def test_text_that_is_not_sentences_is_refused(tmp_path, out, vocab, name, text, code):
    assert refusal(write(tmp_path / name, text), out, vocab).code == code


def test_bad_input(tmp_path, out, vocab, vocab_of):
    assert refusal(tmp_path / "*.none", out, vocab).code == "input-missing"
    assert refusal(write(tmp_path / "blank", " \n\n"), out, vocab).location == str(
        tmp_path / "blank"
    )
    namesake = write(tmp_path / SHORT.name, "Other text.\n")
    assert refusal([SHORT, namesake], out, vocab).code == "name-clash"
    assert "at least 5" in refusal(SHORT, out, vocab, max_seq_length=4).message
    no_mask = write(tmp_path / "vocab.txt", vocab.read_bytes().replace(b"[MASK]", b"[HIDE]"))
    assert "[MASK]" in refusal(SHORT, out, no_mask).message
    wide = refusal(SHORT, out, vocab_of("google-bert/bert-base-multilingual-cased"), format="hdf5")
    assert (wide.code, wide.where.file, "Sample 0" in wide.message) == (
        "id-too-wide",
        str(SHORT),
        True,
    )


@pytest.mark.parametrize("sample_size", [50, 5000])
def test_verify_finds_samples_that_the_reference_does_not_make(
    out, vocab, monkeypatch, sample_size
):
    monkeypatch.setattr(folder, "SAMPLE_SIZE", sample_size)
    tokenproof.prepare_bert(SHORT, out, vocab)
    report = tokenproof.verify(out)
    assert (report.ok, report.stats["samples_recomputed"]) == (
        True,
        min(sample_size, report.stats["records"]),
    )
    records = parsed(path := out / "kjv_b.txt.tfrecord")
    records[40]["input_ids"][9] ^= 1
    write(path, framed(map(serialized, records)))
    assert (
        tokenproof.verify(out).findings[1].location
        == f"{path}, record 40, field input_ids, position 9"
    )
    for record in records:
        record["next_sentence_labels"] = [0]
    write(path, framed(map(serialized, records)))
    rehash(out)
    assert codes(tokenproof.verify(out)) == ["samples-differ"]


def test_verify_with_changed_or_missing_inputs(tmp_path, out, vocab):
    tokenproof.prepare_bert(source := write(tmp_path / "in", SHORT.read_bytes()), out, vocab)
    write(source, "other")
    assert codes(tokenproof.verify(out)) == ["input-changed"]
    source.unlink()
    assert (tokenproof.verify(out).ok, codes(tokenproof.verify(out))) == (True, ["inputs-missing"])


def set_value(name, position, value):
    def plant(record):
        places = {"second": record["segment_ids"].index(1), "listed": record["masked_lm_positions"]}
        places["unlisted"] = min(set(range(1, 99)) - {*places["listed"], places["second"] - 1})
        record[name][places.get(position, position)] = (
            places["second"] - 1 if value == "sep" else value
        )

    return plant


@pytest.mark.parametrize(
    ("plant", "code"),
    [
        (set_value("input_mask", 2, 0), "bad-mask"),
        (set_value("input_ids", 511, 7), "bad-padding"),
        (set_value("masked_lm_ids", 75, 7), "bad-padding"),
        (set_value("segment_ids", 511, 1), "bad-segments"),
        (set_value("segment_ids", "second", 0), "bad-special-token"),
        (set_value("input_ids", 0, 7), "bad-special-token"),
        (set_value("masked_lm_weights", 0, 0.5), "bad-weights"),
        (set_value("masked_lm_positions", 0, 500), "bad-position"),
        (set_value("masked_lm_positions", 0, "sep"), "bad-position"),
        (set_value("input_ids", "unlisted", 103), "bad-masking"),
        (set_value("masked_lm_ids", 0, 103), "bad-masking"),
        (set_value("next_sentence_labels", 0, 2), "bad-label"),
        (set_value("masked_lm_ids", 0, 40_000), "id-out-of-range"),
        (lambda record: record["segment_ids"].pop(), "bad-shape"),
        (lambda record: record.pop("input_mask"), "bad-shape"),
    ],
)
def test_each_rule_of_foreign_samples(tmp_path, vocab, plant, code):
    records = parsed(RECORDED / "expected/hostile.tfrecord.gz")
    number = next(
        n for n, record in enumerate(records) if n > 20 and 40 < sum(record["input_mask"]) < 400
    )
    plant(records[number])
    path = write(tmp_path / "samples", framed(map(serialized, records)))
    for options in [{"tokenizer": vocab}, {}][: 1 if code == "id-out-of-range" else 2]:
        found = {
            finding.code: finding.where.record
            for finding in tokenproof.verify(path, **options).findings
        }
        assert found[code] == number


def test_healthy_foreign_samples_and_faults_of_a_whole_file(tmp_path):
    for name in ("expected/hostile.tfrecord.gz", "tinygrad/train/1.pkl.gz"):
        report = tokenproof.verify(RECORDED / name)
        assert (report.findings, "BERT's rules" in report.stats["checked"]) == ([], True)
    records = parsed(RECORDED / "expected/hostile.tfrecord.gz")
    zeroed = [{**record, "segment_ids": [0] * 512} for record in records]
    assert codes(tokenproof.verify(write(tmp_path / "a", pickle.dumps(zeroed)))) == ["bad-segments"]
    for record in records:
        ids, used = np.array(record["input_ids"]), int(sum(record["masked_lm_weights"]))
        ids[record["masked_lm_positions"][:used]] = record["masked_lm_ids"][:used]
        record["input_ids"] = ids
    assert codes(tokenproof.verify(write(tmp_path / "b", pickle.dumps(records)))) == ["bad-masking"]


@pytest.mark.parametrize(("per_document", "is_refused"), [(1, True), (6, False), (300, True)])
def test_text_that_gives_no_useful_pairs(per_document, is_refused, tmp_path, out):
    vocab = write(tmp_path / "vocab.txt", "[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\na\n")
    source = write(
        tmp_path / "in.txt", "\n".join(["a a a\n" * per_document] * (300 // per_document))
    )
    if is_refused:
        assert refusal(source, out, vocab, dupe_factor=1).code == "pairs-useless"
    else:
        assert codes(tokenproof.prepare_bert(source, out, vocab, dupe_factor=1)) == []
