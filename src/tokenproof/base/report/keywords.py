"""Wording findings for callers from Python, who pass keywords and not flags."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial, wraps
from typing import ParamSpec, TypeVar, get_args

import msgspec

from tokenproof.base.findings import Error, Finding
from tokenproof.base.hints import Option, reworded
from tokenproof.base.report.report import Report

Arguments = ParamSpec("Arguments")
Returned = TypeVar("Returned")


def hints_name_keywords(function: Callable[Arguments, Returned]) -> Callable[Arguments, Returned]:
    """For a public function. The command line calls its `__wrapped__`, and so keeps the flags."""
    signature = _spelt_out(inspect.signature(function))
    defaults = {name: parameter.default for name, parameter in signature.parameters.items()}

    @wraps(function)
    def called(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Returned:
        if unknown := keywords.keys() - defaults.keys():
            name = function.__name__
            raise TypeError(f"{name}() got an unexpected keyword argument {min(unknown)!r}")
        with errors_name_keywords(defaults):
            result = function(*arguments, **keywords)
        if isinstance(result, Report):
            result.findings = [_for_python(finding, defaults) for finding in result.findings]
            result.command = function.__name__
        return result

    called.__signature__ = signature  # type: ignore[attr-defined]
    return called


def _spelt_out(signature: inspect.Signature) -> inspect.Signature:
    """Replaces `**keywords: Unpack[Group]` by the group's keywords, so that `help` shows them."""
    *parameters, last = signature.parameters.values()
    if last.kind is not last.VAR_KEYWORD:
        return signature
    [group] = get_args(last.annotation)
    for name, annotated in group.__annotations__.items():
        kind, default = get_args(annotated)
        parameters.append(
            inspect.Parameter(name, last.KEYWORD_ONLY, default=default, annotation=kind)
        )
    return signature.replace(parameters=parameters)


@contextmanager
def errors_name_keywords(defaults: Mapping[str, object]) -> Iterator[None]:
    """`defaults` has each keyword that the caller can pass, with its default."""
    try:
        yield
    except Error as error:
        error.finding = _for_python(error.finding, defaults)
        raise


def _for_python(finding: Finding, defaults: Mapping[str, object]) -> Finding:
    word = partial(_as_keyword, defaults)
    message = str(reworded(finding.message, word))
    hint = finding.hint and str(reworded(finding.hint, word))
    return msgspec.structs.replace(finding, message=message, hint=hint)


def _as_keyword(defaults: Mapping[str, object], option: Option) -> str:
    name, value = option.keyword, option.value
    if name not in defaults:  # It is another command's flag.
        return str(option)
    if defaults[name] is False and not option.is_subject:
        return f"{name}=True"
    if option.values:
        return f"{name}={list(option.values)}"
    if value is None:
        return f"`{name}`"
    is_literal = value[0] in "'\"" or value[0].isdigit()
    return f"{name}={value if is_literal else repr(value)}"
