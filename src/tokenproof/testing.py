"""Assertions for your own test suite. Each returns its report, and shows it if it fails.

They take the keywords of the function that they call. A check that cannot run raises
`tokenproof.Error`, so it is never taken for a pass.
"""

from typing import Any

import tokenproof
from tokenproof.base.files import StrPath
from tokenproof.base.report.report import Report

__all__ = [
    "assert_healthy_tokenizer",
    "assert_matching_entropies",
    "assert_matching_model",
    "assert_matching_server",
    "assert_matching_weights",
    "assert_same_dataset",
    "assert_sound_dataset",
    "assert_sound_trainer",
]

# pytest then shows the caller's line, not ours.
__tracebackhide__ = True


def assert_sound_dataset(data: Any, tokenizer: Any = None, **options: Any) -> Report:
    """See `tokenproof.verify`."""
    return _passed(tokenproof.verify(data, tokenizer=tokenizer, **options))


def assert_same_dataset(a: StrPath, b: StrPath, **options: Any) -> Report:
    """See `tokenproof.diff`."""
    return _passed(tokenproof.diff(a, b, **options))


def assert_healthy_tokenizer(tokenizer: Any, against: Any = None, **options: Any) -> Report:
    """See `tokenproof.check_tokenizer`."""
    return _passed(tokenproof.check_tokenizer(tokenizer, against, **options))


def assert_sound_trainer(trainer: Any, **options: Any) -> Report:
    """See `tokenproof.check_trainer`."""
    return _passed(tokenproof.check_trainer(trainer, **options))


def assert_matching_weights(result: StrPath, against: StrPath, **options: Any) -> Report:
    """See `tokenproof.check_weights`."""
    return _passed(tokenproof.check_weights(result, against, **options))


def assert_matching_model(model: Any, against: Any = None, **options: Any) -> Report:
    """See `tokenproof.check_model`."""
    return _passed(tokenproof.check_model(model, against, **options))


def assert_matching_server(url: str, against: StrPath, **options: Any) -> Report:
    """See `tokenproof.check_server`."""
    return _passed(tokenproof.check_server(url, against, **options))


def assert_matching_entropies(
    path: StrPath, model: StrPath | None = None, **options: Any
) -> Report:
    """See `tokenproof.verify`. It also fails if no entropy was recomputed."""
    report = _passed(tokenproof.verify(path, model=model, **options))
    if not report.stats.get("rows_recomputed"):
        raise AssertionError(f"No entropy was recomputed.\n{report.as_text()}")
    return report


def _passed(report: Report) -> Report:
    if not report.ok:
        raise AssertionError(report.as_text())
    return report
