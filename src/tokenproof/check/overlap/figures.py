"""What `check overlap` found."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec
from msgspec import UNSET, UnsetType

from tokenproof.base.findings import Error, Finding, Severity, Where, is_ok
from tokenproof.base.hints import Hint
from tokenproof.base.report.report import Figures
from tokenproof.base.report.summary import SideBySide, Summary, Table, amount
from tokenproof.base.source import Source, document_name
from tokenproof.base.wording import count, percent

DROP_THEM = Hint(
    "Write those documents down with {--list}, and drop them with `convert --exclude`."
)


class OverlapFigures(Figures, kw_only=True):
    path: str = ""
    splits: list[str] = msgspec.field(default_factory=list)
    documents: int
    tokens: int
    documents_found: int
    shard: str | UnsetType = UNSET
    list_file: str | None = msgspec.field(name="list", default=None)

    def rows(self) -> list[tuple[str, str]]:
        splits = " and ".join(self.splits)
        rows = [("searched", f"{amount(self.tokens, self.documents)} of {splits}")]
        if self.shard is not UNSET:
            rows.append(("shard", f"only {self.shard} was searched"))
        if self.list_file:
            documents = count(self.documents_found, "document")
            rows.append(("list", f"{self.list_file}, with {documents}"))
        return rows


class CopyExample(msgspec.Struct):
    """Both are entries of a document list."""

    document: dict[str, Any]
    original: dict[str, Any]


class CopyFigures(OverlapFigures, kw_only=True):
    tokens_found: int
    examples: list[CopyExample]

    def summary(self, findings: list[Finding]) -> Summary:
        if not self.documents_found:
            return Summary("OK: no exact copies.", self.rows())
        cells = [[name_of(each.document), name_of(each.original)] for each in self.examples]
        headline = f"Found {count(self.documents_found, 'exact copy', 'exact copies')}."
        if not is_ok(findings):
            headline = f"FAILED: the splits share documents. {headline}"
        table = Table("Examples", ["copy", "original"], cells)
        return Summary(headline, self.rows(), tables=[table])


class BenchmarkFile(msgspec.Struct):
    """A file's record counts: all, searched for, found, and found only as boilerplate."""

    file: str
    records: int
    searched: int
    found: int
    boilerplate: int
    share: float


class MatchExample(msgspec.Struct):
    """`document` is an entry of a document list, and `benchmark` a source. Both have a `text`."""

    words: int
    documents: int
    document: dict[str, Any]
    benchmark: dict[str, Any]
    # The share of the record's text that matched. It is not set under --words.
    share: float | UnsetType = UNSET

    def title(self) -> str:
        if self.share is UNSET:
            return f"{count(self.words, 'word')} in common"
        return f"{percent(self.share)} of a record's text"

    def pair(self, title: str) -> SideBySide:
        theirs = str(Source.of(self.benchmark)), self.benchmark["text"]
        return SideBySide(title, [theirs, (name_of(self.document), self.document["text"])])


class MatchFigures(OverlapFigures, kw_only=True):
    benchmarks: list[BenchmarkFile]
    examples: list[MatchExample]
    # These three are for the rule of --words.
    words: int | None = None
    documents_with_only_boilerplate: int = 0
    boilerplate_examples: list[MatchExample] = msgspec.field(default_factory=list)

    def summary(self, findings: list[Finding]) -> Summary:
        rows, common = self.rows(), self.documents_with_only_boilerplate
        if common:
            rows.append(("apart", f"{count(common, 'document')} with only boilerplate"))
        last = "only boilerplate" if self.words else "too short"
        cells = []
        for own in self.benchmarks:
            rest = own.boilerplate if self.words else own.records - own.searched
            cells.append(
                [own.file, f"{own.records:,}", f"{own.found:,}", percent(own.share), f"{rest:,}"]
            )
        table = Table("Records", ["file", "all", "found", "share", last], cells)
        pairs = [each.pair(each.title()) for each in self.examples]
        for each in self.boilerplate_examples:
            pairs.append(each.pair(f"Boilerplate, in {count(each.documents, 'document')}"))
        records = count(sum(each.records for each in self.benchmarks), "record")
        if self.documents_found:
            found = sum(each.found for each in self.benchmarks)
            documents = count(self.documents_found, "document")
            headline = f"FOUND: {found:,} of {records}, in {documents}."
        else:
            exception = ", but for boilerplate" if common else ""
            headline = f"OK: none of {records} was found{exception}."
        return Summary(headline, rows, tables=[table], pairs=pairs)


class Overlap(NamedTuple):
    """The entries are the lines of a document list. Making them may add to the findings."""

    figures: OverlapFigures
    entries: Iterator[dict[str, Any]]


def found_fault(file: BenchmarkFile, entry: dict[str, Any], where: Where) -> Finding:
    """`entry` is the document that holds the record at `where`."""
    message = (
        f"The {entry['split']} split holds words of {file.found:,} of this file's "
        f"{count(file.records, 'record')} ({percent(file.share)}). "
        f"This one is in {name_of(entry)}."
    )
    return Finding("benchmark-found", "fault", message, where, hint=DROP_THEM)


def too_short(files: list[str], cause: str) -> Error:
    hint = Hint("Check that these are the right files, or pass a smaller {--words}.")
    return Error("benchmark-too-short", cause, Where(files[0]) if len(files) == 1 else None, hint)


def unsearched_records(files: list[BenchmarkFile], reason: str) -> Iterator[Finding]:
    for own in files:
        if (short := own.records - own.searched) or not own.records:
            message = (
                f"Of {count(own.records, 'record')}, {short:,} could not be looked for: {reason}."
            )
            severity: Severity = "warning" if 2 * own.searched <= own.records else "note"
            yield Finding("records-too-short", severity, message, Where(own.file))


def name_of(entry: dict[str, Any]) -> str:
    return document_name(entry["document"], split_of(entry), Source.of(entry))


def split_of(entry: dict[str, Any]) -> str:
    return " of ".join(entry[key] for key in ("split", "dataset") if key in entry)
