"""Reads the benchmark to search for: the texts of all its records, or a dataset's documents."""

import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import groupby
from typing import Any

import numpy as np

from tokenproof.base.arguments import bad_argument
from tokenproof.base.files import StrPath, system_errors
from tokenproof.base.findings import Error, Finding, Where
from tokenproof.base.hints import Hint
from tokenproof.base.source import Source
from tokenproof.base.storage.paths import AnyPath, as_path, members
from tokenproof.check.overlap.decoding import WINDOW_TOKENS, Decoder
from tokenproof.check.overlap.figures import BenchmarkFile
from tokenproof.check.overlap.kernels import Array
from tokenproof.check.overlap.words import END
from tokenproof.dataset.dataset import Dataset
from tokenproof.dataset.layouts.layout import beside
from tokenproof.dataset.layouts.table import id_suffixes
from tokenproof.dataset.opening import find_dataset
from tokenproof.dataset.split import Split
from tokenproof.dataset.tables.files import format_by_suffix
from tokenproof.inputs.corpus import Corpus, RecordPlace
from tokenproof.inputs.discovery import Discovery
from tokenproof.inputs.fields import field_value, parsed_record
from tokenproof.inputs.folders import Choice, every_file
from tokenproof.inputs.input import Inputs
from tokenproof.inputs.reader import Reader
from tokenproof.jobs.manifest import FILENAME, is_manifest

MOST_CHARACTERS = 200_000_000
_SENTENCE_END = re.compile(r"[.?!。？！؟।][\"')”]?\s*\Z")


@dataclass
class Benchmark:
    files: list[str] = field(default_factory=list)
    records: list[RecordPlace] = field(default_factory=list)
    texts: list[str] = field(default_factory=list)
    # For each text, the name of its field, and the index of its record in `records`.
    keys: list[str] = field(default_factory=list)
    owners: list[int] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    _characters: int = 0

    def where(self, record: int) -> Where:
        file, number, line = self.records[record]
        return Source(self.files[file], number, line).where

    def source(self, record: int) -> dict[str, Any]:
        file, number, line = self.records[record]
        return {"file": self.files[file], "record": number, "line": line}

    @cached_property
    def file_of(self) -> Array:
        """For each record, its index in `files`. Use it only after all texts are added."""
        return np.array([record.file for record in self.records])

    def by_file(
        self, searched: Array, found: Array, boilerplate: Array | None = None
    ) -> list[BenchmarkFile]:
        """Count these records per file. `boilerplate` has those matched only as boilerplate."""
        groups = slice(None), searched, found, slice(0) if boilerplate is None else boilerplate
        size = len(self.files)
        counts = [np.bincount(self.file_of[own], minlength=size).tolist() for own in groups]
        return [
            BenchmarkFile(name, records, tried, hit, common, hit / max(1, records))
            for name, records, tried, hit, common in zip(self.files, *counts, strict=True)
        ]

    def taking_turns(self, records: Array, most: int) -> Array:
        """The indexes of up to `most` of these records, taken from the files round-robin."""
        order = np.argsort(self.file_of[records], kind="stable")
        files = self.file_of[records[order]]
        turns = np.arange(len(files)) - np.searchsorted(files, files)
        return order[np.argsort(turns, kind="stable")[:most]]

    def add_texts(self, record: RecordPlace, named: list[tuple[str, str]]) -> None:
        texts = [text for _, text in named]
        self.records.append(record)
        self.keys += [sys.intern(key) for key, _ in named]
        self.texts += texts
        self.owners += [len(self.records) - 1] * len(texts)
        self._characters += sum(map(len, texts)) + len(texts)
        if self._characters > MOST_CHARACTERS:
            raise _too_large(self.files[record.file])


def _too_large(name: str) -> Error:
    cause = f"More than {MOST_CHARACTERS:,} characters cannot be looked for at once."
    hint = "Check against a part at a time. Of two datasets, look for the smaller one."
    return Error("input-too-large", cause, Where(name), hint)


def read_benchmark(
    against: Inputs,
    reader: Reader,
    opener: Callable[[AnyPath], Dataset],
    searched: Split,
    cuts_text: bool,
) -> Benchmark:
    """With `cuts_text`, a file of plain text has a record on each line, or in each paragraph."""
    benchmark, found = Benchmark(), Discovery()
    given = [against] if isinstance(against, str | os.PathLike) else against
    if isinstance(given, list | tuple) and all(isinstance(e, str | os.PathLike) for e in given):
        for name in given:
            if _is_token_data(name):
                _add_dataset(benchmark, opener(as_path(name)), searched)
            else:
                found.add(name, "train")
    else:
        found.add(given, "train")
    if found.listings:
        _add_records(benchmark, every_file(found), reader, cuts_text)
    if not benchmark.files:
        raise bad_argument(Hint("{--against} names nothing but the split that is searched."))
    return benchmark


def _is_token_data(name: StrPath) -> bool:
    path = as_path(name)
    with system_errors(path):
        files = members(path) if path.is_dir() else [path, beside(path, ".idx")]
        named = (each for each in files if each.name.endswith(id_suffixes()))
        if is_manifest(path / FILENAME) or any(each.is_file() for each in named):
            return True
        # A table of ids may have its texts too, but the ids are what was trained on.
        is_table = any(format_by_suffix(each) and each.is_file() for each in files)
    with suppress(Error):
        return is_table and bool(find_dataset(path).splits)
    return False


def _add_dataset(benchmark: Benchmark, dataset: Dataset, searched: Split) -> None:
    """Add all of the dataset's splits, except the one that is being searched."""
    for split in dataset.splits.values():
        if set(_files_of(split)) <= set(_files_of(searched)):
            continue
        split.require_documents()
        benchmark.files.append(f"{split.dataset} ({split.name})")
        decoder, stored = Decoder.of(split), split.indexed
        if len(stored) > MOST_CHARACTERS:
            raise _too_large(split.dataset)
        for group in stored.document_groups(WINDOW_TOKENS):
            texts = decoder.whole(stored, group).split(END)[:-1]
            for number, text in enumerate(texts, group.start):
                place = RecordPlace(len(benchmark.files) - 1, number, None)
                benchmark.add_texts(place, [("", text)])


def _files_of(split: Split) -> list[AnyPath]:
    return [file.known_as.resolve() for file in split.ids.files]


def _add_records(benchmark: Benchmark, found: Choice, reader: Reader, cuts_text: bool) -> None:
    first_file = len(benchmark.files)
    benchmark.files += [each.name for each in found.inputs]
    reader.missing_flags = ("--on-error", "--include")
    with Corpus(found.inputs, reader) as corpus:
        ledger = corpus.ledger()
        records = corpus.each_record(ledger, partial(_texts_of, reader.options.text_fields))
        for place, texts in records:
            place = place._replace(file=first_file + place.file)
            if not isinstance(texts, str):
                benchmark.add_texts(place, texts)
            elif cuts_text:
                for number, (line, text) in enumerate(_lines_or_paragraphs(texts)):
                    benchmark.add_texts(RecordPlace(place.file, number, line), [("", text)])
            else:
                benchmark.add_texts(place, [("", texts)])
    benchmark.findings += found.findings + ledger.findings()


def _lines_or_paragraphs(text: str) -> Iterator[tuple[int, str]]:
    """Records with their line numbers: paragraphs if the text is hard-wrapped, or else lines."""
    lines = [(n, line) for n, line in enumerate(re.split(r"\r\n?|\n", text), 1) if line.strip()]
    # Within a paragraph, the line number minus the index in `lines` is constant.
    groups = groupby(enumerate(lines), lambda pair: pair[1][0] - pair[0])
    paragraphs = [[line for _, line in group] for _, group in groups]
    ended = sum(bool(_SENTENCE_END.search(line[-20:])) for _, line in lines)
    if len(paragraphs) < 2 or 2 * ended > len(lines):
        return iter(lines)
    return ((own[0][0], "\n".join(line for _, line in own)) for own in paragraphs)


def _texts_of(names: list[str], form: str, source: str) -> str | list[tuple[str, str]]:
    """Plain text as it is, or else each string and whole number with the name of its field."""
    if form in ("plain", "separated"):
        return source
    record = parsed_record(source)
    waiting = [("", field_value(record, [name])) for name in reversed(names)] or [("", record)]
    texts = []
    while waiting:
        key, value = waiting.pop()
        if isinstance(value, str):
            texts.append((key, value))
        elif isinstance(value, float) and value.is_integer():
            texts.append((key, f"{value:.0f}"))
        elif isinstance(value, dict):
            waiting += reversed(value.items())
        elif isinstance(value, list):
            waiting += ((key, each) for each in reversed(value))
    return texts
