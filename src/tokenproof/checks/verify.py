"""`verify`: is this dataset whole, and is it what its inputs give?"""

from collections.abc import Callable
from functools import partial
from itertools import islice

from numpy.typing import DTypeLike

from tokenproof.checks.bert.folder import verify_bert_folder
from tokenproof.checks.bert.foreign import verify_tables
from tokenproof.checks.entropy.verify_shards import EntropyCheck
from tokenproof.checks.table_files import TableFile, find_tables, manifest_of
from tokenproof.checks.tokens.folder import verify_folder
from tokenproof.checks.tokens.foreign import verify_foreign
from tokenproof.checks.tokens.reading import Reading
from tokenproof.core.arguments import bad_argument
from tokenproof.core.files import StrPath, system_errors
from tokenproof.core.progress import OnProgress
from tokenproof.core.report import Damaged, Error, Report
from tokenproof.recipes.bert import settings as bert
from tokenproof.recipes.bert.vocabulary import find_vocabulary
from tokenproof.recipes.entropy import settings as entropy
from tokenproof.recipes.entropy.shard_files import find_shards, no_shards
from tokenproof.recipes.tokens.dataset import Dataset
from tokenproof.shards.executor import Executor
from tokenproof.shards.folder import is_unfinished
from tokenproof.storage.paths import AnyPath, as_path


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
    """Check a prepared folder, or token files, BERT samples or tables that another tool wrote.

    A folder of ours has every hash checked and a sample of its documents recomputed; with `full`,
    all of them. Other token files are checked for structure, width, ids, delimiters, truncation and
    overlap, as far as `tokenizer`, `dtype` and `eot` or the files themselves allow.

    Stored entropies are recomputed with `model`, within `max_error` and `mean_error` for each row.

    Damage is a fault in the report; only a check that cannot run raises `tokenproof.Error`.
    """
    running = Executor(executor, workers, shard)
    entropies = EntropyCheck(model, full, max_error, mean_error, running, progress)
    place = as_path(path)
    place = place.absolute() if executor == "ray" else place
    try:
        with running, system_errors(place):
            manifest = manifest_of(place)
            if manifest and manifest.recipe == bert.RECIPE:
                report = verify_bert_folder(place, manifest, full, tokenizer, running)
            elif manifest and manifest.recipe == entropy.RECIPE:
                report = entropies.of_folder(place, manifest)
            elif not (manifest or is_unfinished(place)) and (shards := find_shards(place)):
                report = entropies.of_shards(shards)
            elif model is not None and not is_unfinished(place):
                raise no_shards(place)
            elif not manifest and dtype is None and (tables := _tables_at(place)):
                ids = find_vocabulary(tokenizer).ids if tokenizer else None
                report = _in_one_task(partial(verify_tables, tables, ids), running)
            elif (dataset := Dataset.find(place, dtype)).folder:
                report = verify_folder(dataset.folder, full, tokenizer, running, progress)
            else:
                report = _in_one_task(
                    partial(_verify_token_files, dataset, tokenizer, eot), running
                )
    except Error as error:
        if isinstance(error, Damaged) or error.finding.code == "not-a-dataset":
            return Report([error.finding])
        raise
    report.stats |= {"shard": str(running.share)} if running.share else {}
    return report


def _in_one_task(check: Callable[[], Report], executor: Executor) -> Report:
    if executor.share:
        raise bad_argument("--shard needs a prepared folder, or entropy shards.", "Leave it out.")
    return executor.call(check)


def _verify_token_files(
    dataset: Dataset, tokenizer: StrPath | None, eot: str | int | None
) -> Report:
    reading = Reading.of(tokenizer, eot)
    return verify_foreign(dataset.suggesting(reading.size), reading)


def _tables_at(path: AnyPath) -> list[TableFile]:
    tables = find_tables(path)
    return [] if not tables or _are_token_arrays(tables) else tables


def _are_token_arrays(tables: list[TableFile]) -> bool:
    if any(table.format != "npy" for table in tables):
        return False
    columns = [
        column for records in islice(tables[0].records(), 1) for column in records.columns.values()
    ]
    return len(columns) == 1 and columns[0].values.dtype.kind in "iu"
