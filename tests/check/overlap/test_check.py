import gzip
import json
import random
import shutil
from types import SimpleNamespace

import pyarrow as pa
import pytest
import xxhash
from pyarrow import parquet

import tokenproof
from tests.check.overlap.test_rule import CHINESE
from tests.dataset.layouts import foreign
from tests.helpers import codes, jsonl, leaking, prose, stored_texts, write
from tests.prepare.chat.conversations import chat, lines, many, model_folder
from tokenproof.check.overlap import copies

QUESTION = "A ferry carries twelve sheep on each trip, and sixty are waiting. How many trips?"
OTHER = "Which of the planets has the longest day, if you count from one noon to the next?"
LICENCE = "You may copy and share this work under the terms of the licence that came with it."
LEAK = f"Homework: {QUESTION.upper().replace(', ', ' -- ')} Thanks."
TEXTS = [*prose(1, 20), LEAK, *prose(2, 5)]


def prepared(folder, texts=TEXTS, **options):
    tokenproof.prepare_tokens(write(folder.with_suffix(".jsonl"), jsonl(texts)), folder, **options)
    return folder


def check(*arguments, **options):
    return tokenproof.check_overlap(*arguments, **{"workers": 1, **options})


def refused(*arguments, **options):
    with pytest.raises(tokenproof.Error) as caught:
        check(*arguments, **options)
    return caught.value.finding


def listed(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


@pytest.fixture
def data(tmp_path):
    return prepared(tmp_path / "data")


def test_check_drop_and_check_again(data, tmp_path, out):
    quiz = write(tmp_path / "quiz.jsonl", jsonl([OTHER, QUESTION], "question"))
    clean = write(tmp_path / "clean.jsonl", jsonl([OTHER]))
    report = check(data, [quiz, clean], list=tmp_path / "drop.jsonl")
    [fault], [example] = report.findings, report.stats["examples"]
    assert (fault.code, fault.where.file, fault.where.line) == ("benchmark-found", str(quiz), 2)
    assert [each["share"] for each in report.stats["benchmarks"]] == [0.5, 0]
    assert (example["words"], example["document"]["line"]) == (15, 21)
    assert example["document"]["text"] == {
        "before": "Homework: ",
        "shared": LEAK[10:-9],
        "after": "? Thanks. ",
    }
    tokenproof.convert(data, out, exclude=tmp_path / "drop.jsonl")
    assert stored_texts(out) == [text for text in TEXTS if text != LEAK]
    assert codes(check(out, [quiz, clean], list=tmp_path / "drop.jsonl")) == []
    assert listed(tmp_path / "drop.jsonl") == []


NESTED = [{"id": 1, "turns": [{"say": OTHER}]}, {"id": 2, "turns": [{"say": QUESTION}]}]
FILES = {
    "a.jsonl": (lines(NESTED), 2),
    "a.jsonl.gz": (gzip.compress(lines(NESTED).encode()), 2),
    "a.json": (json.dumps(NESTED, indent=1), 10),
    "a.csv": (f'n,,question\r\n1,x,"{OTHER}"\r\n2,y,"{QUESTION}"\r\n'.encode("utf-16"), 3),
    "no-header.csv": (f'"{OTHER}",A,A\n"{QUESTION}",B,C\n', 2),
    "a.tsv": (f"q\ta\n{OTHER}\tx\nWhy?\t{QUESTION}\n", 3),
    "a.txt": (f"{OTHER}\n{QUESTION}\n", 2),
    "a.parquet": (None, None),
}


@pytest.mark.parametrize("name", FILES)
def test_every_text_of_any_format_is_looked_for(data, tmp_path, name):
    content, line = FILES[name]
    if content:
        write(tmp_path / name, content)
    else:
        parquet.write_table(pa.Table.from_pylist(NESTED), tmp_path / name)
    report = check(data, tmp_path / name, documents="line" if name == "a.txt" else "file")
    [own], [example] = report.stats["benchmarks"], report.stats["examples"]
    assert (codes(report), own["records"], own["found"]) == (["benchmark-found"], 2, 1)
    assert (example["benchmark"]["record"], example["benchmark"]["line"]) == (1, line)


def test_one_field_can_be_chosen(data):
    records = [{"passage": QUESTION, "inner": {"question": OTHER}}]
    assert not check(data, records).ok
    assert codes(check(data, records, text_field="inner.question")) == []
    assert refused(data, records, text_field="answer").code == "missing-field"


def test_words_do_not_run_across_documents_or_fields(tmp_path):
    first, second = QUESTION.split(", ")
    apart = prepared(tmp_path / "a", [first, second], eot="none")
    assert check(apart, [{"q": QUESTION}], words=13).ok
    assert check(apart, [{"q": QUESTION}]).ok
    rest = " ".join(OTHER.split()[:7])
    fields = [{"a": f"{rest} {first}", "b": f"{second} {rest}"}]
    assert check(prepared(tmp_path / "b"), fields, words=13).ok


def test_short_texts_must_match_whole_and_chinese_goes_by_characters(tmp_path):
    data = prepared(tmp_path / "data", [LEAK, f"他说：{CHINESE[:13]}，{CHINESE[13:26]}。"])
    nine = " ".join(QUESTION.split()[:9])
    for text, is_found in (
        (nine, True),
        (f"{nine} cows", False),
        (CHINESE, True),
        (CHINESE[1:], False),
    ):
        assert check(data, [{"q": text}], words=13).ok != is_found, text


def test_boilerplate_is_counted_apart_with_the_words_that_chance_puts_beside_it(tmp_path):
    texts = [f"{LICENCE} {word} page {n}" for n, word in enumerate(["Which", *"abcdefghijk"])]
    data = prepared(tmp_path / "data", [*texts, f"{LICENCE} {QUESTION}"])
    report = check(data, [{"q": f"{LICENCE} {OTHER}"}], words=13, list=tmp_path / "list.jsonl")
    assert (codes(report), report.ok, listed(tmp_path / "list.jsonl")) == (
        ["boilerplate"],
        True,
        [],
    )
    assert report.stats["documents_with_only_boilerplate"] == 13
    assert report.stats["benchmarks"][0]["boilerplate"] == 1
    assert check(data, [{"q": f"{LICENCE} {QUESTION}"}], words=13).stats["documents_found"] == 1
    assert check(data, [{"q": LICENCE}], boilerplate=13).stats["documents_found"] == 13


def test_a_benchmark_that_cannot_match_is_no_pass(data, tmp_path):
    short = write(tmp_path / "short.jsonl", jsonl(["What is two and two?"]))
    for against in (short, write(tmp_path / "empty.jsonl", ""), []):
        assert refused(data, against).code in ("benchmark-too-short", "bad-argument")
    [warning] = check(data, [short, write(tmp_path / "a.jsonl", jsonl([OTHER]))]).findings
    assert (warning.code, warning.severity) == ("records-too-short", "warning")
    finding = refused(data, write(tmp_path / "bad.jsonl", jsonl([OTHER]) + b"{oops\n"))
    assert (finding.code, finding.where.line) == ("bad-json", 2)


def test_a_benchmark_past_the_limit_is_refused(data, monkeypatch):
    monkeypatch.setattr("tokenproof.check.overlap.benchmark.MOST_CHARACTERS", 100)
    assert refused(data, [{"q": OTHER}] * 2).code == "input-too-large"


def test_against_another_split_or_a_dataset_of_another_tokenizer(tmp_path, bpe):
    held_out = write(tmp_path / "val.jsonl", jsonl([OTHER, QUESTION]))
    data = prepared(tmp_path / "data", val_input=held_out)
    other = prepared(tmp_path / "other", [OTHER, QUESTION], tokenizer=bpe, layout="llmc")
    for against in (data, data / "val.bin", other):
        [own] = check(data, against).stats["benchmarks"]
        assert (own["records"], own["found"]) == (2, 1)
    assert check(data, data, split="val").stats["examples"][0]["benchmark"]["record"] == 20
    assert refused(other, other).code == "bad-argument"


def test_other_tools_files_need_their_own_tokenizer(tmp_path, bpe):
    ours = prepared(tmp_path / "ours", tokenizer=bpe)
    bare = shutil.copy(ours / "train.bin", tmp_path)
    assert refused(bare, [{"q": QUESTION}]).code == "tokenizer-missing"
    assert (
        check(bare, [{"q": QUESTION}], tokenizer=bpe).stats["examples"][0]["document"]["document"]
        == 20
    )
    assert refused(bare, [{"q": QUESTION}], tokenizer="bytes", eot="A").code == "id-out-of-range"
    jumbled = foreign.bare(tmp_path, foreign.documents(1, size=269, end=269), split="x")
    assert refused(jumbled, [{"q": QUESTION}], tokenizer=bpe).code == "tokenizer-differs"


@pytest.mark.parametrize("layout", ["bin", "parquet"])
def test_chat_data(tmp_path, out, layout):
    chats = write(tmp_path / "chats.jsonl", lines([*many(9), chat(QUESTION, "Five."), *many(2)]))
    tokenproof.prepare_chat(chats, out, model_folder(tmp_path / "model"), layout=layout)
    assert check(out, [{"q": QUESTION}]).stats["examples"][0]["document"]["line"] == 10
    assert check(out).stats["documents_found"] == 2


def test_a_changed_input_costs_only_the_lines(data):
    write(data.with_suffix(".jsonl"), jsonl(["new"]))
    assert codes(check(data, [{"q": QUESTION}])) == ["input-changed", "benchmark-found"]


def test_copies_are_all_but_the_first_in_any_split(tmp_path, monkeypatch):
    monkeypatch.setattr("tokenproof.check.overlap.copies._TASK_TOKENS", 100)
    long = "x" * 500
    texts = ["a", f"{long}1", "", "a", f"{long}2", "ab", "", "a", f"{long}2"]
    held_out = write(tmp_path / "v.jsonl", jsonl(["b", "ab"]))
    with leaking():
        data = prepared(tmp_path / "data", texts, val_input=held_out)
    report = check(data, list=tmp_path / "list.jsonl")
    assert (codes(report), report.ok, report.stats["tokens_found"]) == (
        ["documents-repeated"],
        True,
        510,
    )
    assert [
        (e["split"], e["document"], e["reason"][13:]) for e in listed(tmp_path / "list.jsonl")
    ] == [
        ("train", 3, "document 0 of train"),
        ("train", 6, "document 2 of train"),
        ("train", 7, "document 0 of train"),
        ("train", 8, "document 4 of train"),
        ("val", 1, "document 5 of train"),
    ]
    tokenproof.convert(data, tmp_path / "clean", exclude=tmp_path / "list.jsonl")
    assert codes(check(tmp_path / "clean")) == []


@pytest.mark.parametrize("digest", [xxhash.xxh3_64_intdigest, lambda *_: 7])
def test_copies_are_those_that_a_dict_finds_even_if_hashes_collide(tmp_path, monkeypatch, digest):
    monkeypatch.setattr(copies, "xxhash", SimpleNamespace(xxh3_64_intdigest=digest))
    monkeypatch.setattr(copies, "_AT_ONCE", 7)
    draw = random.Random(1)
    texts = [
        draw.choice(["", "x" * 200]) + "".join(draw.choices("ab", k=draw.randrange(4)))
        for _ in range(90)
    ]
    check(prepared(tmp_path / "data", texts, eot="none"), list=tmp_path / "list.jsonl")
    found = [(e["document"], int(e["reason"].split()[5])) for e in listed(tmp_path / "list.jsonl")]
    assert found == [(n, texts.index(text)) for n, text in enumerate(texts) if text in texts[:n]]


@pytest.mark.parametrize("against", [None, [{"q": QUESTION}]])
def test_shards_and_workers_find_what_one_process_does(tmp_path, against, monkeypatch):
    monkeypatch.setattr("tokenproof.check.overlap.search.WINDOW_TOKENS", 200)
    monkeypatch.setattr("tokenproof.check.overlap.copies._TASK_TOKENS", 500)
    data = prepared(tmp_path / "data", TEXTS * 3)

    def found(**options):
        check(data, against, list=tmp_path / "list.jsonl", **options)
        return [entry["document"] for entry in listed(tmp_path / "list.jsonl")]

    shards = [found(shard=(number, 3)) for number in range(3)]
    assert all(shards) and sorted(n for each in shards for n in each) == found() == found(workers=2)
