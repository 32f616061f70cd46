"""Importing a heavy library that is not installed by default."""

from importlib import import_module
from typing import Any

from tokenproof.base.findings import Error
from tokenproof.base.wording import cause_of


def require(module: str, extra: str, needed_by: str) -> Any:
    try:
        return import_module(module)
    except ImportError as error:
        package = module.removeprefix("google.").partition(".")[0]
        is_absent = isinstance(error, ModuleNotFoundError) and f"{module}.".startswith(
            f"{error.name}."
        )
        state = "is not installed" if is_absent else f"cannot be imported ({cause_of(error)})"
        raise Error(
            "extra-missing",
            f"{needed_by} needs {package}, which {state}.",
            hint=f'In the tokenproof checkout, run: pip install ".[{extra}]"',
        ) from None
