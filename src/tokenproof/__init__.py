"""Prepare language-model training data at full speed, proven against its reference.

The names in `__all__` are the public interface. Each is imported on first use, so that the
command line starts quickly.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from tokenproof.base.version import __version__

if TYPE_CHECKING:
    from tokenproof.base.findings import Error, Finding
    from tokenproof.base.report.report import CheckFailed, Report
    from tokenproof.check.data.verify import verify
    from tokenproof.check.diff.check import diff
    from tokenproof.check.inspect.inspect import inspect
    from tokenproof.check.model.check import check_model
    from tokenproof.check.overlap.check import check_overlap
    from tokenproof.check.server.check import check_server
    from tokenproof.check.tokenizer.check import check_tokenizer
    from tokenproof.check.trace.trace import trace
    from tokenproof.check.trainer.check import check_trainer
    from tokenproof.check.weights.check import check_weights
    from tokenproof.conversion.convert import convert
    from tokenproof.dataset.documents import open_dataset
    from tokenproof.loader.batch import Batch
    from tokenproof.loader.loader import Loader, load
    from tokenproof.prepare.bert.prepare import prepare_bert
    from tokenproof.prepare.chat.prepare import prepare_chat
    from tokenproof.prepare.entropy.patch_commands import patch_calibrate, patch_stats, patch_view
    from tokenproof.prepare.entropy.prepare import prepare_entropy
    from tokenproof.prepare.tokens.prepare import prepare_tokens

__all__ = [
    "Batch",
    "CheckFailed",
    "Error",
    "Finding",
    "Loader",
    "Report",
    "__version__",
    "check_model",
    "check_overlap",
    "check_server",
    "check_tokenizer",
    "check_trainer",
    "check_weights",
    "convert",
    "diff",
    "inspect",
    "load",
    "open_dataset",
    "patch_calibrate",
    "patch_stats",
    "patch_view",
    "prepare_bert",
    "prepare_chat",
    "prepare_entropy",
    "prepare_tokens",
    "trace",
    "verify",
]

# The commands' functions are in the table of commands.
_HOMES = {
    "Batch": "loader.batch",
    "CheckFailed": "base.report.report",
    "Error": "base.findings",
    "Finding": "base.findings",
    "Loader": "loader.loader",
    "Report": "base.report.report",
    "load": "loader.loader",
    "open_dataset": "dataset.documents",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'tokenproof' has no attribute {name!r}")
        home = _HOMES.get(name) or import_module("tokenproof.cli.commands").COMMANDS[name].home
        return getattr(import_module(f"tokenproof.{home}"), name)


def __dir__() -> list[str]:
    return __all__
