"""`open_dataset`, other tools' tables, and a layout that the commands have never seen."""

import pickle
import shutil

import numpy as np
import pytest

import tokenproof
from tests import tiny_tokenizers
from tests.dataset.kinds import QUESTION, TEXTS, Stored, prepared, write_table
from tests.dataset.test_every_kind import COMMANDS, faults
from tests.dataset.toy_layout import Toy
from tests.helpers import STORIES, codes, jsonl, slow_except, stored_ids, write
from tests.prepare.chat.conversations import chat, lines, model_folder
from tokenproof.dataset.layouts.table import LAYOUTS


def test_a_split_is_a_sequence_of_documents(tmp_path, out):
    source = write(tmp_path / "a.jsonl", jsonl(TEXTS))
    tokenproof.prepare_tokens(source, out, val_input=write(tmp_path / "b.txt", "Held out."))
    data = tokenproof.open_dataset(out)
    train = data["train"]
    assert (list(data.splits), len(train), "val" in data) == (["train", "val"], len(TEXTS), True)
    assert [each.ids.tolist() for each in train] == stored_ids(out)
    assert [each.text for each in train[7:1:-2]] == TEXTS[7:1:-2]
    assert (train[-1].text, train[np.int64(2)].mask, len(train[5:][:3])) == (TEXTS[-1], None, 3)
    assert train[7].source == {"file": str(source), "record": 7, "line": 8, "id": "7"}
    assert pickle.loads(pickle.dumps(data))["val"][0].text == "Held out."
    with pytest.raises(IndexError, match="only 40 documents"):
        train[40]
    with pytest.raises(tokenproof.Error, match="no split 'test', only train and val"):
        data["test"]


@pytest.mark.parametrize("layout", ["bin", "llmc"])
@pytest.mark.parametrize(
    "name", slow_except(["openai-community/gpt2", "llama3"], "openai-community/gpt2")
)
def test_a_documents_text_is_what_was_prepared(name, layout, real, out):
    tokenproof.prepare_tokens(STORIES, out, real(name), documents="blank-line", layout=layout)
    texts = [each.text for each in tokenproof.open_dataset(out)["train"]]
    assert texts == STORIES.read_text().strip().split("\n\n")


def test_ids_are_read_without_their_tokenizer_and_text_says_what_it_needs(tmp_path, out):
    tokenizer = tiny_tokenizers.bpe(tmp_path / "tok")
    tokenproof.prepare_tokens([{"text": text} for text in TEXTS], out, tokenizer)
    bare = shutil.copy(out / "train.bin", tmp_path / "given.bin")
    document = tokenproof.open_dataset(bare, eot=stored_ids(out)[0][-1])["train"][3]
    assert (document.ids.tolist(), document.source) == (stored_ids(out)[3], {})
    with pytest.raises(tokenproof.Error, match="Pass `tokenizer` with"):
        _ = document.text
    assert tokenproof.open_dataset(bare, tokenizer=tokenizer)["train"][3].text == TEXTS[3]


def test_a_new_layout_is_one_file_and_one_entry(tmp_path, monkeypatch):
    monkeypatch.setitem(LAYOUTS, "toy", Toy())
    ours = prepared(tmp_path, False, TEXTS[:32], TEXTS[32:])
    for name in ("train", "val"):
        ends = (ours / f"{name}.bin.index").read_bytes()
        header = b"TOY1" + (len(ends) // 8).to_bytes(4, "little")
        write(
            tmp_path / "toys" / f"{name}.toy", header + ends + (ours / f"{name}.bin").read_bytes()
        )
    toys = Stored(tmp_path / "toys", {"tokenizer": tmp_path / "model"}, False, False, None)
    for command, call in COMMANDS.items():
        assert faults(call(toys, Stored(ours, {}, True, True, None))) == [], command
    assert tokenproof.inspect(toys.path).stats["layout"] == "toy"


ROW = {"input_ids": [5, 6, 7, 8], "labels": [-100, -100, 7, 8]}


def batch_of(path):
    return next(iter(tokenproof.load(path, seq_len=3, batch_size=2, shuffle=False)))


@pytest.mark.parametrize("suffix", ["parquet", "arrow", "jsonl"])
@pytest.mark.parametrize(
    "row",
    [
        ROW,
        {"input_ids": [5, 6, 7, 8], "response_mask": [0.0, 0.0, 1.0, 1.0], "text": "a"},
        {"input_ids": [5, 6, 7, 8], "completion_mask": [0, 1, 1, 1], "loss_mask": [1, 0, 1, 1]},
        {
            "input_ids": [0, 5, 6, 7, 8, 0],
            "attention_mask": [0, 1, 1, 1, 1, 0],
            "mask": [0, 0, 0, 1, 1, 0],
        },
    ],
)
def test_a_table_trains_what_its_mask_says(row, suffix, tmp_path):
    batch = batch_of(write_table(tmp_path / f"sft.{suffix}", [row, row]))
    assert (batch.x[1].tolist(), batch.y[1].tolist()) == ([5, 6, 7], [-100, 7, 8])


@pytest.mark.parametrize(
    ("row", "code"),
    [
        (ROW | {"labels": [-100, 7, 8, -100]}, "labels-shifted"),
        (ROW | {"labels": [-100, 6, 5, -100]}, "labels-differ"),
        (ROW | {"labels": [None, None, 7, 8]}, "labels-differ"),
        (ROW | {"labels": "[-100, -100, 7, 8]"}, "labels-differ"),
        (ROW | {"labels": [7, 8]}, "labels-differ"),
        (ROW | {"position_ids": [0, 1, 5, 6]}, "bad-shape"),
        ({"input_ids": [5, 6, 7, 8], "response_mask": [1, 1]}, "labels-differ"),
        ({"input_ids": [5, 6, 7, 8], "entrainer": [0, 0, 1, 1]}, "labels-differ"),
        ({"prompt_ids": [5], "chosen_ids": [6], "rejected_ids": [7]}, "not-a-dataset"),
        (ROW | {"input_ids": [5, -6, 7, 8]}, "id-out-of-range"),
        (ROW | {"attention_mask": [1]}, "bad-shape"),
        ({"input_ids": [5, 6, 7, 8], "prompt_mask": [1, 1, 0, 0]}, "labels-differ"),
        ({"input_ids": [5, 6, 7, 8], "loss_weights": [0, 0, 0.5, 0.5]}, "bad-shape"),
        ({"text": "not tokenized"}, "not-a-dataset"),
    ],
)
def test_a_table_that_a_mask_cannot_stand_for_is_not_trained(row, code, tmp_path, out):
    path = write_table(tmp_path / "sft.jsonl", [row, row])
    with pytest.raises(tokenproof.Error) as caught:
        batch_of(path)
    assert (caught.value.finding.code, caught.value.finding.where.file) == (code, str(path))
    with pytest.raises(tokenproof.Error):
        tokenproof.convert(path, out)


def test_a_row_without_labels_among_others_is_not_passed_over(tmp_path):
    path = write_table(tmp_path / "sft.jsonl", [ROW, ROW, ROW, {"input_ids": [5, 6]}])
    [fault] = (f for f in tokenproof.verify(path).findings if f.severity == "fault")
    assert (fault.code, fault.where.record) == ("bad-shape", 3)


def test_a_tables_temporary_copy_goes_with_it(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(scratch := tmp_path / "scratch"))
    scratch.mkdir()
    path = write_table(tmp_path / "sft.parquet", [ROW])
    train = tokenproof.open_dataset(path)["train"]
    assert len(list(scratch.iterdir())) == 1
    del train
    tokenproof.inspect(path)
    tokenproof.convert(path, tmp_path / "out")
    assert list(scratch.iterdir()) == []


def test_a_benchmark_may_be_a_table_of_ids(tmp_path):
    data = prepared(tmp_path, False, [*TEXTS, QUESTION], [QUESTION])
    rows = [{"input_ids": each.ids.tolist()} for each in tokenproof.open_dataset(data)["val"]]
    table = write_table(tmp_path / "quiz.parquet", rows)
    report = tokenproof.check_overlap(data, table, tokenizer=tmp_path / "model", workers=1)
    assert codes(report) == ["benchmark-found"]


@pytest.mark.parametrize(
    ("options", "is_refused"), [({"style": "brief"}, True), ({"date": "2020-01-01"}, False)]
)
def test_chats_with_other_template_options_are_not_joined(options, is_refused, tmp_path, out):
    model = model_folder(tmp_path / "model")
    for name, own in (("a", None), ("b", options)):
        source = write(tmp_path / f"{name}.jsonl", lines([chat(name, "Yes.")]))
        tokenproof.prepare_chat(source, tmp_path / name, model, template_option=own)
    if is_refused:
        with pytest.raises(tokenproof.Error, match="differ in their template options"):
            tokenproof.convert([tmp_path / "a", tmp_path / "b"], out)
    else:
        assert tokenproof.convert([tmp_path / "a", tmp_path / "b"], out).ok


def test_a_file_that_is_replaced_between_opening_and_reading(out):
    tokenproof.prepare_tokens([{"text": "old"}], out, workers=1)
    opened = tokenproof.open_dataset(out)["train"]
    write(out / "other", b"new\xff").replace(out / "train.bin")
    with pytest.raises(tokenproof.Error) as caught:
        _ = opened[0].text
    finding = caught.value.finding
    assert (finding.code, finding.where.file) == ("file-replaced", str(out / "train.bin"))
    assert tokenproof.open_dataset(out)["train"][0].text == "new"
