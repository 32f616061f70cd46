"""Importing a heavy library that is not installed by default."""

from importlib import import_module
from typing import Any

from tokenproof.core.report import Error


def require(module: str, extra: str, needed_by: str) -> Any:
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        if error.name != module.partition(".")[0]:
            raise
        raise Error(
            "extra-missing",
            f"{needed_by} needs {error.name}, which is not installed.",
            hint=f'In the tokenproof checkout, run: pip install ".[{extra}]"',
        ) from None
