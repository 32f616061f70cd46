"""`verify`: is this dataset whole, and is it what its inputs give?"""

from numpy.typing import DTypeLike

from tokenproof.checks.reading import Reading
from tokenproof.checks.verify_folder import verify_folder
from tokenproof.checks.verify_foreign import verify_foreign
from tokenproof.core.files import StrPath, system_errors
from tokenproof.core.progress import OnProgress
from tokenproof.core.report import Error, Report
from tokenproof.layouts.stored import Damaged
from tokenproof.recipes.tokens.dataset import Dataset
from tokenproof.shards.pool import worker_count

_VERDICTS = ("manifest-damaged", "not-a-dataset")


def verify(
    path: StrPath,
    *,
    full: bool = False,
    tokenizer: StrPath | None = None,
    dtype: DTypeLike | None = None,
    eot: str | int | None = None,
    workers: int | None = None,
    progress: OnProgress | None = None,
) -> Report:
    """Check a prepared folder, or token files that another tool wrote.

    A folder of ours has every hash checked and a sample of its documents recomputed; with `full`,
    all of them. Other files are checked for structure, width, ids, delimiters, truncation and
    overlap, as far as `tokenizer`, `dtype` and `eot` or the files themselves allow.

    Damage is a fault in the report; only a check that cannot run raises `tokenproof.Error`.
    """
    workers = worker_count(workers)
    try:
        with system_errors(path):
            dataset = Dataset.find(path, dtype)
            if dataset.folder:
                return verify_folder(dataset.folder, full, tokenizer, workers, progress)
            reading = Reading.of(tokenizer, eot)
            return verify_foreign(dataset.suggesting(reading.size), reading)
    except Error as error:
        if isinstance(error, Damaged) or error.finding.code in _VERDICTS:
            return Report([error.finding])
        raise
