"""The state of one `verify` run, and the figures that all kinds of data share."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import TypeVar

import msgspec
from msgspec import UNSET, UnsetType

from tokenproof.base.files import StrPath
from tokenproof.base.findings import Damaged, Error, Finding, Where, is_ok
from tokenproof.base.hints import Hint, Option
from tokenproof.base.progress import OnProgress
from tokenproof.base.report.report import Figures
from tokenproof.base.report.summary import Summary, amount, verdict
from tokenproof.base.storage.paths import AnyPath
from tokenproof.base.wording import count, percent
from tokenproof.dataset.dataset import Dataset
from tokenproof.dataset.folder import Folder
from tokenproof.dataset.sources import locate
from tokenproof.dataset.split import Split
from tokenproof.dataset.tables.columns import Records
from tokenproof.dataset.tables.files import TableFile
from tokenproof.inputs.corpus import Corpus
from tokenproof.inputs.input import Input
from tokenproof.inputs.options import ReadOptions
from tokenproof.inputs.reader import Reader
from tokenproof.jobs.manifest import FILENAME, Manifest
from tokenproof.jobs.workers.executor import Executor

Loaded = TypeVar("Loaded")

# The manifest must go first, or `prepare` would find matching hashes and keep the wrong data.
REBUILD = Hint("Delete manifest.json, then run the prepare command again with {--overwrite}")


class VerifyFigures(Figures, kw_only=True):
    files_hashed: int | UnsetType = UNSET
    # For files without a manifest: the names of the checks that ran.
    checked: list[str] | UnsetType = UNSET
    shard: str | UnsetType = UNSET

    def data_rows(self) -> list[tuple[str, str]]:
        return []

    def recomputed_rows(self) -> list[tuple[str, str]]:
        return []

    def has_recomputed_nothing(self) -> bool:
        return False

    def summary(self, findings: list[Finding]) -> Summary:
        rows = self.data_rows()
        if self.files_hashed is not UNSET:
            rows.append(("hashed", count(self.files_hashed, "file")))
        rows += self.recomputed_rows()
        if self.checked is not UNSET:
            rows.append(("checked", ", ".join(self.checked)))
        if self.shard is not UNSET:
            rows.append(("shard", f"only {self.shard} was checked"))
        if is_ok(findings) and self.has_recomputed_nothing():
            return Summary("OK: the files are whole. Nothing was recomputed.", rows)
        return Summary(verdict(findings), rows)


class IdFigures(VerifyFigures, kw_only=True):
    layout: str
    dtype: str
    tokens: int
    documents: int | None

    def data_rows(self) -> list[tuple[str, str]]:
        layout = f"{self.layout}, {self.dtype}"
        return [("data", amount(self.tokens, self.documents)), ("layout", layout)]


class FolderFigures(IdFigures, kw_only=True):
    """For a folder of ids. Its `reference` is what the documents were compared with."""

    reference: str | None = None
    documents_recomputed: int = 0
    tokens_recomputed: int = 0

    def recomputed_rows(self) -> list[tuple[str, str]]:
        if self.reference is None:
            return [("recomputed", "nothing")]
        share = percent(self.tokens_recomputed / self.tokens if self.tokens else 1)
        documents = count(self.documents_recomputed, "document")
        done = "compared" if self.reference == "the sources" else "recomputed"
        return [(done, f"{documents} ({share} of the tokens) with {self.reference}")]

    def has_recomputed_nothing(self) -> bool:
        return not (self.documents_recomputed or self.tokens_recomputed)


class TableFigures(VerifyFigures, kw_only=True):
    format: str
    files: int
    records: int = 0

    def data_rows(self) -> list[tuple[str, str]]:
        files = count(self.files, f"{self.format} file")
        return [("data", f"{count(self.records, 'record')} in {files}")]

    def has_recomputed_nothing(self) -> bool:
        return self.checked is not UNSET and set(self.checked) <= {"structure", "checksums"}


@dataclass
class Verification:
    dataset: Dataset
    full: bool
    eot: str | int | None
    executor: Executor
    progress: OnProgress | None
    # Flags that only one kind uses.
    model: StrPath | None = None
    max_error: float | None = None
    mean_error: float | None = None

    findings: list[Finding] = field(default_factory=list)
    figures: VerifyFigures = field(default_factory=VerifyFigures)
    # The outputs whose hashes are wrong.
    damaged_files: set[str | None] = field(default_factory=set)
    # Findings about what prevented recomputing. With --full, they are errors.
    gaps: list[Finding] = field(default_factory=list)
    # The manifest's inputs that were looked for and found, by their number.
    inputs: dict[int, Input] = field(default_factory=dict)
    _corpus: Corpus | None = None

    @property
    def manifest(self) -> Manifest:
        assert self.dataset.manifest
        return self.dataset.manifest

    @property
    def folder(self) -> Folder:
        assert self.dataset.folder
        return self.dataset.folder

    @property
    def path(self) -> AnyPath:
        """The folder, also if one of its files was named."""
        return self.dataset.folder.path if self.dataset.folder else self.dataset.path

    @cached_property
    def splits(self) -> dict[str, Split]:
        """All of the folder's splits, even if one was named, since the inputs cover them all."""
        open_split = partial(self.folder.open_split, self.dataset.lazy_tokenizer)
        return {name: open_split(name) for name in self.folder.counts}

    @property
    def recomputes_all(self) -> bool:
        """After a wrong hash, all is recomputed, since only that can locate the change."""
        return self.full or bool(self.damaged_files)

    @property
    def is_first_shard(self) -> bool:
        return self.executor.shard is None or self.executor.shard.number == 0

    def check_manifest(self, what: str, recorded: object, actual: object) -> None:
        if recorded != actual:
            message = f"The manifest is wrong about the {what}."
            where = Where(str(self.path / FILENAME))
            fault = Finding("count-mismatch", "fault", message, where, recorded, actual)
            self.findings.append(fault)

    def find_inputs(self, consequence: str, are_needed: bool = True) -> bool:
        """Fills in `inputs`, and returns whether all are there. `consequence` is for a warning."""
        entries = self.manifest.inputs
        located = locate(entries, self.path)
        self.inputs = {number: file for number, file in enumerate(located) if file}
        self.executor.require_visible([each.file for each in self.inputs.values()])
        gone = [entry for entry, file in zip(entries, located, strict=True) if file is None]
        if gone:
            cause = "is gone or out of reach" if gone[0].path else "was a stream"
            others = f" (as with {count(len(gone) - 1, 'other')})" if len(gone) > 1 else ""
            message = f"This input {cause}{others}, so {consequence}."
            where = Where(gone[0].path or gone[0].name)
            self.findings.append(Finding("inputs-missing", "warning", message, where))
            if are_needed:
                self.gaps.append(self.findings[-1])
        return not gone

    def corpus(self, reader: Reader) -> Corpus:
        """A corpus of the inputs that were found. `changed_inputs` reuses its hashes."""
        self._corpus = Corpus(list(self.inputs.values()), reader, self.executor.hash_files)
        return self._corpus

    def own_inputs(self) -> range:
        """The indexes in the corpus of the inputs that this shard must hash."""
        return self.executor.own([each.size or 0 for each in self.inputs.values()])

    def changed_inputs(self, only_own: bool) -> list[Finding]:
        entries = [self.manifest.inputs[number] for number in self.inputs]
        corpus = self._corpus or self.corpus(Reader(ReadOptions()))
        # Under --limit, a digest covers the documents that the kind's own reader takes.
        if corpus.reader.options.limit is not None:
            digests = dict(enumerate(digest.sha256 for digest in corpus.digests()))
        else:
            places = self.own_inputs() if only_own else range(len(entries))
            digests = corpus.file_digests(n for n in places if entries[n].sha256_of == "bytes")
        message = "This input has changed since the data was prepared."
        hint = Hint("Prepare the data again with {--overwrite}, or restore the input.")
        found = []
        for place, now in digests.items():
            then = entries[place].sha256
            if then != now and self.manifest.is_known_by_hash(entries[place]):
                where = Where(corpus.inputs[place].name)
                found.append(Finding("input-changed", "fault", message, where, then, now, hint))
        return found

    def close(self) -> None:
        if self._corpus:
            self._corpus.__exit__()

    def load(self, find: Callable[[], Loaded], kind: str = "tokenizer") -> Loaded | None:
        """Load the tokenizer or model. A different one is a fault, and a missing one a warning."""
        try:
            return find()
        except Error as error:
            is_wrong = error.finding.code == f"{kind}-differs"
            named = self.model if kind == "model" else self.dataset.lazy_tokenizer.named
            if named is not None and not is_wrong:
                raise
            finding = msgspec.structs.replace(
                error.finding,
                severity="fault" if is_wrong else "warning",
                message=f"{error.finding.message} Nothing was recomputed.",
                hint=Hint(
                    "Pass {} with a copy of the one that made the data.", Option(f"--{kind}")
                ),
            )
        if finding not in self.findings:
            self.findings.append(finding)
            self.gaps.append(finding)
        return None


def read_to_the_end(
    tables: list[TableFile], read: Callable[[TableFile], Iterable[Records]], findings: list[Finding]
) -> TableFigures:
    """Adds a finding for each table that is damaged or empty."""
    total = 0
    for table in tables:
        try:
            number = sum(records.count for records in read(table))
        except Damaged as damage:
            findings.append(damage.finding)
            continue
        total += number
        if not number:
            where = Where(str(table.path))
            findings.append(Finding("no-records", "fault", "There are no records.", where))
    checked = ["structure", "checksums"] if tables[0].format == "tfrecord" else ["structure"]
    return TableFigures(format=tables[0].format, files=len(tables), records=total, checked=checked)
