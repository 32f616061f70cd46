"""Messages are written for the command line. From Python, they name keywords instead."""

import inspect
import re
from collections.abc import Callable, Mapping
from functools import wraps
from typing import ParamSpec, TypeVar

import msgspec

from tokenproof.core.report import Error, Finding, Report

Arguments = ParamSpec("Arguments")
Returned = TypeVar("Returned")

_CHOICES = (
    "skip|repair|all|none|line|blank-line|text|json|tsv-unquoted|parse|cpu|fp32|hdf5|tfrecord"
    r"|ray|rendered|truncate|chosen|u?int\d+|\w+=\w+"
)
# A flag and its value. A command in backticks and a quoted text are matched to leave them alone.
_FLAG = re.compile(
    r"`[^`]*`|(?<!\w)'[^']*'"
    rf"|(?<![\w/-])(?P<flag>--[a-z][a-z-]*|-o\b)(?: (?:(?P<word>{_CHOICES})\b"
    r"|(?P<literal>'[^']*'|\d(?:[\d.e-]*\d)?\b)))?"
)


def hints_name_keywords(function: Callable[Arguments, Returned]) -> Callable[Arguments, Returned]:
    """For a public function. The command line calls its `__wrapped__`, and so keeps the flags."""
    parameters = inspect.signature(function).parameters

    @wraps(function)
    def called(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Returned:
        try:
            result = function(*arguments, **keywords)
        except Error as error:
            error.finding = _reworded(error.finding, parameters)
            raise
        if isinstance(result, Report):
            result.findings = [_reworded(finding, parameters) for finding in result.findings]
            vars(result)["_command"] = function.__name__
        return result

    return called


def _reworded(finding: Finding, parameters: Mapping[str, inspect.Parameter]) -> Finding:
    def keyword(found: re.Match[str]) -> str:
        name = (found["flag"] or "").lstrip("-").replace("-", "_")
        name = "output" if name == "o" else name
        if name not in parameters:  # Another command's flag.
            return found[0]
        is_subject = found.string.startswith(" was ", found.end())
        if parameters[name].default is False and not is_subject:
            return f"{name}=True{found[0].removeprefix(found['flag'])}"
        value = repr(found["word"]) if found["word"] else found["literal"]
        return f"{name}={value}" if value else f"`{name}`"

    message, hint = (text and _FLAG.sub(keyword, text) for text in (finding.message, finding.hint))
    return msgspec.structs.replace(finding, message=message, hint=hint)
