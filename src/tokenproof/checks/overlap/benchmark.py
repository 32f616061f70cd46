"""What is looked for: every text of every record, from files of records or from token data."""

import json
import os
from collections.abc import Callable, Iterator
from copy import copy
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from tokenproof.checks.overlap.decoding import WINDOW_TOKENS
from tokenproof.checks.overlap.opening import Opened
from tokenproof.checks.overlap.words import END
from tokenproof.core.arguments import bad_argument
from tokenproof.core.files import StrPath, system_errors
from tokenproof.core.report import Error, Finding, Where
from tokenproof.core.source import Source
from tokenproof.datasets.documents import Documents
from tokenproof.jobs.manifest import FILENAME, is_manifest
from tokenproof.records.batch import BadRecord
from tokenproof.records.chunks import Chunk, Tallied
from tokenproof.records.corpus import Corpus
from tokenproof.records.discovery import Discovery
from tokenproof.records.fields import field_value
from tokenproof.records.input import Inputs
from tokenproof.records.json_lines import LENIENT_DECODER, describe, too_deep
from tokenproof.records.reader import Reader
from tokenproof.storage.paths import AnyPath, as_path, members

MOST_CHARACTERS = 200_000_000
_TOKEN_FILES = (".bin", ".idx", ".ds", ".heldout", ".npy")


class Record(NamedTuple):
    """`file` is a number in `Benchmark.files`, and `number` counts in that file."""

    file: int
    number: int
    line: int | None


@dataclass
class Benchmark:
    files: list[str] = field(default_factory=list)
    records: list[Record] = field(default_factory=list)
    texts: list[str] = field(default_factory=list)
    # For each text, its place in `records`.
    owners: list[int] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    _characters: int = 0

    def where(self, record: int) -> Where:
        file, number, line = self.records[record]
        return Source(self.files[file], number, line).where

    def add_texts(self, record: Record, texts: list[str]) -> None:
        self.records.append(record)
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
    against: Inputs, reader: Reader, opener: Callable[[AnyPath], Opened], searched: Documents
) -> Benchmark:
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
    if found.inputs:
        _add_records(benchmark, found, reader)
    if not benchmark.files:
        raise bad_argument("--against names nothing but the split that is searched.")
    return benchmark


def _is_token_data(name: StrPath) -> bool:
    with system_errors(path := as_path(name)):
        if not path.is_dir():
            return path.name.endswith(_TOKEN_FILES) or path.with_name(f"{path.name}.idx").is_file()
        return is_manifest(path / FILENAME) or any(
            each.name.endswith(_TOKEN_FILES) for each in members(path)
        )


def _add_dataset(benchmark: Benchmark, opened: Opened, searched: Documents) -> None:
    """All its splits, but for the one that is being searched."""
    for documents in map(opened.documents, opened.splits):
        if _identity(documents) == _identity(searched):
            continue
        benchmark.files.append(f"{documents.name} ({documents.split})")
        decoder, stored = opened.decoder(documents), documents.indexed
        if len(stored) > MOST_CHARACTERS:
            raise _too_large(documents.name)
        for group in stored.document_groups(WINDOW_TOKENS):
            for number, text in enumerate(
                decoder.whole(stored, group).split(END)[:-1], group.start
            ):
                benchmark.add_texts(Record(len(benchmark.files) - 1, number, None), [text])


def _identity(documents: Documents) -> object:
    if documents.folder:
        return documents.folder.path.resolve(), documents.split
    return [file.path.resolve() for file in documents.tokens.files]


def _add_records(benchmark: Benchmark, found: Discovery, reader: Reader) -> None:
    first_file, options = len(benchmark.files), reader.options
    benchmark.files += [each.name for each in found.inputs]
    reader.missing_flags = ("--on-error", "--include")
    with Corpus(found.inputs, reader) as corpus:
        ledger = corpus.ledger()
        for chunk in (chunk for segment in corpus.segments() for chunk in segment.chunks(reader)):
            for number, block in chunk.blocks:
                parsed = Chunk(chunk.split, [(number, block)]).parse(options)
                [(_, tally)], before = parsed.tallies, copy(ledger.accounts[number])
                lines = tally.document_lines
                texts = parsed.converted(partial(_texts_of, tally.form, options.text_field))
                ledger.add(parsed)
                for place, own in enumerate(texts):
                    line = before.lines + lines[place] if lines else None
                    benchmark.add_texts(
                        Record(first_file + number, before.records + place, line), own
                    )
            ledger.add(Tallied(failure=chunk.failure))
    benchmark.findings += found.findings() + ledger.findings()


def _texts_of(form: str, text_field: str | None, source: str) -> list[str]:
    if form in ("plain", "separated"):
        return [source]
    try:
        record = LENIENT_DECODER.decode(source)
        return list(_strings(field_value(record, text_field) if text_field else record))
    except json.JSONDecodeError as error:
        raise BadRecord("bad-json", describe(error)) from None
    except RecursionError:
        raise too_deep() from None


def _strings(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from _strings(inner)
