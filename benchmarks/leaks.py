"""`check overlap` on public benchmarks that are planted in the corpus, beside datatrove.

Usage: leaks.py CORPUS BENCHMARK... Each benchmark is a file or a folder, as it is published.
datatrove needs spaCy, and jieba for Chinese. The hits in the corpus alone are printed, to be read.
"""

import csv
import gzip
import json
import random
import re
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from datatrove.data import Document
from datatrove.pipeline.decont.n_grams import NGramsDecontConfig, NGramsDecontFilter
from datatrove.utils.hashing import HashConfig
from datatrove.utils.text import ngrams, simplify_text
from measure import print_table
from setting import GPT2, Setting

import tokenproof

MOST_PLANTED, PAGE_CHARACTERS = 1_000, 2_000
QUESTION_KEYS = ("question", "Question", "prompt", "input")
LABELS = ["{}. ", "({}) ", "Option {}: ", "{}、"]


def records_of(path: Path) -> Iterator[dict[str, object]]:
    if path.suffix == ".csv":
        with path.open(encoding="utf-8-sig", newline="") as table:
            lines = table.readlines()
        # MMLU's files have no header.
        names = None if "Question" in lines[0].split(",") else ["question", *"ABCD", "answer"]
        yield from csv.DictReader(lines, names)
    elif path.suffix == ".json":
        yield from json.loads(path.read_text("utf-8"))["examples"]
    elif ".jsonl" in path.suffixes:
        with (gzip.open if path.suffix == ".gz" else open)(path, "rb") as file:
            yield from map(json.loads, file)


def question_of(record: dict[str, object]) -> str:
    return str(next(record[key] for key in QUESTION_KEYS if key in record))


def choices_of(record: dict[str, object]) -> list[str]:
    return [str(record[letter]) for letter in "ABCD" if letter in record]


def answer_of(record: dict[str, object]) -> str:
    """Only a short answer, and only where there are no choices."""
    answer = str(record.get("answer") or record.get("target") or record.get("Best Answer") or "")
    return "" if choices_of(record) or len(answer) >= 200 else answer


def page_with(record: dict[str, object], question: str, text: str, draw: random.Random) -> str:
    """A text with the question in its middle, and the choices under some labels or the answer."""
    label = draw.choice(LABELS)
    lines = [f"Question {draw.randrange(99)}: {question}"]
    for letter, choice in zip("ABCD", choices_of(record), strict=False):
        lines.append(label.format(letter) + choice)
    if answer := answer_of(record):
        lines.append(f"Answer: {answer}")
    middle = text.rfind(" ", 0, PAGE_CHARACTERS // 2) + 1
    return "\n".join([text[:middle], *lines, text[middle:PAGE_CHARACTERS]])


def with_other_numbers(text: str, draw: random.Random) -> str:
    return re.sub("[0-9]+", lambda found: str(int(found[0][:9]) + draw.randint(1, 30)), text)


def datatrove_filter(records: list[dict[str, object]], scratch: Path) -> NGramsDecontFilter:
    """Its indexer needs lighteval, so the filter's own pieces index each whole record here."""
    is_chinese = re.search("[一-鿿]", question_of(records[0]))
    # Its default hash fails with xxhash 4.
    config = NGramsDecontConfig(hash_config=HashConfig(hash_fc="sha1"))
    found = NGramsDecontFilter(str(scratch), config, language="zh" if is_chinese else "en")
    hashes = set()
    for record in records:
        text = "\n".join([question_of(record), *choices_of(record), answer_of(record)])
        words = found.tokenizer.word_tokenize(simplify_text(text, config.norm_config))
        hashes.update(map(found.hash_func, map(" ".join, ngrams(words, config.n_grams))))
    np.array(list(hashes), config.hash_config.np_descr).tofile(scratch / "a.index.hashes")
    return found


def found_in(pages: list[str], benchmark: Path, scratch: Path) -> int:
    data = scratch / "pages"
    tokenproof.prepare_tokens([{"text": page} for page in pages], data, GPT2, overwrite=True)
    return int(tokenproof.check_overlap(data, benchmark).stats["documents_found"])


def row(benchmark: Path, texts: list[str], corpus: Path, scratch: Path) -> list[object]:
    files = sorted(benchmark.iterdir()) if benchmark.is_dir() else [benchmark]
    records, draw = [each for file in files for each in records_of(file)], random.Random(0)
    planted = draw.sample(records, min(len(records), MOST_PLANTED))
    report = tokenproof.check_overlap(corpus, benchmark)
    for example in report.stats["examples"]:
        print(benchmark.name, example, file=sys.stderr)
    short = sum(each["records"] - each["searched"] for each in report.stats["benchmarks"])
    cells: list[object] = [benchmark.name, len(records), short]
    peer = datatrove_filter(planted, scratch)
    verbatim = [(each, question_of(each)) for each in planted]
    changed = [
        (each, with_other_numbers(question, draw))
        for each, question in verbatim
        if re.search("[0-9]", question)
    ]
    for leaks in (verbatim, changed):
        pages = [page_with(*leak, draw.choice(texts), draw) for leak in leaks]
        theirs = sum(peer.filter(Document(page, "")) is not True for page in pages)
        counts = found_in(pages, benchmark, scratch), theirs
        cells += [f"{100 * count / len(pages):.1f}" for count in counts]
    return [*cells, report.stats["documents_found"]]


if __name__ == "__main__":
    folder, *benchmarks = map(Path, sys.argv[1:])
    with tempfile.TemporaryDirectory() as name:
        setting = Setting(sorted(folder.glob("*.jsonl")), Path(name), 1)
        tokenproof.prepare_tokens(setting.files, setting.output, GPT2)
        texts = list(setting.texts())
        rows = [row(each, texts, setting.output, setting.scratch) for each in benchmarks]
    header = ["Benchmark", "Records", "Too short", "Verbatim %", "datatrove %"]
    print_table("Found", [*header, "Other numbers %", "datatrove %", "In the corpus alone"], rows)
