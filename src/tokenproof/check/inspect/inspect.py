"""`inspect`: what a dataset holds, and one of its documents."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

import msgspec
import numpy as np
from msgspec import UNSET, UnsetType
from numpy.typing import DTypeLike, NDArray

from tokenproof.base.arguments import bad_argument, idle_flag, require_integer
from tokenproof.base.arrays import offsets_from
from tokenproof.base.files import StrPath, system_errors
from tokenproof.base.findings import Finding
from tokenproof.base.hints import Hint
from tokenproof.base.progress import OnProgress
from tokenproof.base.report.keywords import hints_name_keywords
from tokenproof.base.report.report import Figures, Report
from tokenproof.base.report.summary import Bars, Marked, Piece, Summary, Table, amount
from tokenproof.base.source import Source, document_name
from tokenproof.base.storage.paths import as_path
from tokenproof.base.wording import count, from_here, listing, percent
from tokenproof.check.data.several import several_paths
from tokenproof.check.inspect.plan import (
    Draw,
    mixture_table,
    often_repeated,
    plan_figures,
    sources_figures,
)
from tokenproof.check.trace.outliers import odd_documents
from tokenproof.dataset.dataset import TABLES
from tokenproof.dataset.lengths import Lengths, describe_lengths
from tokenproof.dataset.listing import doubtful_splits
from tokenproof.dataset.lists import ListFile
from tokenproof.dataset.opening import find_dataset
from tokenproof.dataset.sources import History
from tokenproof.dataset.split import Split, not_decoded
from tokenproof.dataset.stored import SLICE_ITEMS
from tokenproof.jobs.manifest import checked
from tokenproof.jobs.workers.executor import Executor
from tokenproof.loader.opening import Paths, open_datasets, unlisted
from tokenproof.loader.plan import is_plan, read_plan
from tokenproof.loader.steps import stream_of
from tokenproof.tokenizer.tokenizer import Tokenizer
from tokenproof.tokenizer.vocabulary import literal_id

# The tokens shown without --document, for data without a mask and with one.
_PREVIEW_TOKENS, _MASKED_PREVIEW_TOKENS = 200, 2_000
_MOST_TOKENS_SHOWN, _MOST_MASKED_TOKENS_SHOWN = 1_000_000, 200_000
_MOST_TOKENS_SPELT = 20_000
_MOST_INPUTS_SHOWN, _MOST_ODD_SHOWN = 20, 5


class SplitFigures(msgspec.Struct, kw_only=True):
    files: int | UnsetType = UNSET
    tokens: int
    trained_tokens: int | UnsetType = UNSET
    documents: int | None
    rows: int | UnsetType = UNSET
    lengths: Lengths | None
    # The tokens that came from each input file, if the dataset records its sources.
    inputs: dict[str, int] | UnsetType = UNSET

    def lines(self, name: str) -> list[tuple[str, str]]:
        if self.rows is UNSET or self.trained_tokens is UNSET:
            files = count(self.files or 0, "file")
            lines = [(name, f"{amount(self.tokens, self.documents)}, {files}")]
        else:
            sequences, rows = count(self.documents or 0, "sequence"), count(self.rows, "row")
            lines = [(name, f"{count(self.tokens, 'token')} in {sequences}, in {rows}")]
            if self.tokens:
                share = percent(self.trained_tokens / self.tokens)
                lines.append(("  trained", f"{count(self.trained_tokens, 'token')}, {share}"))
        if self.lengths:
            lines.append(("  lengths", str(self.lengths)))
        return lines


class ShownDocument(msgspec.Struct, kw_only=True):
    """If `number` is None, document boundaries are unknown, and this is the start of the split."""

    split: str
    number: int | None
    source: dict[str, Any] | UnsetType = UNSET
    tokens: int
    trained_tokens: int | UnsetType = UNSET
    ids: list[int]
    trained: list[bool] | UnsetType = UNSET
    text: str | None = None
    pieces: list[Piece] = []

    def title(self) -> str:
        if self.number is None:
            name = f"The start of {self.split}"
        else:
            name = document_name(self.number, self.split, Source.of(self.source or {}))
        part = f"the first {len(self.ids):,} of " if len(self.ids) < self.tokens else ""
        title = f"{name[0].upper()}{name[1:]}, {part}{count(self.tokens, 'token')}"
        if self.trained_tokens is not UNSET:
            title += f", {self.trained_tokens:,} trained"
        return title


class InspectFigures(Figures, kw_only=True):
    path: str
    layout: str
    dtype: str | None
    tokenizer: str | None
    tokens: int
    trained_tokens: int | UnsetType = UNSET
    documents: int | None
    splits: dict[str, SplitFigures]
    document: ShownDocument
    # Set for token data that `convert --pack` made rows of.
    packed_tokens: bool | UnsetType = UNSET
    # Set for a folder that `convert` has shuffled.
    mixture: list[Draw] | UnsetType = UNSET
    # Set only with --list, which scans all documents.
    odd_documents: int | UnsetType = UNSET
    list_file: str | UnsetType = msgspec.field(name="list", default=UNSET)

    def input_tables(self) -> list[Table]:
        """For the split that is shown, if it has several inputs."""
        split = self.splits[self.document.split]
        if len(split.inputs or {}) < 2:
            return []
        largest = Counter(split.inputs or {}).most_common(_MOST_INPUTS_SHOWN)
        cells = [[name, f"{n:,}", percent(n / max(1, split.tokens))] for name, n in largest]
        title = f"Tokens of {self.document.split} by input"
        if len(largest) < len(split.inputs or {}):
            title += f", the largest {len(largest)}"
        return [Table(title, ["input", "tokens", "share"], cells)]

    def length_bars(self) -> Bars | None:
        lengths = self.splits[self.document.split].lengths
        return lengths.bars(self.document.split) if lengths else None

    def summary(self, findings: list[Finding]) -> Summary:
        shown, bars = self.document, self.length_bars()
        rows = [("tokenizer", self.tokenizer)] if self.tokenizer else []
        for name, split in self.splits.items():
            rows += split.lines(name)
        if self.odd_documents is not UNSET:
            rows.append(("odd", f"{count(self.odd_documents, 'document')}, in {self.list_file}"))
        tables = self.input_tables()
        if self.mixture:
            tables.insert(0, mixture_table(self.mixture))
        if shown.trained is not UNSET:
            marked = Marked(shown.title(), shown.pieces)
            kind = "packed tokens" if self.packed_tokens else "chat"
            headline = f"{self.path}: {kind}, {self.layout}"
            return Summary(headline, rows, bars=bars, tables=tables, marked=marked)
        content = " ".join(map(str, shown.ids)) if shown.text is None else shown.text
        headline = f"{self.path}: {listing(filter(None, [self.layout, self.dtype]))}"
        body = f"{shown.title()}:\n{content}"
        return Summary(headline, rows, body, bars, tables, tokens=shown.pieces)


@hints_name_keywords
def inspect(
    path: Paths,
    *,
    document: int | None = None,
    split: str | None = None,
    tokenizer: StrPath | None = None,
    dtype: DTypeLike | None = None,
    eot: str | int | None = None,
    list: StrPath | None = None,
    workers: int | None = None,
    progress: OnProgress | None = None,
) -> Report:
    """The layout, width, counts and document lengths of any dataset of ids, and one document.

    Without `document`, the start of the first is shown. For chat data, a document is a sequence,
    and its trained tokens are marked. A damaged dataset raises `tokenproof.Error`.

    With `list`, all documents of the split are scanned, and the odd ones are written to that file.
    For several datasets it gives a table of them, and for a plan also their epochs in each phase.
    """
    if paths := several_paths(path := unlisted(path)):
        given = {"--document": document, "--list": list, "--tokenizer": tokenizer}
        idle = [
            idle_flag(flag, "it is for one dataset") for flag, v in given.items() if v is not None
        ]
        if not is_plan(path):
            opened = [find_dataset(as_path(each), tokenizer, dtype, eot) for each in paths]
            splits_shown = [each.split(split) if split else each.first_split() for each in opened]
            return Report(idle, sources_figures(splits_shown))
        plan = read_plan(path)
        datasets = open_datasets(plan, split, dtype, None if eot is None else literal_id(eot))
        planned = plan_figures(stream_of(plan, datasets, 0, True, "train", None))
        return Report(idle + often_repeated(planned.datasets), planned)
    target = list and ListFile(list)
    if document is not None:
        document = require_integer("--document", document, 0)
    with system_errors(path):
        dataset = find_dataset(as_path(path), tokenizer, dtype, eot)
        chosen = dataset.split(split) if split else dataset.first_split()
        findings = doubtful_splits(dataset.files)
        splits = {name: _figures_of(each) for name, each in dataset.splits.items()}
        shown = _shown(chosen, document, findings)
    if eot is not None and (dataset.folder or chosen.mask is not None):
        findings.append(idle_flag("--eot", "an index says where documents end"))
    if dtype is not None and chosen.layout.is_table:
        findings.append(idle_flag("--dtype", "it is for token files"))

    counts = [each.documents for each in splits.values() if each.documents is not None]
    name = chosen.tokenizer.name
    figures = InspectFigures(
        path=str(dataset.path),
        layout=chosen.layout.name,
        dtype=None if dataset.kind == TABLES else chosen.ids.dtype.name,
        tokenizer=name and from_here(name),
        tokens=sum(each.tokens for each in splits.values()),
        documents=sum(counts) if len(counts) == len(splits) else None,
        splits=splits,
        document=shown,
    )
    if chosen.mask is not None:
        figures.trained_tokens = sum(each.trained_tokens or 0 for each in splits.values())
    if dataset.manifest and dataset.manifest.settings.get("repacked") == "tokens":
        figures.packed_tokens = True
    if dataset.manifest and (mixture := dataset.manifest.contents.get("mixture")):
        figures.mixture = [checked(dataset.path, each, Draw) for each in mixture]
        findings += often_repeated(figures.mixture)
    if target:
        with Executor("local", workers, None) as executor, system_errors(path):
            figures.odd_documents = _list_odd(chosen, target, executor, progress, findings)
        figures.list_file = str(target.path)
    return Report(findings, figures)


def _list_odd(
    split: Split,
    target: ListFile,
    executor: Executor,
    progress: OnProgress | None,
    findings: list[Finding],
) -> int:
    split.require_documents()
    odd = [*odd_documents(split, split.decoder(findings), executor, progress)]
    entries = [*split.entries((number for number, _, _ in odd), findings)]
    for entry, (_, reason, excerpt) in zip(entries, odd, strict=True):
        entry |= {"reason": reason, "excerpt": excerpt}
    target.write(entries)
    for entry in entries[:_MOST_ODD_SHOWN]:
        message = f"Document {entry['document']} of {split.name} {entry['reason']}."
        where = Source.of(entry)._replace(file=entry.get("file") or split.dataset).where
        findings.append(Finding("document-odd", "warning", message, where, actual=entry["excerpt"]))
    return len(entries)


def _tokens_by_input(split: Split, history: History) -> dict[str, int]:
    inputs = [entry for origin in history.origins for entry in origin.inputs]
    firsts, tokens = offsets_from([entry.records for entry in inputs]), np.zeros(len(inputs))
    records = split.records
    for first in range(0, len(records or ()), SLICE_ITEMS):
        assert records is not None
        numbers = np.arange(first, min(len(split), first + SLICE_ITEMS))
        owners = np.searchsorted(firsts, records.at(numbers), "right").clip(1, len(inputs)) - 1
        tokens += np.bincount(owners, split.indexed.spans(numbers)[1], len(inputs))
    found: Counter[str] = Counter()
    for entry, own in zip(inputs, tokens.tolist(), strict=True):
        found[from_here(entry.path or entry.name)] += int(own)
    return dict(+found)


def _figures_of(split: Split) -> SplitFigures:
    figures = SplitFigures(tokens=len(split.ids), documents=None, lengths=None)
    if split.ids.ends is not None:
        split.ids.ends.check()
    if split.has_documents:
        figures.documents, figures.lengths = len(split), describe_lengths(split.indexed)
    if split.history and split.history.is_stored:
        figures.inputs = _tokens_by_input(split, split.history)
    if split.mask is None:
        figures.files = len(split.ids.files)
    else:
        figures.trained_tokens, figures.rows = split.trained_tokens(), len(split.row_index)
    return figures


def _shown(split: Split, asked: int | None, findings: list[Finding]) -> ShownDocument:
    if asked is not None and not split.has_documents:
        cause = "No index or known delimiter says where documents are."
        raise bad_argument(cause, Hint("Pass {--tokenizer} or {--eot}."))
    if asked is not None and asked >= len(split):
        held = count(len(split), "document")
        raise bad_argument(f"There is no document {asked}: the split has {held}, counted from 0.")
    number = (asked or 0) if split.has_documents and len(split) else None
    start, stop = (0, len(split.ids)) if number is None else split.span(number)
    if split.mask is None:
        most = _PREVIEW_TOKENS if asked is None else _MOST_TOKENS_SHOWN
    else:
        most = _MASKED_PREVIEW_TOKENS if asked is None else _MOST_MASKED_TOKENS_SHOWN
    ids = split.ids.read(start, min(stop, start + most))
    shown = ShownDocument(split=split.name, number=number, tokens=stop - start, ids=ids.tolist())

    tokenizer = split.decoder(findings)
    if tokenizer and not tokenizer.can_decode(ids):
        findings.append(not_decoded(" They do not fit the tokenizer."))
        tokenizer = None
    if tokenizer:
        if len(ids) < shown.tokens:
            shown.ids = tokenizer.whole_characters(shown.ids)
        shown.text = tokenizer.decode(shown.ids)
    if split.mask is not None:
        _mark(shown, split.mask.read(start, stop) != 0, tokenizer)
    elif tokenizer and tokenizer.file and len(ids) <= _MOST_TOKENS_SPELT:
        shown.pieces = [Piece(text, shown.ids[own]) for text, own in tokenizer.pieces(shown.ids)]
    if split.history and number is not None:
        # Finding the line reads the input, so that is done only with --document.
        [source] = split.sources([number], findings, lines=asked is not None)
        shown.source = source._asdict()
    return shown


def _mark(shown: ShownDocument, mask: NDArray[np.bool_], tokenizer: Tokenizer | None) -> None:
    """Add which tokens are trained."""
    shown.trained_tokens = int(mask.sum())
    shown.trained = trained = mask[: len(shown.ids)].tolist()
    pieces: Iterable[tuple[str, slice]]
    if tokenizer:
        pieces, added = tokenizer.pieces(shown.ids), tokenizer.added_ids
    else:
        pieces, added = ((f"{each} ", slice(n, n + 1)) for n, each in enumerate(shown.ids)), {}
    for text, own in pieces:
        ids = shown.ids[own]
        shown.pieces.append(Piece(text, ids, any(trained[own]), ids[0] in added))
