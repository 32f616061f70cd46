"""`verify`: is this dataset whole, and is it what its inputs give?"""

import os
from pathlib import Path

from tokenproof.checks.verify_folder import verify_folder
from tokenproof.core.files import StrPath, system_errors
from tokenproof.core.progress import OnProgress
from tokenproof.core.report import Error, Finding, Report, Where
from tokenproof.recipes.tokens.dataset import TokenFolder
from tokenproof.shards.manifest import FILENAME
from tokenproof.shards.pool import worker_count


def verify(
    path: StrPath,
    *,
    full: bool = False,
    tokenizer: StrPath | None = None,
    workers: int | None = None,
    progress: OnProgress | None = None,
) -> Report:
    """Check every hash of a prepared folder, and recompute a sample of its documents.

    With `full`, every document is recomputed. Damage is a fault in the report; only a check that
    cannot run raises `tokenproof.Error`.
    """
    workers = worker_count(workers)
    path = Path(os.path.expanduser(path))
    with system_errors(path):
        if not path.exists():
            raise Error("input-missing", "No such file or folder.", Where(str(path)))
        if not (path / FILENAME).exists():
            message = "There is no manifest, so this is not a whole output."
            hint = "Run the same prepare command again to finish it."
            return Report(
                [Finding("manifest-missing", "fault", message, Where(str(path)), hint=hint)]
            )
        try:
            folder = TokenFolder.open(path)
        except Error as error:
            if error.finding.code == "manifest-version":
                raise
            return Report([error.finding])
        return verify_folder(folder, full, tokenizer, workers, progress)
