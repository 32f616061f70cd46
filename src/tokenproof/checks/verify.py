"""`verify`: is this dataset whole, and is it what its inputs give?"""

import os
from itertools import islice
from pathlib import Path

from numpy.typing import DTypeLike

from tokenproof.checks.bert.folder import verify_bert_folder
from tokenproof.checks.bert.foreign import verify_tables
from tokenproof.checks.entropy.verify_shards import EntropyCheck
from tokenproof.checks.table_files import TableFile, find_tables, manifest_of
from tokenproof.checks.tokens.folder import verify_folder
from tokenproof.checks.tokens.foreign import verify_foreign
from tokenproof.checks.tokens.reading import Reading
from tokenproof.core.files import StrPath, system_errors
from tokenproof.core.progress import OnProgress
from tokenproof.core.report import Damaged, Error, Report
from tokenproof.recipes.bert import settings as bert
from tokenproof.recipes.bert.vocabulary import find_vocabulary
from tokenproof.recipes.entropy import settings as entropy
from tokenproof.recipes.entropy.shard_files import find_shards, no_shards
from tokenproof.recipes.tokens.dataset import Dataset
from tokenproof.shards.folder import is_unfinished
from tokenproof.shards.pool import worker_count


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
    progress: OnProgress | None = None,
) -> Report:
    """Check a prepared folder, or token files, BERT samples or tables that another tool wrote.

    A folder of ours has every hash checked and a sample of its documents recomputed; with `full`,
    all of them. Other token files are checked for structure, width, ids, delimiters, truncation and
    overlap, as far as `tokenizer`, `dtype` and `eot` or the files themselves allow.

    Stored entropies are recomputed with `model`, within `max_error` and `mean_error` for each row.

    Damage is a fault in the report; only a check that cannot run raises `tokenproof.Error`.
    """
    workers = worker_count(workers)
    entropies = EntropyCheck(model, full, max_error, mean_error, progress)
    path = Path(os.path.expanduser(path))
    try:
        with system_errors(path):
            if manifest := manifest_of(path, bert.RECIPE):
                return verify_bert_folder(path, manifest, full, tokenizer, workers)
            if manifest := manifest_of(path, entropy.RECIPE):
                return entropies.of_folder(path, manifest)
            if not is_unfinished(path) and (shards := find_shards(path)):
                return entropies.of_shards(shards)
            if model is not None and not is_unfinished(path):
                raise no_shards(path)
            if dtype is None and (tables := find_tables(path)) and not _are_token_arrays(tables):
                return verify_tables(tables, find_vocabulary(tokenizer).ids if tokenizer else None)
            dataset = Dataset.find(path, dtype)
            if dataset.folder:
                return verify_folder(dataset.folder, full, tokenizer, workers, progress)
            reading = Reading.of(tokenizer, eot)
            return verify_foreign(dataset.suggesting(reading.size), reading)
    except Error as error:
        if isinstance(error, Damaged) or error.finding.code == "not-a-dataset":
            return Report([error.finding])
        raise


def _are_token_arrays(tables: list[TableFile]) -> bool:
    if any(table.format != "npy" for table in tables):
        return False
    columns = [
        column for records in islice(tables[0].records(), 1) for column in records.columns.values()
    ]
    return len(columns) == 1 and columns[0].values.dtype.kind in "iu"
