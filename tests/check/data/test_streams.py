"""Token files without an index, packed tables, and folders whose source was prepared again."""

import json

import numpy as np
import pytest

import tokenproof
from tests import tiny_tokenizers
from tests.dataset.layouts.foreign import megatron
from tests.helpers import codes, library_ids, manifest, prose, write
from tests.prepare.chat.conversations import lines, many, model_folder


@pytest.fixture(scope="module")
def documents(bpe):
    [[end]] = library_ids(bpe, [tiny_tokenizers.END], parse_special=True)
    return [[*ids, end] for ids in library_ids(bpe, prose(0, 200))]


def findings(path, documents, tokenizer):
    np.concatenate(documents).astype("<u2").tofile(path / "train.bin")
    report = tokenproof.verify(path / "train.bin", tokenizer=tokenizer, dtype="uint16")
    return [(each.code, each.severity) for each in report.findings]


@pytest.mark.parametrize(("every", "severity"), [(1, "fault"), (50, "warning")])
def test_doubled_delimiters(every, severity, documents, bpe, tmp_path):
    assert findings(tmp_path, documents, bpe) == []
    doubled = [ids + ids[-1:] * (n % every == 0) for n, ids in enumerate(documents)]
    assert findings(tmp_path, doubled, bpe) == [("delimiter-doubled", severity)]


def test_spelt_out_delimiters_and_one_that_a_text_mentions(documents, bpe, tmp_path):
    [spelt] = library_ids(bpe, [tiny_tokenizers.END])
    assert findings(tmp_path, [spelt, *documents], bpe) == []
    most = [ids if n % 30 == 19 else ids[:-1] + spelt for n, ids in enumerate(documents)]
    assert findings(tmp_path, most, bpe) == [("special-tokens-as-text", "fault")]


def test_samples_of_equal_length_are_no_documents(documents, bpe, tmp_path):
    stream = np.concatenate(documents)
    samples = [stream[n : n + 257].tolist() for n in range(0, len(stream) - 257, 256)][::-1]
    assert codes(tokenproof.verify(megatron(tmp_path, samples), tokenizer=bpe)) == []
    rows = [{"input_ids": ids, "labels": ids} for ids in samples]
    assert codes(tokenproof.verify(rows, tokenizer=bpe)) == []


def test_a_delimiter_that_is_masked_as_padding(documents, bpe):
    def verdict(trained_delimiters):
        rows = []
        for ids in documents:
            padded = ids + ids[-1:] * (400 - len(ids))
            kept = len(ids) - 1 + trained_delimiters
            rows.append({"input_ids": padded, "labels": padded[:kept] + [-100] * (400 - kept)})
        return codes(tokenproof.verify(rows, tokenizer=bpe))

    assert (verdict(1), verdict(0)) == ([], ["stop-not-trained"])
    assert "padding-trained" in verdict(100)


@pytest.mark.parametrize("name", ["books.txt", "notes.md", "data.pbin", "train"])
def test_a_file_is_bare_ids_only_by_its_suffix_or_a_flag(name, tmp_path):
    path = write(tmp_path / name, b"The ferry leaves at nine.\xff" * 99)
    assert codes(tokenproof.verify(path)) == ["not-a-dataset"]
    assert tokenproof.inspect(path, dtype="uint8").stats["documents"] == 99


def test_a_mask_is_never_passed_over_for_want_of_an_index(documents, bpe, tmp_path):
    write(tmp_path / "train.bin.mask", bytes(sum(map(len, documents))))
    assert findings(tmp_path, documents, bpe) == [("file-missing", "fault")]


@pytest.mark.parametrize(
    "column",
    [
        {"position_ids": [0, 1, 2, 0, 1, 0, 0]},
        {"attention_mask": [1, 1, 1, 2, 2, 0, 0]},
        {"seq_idx": [0, 0, 0, 1, 1, 2, 2]},
    ],
)
def test_load_keeps_the_boundaries_of_a_packed_table(column, tmp_path):
    row = {"input_ids": [5, 6, 7, 8, 9, 1, 1], "labels": [-100, 6, 7, -100, 9, -100, -100]}
    path = write(tmp_path / "packed.jsonl", lines([row | column]))
    batch = next(tokenproof.load(path, seq_len=4, batch_size=1))
    assert (batch.position_ids.tolist(), batch.y.tolist()) == ([[0, 1, 2, 0]], [[6, 7, -100, 9]])


def test_a_source_is_known_by_its_data_and_not_by_its_manifest(tmp_path, out):
    chats, model = write(tmp_path / "a.jsonl", lines(many(40))), model_folder(tmp_path / "model")
    source = tmp_path / "source"
    tokenproof.prepare_chat(chats, source, model, val=0.3)
    write(
        source / "manifest.json", json.dumps(manifest(source) | {"written_by": "tokenproof 0.3.0"})
    )
    tokenproof.convert(source, out)
    tokenproof.prepare_chat(chats, source, model, val=0.3)
    assert manifest(source)["written_by"] != "tokenproof 0.3.0"
    assert codes(tokenproof.verify(out)) == []
    assert tokenproof.convert(source, out).stats["up_to_date"]
    tokenproof.prepare_chat(chats, source, model, val=0.3, turns="last", overwrite=True)
    assert set(codes(tokenproof.verify(out))) == {"input-changed"}


@pytest.mark.parametrize(
    ("row", "code"),
    [
        ({"input_ids": [5.0, 6.0]}, "bad-shape"),
        ({"input_ids": "[5, 6]"}, "bad-shape"),
        ({"text": "Not tokenized."}, "not-checked"),
    ],
)
def test_a_table_whose_ids_cannot_be_read_does_not_pass(row, code, bpe, tmp_path):
    report = tokenproof.verify(write(tmp_path / "a.jsonl", lines([row])), tokenizer=bpe)
    assert (codes(report), report.ok) == ([code], False)
