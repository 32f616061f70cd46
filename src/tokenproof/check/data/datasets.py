"""Runs the checks on a dataset's splits, with the context that its manifest or the user gives."""

from collections import Counter
from collections.abc import Collection
from functools import partial
from typing import Any

from msgspec import UNSET, UnsetType

from tokenproof.base.findings import Error, Finding
from tokenproof.base.wording import count, listing
from tokenproof.check.data.checks import CUTS, NAMES, SplitFindings, check_splits
from tokenproof.check.data.subject import CheckContext
from tokenproof.dataset.dataset import TABLES, Dataset
from tokenproof.dataset.listing import doubtful_splits
from tokenproof.dataset.memory import MOST_ROWS
from tokenproof.jobs.manifest import checked
from tokenproof.jobs.workers.executor import Executor
from tokenproof.prepare.chat.chat_format import ChatFormat, with_model_settings
from tokenproof.prepare.chat.settings import ChatSettings
from tokenproof.prepare.verification import IdFigures, Verification, VerifyFigures
from tokenproof.tokenizer.json_tokenizer import tokenizer_of
from tokenproof.tokenizer.tokenizer import Tokenizer


class ForeignFigures(IdFigures, kw_only=True):
    files_by_split: dict[str, list[str]]
    # For tables and data in memory.
    format: str | UnsetType = UNSET
    files: int | UnsetType = UNSET
    records: int | UnsetType = UNSET
    is_excerpt: bool | UnsetType = UNSET
    # For chat data. `trained` counts the sequences by what they train, such as "every reply".
    replies: int | UnsetType = UNSET
    trained: dict[str, int] | UnsetType = UNSET
    compared_with_messages: int | UnsetType = UNSET

    def data_rows(self) -> list[tuple[str, str]]:
        rows = super().data_rows()
        if self.records is not UNSET:
            place = count(self.files, f"{self.format} file") if self.files else "memory"
            rows[-1] = ("rows", f"{self.records:,} in {place}")
        if self.is_excerpt:
            rows.append(("read", f"only the first {MOST_ROWS:,} rows; full=True reads all"))
        if len(self.files_by_split) > 1:
            rows += [(split, listing(names, 4)) for split, names in self.files_by_split.items()]
        if self.replies is not UNSET:
            replies = count(self.replies, "reply", "replies")
            compared = f"every sequence with the template, and {replies} with the rule"
            rows.append(("compared", compared))
        if self.compared_with_messages:
            rendered = count(self.compared_with_messages, "row")
            rows.append(("rendered", f"{rendered} from `messages`"))
        if self.trained:
            styles = (f"{what} in {n:,}" for what, n in self.trained.items())
            rows.append(("trained", ", ".join(styles)))
        return rows


def verify_foreign(
    dataset: Dataset,
    eot: str | int | None,
    full: bool = False,
    only: Collection[str] | None = None,
    workers: int = 1,
) -> tuple[list[Finding], VerifyFigures]:
    """For token files, tables and data in memory, which have no manifest."""
    tokenizer = dataset.tokenizer
    if tokenizer and dataset.kind == TABLES:
        tokenizer = tokenizer_of(tokenizer.file, parse_special=True)  # For the template's markers.
    chat = _model_format(tokenizer, eot)
    context = CheckContext(tokenizer, chat, eot, full, Executor(workers=workers))
    splits = [partial(dataset.splits.__getitem__, name) for name in dataset.splits]
    outcome = check_splits(splits, context, only)
    findings = doubtful_splits(dataset.files) + outcome.findings
    return findings, _figures(dataset, outcome) if outcome.subjects else VerifyFigures()


def check_folder(
    run: Verification, is_rebuilt: bool, only: Collection[str] | None
) -> list[Finding]:
    """Check a folder's splits. If recomputing matched its inputs (`is_rebuilt`), few checks run."""
    folder, settings = run.folder, run.manifest.settings
    is_foreign = any(origin.options is None for origin in folder.origins)
    names = set(NAMES) if is_foreign or not is_rebuilt else {"overlap"}
    is_named = run.dataset.lazy_tokenizer.named is not None
    if is_named:  # It may be a checkpoint's, with fewer embeddings.
        names.add("vocabulary")
    if folder.val is not None:  # --val splits by a hash of the text, so nothing can leak.
        names.discard("overlap")
    if settings.get("repacked") == "tokens":  # Long documents were cut into pieces.
        names -= {"delimiters", "lengths"}
    if settings.get("special_tokens") == "parse":  # The text may then hold any marker.
        names -= {"delimiters", "replies"}
    names.intersection_update(only or NAMES)
    if not names or (names == {"overlap"} and len(run.splits) == 1):
        return []

    tokenizer, chat = None, None
    if names != {"overlap"}:
        try:
            tokenizer = run.dataset.lazy_tokenizer.get()
        except Error:  # The report already says that it is missing or different.
            return []
        chat = _model_format(tokenizer, None)
    if tokenizer and tokenizer.file and settings.get("template"):
        chat = ChatFormat(tokenizer.file, checked(folder.path, settings, ChatSettings))
    excused = ["replies-cut"] if settings.get("too_long") == "truncate" else []
    if run.manifest.contents.get("allow_cut"):
        excused += CUTS
    is_remote = run.executor.cluster is not None and not folder.layout.is_table
    executor = Executor(workers=1 if is_remote else run.executor.workers)
    context = CheckContext(tokenizer, chat, None, run.full, executor, is_foreign, excused, is_named)
    splits = [partial(run.splits.__getitem__, name) for name in run.splits]
    check = partial(_findings, splits, context, names)
    return run.executor.call(check) if is_remote else check()


def _findings(*arguments: Any) -> list[Finding]:
    return check_splits(*arguments).findings


def _model_format(tokenizer: Tokenizer | None, eot: str | int | None) -> ChatFormat | None:
    if tokenizer is None or tokenizer.file is None or tokenizer.file.maker:
        return None
    stop = None if eot == "none" else eot
    settings = with_model_settings(ChatSettings(), tokenizer.file, template=None, eot=stop)
    return ChatFormat(tokenizer.file, settings)


def _figures(dataset: Dataset, outcome: SplitFindings) -> ForeignFigures:
    subjects, first = outcome.subjects, outcome.subjects[0].split
    ends = [subject.documents.ends for subject in subjects]
    figures = ForeignFigures(
        layout=first.layout.name,
        dtype=first.ids.dtype.name,
        tokens=sum(len(subject.split.ids) for subject in subjects),
        documents=None if None in ends else sum(len(each or ()) for each in ends),
        files_by_split={name: [file.name for file in own] for name, own in dataset.files.items()},
        checked=outcome.checked,
    )
    if dataset.kind == TABLES:
        tables = [subject.split.table for subject in subjects if subject.split.table]
        figures.format, figures.files = first.layout.name, len(dataset.all_tables)
        figures.records = sum(table.records for table in tables)
        figures.is_excerpt = any(table.is_excerpt for table in tables)
    if "replies" in outcome.checked:
        figures.replies = sum(subject.replies for subject in subjects)
        figures.trained = dict(sum((subject.styles for subject in subjects), Counter()))
    if "messages" in outcome.checked:
        figures.compared_with_messages = sum(each.compared_with_messages for each in subjects)
    return figures
