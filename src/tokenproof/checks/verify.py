"""`verify`: is this dataset whole, and is it what its inputs give?"""

from collections.abc import Callable
from functools import partial
from typing import Any

from numpy.typing import DTypeLike

from tokenproof.checks.bert.folder import verify_bert_folder
from tokenproof.checks.bert.foreign import verify_tables
from tokenproof.checks.chat.folder import verify_chat_folder
from tokenproof.checks.chat.foreign import verify_chat_tables
from tokenproof.checks.converted import verify_converted
from tokenproof.checks.entropy.verify_shards import verify_shards
from tokenproof.checks.options import VerifyOptions
from tokenproof.checks.tokens.folder import verify_folder
from tokenproof.checks.tokens.foreign import verify_foreign
from tokenproof.core.arguments import bad_argument, idle_flag
from tokenproof.core.files import StrPath, system_errors
from tokenproof.core.keywords import hints_name_keywords
from tokenproof.core.progress import OnProgress
from tokenproof.core.report import Damaged, Error, Finding, Report
from tokenproof.datasets.chat import ChatFolder
from tokenproof.datasets.opening import Dataset, open_dataset
from tokenproof.datasets.reading import Reading
from tokenproof.datasets.tables import BertFolder, EntropyShards, Tables
from tokenproof.datasets.tokens import TokenDataset
from tokenproof.recipes.bert.vocabulary import find_vocabulary
from tokenproof.recipes.entropy.shard_files import no_shards
from tokenproof.storage.paths import as_path
from tokenproof.workers.executor import Executor


@hints_name_keywords
def verify(
    path: StrPath,
    *,
    full: bool = False,
    tokenizer: StrPath | None = None,
    dtype: DTypeLike | None = None,
    eot: str | int | None = None,
    model: StrPath | None = None,
    max_error: float | None = None,
    mean_error: float | None = None,
    workers: int | None = None,
    executor: str = "local",
    shard: str | tuple[int, int] | None = None,
    progress: OnProgress | None = None,
) -> Report:
    """Check a prepared folder, or token files, chat data or tables that another tool wrote.

    A folder of ours has every hash checked and a sample of its documents recomputed; with `full`,
    all of them. Other token files are checked for structure, width, ids, delimiters, truncation and
    overlap, as far as `tokenizer`, `dtype` and `eot` or the files themselves allow.

    Stored entropies are recomputed with `model`, within `max_error` and `mean_error` for each row.

    Damage is a fault in the report; only a check that cannot run raises `tokenproof.Error`.
    """
    running = Executor(executor, workers, shard)
    options = VerifyOptions(full, tokenizer, eot, model, max_error, mean_error, running, progress)
    place = as_path(path)
    place = place.absolute() if executor == "ray" else place
    try:
        with running, system_errors(place):
            dataset = open_dataset(place, dtype)
            if type(dataset) is Tables and (dtype is not None or dataset.are_token_arrays()):
                dataset = dataset.as_tokens(dtype)
            if model is not None and not isinstance(dataset, EntropyShards | BertFolder):
                raise no_shards(place)
            report = _CHECKS[type(dataset)](dataset, options)
            if full and report.ok:
                _require_all_recomputed(report)
            report.findings += _idle_flags(dataset, dtype, options)
    except Error as error:
        if isinstance(error, Damaged) or error.finding.code == "not-a-dataset":
            return Report([error.finding])
        raise
    report.stats |= {"shard": str(running.shard)} if running.shard else {}
    return report


def _require_all_recomputed(report: Report) -> None:
    """With --full, a missing input, tokenizer or model leaves the main work undone."""
    stats = report.stats
    counts = [stats[key] for key in stats if key.endswith("_recomputed")]
    for gap in report.findings:
        # Entropy shards hold their text, so they are recomputed without their inputs.
        lacks_input = gap.code == "inputs-missing" and "rows_recomputed" not in stats
        is_gap = gap.code != "inputs-missing" and counts and not any(counts)
        if lacks_input or is_gap:
            hint = f"{gap.hint or 'Restore it.'} To check the rest alone, leave out --full."
            raise Error(gap.code, gap.message, gap.where, hint)


def _idle_flags(dataset: Dataset, dtype: DTypeLike | None, options: VerifyOptions) -> list[Finding]:
    is_tokens, is_entropy = isinstance(dataset, TokenDataset), isinstance(dataset, EntropyShards)
    is_bare = isinstance(dataset, TokenDataset) and dataset.folder is None
    is_bare |= type(dataset) is Tables and options.eot is not None and dataset.are_chats()
    flags = [
        ("--eot", options.eot, is_bare, "it is for token files without a manifest"),
        ("--dtype", dtype, is_tokens, "it is for token files"),
        ("--tokenizer", options.tokenizer, not is_entropy, "entropies have none"),
        ("--model", options.model, is_entropy, "it is for entropies"),
        ("--max-error", options.max_error, is_entropy, "it is for entropies"),
        ("--mean-error", options.mean_error, is_entropy, "it is for entropies"),
    ]
    return [
        idle_flag(flag, why) for flag, value, used, why in flags if value is not None and not used
    ]


def _verify_tokens(dataset: TokenDataset, options: VerifyOptions) -> Report:
    if folder := dataset.folder:
        return (verify_converted if folder.manifest.is_converted else verify_folder)(
            folder, options
        )
    check = partial(_verify_bare, dataset, options.tokenizer, options.eot)
    return _in_one_task(check, options.executor)


def _verify_bare(dataset: TokenDataset, tokenizer: StrPath | None, eot: str | int | None) -> Report:
    return verify_foreign(dataset, Reading.of(tokenizer, eot), eot is not None)


def _verify_chats(folder: ChatFolder, options: VerifyOptions) -> Report:
    return (verify_converted if folder.manifest.is_converted else verify_chat_folder)(
        folder, options
    )


def _verify_tables(tables: Tables, options: VerifyOptions) -> Report:
    if tables.are_chats():
        check = partial(verify_chat_tables, tables, options.tokenizer, options.eot)
        return _in_one_task(check, options.executor)
    ids = find_vocabulary(options.tokenizer).ids if options.tokenizer else None
    return _in_one_task(partial(verify_tables, tables.files, ids), options.executor)


def _in_one_task(check: Callable[[], Report], executor: Executor) -> Report:
    if executor.shard:
        raise bad_argument("--shard needs a prepared folder, or entropy shards.", "Leave it out.")
    return executor.call(check)


_CHECKS: dict[type, Callable[[Any, VerifyOptions], Report]] = {
    TokenDataset: _verify_tokens,
    ChatFolder: _verify_chats,
    BertFolder: verify_bert_folder,
    EntropyShards: verify_shards,
    Tables: _verify_tables,
}
