"""Prepare language-model training data at full speed, proven against its reference.

The names in `__all__` are the public interface. Each is imported on first use, so that the
command line starts quickly.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from tokenproof.core.version import __version__

if TYPE_CHECKING:
    from tokenproof.commands.convert import convert
    from tokenproof.commands.diff import diff
    from tokenproof.commands.inspect import inspect
    from tokenproof.commands.overlap.check import check_overlap
    from tokenproof.commands.patch import patch_calibrate, patch_stats, patch_view
    from tokenproof.commands.trace import trace
    from tokenproof.commands.verify import verify
    from tokenproof.core.findings import Error, Finding
    from tokenproof.kinds.bert.prepare import prepare_bert
    from tokenproof.kinds.chat.prepare import prepare_chat
    from tokenproof.kinds.entropy.prepare import prepare_entropy
    from tokenproof.kinds.opening import open_dataset
    from tokenproof.kinds.tokens.prepare import prepare_tokens
    from tokenproof.loader.batch import Batch
    from tokenproof.loader.loader import Loader, load
    from tokenproof.model_check.check import check_model
    from tokenproof.report.report import CheckFailed, Report
    from tokenproof.server_check.check import check_server
    from tokenproof.tokenizer_check.check import check_tokenizer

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
    "CheckFailed": "report.report",
    "Error": "core.findings",
    "Finding": "core.findings",
    "Loader": "loader.loader",
    "Report": "report.report",
    "load": "loader.loader",
    "open_dataset": "kinds.opening",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'tokenproof' has no attribute {name!r}")
        home = _HOMES.get(name) or import_module("tokenproof.cli.commands").COMMANDS[name].home
        return getattr(import_module(f"tokenproof.{home}"), name)


def __dir__() -> list[str]:
    return __all__
