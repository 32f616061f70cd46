"""--where, several text fields, and documents that the validation inputs have too."""

import json
import random

import pandas as pd
import pytest

import tokenproof
from tests.helpers import codes, jsonl, manifest, prose, refusal, rejected, stored_texts, write
from tests.prepare.chat.conversations import chat, lines, model_folder, shown

RECORDS = [
    {"title": f"T{n}", "body": text, "lang": lang, "score": score, "kept": n % 2 == 0}
    for n, (text, lang, score) in enumerate(
        zip(prose(3, 6), ["en", "de", "en", "en", "fr", "en"], [1, 5, 3, 10, 4, 2.5], strict=True)
    )
]


def saved(folder, form, records=RECORDS):
    path, table = folder / f"a.{form}", pd.DataFrame(records)
    if form == "parquet":
        table.to_parquet(path)
    elif form == "csv":
        table.to_csv(path, index=False)
    elif form == "json":
        write(path, json.dumps(records, indent=1))
    else:
        write(path, lines(records))
    return records if form == "list" else path


@pytest.mark.parametrize("form", ["jsonl", "json", "csv", "parquet", "list"])
@pytest.mark.parametrize(
    ("where", "kept"),
    [
        ("score>=3", [1, 2, 3, 4]),
        ("score < 3", [0, 5]),
        (["score>=3", "lang=en"], [2, 3]),
        ("lang!=en", [1, 4]),
        ("kept=true", [0, 2, 4]),
        ("score=3.0", [2]),
    ],
)
def test_where_keeps_the_same_records_in_every_format(where, kept, form, tmp_path, out):
    source = saved(tmp_path, form)
    report = tokenproof.prepare_tokens(source, out, text_field=["title", "body"], where=where)
    assert stored_texts(out) == [f"T{n}\n\n{RECORDS[n]['body']}" for n in kept]
    assert (codes(report), report.stats["left_out"]) == ([], len(RECORDS) - len(kept))
    documents = tokenproof.open_dataset(out)["train"]
    assert [document.source["record"] for document in documents] == kept
    if form != "list":
        assert codes(tokenproof.verify(out, full=True)) == []


def test_lines_are_kept_across_chunks_and_workers(tmp_path, out):
    draw = random.Random(1)
    records = [{"text": text, "meta": {"score": draw.random()}} for text in prose(1, 30_000)]
    source = write(tmp_path / "a.jsonl", lines(records))
    tokenproof.prepare_tokens(source, out, where="meta.score>0.7", workers=2)
    kept = [n for n, record in enumerate(records) if record["meta"]["score"] > 0.7]
    assert stored_texts(out) == [records[n]["text"] for n in kept]
    train = tokenproof.open_dataset(out)["train"]
    for number in (0, len(kept) // 2, len(kept) - 1):
        assert train[number].source["line"] == kept[number] + 1


def test_a_record_without_the_field_is_bad(tmp_path, out):
    source = write(tmp_path / "a.jsonl", lines([{"text": "a", "score": 4}, {"text": "b"}]))
    assert refusal(source, out, where="score>3").where.line == 2
    tokenproof.prepare_tokens(source, out, where="score>3", on_error="skip")
    assert (stored_texts(out), len(rejected(out))) == (["a"], 1)


@pytest.mark.parametrize("where", ["score", "score==3", ">3", "score=>3"])
def test_a_condition_that_is_none(where, out):
    assert refusal(RECORDS, out, text_field="body", where=where).code == "bad-argument"


def test_where_is_not_passed_over_for_plain_text(tmp_path, out):
    assert "where" in str(refusal(write(tmp_path / "a.txt", "a"), out, where="score>3"))


def test_where_answers_a_verdict(tmp_path, out):
    records = [chat("a", "good") | {"label": True}, chat("a", "bad") | {"label": False}]
    tokenproof.prepare_chat(records, out, model_folder(tmp_path / "model"), where="label=true")
    [text] = shown(out)
    assert "good" in text


def test_a_held_out_document_is_left_out_of_training(tmp_path, out):
    texts = prose(1, 8)
    train = write(tmp_path / "a.jsonl", jsonl([*texts, texts[2]]))
    held_out = write(tmp_path / "b.jsonl", jsonl(["other", texts[2], texts[5]]))
    tokenproof.prepare_tokens(train, out, val_input=held_out)
    assert stored_texts(out) == [texts[n] for n in (0, 1, 3, 4, 6, 7)]
    assert stored_texts(out, "val") == ["other", texts[2], texts[5]]
    assert manifest(out)["inputs"][0]["in_val"] == 3
    assert codes(tokenproof.verify(out, full=True)) == []


def test_a_held_out_conversation_is_left_out_in_any_shape(tmp_path, out):
    train = [chat("a", "b"), {"prompt": "c", "completion": "d", "id": 7}]
    model = model_folder(tmp_path / "model")
    tokenproof.prepare_chat(train, out, model, val_input=[chat("c", "d")])
    assert (len(shown(out)), len(shown(out, "val"))) == (1, 1)
    assert shown(out) != shown(out, "val")
