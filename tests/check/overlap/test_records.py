"""The default rule: what it calls a leak, and its index against its plain form."""

import json
import random

import pytest

import tokenproof
from tests.check.overlap.test_check import OTHER, QUESTION, check, listed, prepared
from tests.helpers import codes, jsonl, prose, write
from tokenproof.check.overlap import decoding, record_kernels, record_rule

SUM = "Mia buys 14 pencils at 35 cents each and 3 rulers at 120 cents each. How much does she pay?"
METAL = {"question": "Which metal melts first?", "choices": ["tin", "iron", "gold", "zinc"]}
RIVER = {"Question": "中国最长的河流是", "A": "黄河", "B": "长江", "C": "珠江", "D": "淮河"}
YEAR = {"question": "What did the guild build in 1612?", "answer": "A stone bridge"}
COUNTING = {"prompt": "Return the list " + ", ".join(map(str, range(1, 30)))}
ZEROS = {"prompt": "Sum this grid: " + "0 0 0 1 0 " * 20}
MULTIPLE = {"question": "The least common multiple of 4 and 10?"}

CASES = {
    "a word changed": ({"q": QUESTION}, QUESTION.replace("sixty", "forty"), True),
    "numbers changed": ({"q": SUM}, SUM.replace("14", "9").replace("120", "1,250"), True),
    "its first half": ({"q": SUM}, SUM[:40], False),
    "its halves far apart": ({"q": SUM}, f"{SUM[:51]} {OTHER * 2} {SUM[51:]}", False),
    "choices with labels": (METAL, "Which metal melts first? (i) Zinc (ii) Tin (iii) Gold", True),
    "no choices": (METAL, "Which metal melts first? That depends on the furnace.", False),
    "choices far off": (METAL, f"Which metal melts first? {OTHER} tin iron gold zinc", False),
    "Chinese": (RIVER, "3、中国最长的河流是（ ）\nA．黄河 B．长江 C．珠江 D．淮河", True),
    "Chinese prose": (RIVER, "中国最长的河流是我们今天要讲的内容。", False),
    "a year changed": (YEAR, "What did the guild build in 1780? A stone bridge.", True),
    "another year's answer": (YEAR, "What did the guild build in 1780? A hall.", False),
    "a calendar": (COUNTING, "March " + " ".join(map(str, range(1, 32))), False),
    "a table": (ZEROS, "0 0 0 1 0 " * 40, False),
    "a dictionary": (MULTIPLE, "Thus 12 is the least common multiple of 3 and 4.", False),
}


@pytest.mark.parametrize("name", CASES)
def test_what_is_a_leak(name, tmp_path):
    record, page, is_leak = CASES[name]
    data = prepared(tmp_path / "data", [f"Notes. {page} The end."])
    assert (
        check(data, [record, {"q": "Why do swallows fly low over the fields before rain?"}]).ok
        != is_leak
    )


@pytest.mark.parametrize(
    "row",
    [
        "Which metal melts first?,tin,iron,gold,zinc,A",
        "Which metal melts first? ,tin ,iron ,gold ,zinc ,A ",
        "A,pure tin,iron,gold,zinc,Which metal melts first?",
    ],
)
def test_the_first_row_of_a_table_without_a_header_is_a_record(row, tmp_path):
    data = prepared(tmp_path / "data", ["Which metal melts first? Pure tin, iron, gold or zinc"])
    quiz = write(tmp_path / "quiz.csv", f'{row}\n"{OTHER}",Mars,Venus,Earth,Saturn,B\n')
    [own] = check(data, quiz).stats["benchmarks"]
    assert (own["records"], own["found"]) == (2, 1)


def test_a_leak_is_one_in_any_number_of_documents_and_shards(tmp_path):
    data = prepared(tmp_path / "data", [f"Page {n}. {QUESTION}" for n in range(40)])
    shards = [check(data, [{"q": QUESTION}], shard=(n, 5)) for n in range(5)]
    assert sum(each.stats["documents_found"] for each in shards) == 40
    assert codes(check(data, [{"q": QUESTION}])) == ["benchmark-found"]


def test_what_many_records_share_is_no_evidence(tmp_path):
    order = "Read the passage with care and then answer the question that follows in one word."
    records = [{"q": f"{order} {each[:60]}", "canary": OTHER} for each in prose(3, 12)]
    data = prepared(tmp_path / "data", [order, OTHER, records[4]["q"]])
    check(data, records, list=tmp_path / "list.jsonl")
    assert [each["document"] for each in listed(tmp_path / "list.jsonl")] == [2]


def test_hits_are_sorted_by_their_share(tmp_path):
    data = prepared(tmp_path / "data", [SUM[:-15], SUM, SUM.replace("14", "15")])
    check(data, [{"q": SUM}], list=tmp_path / "list.jsonl")
    found = [(each["document"], each["share"]) for each in listed(tmp_path / "list.jsonl")]
    assert found == [(1, 1.0), (2, 0.95), (0, 0.8)]


def test_the_records_that_cannot_be_found_are_counted(tmp_path):
    quiz = write(tmp_path / "quiz.jsonl", jsonl(["Why?", "( [ { } ]", QUESTION]))
    with quiz.open("a") as file:
        print(json.dumps(METAL), file=file)
    [own] = check(prepared(tmp_path / "data"), quiz).stats["benchmarks"]
    assert (own["records"], own["searched"], own["found"]) == (4, 2, 1)


@pytest.mark.parametrize("seed", range(16))
def test_the_documents_found_are_those_of_the_plain_rule(seed, tmp_path, monkeypatch):
    monkeypatch.setattr(decoding, "WINDOW_TOKENS", 3000)
    monkeypatch.setattr(decoding, "SHARED_TOKENS", 1500)
    monkeypatch.setattr("tokenproof.check.overlap.search.WINDOW_TOKENS", 3000)
    draw = random.Random(seed)
    words = [a + b for a in "klmnp" for b in "aeiou"] + [*"0123", "47", "a", "b", *"東京山川"]

    def text(most):
        return " ".join(draw.choices(words, k=draw.randint(1, most)))

    def spoiled(original):
        kept = original.split()
        for _ in range(draw.choice([0, 0, 1, 2, 5])):
            place = draw.randrange(len(kept))
            kept[place] = draw.choice(["8", "9 9", "zz", text(25)])
        return " ".join(kept)

    opening = text(12)
    records = [
        [
            (
                draw.choice(["question", "x"]),
                draw.choice(["", f"{opening} "]) + text(draw.choice([6, 14, 40])),
            ),
            *((key, text(3)) for key in "ABCD"[: draw.randrange(5)]),
        ]
        for _ in range(25)
    ]
    for record in records[:6]:
        record.append((draw.choice(["passage", "answer"]), text(60)))
    template = text(9)
    records += [[("question", f"{template} {n} ka"), ("A", text(2))] for n in range(seed % 2 * 12)]
    documents = [
        " ".join([text(9), *(spoiled(own) for _, own in record[: draw.randint(1, 5)]), text(9)])
        for record in draw.choices(records, k=50)
    ]
    tokenproof.prepare_tokens([{"text": each} for each in documents], tmp_path / "d", "bytes")
    report = check(tmp_path / "d", list(map(dict, records)), list=tmp_path / "list.jsonl")
    held = [record_rule.records_held(each, records) for each in documents]
    expected = {number for number, own in enumerate(held) if own}
    assert 0 < len(expected) < len(documents)
    assert {each["document"] for each in listed(tmp_path / "list.jsonl")} == expected
    assert report.stats["benchmarks"][0]["found"] == len(set().union(*held))


STEM = "Which of the following would be the best title for the text?"
PASSAGE = (
    "Eels hatch in the open ocean and drift for two years before they reach a river. There they "
    "grow for a decade, turn silver, stop eating, and swim back to spawn where they began."
)


@pytest.mark.parametrize(
    "record",
    [
        {"article": PASSAGE, "question": STEM, "options": ["The life of an eel", "On dams"]},
        {"query": STEM, "A": "The life of an eel", "B": "On dams", "Lesetext": PASSAGE},
    ],
)
def test_a_stock_question_needs_its_passage_or_its_choices(record, tmp_path):
    pages = [f"Guilds set the price of bread.\n{STEM}\nA. Bakers", PASSAGE, f"{STEM}\nA. On dams"]
    report = check(prepared(tmp_path, pages), [record], list=tmp_path / "list.jsonl")
    assert sorted(each["document"] for each in listed(tmp_path / "list.jsonl")) == [1, 2]
    assert not report.ok


def test_a_short_question_with_a_long_solution_is_a_leak_by_itself(tmp_path):
    assert not check(prepared(tmp_path, [STEM]), [{"problem": STEM, "solution": PASSAGE}]).ok


def test_boilerplate_does_not_make_a_record_count_as_searched(tmp_path):
    questions = [SUM, "Solve: 96 = 8 k", "Expand: 3(k-2)"]
    licence = "Free to share, with credit to the club"
    records = [{"question": each, "terms": licence} for each in questions]
    [counts] = check(prepared(tmp_path, questions), records).stats["benchmarks"]
    assert (counts["searched"], counts["found"]) == (1, 1)


@pytest.mark.parametrize("slot", ["{}", "name{}x"])
def test_records_from_one_template_each_meet_only_their_own_documents(slot, tmp_path, monkeypatch):
    middle = "walks along the old harbour wall every single morning and then counts all of the"
    questions = [f"If {slot.format(n % 20)} {middle} {slot.format(n // 20)}?" for n in range(400)]
    compared, follow = [], record_kernels.follow_questions

    def counting(known, words, candidates, *others):
        compared.append(len(candidates))
        follow(known, words, candidates, *others)

    monkeypatch.setattr(record_kernels, "follow_questions", counting)
    report = check(prepared(tmp_path, questions), [{"question": each} for each in questions])
    assert report.stats["benchmarks"][0]["found"] == 400
    assert max(compared) == 400


@pytest.mark.parametrize("title", ["# Exported: 2026-07-21", "Quiz,,", "Quiz of the year\n"])
def test_a_table_may_have_a_title(title, tmp_path):
    quiz = write(tmp_path / "quiz.csv", f'{title}\nid,question,answer\n1,"{SUM}",850\n')
    report = check(prepared(tmp_path, [SUM]), quiz)
    assert (report.stats["benchmarks"][0]["records"], report.ok) == (1, False)


def test_a_copy_across_splits_is_a_fault_and_one_inside_a_split_is_not(tmp_path):
    def verdict(name, held_out):
        rows = [{"text": each} for each in (SUM, SUM, "Yes.")]
        tokenproof.prepare_tokens(rows, tmp_path / "train", overwrite=True)
        tokenproof.prepare_tokens([{"text": held_out}], tmp_path / "val", overwrite=True)
        for split in ("train", "val"):
            write(tmp_path / name / f"{split}.bin", (tmp_path / split / "train.bin").read_bytes())
        report = tokenproof.check_overlap(tmp_path / name, dtype="uint8")
        return report.ok, codes(report)

    assert verdict("short", "Yes.") == (True, ["documents-repeated"])
    assert verdict("long", SUM) == (False, ["val-in-train", "documents-repeated"])
