"""Prepare language-model training data at full speed, proven against its reference.

The names in `__all__` are the public interface. Each is imported on first use, so that the
command line starts quickly.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from tokenproof.core.version import __version__

if TYPE_CHECKING:
    from tokenproof.checks.diff.diff import diff
    from tokenproof.checks.entropy.patches import patch_calibrate, patch_stats, patch_view
    from tokenproof.checks.model.check import check_model
    from tokenproof.checks.overlap.check import check_overlap
    from tokenproof.checks.tokenizer.check import check_tokenizer
    from tokenproof.checks.tokens.inspection import inspect
    from tokenproof.checks.trace import trace
    from tokenproof.checks.verify import verify
    from tokenproof.converting.convert import convert
    from tokenproof.core.report import CheckFailed, Error, Finding, Report
    from tokenproof.loading.batch import Batch
    from tokenproof.loading.loader import Loader, load
    from tokenproof.recipes.bert.prepare import prepare_bert
    from tokenproof.recipes.chat.prepare import prepare_chat
    from tokenproof.recipes.entropy.prepare import prepare_entropy
    from tokenproof.recipes.tokens.prepare import prepare_tokens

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
    "check_tokenizer",
    "convert",
    "diff",
    "inspect",
    "load",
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

_HOMES = {
    "Batch": "loading.batch",
    "CheckFailed": "core.report",
    "Error": "core.report",
    "Finding": "core.report",
    "Loader": "loading.loader",
    "Report": "core.report",
    "check_model": "checks.model.check",
    "check_overlap": "checks.overlap.check",
    "check_tokenizer": "checks.tokenizer.check",
    "convert": "converting.convert",
    "diff": "checks.diff.diff",
    "inspect": "checks.tokens.inspection",
    "load": "loading.loader",
    "prepare_bert": "recipes.bert.prepare",
    "prepare_chat": "recipes.chat.prepare",
    "patch_calibrate": "checks.entropy.patches",
    "patch_stats": "checks.entropy.patches",
    "patch_view": "checks.entropy.patches",
    "prepare_entropy": "recipes.entropy.prepare",
    "prepare_tokens": "recipes.tokens.prepare",
    "trace": "checks.trace",
    "verify": "checks.verify",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'tokenproof' has no attribute {name!r}")
        return getattr(import_module(f"tokenproof.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
