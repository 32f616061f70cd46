"""The first step of `verify` on any folder of ids: are its files those of the manifest?"""

from tokenproof.core.report import Report
from tokenproof.datasets.chat import ChatFolder
from tokenproof.datasets.token_folder import TokenFolder
from tokenproof.jobs.freshness import damaged_outputs
from tokenproof.workers.executor import Executor


def check_hashes(folder: TokenFolder | ChatFolder, documents: int, executor: Executor) -> Report:
    """A report in which nothing has been recomputed yet."""
    outputs = executor.own_of(folder.manifest.outputs, lambda entry: entry.bytes)
    stats = {
        "layout": folder.settings.layout,
        "dtype": folder.contents.dtype,
        "documents": documents,
        "tokens": sum(split.tokens for split in folder.contents.splits.values()),
        "files_hashed": len(outputs),
        "reference": None,
        "documents_recomputed": 0,
        "tokens_recomputed": 0,
    }
    return Report(damaged_outputs(folder.path, outputs, executor), stats)
