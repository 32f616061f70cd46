"""What stands around each document and how wide its ids are, and tokenizers passed as objects."""

import json

import numpy as np
import pytest
import tokenizers

import tokenproof
from tests import tiny_tokenizers
from tests.check.tokenizer import folders
from tests.check.tokenizer.folders import BOS, CLOSE, END, OPEN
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
        ({}, {"layout": "llmc", "eot": "none", "dtype": "uint32"}, ["reader-unsuited"]),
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


@pytest.mark.parametrize("how", ["whole", "parts", "converted"])
def test_datatrove_does_not_train_on_val(how, source, tmp_path, out):
    from datatrove.utils.dataset import DatatroveFolderDataset

    if how == "converted":
        report = tokenproof.prepare_tokens(source, tmp_path / "first", val=0.5)
        tokenproof.convert(tmp_path / "first", out, layout="datatrove")
    else:
        part_size = "1MB" if how == "parts" else None
        report = tokenproof.prepare_tokens(
            source, out, layout="datatrove", val=0.5, part_size=part_size
        )
    assert codes(tokenproof.verify(out, full=True)) == []
    assert tokenproof.verify(out / "*", eot=255).stats["files_by_split"].keys() == {"train", "val"}
    read = DatatroveFolderDataset(str(out), seq_len=7)
    assert len(read) == report.stats["splits"]["train"]["tokens"] // 8


@pytest.mark.parametrize(
    ("marked", "is_refused"),
    [
        ([f"The token {OPEN} opens a turn, and {CLOSE} ends it."], False),
        ([f"{OPEN}user\nHello{CLOSE}"] * 37, True),
        ([f"{'word ' * 500}{END}{' word' * 500}"] * 2, True),
        ([f"{OPEN}user\nHello{CLOSE}\n" * 20], True),
    ],
    ids=["quoted", "chats", "deep inside", "one long document"],
)
def test_rendered_chats_are_refused_and_a_quoted_token_is_not(
    marked, is_refused, tmp_path, out, model
):
    source = write(tmp_path / "a.jsonl", jsonl(marked + TEXTS[1:]))
    if not is_refused:
        assert codes(tokenproof.prepare_tokens(source, out, model.save())) == []
        return
    assert refusal(source, out, tokenizer=model.save()).code == "special-tokens-as-text"
    report = tokenproof.prepare_tokens(source, out, model.path, special_tokens="text")
    assert (codes(report), report.stats["reused_pieces"]) == ([], report.stats["pieces"])


@pytest.mark.parametrize(
    ("special", "template", "delimiter"),
    [
        (("<|eot_id|>", "<|end_of_text|>"), None, 1),
        (("<end_of_turn>", "<eos>"), None, 1),
        (("<|done|>", "</s>"), "{{ messages[0].content + eos_token }}", 1),
        (("<|done|>", "</s>"), None, 0),
        (("</s>", END), "{{ messages[0].content + eos_token }}", 0),
        ((CLOSE, OPEN), None, 0),
    ],
)
def test_documents_end_with_the_end_of_text(special, template, delimiter, source, tmp_path, out):
    """The first special token is the declared end token."""
    path = tiny_tokenizers.bpe(tmp_path / "tok", special=special)
    settings = {"eos_token": special[0], "chat_template": template}
    write(path.with_name("tokenizer_config.json"), json.dumps(settings))
    assert tokenproof.prepare_tokens(source, out, path).stats["after_text"] == [special[delimiter]]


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
