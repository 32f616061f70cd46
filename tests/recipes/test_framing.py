"""What stands around each document and how wide its ids are, and tokenizers passed as objects."""

import numpy as np
import pytest
import tokenizers

import tokenproof
from tests.helpers import (
    codes,
    command,
    jsonl,
    library_ids,
    manifest,
    prose,
    refusal,
    stored_ids,
    write,
)
from tests.tokenizer import folders
from tests.tokenizer.folders import BOS, CLOSE, END, OPEN

TEXTS = prose(3, 20)


@pytest.fixture
def source(tmp_path):
    return write(tmp_path / "in.jsonl", jsonl(TEXTS))


@pytest.fixture
def model(tmp_path):
    folder = folders.chat(tmp_path / "model")
    folder.lead_with(BOS)
    folder.settings["eos_token"] = END
    return folder


def test_no_bos_leaves_out_just_that(source, out, model):
    tokenproof.prepare_tokens(source, out, model.save(), no_bos=True)
    expected = library_ids(model.path / "tokenizer.json", TEXTS)
    assert {ids[0] for ids in expected} == {model.vocab[BOS]}
    assert stored_ids(out) == [[*ids[1:], model.vocab[END]] for ids in expected]
    assert codes(tokenproof.verify(out, full=True)) == []
    with pytest.raises(tokenproof.Error, match="`no_bos` was True, is not set"):
        tokenproof.prepare_tokens(source, out, model.path)


def test_bytes_as_nanogpt_reads_them(source, out):
    tokenproof.prepare_tokens(source, out, dtype=np.uint16)
    assert bytes(np.memmap(out / "train.bin", np.uint16).tolist()) == b"".join(
        text.encode() + b"\xff" for text in TEXTS
    )
    assert codes(tokenproof.verify(out, full=True)) == []
    assert next(tokenproof.load(out, 3, 1, shuffle=False)).x.tolist() == [list(b"Doc")]


def test_settings_that_change_nothing_stay_out_of_the_manifest(source, out):
    tokenproof.prepare_tokens(source, out)
    assert not {"dtype", "no_bos"} & manifest(out)["settings"].keys()
    assert tokenproof.prepare_tokens(source, out, dtype="uint8", no_bos=True).stats["up_to_date"]


@pytest.mark.parametrize(
    ("options", "code"),
    [
        ({"dtype": "uint8"}, "id-too-wide"),
        ({"dtype": "uint32", "layout": "megatron"}, "layout-unsuited"),
        ({"dtype": "int64"}, "layout-unsuited"),
        ({"dtype": "float32"}, "bad-argument"),
    ],
)
def test_widths_that_cannot_be(options, code, source, out, bpe):
    assert refusal(source, out, tokenizer=bpe, **options).code == code


@pytest.mark.parametrize(
    ("settings", "options", "expected"),
    [
        ({}, {}, []),
        ({"add_bos_token": True}, {}, []),
        ({"add_bos_token": False}, {}, ["bos-differs"]),
        ({}, {"layout": "llmc"}, ["bos-differs"]),
        ({}, {"layout": "llmc", "eot": "none"}, []),
        ({}, {"layout": "datatrove"}, ["bos-differs"]),
        ({}, {"layout": "megatron", "no_bos": True}, []),
        ({"eos_token": CLOSE}, {}, ["delimiter-ends-turn"]),
        ({"eos_token": CLOSE}, {"eot": CLOSE}, []),
    ],
)
def test_defaults_that_differ_from_what_is_expected(
    settings, options, expected, source, out, model
):
    model.settings |= settings
    assert codes(tokenproof.prepare_tokens(source, out, model.save(), **options)) == expected


def test_a_bos_that_only_the_config_asks_for(source, out, model):
    model.file["post_processor"], model.settings["add_bos_token"] = None, True
    assert codes(tokenproof.prepare_tokens(source, out, model.save())) == ["bos-differs"]


def test_the_pattern_that_keeps_datatrove_from_training_on_val(source, out):
    from datatrove.utils.dataset import DatatroveFolderDataset

    report = tokenproof.prepare_tokens(source, out, layout="datatrove", val=0.5)
    pattern = report.findings[0].hint.split('"')[1]
    read = DatatroveFolderDataset(str(out), seq_len=7, filename_pattern=pattern)
    assert len(read) == report.stats["splits"]["train"]["tokens"] // 8


@pytest.mark.parametrize(("chats", "is_warned"), [(1, False), (37, True)])
def test_rendered_chats_are_noticed_and_a_quoted_token_is_not(chats, is_warned, out, model):
    texts = [f"{OPEN}user\nHello{CLOSE}"] * chats + TEXTS
    report = tokenproof.prepare_tokens([{"text": text} for text in texts], out, model.save())
    assert ["37 documents" in finding.message for finding in report.findings] == [True] * is_warned


def test_the_summary_shows_the_delimiter(source, out, model):
    printed = command("prepare", "tokens", source, "-o", out, "--tokenizer", model.save()).stdout
    assert f"{BOS} TEXT {END}; the delimiter is id {model.vocab[END]}" in printed


def test_a_loaded_tokenizer_with_a_word_added_since(out, model):
    transformers = pytest.importorskip("transformers", exc_type=ImportError)
    loaded = transformers.AutoTokenizer.from_pretrained(model.save())
    loaded.add_tokens(["harbour"])
    source = write(out.with_name("in.jsonl"), jsonl(TEXTS))
    assert codes(tokenproof.prepare_tokens(source, out, loaded)) == []
    assert stored_ids(out) == [[*ids, loaded.eos_token_id] for ids in loaded(TEXTS)["input_ids"]]
    report = tokenproof.verify(out, full=True)
    assert (codes(report), report.stats["documents_recomputed"]) == ([], len(TEXTS))
    loaded(TEXTS, truncation=True, max_length=3)  # This changes the object's backend.
    assert tokenproof.prepare_tokens(source, out, loaded).stats["up_to_date"]


def test_a_loaded_tokenizer_of_tokenizers_and_things_that_are_none(source, out, bpe):
    assert refusal(source, out, tokenizer=object()).code == "bad-argument"
    tokenproof.prepare_tokens(source, out, tokenizers.Tokenizer.from_file(str(bpe)))
    assert stored_ids(out) == [[*ids, 269] for ids in library_ids(bpe, TEXTS)]
    assert tokenproof.inspect(out).stats["document"]["text"].startswith("Doc 0")
